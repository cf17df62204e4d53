"""Whether a claim's value conflicts with a source's, or may be true beside it."""

from __future__ import annotations

from rag_guard.scorers.quick import matching
from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.derivation import may_be_calculated, speaks_of_total
from rag_guard.scorers.quick.places import stretch, value_at
from rag_guard.scorers.quick.signals import SourcePlace
from rag_guard.scorers.text.tokens import (
    hedge,
    period_of,
    telling,
)
from rag_guard.scorers.text.values import IDENTIFIERS, Value

_LARGEST_COUNT = 9_999
_OWN_WORDS_HELD = 0.75
_ASKED_WORDS_HELD = 0.5
"""The share of the claim's words, or else the question's, that the alternative's unit must hold."""


def conflicts(claim: Alignment, index: int, alternative: SourcePlace, *, is_copy: bool) -> bool:
    """Whether both cannot be true of one subject. `is_copy` says that their neighbours agree."""
    said, leeway = claim.tokens[index].value, hedge(claim.tokens, index)
    if said is None or said.loose or said.kind == "weekday":
        return False
    if _is_for_the_user(claim, index, alternative):
        return False
    if said.kind == "date" and _precision(said) != _precision(value_at(alternative)):
        return False
    if leeway:
        # "Above 20" conflicts with "above 50", but may well be said of 50 itself.
        shared = leeway != "about" and leeway == hedge(alternative.unit.tokens, alternative.first)
        return shared and not speaks_of_total(claim)
    return (
        is_copy or not may_be_calculated(claim, index) or only_replaces(claim, index, alternative)
    )


def only_replaces(claim: Alignment, index: int, alternative: SourcePlace) -> bool:
    """Whether nothing calls for arithmetic: the value just stands where the alternative does."""
    asking = claim.context.question
    # Two things or a comparison in the question call for it; "how old" does not.
    if speaks_of_total(claim) or any(_is_amount(t.value) or t.sides for t in asking[2:]):
        return False
    rest = telling(claim.without(index, index))
    least = _OWN_WORDS_HELD if rest else _ASKED_WORDS_HELD
    rest = rest or telling(asking)
    is_rate = period_of(claim.tokens, index) != period_of(
        alternative.unit.tokens, alternative.first
    )
    return bool(rest) and not is_rate and len(alternative.unit.holds(rest)) >= least * len(rest)


def affirms(claim: Alignment, index: int, alternative: SourcePlace) -> bool:
    """Whether an echoed value is put forward in the alternative's place, and not as the user's case."""
    token = claim.tokens[index]
    clause = [other for other in claim.tokens if other.clause == token.clause]
    if any(t.denies or not t.roles.isdisjoint(("conditions", "breaks")) for t in clause):
        return False
    if token.value and (meets := matching.meets_limit(token.value, alternative)) is not None:
        return not meets
    words = telling(t for t in clause if not t.value)
    return 2 * len(alternative.unit.holds(words)) > len(words)


def _is_amount(value: Value | None) -> bool:
    """Whether one could calculate with it, as one cannot with an order's number."""
    if value is None or value.kind in IDENTIFIERS or (value.loose and not value.unit.dimension):
        return False
    return not (
        value.kind == "number" and not value.unit.name and value.amounts[0] > _LARGEST_COUNT
    )


def _is_for_the_user(claim: Alignment, index: int, alternative: SourcePlace) -> bool:
    """Whether it says "for you" or "your time" of a value that the source gives in general."""
    addressee = claim.context.lexicon.group("addressee")
    after = stretch(claim.tokens[index:], 0, 0)
    named = any(
        t.capital for t in alternative.unit.tokens[alternative.last + 1 : alternative.last + 2]
    )
    in_a_zone = named and value_at(alternative).kind == "time"
    ours, theirs = (
        any(t.term in addressee for t in side) for side in (after, alternative.unit.tokens)
    )
    return in_a_zone or (ours and not theirs)


def _precision(value: Value) -> int:
    """1 for a year, 2 for a month and 3 for a day."""
    parts = value.dates[0] if value.dates else ()
    return max((number for number, part in enumerate(parts, 1) if part), default=0)
