"""Guards an answer while it is being generated."""

from rag_guard.streaming.streams import AsyncGuardedStream, GuardedStream

__all__ = ["AsyncGuardedStream", "GuardedStream"]
