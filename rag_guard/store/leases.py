"""Hands out the rows of `jobs` and `outbox` to one worker at a time.

Taking a row moves its `due_at` a few seconds ahead, and its worker keeps moving it. If the
worker dies, the row simply falls due again.
"""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from rag_guard._util.threads import ForkSafe
from rag_guard.store.database import Store, in_order, locked

SECONDS = 10.0
URGENT, ROUTINE = 0, 1

Task = sa.Row[Any]


def task(guard: str, lane: str, record: int, rank: int = URGENT) -> dict[str, Any]:
    """A new row that is due at once."""
    now = time.time()
    row = {"guard": guard, "lane": lane, "record": record, "rank": rank}
    return {**row, "created_at": now, "due_at": now, "attempts": 0}


def lock(connection: sa.Connection, table: sa.Table, tasks: Sequence[Task]) -> None:
    """Call before settling tasks in several steps."""
    connection.execute(locked(table, table.c.pk.in_([each.pk for each in tasks])))


def finish(connection: sa.Connection, table: sa.Table, tasks: Sequence[Task]) -> int:
    """Delete done tasks. Returns how many were still ours: only those may leave a result."""
    return connection.execute(sa.delete(table).where(_ours(table, tasks))).rowcount if tasks else 0


def postpone(
    connection: sa.Connection,
    table: sa.Table,
    tasks: Sequence[Task],
    seconds: float | None,
    error: str,
) -> int:
    """Give back tasks that failed. Without `seconds`, they are set aside."""
    due_at = None if seconds is None else time.time() + seconds
    change = sa.update(table).where(_ours(table, tasks))
    return connection.execute(change.values(due_at=due_at, lease=None, error=error)).rowcount


def revive(connection: sa.Connection, table: sa.Table, guard: str) -> int:
    """Make everything that was set aside due again."""
    aside = sa.update(table).where(table.c.guard == guard, table.c.due_at.is_(None))
    return connection.execute(aside.values(due_at=time.time(), attempts=0)).rowcount


def _ours(table: sa.Table, tasks: Sequence[Task]) -> sa.ColumnElement[bool]:
    keys = [each.pk for each in tasks]
    return in_order(table, table.c.pk.in_(keys), table.c.lease == tasks[0].lease)


class Leases(ForkSafe):
    """The tasks that this process holds."""

    def __init__(self, store: Store, takes: Callable[[sa.Table], sa.ColumnElement[bool]]) -> None:
        self._store, self._takes = store, takes
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[str, tuple[sa.Table, Sequence[Task]]] = {}

    def any_due(self, table: sa.Table, lane: str) -> bool:
        with self._store.read() as connection:
            return connection.scalar(self._due(table, lane, 1)) is not None

    @contextmanager
    def take(
        self, table: sa.Table, lane: str, limit: int, only: int | None = None
    ) -> Iterator[Sequence[Task]]:
        """Hold up to `limit` due tasks for the block. The attempt counts even if we crash."""
        lease = uuid.uuid4().hex
        with self._store.write(shared=True) as connection:
            due = self._due(table, lane, limit).with_for_update(skip_locked=True)
            if only is not None:
                due = due.where(table.c.pk == only)
            taken = (
                sa.update(table)
                .where(table.c.pk.in_(connection.scalars(due).all()))
                .values(lease=lease, due_at=time.time() + SECONDS, attempts=table.c.attempts + 1)
            )
            tasks = sorted(connection.execute(taken.returning(table)), key=lambda each: each.pk)
        if tasks:
            with self._lock:
                self._held[lease] = table, tasks
        try:
            yield tasks
        finally:
            with self._lock:
                self._held.pop(lease, None)

    def renew(self) -> None:
        for table, tasks in self._all():
            with self._store.write(shared=True) as connection:
                held = sa.update(table).where(_ours(table, tasks))
                connection.execute(held.values(due_at=time.time() + SECONDS))

    def give_back(self) -> None:
        """Let the next process start at once on what this one leaves unfinished."""
        for table, tasks in self._all():
            with self._store.write(shared=True) as connection:
                held = sa.update(table).where(_ours(table, tasks))
                untried = {"lease": None, "due_at": time.time(), "attempts": table.c.attempts - 1}
                connection.execute(held.values(untried))

    def _all(self) -> list[tuple[sa.Table, Sequence[Task]]]:
        with self._lock:
            return list(self._held.values())

    def _due(self, table: sa.Table, lane: str, limit: int) -> sa.Select[Any]:
        return (
            sa.select(table.c.pk)
            .where(table.c.guard == self._store.guard, table.c.lane == lane, self._takes(table))
            # Naming the ranks lets the index skip what is set aside or not yet due.
            .where(table.c.rank.in_((URGENT, ROUTINE)), table.c.due_at <= time.time())
            .order_by(table.c.rank, table.c.due_at)
            .limit(limit)
        )
