"""Checks for a word turned into its opposite: and/or, may/must, before/after."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import get_args

from msgspec.structs import replace

from rag_guard.scorers.quick.alignment import LIKELIEST, NEARBY, Alignment
from rag_guard.scorers.quick.features import Feature, Features, Scale
from rag_guard.scorers.quick.places import MOST_MARGIN, ClaimPlace
from rag_guard.scorers.quick.polarity import is_denied_at
from rag_guard.scorers.quick.signals import Signal, SourcePlace
from rag_guard.scorers.quick.subjects import subject_of
from rag_guard.scorers.text.tokens import (
    Token,
    weighted,
)

_SCALES: dict[str, Feature] = {scale: scale for scale in get_args(Scale)}
_LEAST_NEIGHBOURS = {"link": 1, "duty": 1, "particle": 2}
"""Such words are everywhere, so they are compared only between the same neighbours."""
_LEAST_FIT = 0.2
_ORDER_AFTER_BOUND = 5
"""As in "at least 3 days before"."""
_ADVICE = 2
"""The side of "should", on the scale that has "must" and "may"."""


def opposite_signals(claim: Alignment) -> Iterator[Signal]:
    sided = [(index, token) for index, token in enumerate(claim.tokens) if token.sides]
    scales = {scale for _, token in sided for scale, _ in token.sides}
    given: dict[str, list[tuple[int, SourcePlace]]] = {}
    places = claim.candidates[:LIKELIEST]
    places += [cell for place in places[:1] for cell in place.siblings()]
    for place in dict.fromkeys(places) if sided else ():
        for index in place.unit.sided:
            for scale, side in place.unit.tokens[index].sides:
                if scale in scales:
                    given.setdefault(scale, []).append((side, place.at(index, index)))
    for index, token in sided:
        for scale, side in token.sides:
            alternatives = [place for other, place in given.get(scale, ()) if other != side]
            kind = scale.rstrip("0123456789")
            if least := _LEAST_NEIGHBOURS.get(kind):
                alternatives = [
                    p for p in alternatives if _neighbours(claim.tokens, index, p) >= least
                ]
            if not alternatives or (token.weight and claim.is_copied(index, index)):
                continue
            here = ClaimPlace(claim, index, index)
            alternative_fit, alternative = here.best(alternatives)
            alike = [place for other, place in given[scale] if other == side]
            fit, _ = here.best(alike + list(_elsewhere(claim, token)))
            limited = _limited(claim.tokens, index) if scale.startswith("bound") else None
            on_value = [
                p for p in alternatives if limited and _limited(p.unit.tokens, p.first) == limited
            ]
            if on_value and not any(_limited(p.unit.tokens, p.first) == limited for p in alike):
                (alternative_fit, alternative), fit = here.best(on_value), 0
            elif alternative_fit <= max(fit, _LEAST_FIT):
                continue
            assert alternative is not None
            turned = _is_negated(claim.tokens, index) != _is_negated(
                alternative.unit.tokens, alternative.first
            )
            denied = _follows_denial(claim.tokens, index)
            denied = denied or _follows_denial(alternative.unit.tokens, alternative.first)
            if kind == "bound" and turned and denied:
                continue  # "Not more than" is "up to".
            if kind == "period" and _is_other_amount(claim, index, alternative):
                continue
            other = alternative.unit.tokens[alternative.first]
            features: Features = {
                _SCALES[kind]: 1,
                "alternative_fit": min(alternative_fit, 1),
                "margin": min(alternative_fit - fit, MOST_MARGIN),
                "anchors": here.anchored(alternative),
                "neighbours": _neighbours(claim.tokens, index, alternative) / 2,
                "coverage": claim.share(alternative),
                "denied": turned,
                "both_denied": is_denied_at(claim.tokens, index) and kind == "link",
                "in_best_unit": alternative.unit is claim.candidates[0].unit,
                "also_given": any(place.unit is alternative.unit for place in alike),
                "sides_swapped": kind == "order" and _are_swapped(claim.tokens, index, alternative),
                "only_change": claim.uncovered.keys() == {token.term} and not turned,
                "never_given": not alike,
                "same_value": alternative in on_value,
                "timing": kind == "bound"
                and any(
                    t.term.startswith("order")
                    for t in claim.tokens[index : index + _ORDER_AFTER_BOUND]
                ),
                "both_said": any(token.term == other.term for token in claim.tokens),
                "advice": kind == "duty" and _ADVICE in (side, dict(other.sides)[scale]),
                "weakened": kind == "duty" and side > 0,
                "choices": kind == "link" and any(("duty0", 1) in t.sides for t in claim.tokens),
            }
            features |= here.contrast(alternative, alike)
            marks, same_subject = (
                claim.span(index, index),
                bool(subject_of(claim, index, index, alternative)),
            )
            yield Signal(
                "opposite", features, "condition", marks, alternative, same_subject=same_subject
            )


def _is_negated(tokens: list[Token], index: int) -> bool:
    """Whether another word denies it: "prohibited" is not negated, and "not allowed" is."""
    if tokens[index].denies:
        tokens = [*tokens[:index], replace(tokens[index], denies=False), *tokens[index + 1 :]]
    return is_denied_at(tokens, index)


def _are_swapped(tokens: Sequence[Token], index: int, alternative: SourcePlace) -> bool:
    """Whether the things on either side change places too: "A before B" is "B after A"."""
    theirs = alternative.unit.tokens
    left, right = weighted(tokens[:index]).keys(), weighted(tokens[index + 1 :]).keys()
    before, after = weighted(theirs[: alternative.first]), weighted(theirs[alternative.first + 1 :])
    return len(left & after) + len(right & before) > len(left & before) + len(right & after)


def _follows_denial(tokens: Sequence[Token], index: int) -> bool:
    return any(token.denies and token.clause == tokens[index].clause for token in tokens[:index])


def _is_other_amount(claim: Alignment, index: int, alternative: SourcePlace) -> bool:
    """Whether the period follows a value that was worked out for it, and not the alternative's."""
    amounts = [claim.tokens[at].term for at in claim.confirmed if 0 < index - at <= NEARBY]
    amounts = amounts or [claim.tokens[at].term for at in claim.confirmed]
    theirs = alternative.unit.tokens[max(0, alternative.first - NEARBY) : alternative.first]
    given = [token.term for token in theirs if token.value]
    return bool(amounts and given) and set(amounts).isdisjoint(given)


def _elsewhere(claim: Alignment, token: Token) -> Iterator[SourcePlace]:
    """The same word in the other likely units."""
    for place in claim.candidates[LIKELIEST:]:
        for index in place.unit.sided:
            if place.unit.tokens[index].term == token.term:
                yield place.at(index, index)


def _limited(tokens: Sequence[Token], index: int) -> str | None:
    """The term of the value that a limit such as "at least" stands beside."""
    for at in (index + 1, index - 1, index + 2, index + 3, index - 2):
        if 0 <= at < len(tokens) and (value := tokens[at].value) and not value.loose:
            return tokens[at].term
    return None


def _neighbours(tokens: Sequence[Token], index: int, place: SourcePlace) -> int:
    """On how many sides the nearest word is the same."""
    pairs = zip(_beside(tokens, index), _beside(place.unit.tokens, place.first), strict=True)
    return sum(ours == theirs for ours, theirs in pairs if ours)


def _beside(tokens: Sequence[Token], index: int) -> tuple[str, str]:
    """The nearest word that says something, on each side."""
    before = (token.term for token in reversed(tokens[:index]) if token.weight)
    return next(before, ""), next((token.term for token in tokens[index + 1 :] if token.weight), "")
