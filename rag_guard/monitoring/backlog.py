"""The size and age of the review queue, now and on past days."""

from __future__ import annotations

import json
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from rag_guard.exchange import Model
from rag_guard.store import Store, counters, queue
from rag_guard.store.counters import DAY
from rag_guard.store.queue import Reason
from rag_guard.store.rollups import ALL
from rag_guard.store.tables import review_items as items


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
    """The queue as it is now."""
    figures = (sa.func.count(), sa.func.sum(items.c["count"]), sa.func.min(items.c.created_at))
    query = sa.select(items.c.reason, *figures).group_by(items.c.reason)
    pending = query.where(items.c.guard == store.guard, items.c.status == "pending")
    with store.read() as connection:
        rows = connection.execute(pending).all()
        archived = {
            name: counters.total(connection, store.guard, name)
            for name in (queue.ARCHIVED_ITEMS, queue.ARCHIVED_ANSWERS)
        }
    waits = [time.time() - since for reason, _, _, since in rows if reason != Reason.AUDIT]
    return Backlog(
        items=sum(row[1] for row in rows),
        answers=sum(row[2] for row in rows),
        by_reason={reason: count for reason, count, _, _ in rows},
        oldest_seconds=max(waits, default=None),
        **archived,
    )


class History:
    """The queue at the end of each day since `since_day`, worked out from its items."""

    def __init__(self, connection: sa.Connection, guard: str, since_day: int) -> None:
        keys = items.c["closed_day", "opened_day", "tags"]
        query = sa.select(*keys, sa.func.count(), sa.func.min(items.c.created_at))
        query = query.where(items.c.guard == guard).group_by(*keys)
        parse = cache(json.loads)
        # By tag, then by the days of opening and closing: the items, and when the first came.
        self._spans: dict[str, dict[tuple[int, float], tuple[int, float]]] = defaultdict(dict)
        for still_open in (items.c.closed_day.is_(None), items.c.closed_day > since_day):
            rows: Sequence[Any] = connection.execute(query.where(still_open)).all()
            for closed, opened, tags, count, first in rows:
                span = (opened, closed or math.inf)
                for tag in {ALL, *parse(tags)}:
                    before, earliest = self._spans[tag].get(span, (0, first))
                    self._spans[tag][span] = (before + count, min(earliest, first))

    def size(self, day: int, tag: str) -> Size:
        waiting = [each for span, each in self._spans[tag].items() if span[0] <= day < span[1]]
        if not waiting:
            return Size()
        counts, firsts = zip(*waiting, strict=True)
        return Size(sum(counts), min(time.time(), (day + 1) * DAY) - min(firsts))
