"""Guards an answer while it is being generated."""

from rag_guard.check.streams.streams import AsyncGuardedStream, GuardedStream

__all__ = ["AsyncGuardedStream", "GuardedStream"]
