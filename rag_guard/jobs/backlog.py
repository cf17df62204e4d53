"""Keeps the waiting jobs within bounds, and says when nobody works on them."""

from __future__ import annotations

import time

import sqlalchemy as sa

from rag_guard.logs import Warnings
from rag_guard.store import Store, counters, leases
from rag_guard.store.tables import jobs, outbox
from rag_guard.store.work import Job

SHED = "samples_shed"

_EVERY_SECONDS = 30.0
_NEGLECTED_SECONDS = 600.0
_BATCH = 1_000


class Backlog:
    def __init__(self, store: Store, limit: int) -> None:
        self._store, self._limit = store, limit
        self._warn = Warnings()

    def shed(self) -> float:
        """Give up the oldest random samples above the limit. Flagged answers always stay."""
        waiting = jobs.c.guard == self._store.guard, jobs.c.lane == Job.SCORE
        count = sa.select(sa.func.count()).where(*waiting, jobs.c.due_at.is_not(None))
        with self._store.read() as connection:
            excess = (connection.scalar(count) or 0) - self._limit
        if excess <= 0:
            return _EVERY_SECONDS
        idle = jobs.c.lease.is_(None), jobs.c.due_at.is_not(None)
        samples = sa.select(jobs.c.pk).where(*waiting, *idle, jobs.c.rank == leases.ROUTINE)
        oldest = samples.order_by(jobs.c.due_at).limit(min(excess, _BATCH))
        with self._store.write() as connection:
            shed = connection.execute(sa.delete(jobs).where(jobs.c.pk.in_(oldest))).rowcount
            counters.add(connection, self._store.guard, SHED, shed)
        if shed:
            self._warn(
                "Background scoring is behind, so random samples are being dropped. "
                "Lower sample_rate or add workers; `rag-guard status` counts them."
            )
        return 0.2 if shed == _BATCH else _EVERY_SECONDS

    def watch(self) -> float:
        """For a process that leaves its work to others."""
        with self._store.read() as connection:
            for table in (jobs, outbox):
                late = table.c.due_at < time.time() - _NEGLECTED_SECONDS
                mine = sa.exists().where(table.c.guard == self._store.guard, late)
                if connection.scalar(sa.select(mine)):
                    self._warn(
                        "Background work has waited over ten minutes. "
                        "Start `rag-guard worker`, or set worker=True."
                    )
        return _NEGLECTED_SECONDS
