"""Iterators that pull tokens through a gate."""

from __future__ import annotations

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
)
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self

from rag_guard.check.request import Request
from rag_guard.check.serving import Server
from rag_guard.check.streams.gate import Gate, Refresh
from rag_guard.types.verdict import Verdict

Tokens = Iterable[str | None]
"""Model clients yield `None` for a chunk without text."""


class GuardedStream(Iterator[str]):
    """The text to serve, piece by piece. Closing it stops the model and records what was seen."""

    def __init__(
        self, server: Server, request: Request, tokens: Tokens, refresh: Refresh | None
    ) -> None:
        self._gate, self._tokens = Gate(server, request, refresh), iter(tokens)
        # The generator does not refer to this object, so dropping this closes it at once.
        self._pieces = _pieces(server, self._gate, self._tokens)

    @property
    def verdict(self) -> Verdict | None:
        """Set by the time that the stream ends."""
        return self._gate.case.verdict

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()
        _close(self._tokens)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncGuardedStream(AsyncIterator[str]):
    """`GuardedStream` for asyncio. No check runs on the event loop."""

    def __init__(
        self,
        server: Server,
        request: Request,
        tokens: AsyncIterable[str | None] | Tokens,
        refresh: Refresh | None,
    ) -> None:
        self._gate = Gate(server, request, refresh)
        self._tokens = aiter(tokens) if isinstance(tokens, AsyncIterable) else _from_thread(tokens)
        self._pieces = _apieces(server, self._gate, self._tokens)

    @property
    def verdict(self) -> Verdict | None:
        """Set by the time that the stream ends."""
        return self._gate.case.verdict

    async def __anext__(self) -> str:
        return await anext(self._pieces)

    async def aclose(self) -> None:
        await self._pieces.aclose()
        await _aclose(self._tokens)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _pieces(server: Server, gate: Gate, tokens: Iterator[str | None]) -> Generator[str]:
    try:
        for token in tokens:
            if token not in (None, "") and gate.add(token):
                yield from map(gate.sent, gate.release())
                if gate.stopped:
                    break
    except BaseException:
        _break_off(server, gate)
        raise
    finally:
        _close(tokens)
    verdict = gate.end() or server.serve(gate.case)
    server.tell(gate.case.request, verdict)
    server.raise_if_asked(gate.case.request, verdict)
    if rest := verdict.text[len(gate.case.sent) :]:
        yield rest


async def _apieces(
    server: Server, gate: Gate, tokens: AsyncIterator[str | None]
) -> AsyncGenerator[str]:
    step: Future[Any] | None = None
    try:
        async for token in tokens:
            if token in (None, "") or not gate.add(token):
                continue
            if gate.open:
                pieces = gate.release()
            else:
                step = server.threads.submit(gate.release)
                pieces = await asyncio.shield(asyncio.wrap_future(step))
            for piece in pieces:
                yield gate.sent(piece)
            if gate.stopped:
                break
        await _aclose(tokens)
        step = server.threads.submit(gate.end)
        verdict = await asyncio.shield(asyncio.wrap_future(step))
    except BaseException as error:
        # Handed to a thread, because a cancelled task cannot count on another turn.
        recorded = server.threads.submit(_break_off, server, gate, step)
        await _aclose(tokens)
        if not isinstance(error, asyncio.CancelledError):
            await asyncio.shield(asyncio.wrap_future(recorded))
        raise
    verdict = verdict or await server.aserve(gate.case)
    await server.atell(gate.case.request, verdict)
    server.raise_if_asked(gate.case.request, verdict)
    if rest := verdict.text[len(gate.case.sent) :]:
        yield rest


def _break_off(server: Server, gate: Gate, running: Future[Any] | None = None) -> None:
    if running:
        running.exception()
    if verdict := gate.break_off():
        server.tell(gate.case.request, verdict)


async def _from_thread(tokens: Tokens) -> AsyncGenerator[str | None]:
    iterator, end = iter(tokens), object()
    try:
        while (token := await asyncio.to_thread(next, iterator, end)) is not end:
            yield token  # type: ignore[misc]
    finally:
        _close(iterator)


def _close(tokens: object) -> None:
    # The answer is complete or abandoned, so a failure to hang up is of no use to the caller.
    with suppress(Exception):
        getattr(tokens, "close", lambda: None)()


async def _aclose(tokens: object) -> None:
    if close := getattr(tokens, "aclose", None):
        with suppress(Exception):
            await close()
