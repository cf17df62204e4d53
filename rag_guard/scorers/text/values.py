"""Typed values, and when two of them mean the same."""

from __future__ import annotations

import math
import re
from typing import Literal, NamedTuple

ValueKind = Literal["number", "date", "time", "weekday", "url", "email", "phone", "code"]
Date = tuple[int | None, int | None, int | None]
IDENTIFIERS = ("url", "email", "phone", "code")

_CONVERSION_ERROR = 0.025
_ABOUT = 0.1
_ABOUT_MINUTES = 10
_BOUND = 0.25
THOUSANDTH = 10.0**-3
_WITH_CENTS = {"dollars", "euros", "pounds", "francs", "zlotys", "roubles", "kronor", "lira"}
_MONEY = _WITH_CENTS | {"yen", "rupees", "won", "riyals", "dirhams", "baht", "dong"}


class UnitOfMeasure(NamedTuple):
    """A unit of measurement; `size` is relative to the others of its `dimension`."""

    name: str = ""
    dimension: str = ""
    size: float = 1


NO_UNIT = UnitOfMeasure()


class Value(NamedTuple):
    """A value as it was written. Where the spelling is ambiguous, each reading is kept."""

    kind: ValueKind
    amounts: tuple[float, ...] = ()
    """A number in its unit, a time in minutes, or days of the week from 0."""
    unit: UnitOfMeasure = NO_UNIT
    step: float = 1
    """What its last digit is worth: for a century, 100 years."""
    dates: tuple[Date, ...] = ()
    """Year, month and day, as far as they are given."""
    key: str = ""
    """The normal form of an identifier."""
    loose: bool = False
    """Whether the words may be no value at all, as in "a day". It supports, and claims nothing."""
    spelled: bool = False
    negative: bool = False
    """Whether it follows a minus. Only temperatures heed it: "-5%" is also "a fall of 5%"."""

    @property
    def term(self) -> str:
        """What stands for the value among the terms of a sentence."""
        if self.dates:
            year, month, day = self.dates[0]
            return f"#{month}/{day}" if month else f"#{year}"
        return f"#{self.key or format(self.amounts[0], '.10g')}"

    @property
    def is_money(self) -> bool:
        return self.unit.dimension in _MONEY

    @property
    def parts(self) -> list[str]:
        """The words of a piece of code, such as a command with its options."""
        return re.findall(r"[\w./{}-]+", re.sub(r"<[^<>]{0,40}>", " ", self.key))


def comparable(a: Value, b: Value) -> bool:
    """Whether one could stand in the other's place."""
    if a.kind != b.kind:
        return {a.kind, b.kind} <= {"url", "email", "phone"}
    if a.kind == "date":
        return any(x and y for x, y in zip(a.dates[0], b.dates[0], strict=True))
    return a.unit.dimension == b.unit.dimension


def same(said: Value, given: Value, hedge: str = "") -> bool:
    """Whether `given` bears out `said`, which follows a hedge: "about", "above" or "below"."""
    if said.kind != given.kind:
        if said.unit.name and given.dates and not given.dates[0][1]:
            # A price of 1980 in a record reads like a year.
            return same(said, Value("number", (given.dates[0][0] or 0,)), hedge)
        return _same_across_kinds(said, given) or _same_across_kinds(given, said)
    if said.kind == "number":
        if len(said.amounts) == len(given.amounts) == 1:
            return _same_amount(said.amounts[0], said, given.amounts[0], given, hedge)
        return any(
            _same_amount(amount, said, other, given, hedge)
            for amount in _readings(said, given)
            for other in _readings(given, said)
        )
    if said.kind == "date" and said.step > 1:
        first, year = said.dates[0][0] or 0, given.dates[0][0] or 0
        return first <= year < first + said.step
    if said.kind == "date":
        return any(_same_date(a, b) for a in said.dates for b in given.dates)
    if said.kind == "weekday":
        return set(said.amounts) <= set(given.amounts)
    if said.kind == "time":
        slack = _ABOUT_MINUTES if hedge == "about" and said.amounts[0] % 15 == 0 else 0
        return any(abs(ours - theirs) <= slack for ours in said.amounts for theirs in given.amounts)
    if said.kind == "phone":
        # One of them may lack the country code, or the zero that stands for it.
        short, long = sorted((said.key.lstrip("0"), given.key.lstrip("0")), key=len)
        return long.endswith(short)
    return said.key == given.key or (said.kind == "url" and given.key.startswith(said.key + "/"))


def _readings(value: Value, other: Value) -> tuple[float, ...]:
    """In English "1,500" is not 1.5, unless the other may have carried that spelling over."""
    has_three_decimals = value.step == THOUSANDTH
    return value.amounts[:1] if has_three_decimals and other.step != value.step else value.amounts


def close(amount: float, said: Value, exact: float, hedge: str = "") -> bool:
    """Whether `amount`, a reading of `said`, is `exact` as a person would round it."""
    gap = abs(amount - exact)
    if gap <= 1e-9 * amount or (gap <= said.step / 2 and gap <= 0.05 * exact):
        return True
    if amount < 0 and exact < 0:
        return close(-amount, said, -exact, hedge and "about")
    if hedge == "about":
        return gap <= max(_ABOUT * exact, said.step / 2) and _is_round(amount, said.step, exact)
    if hedge:
        right_side = amount < exact if hedge == "above" else amount > exact
        return right_side and gap <= _BOUND * exact and _is_round(amount, said.step, exact)
    return False


def _is_round(amount: float, step: float, exact: float) -> bool:
    """Whether `amount` could be `exact` with digits dropped, and not just another number."""
    while amount and step < amount and math.isclose(amount / step / 10, round(amount / step / 10)):
        step *= 10
    return abs(amount - exact) < step


def _same_amount(amount: float, said: Value, other: float, given: Value, hedge: str) -> bool:
    ours, theirs = said.unit, given.unit
    if ours.dimension == theirs.dimension == "temperature":
        amount, other = -amount if said.negative else amount, -other if given.negative else other
    if ours == theirs or not (ours.name and theirs.name):
        if close(amount, said, other, hedge):
            return True
        if theirs.name == "percent" and not ours.name:
            return amount < 1 and close(amount * 100, said._replace(step=said.step * 100), other)
        if theirs.name:
            return False
        # Records give shares and cents as fractions.
        return ours.name in ("percent", "cent") and close(amount, said, other * 100)
    if ours.dimension != theirs.dimension:
        names = {ours.name, theirs.name}
        # A table may lack the word for "square".
        plain = {name.removeprefix("square_").removeprefix("cubic_") for name in names}
        if names == {"pound", "pound_weight"} or "count" in names or len(plain) == 1:
            return amount == other
        if "cent" in names and {ours.dimension, theirs.dimension} & _WITH_CENTS:
            return math.isclose(amount * ours.size, other * theirs.size)
        return False
    if ours.dimension == "temperature" and "degree" not in (ours.name, theirs.name):
        exact = other * 1.8 + 32 if ours.name == "fahrenheit" else (other - 32) / 1.8
        if abs(amount - exact) <= said.step / 2:
            return True
    else:
        exact = other * theirs.size / ours.size
    # A month is four weeks or thirty days, and a gigabyte 1,024 megabytes.
    slack = 0.09 if {ours.name, theirs.name} == {"week", "month"} else _CONVERSION_ERROR
    return close(amount, said, exact, hedge) or abs(amount - exact) <= slack * abs(exact)


def _same_date(said: Date, given: Date) -> bool:
    if any(a and b and a != b for a, b in zip(said, given, strict=True)):
        return False
    # The year is often left to be understood; a day or a month is not.
    finest = 2 if said[2] else 1 if said[1] else 0
    return given[finest] is not None


def _same_across_kinds(number: Value, other: Value) -> bool:
    """A bare number may be part of a date, or the hour in "9 to 5 pm"."""
    if number.kind != "number":
        return False
    amount = number.amounts[0]
    if other.kind == "date":
        year, month, day = other.dates[0]
        if not month:
            return amount == year
        dotted = [(day or 0) + month / scale for scale in (10, 100)] if number.step < 1 else []
        return not number.unit.name and any(
            math.isclose(amount, part) for part in (year, day, *dotted) if part
        )
    if other.kind == "time":
        # "1h30" and "1:30" are also lengths of time.
        if (
            number.unit.dimension == "duration"
            and amount * number.unit.size == other.amounts[0] * 60
        ):
            return True
        minutes, turn = int(amount) * 60 + round(amount % 1 * 100), 720 if amount < 13 else 1440
        is_hour = number.unit.name in ("", "hour") and amount <= 24
        return is_hour and any(minutes % turn == time % turn for time in other.amounts)
    return other.kind == "phone" and other.key == f"{amount:.0f}"
