"""Puts the guard's stream inside a query engine's streaming response."""

from __future__ import annotations

import weakref
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing
from typing import Any

from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse

from rag_guard import AsyncGuardedStream, GuardedStream, Served, Verdict
from rag_guard_llamaindex import responses
from rag_guard_llamaindex.call import Call


def streamed(call: Call, response: Any) -> Any:
    """The guarded form of a stream, or `None` for any other response."""
    if not isinstance(response, StreamingResponse | AsyncStreamingResponse):
        return None
    result = responses.duplicate(response)
    guard_stream(call, response, result)
    return result


def guard_stream(call: Call, response: Any, result: Any) -> None:
    """Make `result` stream the checked tokens of `response`, which may be the same object."""
    sources = call.run.sources
    original = responses.duplicate(response)
    if call.withholds:
        result.source_nodes = responses.real_nodes(original, sources)
        result.metadata = responses.safe_metadata(original, sources, None)
    result.metadata = metadata = {**(result.metadata or {}), responses.KEY: None}
    # Weakly, so that dropping the response closes its stream at once and stops the model.
    held = weakref.ref(result)
    texts: list[str] = []

    def ended(verdict: Verdict) -> None:
        if call.withholds and verdict.served == Served.ORIGINAL:
            metadata.update(original.metadata)
            if (response := held()) is not None:
                response.source_nodes = original.source_nodes
        metadata[responses.KEY] = verdict

    def drained(verdict: Verdict | None) -> None:
        # The framework forgets a stream that was read through `response_gen`.
        texts.append(verdict.text if verdict else "")
        if (response := held()) is not None:
            response.response_txt = texts[0]

    def pieces(stream: GuardedStream) -> Generator[str]:
        with stream:
            yield from stream
        drained(stream.verdict)

    async def apieces(stream: AsyncGuardedStream) -> AsyncGenerator[str]:
        async with stream:
            async for piece in stream:
                yield piece
        drained(stream.verdict)

    if isinstance(original, StreamingResponse):
        result.response_gen = pieces(call.stream(original, responses.tokens_of(original), ended))
    else:
        tokens = apieces(call.astream(original, responses.atokens_of(original), ended))

        async def async_response_gen() -> AsyncGenerator[str]:
            """Unlike the framework's, closing it closes the stream."""
            for text in texts:
                yield text
            async with aclosing(tokens):
                async for token in tokens:
                    yield token

        result.response_gen, result.async_response_gen = tokens, async_response_gen
        result.__post_init__()  # A lock of its own.
    result.response_txt = None
