"""The size and age of the review queue, now and on past days."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from rag_guard.store import Store, counters, queue
from rag_guard.store.counters import DAY
from rag_guard.store.queue import Reason
from rag_guard.store.rollups import ALL
from rag_guard.store.tables import review_items as items
from rag_guard.types.exchange import Model


class Backlog(Model):
    items: int
    answers: int
    """Those that the items stand for, repeats included."""
    by_reason: dict[Reason, int]
    oldest_seconds: float | None
    """The wait of the oldest item in doubt. Audits are left out, since they lapse by themselves."""
    archived_items: int
    archived_answers: int


class Size(NamedTuple):
    items: int = 0
    oldest_seconds: float | None = None


def backlog(store: Store) -> Backlog:
    """The queue as it is now. This passes over all its items."""
    query = sa.select(items.c.reason, sa.func.count(), sa.func.sum(items.c["count"]))
    with store.read() as connection:
        rows = connection.execute(query.where(_pending(store.guard)).group_by(items.c.reason)).all()
        return Backlog(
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


class History:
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

    def on(self, day: int) -> Size:
        """At the end of that day."""
        index = self._days.index(day)
        age = min(time.time(), (day + 1) * DAY) - float(self._firsts[index])
        return Size(count, age) if (count := int(self._counts[index])) else Size()

    def now(self, tag: str) -> Size:
        if tag not in self._open:
            return Size()
        counts, firsts = zip(*self._open[tag], strict=True)
        return Size(sum(counts), time.time() - min(firsts))


def _pending(guard: str) -> sa.ColumnElement[bool]:
    return sa.and_(items.c.guard == guard, items.c.status == "pending")
