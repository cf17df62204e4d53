"""Picks the values from which a claim's value may have been worked out."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, islice

from rag_guard.scorers.quick.alignment import CLOSEST, LIKELIEST, Alignment
from rag_guard.scorers.quick.arithmetic import Route, Steps, is_rate_times, is_same_rate, steps
from rag_guard.scorers.quick.matching import matches_of, mentions, values_in, with_rows
from rag_guard.scorers.quick.places import value_at
from rag_guard.scorers.text.lexicon import PERIODS
from rag_guard.scorers.text.tokens import (
    Token,
    firm_values,
    has_role,
    hedge,
    period_of,
)
from rag_guard.scorers.text.values import IDENTIFIERS, UnitOfMeasure, Value

_OPERANDS = 6
_CALENDAR = ("date", "time", "weekday")
_MONTHS_IN_A_YEAR = Value("number", (12,), UnitOfMeasure("month", "duration", 2_629_800))
_MONTH, _YEAR = PERIODS.index("month"), PERIODS.index("year")
MOST_OPERANDS = 2 * _OPERANDS
_AMOUNT_DIGITS = 3
"""An amount of more significant digits would be written with a separator."""
_LEAST_COVERAGE = 0.25
"""Below this, the likeliest units are too unrelated to lend their values."""


def rates_near(claim: Alignment) -> list[tuple[Value, int]]:
    """The rates of the likeliest units, with their periods."""
    return [
        (value_at(place), period)
        for place in values_in(claim.candidates[:CLOSEST])
        if (period := period_of(place.unit.tokens, place.first)) is not None
    ]


def is_converted_rate(
    claim: Alignment, index: int, leeway: str, rates: Sequence[tuple[Value, int]]
) -> bool:
    """Whether the value is one of `rates`, for another period or length of time."""
    said, ours = claim.value(index), period_of(claim.tokens, index)
    if ours is None:
        if not rates:
            return False
        times = [t.value for t in (*claim.tokens, *claim.context.question) if t.value]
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
    return has_role((*claim.tokens, *claim.context.question), "total")


def _is_yearly(token: Token) -> bool:
    unit = token.value.unit.name if token.value else ""
    return unit == "year" or ("period", _YEAR) in token.sides


def calls_for_sums(claim: Alignment) -> bool:
    """Whether the question brings a value of its own, or either side speaks of a total."""
    return bool(firm_values(claim.context.question)) or speaks_of_total(claim)


def may_be_calculated(claim: Alignment, index: int) -> bool:
    """Whether there is something to work the value out from, and a sign that this was done."""
    said, tokens = claim.value(index), claim.tokens
    if said.kind in IDENTIFIERS or is_like_a_code(claim, index) or not operands(claim, said):
        return False
    # A day of the week follows from a date, and a table may add a column of its own.
    follows = said.kind == "weekday" or claim.statement.form == "cell"
    return follows or is_cued(claim) or bool(hedge(tokens, index)) or calls_for_sums(claim)


def is_like_a_code(claim: Alignment, index: int) -> bool:
    """Whether it is a long run of digits in prose, as a door code is and an amount is not."""
    token = claim.tokens[index]
    written = claim.context.answer[token.start : token.end]
    is_number = token.value is not None and token.value.kind == "number"
    is_prose = claim.statement.form not in ("code", "cell")
    return (
        is_number and is_prose and written.isdigit() and len(written.rstrip("0")) > _AMOUNT_DIGITS
    )


def is_cued(claim: Alignment) -> bool:
    """Whether its own words, or those that it stands under, speak of working something out."""
    words = claim.context.lexicon
    working = words.group("working")
    in_lead = not working.isdisjoint(words.terms(claim.statement.lead))
    return in_lead or any(t.term in working or "total" in t.roles for t in claim.tokens)


def operands(claim: Alignment, said: Value) -> int:
    """How many values the exchange has from which one like `said` could come, up to a dozen."""

    def serves(value: Value) -> bool:
        if said.kind == "weekday":
            return value.kind == "date"
        if said.kind != "number":
            return value.kind in _CALENDAR
        if said.unit.dimension == "duration" and value.kind in _CALENDAR:
            return True
        ratio = said.unit.dimension in ("", "percent")
        return value.kind == "number" and (
            ratio or value.unit.dimension in ("", said.unit.dimension)
        )

    context = claim.context
    given = (v for source in context.all_sources.values() for v in source.values)
    values = chain((token.value for token in context.said_before if token.value), given)
    return len(list(islice((v for v in values if not v.loose and serves(v)), MOST_OPERANDS)))


def derivation(claim: Alignment, index: int, earlier: Sequence[Value], leeway: str) -> Steps:
    """How the value at `index` follows from those of the exchange."""
    said = claim.value(index)
    tokens = [*claim.without(index, index), *claim.context.question]
    is_monthly = period_of(claim.tokens, index) == _MONTH
    nearby = _nearby(claim, said, with_siblings=is_monthly or calls_for_sums(claim))
    asked = [token.value for token in claim.context.question if token.value]
    if said.unit.dimension != "duration" and (is_monthly or any(map(_is_yearly, tokens))):
        asked.append(_MONTHS_IN_A_YEAR)

    def is_founded(at: int, value: Value) -> bool:
        """Two wrong values must not vouch for each other."""
        if at in claim.confirmed or value.unit.dimension in ("", "duration"):
            return True
        if mentions(claim.context.said_before, value) or matches_of(claim, value, ""):
            return True
        return Route.NONE < steps(value, asked[:_OPERANDS], nearby, "").route < Route.TWO_STEPS

    others = [(at, t.value) for at, t in enumerate(claim.tokens) if t.value and at != index]
    own = [value for at, value in others[:_OPERANDS] if is_founded(at, value)]
    stated = [v for v in dict.fromkeys([*own, *asked, *earlier]) if v != said and _is_operand(v)]
    return steps(said, stated[:_OPERANDS], nearby, leeway)


def _is_operand(value: Value) -> bool:
    """A bare 1 would make a result of every neighbour."""
    return value.amounts != (1,) or bool(value.unit.dimension and not value.loose)


def _nearby(claim: Alignment, said: Value, *, with_siblings: bool) -> list[Value]:
    if not claim.context.on_topic and claim.coverage < _LEAST_COVERAGE:
        return []
    places = claim.candidates[:LIKELIEST]
    nearby = []
    for place in values_in(with_rows(places) if with_siblings else places):
        nearby.append(value := value_at(place))
        if place.unit.column and value.kind == "number" and not value.unit.name:
            nearby.append(value._replace(unit=said.unit))  # A bare field may be a price.
    if places and calls_for_sums(claim):
        # A total may draw on a sentence that shares no word with it.
        nearby += islice(places[0].source.values, MOST_OPERANDS)
    return [v for v in dict.fromkeys(nearby) if _is_operand(v)][: _OPERANDS + 2]
