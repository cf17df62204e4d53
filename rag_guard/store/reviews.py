"""What reviewers read and write: the queue's items, labels, undos, feedback and archiving."""

from __future__ import annotations

import time
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from rag_guard.store import audits, counters, queue, records, tables
from rag_guard.store.counters import DAY
from rag_guard.store.database import Store, make_room
from rag_guard.store.queue import Reason
from rag_guard.store.tables import STANDS, labels
from rag_guard.store.tables import review_items as items
from rag_guard.types.exchange import Model
from rag_guard.types.record import Feedback, Label, Record

_ARCHIVE_BATCH = 250


class ReviewItem(Record):
    """A record that waits for review."""

    reason: Reason
    count: int
    """How many answers it stands for: repeats, or answers unchecked for the same cause."""
    queued_at: datetime
    urgent: bool = False
    """Whether it was blocked or complained about."""
    held_by: str | None = None


class Archived(Model):
    items: int
    answers: int
    audits_kept: int
    """Items that matched, but stay because an estimate waits for their label."""


def pending(connection: sa.Connection, guard: str, limit: int | None) -> list[ReviewItem]:
    """First to be reviewed first."""
    query = sa.select(items).where(items.c.guard == guard, items.c.status == "pending")
    return _load(connection, query.order_by(items.c.place, items.c.pk).limit(limit))


def item(connection: sa.Connection, key: int | None) -> ReviewItem | None:
    return next(iter(_load(connection, sa.select(items).where(items.c.pk == key))), None)


def item_key(connection: sa.Connection, guard: str, id: str) -> int | None:
    """The key of the item that stands for an answer, open or closed."""
    key: int | None = connection.scalar(_item_of(records.key_of(connection, guard, id)))
    return key


def get(connection: sa.Connection, guard: str, id: str) -> Record:
    """Any stored answer. It is a `ReviewItem` if it waits for review."""
    pk = records.key_of(connection, guard, id)
    its_own = items.c.pk == _item_of(pk).scalar_subquery()
    found = _load(connection, sa.select(items).where(its_own, items.c.closed_day.is_(None)), pk)
    return found[0] if found else records.load(connection, [pk])[pk]


def add_remark(
    connection: sa.Connection, guard: str, id: str, remark: Label | Feedback
) -> tuple[int, Record]:
    """Returns the answer's key, and its record as it now is."""
    table = labels if isinstance(remark, Label) else tables.feedback
    pk = records.key_of(connection, guard, id)
    records.lock(connection, [pk])
    row = {name: value for name, value in remark if name in table.c}
    row |= {"record": pk, "created_at": remark.created_at.timestamp()}
    connection.execute(sa.insert(table), row)
    return pk, records.load(connection, [pk])[pk]


def undo_label(connection: sa.Connection, guard: str, reviewer: str, id: str | None) -> int | None:
    """Withdraw the reviewer's latest label, or their latest on `id`. Returns its answer's key."""
    ours = sa.exists().where(
        tables.records.c.pk == labels.c.record, tables.records.c.guard == guard
    )
    latest = sa.select(labels).where(labels.c.reviewer == reviewer, STANDS, ours)
    if id is not None:
        latest = latest.where(labels.c.record == records.key_of(connection, guard, id))
    label = connection.execute(latest.order_by(labels.c.pk.desc()).limit(1)).first()
    if label is None:
        return None
    connection.execute(sa.insert(tables.undos).values(label=label.pk, created_at=time.time()))
    return int(label.record)


def archive(
    store: Store, older_than_days: float, below_risk: float | None, reason: str | None
) -> Archived:
    """Close the items that match, except those that are held or that an estimate waits for."""
    guard, now = store.guard, time.time()
    before = now - older_than_days * DAY
    matches = sa.and_(
        items.c.created_at <= before,
        sa.func.coalesce(items.c.held_until, 0) <= now,
        sa.true() if below_risk is None else queue.below(below_risk),
        sa.true() if reason is None else items.c.reason == reason,
    )
    needed = audits.items_in_turn(guard).order_by(None).where(tables.records.c.item.is_not(None))
    if reason == Reason.AUDIT:
        # A newer repeat does not lapse. Out of the queue, it would hold up all later audits.
        needed = needed.where(tables.records.c.created_at > before)
    audited = items.c.pk.in_(needed)
    found = sa.select(items.c.pk, audited).where(items.c.guard == guard, matches)
    with store.read() as connection:
        rows = connection.execute(found.where(items.c.status == "pending")).all()
    counts = _archive(store, [pk for pk, kept in rows if not kept], matches & ~audited)
    if reason == Reason.AUDIT:
        with store.write() as connection:
            audits.lapse(connection, guard, older_than_days)
    kept = sum(kept for _, kept in rows)
    return Archived(items=len(counts), answers=sum(counts), audits_kept=kept)


def _archive(store: Store, keys: list[int], still: sa.ColumnElement[bool]) -> list[int]:
    """In batches, so that checks get their turn at the store. Returns each item's count."""
    guard, counts = store.guard, list[int]()
    closed = {"status": "archived", "closed_day": counters.today(), **queue.FREE}
    change = sa.update(items).where(items.c.closed_day.is_(None), still).values(closed)
    for start in range(0, len(keys), _ARCHIVE_BATCH):
        batch, began = items.c.pk.in_(keys[start : start + _ARCHIVE_BATCH]), time.monotonic()
        with store.write() as connection:
            done = connection.scalars(change.where(batch).returning(items.c["count"])).all()
            counters.add(connection, guard, queue.ARCHIVED_ITEMS, len(done))
            counters.add(connection, guard, queue.ARCHIVED_ANSWERS, sum(done))
        counts += done
        make_room(store, began)
    return counts


def _item_of(pk: int) -> sa.Select[Any]:
    return sa.select(tables.records.c.item).where(tables.records.c.pk == pk)


def _load(
    connection: sa.Connection, query: sa.Select[Any], showing: int | None = None
) -> list[ReviewItem]:
    rows = [(showing or row["record"], row) for row in connection.execute(query).mappings()]
    loaded = records.load(connection, [pk for pk, _ in rows])
    return [
        ReviewItem(
            **dict(loaded[pk]),
            reason=row["reason"],
            count=row["count"],
            queued_at=row["created_at"],
            urgent=row["urgent"],
            held_by=row["held_by"] if (row["held_until"] or 0) > time.time() else None,
        )
        for pk, row in rows
        if pk in loaded
    ]
