"""What each job does, whichever worker runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa

from rag_guard._util import deadline, hooks
from rag_guard._util.logs import Warnings, describe
from rag_guard._util.threads import Pool
from rag_guard.check.pipeline import Checker
from rag_guard.check.tiers import Scored
from rag_guard.errors import StoreError
from rag_guard.store import Store, counters, leases, owners, queue, records, work
from rag_guard.store.tables import assessments, jobs
from rag_guard.store.work import Job
from rag_guard.types.assessment import Assessment, Grounding
from rag_guard.types.record import Decision, Record, Stage
from rag_guard.types.sinks import Sink, addressed, scores_of

RETRY_SECONDS = (5, 30, 180, 900)
"""The pauses between attempts. After the last attempt a job is set aside."""
TIME_LIMIT = 120.0

_REMOTE_THREADS = 4
_STAGES = {Job.RECHECK: Stage.RECHECK, Job.SCORE: Stage.BACKGROUND}

Result = Callable[[sa.Connection], object]
"""Writes what a job found, in the transaction that ends the job."""


class _Retry(NamedTuple):
    """A failure that another attempt could mend."""

    cause: str
    if_last: Result


class Tasks:
    """The jobs that a guard with these settings can run."""

    def __init__(self, store: Store, checker: Checker, sinks: Mapping[str, Sink]) -> None:
        self._store, self._settings, self._policy = store, checker.settings, checker.policy
        self._tiers = {job: checker.later[at] for job, at in _STAGES.items() if at in checker.later}
        self._sinks = sinks
        self.kinds = (*self._tiers, *([Job.NOTIFY] if self._settings.on_flag else []))
        self._hooks = Pool(Job.NOTIFY, 64)
        self._warn = Warnings()

    def load(self, job: Job) -> None:
        """Do the slow set-up of the job's scorers, once in each process."""
        if job in self._tiers:
            self._tiers[job].load()

    def threads_for(self, job: Job) -> int:
        """How many of its kind run at once. A remote scorer mostly waits."""
        return _REMOTE_THREADS if job in self._tiers and self._tiers[job].remote else 1

    def close(self) -> None:
        self._hooks.close()

    def run(self, task: leases.Task) -> None:
        """Run a job that this process holds, and finish, postpone or set aside its row."""
        if task.attempts > len(RETRY_SECONDS) + 1:
            return self._fail(task, "its process died on every attempt")
        with self._store.read() as connection:
            record = records.load(connection, [task.record]).get(task.record)
        if record is None:
            return None
        try:
            result = (self._notify if task.lane == Job.NOTIFY else self._score)(task, record)
        except StoreError:
            raise
        except BaseException as error:  # Users' code may even call `sys.exit`.
            return self._fail(task, describe(error))
        if isinstance(result, _Retry):
            return self._fail(task, *result)
        with self._store.write(shared=True) as connection:
            if leases.finish(connection, jobs, [task]):
                result(connection)
                records.expire_texts(connection, only=task.record)
        return None

    def _notify(self, task: leases.Task, record: Record) -> Result:
        self._hooks.run(TIME_LIMIT, hooks.call, self._settings.on_flag, record)
        return lambda connection: None

    def _score(self, task: leases.Task, record: Record) -> Result | _Retry:
        job = Job(task.lane)
        tiers, exchange = self._tiers[job], record.exchange()
        if exchange is None:
            scored = Scored(tiers.last, Assessment.unchecked("the texts had expired"))
        else:
            with deadline.within(TIME_LIMIT):
                scored = tiers.score(exchange)
        decision = self._policy.decide(scored, _STAGES[job], record.tags)
        save = partial(self._save, task, record, decision)
        if decision.retryable and scored.own.grounding == Grounding.UNCHECKED:
            return _Retry(decision.cause or "the scorer asked for another attempt", save)
        return save

    def _save(
        self, task: leases.Task, record: Record, decision: Decision, connection: sa.Connection
    ) -> None:
        guard, pk = self._store.guard, task.record
        records.lock(connection, [pk])
        # A job that was set aside and then resent has left its failure here.
        earlier = assessments.c.record == pk, assessments.c.stage == decision.stage
        connection.execute(sa.delete(assessments).where(*earlier))
        records.add_decision(connection, pk, decision, with_texts=record.answer is not None)
        if decision.grounding == Grounding.UNCHECKED:
            if not decision.retryable:  # Or it is counted among the jobs set aside.
                counters.add(connection, guard, f"{decision.stage}_unchecked")
            return
        queued, own_hook = queue.add_later(connection, pk, decision), Job.NOTIFY in self.kinds
        if queued and owners.wants_notice(connection, pk, own_hook=own_hook):
            work.add_job(connection, guard, pk, Job.NOTIFY)
        scores = addressed(scores_of(record, decision), record.sinks, self._sinks)
        work.add_scores(connection, guard, pk, scores)

    def _fail(self, task: leases.Task, cause: str, if_last: Result | None = None) -> None:
        pause = RETRY_SECONDS[task.attempts - 1] if task.attempts <= len(RETRY_SECONDS) else None
        then = "is set aside" if pause is None else "will be tried again"
        self._warn(f"A {task.lane} job failed and {then}: {cause}")
        with self._store.write(shared=True) as connection:
            ours = leases.postpone(connection, jobs, [task], pause, cause)
            if ours and pause is None and if_last:
                if_last(connection)
