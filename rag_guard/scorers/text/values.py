"""Typed values, when two of them mean the same, and how links, contacts and code are found."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from rag_guard.scorers.text.lexicon import any_of, common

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

_HINT = re.compile(r"[\d@_`/.A-Z-](?:(?<=[\d@_`/])|(?<=--)|(?<=\.)[A-Za-z]|(?<=[a-z][A-Z]))")
_PATH = r"[\w\-./?#=&%~+:@]{0,500}"
_LABEL = r"[A-Za-z\d-]{1,63}\."
_WORDLIKE = any_of(common("wordlike_domains"))
_DOMAIN = (
    rf"(?=[A-Za-z\d-]{{1,63}}+\.[A-Za-z\d])(?:(?:{_LABEL}){{1,5}}"
    rf"(?:(?:com?|org|gov|ac|net|edu)\.[a-z]{{2}}|{any_of(common('domains'))}|{_WORDLIKE}(?=/))"
    rf"|[a-z\d]{{1,30}}-(?:{_LABEL}){{1,4}}{_WORDLIKE})(?![\w(\[=]|\.[a-z])"
)
_BRAND = re.compile(r"[A-Z]\w*\.(?:com|net|io|ai|co|dev|app|tv|fm)|[A-Za-z]\.\w+|[\d.]+\.\w\w")
"""Such as "Socket.io", and a column of a table that goes by one letter."""
# Scraped pages lose the space beside a contact. Each match ends at such a place.
_GLUED = re.compile(
    r"[a-z\d](?:(?=https?://)|(?<!w)(?=www\.\w)|(?<=\d{3}[-. ]\d{4})(?=[A-Za-z][a-z]{2})"
    r"|(?<=[a-z]{3})(?=\(\d{3}\) ?\d|\+\d\d? ?[\d(]|\d{3}[-.]\d{3}[-.]\d{4}))"
    r"|\.(?:com|org|net|gov|edu|example)(?=[A-Z][a-z]|\(?\d{3}\b)"
)
_MAY_BE_GLUED = re.compile(r"[@:.\d](?:(?<=@)|//|(?<=www\.)|(?<=\d)\d\d\)?[-. ]\d{3})")
_TIMESTAMP = r"\d{4}-\d\d-\d\dT[\d:.]{5,18}(?:Z|[+-][\d:]{2,5})?|\d\d:\d\d[\d:.]{0,13}Z"
_IDENTIFIER = re.compile(
    r"`(?P<quoted>[^`\n]{1,200})`"
    r"|(?<![\w@./°-])(?=[a-z]{0,40}+[\d@_/.A-Z(+:-])(?:"
    rf"(?P<time>{_TIMESTAMP}|\d{{4}}Q[1-4]\b|[1-4]Q(?:\d\d){{0,2}}\b)"
    r"|(?P<email>[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,5})"
    rf"|(?P<url>(?:https?://|www\.){_PATH}"
    rf"|{_DOMAIN}(?:/{_PATH})?)"
    r"|(?P<phone>(?:\+\d{1,3}[ .-]?(?:\(\d{1,4}\)[ .-]?)?|\(\d{2,5}\)[ .-]?|(?=0\d))"
    r"\d{1,10}(?:[ ./-]\d{2,10}){0,5}|(?:1[-.])?\d{3,4}[-. ]\d{3,4}[-. ]\d{4}|\d{3}-\d{4})"
    r"(?!\w|:\d)"
    r"|(?P<code>--[a-z][\w-]{1,60}|\d{1,4}(?:\.\d{1,4}){2,3}(?!\d)"
    r"|/[a-z][\w-]{0,60}(?:/[\w.{}-]{1,60}){1,10}"
    r"|[A-Za-z][A-Za-z\d]{0,40}(?:_[A-Za-z\d]{1,40}){1,10}"
    r"|[a-z]{2,20}(?:[A-Z][a-z]{1,20}){1,8}(?!\w)"
    r"|(?:[A-Z]{1,10}-){1,3}\d[A-Z\d]{0,30}(?:-[A-Z\d]{1,20}){0,6}(?!\w)"
    r"|(?=[\w]{0,30}\d)(?=\d{0,30}[A-Za-z])[A-Za-z\d]{2,40}(?:[-.](?=[A-Z\d])[A-Z\d]{1,20}\b){0,6}))",
    re.ASCII,
)
_MEASURE = re.compile(
    r"\d+([A-Za-z]+)(?:\d\d)?(?:[-.]\w+)*|(?:USD|EUR|GBP|CHF|R[sp]|FY|[xTQ])\d+[-.\w]*"
)
_PLAIN_NUMBER = re.compile(r"[\d.,:%$ -]+")
_NOT_A_PHONE = re.compile(r"\d\d?[./-]\d\d?[./-]\d{2,4}\b.*|\d{1,3}(?:\.\d{3})+|\d\d\.\d\d-[\d.]+")
_LEAST_PHONE_DIGITS = 7
_PLAIN_GAPS = str.maketrans("\u2010\u2011\u00a0\u202f", "--  ")
_SEVERAL_MEASURES = re.compile(
    r"\d+h\d\d?m(?:in)?|\d+m\d\d?s|\d+k?m[23]|\d+(?:x\d+){1,2}(?:[cm]?m|in|ft|px)?"
)
_VERSION = re.compile(r"[vV]\d+(?:\.\d+)+")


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


def identifiers(text: str, units: Container[str]) -> Iterator[tuple[int, int, Value]]:
    """The identifiers of `text`, in order and with offsets. `units` tells "5GB" from "4F7A"."""
    if not _HINT.search(text):
        return
    if not text.isascii():
        text = text.translate(_PLAIN_GAPS)
    cuts = [m.end() for m in _GLUED.finditer(text)] if _MAY_BE_GLUED.search(text) else []
    # What is quoted as code stays whole.
    for first, last in pairwise([0, *([] if "`" in text else cuts), len(text)]):
        for start, end, value in _identifiers(text[first:last], units):
            yield first + start, first + end, value


def _identifiers(text: str, units: Container[str]) -> Iterator[tuple[int, int, Value]]:
    for match in _IDENTIFIER.finditer(text):
        kind = match.lastgroup or ""
        start, written = match.start(kind), match[kind].rstrip(".,:?")
        if kind == "quoted":
            inner = _IDENTIFIER.fullmatch(written)
            if not written.strip() or _PLAIN_NUMBER.fullmatch(written):
                continue
            kind = inner.lastgroup or "" if inner and not _BRAND.fullmatch(written) else "code"
        if kind == "code" and _VERSION.fullmatch(written):
            start, written = start + 1, written[1:]
            if written.count(".") == 1:
                continue  # Read as a number, as it is without its "v".
        if value := _value(kind, written, units):
            yield start, start + len(written), value


def _value(kind: str, written: str, units: Container[str]) -> Value | None:
    if kind == "time" or (kind == "url" and _BRAND.fullmatch(written)):
        return None
    if kind == "email":
        return Value("email", key=written.lower())
    if kind == "url":
        key = re.sub(r"^(?:https?://)?(?:www\.)?", "", written.lower()).rstrip("/")
        return Value("url", key=key) if key else None
    if kind == "phone":
        digits = re.sub(r"\(0\)|\D", "", written)
        is_range = re.fullmatch(r"\d\d0-\d{3}0", written)
        if len(digits) < _LEAST_PHONE_DIGITS or is_range or _NOT_A_PHONE.fullmatch(written):
            return None
        return Value("phone", key=digits)
    if _SEVERAL_MEASURES.fullmatch(written):
        return None
    if measure := _MEASURE.fullmatch(written):
        ending = (measure[1] or "").lower()
        if not ending or ending in units or ending in common("number_endings") or len(ending) > 3:
            return None
    if re.fullmatch(
        r"\d{1,3}(?:\.\d{3})+|\d\d?\.\d\d?\.\d{4}|\d{4}\.\d\d?\.\d\d?|\d\d\.\d\d\.\d\d", written
    ):
        return None
    return Value("code", key=written.lower())
