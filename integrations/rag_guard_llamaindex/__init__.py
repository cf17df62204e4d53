"""rag-guard for LlamaIndex. docs/llamaindex.md is the guide.

Each class follows an answer through the same private modules: `_engine_log` notes what happened,
`_check` makes the arguments of a check of it with `_evidence`, and `_responses` builds the response
to serve. For an agent, `agent` and `_agent_evidence` take the place of `_check`, and `_agent_run`
and `_agent_reply` guard it from within its run.
"""

from rag_guard.integration import needs_extra

with needs_extra("llamaindex"):
    from rag_guard_llamaindex._check import check_options
    from rag_guard_llamaindex.agent import acheck_agent_result, check_agent_result
    from rag_guard_llamaindex.guard_callback_handler import GuardCallbackHandler
    from rag_guard_llamaindex.guard_postprocessor import GuardPostprocessor
    from rag_guard_llamaindex.guarded_agent import GuardedAgent
    from rag_guard_llamaindex.guarded_chat_engine import GuardedChatEngine
    from rag_guard_llamaindex.guarded_query_engine import GuardedQueryEngine
    from rag_guard_llamaindex.llm_judge import LLMJudge

__all__ = [
    "GuardCallbackHandler",
    "GuardPostprocessor",
    "GuardedAgent",
    "GuardedChatEngine",
    "GuardedQueryEngine",
    "LLMJudge",
    "acheck_agent_result",
    "check_agent_result",
    "check_options",
]
