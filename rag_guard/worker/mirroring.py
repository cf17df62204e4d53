"""Shows the review queue in a sink's own queue, and brings back the labels given there."""

from __future__ import annotations

import hashlib
import random
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from rag_guard._util.logs import Warnings, describe
from rag_guard.privacy.redaction import redacted
from rag_guard.review.queue import ReviewQueue
from rag_guard.settings import Settings
from rag_guard.store import Store, leases, mirror, records
from rag_guard.store.counters import DAY
from rag_guard.store.tables import mirrored
from rag_guard.types.record import Label, Record
from rag_guard.types.sinks import Mirror
from rag_guard.worker.delivery import Backoff, mark_tried

PULL_SECONDS = 30.0
_REST_SECONDS = 5.0
_BATCH = 20
_LABELS_PER_REST = 300
"""So many labels add `PULL_SECONDS` to the next rest, which keeps requests to a steady rate."""
_CLOCK_SKEW = DAY


class Mirrorer:
    """Keeps one sink's `Mirror` in step with the review queue."""

    def __init__(
        self, store: Store, held: leases.Leases, settings: Settings, name: str, other: Mirror
    ) -> None:
        self._store, self._leases = store, held
        self._queue, self._redact = ReviewQueue(store, settings), settings.redact
        self._name, self._other = name, other
        self._backoff = Backoff()
        self._warn = Warnings()

    def step(self) -> float:
        """Push one batch of items, and pull labels if it is time. Returns the seconds to rest."""
        if quiet := self._backoff.quiet():
            return quiet
        try:
            # Pulling first keeps an item that always fails from holding up the labels.
            self._pull()
            pushed = self._push()
        except Exception as error:
            self._warn(f"The review queue is not in step with {self._name}: {describe(error)}")
            self._backoff.obey(getattr(error, "retry_after", None))
            return self._backoff.failed()
        self._backoff.succeeded()
        return 0 if pushed else _REST_SECONDS

    def _push(self) -> bool:
        guard, name = self._store.guard, self._name
        with self._store.read() as connection:
            if not connection.scalar(mirror.behind(guard, name)):
                return False
            new = records.load(connection, connection.scalars(mirror.unseen(guard, name)).all())
        targets = {pk: self._other.target(record) for pk, record in new.items()}
        with self._store.write(shared=True) as connection:
            mirror.plan(connection, guard, name, targets)
        with self._leases.take(mirrored, name, _BATCH) as tasks:
            mark_tried(self._store, mirrored, tasks)
            self._push_all(tasks)
        return bool(tasks)

    def _push_all(self, tasks: Sequence[leases.Task]) -> None:
        # Repeats are shuffled, so that one that always fails cannot hold up the others.
        left = sorted(tasks, key=lambda task: random.random() if task.error else 0)
        try:
            # An attempt may have added its item and died before it could say so.
            unsure = [task.target for task in tasks if task.error and not task.item]
            found = self._other.find(unsure) if unsure else {}
            while left:
                self._push_one(left[0], left[0].item or found.get(left[0].target))
                del left[0]
        except Exception as error:
            with self._store.write(shared=True) as connection:
                leases.postpone(connection, mirrored, left, 0, describe(error))
            raise

    def _push_one(self, task: leases.Task, item: str | None) -> None:
        with self._store.read() as connection:
            waits = mirror.waits(connection, task.record)
            sharing = mirror.with_target(connection, task.guard, task.lane, task.target)
        if not any((row.pk, row.lease) == (task.pk, task.lease) for row in sharing):
            return  # It was purged, or this guard has closed and another may hold it by now.
        if sharing[0].pk != task.pk:
            item = None  # The first answer on a target stands for it.
        elif waits:
            item = item or self._other.add(task.target)
        elif item:
            self._other.complete(item)
        with self._store.write(shared=True) as connection:
            mirror.settle(connection, task, item, shown=waits and item is not None)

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
            self._queue.resolve(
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
                self._queue.undo(label.reviewer, record.id)
                self._queue.release(label.reviewer)


def _hash(label: Label) -> str:
    said = label.model_dump_json(include={"grounded", "correction", "note"})
    return hashlib.sha256(said.encode()).hexdigest()[:16]
