"""Checks what a right value is said of: its unit or rate, and the days of a timetable."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rag_guard.scorers.quick.alignment import NEARBY, Alignment
from rag_guard.scorers.quick.features import Features
from rag_guard.scorers.quick.matching import bears_out
from rag_guard.scorers.quick.places import value_at
from rag_guard.scorers.quick.signals import Signal, SourcePlace
from rag_guard.scorers.text.lexicon import PERIODS
from rag_guard.scorers.text.tokens import (
    MINOR,
    Token,
    period_of,
)

_WEEK = range(7)
_MOST_UNITS = 40
_LEAST_DAYS = 3


def schedule_signals(claim: Alignment) -> Iterator[Signal]:
    values = [at for at, token in enumerate(claim.tokens) if token.value]
    ours = list(_entries(claim.tokens)) if values else []
    counts = [at for at in values if _days_a_week(claim.tokens, at)]
    given = _timetable(claim) if ours or counts else {}
    claim.confirmed.update(at for at in counts if _days_a_week(claim.tokens, at) == len(given))
    # A single mention of a day and a time is an event, and no timetable.
    if len(given) < _LEAST_DAYS:
        return
    for days, times in ours:
        for day in sorted(days):
            known = given.get(day, [])
            wrong = [i for i in times if not _is_among(claim.tokens[i], known)]
            if wrong:
                features: Features = {"day_listed": float(bool(known))}
                marks = claim.span(wrong[0], wrong[-1])
                alternative = known[0].at(0, -1) if known else None
                yield Signal("schedule", features, "date", marks, alternative, same_subject=True)
                return
    # Prose may give the hours of several places, so its values are still checked one by one.
    if all(place.unit.key for places in given.values() for place in places):
        claim.confirmed.update(i for i, token in enumerate(claim.tokens) if _kind(token))


def _days_a_week(tokens: Sequence[Token], index: int) -> float | None:
    value = tokens[index].value
    if value and value.unit.name == "day" and period_of(tokens, index) == PERIODS.index("week"):
        return value.amounts[0]
    return None


def _timetable(claim: Alignment) -> dict[int, list[SourcePlace]]:
    table: dict[int, list[SourcePlace]] = {}
    for number, source in claim.context.sources.items():
        holding = (places for value, places in source.values.items() if value.kind == "weekday")
        units = sorted({unit for places in holding for unit, _ in places[:_MOST_UNITS]})
        for unit in (source.units[index] for index in units[:_MOST_UNITS]):
            for days, times in _entries(unit.tokens):
                for day in days:
                    table.setdefault(day, []).extend(
                        SourcePlace(number, source, unit, i, i) for i in times
                    )
    return table


def _entries(tokens: Sequence[Token]) -> Iterator[tuple[set[int], list[int]]]:
    """Each run of days, with the indexes of the run of times that goes with it."""
    runs: list[tuple[str, list[int]]] = []
    for index, token in enumerate(tokens):
        if kind := _kind(token):
            if not runs or runs[-1][0] != kind:
                runs.append((kind, []))
            runs[-1][1].append(index)
    if len(runs) % 2:
        return
    for pair in zip(runs[::2], runs[1::2], strict=True):
        found = dict(pair)
        values = [tokens[index].value for index in found["day"]]
        named = {int(day) for v in values if v and v.kind == "weekday" for day in v.amounts}
        yield named or set(_WEEK), found["time"]


def _kind(token: Token) -> str:
    if token.value and token.value.kind in ("weekday", "time"):
        return "time" if token.value.kind == "time" else "day"
    return "day" if "daily" in token.roles else ""


def _is_among(said: Token, places: Sequence[SourcePlace]) -> bool:
    return any(said.value and bears_out(said.value, place, "") for place in places)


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
