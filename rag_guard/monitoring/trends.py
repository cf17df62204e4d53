"""Rates, scores, latency, spend and the queue, by day and by tag."""

from __future__ import annotations

import datetime
from collections import Counter
from typing import Any

from rag_guard.errors import InputError
from rag_guard.review.estimates import AuditSample, UngroundedRate
from rag_guard.store import Store, counters, rollups
from rag_guard.store.queue import ARCHIVED_ANSWERS
from rag_guard.store.queue_stats import QueueHistory, QueueSize
from rag_guard.store.rollups import ALL, Sums
from rag_guard.types.exchange import Model, clean
from rag_guard.types.verdict import Action, Served

MOST_DAYS = 366
MOST_TAGS = 50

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
    queue_size: int
    """At the end of the period, audits included."""
    queue_age_seconds: float | None


class Day(Period):
    date: datetime.date
    judge: Spend | None


class Tag(Period):
    tag: str
    ungrounded: UngroundedRate


class Trends(Model):
    total: Period
    judge: Spend | None
    """None under a tag."""
    ungrounded: UngroundedRate
    days: tuple[Day, ...]
    """Every day (UTC), oldest first."""
    tags: tuple[Tag, ...]
    """The 50 busiest. An answer counts under each of its tags."""
    archived_answers: int
    """Of all days and tags."""


def trends(store: Store, *, days: int = 30, tag: str | None = None) -> Trends:
    """The last `days` days, today included. `tag` narrows all but `Trends.tags`."""
    if not 1 <= days <= MOST_DAYS:
        raise InputError(f"days: must be from 1 to {MOST_DAYS}")
    rollups.catch_up(store, rollups.READ_TIMEOUT)
    guard, today, chosen = store.guard, counters.today(), clean(tag or ALL)
    first = today - days + 1
    with store.read() as connection:
        by_day = rollups.by_day(connection, guard, first, chosen)
        by_tag = rollups.by_tag(connection, guard, first, MOST_TAGS)
        spent = counters.by_day(connection, guard, first)
        queue = QueueHistory(connection, guard, range(first, today + 1), chosen)
        archived = counters.total(connection, guard, ARCHIVED_ANSWERS)
    sample = AuditSample.load(store, first)

    def period(sums: Sums, size: QueueSize) -> dict[str, Any]:
        waiting = {"queue_size": size.items, "queue_age_seconds": size.oldest_seconds}
        return Rates.fields_of(sums) | waiting

    total = sum(by_day.values(), Counter())
    return Trends(
        total=Period(**period(total, queue.now(chosen))),
        archived_answers=archived,
        judge=None if chosen else Spend.of(sum(map(Counter, spent.values()), Counter())),
        ungrounded=sample.ungrounded_served(total, chosen or None),
        days=tuple(
            Day(
                **period(by_day.get(day, Counter()), queue.on(day)),
                date=datetime.date(1970, 1, 1) + datetime.timedelta(day),
                judge=None if chosen else Spend.of(spent.get(day, {})),
            )
            for day in range(first, today + 1)
        ),
        tags=tuple(
            Tag(
                **period(sums, queue.now(name)),
                tag=name,
                ungrounded=sample.ungrounded_served(sums, name),
            )
            for name, sums in by_tag.items()
        ),
    )
