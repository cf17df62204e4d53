"""Sends rag-guard's scores to LangSmith, as feedback on the runs that gave the answers."""

from rag_guard_langsmith.sink import LangSmithSink

__all__ = ["LangSmithSink"]
