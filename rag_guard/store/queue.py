"""Puts answers into the review queue, and orders it."""

from __future__ import annotations

import time
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from rag_guard.assessment import Grounding
from rag_guard.record import Decision
from rag_guard.store.database import upsert
from rag_guard.store.records import keep_texts
from rag_guard.store.tables import labels, records
from rag_guard.store.tables import review_items as items
from rag_guard.store.tables.review import PENDING
from rag_guard.verdict import Action

# The place in the queue of a decision that has no risk. It orders, and is never shown as a score.
_PRIORITY = {Action.PASS: 0.0, Action.FLAG: 0.5, Action.BLOCK: 1.0}


class Reason(StrEnum):
    """Why an answer is in the queue."""

    BLOCKED = "blocked"
    FLAGGED = "flagged"
    UNCHECKED = "unchecked"
    BACKGROUND = "background"
    """A later check doubts an answer that was served."""
    COMPLAINT = "complaint"


def add_inline(
    connection: sa.Connection, guard: str, pk: int, fingerprint: str, decision: Decision
) -> None:
    """Queue a new answer that did not pass."""
    blocked = decision.action == Action.BLOCK
    if decision.grounding == Grounding.UNCHECKED and not decision.findings:
        reason, fold = Reason.UNCHECKED, f"unchecked: {decision.cause}"
    else:
        reason, fold = Reason.BLOCKED if blocked else Reason.FLAGGED, fingerprint
    _add(connection, guard, pk, fold, reason, urgent=blocked, priority=_priority(decision))


def add_later(connection: sa.Connection, pk: int, decision: Decision) -> bool:
    """Queue or reorder an answer after a later check. True if it has a new place of its own."""
    if decision.grounding == Grounding.UNCHECKED:
        return False
    record, item = _with_item(connection, pk)
    urgent, priority = decision.action == Action.BLOCK, _priority(decision)
    if item is not None and item.reason != Reason.UNCHECKED:
        change = {"priority": priority, "urgent": item.urgent or urgent}
        connection.execute(sa.update(items).where(items.c.pk == item.pk).values(change))
        return False
    if decision.action == Action.PASS or _is_labelled(connection, pk):
        return False
    _move(connection, record, item, Reason.BACKGROUND, urgent=urgent, priority=priority)
    return True


def add_complaint(connection: sa.Connection, pk: int) -> bool:
    """Bring an answer to the front. True if it has a new place of its own."""
    record, item = _with_item(connection, pk)
    if item is not None and item.status == "pending" and item.reason != Reason.UNCHECKED:
        connection.execute(sa.update(items).where(items.c.pk == item.pk).values(urgent=True))
        return False
    if _is_labelled(connection, pk):
        return False
    _move(connection, record, item, Reason.COMPLAINT, urgent=True, priority=record.risk or 0)
    return True


def close(connection: sa.Connection, pk: int) -> None:
    """Take a labelled answer out of the queue, with its repeats."""
    keep_texts(connection, pk)
    record, item = _with_item(connection, pk)
    if item is None or item.status != "pending":
        return
    if item.reason == Reason.UNCHECKED and item.record != pk:
        _leave(connection, record, item)
    else:
        done = {"status": "resolved", "closed_at": time.time()}
        connection.execute(sa.update(items).where(items.c.pk == item.pk).values(done))


def pending(guard: str) -> sa.Select[Any]:
    """The pending items, first to be reviewed first."""
    return (
        sa.select(items)
        .where(items.c.guard == guard, items.c.status == "pending")
        .order_by(items.c.urgent.desc(), items.c.priority.desc(), items.c.pk)
    )


def _priority(decision: Decision) -> float:
    return _PRIORITY[decision.action] if decision.risk is None else decision.risk


def _with_item(connection: sa.Connection, pk: int) -> tuple[sa.Row[Any], sa.Row[Any] | None]:
    locked = sa.select(records).where(records.c.pk == pk).with_for_update(key_share=True)
    record = connection.execute(locked).one()
    item = sa.select(items).where(items.c.pk == record.item).with_for_update()
    return record, connection.execute(item).first()


def _is_labelled(connection: sa.Connection, pk: int) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(labels.c.record == pk))))


def _add(
    connection: sa.Connection,
    guard: str,
    pk: int,
    fold: str,
    reason: Reason,
    *,
    urgent: bool,
    priority: float,
) -> None:
    row = upsert(connection, items).values(
        guard=guard,
        record=pk,
        fold=fold,
        count=1,
        reason=reason,
        urgent=urgent,
        priority=priority,
        status="pending",
        created_at=time.time(),
    )
    folded = row.on_conflict_do_update(
        index_elements=["guard", "fold"],
        index_where=sa.text(PENDING),
        set_={"count": items.c["count"] + 1, "urgent": sa.or_(items.c.urgent, urgent)},
    )
    item = connection.scalar(folded.returning(items.c.pk))
    connection.execute(sa.update(records).where(records.c.pk == pk).values(item=item))


def _move(
    connection: sa.Connection,
    record: sa.Row[Any],
    item: sa.Row[Any] | None,
    reason: Reason,
    *,
    urgent: bool,
    priority: float,
) -> None:
    if item is not None and item.status == "pending":
        _leave(connection, record, item)
    keep_texts(connection, record.pk)
    fold = record.fingerprint
    _add(connection, record.guard, record.pk, fold, reason, urgent=urgent, priority=priority)


def _leave(connection: sa.Connection, record: sa.Row[Any], item: sa.Row[Any]) -> None:
    """Take one answer out of an item. Another of its answers is shown in its place."""
    connection.execute(sa.update(records).where(records.c.pk == record.pk).values(item=None))
    other = connection.scalar(sa.select(sa.func.min(records.c.pk)).where(records.c.item == item.pk))
    if other is None:
        connection.execute(sa.delete(items).where(items.c.pk == item.pk))
    else:
        smaller = {"record": other, "count": items.c["count"] - 1}
        connection.execute(sa.update(items).where(items.c.pk == item.pk).values(smaller))
