"""The review console: `rag-guard review`, or `app.mount("/review", console(guard))`."""

from rag_guard.errors import needs_extra

with needs_extra("web"):
    from rag_guard.web.app import console

__all__ = ["console"]
