"""What reviewers read and write: the queue's items, labels, undos and feedback."""

from __future__ import annotations

import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from rag_guard.store import causes, queue, records, tables
from rag_guard.store.queue import Reason
from rag_guard.store.tables import STANDS, labels
from rag_guard.store.tables import review_items as items
from rag_guard.types.record import Feedback, Label, Record

_rows = tables.records


class ReviewItem(Record):
    """A record that waits for review."""

    reason: Reason
    count: int
    """How many answers it stands for: repeats, or answers unchecked for the same cause."""
    queued_at: datetime
    urgent: bool = False
    """Whether it was blocked or complained about."""
    held_by: str | None = None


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


def answer(connection: sa.Connection, guard: str, id: str) -> tuple[int, Record]:
    """An answer's key and its record, which it locks."""
    pk = records.key_of(connection, guard, id)
    records.lock(connection, [pk])
    return pk, records.load(connection, [pk])[pk]


def is_archived(connection: sa.Connection, guard: str, id: str) -> bool:
    return _status(connection, item_key(connection, guard, id)) == "archived"


def add_remark(connection: sa.Connection, pk: int, remark: Label | Feedback) -> None:
    table = labels if isinstance(remark, Label) else tables.feedback
    row = {name: value for name, value in remark if name in table.c}
    row |= {"record": pk, "created_at": remark.created_at.timestamp()}
    if table is labels:
        row["guard"], row["fingerprint"] = _repeated(connection, pk)
    connection.execute(sa.insert(table), row)


def undo_label(connection: sa.Connection, guard: str, reviewer: str, pk: int | None) -> int | None:
    """Withdraw the reviewer's latest label, or their latest on an answer or its repeats.

    Returns the key of the answer that it was given on.
    """
    latest = sa.select(labels).where(labels.c.reviewer == reviewer, labels.c.guard == guard, STANDS)
    if pk is not None:
        latest = latest.where(labels.c.fingerprint == _repeated(connection, pk)[1])
    label = connection.execute(latest.order_by(labels.c.pk.desc()).limit(1)).first()
    if label is None:
        return None
    connection.execute(sa.insert(tables.undos).values(label=label.pk, created_at=time.time()))
    return int(label.record)


def relabelled(connection: sa.Connection, pk: int) -> dict[int, Record]:
    """Call when an answer's label has changed. Returns the repeats that labels were given on."""
    guard, fingerprint = _repeated(connection, pk)
    causes.after_label(connection, _rows.c.pk.in_(records.repeats(guard, fingerprint)))
    given_on = sa.select(labels.c.record).distinct()
    given_on = given_on.where(labels.c.guard == guard, labels.c.fingerprint == fingerprint)
    return records.load(connection, connection.scalars(given_on).all())


def forget_labels(connection: sa.Connection, pks: Sequence[int]) -> None:
    """Call before deleting records. To the repeats that stay, it is an undo of their labels."""
    theirs = sa.delete(labels).where(labels.c.record.in_(pks))
    gone = connection.execute(theirs.returning(*labels.c["record", "guard", "fingerprint"])).all()
    leaving = set(pks)
    for pk, guard, fingerprint in {*gone}:
        repeats = records.repeats(guard, fingerprint)
        if set(connection.scalars(repeats.limit(len(pks) + 1)).all()) - leaving:
            queue.after_undo(connection, pk)
            causes.after_label(connection, _rows.c.pk.in_(repeats))


def close_if_judged(connection: sa.Connection, guard: str, item: int) -> bool:
    """Close an item that only repeats a labelled answer. True if it was one."""
    shown = sa.select(items.c.record).where(items.c.pk == item).scalar_subquery()
    for fingerprint in queue.judged(connection, _rows.c.pk == shown):
        queue.close_repeats(connection, guard, fingerprint)
    return _status(connection, item) != "pending"


def _status(connection: sa.Connection, item: int | None) -> str | None:
    status: str | None = connection.scalar(sa.select(items.c.status).where(items.c.pk == item))
    return status


def _repeated(connection: sa.Connection, pk: int) -> tuple[str, str]:
    query = sa.select(_rows.c.guard, _rows.c.fingerprint).where(_rows.c.pk == pk)
    guard, fingerprint = connection.execute(query).one()
    return guard, fingerprint


def _item_of(pk: int) -> sa.Select[Any]:
    return sa.select(_rows.c.item).where(_rows.c.pk == pk)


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
