"""For writing an integration: the helpers that the frameworks and the sinks share."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from rag_guard.check.evidence.blocks import UNREADABLE
from rag_guard.check.evidence.prompts import printed_forms
from rag_guard.check.request import current_trace, to_passages
from rag_guard.errors import needs_extra
from rag_guard.scorers.judge import BaseJudge
from rag_guard.scorers.judge.ledger import Usage
from rag_guard.scorers.judge.transport import Completion, Prompt, options_of
from rag_guard.types.record import Hop, Pipeline, Retrieved

__all__ = [
    "UNREADABLE",
    "BaseJudge",
    "Completion",
    "Prompt",
    "Usage",
    "WarnOnce",
    "current_trace",
    "needs_extra",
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
