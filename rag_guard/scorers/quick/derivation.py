"""Picks the values from which a claim's value may have been worked out."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.arithmetic import Steps, is_rate_times, is_same_rate, period_of, steps
from rag_guard.scorers.quick.matching import matches_of, mentions, values_in, with_rows
from rag_guard.scorers.quick.slots import value_at
from rag_guard.text.lexicon import PERIODS
from rag_guard.text.tokens import Token
from rag_guard.text.values import Unit, Value

_OPERANDS = 6
_MONTHS_IN_A_YEAR = Value("number", (12,), Unit("month", "duration", 2_629_800))
_MONTH, _YEAR = PERIODS.index("month"), PERIODS.index("year")


def rates_near(claim: Alignment) -> list[tuple[Value, int]]:
    """The rates of the likeliest units, with their periods."""
    return [
        (value_at(place), period)
        for place in values_in(claim.candidates[:3])
        if (period := period_of(place.unit.tokens, place.first)) is not None
    ]


def is_converted_rate(
    claim: Alignment, index: int, leeway: str, rates: Sequence[tuple[Value, int]]
) -> bool:
    """Whether the value is one of `rates`, for another period or length of time."""
    said, ours = claim.tokens[index].value, period_of(claim.tokens, index)
    assert said is not None
    if ours is None:
        if not rates:
            return False
        times = [t.value for t in (*claim.tokens, *claim.setting.question) if t.value]
        return any(is_rate_times(said, time, *rate, leeway) for rate in rates for time in times)
    # Where the passage has its own price for a year, twelve months are not that.
    if any(period == ours and given.unit == said.unit for given, period in rates):
        return False
    own = [
        (token.value, period)
        for at, token in enumerate(claim.tokens)
        if token.value and (period := period_of(claim.tokens, at)) is not None
    ]
    return any(is_same_rate(said, ours, given, period, leeway) for given, period in (*rates, *own))


def speaks_of_total(claim: Alignment) -> bool:
    return any("total" in token.roles for token in (*claim.tokens, *claim.setting.question))


def _is_yearly(token: Token) -> bool:
    unit = token.value.unit.name if token.value else ""
    return unit == "year" or ("period", _YEAR) in token.sides


def _is_operand(claim: Alignment, index: int) -> bool:
    """Whether a value of the claim rests on something, so that two wrong ones prove nothing."""
    value = claim.tokens[index].value
    if value is None or index in claim.confirmed:
        return value is not None
    is_count = value.kind == "number" and value.unit.dimension in ("", "duration")
    return (
        is_count or mentions(claim.setting.said_before, value) or bool(matches_of(claim, value, ""))
    )


def derivation(claim: Alignment, index: int, earlier: Sequence[Value], leeway: str) -> Steps:
    said = claim.tokens[index].value
    assert said is not None
    related = claim.setting.on_topic or claim.coverage >= 0.25
    tokens = [*claim.tokens[:index], *claim.tokens[index + 1 :], *claim.setting.question]
    own = [t for at, t in enumerate(claim.tokens) if at != index and _is_operand(claim, at)]
    stated = [t.value for t in own + claim.setting.question if t.value and t.value.amounts != (1,)]
    is_monthly = period_of(claim.tokens, index) == _MONTH
    if said.unit.dimension != "duration" and (is_monthly or any(map(_is_yearly, tokens))):
        stated.append(_MONTHS_IN_A_YEAR)
    places = with_rows(claim.candidates[:4]) if is_monthly else claim.candidates[:4]
    nearby = [value_at(place) for place in values_in(places) if related]
    if nearby and speaks_of_total(claim):
        # A total may draw on a sentence that shares no word with it.
        nearby += islice(claim.candidates[0].source.values, 2 * _OPERANDS)
    nearby = [value for value in dict.fromkeys(nearby) if value.amounts != (1,)][:_OPERANDS]
    stated = [value for value in dict.fromkeys([*stated, *earlier]) if value != said]
    return steps(said, stated[:_OPERANDS], nearby, leeway)
