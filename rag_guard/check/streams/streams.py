"""Iterators that pull tokens through a gate."""

from __future__ import annotations

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
)
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Self

from rag_guard._util.hooks import AsyncCaller, Caller
from rag_guard._util.threads import Pool
from rag_guard.check.streams.gate import Gate
from rag_guard.types.record import Result
from rag_guard.types.verdict import Verdict

Tokens = Iterable[str | None]
"""Model clients yield `None` for a chunk without text."""


Save = Callable[[Result], Verdict]


class _Ending:
    """Hands a stream's result over to be saved, once."""

    def __init__(self, gate: Gate, save: Save) -> None:
        self.gate, self._save = gate, save
        self.verdict: Verdict | None = None

    def finish(self, caller: Caller) -> Verdict:
        self.verdict = self._save(self.gate.end(caller))
        return self.verdict

    def break_off(self, running: Future[Any] | None = None) -> None:
        """`running` is a step that may still be under way, on another thread."""
        if running:
            running.exception()
        if not self.verdict and (result := self.gate.break_off()):
            self.verdict = self._save(result)
            self.gate.checker.notify(self.gate.state.request, self.verdict)

    def rest(self, verdict: Verdict) -> str:
        """What the user still has to get."""
        self.gate.checker.raise_if_asked(self.gate.state.request, verdict)
        return verdict.text[len(self.gate.state.sent) :]


class GuardedStream(Iterator[str]):
    """The text to serve, piece by piece. Closing it stops the model and records what was seen."""

    def __init__(self, gate: Gate, tokens: Tokens, save: Save) -> None:
        self._ending, self._tokens = _Ending(gate, save), iter(tokens)
        # The generator does not refer to this object, so dropping this closes it at once.
        self._pieces = _pieces(gate, self._ending, self._tokens)

    @property
    def verdict(self) -> Verdict | None:
        """Set by the time that the stream ends."""
        return self._ending.verdict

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
        self, gate: Gate, tokens: AsyncIterable[str | None] | Tokens, save: Save, threads: Pool
    ) -> None:
        self._ending = _Ending(gate, save)
        self._tokens = aiter(tokens) if isinstance(tokens, AsyncIterable) else _from_thread(tokens)
        self._pieces = _apieces(gate, self._ending, self._tokens, threads)

    @property
    def verdict(self) -> Verdict | None:
        """Set by the time that the stream ends."""
        return self._ending.verdict

    async def __anext__(self) -> str:
        return await anext(self._pieces)

    async def aclose(self) -> None:
        await self._pieces.aclose()
        await _aclose(self._tokens)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _pieces(gate: Gate, ending: _Ending, tokens: Iterator[str | None]) -> Generator[str]:
    try:
        for token in tokens:
            if token not in (None, "") and gate.add(token):
                yield from map(gate.sent, gate.release())
                if gate.stopped:
                    break
        yield from map(gate.sent, gate.release(last=True))
    except BaseException:
        ending.break_off()
        raise
    finally:
        _close(tokens)
    verdict = ending.finish(Caller())
    gate.checker.notify(gate.state.request, verdict)
    if rest := ending.rest(verdict):
        yield rest


async def _apieces(
    gate: Gate, ending: _Ending, tokens: AsyncIterator[str | None], threads: Pool
) -> AsyncGenerator[str]:
    step: Future[Any] | None = None
    caller = AsyncCaller()
    try:
        async for token in tokens:
            if token in (None, "") or not gate.add(token):
                continue
            if gate.open:
                pieces = gate.release()
            else:
                pieces = await caller.wait_for(step := threads.submit(gate.release))
            for piece in pieces:
                yield gate.sent(piece)
            if gate.stopped:
                break
        await _aclose(tokens)
        for piece in await caller.wait_for(
            step := threads.submit(partial(gate.release, last=True))
        ):
            yield gate.sent(piece)
        verdict = await caller.wait_for(step := threads.submit(ending.finish, caller))
    except BaseException as error:
        # Handed to a thread, because a cancelled task cannot count on another turn.
        recorded = threads.submit(ending.break_off, step)
        await _aclose(tokens)
        if not isinstance(error, asyncio.CancelledError):
            await asyncio.shield(asyncio.wrap_future(recorded))
        raise
    await gate.checker.anotify(gate.state.request, verdict)
    if rest := ending.rest(verdict):
        yield rest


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
