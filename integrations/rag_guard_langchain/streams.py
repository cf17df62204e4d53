"""Runs a wrapped chain's stream through the guard's."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.runnables.config import var_child_runnable_config

from rag_guard_langchain.call import WrappedCall
from rag_guard_langchain.chunks import ChunkBuffer
from rag_guard_langchain.shapes import FoundAnswer


class WrappedStream:
    """One streamed request. `stream` and `astream` are the same steps.

    Chunks are held until the answer starts to come piece by piece, and from then on it goes
    through `Guard.stream`. An output that never does is checked as a whole.
    """

    def __init__(self, call: WrappedCall) -> None:
        self._call, self._check = call, call.check
        self._chunks = ChunkBuffer(call.check.setup.answer, call.given, holding=call.enforce)
        self._sent = 0
        call.check.claim()
        # As in `invoke`. LangChain runs a stream in a context of its own, so nothing is restored.
        var_child_runnable_config.set(call.config)

    def stream(self) -> Generator[Any]:
        call, chunks = self._call, self._chunks
        source = call.runnable.stream(call.given, call.config, **call.kwargs)
        try:
            for chunk in source:
                yield from self._open(chunk)
                if chunks.flowing:
                    break
            else:
                output = self._output()
                served = self._whole(output, call.serve(output))
                call.events.skip_graph_stream()
                call.events.show(call.text)
                yield from served
                return

            def tokens() -> Iterator[str]:
                yield chunks.text
                yield from map(chunks.add, source)
                call.memory.finished = True

            call.memory.finished = False
            try:
                with call.guard.stream(tokens(), **self._options(call.regenerate)) as pieces:
                    for piece in pieces:
                        call.events.show(piece, chunks.id)
                        if pieces.verdict is None:
                            yield self._release(piece)
            finally:
                self._close(source)
                call.answer = FoundAnswer(chunks.text, ())
                call.remember()
            yield from self._rest()
        finally:
            self._close(source)
            self._check.unclaim()
            call.events.end()

    async def astream(self) -> AsyncGenerator[Any]:
        call, chunks = self._call, self._chunks
        source = call.runnable.astream(call.given, call.config, **call.kwargs)
        try:
            async for chunk in source:
                for safe in self._open(chunk):
                    yield safe
                if chunks.flowing:
                    break
            else:
                output = self._output()
                served = self._whole(output, await call.aserve(output))
                call.events.skip_graph_stream()
                await call.events.ashow(call.text)
                for chunk in served:
                    yield chunk
                return

            async def tokens() -> AsyncIterator[str]:
                yield chunks.text
                async for chunk in source:
                    yield chunks.add(chunk)
                call.memory.finished = True

            call.memory.finished = False
            try:
                options = self._options(call.aregenerate)
                async with call.guard.astream(tokens(), **options) as pieces:
                    async for piece in pieces:
                        await call.events.ashow(piece, chunks.id)
                        if pieces.verdict is None:
                            yield self._release(piece)
            finally:
                await self._aclose(source)
                call.answer = FoundAnswer(chunks.text, ())
                await call.aremember()
            for chunk in self._rest():
                yield chunk
        finally:
            await self._aclose(source)
            self._check.unclaim()
            await call.events.aend()

    def _open(self, chunk: Any) -> Iterator[Any]:
        # A guard further down may be checking this very text, which shows only at the end.
        nested = self._call.nested
        # A model with tools may yet call one, and a block must not cost it that call.
        undecided = self._check.log.may_call and isinstance(chunk, AIMessage)
        flows = not (self._call.memory.graph or ((nested or undecided) and self._call.enforce))
        return self._chunks.open(chunk, may_flow=flows)

    def _output(self) -> Any:
        return self._check.log.output if self._call.memory.graph else self._chunks.total()

    def _whole(self, output: Any, served: Any) -> list[Any]:
        """The chunks to send of an answer that was checked as a whole."""
        held = self._chunks.held
        if self._call.memory.graph:
            return self._call.graph_chunks(held, output)
        if served is output or not self._call.enforce:
            return held
        return [self._chunks.unsent(served)]

    def _options(self, regenerate: Any) -> dict[str, Any]:
        def refresh() -> dict[str, Any]:
            arguments = self._check.arguments(self._chunks.output, self._chunks.text)
            return {**arguments, **self._call.options(regenerate)}

        return {**refresh(), "refresh": refresh}

    def _release(self, piece: str) -> Any:
        self._sent += len(piece)
        return self._chunks.release(piece)

    def _rest(self) -> Iterator[Any]:
        assert self._check.verdict
        return self._chunks.rest(self._check.verdict, self._call.scrubber, self._sent)

    def _close(self, source: Any) -> None:
        self._call.collector.closed = True
        with suppress(Exception):
            source.close()

    async def _aclose(self, source: Any) -> None:
        with suppress(Exception):
            await source.aclose()
