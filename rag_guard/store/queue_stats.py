"""How much waits, and for how long: in the review queue, and in those of background work."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from rag_guard.store import counters, queue, tables
from rag_guard.store.counters import DAY
from rag_guard.store.database import Store
from rag_guard.store.queue import Reason
from rag_guard.store.rollups import ALL
from rag_guard.store.tables import review_items as items
from rag_guard.types.exchange import Model


class QueueStatus(Model):
    items: int
    answers: int
    """Those that the items stand for, repeats included."""
    by_reason: dict[Reason, int]
    oldest_seconds: float | None
    """The wait of the oldest item in doubt. Audits are left out, since they lapse by themselves."""
    archived_items: int
    archived_answers: int


class WorkStatus(Model):
    """One kind of job, the scores for one sink, or the alerts for one channel."""

    name: str
    waiting: int
    failing: int
    """Of those waiting, how many have failed at least once."""
    set_aside: int
    """Jobs that failed every attempt, or scores that the sink refused."""
    overdue_seconds: float
    """How long ago the most overdue one should have been taken up."""
    error: str | None
    """Of one that is failing."""
    refusal: str | None
    """The error of one that was set aside."""


class QueueSize(NamedTuple):
    items: int = 0
    oldest_seconds: float | None = None


def queue_status(store: Store) -> QueueStatus:
    """The queue as it is now. This passes over all its items."""
    query = sa.select(items.c.reason, sa.func.count(), sa.func.sum(items.c["count"]))
    with store.read() as connection:
        rows = connection.execute(query.where(_pending(store.guard)).group_by(items.c.reason)).all()
        return QueueStatus(
            items=sum(count for _, count, _ in rows),
            answers=sum(answers for _, _, answers in rows),
            by_reason={reason: count for reason, count, _ in rows},
            oldest_seconds=longest_wait(connection, store.guard),
            archived_items=counters.total(connection, store.guard, queue.ARCHIVED_ITEMS),
            archived_answers=counters.total(connection, store.guard, queue.ARCHIVED_ANSWERS),
        )


def waiting(connection: sa.Connection, guard: str) -> int:
    return connection.scalar(sa.select(sa.func.count()).where(_pending(guard))) or 0


def longest_wait(connection: sa.Connection, guard: str) -> float | None:
    """In seconds, audits aside. Asked by reason, it is one look into an index for each."""
    first = sa.select(sa.func.min(items.c.created_at))
    first = first.where(_pending(guard), items.c.reason == sa.bindparam("reason"))
    firsts = (connection.scalar(first, {"reason": r}) for r in Reason if r != Reason.AUDIT)
    return max((time.time() - since for since in firsts if since is not None), default=None)


class QueueHistory:
    """The queue, worked out from its items: by tag now, and for one tag on each of `days`."""

    def __init__(self, connection: sa.Connection, guard: str, days: range, tag: str) -> None:
        import numpy as np  # Here, since an application that only serves never needs it.

        keys = items.c["closed_day", "opened_day", "tags"]
        query = sa.select(*keys, sa.func.count(), sa.func.min(items.c.created_at))
        query = query.where(items.c.guard == guard).group_by(*keys)
        tags_of = cache(lambda tags: {ALL, *json.loads(tags)})
        self._days = days
        self._counts, self._firsts = np.zeros(len(days), int), np.full(len(days), np.inf)
        self._open: dict[str, list[tuple[int, float]]] = defaultdict(list)
        spans = defaultdict(list)
        for still_open in (items.c.closed_day.is_(None), items.c.closed_day > days.start):
            rows: Sequence[Any] = connection.execute(query.where(still_open)).all()
            for closed, opened, tags, count, first in rows:
                if tag in tags_of(tags):
                    spans[opened, closed or days.stop].append((count, first))
                for each in tags_of(tags) if closed is None else ():
                    self._open[each].append((count, first))
        for (opened, closed), groups in spans.items():
            counts, firsts = zip(*groups, strict=True)
            span = slice(max(opened - days.start, 0), closed - days.start)
            self._counts[span] += sum(counts)
            self._firsts[span] = np.minimum(self._firsts[span], min(firsts))

    def on(self, day: int) -> QueueSize:
        """At the end of that day."""
        index = self._days.index(day)
        age = min(time.time(), (day + 1) * DAY) - float(self._firsts[index])
        return QueueSize(count, age) if (count := int(self._counts[index])) else QueueSize()

    def now(self, tag: str) -> QueueSize:
        if tag not in self._open:
            return QueueSize()
        counts, firsts = zip(*self._open[tag], strict=True)
        return QueueSize(sum(counts), time.time() - min(firsts))


def work_status(connection: sa.Connection, guard: str) -> dict[str, tuple[WorkStatus, ...]]:
    """Of the jobs by kind, the deliveries by sink, and the notices by channel."""
    names = {
        "jobs": tables.jobs.c.lane,
        "deliveries": tables.outbox.c.lane,
        "notices": tables.notices.c.channel,
    }
    return {kind: _work(connection, guard, name) for kind, name in names.items()}


def _work(connection: sa.Connection, guard: str, key: sa.Column[Any]) -> tuple[WorkStatus, ...]:
    table = key.table
    failing = sa.case((table.c.due_at.is_not(None), table.c.error))
    counts = (sa.func.count(), sa.func.count(table.c.due_at), sa.func.count(failing))
    errors = (sa.func.max(failing), sa.func.max(sa.case((table.c.due_at.is_(None), table.c.error))))
    query = sa.select(key, *counts, sa.func.min(table.c.due_at), *errors)
    rows = connection.execute(query.where(table.c.guard == guard).group_by(key).order_by(key))
    return tuple(
        WorkStatus(
            name=name,
            waiting=waiting,
            failing=failed,
            set_aside=count - waiting,
            overdue_seconds=0 if due_at is None else max(time.time() - due_at, 0),
            error=error,
            refusal=refusal,
        )
        for name, count, waiting, failed, due_at, error, refusal in rows
    )


def _pending(guard: str) -> sa.ColumnElement[bool]:
    return sa.and_(items.c.guard == guard, items.c.status == "pending")
