"""rag-guard for LangChain and LangGraph. docs/langchain.md says which class fits where."""

from rag_guard.integration import needs_extra

with needs_extra("langchain"):
    from rag_guard_langchain.guard_callback_handler import GuardCallbackHandler
    from rag_guard_langchain.guard_middleware import GuardMiddleware
    from rag_guard_langchain.guard_node import GuardNode
    from rag_guard_langchain.guarded_runnable import GuardedRunnable

__all__ = ["GuardCallbackHandler", "GuardMiddleware", "GuardNode", "GuardedRunnable"]
