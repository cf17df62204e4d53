"""What a later tier takes over from `quick`: its analysis, and whether any doubt is left."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rag_guard.scorers.quick import Analysis, QuickScorer
from rag_guard.scorers.text import markup, sentences
from rag_guard.types.assessment import Assessment, Grounding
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


def repeats_evidence(exchange: Exchange, assessment: Assessment, start: int = 0) -> bool:
    """Whether each sentence from `start` on is, word for word, a whole sentence of a source.

    Being `supported` is not enough, since part of a sentence may have lost its condition.
    """
    said = {_words(exchange.answer[a:b]) for a, b in sentences(exchange.answer) if b > start}
    claims = [claim for claim in assessment.claims if claim.end > start]
    if assessment.grounding == Grounding.UNCHECKED or not claims:
        return False
    if any(claim.status != "supported" for claim in claims):
        return False
    places = (place for claim in claims for place in claim.evidence)
    return said <= {_words(exchange.contexts[p.passage].evidence[p.start : p.end]) for p in places}


def _words(sentence: str) -> str:
    return markup.plain(sentence).casefold().removeprefix("- ").rstrip(".。! ")
