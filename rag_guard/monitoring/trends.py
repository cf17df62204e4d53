"""Rates, scores, latency, spend and the queue, by day or hour and by tag."""

from __future__ import annotations

import math
import time
from collections import Counter
from datetime import datetime
from typing import Any

from rag_guard.errors import InputError
from rag_guard.review.estimates import AuditSample, UngroundedRate
from rag_guard.store import Connection, Store, counters, rollups
from rag_guard.store.counters import DAY
from rag_guard.store.queue import ARCHIVED_ANSWERS
from rag_guard.store.queue_stats import QueueHistory, QueueSize
from rag_guard.store.rollups import ALL, HOUR, Sums
from rag_guard.types.exchange import Model, clean
from rag_guard.types.verdict import Action, Served

MOST_DAYS = 366
MOST_TAGS = 50

_WATCHED_TAGS, _PAST_DAYS, _MOST_CHANGES = 500, 28, 5
# A change is shown if it rests on so many answers, is so large, and is so many standard errors.
_FEWEST, _LEAST_CHANGE, _ERRORS = 10, 0.05, 3

_SHARES = {f"{name}_rate": (str(name), "answers") for name in (*Action, "undecided", "unchecked")}
_MEANS = {n: (n, f"{n}_n") for n in ("faithfulness", "coverage", "check_ms", "latency_ms")}


class Rates(Model):
    """What became of some answers. A share or a mean of no answers is `None`."""

    answers: int
    actions: dict[Action, int]
    served: dict[Served, int]
    undecided: int
    unchecked: int
    pass_rate: float | None
    flag_rate: float | None
    block_rate: float | None
    undecided_rate: float | None
    unchecked_rate: float | None
    withheld_rate: float | None
    """Answers that users did not get whole and as generated, whatever their action."""
    faithfulness: float | None
    coverage: float | None
    check_ms: float | None
    latency_ms: float | None
    """The pipeline's time before its last check, if an integration gave it, or else the check's."""

    @classmethod
    def fields_of(cls, sums: Sums) -> dict[str, Any]:
        answers, whole = sums["answers"], sums[f"served_{Served.ORIGINAL}"]
        return {
            "answers": answers,
            "withheld_rate": 1 - whole / answers if answers else None,
            "undecided": sums["undecided"],
            "unchecked": sums["unchecked"],
            "actions": {action: sums[action] for action in Action},
            "served": {served: sums[f"served_{served}"] for served in Served},
            **{
                name: sums[total] / sums[count] if sums[count] else None
                for name, (total, count) in (_SHARES | _MEANS).items()
            },
        }


class Spend(Model):
    """The judge's, for the whole guard: it is not kept by tag."""

    tokens: int = 0
    usd: float = 0
    calls: int = 0
    skipped: int = 0

    @classmethod
    def of(cls, counted: dict[str, Any]) -> Spend:
        return cls(**{name: counted.get(f"judge_{name}", 0) for name in cls.model_fields})


class Period(Rates):
    queue_size: int | None
    """At the end of the period, audits included. It is not kept by hour."""
    queue_age_seconds: float | None


class TimeSlot(Period):
    """A day, or an hour."""

    start: datetime
    end: datetime
    judge: Spend | None


class Tag(Period):
    tag: str
    ungrounded: UngroundedRate


class TagChange(Model):
    """A tag whose pass rate in the last 24 hours is not what it was in the four weeks before."""

    tag: str
    before: Rates
    now: Rates
    change: float


class Trends(Model):
    total: Period
    judge: Spend | None
    """None under a tag."""
    ungrounded: UngroundedRate
    slots: tuple[TimeSlot, ...]
    """Every day (UTC) or hour, oldest first."""
    hourly: bool
    """Spend and audits are kept by day, so they then count from the first hour's midnight."""
    tags: tuple[Tag, ...]
    """The 50 busiest. An answer counts under each of its tags."""
    changes: tuple[TagChange, ...]
    """The largest first."""
    archived_answers: int
    """Of all days and tags."""


def periods(days: int) -> range:
    """When each of the last `days` days starts, today included. For 1, the last 24 hours."""
    if not 1 <= days <= MOST_DAYS:
        raise InputError(f"days: must be from 1 to {MOST_DAYS}")
    span, count = (HOUR, 24) if days == 1 else (DAY, days)
    end = (int(time.time() // span) + 1) * span
    return range(end - count * span, end, span)


def trends(store: Store, *, days: int = 30, tag: str | None = None) -> Trends:
    """The `periods` of `days`. `tag` narrows all but `Trends.tags` and `Trends.changes`."""
    shown = periods(days)
    rollups.catch_up(store, rollups.READ_TIMEOUT)
    guard, chosen, span = store.guard, clean(tag or ALL), shown.step
    first, hourly = shown.start // DAY, span == HOUR
    whole_days = range(first, shown[-1] // DAY + 1)
    with store.read() as connection:
        by_slot = rollups.by_day(connection, guard, shown.start // span, chosen, span)
        by_tag = rollups.by_tag(connection, guard, shown.start // span, MOST_TAGS, span)
        total = sum(by_slot.values(), Counter())
        audited = by_tag | {chosen: total}
        if hourly:
            audited = rollups.of_tags(connection, guard, whole_days, list(audited))
        changes = _changes(connection, guard)
        spent = counters.by_day(connection, guard, first)
        queue = QueueHistory(connection, guard, whole_days, chosen)
        archived = counters.total(connection, guard, ARCHIVED_ANSWERS)
    sample = AuditSample.load(store, first)

    def period(sums: Sums, size: QueueSize | None) -> dict[str, Any]:
        items, age = size or (None, None)
        return Rates.fields_of(sums) | {"queue_size": items, "queue_age_seconds": age}

    def ungrounded(name: str) -> UngroundedRate:
        return sample.ungrounded_served(audited.get(name, Counter()), name or None)

    return Trends(
        total=Period(**period(total, queue.now(chosen))),
        archived_answers=archived,
        judge=None if chosen else Spend.of(sum(map(Counter, spent.values()), Counter())),
        ungrounded=ungrounded(chosen),
        slots=tuple(
            TimeSlot(
                **period(
                    by_slot.get(at // span, Counter()), None if hourly else queue.on(at // DAY)
                ),
                start=at,
                end=at + span,
                judge=None if chosen or hourly else Spend.of(spent.get(at // DAY, {})),
            )
            for at in shown
        ),
        hourly=hourly,
        tags=tuple(
            Tag(**period(sums, queue.now(name)), tag=name, ungrounded=ungrounded(name))
            for name, sums in by_tag.items()
        ),
        changes=changes,
    )


def _changes(connection: Connection, guard: str) -> list[TagChange]:
    since = periods(1).start
    recent = rollups.by_tag(connection, guard, since // HOUR, _WATCHED_TAGS, HOUR)
    earlier = range(since // DAY - _PAST_DAYS, since // DAY)
    found = []
    for tag, before in rollups.of_tags(connection, guard, earlier, list(recent)).items():
        now = recent[tag]
        change = now["pass"] / now["answers"] - before["pass"] / before["answers"]
        pooled = (now["pass"] + before["pass"]) / (now["answers"] + before["answers"])
        error = math.sqrt(pooled * (1 - pooled) * (1 / now["answers"] + 1 / before["answers"]))
        if now["answers"] >= _FEWEST and abs(change) >= max(_LEAST_CHANGE, _ERRORS * error):
            old, new = (Rates(**Rates.fields_of(sums)) for sums in (before, now))
            found.append(TagChange(tag=tag, before=old, now=new, change=change))
    return sorted(found, key=lambda each: -abs(each.change))[:_MOST_CHANGES]
