"""Runs a guard's background work, in the application or in a process of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import suppress
from functools import cache, partial

import sqlalchemy as sa

from rag_guard._util.threads import ForkSafe, Pool
from rag_guard.errors import StoreError
from rag_guard.monitoring.alerter import Alerter
from rag_guard.settings import Settings
from rag_guard.store import Store, leases, mirror, owners, tickets
from rag_guard.store.tables import jobs, outbox
from rag_guard.store.work import Job
from rag_guard.types.sinks import Sink
from rag_guard.worker import upkeep
from rag_guard.worker.backlog import Backlog
from rag_guard.worker.delivery import Courier
from rag_guard.worker.lane import Lane
from rag_guard.worker.mirroring import Mirrorer
from rag_guard.worker.tasks import Tasks

_POLL_SECONDS = 2.0
_RECONCILE_SECONDS = 5.0


class Worker(ForkSafe):
    """One lane for each kind of job and for each sink. None starts before the first use."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        tasks: Tasks,
        sinks: Mapping[str, Sink],
        owner: owners.Owner,
    ) -> None:
        self._store, self._settings, self._tasks = store, settings, tasks
        self.resident = not store.on_postgres if settings.worker is None else settings.worker
        """Whether this process does the work. If not, it only helps during `flush`."""
        self._dispatched = self._spare_tickets = False
        self._takes = cache(partial(owners.takes, owner, settings))
        self._leases = leases.Leases(store, self._takes)
        self._alerter = Alerter(store, settings)
        self._sinks = list(sinks)
        self._mirrors = {n: m for n, sink in sinks.items() if (m := getattr(sink, "mirror", None))}
        self._jobs = {job: self._job_lane(job) for job in tasks.kinds}
        self._duties = [*self._jobs.values(), *self._sink_lanes(sinks)]
        self._lanes = [*self._duties, *self._chores()]
        super().__init__()

    def _job_lane(self, job: Job) -> Lane:
        return Lane(job, self._on_duty(partial(self._run_one, job)), self._tasks.threads_for(job))

    def _sink_lanes(self, sinks: Mapping[str, Sink]) -> Iterator[Lane]:
        store, held = self._store, self._leases
        for name, sink in sinks.items():
            yield Lane(f"sink-{name}", self._on_duty(Courier(store, held, sink).step))
        for name, other in self._mirrors.items():
            mirrorer = Mirrorer(store, held, self._settings, name, other)
            yield Lane(f"mirror-{name}", self._on_duty(mirrorer.step))

    def _chores(self) -> Iterator[Lane]:
        """The lanes that run in every process, resident or not."""
        store, kinds = self._store, self._tasks.kinds
        backlog = Backlog(store, self._settings.max_backlog)
        yield Lane("heartbeat", self._beat)
        yield Lane("upkeep", partial(upkeep.expire, store))
        yield Lane("rollups", partial(upkeep.count, store))
        yield Lane("watch", lambda: backlog.watch(self.resident, kinds, self._sinks, self._takes))
        if self._alerter.channels:
            yield Lane("alerts", self._alerter.step)
        if Job.SCORE in kinds:
            yield Lane("shed", backlog.shed)
        if store.on_postgres:
            yield Lane("tickets", self._reconcile)

    def _reset(self) -> None:
        self._flushing: list[object] = []
        self.started = False

    def start(self) -> None:
        if not self.started:
            for lane in self._lanes:
                lane.start()
            self.started = True

    def wake(self, kinds: Iterable[Job]) -> None:
        """Say that jobs were added. Sinks are not woken: their scores gather into batches."""
        for job in kinds:
            if job in self._jobs:
                self._jobs[job].wake()

    def flush(self, ends_at: float) -> bool:
        """Wait until no job is due and no score waits, here or in another process."""
        self._flushing.append(ends_at)
        try:
            self.start()
            self._alerter.flush(ends_at)
            return self._wait_for_work(ends_at)
        finally:
            self._flushing.remove(ends_at)

    def work(self, stop: threading.Event) -> None:
        """Do the work until `stop` is set. A model that cannot be loaded raises at once."""
        self._store.open()
        if not self._load(stop):
            return
        # Procrastinate needs a session of its own. Behind a pooler, the lanes look for jobs.
        self.resident = True
        self._dispatched = self._store.on_postgres and not self._store.backend.pooled
        self.start()
        if self._dispatched:
            from rag_guard.worker.fleet import Fleet

            threads = {job: self._tasks.threads_for(job) for job in self._tasks.kinds}
            try:
                Fleet(self._store, self._run, threads).work(stop)
            finally:
                self._dispatched = False
        while not stop.wait(1):  # On Windows, Ctrl-C does not reach a wait without a limit.
            pass

    def _load(self, stop: threading.Event) -> bool:
        """On another thread, so that a download that hangs cannot make the process deaf."""
        thread = Pool("load", 1)
        loaded = thread.submit(lambda: list(map(self._tasks.load, self._tasks.kinds)))
        thread.close()
        while not wait([loaded], 0.1).done:
            if stop.is_set():
                return False
        loaded.result()
        return True

    def _wait_for_work(self, ends_at: float) -> bool:
        next_call = 0.0
        while True:
            with suppress(StoreError):
                if not self._work_remains():
                    return True
            now = time.monotonic()
            if now >= ends_at or self._lanes[0].stopped:
                return False
            if now >= next_call:
                next_call = now + 0.5
                for lane in self._duties:
                    lane.wake()
            time.sleep(0.02)

    def abandon(self) -> None:
        """Let the lanes end after their next rest. It takes no lock, so a finaliser may call it."""
        for lane in self._lanes:
            lane.stopped = True

    def stop(self) -> None:
        """End the lanes, and leave unfinished work to the next process."""
        self.abandon()
        for lane in self._lanes:
            lane.wake()
        ends_at = time.monotonic() + 0.2
        for lane in self._lanes:
            lane.join(max(ends_at - time.monotonic(), 0))
        self._tasks.close()
        self._alerter.close()
        with suppress(StoreError):  # Then the leases run out by themselves.
            self._leases.give_back()

    def _at_exit(self) -> None:
        self.stop()

    def _on_duty(self, step: Callable[[], float]) -> Callable[[], float]:
        return lambda: step() if self.resident or self._flushing else _POLL_SECONDS

    def _run_one(self, job: Job) -> float:
        if self._dispatched or not self._leases.any_due(jobs, job):
            return _POLL_SECONDS
        # First, so that a model that cannot be had costs the job none of its attempts.
        self._tasks.load(job)
        if not self._jobs[job].stopped:
            self._run(job)
            self._spare_tickets = True
            self.wake([Job.NOTIFY] if job != Job.NOTIFY else [])
        return 0

    def _run(self, job: Job, only: int | None = None) -> None:
        with self._leases.take(jobs, job, 1, only) as tasks:
            for task in tasks:
                self._tasks.run(task)

    def _reconcile(self) -> float:
        # A process that only ever flushes must clear away the tickets of the jobs that it did.
        if self.resident or self._flushing or self._spare_tickets:
            self._spare_tickets = False
            for job in self._tasks.kinds:
                with self._store.write(shared=True) as connection:
                    tickets.reconcile(connection, self._store.guard, job)
        return _RECONCILE_SECONDS

    def _beat(self) -> float:
        self._leases.renew()
        self._store.tidy()
        return _POLL_SECONDS

    def _work_remains(self) -> bool:
        guard = self._store.guard
        job = sa.exists().where(
            jobs.c.guard == guard,
            jobs.c.lane.in_(self._jobs),
            self._takes(jobs),
            # A little ahead, for a job that another adds while this query is on its way.
            sa.or_(jobs.c.due_at <= time.time() + 1, jobs.c.lease.is_not(None)),
        )
        score = sa.exists().where(
            outbox.c.guard == guard,
            outbox.c.lane.in_(self._sinks),
            outbox.c.due_at.is_not(None),
            self._takes(outbox),
        )
        with self._store.read() as connection:
            behind = [mirror.behind(guard, name) for name in self._mirrors]
            return any(map(connection.scalar, [sa.select(sa.or_(job, score)), *behind]))
