"""Checks opening hours and the like day by day: "Monday to Saturday, 9 am to 5 pm"."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.arithmetic import period_of
from rag_guard.scorers.quick.doubts import Doubt, Place
from rag_guard.text.lexicon import PERIODS
from rag_guard.text.tokens import Token
from rag_guard.text.values import same

_WEEK = range(7)
_MOST_UNITS = 40


def schedule_doubts(claim: Alignment) -> Iterator[Doubt]:
    values = [at for at, token in enumerate(claim.tokens) if token.value]
    ours = list(_entries(claim.tokens)) if values else []
    counts = [at for at in values if _days_a_week(claim.tokens, at)]
    given = _timetable(claim) if ours or counts else {}
    claim.confirmed.update(at for at in counts if _days_a_week(claim.tokens, at) == len(given))
    # A single mention of a day and a time is an event, and no timetable.
    if len(given) < 3:
        return
    for days, times in ours:
        for day in sorted(days):
            known = given.get(day, [])
            wrong = [i for i in times if not any(_same(claim.tokens[i], t) for _, t in known)]
            if wrong:
                features = {"day_listed": float(bool(known))}
                marks = claim.span(wrong[0], wrong[-1])
                yield Doubt("schedule", features, "date", marks, known[0][0] if known else None)
                return
    claim.confirmed.update(i for i, t in enumerate(claim.tokens) if _kind(t) in ("day", "time"))


def _days_a_week(tokens: Sequence[Token], index: int) -> float | None:
    value = tokens[index].value
    if value and value.unit.name == "day" and period_of(tokens, index) == PERIODS.index("week"):
        return value.amounts[0]
    return None


def _timetable(claim: Alignment) -> dict[int, list[tuple[Place, Token]]]:
    table: dict[int, list[tuple[Place, Token]]] = {}
    for number, source in claim.setting.sources.items():
        holding = (places for value, places in source.values.items() if value.kind == "weekday")
        units = sorted({unit for places in holding for unit, _ in places[:_MOST_UNITS]})
        for unit in (source.units[index] for index in units[:_MOST_UNITS]):
            for days, times in _entries(unit.tokens):
                for day in days:
                    place = Place(number, source, unit)
                    table.setdefault(day, []).extend((place, unit.tokens[i]) for i in times)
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


def _same(said: Token, given: Token) -> bool:
    return bool(said.value and given.value and same(said.value, given.value))
