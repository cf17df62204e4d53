"""The chunks of a wrapped LangGraph graph, in each of its stream modes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk

from rag_guard_langchain.rewrite import Scrubber, replacement
from rag_guard_langchain.shapes import KeyPath, at, messages_of


class GraphChunks:
    """The chunks of a LangGraph graph, in each of its stream modes.

    Which model call gives a graph's answer shows only at its end, so all chunks wait for it.
    """

    def __init__(self, options: Mapping[str, Any], default_mode: Any) -> None:
        """`options` are the arguments of the graph's `stream`, which decide a chunk's form."""
        self._mode = options.get("stream_mode") or default_mode
        self._typed = options.get("version") == "v2"
        self._tupled = bool(options.get("subgraphs")) or not isinstance(self._mode, str)

    def scrubbed(
        self, chunks: list[Any], state: Any, path: KeyPath, scrubber: Scrubber
    ) -> Iterator[Any]:
        """`chunks` without the withheld answer, which is at `path` in the final `state`."""
        message, verdict = at(state, path), scrubber.verdict
        kept = {m.id for m in messages_of(scrubber.output(state, path))}
        tokens = [chunk for chunk in chunks if self._mode_of(chunk) == "messages"]
        dropped = [chunk for chunk in tokens if self._payload(chunk)[0].id not in kept]
        for chunk in chunks:
            mode, payload = self._mode_of(chunk), self._payload(chunk)
            if dropped and chunk is dropped[-1]:
                id = scrubber.message(message).id if isinstance(message, AIMessage) else None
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
