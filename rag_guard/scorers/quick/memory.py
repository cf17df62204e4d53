"""What the checks of one stream share, so that each passage, sentence and claim is read once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from typing import NamedTuple

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.citations import SourceNames
from rag_guard.scorers.quick.context import Background
from rag_guard.scorers.quick.signals import Signal
from rag_guard.scorers.quick.sources import SourceReader
from rag_guard.scorers.text.claims import KnownSentences, Statement
from rag_guard.scorers.text.language import KnownLanguages
from rag_guard.scorers.text.lexicon import Lexicon
from rag_guard.scorers.text.values import Value
from rag_guard.types.assessment import Span
from rag_guard.types.exchange import Exchange

_offered: ContextVar[list[tuple[Exchange, SharedWork, bool]]] = ContextVar("memory")


class Checked(NamedTuple):
    """A claim and the signals about it."""

    alignment: Alignment
    signals: list[Signal]
    undecided: str
    """Why it is undecided even if no signal holds; empty if its evidence says as much."""

    def at(self, statement: Statement) -> Checked:
        """The same, for the same words at another place."""
        shift = statement.start - self.alignment.statement.start
        alignment = copy(self.alignment)
        alignment.statement = statement
        signals = [
            signal._replace(
                marks=tuple(Span(a + shift, b + shift) for a, b in signal.marks),
                features=dict(signal.features),
            )
            for signal in self.signals
        ]
        return Checked(alignment, signals, self.undecided)


class ClaimStep(NamedTuple):
    """A checked claim, and what it leaves to those after it."""

    checked: Checked
    novelty: float
    on_topic: frozenset[int]
    earlier: tuple[Value, ...]
    """The values of the latest claims, which a total may add up."""


class SharedWork:
    """What has been read for one question and its passages."""

    def __init__(self, exchange: Exchange, sources: SourceReader) -> None:
        self.about = exchange.question, exchange.contexts, exchange.history
        self.sources, self.names = sources, SourceNames(exchange.contexts)
        self.backgrounds: dict[Lexicon, Background] = {}
        self.languages: KnownLanguages = {}
        self.sentences: dict[Lexicon, KnownSentences] = {}
        self.steps: dict[Hashable, ClaimStep] = {}
        """By everything that the check of a claim reads."""
        self.latest: dict[Hashable, ClaimStep] = {}
        """By the claim's words alone."""


class Memory:
    """Keeps the work of one check for the next, for as long as a request lasts."""

    def __init__(self) -> None:
        self._sources = SourceReader()
        self._work: SharedWork | None = None

    @contextmanager
    def offered(self, exchange: Exchange, *, partial: bool) -> Iterator[None]:
        """To whoever reads `exchange` first.

        `partial` says that its answer is a stream's latest sentence, after some that were checked.
        """
        work = self._work
        if not work or work.about != (exchange.question, exchange.contexts, exchange.history):
            work = self._work = SharedWork(exchange, self._sources)
        token = _offered.set([(exchange, work, partial)])
        try:
            yield
        finally:
            _offered.reset(token)


def work_on(exchange: Exchange) -> tuple[SharedWork, bool]:
    """What a `Memory` offers, and whether the answer is partial; else a fresh start."""
    offers = _offered.get([])
    if offers and offers[0][0] is exchange:
        return offers.pop()[1:]
    return SharedWork(exchange, SourceReader()), False
