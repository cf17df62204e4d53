"""rag-guard for LlamaIndex."""

from rag_guard import needs_extra

with needs_extra("llamaindex"):
    from rag_guard_llamaindex.query_engine import GuardedQueryEngine

__all__ = ["GuardedQueryEngine"]
