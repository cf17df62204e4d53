"""The chunks of a wrapped LangGraph graph, in each of its stream modes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk

from rag_guard_langchain.call import Call
from rag_guard_langchain.rewrite import replacement, silenced
from rag_guard_langchain.shapes import at, messages_of


class GraphChunks:
    """Which model call gives a graph's answer shows only at its end, so all chunks wait for it."""

    def __init__(self, call: Call) -> None:
        assert call.memory.graph
        options: Mapping[str, Any] = {**getattr(call.runnable, "kwargs", {}), **call.kwargs}
        self._call = call
        self._mode = options.get("stream_mode") or call.memory.graph.stream_mode
        self._typed = options.get("version") == "v2"
        self._tupled = bool(options.get("subgraphs")) or not isinstance(self._mode, str)

    def served(self, chunks: list[Any], state: Any) -> Iterator[Any]:
        """What to send in place of `chunks`, after the check of the final `state`."""
        chunks = silenced(chunks, self._call.memory.silenced)
        answer, verdict = self._call.answer, self._call.reading.verdict
        if answer is None or answer.path is None or verdict is None:
            yield from chunks
            return
        scrubber, message = self._call.scrubber, at(state, answer.path)
        if not isinstance(message, AIMessage):
            message = None
        if scrubber is None:
            if message:  # The chunks hold this very object.
                message.response_metadata["rag_guard"] = verdict.summary()
            yield from chunks
            return

        kept = {m.id for m in messages_of(scrubber.output(state, answer.path))}
        tokens = [chunk for chunk in chunks if self._mode_of(chunk) == "messages"]
        dropped = [chunk for chunk in tokens if self._payload(chunk)[0].id not in kept]
        for chunk in chunks:
            mode, payload = self._mode_of(chunk), self._payload(chunk)
            if dropped and chunk is dropped[-1]:
                id = scrubber.message(message).id if message else None
                token = replacement(AIMessageChunk(content=""), scrubber.served, verdict, id)
                yield self._with(chunk, (token, payload[1]))
            elif mode == "messages":
                if payload[0].id in kept:
                    yield self._with(chunk, (scrubber.scrub(payload[0]), payload[1]))
            # These may carry the answer in pieces, which cannot be recognised.
            elif mode not in ("custom", "tools"):
                yield self._with(chunk, scrubber.scrub(payload))

    def _mode_of(self, chunk: Any) -> Any:
        if self._typed:
            return chunk["type"]
        return self._mode if isinstance(self._mode, str) else chunk[-2]

    def _payload(self, chunk: Any) -> Any:
        return chunk["data"] if self._typed else chunk[-1] if self._tupled else chunk

    def _with(self, chunk: Any, payload: Any) -> Any:
        if self._typed:
            return {**chunk, "data": payload}
        return (*chunk[:-1], payload) if self._tupled else payload
