"""Runs a guard's background work, in the application or in a process of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import wait
from contextlib import suppress
from functools import cache, partial

from rag_guard._util.logs import Warnings, describe, log
from rag_guard._util.threads import ForkSafe, Pool
from rag_guard.check.pipeline import Checker
from rag_guard.check.registry import find_sinks
from rag_guard.errors import StoreError
from rag_guard.monitoring import alerts
from rag_guard.store import Store, owners, tickets, work
from rag_guard.store.mirror import MirrorQueue
from rag_guard.store.work import Job, OutboxQueue, WorkQueue
from rag_guard.worker import upkeep
from rag_guard.worker.alerts import alert_senders
from rag_guard.worker.jobs import STAGES, FlagNotifier, JobHandler, LaterScorer
from rag_guard.worker.loop import POLL_SECONDS, Handler, LeaseLoop, Repeater
from rag_guard.worker.sinks import MirrorSync, OutboxSender

_ALERT_SECONDS = 30.0
_RECONCILE_SECONDS = 5.0


class Worker(ForkSafe):
    """A lease loop for each queue, one thread for upkeep and one that renews the leases.

    No thread starts before the first use. Make it while the application's code is on the stack.
    """

    def __init__(self, store: Store, checker: Checker) -> None:
        self._store, self._settings = store, (settings := checker.settings)
        self.sinks, self.owner = find_sinks(settings), owners.identify(settings, store)
        self.resident = not store.on_postgres if settings.worker is None else settings.worker
        """Whether this process runs jobs and sinks. If not, it only helps during `flush`."""
        self._takes = cache(partial(owners.takes, self.owner, settings))
        self._on_tickets = self._flushed = False

        self._job_handlers = list(self._for_jobs(checker))
        self._jobs = [
            LeaseLoop(handler, self._polls_for_jobs, partial(self.wake, [Job.NOTIFY]))
            for handler in self._job_handlers
        ]
        deliveries = [LeaseLoop(handler, self._on_duty) for handler in self._for_sinks()]
        self._alerts = [LeaseLoop(handler) for handler in alert_senders(store, settings)]
        self._loops = [*self._jobs, *deliveries, *self._alerts]
        self._queues = [loop.queue for loop in self._loops]
        self._upkeep = upkeep.Upkeep(dict(self._chores()))
        self._repeaters = [self._upkeep.repeater, *(loop.repeater for loop in self._loops)]
        if self._loops:  # Apart from upkeep, where a slow chore would let the leases run out.
            self._repeaters.append(Repeater("leases", self._renew))
        super().__init__()

    def _reset(self) -> None:
        self._flushing: list[object] = []
        self.started = False

    def start(self) -> None:
        if not self.started:
            for repeater in self._repeaters:
                repeater.start()
            self.started = True

    def wake(self, kinds: Collection[Job]) -> None:
        """Say that jobs were added. Sinks are not woken: their scores gather into batches."""
        for loop in self._jobs:
            if loop.queue.name in kinds:
                loop.repeater.wake()

    def flush(self, ends_at: float) -> bool:
        """Wait until no job is due and no score waits, here or in another process."""
        self._flushing.append(ends_at)
        try:
            self.start()
            return self._wait_for_work(ends_at)
        finally:
            self._flushing.remove(ends_at)
            self._flushed = True

    def work(self, stop: threading.Event) -> None:
        """Do the work until `stop` is set. A model that cannot be loaded raises at once."""
        self._store.open()
        if not self._load(stop):
            return
        self.resident = True
        # Procrastinate needs a session of its own. Behind a pooler, the loops look for jobs.
        self._on_tickets = self._store.on_postgres and not self._store.backend.pooled
        self.start()
        if self._on_tickets:
            from rag_guard.worker.tickets import TicketWorker

            try:
                TicketWorker(self._store, self._jobs).work(stop)
            finally:
                self._on_tickets = False
        while not stop.wait(1):  # On Windows, Ctrl-C does not reach a wait without a limit.
            pass

    def abandon(self) -> None:
        """End the threads after their next rest. It takes no lock, so a finaliser may call it."""
        for repeater in self._repeaters:
            repeater.stopped = True

    def stop(self) -> None:
        """End the threads, and leave unfinished work to the next process."""
        self.abandon()
        for repeater in self._repeaters:
            repeater.wake()
        ends_at = time.monotonic() + 0.2
        for repeater in self._repeaters:
            repeater.join(max(ends_at - time.monotonic(), 0))
        for loop in self._loops:
            loop.calls.close()
        with suppress(StoreError):  # Then the leases run out by themselves.
            for queue in self._queues:
                queue.give_back()

    def close(self) -> None:
        self.stop()
        for name, sink in self.sinks.items():
            try:
                getattr(sink, "close", lambda: None)()
            except Exception as error:
                log.warning("Sink %s failed to close (%s).", name, describe(error))

    def _at_exit(self) -> None:
        self.stop()

    def _for_jobs(self, checker: Checker) -> Iterator[JobHandler]:
        for job, stage in STAGES.items():
            if stage in checker.later:
                yield LaterScorer(WorkQueue(self._store, job, self._takes), checker, self.sinks)
        if self._settings.on_flag:
            yield FlagNotifier(WorkQueue(self._store, Job.NOTIFY, self._takes), checker)

    def _for_sinks(self) -> Iterator[Handler]:
        for name, sink in self.sinks.items():
            yield OutboxSender(OutboxQueue(self._store, name, self._takes), sink)
            if other := getattr(sink, "mirror", None):
                yield MirrorSync(MirrorQueue(self._store, name), other, self._settings)

    def _chores(self) -> Iterator[tuple[str, upkeep.Chore]]:
        store = self._store
        yield "log", partial(upkeep.tidy, store)
        yield "expiry", partial(upkeep.expire, store)
        yield "rollups", partial(upkeep.count, store)
        watch = partial(upkeep.watch, store, self._queues, self._takes)
        yield "watch", lambda: watch(resident=self.resident)
        if self._settings.background:
            yield "shedding", partial(upkeep.shed, store, self._settings.max_backlog, Warnings())
        # Only where there is someone to tell: other processes may have other rules.
        if self._alerts:
            yield "alerts", self._evaluate_alerts
        if store.on_postgres:
            yield "tickets", self._reconcile

    def _on_duty(self) -> bool:
        return self.resident or bool(self._flushing)

    def _polls_for_jobs(self) -> bool:
        return self._on_duty() and not self._on_tickets

    def _renew(self) -> float:
        for queue in self._queues:
            queue.renew()
        return POLL_SECONDS

    def _evaluate_alerts(self) -> float:
        channels = [loop.queue.name for loop in self._alerts]
        alerts.evaluate(self._store, self._settings.alerts, channels)
        for loop in self._alerts:
            loop.repeater.wake()
        return _ALERT_SECONDS

    def _reconcile(self) -> float:
        # A process that only ever flushes must clear away the tickets of the jobs that it did.
        if self._on_duty() or self._flushed:
            self._flushed = False
            for loop in self._jobs:
                with self._store.write(shared=True) as connection:
                    tickets.reconcile(connection, self._store.guard, loop.queue.name)
        return _RECONCILE_SECONDS

    def _load(self, stop: threading.Event) -> bool:
        """On another thread, so that a download that hangs cannot make the process deaf."""
        thread = Pool("load", 1)
        thread.close()
        for handler in self._job_handlers:
            loaded = thread.submit(handler.load)
            while not wait([loaded], 0.1).done:
                if stop.is_set():
                    return False
            loaded.result()
        return True

    def _wait_for_work(self, ends_at: float) -> bool:
        # The rules are evaluated now, since this process may not live until the next time.
        evaluated = self._upkeep.ask("alerts") if self._alerts else None
        next_call = 0.0
        while True:
            now = time.monotonic()
            over = now >= ends_at or self._upkeep.repeater.stopped
            if over or not evaluated or evaluated.is_set():
                with suppress(StoreError):
                    if not work.remains(self._store, self._queues):
                        return True
            if over:
                return False
            if now >= next_call:
                next_call = now + 0.5
                for loop in self._loops:
                    loop.hurry()
            time.sleep(0.02)
