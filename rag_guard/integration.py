"""For writing an integration: the helpers that the frameworks and the sinks share."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar, Unpack

from rag_guard._util.hooks import AsyncCaller, Caller
from rag_guard.check.evidence.blocks import UNREADABLE
from rag_guard.check.evidence.prompts import printed_forms
from rag_guard.check.request import CheckOptions, Request, current_trace, to_passages
from rag_guard.check.streams.gate import Gate, Refresh
from rag_guard.errors import needs_extra
from rag_guard.guard import Guard
from rag_guard.scorers.judge import BaseJudge
from rag_guard.scorers.judge.ledger import Usage
from rag_guard.scorers.judge.transport import Completion, Prompt, fit_for_judging, options_of
from rag_guard.types.record import Hop, Pipeline, Retrieved
from rag_guard.types.verdict import Verdict

__all__ = [
    "UNREADABLE",
    "BaseJudge",
    "Completion",
    "Prompt",
    "TokenFeed",
    "Usage",
    "WarnOnce",
    "current_trace",
    "fit_for_judging",
    "needs_extra",
    "off_loop",
    "options_of",
    "printed_forms",
    "strings_in",
    "to_hop",
    "to_passages",
    "to_pipeline",
]

P = ParamSpec("P")
T = TypeVar("T")

_MAX_WARNINGS = 256


class WarnOnce:
    """Logs each message once, from any thread. A message must not quote a user's text."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._logged: dict[str, object] = {}

    def __call__(self, message: str) -> None:
        if len(self._logged) > _MAX_WARNINGS:
            self.reset()
        mine = object()
        if self._logged.setdefault(message, mine) is mine:
            self._logger.warning("%s", message)

    def reset(self) -> None:
        """Forget what has been logged."""
        self._logged.clear()

    def on_error(self, function: Callable[P, T]) -> Callable[P, T | None]:
        """Decorate bookkeeping that no request should fail over: it warns and returns `None`."""

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T | None:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                self(f"{function.__qualname__} failed ({type(error).__name__}) and was skipped.")
                return None

        return call


class TokenFeed:
    """`Guard.stream` for a framework that hands its tokens to a callback.

    Nothing is recorded before `end` or `break_off`, so the caller can wait to learn what the text
    is. `refresh` returns the arguments of a check, and `options` are those known from the start.
    """

    def __init__(self, guard: Guard, refresh: Refresh, **options: Unpack[CheckOptions]) -> None:
        self._guard, self._lock = guard, threading.Lock()
        self._closed = self._overrun = False
        request = Request.parse(None, "", None, options)
        self._gate = Gate(
            guard._checker, request, lambda: {} if self._closed else refresh(), guard._threads
        )

    @property
    def stopped(self) -> bool:
        """Whether a sentence was blocked. Tokens that still come are checked by `end`."""
        return self._gate.stopped

    def add(self, token: str) -> bool:
        """Take in a token. True if `release` may have something."""
        self._overrun = self.stopped
        return self._gate.add(token) and not self.stopped

    def release(self) -> str:
        """Check what has come, and return the text that the caller must now send. This blocks."""
        with self._lock:
            return "" if self._closed else "".join(map(self._gate.sent, self._gate.release()))

    def end(self, **arguments: Any) -> Verdict:
        """Check and record the whole text. The verdict's text starts with what was released."""
        gate = self._close(arguments)
        verdict = self._guard._save(gate.end(Caller()))
        gate.checker.notify(gate.state.request, verdict)
        gate.checker.raise_if_asked(gate.state.request, verdict)
        return verdict

    async def aend(self, **arguments: Any) -> Verdict:
        """`end`, off the event loop."""
        gate, guard, caller = self._close(arguments), self._guard, AsyncCaller()
        ending = guard._threads.submit(lambda: guard._save(gate.end(caller)))
        verdict = await caller.wait_for(ending)
        await gate.checker.anotify(gate.state.request, verdict)
        gate.checker.raise_if_asked(gate.state.request, verdict)
        return verdict

    def break_off(self, **arguments: Any) -> None:
        """Record what was released of a text that has no `end`. This blocks."""
        if not self._closed and (result := self._close(arguments).break_off()):
            self._gate.checker.notify(self._gate.state.request, self._guard._save(result))

    def _close(self, arguments: Any) -> Gate:
        with self._lock:
            gate, self._closed = self._gate, True
        question, contexts, messages = (
            arguments.pop(name, None) for name in ("question", "contexts", "messages")
        )
        answer = gate.state.request.answer
        gate.state.request = Request.parse(question, answer, contexts, arguments, messages)
        if self._overrun:
            gate.stopped, gate.state.decisions = False, []
        return gate


async def off_loop(guard: Guard, function: Callable[[], T]) -> T:
    """Call `function` on one of the guard's threads. It runs to its end even if cancelled."""
    return await asyncio.shield(asyncio.wrap_future(guard._threads.submit(function)))


def strings_in(value: Any) -> Iterator[str]:
    """The texts in nested lists and mappings, such as the arguments of a tool call."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(part)


def to_hop(query: object, documents: Iterable[Any], started: float | None = None) -> Hop:
    """A retrieval that has just returned. `started` is a reading of `time.perf_counter`."""
    latency_ms = None if started is None else 1000 * (time.perf_counter() - started)
    found = tuple(Retrieved(id=p.id, score=p.score) for p in to_passages(documents) or ())
    return Hop(
        query=query if isinstance(query, str) else None, documents=found, latency_ms=latency_ms
    )


def to_pipeline(
    hops: Sequence[Hop],
    tokens: Sequence[Sequence[int | None]],
    started: float,
    **fields: Any,
) -> Pipeline:
    """The totals of a request. `tokens` has the input and output count of each model call."""
    return Pipeline(
        hops=tuple(hops),
        input_tokens=_total(counts[0] for counts in tokens),
        output_tokens=_total(counts[1] for counts in tokens),
        retrieval_ms=_total(hop.latency_ms for hop in hops),
        total_ms=1000 * (time.perf_counter() - started),
        **fields,
    )


def _total(values: Iterable[float | None]) -> Any:
    """`None`, not zero, if nothing was measured."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None
