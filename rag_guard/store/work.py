"""Work that waits: rows that are added with what gives rise to them, and taken under a lease.

Taking a row moves its `due_at` a few seconds ahead, and its worker keeps moving it. If the worker
dies, the row simply falls due again. A row without `due_at` is a dead letter.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from rag_guard._util.threads import ForkSafe
from rag_guard.store import counters, tickets
from rag_guard.store.database import Store, in_order, locked
from rag_guard.store.prepared import Prepared
from rag_guard.store.tables import jobs, outbox
from rag_guard.types.sinks import Score

LEASE_SECONDS = 10.0
URGENT, ROUTINE = 0, 1
SHED = "samples_shed"
DIED = "its process died, or lost the store"
"""The `error` of a row whose last lease ran out."""

WorkRow = sa.Row[Any]
Takes = Callable[[sa.Table], sa.ColumnElement[bool]]
"""The rows of a table that a guard may work on."""

_INSERT_JOB = Prepared(sa.insert(jobs).returning(jobs.c.pk))
_INSERT_SCORE = sa.insert(outbox)


class Job(StrEnum):
    SCORE = "score"
    """Run the background scorer."""
    RECHECK = "recheck"
    """Run the inline scorer, which failed the first time."""
    NOTIFY = "notify"
    """Call `on_flag`."""


def new_row(guard: str, name: str, record: int, rank: int = URGENT) -> dict[str, Any]:
    """A row of the queue `name` that is due at once."""
    now = time.time()
    row = {"guard": guard, "lane": name, "record": record, "rank": rank}
    return {**row, "created_at": now, "due_at": now, "attempts": 0}


def add_job(
    connection: sa.Connection, guard: str, record: int, job: Job, rank: int = URGENT
) -> None:
    ((key,),) = _INSERT_JOB(connection, new_row(guard, job, record, rank))
    if connection.dialect.name == "postgresql":
        tickets.issue(connection, guard, job, rank, key)


def add_scores(
    connection: sa.Connection, guard: str, record: int, scores: Mapping[str, Sequence[Score]]
) -> None:
    """Put scores in the outbox, by the name of their sink."""
    rows = [
        {**new_row(guard, sink, record), "name": score.name, "score": score}
        for sink, batch in scores.items()
        for score in batch
    ]
    if rows:
        connection.execute(_INSERT_SCORE, rows)


def replace_scores(
    connection: sa.Connection, guard: str, record: int, scores: Mapping[str, Sequence[Score]]
) -> None:
    """Like `add_scores`, but an earlier value that still waits cannot overtake the new one."""
    names = {score.name for batch in scores.values() for score in batch}
    earlier = in_order(outbox, outbox.c.record == record, outbox.c.name.in_(names))
    connection.execute(sa.delete(outbox).where(earlier))
    add_scores(connection, guard, record, scores)


class WorkQueue(ForkSafe):
    """The rows of one name in one table, and those of them that this process holds."""

    table = jobs

    def __init__(self, store: Store, name: str, takes: Takes = lambda _: sa.true()) -> None:
        self.store, self.name, self._takes = store, name, takes
        super().__init__()

    def _reset(self) -> None:
        self._held: dict[str, Sequence[WorkRow]] = {}

    def any_due(self) -> bool:
        with self.store.read() as connection:
            return connection.scalar(self._due().limit(1)) is not None

    @contextmanager
    def take(self, limit: int, only: int | None = None) -> Iterator[Sequence[WorkRow]]:
        """Hold up to `limit` due rows for the block. The attempt counts even if we crash."""
        table, lease = self.table, uuid.uuid4().hex
        due = self._due().limit(limit).with_for_update(skip_locked=True)
        if only is not None:
            due = due.where(table.c.pk == only)
        with self.store.write(shared=True) as connection:
            taken = sa.update(table).where(table.c.pk.in_(connection.scalars(due).all()))
            taken = taken.values(
                lease=lease,
                due_at=time.time() + LEASE_SECONDS,
                attempts=table.c.attempts + 1,
                error=sa.case((table.c.lease.is_(None), table.c.error), else_=DIED),
            )
            rows = sorted(connection.execute(taken.returning(table)), key=lambda row: row.pk)
        if rows:
            self._held[lease] = rows
        try:
            yield rows
        finally:
            self._held.pop(lease, None)

    def renew(self) -> None:
        self._change_held(due_at=time.time() + LEASE_SECONDS)

    def give_back(self) -> None:
        """Let the next process start at once on what this one leaves unfinished."""
        self._change_held(lease=None, due_at=time.time(), attempts=self.table.c.attempts - 1)

    def mark_tried(self, rows: Sequence[WorkRow]) -> None:
        """Call before sending, so that a row without an `error` is known never to have left.

        `attempts` cannot tell: a process that ends in mid-request gives its attempt back.
        """
        if fresh := [row.pk for row in rows if row.error is None]:
            tried = sa.update(self.table).where(in_order(self.table, self.table.c.pk.in_(fresh)))
            with self.store.write(shared=True) as connection:
                connection.execute(tried.values(error="no reply yet"))

    @contextmanager
    def settling(self, rows: Sequence[WorkRow]) -> Iterator[sa.Connection]:
        """The transaction for `finish`, `retry` and `give_up`.

        Each of those returns how many rows were still ours. Only they may leave a result.
        """
        with self.store.write(shared=True) as connection:
            if len(rows) > 1:
                connection.execute(locked(self.table, self._holds(rows)))
            yield connection

    def finish(self, connection: sa.Connection, rows: Sequence[WorkRow]) -> int:
        return connection.execute(sa.delete(self.table).where(self._holds(rows))).rowcount

    def retry(
        self, connection: sa.Connection, rows: Sequence[WorkRow], error: str, seconds: float
    ) -> int:
        return self._change(connection, rows, due_at=time.time() + seconds, lease=None, error=error)

    def give_up(self, connection: sa.Connection, rows: Sequence[WorkRow], error: str) -> int:
        return self._change(connection, rows, due_at=None, lease=None, error=error)

    def _ours(self) -> sa.ColumnElement[bool]:
        table = self.table
        return sa.and_(
            table.c.guard == self.store.guard, table.c.lane == self.name, self._takes(table)
        )

    def _due(self) -> sa.Select[Any]:
        row = self.table.c
        # Naming the ranks lets the index skip dead letters and what is not yet due.
        due = row.rank.in_((URGENT, ROUTINE)), row.due_at <= time.time()
        return sa.select(row.pk).where(self._ours(), *due).order_by(row.rank, row.due_at)

    def _awaited(self) -> sa.ColumnElement[bool]:
        """Whether a flush has something to wait for."""
        row = self.table.c
        # A little ahead, for a row that another adds while this query is on its way.
        soon = sa.or_(row.due_at <= time.time() + 1, row.lease.is_not(None))
        return sa.exists().where(self._ours(), soon)

    def _holds(self, rows: Sequence[WorkRow]) -> sa.ColumnElement[bool]:
        table = self.table
        return sa.and_(table.c.pk.in_([row.pk for row in rows]), table.c.lease == rows[0].lease)

    def _change(self, connection: sa.Connection, rows: Sequence[WorkRow], **values: Any) -> int:
        change = sa.update(self.table).where(in_order(self.table, self._holds(rows)))
        return connection.execute(change.values(values)).rowcount

    def _change_held(self, **values: Any) -> None:
        for rows in self._held.copy().values():
            with self.store.write(shared=True) as connection:
                self._change(connection, rows, **values)


class OutboxQueue(WorkQueue):
    """The scores for one sink. A flush also waits for those that are to be tried again."""

    table = outbox

    def _awaited(self) -> sa.ColumnElement[bool]:
        return sa.exists().where(self._ours(), outbox.c.due_at.is_not(None))


def remains(store: Store, queues: Iterable[WorkQueue]) -> bool:
    """In one query, since finishing the row of one queue can add rows to another."""
    query = sa.select(sa.or_(sa.false(), *(queue._awaited() for queue in queues)))
    with store.read() as connection:
        return bool(connection.scalar(query))


def revive(connection: sa.Connection, table: sa.Table, guard: str) -> int:
    """Make the dead letters due again."""
    dead = sa.update(table).where(table.c.guard == guard, table.c.due_at.is_(None))
    return connection.execute(dead.values(due_at=time.time(), attempts=0)).rowcount


def shed(store: Store, limit: int, at_most: int) -> int:
    """Delete the oldest random samples while more than `limit` answers wait to be scored."""
    waiting = jobs.c.guard == store.guard, jobs.c.lane == Job.SCORE, jobs.c.due_at.is_not(None)
    excess = sa.select(sa.func.count() - limit).where(*waiting)
    with store.read() as connection:
        if connection.execute(excess).scalar_one() <= 0:
            return 0
    samples = sa.select(jobs.c.pk).where(*waiting, jobs.c.lease.is_(None), jobs.c.rank == ROUTINE)
    with store.write() as connection:
        # Counted again, because every process sheds, and another may have been first.
        count = min(max(connection.execute(excess).scalar_one(), 0), at_most)
        oldest = samples.order_by(jobs.c.due_at).limit(count)
        deleted = connection.execute(sa.delete(jobs).where(jobs.c.pk.in_(oldest))).rowcount
        counters.add(connection, store.guard, SHED, deleted)
    return deleted


def overdue(store: Store, seconds: float, takes: Takes) -> list[tuple[sa.Table, str, bool]]:
    """The table and name of each queue with rows that late, and whether `takes` allows them."""
    found: list[tuple[sa.Table, str, bool]] = []
    with store.read() as connection:
        for table in (jobs, outbox):
            late = table.c.guard == store.guard, table.c.due_at < time.time() - seconds
            names = sa.select(table.c.lane, sa.case((takes(table), True), else_=False)).where(*late)
            found += [(table, name, ours) for name, ours in connection.execute(names.distinct())]
    return found
