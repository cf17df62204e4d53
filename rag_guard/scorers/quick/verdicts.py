"""Checks the "yes" or "no" that opens an answer."""

from __future__ import annotations

from rag_guard.scorers.quick.alignment import LIKELIEST, PREFIX, TELLING, Alignment
from rag_guard.scorers.quick.features import Feature, Features
from rag_guard.scorers.quick.places import CLOSE
from rag_guard.scorers.quick.polarity import clauses_of, content, target_of
from rag_guard.scorers.quick.signals import Signal, SourcePlace
from rag_guard.scorers.text.tokens import (
    has_denial,
)
from rag_guard.types.assessment import Span

_YES: tuple[Feature, ...] = (
    "yes",
    "yes_against",
    "yes_margin",
    "yes_for",
    "yes_to_a_denial",
    "yes_to_unknown",
)
_NO: tuple[Feature, ...] = (
    "no",
    "no_against",
    "no_margin",
    "no_for",
    "no_to_a_denial",
    "no_to_unknown",
)
_IN_OTHER_CLAUSE = 0.6
_MIRRORING_FIT = 0.75
_CLEAR_MARGIN = 0.3
_QUOTABLE_FIT = 0.6
_CARRIED_OVER = 0.4
_QUESTION_SMOOTHING = 0.3


def verdict_signal(question: Alignment, verdict: bool, marks: tuple[Span], alone: bool) -> Signal:
    """Checks a "yes" or "no" by reading the question as the claim."""
    asked = content(question.tokens)
    total = sum(asked.values()) or 1
    fits = {False: 0.0, True: 0.0}
    found: dict[bool, SourcePlace] = {}
    on_target = False
    denied = any(token.denies and token.weight for token in question.tokens)
    for clause in clauses_of(question.candidates[:LIKELIEST]):
        unit = clause.place.unit
        fit = sum(
            weight * (1 if term in clause.terms else _IN_OTHER_CLAUSE if term in unit.terms else 0)
            or weight * _supplied(unit.understood(term))
            for term, weight in asked.items()
        )
        # "Are fires prohibited?" is affirmed by a denial. "Isn't it free?" asks for the fact.
        affirms = clause.denied == denied
        if fit / total > fits[affirms]:
            fits[affirms], found[affirms] = fit / total, clause.place
            if clause.denied and not denied:
                last = question.context.lexicon.table.get("denies_last", False)
                on_target = any(term in asked for term in target_of(clause.tokens, last))
    sources, words = question.context.sources.values(), question.context.lexicon
    strangers = [
        token
        for token in question.tokens[1:]
        if token.weight * words.rarity(token.term) > TELLING
        and not token.value
        and not any(f" {token.term[:PREFIX]}" in source.vocabulary for source in sources)
    ]
    margin = fits[not verdict] - fits[verdict]
    capped = max(min(margin, _CLEAR_MARGIN), -_CLEAR_MARGIN)
    values = (1, fits[not verdict], capped, fits[verdict], on_target, _unknown_share(question))
    features: Features = dict(zip(_YES if verdict else _NO, values, strict=True))
    features |= {
        "explained": not alone,
        "mirrored": alone
        and fits[not verdict] > _MIRRORING_FIT
        and margin > _CLEAR_MARGIN
        and total > 1,
        "yes_to_a_stranger": verdict and alone and bool(strangers),
        "yes_to_a_strange_name": verdict and alone and any(t.capital for t in strangers),
        "negative_question": has_denial(question.tokens),
    }
    alternative = found.get(not verdict) if margin > 0 else None
    return Signal(
        "verdict",
        features,
        "negation",
        marks,
        alternative,
        same_subject=fits[not verdict] > _QUOTABLE_FIT,
    )


def _supplied(closeness: float) -> float:
    """The name of a row or record is part of its fields; the sentence before only may be."""
    return 1 if closeness > CLOSE else _CARRIED_OVER * closeness


def _unknown_share(question: Alignment) -> float:
    """How much of the question is about things that no passage names."""
    words = question.context.lexicon
    asked = {t.term: t.weight * words.rarity(t.term) for t in question.tokens if not t.value}
    unknown = (w for term, w in asked.items() if not question.context.holds(term))
    return sum(unknown) / (sum(asked.values()) + _QUESTION_SMOOTHING)
