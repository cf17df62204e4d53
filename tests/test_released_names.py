"""Every name that the docs and examples of a release have shown still imports."""

import pkgutil

import pytest

RELEASED = {
    "rag_guard": """
        Alert AnswerBlocked Assessment ConfigError Delivery Exchange Guard GuardError InputError
        Judge Masker Mirror Passage Pipeline RELEVANT Score Scorer StoreError assign_variant
        evaluate relevance
    """,
    "rag_guard.evaluation": "Run compare pairwise",
    "rag_guard.files": "read",
    "rag_guard.monitoring.prometheus": "GuardCollector",
    "rag_guard.scorers.local": "LocalScorer",
    "rag_guard.testing": "assert_grounded",
    "rag_guard.web": "console",
    "rag_guard_langchain": "GuardCallbackHandler GuardMiddleware GuardNode GuardedRunnable",
    "rag_guard_langfuse": "LangfuseSink",
    "rag_guard_langsmith": "LangSmithSink",
    "rag_guard_llamaindex": """
        GuardCallbackHandler GuardPostprocessor GuardedChatEngine GuardedQueryEngine
        acheck_agent_result check_options
    """,
    "rag_guard_otel": "OtelSink",
}


@pytest.mark.parametrize(("module", "names"), RELEASED.items(), ids=RELEASED)
def test_it_imports(module, names):
    imported = pkgutil.resolve_name(module)
    assert [name for name in names.split() if not hasattr(imported, name)] == []
