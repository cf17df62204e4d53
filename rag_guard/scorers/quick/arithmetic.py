"""Whether a value follows from others by a step or two of arithmetic."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import combinations, permutations
from typing import NamedTuple

from rag_guard.scorers.text.lexicon import PERIODS
from rag_guard.scorers.text.values import Value, close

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
