"""Finds where the passages give a claim's value, and the values that could stand in its place."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from rag_guard.scorers.quick.alignment import CLOSEST, NEARBY, Alignment
from rag_guard.scorers.quick.places import value_at
from rag_guard.scorers.quick.signals import SourcePlace
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.scorers.text.passages import ParsedSource, Unit
from rag_guard.scorers.text.tokens import (
    AT_LEAST,
    AT_MOST,
    Token,
    firm_values,
    has_role,
    period_of,
    telling,
)
from rag_guard.scorers.text.values import IDENTIFIERS, THOUSANDTH, Value, comparable, same

_MOST_MATCHES = 12
_RESTS, _ASIDE = 0.6, 0.5
"""The shares of a claim's words in the unit that it rests on, and in an unrelated passage."""
_ID, _COUNT_KEYS = "id", "count total hits matches results"
_MOST_PARTS = 15
_MOST_VALUES = 40
_MOST_COMPARED = 300
_PLACEHOLDER = re.compile(r"<[^<>]+>|\{\w+\}|(?<=\()[a-z_, ]*(?=\))")
_MOST_PLACEHOLDERS = 3
_GLUED = re.compile(r"([\d.]+)([a-z]{1,4})")
SMALL_NUMBER = 10
"""Up to this, a bare number often counts things that the answer itself lists."""
_SHORTEST_RANGE = 3
"""A run of fewer days names each of them."""
_SHORTEST_STEM = 3
"""The least that a pattern must spell out before its first placeholder."""
_SLIGHT = 2
"""The words "one" and "both" are mostly no figures."""


def matches_of(claim: Alignment, said: Value, leeway: str) -> list[SourcePlace]:
    """Where the passages give `said`: among the likeliest units, and elsewhere."""
    found = [place for place in values_in(claim.candidates) if bears_out(said, place, leeway)]
    units = {place.unit for place in claim.candidates}
    for number, source in () if said.loose else claim.context.all_sources.items():
        limit = len(found) + _MOST_MATCHES
        for value, occurrences in source.values.items():
            if len(found) >= limit or not _may_match(said, value):
                continue
            if (plainly := _gives(source, value, said, leeway)) or _is_in_cents(said, value):
                found += [
                    SourcePlace(number, source, source.units[unit], index, index)
                    for unit, index in occurrences[:_MOST_MATCHES]
                    if source.units[unit] not in units and (plainly or source.units[unit].column)
                ]
    found = [p for p in found if not (p.unit.echo or _is_in_another_list(claim, said, p))]
    return [place for place in found if not _is_by_chance(claim, said, place)]


def _is_in_another_list(claim: Alignment, said: Value, place: SourcePlace) -> bool:
    """Whether it is one of many bare numbers, while the claim's own field has such a quantity."""
    unit, dimension = place.unit, said.unit.dimension
    if not (dimension and unit.column and unit.key) or value_at(place).unit.name:
        return False
    key = unit.key_terms
    if any(term in claim.terms or term in claim.context.asked for term in key):
        return False
    if not any(other is not unit and other.key_terms == key for other in unit.siblings):
        return False
    words = telling(token for token in claim.tokens if not token.value)
    return any(
        value_at(own).unit.dimension == dimension
        and len(own.unit.terms & words) >= max(_RESTS * len(words), 2)
        for own in values_in(claim.candidates)
    )


def counts_rows(claim: Alignment, index: int) -> bool:
    """Whether a bare number counts the rows of a result, as in "4 pending orders"."""
    said, after = claim.value(index), claim.tokens[index + 1 : index + 1 + NEARBY]
    if said.kind != "number" or said.unit.name or said.step != 1:
        return False
    counted = telling(takewhile(lambda token: token.weight and not token.value, after))
    rows = False
    for source in claim.context.sources.values() if counted else ():
        for first in (cells[0] for cells in source.columns.values() if len(cells) > 1):
            if _ID in (key := set(first.key_terms)):
                rows |= not counted.isdisjoint(key - {_ID} or first.subject[1] or source.about)
            elif _is_a_number(first) and not telling(first.tokens[: first.key]).isdisjoint(
                claim.terms
            ):
                return False  # It names a column of numbers.
    return rows


def count_fields(claim: Alignment) -> set[Unit]:
    """The fields that may say how many rows there are."""
    keys = claim.terms.keys() | lexicon("en").terms(_COUNT_KEYS).keys()
    return {
        cell
        for source in claim.context.sources.values()
        for cell, *others in source.columns.values()
        if not others and _is_a_number(cell) and not keys.isdisjoint(cell.key_terms)
    }


def _is_a_number(cell: Unit) -> bool:
    return any(value.kind == "number" for value in firm_values(cell.tokens[cell.key :]))


def _is_by_chance(claim: Alignment, said: Value, place: SourcePlace) -> bool:
    """Whether it stands in a passage about something else, while the claim has its own."""
    if not claim.candidates or said.kind in IDENTIFIERS or place.unit.column:
        return False
    best, context = claim.candidates[0], claim.context
    if place.passage == best.passage or place.passage not in context.sources or place.source.about:
        return False
    words = telling(token for token in claim.tokens if not token.value)
    if len(words) < 2 or len(best.unit.holds(words)) < _RESTS * len(words):
        return False
    words |= telling(token for token in context.question if not token.value)
    in_passage = sum(term in place.source.holding for term in words)
    return not place.unit.holds(words) and in_passage <= _ASIDE * len(words)


def alternatives_of(claim: Alignment, said: Value, leeway: str) -> list[SourcePlace]:
    """The other values of its sort: in the likeliest units, or else in their passages."""
    found = [p for p in values_in(with_rows(claim.candidates)) if _is_alternative(said, p, leeway)]
    if found or said.loose:
        return found
    for number, source in {p.passage: p.source for p in claim.evidence}.items():
        for value, [(unit, index), *_] in islice(source.values.items(), _MOST_VALUES):
            place = SourcePlace(number, source, source.units[unit], index, index)
            if value.kind == said.kind and _is_alternative(said, place, leeway):
                found.append(place)
    return found[:_MOST_MATCHES]


def is_scaled(said: Value, place: SourcePlace) -> bool:
    """Whether a bare field may give `said` in thousands or millions, as reports do."""
    given = value_at(place)
    if not place.unit.key or not said.kind == given.kind == "number" or said.step == 1:
        return False
    if given.step == THOUSANDTH:  # "3,500" is no number of millions.
        return False
    return any(math.isclose(said.amounts[0], given.amounts[0] * 1000**n) for n in (1, 2, 3))


def _may_match(said: Value, given: Value) -> bool:
    return said.kind == given.kind or "number" in (said.kind, given.kind)


def bears_out(said: Value, place: SourcePlace, leeway: str) -> bool:
    given = value_at(place)
    if given.kind == "time" and len(given.amounts) > 1:
        # In "9:00 to 17:00" the first time is not nine in the evening.
        early, late = min(given.amounts), max(given.amounts)
        after = (token.value for token in place.unit.tokens[place.first + 1 : place.first + NEARBY])
        ends = (v.amounts for v in after if v and v.kind == "time" and len(v.amounts) == 1)
        if any(early < end < late for (end,) in ends):
            given = given._replace(amounts=(early,))
    in_cents = place.unit.column is not None and _is_in_cents(said, given)
    return in_cents or _gives(place.source, given, said, leeway)


def _gives(source: ParsedSource, given: Value, said: Value, leeway: str) -> bool:
    """Under a caption such as "(in thousands)", a figure may be meant either way."""
    if source.scale > 1 and given.kind == "number" and given.unit.name != "percent":
        scaled = Value("number", (given.amounts[0] * source.scale,), given.unit)
        if same(said, scaled, leeway):
            return True
    return same(said, given, leeway)


def _is_in_cents(said: Value, given: Value) -> bool:
    """Payment systems keep money as whole cents, mostly without saying so."""
    is_whole = given.kind == "number" and given.step == 1 and not given.unit.name
    return is_whole and said.is_money and math.isclose(said.amounts[0] * 100, given.amounts[0])


def has_near_miss(claim: Alignment, said: Value) -> bool:
    """Whether a source has a value that the answer leaves out, and that differs in one part."""
    context, ours = claim.context, _parts_of(said)
    for source in context.all_sources.values() if len(ours) > 1 else ():
        for value in islice(source.values, _MOST_COMPARED):
            if value.kind == said.kind and len(theirs := _parts_of(value)) == len(ours):
                differ = sum(a != b for a, b in zip(ours, theirs, strict=True))
                if differ == 1 and not mentions(context.spoken, value):
                    return True
    return False


def _parts_of(value: Value) -> Sequence[object]:
    """A date's month and day, a time's hour and minute, or the digits of a long number."""
    if value.kind == "date":
        return value.dates[0][1:] if all(value.dates[0][1:]) else ()
    if value.kind == "time":
        return divmod(value.amounts[0], 60)
    digits = f"{value.amounts[0]:.10g}" if value.kind == "number" else ""
    return digits if len(digits.strip("0.")) > 2 else ()


def meets_limit(said: Value, alternative: SourcePlace) -> bool | None:
    """Whether `said` is within the limit that `alternative` sets, if that sets one."""
    given = value_at(alternative)
    if said.kind == given.kind == "number":
        excess = said.amounts[0] * said.unit.size - given.amounts[0] * given.unit.size
        for limit in alternative.unit.tokens[max(0, alternative.first - 2) : alternative.first + 2]:
            if limit.term == AT_LEAST:
                return excess >= 0
            if limit.term == AT_MOST or "within" in limit.roles:
                return excess <= 0
    return None


def values_in(places: Sequence[SourcePlace]) -> Iterator[SourcePlace]:
    return (place.at(index, index) for place in places for index in place.unit.values)


def with_rows(places: Sequence[SourcePlace]) -> list[SourcePlace]:
    """With the rest of the first ones' rows: a claim may call a column by another name."""
    row = [cell for place in places[:CLOSEST] for cell in place.siblings()]
    return list(dict.fromkeys([*places, *row]))


def _is_alternative(said: Value, place: SourcePlace, leeway: str) -> bool:
    given = value_at(place)
    if place.unit.echo:
        return False
    is_slight = (
        given.loose and not given.unit.dimension and max(given.amounts, default=0) <= _SLIGHT
    )
    if is_slight and period_of(place.unit.tokens, place.first) is None:
        return False
    alike = comparable(said, given) or _differs_in_unit(said, given)
    is_bare_field = place.unit.column and given.kind == said.kind and not given.unit.name
    return bool(alike or is_bare_field) and not bears_out(said, place, leeway)


def _differs_in_unit(said: Value, given: Value) -> bool:
    both = said.unit.name and given.unit.name
    return bool(both) and said.amounts[0] == given.amounts[0] and said.unit != given.unit


def mentions(tokens: Sequence[Token], value: Value) -> bool:
    return any(token.value and same(token.value, value) for token in tokens)


def is_spelled_out(claim: Alignment, token: Token) -> bool:
    """Whether the passages give a piece of code, or a run of days, part by part."""
    if token.value is None or token.value.kind not in ("code", "weekday"):
        return False
    sources = claim.context.all_sources.values()
    if token.value.kind == "weekday":
        days = (v.amounts for source in sources for v in source.values if v.kind == "weekday")
        if set(token.value.amounts) <= {
            day for run in days if len(run) < _SHORTEST_RANGE for day in run
        }:
            return True
        # "Tuesday to Sunday" is "every day except Monday".
        denied = (value_at(p) for p in values_in(claim.candidates[:2]) if p.unit.denies)
        closed = {day for value in denied if value.kind == "weekday" for day in value.amounts}
        return bool(closed) and closed == set(range(7)) - set(token.value.amounts)
    if any(_fills_in(token.value.key, value) for source in sources for value in source.values):
        return True
    parts = token.value.parts
    return any(source.spells(token.value.key) for source in sources) or (
        len(parts) > 1 and all(any(s.spells(part) for s in sources) for part in parts)
    )


def _fills_in(code: str, given: Value) -> bool:
    """Whether `code` is `given` with values in the places that it leaves for them."""
    fixed = _PLACEHOLDER.split(given.key) if given.kind == "code" else []
    if not 1 < len(fixed) <= _MOST_PLACEHOLDERS or len(fixed[0]) < _SHORTEST_STEM:
        return False
    return re.fullmatch(r"[^ /]*(?:, [^ /]+)*".join(map(re.escape, fixed)), code) is not None


def is_spaced_otherwise(claim: Alignment, index: int) -> bool:
    """Whether the passages have "5 MP" for "5MP", or the reverse: a unit that no table lists."""
    said, sources = claim.value(index), claim.context.sources.values()
    if said.kind == "code" and (glued := _GLUED.fullmatch(said.key)):
        return any(source.spells(" ".join(glued.groups())) for source in sources)
    if said.kind != "number" or said.unit.name or index + 1 == len(claim.tokens):
        return False
    return claim.context.holds(claim.tokens[index].term + claim.tokens[index + 1].term)


def counts_parts(tokens: Sequence[Token], index: int) -> bool:
    """Whether a number is about the answer itself, as in "repeat steps 2 and 3"."""
    value = tokens[index].value
    if value is None or value.kind != "number" or value.unit.name:
        return False
    before = tokens[max(0, index - NEARBY) : index]
    while before and (before[-1].value or not before[-1].weight):
        before = before[:-1]
    beside = [
        *before[-1:],
        *(token for token in tokens[index + 1 : index + NEARBY] if token.weight < 1),
    ]
    return value.amounts[0] <= _MOST_PARTS and has_role(beside, "parts")
