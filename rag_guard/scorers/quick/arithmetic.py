"""Whether a claim's value follows from others by a step or two of arithmetic."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import chain, combinations, islice, permutations
from typing import NamedTuple

from rag_guard.scorers.quick.alignment import CLOSEST, LIKELIEST, Alignment
from rag_guard.scorers.quick.matching import matches_of, mentions, values_in, with_rows
from rag_guard.scorers.quick.places import value_at
from rag_guard.scorers.text.lexicon import PERIODS
from rag_guard.scorers.text.tokens import (
    Token,
    firm_values,
    has_role,
    hedge,
    period_of,
    telling,
)
from rag_guard.scorers.text.values import IDENTIFIERS, UnitOfMeasure, Value, close

_DAY = 86_400
_NEAR = 0.3
_SECONDS = (1, 60, 3_600, _DAY, 7 * _DAY, 365 * _DAY / 12, 365 * _DAY / 4, 365 * _DAY)
"""The length of each of `PERIODS`."""
_COUNTED = {("week", "month"): 4, ("day", "month"): 30, ("week", "year"): 52}
"""How people count where one period does not go evenly into another."""
_TWO_STEP_OPERANDS = 7
_ROUND_BLUR = 5
_DAY_MINUTES = 1440
_ANY_YEAR = 2001
_SHORTEST_MONTH = 28
_MONTH_SLACK = 2.5
"""In days: months differ in length."""
_MONTH_DAYS = 30.44
_HALF_A_MONTH = 0.5

_OPERANDS = 6
_CALENDAR = ("date", "time", "weekday")
_MONTHS_IN_A_YEAR = Value("number", (12,), UnitOfMeasure("month", "duration", 2_629_800))
_MONTH, _YEAR = PERIODS.index("month"), PERIODS.index("year")
MOST_OPERANDS = 2 * _OPERANDS
_AMOUNT_DIGITS = 3
"""An amount of more significant digits would be written with a separator."""
_LONG_QUESTION = 100
_REACH = 20
"""In tokens: about a sentence."""
_LEAST_COVERAGE = 0.25
"""Below this, the likeliest units are too unrelated to lend their values."""


class Route(IntEnum):
    """From what a value follows, the likeliest way first."""

    NONE = 0
    STATED = 1
    """From values that the answer and the question state."""
    BOTH = 2
    """From those and nearby values of the passages."""
    NEARBY = 3
    TWO_STEPS = 4


class Steps(NamedTuple):
    """How a value follows from others."""

    route: Route = Route.NONE
    luck: float = 0
    """The chance that some result would have matched a wrong value of that size as well."""


def steps(said: Value, stated: Sequence[Value], nearby: Sequence[Value], hedge: str) -> Steps:
    """The shortest way to arrive at `said`."""
    both = list(dict.fromkeys([*stated, *nearby]))
    if said.kind in ("date", "time"):
        follows = _is_shifted_date if said.kind == "date" else _is_shifted_time
        if follows(said, nearby):
            return Steps(Route.NEARBY)
        return Steps(Route.BOTH if follows(said, both) else Route.NONE)
    if said.kind != "number":
        return Steps()
    attempts = (
        (Route.STATED, _one_step(said, stated)),
        (Route.STATED, _two_steps(said, stated)),
        (
            Route.BOTH,
            (r for a in stated for b in nearby if a != b for r in _one_step(said, (a, b))),
        ),
        (Route.STATED, _between(said, stated)),
        (Route.NEARBY, _one_step(said, nearby)),
        (Route.NEARBY, _between(said, both)),
        (Route.TWO_STEPS, _two_steps(said, both[:_TWO_STEP_OPERANDS])),
    )
    near: set[float] = set()
    for route, results in attempts:
        leeway = hedge if route < Route.TWO_STEPS else ""
        found = [(a, r) for r in results for a in said.amounts if abs(a - r) < _NEAR * a]
        near.update(result for _, result in found)
        for amount, result in found:
            if close(amount, said, result, leeway):
                # Round numbers meet by chance more often than their digits suggest.
                blur = max(
                    said.step * (_ROUND_BLUR if amount % 10 == 0 else 1), amount / 10 * bool(leeway)
                )
                return Steps(route, min(len(near) * blur / (2 * _NEAR * amount), 1))
    return Steps()


def is_same_rate(said: Value, ours: int, given: Value, theirs: int, hedge: str) -> bool:
    """Whether `said` per one period is `given` per another."""
    if ours == theirs or not said.kind == given.kind == "number" or said.unit != given.unit:
        return False
    short, long = sorted((ours, theirs))
    exact = _SECONDS[long] / _SECONDS[short]
    return any(
        close(
            said.amounts[0], said, given.amounts[0] * times ** (1 if ours > theirs else -1), hedge
        )
        for times in (exact, _COUNTED.get((PERIODS[short], PERIODS[long]), exact))
    )


def is_rate_times(said: Value, time: Value, given: Value, period: int, hedge: str) -> bool:
    """Whether `said` is what `given` per period comes to in that time."""
    if time.unit.dimension != "duration" or not said.kind == given.kind == "number":
        return False
    times = round(time.amounts[0] * time.unit.size / _SECONDS[period])
    exact = given.amounts[0] * times
    return times > 1 and said.unit == given.unit and close(said.amounts[0], said, exact, hedge)


def _sorted(said: Value, values: Sequence[Value]) -> tuple[list[float], list[float], list[float]]:
    """The amounts that could be added up to `said`, the factors and the percentages."""
    alike, factors, shares = [], [], []
    for value in values:
        if value.kind != "number" or not (amount := value.amounts[0]):
            continue
        unit = value.unit
        if unit.dimension == said.unit.dimension and unit.dimension:
            alike.append(amount * unit.size / said.unit.size)
        elif unit.name == "cent" and said.unit.dimension in ("dollars", "euros", "pounds"):
            alike.append(amount / 100)
        elif not said.unit.dimension:
            alike += [amount] * (unit.name != "percent")
        if unit.name == "percent":
            shares.append(amount / 100)
        elif amount != 1 and not _is_foreign_to_time(said, value) and not _is_squared(said, value):
            factors.append(amount)
    return alike, factors, shares


def _is_squared(said: Value, value: Value) -> bool:
    """Dollars times dollars are no dollars. A time may still be "per day"."""
    return said.unit.dimension == value.unit.dimension not in ("", "duration", "percent")


def _is_foreign_to_time(said: Value, value: Value) -> bool:
    """Days times dollars are no days."""
    return said.unit.dimension == "duration" and value.unit.dimension not in ("", "duration")


def _one_step(said: Value, values: Sequence[Value]) -> Iterator[float]:
    alike, factors, shares = _sorted(said, values)
    for a, b in combinations(alike, 2):
        yield from (a + b, abs(a - b))
    for a in alike:
        for factor in factors:
            yield from (a * factor, a / factor) if factor != a else ()
        for share in shares:
            yield from (a * share, a * (1 + share), a * (1 - share))
    if said.unit.name == "percent":
        yield from (100 - a for a in alike)
        for a, b in permutations(factors, 2):
            yield from (100 * a / b, 100 * abs(a - b) / b)
    elif said.unit.dimension in ("", "duration"):
        others = [v.amounts[0] for v in values if v.amounts and _is_foreign_to_time(said, v)]
        for group in (factors, others):
            yield from (a / b for a, b in permutations(group, 2) if b)


def _two_steps(said: Value, values: Sequence[Value]) -> Iterator[float]:
    alike, factors, shares = _sorted(said, values)
    if len(alike) > 2:
        yield sum(alike)
    for a, b, c in combinations(alike, 3):
        yield from (a + b + c, abs(a + b - c), abs(a + c - b), abs(b + c - a))
    for a, b in permutations(alike, 2):
        for factor in factors:
            if factor not in (a, b):
                yield from (a * factor + b, abs(a * factor - b), (a - b) * factor, (a + b) * factor)
        for share in shares:
            yield from ((a - b) * share, (a + b) * (1 - share), a * (1 - share) + b)
    for a in alike:
        for first, second in combinations([f for f in factors if f != a], 2):
            yield from (a * first * second, a * abs(first - second))


def _between(said: Value, values: Sequence[Value]) -> Iterator[float]:
    """The time from one date, or time of day, to another."""
    if said.unit.dimension not in ("duration", ""):
        return
    size = said.unit.size if said.unit.dimension else _DAY
    dates = [value.dates[0] for value in values if value.kind == "date"]
    for a, b in combinations(dates, 2):
        if a[0] and b[0] and said.unit.name in ("year", ""):
            yield abs(a[0] - b[0])
        first, last = _day(a, b[0]), _day(b, a[0])
        if first and last:
            days = abs((last - first).days)
            yield from (days * _DAY / size, (days + 1) * _DAY / size)
    times = [value.amounts[0] for value in values if value.kind == "time"]
    for start, end in permutations(times, 2):
        yield (end - start) % _DAY_MINUTES * 60 / size


def _day(date: tuple[int | None, ...], year: int | None) -> datetime.date | None:
    try:
        return datetime.date(date[0] or year or _ANY_YEAR, date[1] or 0, date[2] or 0)
    except ValueError:
        return None


def _durations(values: Sequence[Value]) -> list[float]:
    numbers = (value for value in values if value.unit.dimension == "duration")
    return [value.amounts[0] * value.unit.size for value in numbers]


def _is_shifted_date(said: Value, values: Sequence[Value]) -> bool:
    target = said.dates[0]
    for value in values:
        if value.kind != "date":
            continue
        start = value.dates[0]
        first, last = _day(start, target[0]), _day(target, start[0])
        for seconds in _durations(values):
            days = seconds / _DAY
            if first and last:
                slack = 1 if days < _SHORTEST_MONTH or days % 1 == 0 else _MONTH_SLACK
                if days >= 1 and abs(abs((last - first).days) - days) <= slack:
                    return True
            elif start[0] and target[0]:
                months = 12 * (target[0] - start[0])
                months += target[1] - start[1] if target[1] and start[1] else 0
                if months and abs(abs(months) - days / _MONTH_DAYS) < _HALF_A_MONTH:
                    return True
    return False


def _is_shifted_time(said: Value, values: Sequence[Value]) -> bool:
    times = [time for value in values if value.kind == "time" for time in value.amounts]
    return any(
        (time + sign * seconds / 60) % _DAY_MINUTES in said.amounts
        for time in times
        for seconds in _durations(values)
        for sign in (1, -1)
    )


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
    asked = list(_asked_values(claim))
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


def _asked_values(claim: Alignment) -> Iterator[Value]:
    """Of a long question, only those at its end, or beside an "I" or a word of the claim."""
    question = claim.context.question
    words = telling(token for token in claim.tokens if not token.value)
    for at, token in enumerate(question):
        if token.value is None:
            continue
        near = question[max(0, at - _REACH // 2) : at + _REACH // 2]
        is_asked = len(question) <= _LONG_QUESTION or at >= len(question) - _REACH
        if is_asked or any(t.term in words or "speaker" in t.roles for t in near):
            yield token.value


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
