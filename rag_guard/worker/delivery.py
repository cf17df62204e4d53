"""Sends the outbox to one sink. A score leaves the outbox only when the sink accepts it."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import sqlalchemy as sa
from pydantic import ValidationError

from rag_guard._util.logs import Warnings, describe
from rag_guard._util.threads import Pool
from rag_guard.store import Store, counters, leases, records
from rag_guard.store.database import in_order
from rag_guard.store.tables import outbox
from rag_guard.types.exchange import Exchange
from rag_guard.types.sinks import Delivery, Score, Sink

BATCH = 100
GATHER_SECONDS = 2.0
"""The rest between batches that are not full. It keeps to 30 requests a minute."""
TIME_LIMIT = 300.0
"""After this, another process may take the batch of a sink that hangs."""
_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 60.0
_LONGEST_RETRY_AFTER = 3_600.0
_UNREADABLE = Delivery(status="refused", detail="this release cannot read the stored score")


def mark_tried(store: Store, table: sa.Table, tasks: Sequence[leases.Task]) -> None:
    """Call before sending, so that a row without an `error` is known never to have left.

    `attempts` cannot tell: a process that ends in mid-request gives its attempt back.
    """
    if fresh := [task.pk for task in tasks if task.error is None]:
        with store.write(shared=True) as connection:
            tried = sa.update(table).where(in_order(table, table.c.pk.in_(fresh)))
            connection.execute(tried.values(error="no reply yet"))


class Backoff:
    """How long to leave a failing service alone."""

    def __init__(self) -> None:
        self._rest = self._quiet_until = 0.0

    def quiet(self) -> float:
        """What is left of the pause that the service asked for. Not even a flush cuts it short."""
        return max(self._quiet_until - time.monotonic(), 0)

    def obey(self, retry_after: float | None) -> float:
        pause = min(retry_after or 0, _LONGEST_RETRY_AFTER)
        self._quiet_until = max(self._quiet_until, time.monotonic() + pause)
        return pause

    def failed(self) -> float:
        """The seconds to rest."""
        self._rest = min(max(2 * self._rest, _FIRST_BACKOFF), _LONGEST_BACKOFF)
        return self._rest

    def succeeded(self) -> None:
        self._rest = 0


class Courier:
    """Delivers one sink's scores, and leaves the sink alone while it fails."""

    def __init__(self, store: Store, held: leases.Leases, sink: Sink) -> None:
        self._store, self._leases, self._sink = store, held, sink
        self._batch = BATCH
        self._threads = Pool("send", 1)
        self._threads.close()  # Its thread lives for one call.
        self._backoff = Backoff()
        self._warn = Warnings()

    def step(self) -> float:
        """Send one batch. Returns the seconds to rest."""
        if quiet := self._backoff.quiet():
            return quiet
        if not self._leases.any_due(outbox, self._sink.name):
            return GATHER_SECONDS
        size = self._batch
        with self._leases.take(outbox, self._sink.name, size) as tasks:
            if not tasks:
                return GATHER_SECONDS
            scores = self._read(tasks)
            mark_tried(self._store, outbox, tasks)
            sent = dict(zip(scores, self._send(list(scores.values())), strict=True))
            deliveries = [sent.get(task.pk, _UNREADABLE) for task in tasks]
            self._settle(tasks, deliveries)
        failed = sum(delivery.status == "retry" for delivery in deliveries)
        if failed == len(tasks):
            return self._backoff.failed()
        self._backoff.succeeded()
        return 0 if len(tasks) == size and not failed else GATHER_SECONDS

    def _read(self, tasks: Sequence[leases.Task]) -> dict[int, Score]:
        """The scores by the key of their row, with what is added only when they are sent."""
        scores = {}
        for task in tasks:
            with suppress(ValidationError):
                added = {"given_at": task.created_at, "repeat": task.error is not None}
                scores[task.pk] = Score.model_validate(task.score | added)
        if not getattr(self._sink, "send_text", False):
            return {pk: score.model_copy(update={"comment": None}) for pk, score in scores.items()}
        # Read now, so that the outbox holds no copy of texts that have expired.
        untraced = [task for task in tasks if task.pk in scores and scores[task.pk].opens_trace]
        with self._store.read() as connection:
            found = records.load(connection, [task.record for task in untraced])
        for task in untraced:
            if (record := found.get(task.record)) and record.answer is not None:
                # A system prompt is often a secret, and the user's earlier turns are not asked for.
                sources = (p for p in record.contexts or () if p.origin in ("document", "tool"))
                texts = Exchange(
                    question=record.question or "",
                    answer=record.answer,
                    contexts=tuple(sources),
                )
                scores[task.pk] = scores[task.pk].model_copy(update={"exchange": texts})
        return scores

    def _send(self, scores: list[Score]) -> Sequence[Delivery]:
        if not scores:
            return []
        try:
            answers = self._threads.run(TIME_LIMIT, self._sink.send, list(scores))
            pairs = zip(scores, answers, strict=True)
            deliveries = [Delivery.model_validate(answer) for _, answer in pairs]
        except BaseException as error:
            # Smaller batches let the others past a score that the sink chokes on.
            self._batch = max(len(scores) // 2, 1)
            return [Delivery(status="retry", detail=describe(error))] * len(scores)
        self._batch = min(2 * self._batch, BATCH)
        return deliveries

    def _settle(self, tasks: Sequence[leases.Task], deliveries: Sequence[Delivery]) -> None:
        works = any(delivery.status == "accepted" for delivery in deliveries)
        alike = defaultdict(list)
        for task, delivery in zip(tasks, deliveries, strict=True):
            # A sink that works gets no rest, so a score that it keeps putting off takes its own.
            rest = min((task.attempts - 1) ** 2, _LONGEST_BACKOFF) if works else 0
            alike[delivery, rest].append(task)
        name = self._sink.name
        with self._store.write(shared=True) as connection:
            leases.lock(connection, outbox, tasks)
            for (delivery, rest), group in alike.items():
                if delivery.status == "accepted":
                    done = leases.finish(connection, outbox, group)
                    counters.add(connection, self._store.guard, f"delivered:{name}", done)
                elif delivery.status == "skipped":
                    leases.finish(connection, outbox, group)
                elif delivery.status == "refused":
                    self._warn(f"Sink {name} refused scores, which are kept: {delivery.detail}")
                    leases.postpone(connection, outbox, group, None, delivery.detail)
                else:
                    self._warn(f"Sink {name} failed, and its scores wait: {delivery.detail}")
                    pause = self._backoff.obey(delivery.retry_after)
                    leases.postpone(connection, outbox, group, pause or rest, delivery.detail)
