"""Lets a later tier use `quick`'s analysis of an answer without making it again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rag_guard.scorers.quick import Analysis, QuickScorer
from rag_guard.types.exchange import Exchange

_shared: ContextVar[tuple[Exchange, Analysis] | None] = ContextVar("analysis", default=None)


@contextmanager
def shared_analysis(exchange: Exchange, analysis: Analysis) -> Iterator[None]:
    token = _shared.set((exchange, analysis))
    try:
        yield
    finally:
        _shared.reset(token)


def analysis_of(exchange: Exchange) -> Analysis:
    """The shared one, unless the scorer runs alone or was given masked texts."""
    shared = _shared.get()
    return shared[1] if shared and shared[0] is exchange else QuickScorer().analyse(exchange)
