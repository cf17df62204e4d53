"""Puts answers into the review queue, orders it, and takes them out again."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from rag_guard.store import counters
from rag_guard.store.counters import DAY, today
from rag_guard.store.database import upsert
from rag_guard.store.prepared import Prepared
from rag_guard.store.records import ITS_LABELS, keep_texts, repeats
from rag_guard.store.tables import PENDING, STANDS, audits, labels, records
from rag_guard.store.tables import review_items as items
from rag_guard.types.assessment import UNDECIDED_RULE, Grounding
from rag_guard.types.record import Decision, Record
from rag_guard.types.verdict import Action

ARCHIVED_ITEMS, ARCHIVED_ANSWERS = "archived_items", "archived_answers"
FREE = {"held_by": None, "held_until": None}
LABEL = (
    sa.select(labels.c.grounded)
    .where(ITS_LABELS, STANDS)
    .order_by(labels.c.pk.desc())
    .limit(1)
    .correlate(records)
    .scalar_subquery()
)
"""For a query on `records`: the label that stands, given on the answer or on a repeat."""

# The place in the queue of a decision that has no risk. It orders, and is never shown as a score.
_PRIORITY = {Action.PASS: 0.0, Action.FLAG: 0.5, Action.BLOCK: 1.0}
_URGENT = 2.0
_BY_CAUSE, _AUDIT = "unchecked: ", "audit: "
# PostgreSQL refuses an index entry of more than about 2,700 bytes.
_TAG_BYTES = 2_000
_FOLD_CHARACTERS = 400
_TAGGED_ANSWERS = 1_000

_Row = sa.Row[Any]


class Reason(StrEnum):
    """Why an answer is in the queue."""

    BLOCKED = "blocked"
    FLAGGED = "flagged"
    UNDECIDED = "undecided"
    """No claim is faulty, and `on_undecided` asks for a review."""
    UNCHECKED = "unchecked"
    BACKGROUND = "background"
    """A later check doubts an answer that was served."""
    COMPLAINT = "complaint"
    AUDIT = "audit"
    """It passed, and was drawn at random."""


def add_inline(
    connection: sa.Connection,
    guard: str,
    answers: Sequence[tuple[int, str, Record]],
    *,
    alone: bool = False,
) -> None:
    """Queue new answers that did not pass, each given with its key and fingerprint.

    `alone` lets each fold only with its own repeats.
    """
    new = [(pk, _inline_item(guard, mark, record, alone)) for pk, mark, record in answers]
    for pk, item in sorted(new, key=lambda pair: lock_order(pair[1]["fold"])):
        _add(connection, pk, item)


def lock_order(fold: str) -> tuple[bool, str]:
    """First the items that an answer can leave for that of its own repeats. Then by fold."""
    return not fold.startswith((_BY_CAUSE, _AUDIT)), fold


def _inline_item(guard: str, fingerprint: str, record: Record, alone: bool) -> dict[str, Any]:
    decision = record.assessments[0]
    blocked = decision.action == Action.BLOCK
    reason, fold = Reason.BLOCKED if blocked else Reason.FLAGGED, fingerprint
    rules = {finding.rule for finding in decision.findings}
    if decision.grounding == Grounding.UNDECIDED and rules == {UNDECIDED_RULE}:
        reason = Reason.UNDECIDED
    elif decision.grounding == Grounding.UNCHECKED and rules <= {UNDECIDED_RULE}:
        reason = Reason.UNCHECKED
        fold = fingerprint if alone else f"{_BY_CAUSE}{decision.cause}"[:_FOLD_CHARACTERS]
    item = _item(guard, fold, reason, record.tags, record.created_at.timestamp())
    return item | _order(_priority(decision), urgent=blocked)


def add_audit(
    connection: sa.Connection, guard: str, pk: int, fingerprint: str, record: Record, turn: float
) -> None:
    """Queue a new answer that passed, behind all that are in doubt."""
    since = record.created_at.timestamp()
    item = _item(guard, _AUDIT + fingerprint, Reason.AUDIT, record.tags, since)
    _add(connection, pk, item | {"urgent": False, "place": 1 + turn})


def drop_audit(connection: sa.Connection, pk: int) -> bool:
    """Take out an answer that was queued only as an audit. False if it is wanted for more."""
    record, item = _with_item(connection, pk)
    if item is None or item.reason != Reason.AUDIT or item.status == "resolved":
        return False
    if item.status == "pending":
        _leave(connection, [pk], item)
    return not _is_labelled(connection, record)


def add_later(connection: sa.Connection, pk: int, decision: Decision) -> bool:
    """Queue or reorder an answer after a later check. True if it has a new place of its own."""
    if decision.grounding == Grounding.UNCHECKED:
        return False
    record, item = _with_item(connection, pk)
    urgent, priority = decision.action == Action.BLOCK, _priority(decision)
    if item is not None and _waits_in_doubt(item):
        active = {} if decision.action == Action.PASS else {"active_at": time.time()}
        _change(connection, item, _order(priority, urgent=item.urgent or urgent) | active)
        return False
    if decision.action == Action.PASS or _is_labelled(connection, record):
        return False
    _move(connection, record, item, Reason.BACKGROUND, _order(priority, urgent=urgent))
    return True


def add_complaint(connection: sa.Connection, pk: int) -> bool:
    """Bring an answer to the front. True if it has a new place of its own."""
    record, item = _with_item(connection, pk)
    if item is not None and _waits_in_doubt(item):
        order = {} if item.urgent else _order(-item.place, urgent=True)
        _change(connection, item, order | {"active_at": time.time()})
        return False
    if _is_labelled(connection, record):
        return False
    _move(connection, record, item, Reason.COMPLAINT, _order(record.risk or 0, urgent=True))
    return True


def after_label(connection: sa.Connection, pk: int) -> None:
    """Take a labelled answer out of the queue, with its repeats.

    An item of unchecked answers holds different ones. A label on the one that is shown closes
    it, but says nothing of the others, which are counted as archived.
    """
    keep_texts(connection, pk)
    record, item = _with_item(connection, pk)
    if item is not None and item.status == "pending":
        if item.fold.startswith(_BY_CAUSE) and item.record != pk:
            _move(connection, record, item, Reason.UNCHECKED, _order(0.5, urgent=item.urgent))
            return after_label(connection, pk)
        _change(connection, item, {"status": "resolved", "closed_day": today(), **FREE})
        counters.add(connection, record.guard, ARCHIVED_ANSWERS, _unlike(connection, record, item))
    return close_repeats(connection, record.guard, record.fingerprint)


def close_repeats(connection: sa.Connection, guard: str, fingerprint: str) -> None:
    """Let a label that stands hold for the repeats that wait, whenever they came."""
    if _label_audits(connection, guard, fingerprint) is not None:
        theirs = items.c.guard == guard, items.c.fold.in_((fingerprint, _AUDIT + fingerprint))
        closed = {"status": "resolved", "closed_day": today(), **FREE}
        connection.execute(sa.update(items).where(*theirs, sa.text(PENDING)).values(closed))


def judged(connection: sa.Connection, which: sa.ColumnElement[bool]) -> Sequence[str]:
    """The fingerprints of those of these records that were queued, and have a label."""
    found = sa.select(records.c.fingerprint).where(which, sa.func.coalesce(records.c.item, 0) > 0)
    return connection.scalars(found.where(LABEL.is_not(None)).distinct()).all()


def add_tags(connection: sa.Connection, tags: Mapping[int, set[str]]) -> None:
    """Let items, given by key, wait under the tags of all their answers."""
    folded = sa.select(items).where(items.c.pk.in_(tags), items.c["count"] > 1)
    found = connection.execute(folded).all()
    lacking = [item for item in found if not tags[item.pk] <= {*json.loads(item.tags)}]
    for item in sorted(lacking, key=lambda item: lock_order(item.fold)):
        own = sa.select(items.c.tags).where(items.c.pk == item.pk).with_for_update()
        known = json.loads(connection.scalar(own) or "[]")
        _change(connection, item, {"tags": _tags([*known, *tags[item.pk]])})


def after_undo(connection: sa.Connection, pk: int) -> int | None:
    """Reopen what the answer's labels closed, if none stands any more. Returns its item if so."""
    record, _ = _with_item(connection, pk)
    if _label_audits(connection, record.guard, record.fingerprint) is not None:
        return None
    same = repeats(record.guard, record.fingerprint)
    theirs = items.c.pk.in_(sa.select(records.c.item).where(records.c.pk.in_(same)).correlate(None))
    closed = sa.select(items).join(records, records.c.pk == items.c.record)
    closed = closed.where(theirs, items.c.status == "resolved", LABEL.is_(None))
    # Its own comes last, and so takes in the others.
    found = sorted(connection.execute(closed), key=lambda item: item.pk == record.item)
    for item in found:
        shown = connection.execute(sa.select(records).where(records.c.pk == item.record)).one()
        counters.add(connection, record.guard, ARCHIVED_ANSWERS, -_unlike(connection, shown, item))
        reopen(connection, item)
    return int(found[-1].pk) if found else None


def reopen(connection: sa.Connection, item: _Row) -> int:
    """Let a closed item wait again. Returns how many answers it brings back."""
    change: dict[str, Any] = {"status": "pending", "closed_day": None}
    # Repeats that came in the meantime have started an item of their own.
    newer = sa.delete(items).where(items.c.guard == item.guard, items.c.fold == item.fold)
    if twin := connection.execute(newer.where(sa.text(PENDING)).returning(items)).first():
        connection.execute(sa.update(records).where(records.c.item == twin.pk).values(item=item.pk))
        change["count"] = items.c["count"] + twin._mapping["count"]
        change |= {"urgent": item.urgent or twin.urgent, "place": min(item.place, twin.place)}
        change["tags"] = _tags([*json.loads(item.tags), *json.loads(twin.tags)])
        change["active_at"] = max(item.active_at, twin.active_at)
    _change(connection, item, change)
    return int(item._mapping["count"])


def forget(connection: sa.Connection, pks: Sequence[int]) -> None:
    """Call before deleting records, so that the answers folded with them keep their items."""
    others = records.alias()
    stays = sa.exists().where(others.c.item == items.c.pk, others.c.pk.not_in(pks))
    theirs = sa.select(records.c.item).where(records.c.pk.in_(pks))
    # Any other item goes with the answer that it shows.
    for item in connection.execute(sa.select(items).where(items.c.pk.in_(theirs), stays)).all():
        _leave(connection, pks, item)


def below(risk: float) -> sa.ColumnElement[bool]:
    """Items that are neither blocked nor complained about, and rank below `risk`."""
    return items.c.place > -risk


def _priority(decision: Decision) -> float:
    return _PRIORITY[decision.action] if decision.risk is None else decision.risk


def _order(priority: float, *, urgent: bool) -> dict[str, Any]:
    return {"urgent": urgent, "place": -priority - _URGENT * urgent}


def _item(guard: str, fold: str, reason: Reason, tags: Iterable[str], at: float) -> dict[str, Any]:
    item = {"guard": guard, "fold": fold, "reason": reason, "tags": _tags(tags)}
    return item | {"created_at": at, "active_at": at, "opened_day": int(at // DAY)}


def _tags(tags: Iterable[str]) -> str:
    kept = sorted(set(tags), key=lambda tag: (len(tag), tag))
    while len(json.dumps(kept)) > _TAG_BYTES:
        kept = kept[: len(kept) * 3 // 4]
    return json.dumps(kept)


def _waits_in_doubt(item: _Row) -> bool:
    return item.status == "pending" and item.reason not in (Reason.UNCHECKED, Reason.AUDIT)


def _with_item(connection: sa.Connection, pk: int) -> tuple[_Row, _Row | None]:
    locked = sa.select(records).where(records.c.pk == pk).with_for_update(key_share=True)
    record = connection.execute(locked).one()
    if record.item is None:
        return record, None
    item = sa.select(items).where(items.c.pk == record.item).with_for_update()
    return record, connection.execute(item).first()


def _label_of(connection: sa.Connection, guard: str, fingerprint: str) -> bool | None:
    theirs = labels.c.guard == guard, labels.c.fingerprint == fingerprint
    query = sa.select(labels.c.grounded).where(*theirs, STANDS)
    grounded: bool | None = connection.scalar(query.order_by(labels.c.pk.desc()).limit(1))
    return grounded


def _is_labelled(connection: sa.Connection, record: _Row) -> bool:
    return _label_of(connection, record.guard, record.fingerprint) is not None


def _label_audits(connection: sa.Connection, guard: str, fingerprint: str) -> bool | None:
    """Give the audits of these repeats the label that stands, and return it."""
    grounded = _label_of(connection, guard, fingerprint)
    change: dict[str, Any] = {"grounded": grounded}
    if grounded is None:
        change["state"] = sa.case((audits.c.state == "reached", "waiting"), else_=audits.c.state)
    covered = audits.c.record.in_(repeats(guard, fingerprint))
    connection.execute(sa.update(audits).where(covered).values(change))
    return grounded


def _unlike(connection: sa.Connection, record: _Row, item: _Row) -> int:
    """How many answers of the item are no repeats of `record`."""
    if not item.fold.startswith(_BY_CAUSE):
        return 0
    others = (records.c.item == item.pk, records.c.fingerprint != record.fingerprint)
    return connection.scalar(sa.select(sa.func.count()).where(*others)) or 0


def _change(connection: sa.Connection, item: _Row, values: dict[str, Any]) -> None:
    connection.execute(sa.update(items).where(items.c.pk == item.pk).values(values))


def _add(connection: sa.Connection, pk: int, item: dict[str, Any]) -> None:
    row = item | {"record": pk, "count": 1, "status": "pending"}
    ((key,),) = _INSERT_OR_FOLD(connection, row).fetchall()
    _POINT_TO_ITEM(connection, {"record": pk, "item": key})


def _insert_or_fold(dialect: str) -> Any:
    insert = upsert(dialect, items)
    new = insert.excluded
    folded = insert.on_conflict_do_update(
        index_elements=["guard", "fold"],
        index_where=sa.text(PENDING),
        set_={
            "count": items.c["count"] + 1,
            "urgent": sa.or_(items.c.urgent, new.urgent),
            "place": sa.case((new.place < items.c.place, new.place), else_=items.c.place),
            "active_at": sa.case(
                (new.active_at > items.c.active_at, new.active_at), else_=items.c.active_at
            ),
        },
    )
    return folded.returning(items.c.pk)


_INSERT_OR_FOLD = Prepared(_insert_or_fold)
_POINT_TO_ITEM = Prepared(sa.update(records).where(records.c.pk == sa.bindparam("record")))


def _move(
    connection: sa.Connection,
    record: _Row,
    item: _Row | None,
    reason: Reason,
    order: dict[str, Any],
) -> None:
    if item is not None:
        _leave(connection, [record.pk], item)
    keep_texts(connection, record.pk)
    new = _item(record.guard, record.fingerprint, reason, record.tags, time.time())
    _add(connection, record.pk, new | order)


def _leave(connection: sa.Connection, pks: Sequence[int], item: _Row) -> None:
    """Take answers out of an item. If the one shown is among them, another takes its place."""
    leaving = sa.update(records).where(records.c.pk.in_(pks), records.c.item == item.pk)
    left = connection.execute(leaving.values(item=None)).rowcount
    shown = item.record
    if shown in pks:
        shown = connection.scalar(sa.select(records.c.pk).where(records.c.item == item.pk).limit(1))
    if shown is None:
        connection.execute(sa.delete(items).where(items.c.pk == item.pk))
    else:
        change = {"record": shown, "count": items.c["count"] - left}
        theirs = sa.select(records.c.tags).where(records.c.item == item.pk).limit(_TAGGED_ANSWERS)
        tags = (tag for each in connection.scalars(theirs) for tag in each)
        _change(connection, item, change | {"tags": _tags(tags)})
