"""Keeps the waiting jobs within bounds, and says when nobody works on them."""

from __future__ import annotations

import time
from collections.abc import Collection

import sqlalchemy as sa

from rag_guard._util.logs import Warnings
from rag_guard.store import Store, counters, leases, owners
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
            if (connection.scalar(count) or 0) <= self._limit:
                return _EVERY_SECONDS
        idle = jobs.c.lease.is_(None), jobs.c.due_at.is_not(None)
        samples = sa.select(jobs.c.pk).where(*waiting, *idle, jobs.c.rank == leases.ROUTINE)
        with self._store.write() as connection:
            # Counted again, because every process sheds, and another may have been first.
            excess = max((connection.scalar(count) or 0) - self._limit, 0)
            oldest = samples.order_by(jobs.c.due_at).limit(min(excess, _BATCH))
            shed = connection.execute(sa.delete(jobs).where(jobs.c.pk.in_(oldest))).rowcount
            counters.add(connection, self._store.guard, SHED, shed)
        if shed:
            self._warn(
                "Background scoring is behind, so random samples are being dropped. "
                "Lower sample_rate or add workers; `rag-guard status` counts them."
            )
        return 0.2 if shed == _BATCH else _EVERY_SECONDS

    def watch(
        self, resident: bool, kinds: Collection[str], sinks: Collection[str], takes: owners.Takes
    ) -> float:
        """Warn of work that has waited long, and that this process will not do either."""
        with self._store.read() as connection:
            for table, known in ((jobs, kinds), (outbox, sinks)):
                late = table.c.due_at < time.time() - _NEGLECTED_SECONDS
                ours = sa.case((takes(table), True), else_=False)
                lanes = sa.select(table.c.lane, ours).where(
                    table.c.guard == self._store.guard, late
                )
                for lane, taken in connection.execute(lanes.distinct()):
                    if not taken:
                        self._warn(
                            f"Background work ({lane}) waits for another application, or for this "
                            "one under an earlier name. `rag-guard status` says which."
                        )
                    elif lane not in known:
                        self._warn(
                            f"Background work ({lane}) waits for a scorer, hook or sink that this "
                            "guard lacks. `rag-guard worker --app` loads the application's own."
                        )
                    elif not resident:
                        self._warn(
                            "Background work has waited over ten minutes. "
                            "Start `rag-guard worker`, or set worker=True."
                        )
        return _NEGLECTED_SECONDS
