"""Remembers which review items a sink's own queue shows, and when its labels were last read."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from rag_guard.store.database import in_order, upsert
from rag_guard.store.queue import Reason
from rag_guard.store.records import load
from rag_guard.store.tables import mirrored, notes, records
from rag_guard.store.tables import review_items as items
from rag_guard.store.work import WorkQueue, WorkRow, new_row
from rag_guard.types.record import Record

_CHUNK = 100


class MirrorQueue(WorkQueue):
    """The review items for one sink. A row stays when it is done, to remember its item."""

    table = mirrored

    def plan(self, target_of: Callable[[Record], str]) -> bool:
        """Make due the new answers, and those reviewed here. False if the sink is in step."""
        guard, sink = self.store.guard, self.name
        with self.store.read() as connection:
            if not connection.scalar(sa.select(self._awaited())):
                return False
            new = load(connection, connection.scalars(_unseen(guard, sink)).all())
        targets = {pk: target_of(record) for pk, record in new.items()}
        with self.store.write(shared=True) as connection:
            for pk, target in sorted(targets.items()):
                row = {**new_row(guard, sink, pk), "target": target, "shown": False}
                connection.execute(
                    upsert(connection, mirrored).values(row).on_conflict_do_nothing()
                )
            stale = in_order(mirrored, _stale(guard, sink))
            connection.execute(sa.update(mirrored).where(stale).values(due_at=time.time()))
        return True

    def finish(self, connection: sa.Connection, rows: Sequence[WorkRow]) -> int:
        return self._change(connection, rows, due_at=None, lease=None, error=None)

    def _awaited(self) -> sa.ColumnElement[bool]:
        guard, sink = self.store.guard, self.name
        due = sa.exists().where(self._ours(), mirrored.c.due_at.is_not(None))
        return sa.or_(due, sa.exists().where(_stale(guard, sink)), _unseen(guard, sink).exists())


def waits(connection: sa.Connection, pk: int) -> bool:
    return bool(connection.scalar(sa.select(_pending(pk))))


def mark_pushed(connection: sa.Connection, pk: int, item: str | None, *, shown: bool) -> None:
    change = sa.update(mirrored).where(mirrored.c.pk == pk)
    connection.execute(change.values(item=item, shown=shown))


def with_target(connection: sa.Connection, guard: str, sink: str, target: str) -> Sequence[WorkRow]:
    query = sa.select(mirrored).where(_of(guard, sink), mirrored.c.target == target)
    return connection.execute(query.order_by(mirrored.c.pk)).all()


def oldest(connection: sa.Connection, guard: str, sink: str) -> float | None:
    """The time of the first answer that the sink's queue was given."""
    ours = sa.exists().where(_of(guard, sink), mirrored.c.record == records.c.pk)
    first: float | None = connection.scalar(
        sa.select(sa.func.min(records.c.created_at)).where(records.c.guard == guard, ours)
    )
    return first


def label_hashes(connection: sa.Connection, guard: str, sink: str) -> dict[str, str]:
    """Those of the labels that were last seen in the sink's queue, by target."""
    seen = sa.select(mirrored.c.target, mirrored.c.label_hash).where(_of(guard, sink))
    rows = connection.execute(seen.where(mirrored.c.label_hash.is_not(None)))
    return {row.target: row.label_hash for row in rows}


def mark_labelled(connection: sa.Connection, pk: int, at: float, label_hash: str | None) -> None:
    change = sa.update(mirrored).where(mirrored.c.pk == pk)
    connection.execute(change.values(labelled_at=at, label_hash=label_hash))


def claim_pull(connection: sa.Connection, guard: str, sink: str, every: float) -> bool:
    """False if a process has pulled within `every` seconds."""
    now = time.time()
    row = upsert(connection, notes).values(guard=guard, name=_note(sink), updated_at=now, value=0)
    claim = row.on_conflict_do_update(
        index_elements=notes.primary_key,
        set_={"updated_at": now},
        where=notes.c.updated_at <= now - every,
    )
    return connection.scalar(claim.returning(notes.c.name)) is not None


def delay_pull(connection: sa.Connection, guard: str, sink: str, seconds: float) -> None:
    note = sa.update(notes).where(notes.c.guard == guard, notes.c.name == _note(sink))
    connection.execute(note.values(updated_at=time.time() + seconds))


def _unseen(guard: str, sink: str) -> sa.Select[Any]:
    """Some queued answers that have no row yet, of those whose scores go to `sink`."""
    named = json.dumps(sink, ensure_ascii=False)
    return (
        sa.select(items.c.record)
        .join(records, records.c.pk == items.c.record)
        .where(items.c.guard == guard, items.c.status == "pending")
        # Audits are reviewed in turn and without their scores, which only our queue can do.
        .where(items.c.reason != Reason.AUDIT)
        .where(~sa.exists().where(mirrored.c.record == items.c.record, mirrored.c.lane == sink))
        .where(sa.cast(records.c.sinks, sa.Text).contains(named, autoescape=True))
        .order_by(items.c.pk)
        .limit(_CHUNK)
    )


def _note(sink: str) -> str:
    return f"labels_pulled:{sink}"


def _of(guard: str, sink: str) -> sa.ColumnElement[bool]:
    return sa.and_(mirrored.c.guard == guard, mirrored.c.lane == sink)


def _pending(record: int | sa.ColumnElement[int]) -> sa.Exists:
    return sa.exists().where(items.c.record == record, items.c.status == "pending")


def _stale(guard: str, sink: str) -> sa.ColumnElement[bool]:
    idle = mirrored.c.due_at.is_(None)
    return sa.and_(_of(guard, sink), mirrored.c.shown, idle, ~_pending(mirrored.c.record))
