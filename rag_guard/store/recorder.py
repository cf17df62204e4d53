"""Turns a verdict into what is stored: the record, masked, with the work that it calls for."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from rag_guard._util import hooks
from rag_guard._util.display import source
from rag_guard._util.logs import Warnings, describe
from rag_guard.check.registry import is_judge
from rag_guard.check.request import MAX_ANSWER, Request
from rag_guard.check.rules import is_empty
from rag_guard.privacy.redaction import pseudonym, redacted_record
from rag_guard.settings import Settings
from rag_guard.store import leases
from rag_guard.store.counters import DAY
from rag_guard.store.entry import Entry
from rag_guard.store.owners import ANYBODY, Owner
from rag_guard.store.sampling import BackgroundSample, candidate, ticket
from rag_guard.store.work import Job
from rag_guard.types.assessment import Grounding
from rag_guard.types.record import Decision, Record
from rag_guard.types.sinks import Score, Sink, addressed, scores_of
from rag_guard.types.verdict import Action, Outcome, Verdict

_DECIDED = list(Outcome.model_fields)


class Recorder:
    def __init__(
        self, settings: Settings, sinks: Mapping[str, Sink], owner: Owner = ANYBODY
    ) -> None:
        self._settings, self._sinks, self._owner = settings, sinks, owner
        self._sample = BackgroundSample()
        self._warn = Warnings()

    def entry(
        self,
        request: Request,
        verdict: Verdict,
        decisions: Sequence[Decision],
        check_ms: float,
        *,
        hooks_hang: bool = False,
    ) -> Entry:
        """With `hooks_hang`, it goes on as if `redact` and `always_score` had failed."""
        settings, exchange = self._settings, request.exchange
        whole = Record(
            **{name: getattr(verdict, name) for name in _DECIDED} | request.details,
            created_at=datetime.now(UTC),
            question=exchange.question,
            answer=request.answer[:MAX_ANSWER],
            text=verdict.text[:MAX_ANSWER],
            contexts=exchange.contexts if request.captured else None,
            history=exchange.history,
            assessments=tuple(decisions),
            check_ms=check_ms,
            sinks=tuple(self._sinks),
        )
        record = self._masked(whole, hooks_hang)
        fingerprint = _fingerprint(record)

        jobs, rank = [], leases.URGENT
        if record.answer is not None and request.checkable and not is_empty(exchange.answer):
            if settings.background:
                passed = record.action == Action.PASS
                routine = passed and (hooks_hang or not self._always_score(whole))
                chance, rank = (self._chance(record), leases.ROUTINE) if routine else (1, rank)
                record = record.model_copy(update={"sample_chance": chance})
                if ticket(record.id, "sample") < chance:
                    jobs.append(Job.SCORE)
            if decisions[0].retryable:
                jobs.append(Job.RECHECK)
        if record.action != Action.PASS and settings.on_flag:
            jobs.append(Job.NOTIFY)

        audit = None if record.answer is None else candidate(record.id, record.action, settings)
        expires_at, for_audit = None, record if audit else None
        if record.action == Action.PASS:
            expires_at = record.created_at.timestamp() + settings.keep_texts_days * DAY
            if not settings.keep_texts_days and not jobs:
                record = _without_texts(record)
        scores = self._scores(record) if self._sinks else {}
        return Entry(
            record, fingerprint, expires_at, jobs, rank, scores, audit, for_audit, self._owner
        )

    def _scores(self, record: Record) -> Mapping[str, Sequence[Score]]:
        scores = [score for decision in record.assessments for score in scores_of(record, decision)]
        return addressed(scores, record.sinks, self._sinks)

    def _chance(self, record: Record) -> float:
        """That of an answer which passed, of being scored in the background."""
        settings = self._settings
        if settings.judge_min_risk is not None and is_judge(settings.background):
            if record.risk is not None and record.risk >= settings.judge_min_risk:
                return 1
            if "sample_rate" not in settings.model_fields_set:
                return 0
        undecided = record.grounding == Grounding.UNDECIDED
        return self._sample.chance(settings.sample_rate, undecided=undecided)

    def _masked(self, record: Record, hooks_hang: bool) -> Record:
        if self._settings.redact is None:
            return record
        try:
            if hooks_hang:
                raise TimeoutError
            return redacted_record(record, self._settings.redact)
        except Exception as error:
            self._warn(f"redact failed ({describe(error)}); records are stored without texts.")
        ids = {n: pseudonym(id) for n in ("user_id", "session_id") if (id := getattr(record, n))}
        pipeline = record.pipeline.model_copy(update={"hops": ()})
        bare = {"metadata": {}, "tags": (), "pipeline": pipeline}
        return _without_texts(record).model_copy(update=bare | ids)

    def _always_score(self, record: Record) -> bool:
        predicate = self._settings.always_score
        try:
            return predicate is not None and bool(hooks.call(predicate, record))
        except Exception as error:
            self._warn(f"always_score failed ({describe(error)}); answers are sampled as usual.")
            return False


def _fingerprint(record: Record) -> str:
    """The same for repeats of a question, its answer and its passages."""
    if record.answer is None:
        parts = [record.id]
    else:
        parts = [record.question or "", record.answer, *(p.text for p in record.contexts or ())]
        # The same words from a failed call, or from the user, are other evidence.
        parts += filter(None, map(source, record.contexts or ()))
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def _without_texts(record: Record) -> Record:
    quoting = {"claims": (), "findings": (), "answer": None, "contexts": None}
    decisions = tuple(decision.model_copy(update=quoting) for decision in record.assessments)
    gone = {"question": None, "text": None, "history": (), "assessments": decisions}
    return record.model_copy(update=quoting | gone)
