"""The answers that wait for a person, and what people say about answers."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, TypeVar

import sqlalchemy as sa
from pydantic import ValidationError

from rag_guard.errors import InputError
from rag_guard.privacy.redaction import redacted
from rag_guard.settings import Settings
from rag_guard.store import Store, audits, counters, holds, owners, queue, records, tables, work
from rag_guard.store.counters import DAY
from rag_guard.store.pacing import make_room
from rag_guard.store.queue import Reason
from rag_guard.store.tables import review_items as items
from rag_guard.store.tables.review import STANDS
from rag_guard.store.work import Job
from rag_guard.types.exchange import Model, clean
from rag_guard.types.record import Feedback, Label, Record
from rag_guard.types.sinks import Score, score_of

Remark = TypeVar("Remark", bound=Model)

WITHDRAWN = "withdrawn"
"""The value that overwrites a reviewer's score after an undo, since sinks cannot delete."""

_LONGEST_NAME = 200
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


class ReviewQueue:
    """`guard.queue`. Its methods raise `StoreError` rather than lose a label quietly."""

    def __init__(
        self, store: Store, settings: Settings, settle: Callable[[], object] = lambda: None
    ) -> None:
        """`settle` waits for this process's records that are not committed yet."""
        self._store, self._settings, self._settle = store, settings, settle

    def pending(self, limit: int | None = None) -> list[ReviewItem]:
        """Blocked answers and complaints first, then by risk, then the audits of passed answers."""
        self._settle()
        with self._store.read() as connection:
            return _load(connection, queue.pending(self._store.guard).limit(limit))

    def get(self, id: str) -> Record:
        """Any stored answer. It is a `ReviewItem` if it waits for review."""
        self._settle()
        with self._store.read() as connection:
            pk = records.key_of(connection, self._store.guard, id)
            waiting = sa.select(items).where(items.c.pk == _item_of(pk))
            found = _load(connection, waiting.where(items.c.closed_day.is_(None)), pk)
            return found[0] if found else records.load(connection, [pk])[pk]

    def take(self, reviewer: str) -> ReviewItem | None:
        """The next item, which no other reviewer gets for 15 minutes. Audits get their share.

        Until it is labelled or skipped, another call returns the same item and renews the hold.
        """
        self._settle()
        reviewer, share = _name(reviewer), self._settings.audit_share
        with self._store.write() as connection:
            key = holds.take(connection, self._store.guard, reviewer, share)
            return next(iter(_load(connection, sa.select(items).where(items.c.pk == key))), None)

    def resume(self, id: str, reviewer: str) -> Record:
        """Go back to an answer, and hold its item again if nobody else does."""
        reviewer, guard = _name(reviewer), self._store.guard
        with self._store.write() as connection:
            item = connection.scalar(sa.select(_item_of(records.key_of(connection, guard, id))))
            if item is not None:
                holds.resume(connection, guard, reviewer, item)
        return self.get(id)

    def skip(self, id: str, *, reviewer: str) -> None:
        """Leave an item to the others. This reviewer is not offered it for 12 hours."""
        reviewer, guard = _name(reviewer), self._store.guard
        with self._store.write() as connection:
            item = connection.scalar(sa.select(_item_of(records.key_of(connection, guard, id))))
            if item is not None:
                holds.skip(connection, guard, reviewer, item)

    def release(self, reviewer: str) -> None:
        """Give back what a reviewer holds, without waiting for the hold to run out."""
        with self._store.write() as connection:
            holds.release(connection, self._store.guard, _name(reviewer))

    def resolve(
        self,
        id: str,
        *,
        grounded: bool,
        reviewer: str,
        correction: str | None = None,
        note: str | None = None,
        issues: Iterable[str] = (),
        rating: int | None = None,
    ) -> Label:
        """Label an answer, queued or not. An earlier label stays in its history."""
        label = self._remark(
            Label,
            grounded=grounded,
            reviewer=_name(reviewer),
            correction=correction or None,
            note=note or None,
            issues=(issues,) if isinstance(issues, str) else issues,
            rating=rating,
        )
        self._settle()
        with self._store.write() as connection:
            pk, record = self._add(connection, tables.labels, id, label)
            queue.after_label(connection, pk)
            audits.advance(connection, self._store.guard)
            self._forward(connection, pk, record, _review_scores(record))
        return label

    def undo(self, reviewer: str, id: str | None = None) -> Record | None:
        """Withdraw the reviewer's latest label, or their latest on `id`. None if there is none.

        The label stays in `undone_labels`. If no other stands, the item is theirs again.
        """
        reviewer, guard, labels = _name(reviewer), self._store.guard, tables.labels
        ours = sa.exists().where(
            tables.records.c.pk == labels.c.record, tables.records.c.guard == guard
        )
        latest = sa.select(labels).where(labels.c.reviewer == reviewer, STANDS, ours)
        with self._store.write() as connection:
            if id is not None:
                latest = latest.where(labels.c.record == records.key_of(connection, guard, id))
            label = connection.execute(latest.order_by(labels.c.pk.desc()).limit(1)).first()
            if label is None:
                return None
            pk = label.record
            connection.execute(
                sa.insert(tables.undos).values(label=label.pk, created_at=time.time())
            )
            if reopened := queue.after_undo(connection, pk):
                holds.hold(connection, guard, reviewer, reopened)
            record = records.load(connection, [pk])[pk]
            self._forward(connection, pk, record, _review_scores(record))
        return self.get(record.id)

    def archive(
        self,
        *,
        older_than_days: float,
        below_risk: float | None = None,
        reason: str | None = None,
    ) -> Archived:
        """Close items unreviewed, and count them. Their records stay, and can still be labelled.

        Items that a reviewer holds stay. So do audits, unless `reason` is "audit": archiving
        some of them by risk would bias the estimates.
        """
        guard, now = self._store.guard, time.time()
        if not older_than_days >= 0:
            raise InputError("older_than_days: must be 0 or more")
        if below_risk is not None and not 0 <= below_risk <= 1:
            raise InputError("below_risk: must be from 0 to 1")
        if reason is not None and reason not in list(Reason):
            raise InputError(f"reason: must be one of {', '.join(Reason)}")
        if reason == Reason.AUDIT and below_risk is not None:
            raise InputError("audits are archived by age alone, or estimates would be biased")

        before = now - older_than_days * DAY
        matches = sa.and_(
            items.c.created_at <= before,
            sa.func.coalesce(items.c.held_until, 0) <= now,
            sa.true() if below_risk is None else queue.below(below_risk),
            sa.true() if reason is None else items.c.reason == reason,
        )
        needed = (
            audits.items_in_turn(guard).order_by(None).where(tables.records.c.item.is_not(None))
        )
        if reason == Reason.AUDIT:
            # A newer repeat does not lapse. Out of the queue, it would hold up all later audits.
            needed = needed.where(tables.records.c.created_at > before)
        audited = items.c.pk.in_(needed)
        found = sa.select(items.c.pk, audited).where(items.c.guard == guard, matches)
        with self._store.read() as connection:
            rows = connection.execute(found.where(items.c.status == "pending")).all()
        counts = self._archive([pk for pk, kept in rows if not kept], matches & ~audited)
        if reason == Reason.AUDIT:
            with self._store.write() as connection:
                audits.lapse(connection, guard, older_than_days)
        kept = sum(kept for _, kept in rows)
        return Archived(items=len(counts), answers=sum(counts), audits_kept=kept)

    def add_feedback(self, id: str, **fields: Any) -> Feedback:
        feedback = self._remark(Feedback, **fields)
        if all(value is None for value in fields.values()):
            raise InputError("feedback needs helpful, rating or comment")
        with self._store.write(shared=True) as connection:
            pk, record = self._add(connection, tables.feedback, id, feedback)
            queued = feedback.helpful is False and queue.add_complaint(connection, pk)
            own_hook = self._settings.on_flag is not None
            if queued and owners.wants_notice(connection, pk, own_hook=own_hook):
                work.add_job(connection, self._store.guard, pk, Job.NOTIFY)
            values = {"user_helpful": feedback.helpful, "user_rating": feedback.rating}
            scores = [
                score_of(record, name, value, None, feedback.comment, len(record.feedback))
                for name, value in values.items()
                if value is not None
            ]
            self._forward(connection, pk, record, scores)
        return feedback

    def _archive(self, keys: list[int], still: sa.ColumnElement[bool]) -> list[int]:
        """In batches, so that checks get their turn at the store. Returns each item's count."""
        guard, counts = self._store.guard, list[int]()
        closed = {"status": "archived", "closed_day": counters.today(), **queue.FREE}
        change = sa.update(items).where(items.c.closed_day.is_(None), still).values(closed)
        for start in range(0, len(keys), _ARCHIVE_BATCH):
            batch, began = items.c.pk.in_(keys[start : start + _ARCHIVE_BATCH]), time.monotonic()
            with self._store.write() as connection:
                done = connection.scalars(change.where(batch).returning(items.c["count"])).all()
                counters.add(connection, guard, queue.ARCHIVED_ITEMS, len(done))
                counters.add(connection, guard, queue.ARCHIVED_ANSWERS, sum(done))
            counts += done
            make_room(self._store, began)
        return counts

    def _remark(self, kind: type[Remark], **fields: Any) -> Remark:
        try:
            remark = kind.model_validate({**fields, "created_at": datetime.now(UTC)})
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"{fault['loc'][0]}: {fault['msg']}") from None
        return redacted(remark, self._settings.redact)

    def _add(
        self, connection: sa.Connection, table: sa.Table, id: str, remark: Label | Feedback
    ) -> tuple[int, Record]:
        pk = records.key_of(connection, self._store.guard, id)
        records.lock(connection, [pk])
        row = {name: value for name, value in remark if name in table.c}
        row |= {"record": pk, "created_at": remark.created_at.timestamp()}
        connection.execute(sa.insert(table), row)
        return pk, records.load(connection, [pk])[pk]

    def _forward(
        self, connection: sa.Connection, pk: int, record: Record, scores: list[Score]
    ) -> None:
        # This process may have no sinks. Whichever sends the scores drops unwanted comments.
        work.replace_scores(connection, self._store.guard, pk, dict.fromkeys(record.sinks, scores))


def _name(reviewer: str) -> str:
    name = clean(reviewer).strip() if isinstance(reviewer, str) else ""
    if not 0 < len(name) <= _LONGEST_NAME:
        raise InputError(f"reviewer: give a name of 1 to {_LONGEST_NAME} characters")
    return name


def _item_of(pk: int) -> sa.ScalarSelect[int]:
    return sa.select(tables.records.c.item).where(tables.records.c.pk == pk).scalar_subquery()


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


def _review_scores(record: Record) -> list[Score]:
    """The scores of the label that stands. They also overwrite all that earlier labels sent."""

    def values(label: Label) -> dict[str, bool | float | str]:
        issues = ", ".join(label.issues) or None
        named = {"grounded": label.grounded, "rating": label.rating, "issues": issues}
        return {f"review_{name}": value for name, value in named.items() if value is not None}

    ever = (*record.labels, *record.undone_labels)
    current: dict[str, bool | float | str] = {n: WITHDRAWN for each in ever for n in values(each)}
    comments = {}
    if label := record.label:
        current |= values(label)
        comments["review_grounded"] = label.note or label.correction
    version = len(ever) + len(record.undone_labels)
    return [score_of(record, n, v, None, comments.get(n), version) for n, v in current.items()]
