"""Sends rag-guard's scores to Langfuse. It needs no Langfuse SDK, and works beside any."""

from rag_guard_langfuse.sink import LangfuseSink

__all__ = ["LangfuseSink"]
