"""rag-guard for LangChain and LangGraph. docs/langchain.md says which class fits where.

Each class follows an answer through the same private modules: `_callbacks` writes what happened
to a `_request_log`, `_check` makes the arguments of a check of it with `_shapes` and `_evidence`,
and `_rewrite` builds the output to serve. `_replies` streams it by checked sentence, and
`_memory` keeps it from histories and checkpoints until the verdict.
"""

from rag_guard.integration import needs_extra

with needs_extra("langchain"):
    from rag_guard_langchain.chat_model_judge import ChatModelJudge
    from rag_guard_langchain.guard_callback_handler import GuardCallbackHandler
    from rag_guard_langchain.guard_middleware import GuardMiddleware
    from rag_guard_langchain.guard_node import GuardNode
    from rag_guard_langchain.guarded_runnable import GuardedRunnable

__all__ = [
    "ChatModelJudge",
    "GuardCallbackHandler",
    "GuardMiddleware",
    "GuardNode",
    "GuardedRunnable",
]
