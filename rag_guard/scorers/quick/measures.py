"""Checks what a right number is said to count: "$40 per night" against "$40 per stay"."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rag_guard.scorers.quick.alignment import NEARBY, Alignment
from rag_guard.scorers.quick.features import Features
from rag_guard.scorers.quick.places import value_at
from rag_guard.scorers.quick.signals import Signal, SourcePlace
from rag_guard.scorers.text.tokens import (
    MINOR,
    Token,
)


class _Measure(NamedTuple):
    """The word after a number that says what it counts, or what it is a rate of."""

    at: int
    token: Token
    is_rate: bool


def measure_signals(
    claim: Alignment, index: int, matches: Sequence[SourcePlace]
) -> Iterator[Signal]:
    said = claim.tokens[index].value
    if said is None or said.kind != "number":
        return
    ours = _measure(claim.tokens, index)
    term = ours.token.term if ours else None
    if any(term in place.unit.terms for place in matches if ours and not _is_period(ours)):
        return
    given = [(place, _measure(place.unit.tokens, place.first)) for place in matches]
    if any(theirs and theirs.token.term == term for _, theirs in given):
        return
    likeliest = claim.candidates[0].unit if claim.candidates else None
    place, theirs = max(given, key=lambda pair: (pair[0].unit is likeliest, pair[1] is not None))
    unit, their_unit = said.unit.name, value_at(place).unit.name
    # A unit on one side may stand against a plain word on the other: "60 weeks", "60 nights".
    word = theirs if unit else ours
    one_sided = bool(unit) != bool(their_unit) and word is not None and not word.is_rate
    alike = bool(ours and theirs and ours.is_rate == theirs.is_rate and (ours.is_rate or not unit))
    if not (one_sided or alike or (ours and ours.is_rate and not theirs)):
        return
    if theirs and theirs.token.term in claim.terms:
        return
    features: Features = {
        "both_rates": alike and bool(ours and ours.is_rate),
        "added_rate": not (alike or one_sided),
        "word_for_unit": one_sided and not unit,
        "our_period": _is_period(ours),
        "their_period": _is_period(theirs),
        "period_elsewhere": term in place.unit.holds({term or ""}),
        "asked": term in claim.context.asked,
        "from_elsewhere": claim.context.holds(term or ""),
        "rarity": claim.context.lexicon.rarity(term or ""),
        "in_best_unit": place.unit is likeliest,
    }
    alternative = place.at(place.first, theirs.at if theirs else place.last)
    marks = claim.span(index, ours.at if ours else index)
    yield Signal(
        "measure", features, "number", marks, alternative, same_subject=place.unit is likeliest
    )


def _measure(tokens: Sequence[Token], index: int) -> _Measure | None:
    is_rate = False
    for at, token in enumerate(tokens[index + 1 : index + NEARBY], index + 1):
        if token.clause != tokens[index].clause:
            break
        measure = _Measure(at, token, is_rate)
        if _is_period(measure):
            return measure._replace(is_rate=True)
        if token.weight > MINOR and not token.value:
            return measure
        if "per" not in token.roles:
            break
        is_rate = True
    return None


def _is_period(measure: _Measure | None) -> bool:
    return measure is not None and any(scale == "period" for scale, _ in measure.token.sides)
