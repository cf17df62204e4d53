"""What a later tier takes over from `quick`: its analysis, and whether any doubt is left."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rag_guard.scorers.quick import Analysis, QuickScorer
from rag_guard.scorers.text import detect_language, markup, sentences
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.scorers.text.tokens import tokenize
from rag_guard.types.assessment import Assessment, Evidence, Grounding
from rag_guard.types.exchange import Exchange

_NEAR = 400
_QUALIFYING = {"conditions", "contrast", "pronouns", "negative"}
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

    Being `supported` is not enough, since part of a sentence may have lost its condition. For the
    same reason, the sentences beside it in the source must not seem to qualify it.
    """
    said = {_words(exchange.answer[a:b]) for a, b in sentences(exchange.answer) if b > start}
    claims = [claim for claim in assessment.claims if claim.end > start]
    if assessment.grounding == Grounding.UNCHECKED or not claims:
        return False
    if any(claim.status != "supported" for claim in claims):
        return False
    places = [(exchange.contexts[p.passage].evidence, p) for c in claims for p in c.evidence]
    whole = ((_words(text[p.start : p.end]), text, p) for text, p in places)
    return said <= {
        words for words, text, p in whole if words in said and _stands_alone(text, p, said)
    }


def _stands_alone(text: str, place: Evidence, said: set[str]) -> bool:
    before, after = text[max(place.start - _NEAR, 0) : place.start], text[place.end :][:_NEAR]
    words = lexicon(detect_language(before + text[place.start : place.end] + after, "en"))
    beside = [before[a:b] for a, b in sentences(before)[-1:]]
    beside += [after[a:b] for a, b in sentences(after)[:1]]
    for sentence in (each for each in beside if _words(each) not in said):
        tokens = tokenize(sentence, words)
        if sentence.endswith(":") or any(t.denies or t.roles & _QUALIFYING for t in tokens):
            return False
    # What "it" stands for depends on what comes before it.
    return not any(
        "pronouns" in t.roles for t in tokenize(text[place.start : place.end], words)[:1]
    )


def _words(sentence: str) -> str:
    return markup.plain(sentence).casefold().removeprefix("- ").rstrip(".。! ")
