"""The answers that wait for a person, and what people say about answers."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any, TypeVar

import sqlalchemy as sa
from pydantic import ValidationError

from rag_guard.errors import InputError
from rag_guard.exchange import Model
from rag_guard.record import Feedback, Label, Record
from rag_guard.redaction import redacted
from rag_guard.settings import Settings
from rag_guard.sinks import Score, score_of
from rag_guard.store import Store, queue, records, tables, work
from rag_guard.store.queue import Reason
from rag_guard.store.work import Job

Remark = TypeVar("Remark", bound=Model)


class ReviewItem(Record):
    """A record that waits for review."""

    reason: Reason
    count: int
    """How many answers it stands for: repeats, or answers unchecked for the same cause."""
    queued_at: datetime


class ReviewQueue:
    """`guard.queue`. Its methods raise `StoreError` rather than lose a label quietly."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings

    def pending(self, limit: int | None = None) -> list[ReviewItem]:
        """Blocked answers and complaints first, then by risk."""
        with self._store.read() as connection:
            query = queue.pending(self._store.guard).limit(limit)
            items = connection.execute(query).mappings().all()
            loaded = records.load(connection, [item["record"] for item in items])
        return [
            ReviewItem(
                **dict(loaded[item["record"]]),
                reason=item["reason"],
                count=item["count"],
                queued_at=item["created_at"],
            )
            for item in items
            if item["record"] in loaded
        ]

    def resolve(
        self,
        id: str,
        *,
        grounded: bool,
        reviewer: str,
        correction: str | None = None,
        note: str | None = None,
    ) -> Label:
        """Label an answer, queued or not. An earlier label stays in its history."""
        label = self._remark(
            Label, grounded=grounded, reviewer=reviewer, correction=correction, note=note
        )
        if not label.reviewer.strip():
            raise InputError("reviewer: a label needs its author's name")
        with self._store.write() as connection:
            pk, record = self._add(connection, tables.labels, id, label)
            queue.close(connection, pk)
            comment = label.note or label.correction
            score = score_of(record, "review_grounded", label.grounded, comment=comment)
            self._forward(connection, pk, record, [score])
        return label

    def add_feedback(self, id: str, **fields: Any) -> Feedback:
        feedback = self._remark(Feedback, **fields)
        if all(value is None for value in fields.values()):
            raise InputError("feedback needs helpful, rating or comment")
        with self._store.write() as connection:
            pk, record = self._add(connection, tables.feedback, id, feedback)
            queued = feedback.helpful is False and queue.add_complaint(connection, pk)
            if queued and self._settings.on_flag:
                work.add_job(connection, self._store.guard, pk, Job.NOTIFY)
            values = {"user_helpful": feedback.helpful, "user_rating": feedback.rating}
            scores = [
                score_of(record, name, value, comment=feedback.comment)
                for name, value in values.items()
                if value is not None
            ]
            self._forward(connection, pk, record, scores)
        return feedback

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
        row = {**dict(remark), "record": pk, "created_at": remark.created_at.timestamp()}
        connection.execute(sa.insert(table), row)
        return pk, records.load(connection, [pk])[pk]

    def _forward(
        self, connection: sa.Connection, pk: int, record: Record, scores: list[Score]
    ) -> None:
        # This process may have no sinks. Whichever sends the scores drops unwanted comments.
        work.replace_scores(connection, self._store.guard, pk, dict.fromkeys(record.sinks, scores))
