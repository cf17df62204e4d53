"""The jobs on a stored answer: scoring it later, and calling `on_flag`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from rag_guard._util import deadline, hooks
from rag_guard.check.pipeline import Checker
from rag_guard.check.tiers import Scored
from rag_guard.store import Connection, causes, counters, owners, queue, records, work
from rag_guard.store.work import Job, WorkQueue, WorkRow
from rag_guard.types.assessment import Assessment, Grounding
from rag_guard.types.record import Decision, Record, Stage
from rag_guard.types.sinks import Sink, addressed, scores_of
from rag_guard.worker.loop import Attempt, Handler

STAGES = {Job.RECHECK: Stage.RECHECK, Job.SCORE: Stage.BACKGROUND}

_SECONDS = 120.0
_REMOTE_THREADS = 4


class JobHandler(Handler):
    attempts = 5
    timeout = _SECONDS

    def __init__(self, jobs: WorkQueue, checker: Checker) -> None:
        self.queue, self.title, self._checker = jobs, f"A {jobs.name} job", checker

    def load(self) -> None:
        """Do any slow set-up, once in each process."""

    def prepare(self) -> bool:
        if due := super().prepare():
            self.load()
        return due

    def run(self, rows: Sequence[WorkRow]) -> list[Attempt]:
        pk = rows[0].record
        with self.queue.store.read() as connection:
            record = records.load(connection, [pk]).get(pk)
        return [Attempt() if record is None else self._run(pk, record)]

    def _run(self, pk: int, record: Record) -> Attempt:
        raise NotImplementedError


class FlagNotifier(JobHandler):
    def _run(self, pk: int, record: Record) -> Attempt:
        if on_flag := self._checker.settings.on_flag:
            hooks.call(on_flag, record)
        return Attempt(save=lambda connection, _: records.expire_texts(connection, only=pk))


class LaterScorer(JobHandler):
    # The tiers keep to `_SECONDS` themselves, and then say why the answer is unchecked.
    timeout = _SECONDS + 30

    def __init__(self, jobs: WorkQueue, checker: Checker, sinks: Mapping[str, Sink]) -> None:
        super().__init__(jobs, checker)
        self._stage, self._sinks = STAGES[Job(jobs.name)], sinks
        self._tiers = checker.later[self._stage]
        self.threads = _REMOTE_THREADS if self._tiers.remote else 1  # A remote one mostly waits.

    def load(self) -> None:
        self._tiers.load()

    def _run(self, pk: int, record: Record) -> Attempt:
        if (exchange := record.exchange()) is None:
            scored = Scored(self._tiers.last, Assessment.unchecked("the texts had expired"))
        else:
            with deadline.within(_SECONDS):
                scored = self._tiers.score(exchange)
        decision = self._checker.policy.decide(scored, self._stage, record.tags)
        save = partial(self._save, pk, record, decision)
        # A fault that an earlier tier found goes to review now, and not after the last attempt.
        if decision.retryable and decision.grounding == Grounding.UNCHECKED:
            cause = decision.cause or "the scorer asked for another attempt"
            return Attempt("retry", cause, save=save)

        def finish(connection: Connection, count: int) -> None:
            save(connection, count)
            records.expire_texts(connection, only=pk)

        return Attempt(save=finish)

    def _save(
        self, pk: int, record: Record, decision: Decision, connection: Connection, _: int
    ) -> None:
        guard = self.queue.store.guard
        # A dead letter that was resent has left its failure there.
        records.replace_decision(connection, pk, decision, with_texts=record.answer is not None)
        if decision.grounding == Grounding.UNCHECKED:
            if not decision.retryable:  # Or it is counted among the dead letters.
                counters.add(connection, guard, f"{decision.stage}_unchecked")
            return
        queued = queue.add_later(connection, pk, decision)
        causes.after_check(connection, pk, record, decision)
        own_hook = self._checker.settings.on_flag is not None
        if queued and owners.wants_notice(connection, pk, own_hook=own_hook):
            work.add_job(connection, guard, pk, Job.NOTIFY)
        scores = addressed(scores_of(record, decision), record.sinks, self._sinks)
        work.add_scores(connection, guard, pk, scores)
