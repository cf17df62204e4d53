"""What goes to a sink: the scores in the outbox, and the review queue if the sink mirrors it."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import ValidationError

from rag_guard._util.logs import Warnings
from rag_guard.privacy.redaction import redacted
from rag_guard.review.queue import ReviewQueue
from rag_guard.settings import Settings
from rag_guard.store import Connection, counters, mirror, records
from rag_guard.store.mirror import MirrorQueue
from rag_guard.store.work import OutboxQueue, WorkRow
from rag_guard.types.exchange import Exchange
from rag_guard.types.record import Label, Record
from rag_guard.types.sinks import Delivery, Mirror, Score, Sink
from rag_guard.worker.loop import Attempt, Handler

PULL_SECONDS = 30.0
_LABELS_PER_REST = 300
"""So many labels add `PULL_SECONDS` to the next rest, which keeps requests to a steady rate."""
_CLOCK_SKEW = counters.DAY
_UNREADABLE = Delivery(status="refused", detail="this release cannot read the stored score")


class SinkHandler(Handler):
    """Nothing is given up for a sink that is down, and it is tried at least once a minute."""

    one_receiver = True
    longest_pause = 60.0
    timeout = 300.0


class OutboxSender(SinkHandler):
    """Only a score that the sink refuses becomes a dead letter."""

    batch = 100
    rest = 2.0
    """Scores gather meanwhile, which keeps to 30 requests a minute."""

    def __init__(self, outbox: OutboxQueue, sink: Sink) -> None:
        self.queue, self.title, self._sink = outbox, f"Sink {sink.name}", sink
        self._store = outbox.store

    def run(self, rows: Sequence[WorkRow]) -> list[Attempt]:
        scores = self._read(rows)
        self.queue.mark_tried(rows)
        replies = self._sink.send(list(scores.values())) if scores else []
        sent = dict(zip(scores, map(Delivery.model_validate, replies), strict=True))
        return [self._attempt(sent.get(row.pk, _UNREADABLE)) for row in rows]

    def _attempt(self, delivery: Delivery) -> Attempt:
        if delivery.status == "retry":
            return Attempt("retry", delivery.detail, delivery.retry_after)
        if delivery.status == "refused":
            return Attempt("dead", delivery.detail)
        return Attempt(save=self._count if delivery.status == "accepted" else None)

    def _count(self, connection: Connection, delivered: int) -> None:
        counters.add(connection, self._store.guard, f"delivered:{self._sink.name}", delivered)

    def _read(self, rows: Sequence[WorkRow]) -> dict[int, Score]:
        """The scores by the key of their row, with what is added only when they are sent."""
        scores = {}
        for row in rows:
            with suppress(ValidationError):
                added = {"given_at": row.created_at, "repeat": row.error is not None}
                scores[row.pk] = Score.model_validate(row.score | added)
        if not getattr(self._sink, "send_text", False):
            return {pk: score.model_copy(update={"comment": None}) for pk, score in scores.items()}
        # Read now, so that the outbox holds no copy of texts that have expired.
        untraced = [row for row in rows if row.pk in scores and scores[row.pk].opens_trace]
        with self._store.read() as connection:
            found = records.load(connection, [row.record for row in untraced])
        for row in untraced:
            if (record := found.get(row.record)) and record.answer is not None:
                # A system prompt is often a secret, and the user's earlier turns are not asked for.
                sources = (p for p in record.contexts or () if p.origin in ("document", "tool"))
                texts = Exchange(
                    question=record.question or "",
                    answer=record.answer,
                    contexts=tuple(sources),
                )
                scores[row.pk] = scores[row.pk].model_copy(update={"exchange": texts})
        return scores


class MirrorSync(SinkHandler):
    """Shows the review queue in a sink's own queue, and brings back the labels given there."""

    queue: MirrorQueue
    rest = 5.0

    def __init__(self, items: MirrorQueue, other: Mirror, settings: Settings) -> None:
        self.queue, self.title = items, f"Mirroring the review queue to {items.name}"
        self._store, self._name, self._other = items.store, items.name, other
        self._reviews, self._redact = ReviewQueue(items.store, settings), settings.redact
        self._warn = Warnings()

    def prepare(self) -> bool:
        self._pull()
        return self.queue.plan(self._other.target)

    def run(self, rows: Sequence[WorkRow]) -> list[Attempt]:
        (row,) = rows
        self.queue.mark_tried(rows)
        item = row.item
        if row.error and not item:  # An attempt may have added it and died before it could say so.
            item = self._other.find([row.target]).get(row.target)
        with self._store.read() as connection:
            waits = mirror.waits(connection, row.record)
            sharing = mirror.with_target(connection, row.guard, self._name, row.target)
        if not any((each.pk, each.lease) == (row.pk, row.lease) for each in sharing):
            return [Attempt()]  # It was purged, or this guard has closed and another may hold it.
        if sharing[0].pk != row.pk:
            item = None  # The first answer on a target stands for it.
        elif waits:
            item = item or self._other.add(row.target)
        elif item:
            self._other.complete(item)
        shown = waits and item is not None
        return [Attempt(save=lambda db, _: mirror.mark_pushed(db, row.pk, item, shown=shown))]

    def _pull(self) -> None:
        """Compare all labels by content. No time tells of an edit or a deletion in Langfuse."""
        guard, name, began = self._store.guard, self._name, time.time()
        with self._store.write(shared=True) as connection:
            if not mirror.claim_pull(connection, guard, name, PULL_SECONDS):
                return
        with self._store.read() as connection:
            oldest = mirror.oldest(connection, guard, name)
            known = mirror.label_hashes(connection, guard, name)
        if oldest is None:
            return
        labels = self._other.labels(datetime.fromtimestamp(max(oldest - _CLOCK_SKEW, 0), UTC))
        for target, label in labels.items():
            if known.get(target) != _hash(label):
                self._follow(target, label, began)
        for target in known.keys() - labels.keys():
            self._follow(target, None, began)
        with self._store.write(shared=True) as connection:
            delay = PULL_SECONDS * len(labels) / _LABELS_PER_REST
            mirror.delay_pull(connection, guard, name, delay)

    def _follow(self, target: str, label: Label | None, read_at: float) -> None:
        with self._store.read() as connection:
            rows = mirror.with_target(connection, self._store.guard, self._name, target)
            if not rows or (rows[0].labelled_at or 0) > read_at:
                return  # It is not ours, or another process has read it since.
            record = records.load(connection, [rows[0].record])[rows[0].record]
        pulled = [each for each in record.labels if each.reviewer.startswith(f"{self._name}:")]
        if label is None:
            self._withdraw(record, pulled)
        elif len(rows) > 1:
            self._warn(
                f"A label in {self._name} is on a trace or observation with several queued "
                "answers, so they still wait here. Give each answer its own observation."
            )
        # A process may have stored it and died before it could mark it.
        elif not pulled or _hash(pulled[-1]) != _hash(redacted(label, self._redact)):
            self._reviews.resolve(
                record.id,
                grounded=label.grounded,
                reviewer=f"{self._name}:{label.reviewer}",
                correction=label.correction,
                note=label.note,
            )
        with self._store.write(shared=True) as connection:
            mirror.mark_labelled(connection, rows[0].pk, read_at, _hash(label) if label else None)

    def _withdraw(self, record: Record, pulled: Sequence[Label]) -> None:
        keeps = getattr(self._other, "keeps", None)
        if pulled and keeps and keeps(record):
            for label in pulled:
                self._reviews.undo(label.reviewer, record.id)
                self._reviews.release(label.reviewer)


def _hash(label: Label) -> str:
    said = label.model_dump_json(include={"grounded", "correction", "note"})
    return hashlib.sha256(said.encode()).hexdigest()[:16]
