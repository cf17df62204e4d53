"""For writing an integration: the helpers that every framework and sink needs."""

from rag_guard.check.request import current_trace, to_passages
from rag_guard.errors import needs_extra

__all__ = ["current_trace", "needs_extra", "to_passages"]
