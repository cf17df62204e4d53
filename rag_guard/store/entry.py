"""All that one check writes, in one transaction: its record, review item, jobs and scores."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import sqlalchemy as sa
from pydantic_core import to_json

from rag_guard._util import hooks
from rag_guard._util.display import source
from rag_guard._util.logs import Warnings, describe
from rag_guard.privacy.redaction import pseudonym, redacted_record
from rag_guard.scorers.learned.tier import LearnedTier
from rag_guard.scorers.quick.signals import TRANSLATED
from rag_guard.settings import Settings
from rag_guard.store import audits, counters, queue, records, work
from rag_guard.store.counters import DAY
from rag_guard.store.database import RejectedError, Store
from rag_guard.store.owners import ANYBODY, Owner
from rag_guard.store.sampling import BackgroundSample, Candidate, candidate, ticket
from rag_guard.store.work import Job
from rag_guard.types.assessment import Grounding
from rag_guard.types.record import Record, Result
from rag_guard.types.sinks import Score, Sink, addressed, scores_of
from rag_guard.types.verdict import Action

LOST = "records_lost"


@dataclass(frozen=True)
class RecordEntry:
    record: Record
    fingerprint: str
    expires_at: float | None = None
    """When its texts are deleted."""
    jobs: Sequence[Job] = ()
    rank: int = work.URGENT
    """Of its jobs. Random samples are routine, and the first to be given up."""
    scores: Mapping[str, Sequence[Score]] = field(default_factory=dict)
    audit: Candidate | None = None
    whole: Record | None = None
    """The record with its texts, where only an audit would need them."""
    owner: Owner = ANYBODY

    @property
    def size(self) -> int:
        """Roughly, the bytes that it holds while it waits."""
        record = self.whole or self.record
        texts = [record.question, record.answer, *(p.text for p in record.contexts or ())]
        texts += [p.call.arguments for p in record.contexts or () if p.call]
        texts += [turn.content for turn in record.history]
        texts += [decision.answer for decision in record.assessments]
        extras = len(to_json(record.metadata)) + 600 * len(record.claims)
        return 4_000 + extras + sum(len(text or "") for text in texts)

    @property
    def is_plain(self) -> bool:
        """Whether all that it writes is one record, as for most answers that pass."""
        more = self.audit or self.jobs or self.scores or len(self.record.assessments) > 1
        return self.record.action == Action.PASS and not more

    def _insert(self, connection: sa.Connection, guard: str) -> int | None:
        """Insert it. Returns the record's key if it is still to be queued."""
        record, expires_at, audit = self.record, self.expires_at, self.audit
        chance = audits.draw(connection, guard, record, audit) if audit else None
        if chance:
            record, expires_at = (self.whole or record).model_copy(update={"id": record.id}), None
        pk = records.add(connection, guard, record, self.fingerprint, expires_at, self.owner)
        for job in self.jobs:
            work.add_job(connection, guard, pk, job, self.rank)
        work.add_scores(connection, guard, pk, self.scores)
        if not (audit and chance):
            return None if record.action == Action.PASS else pk
        if record.action == Action.PASS:
            queue.add_audit(connection, guard, pk, self.fingerprint, record, audit.turn)
        else:
            queue.add_inline(connection, guard, [(pk, self.fingerprint, record)], alone=True)
        audits.add(connection, guard, pk, record, audit, chance, self.expires_at)
        return None

    def _with_free_id(self, connection: sa.Connection, guard: str) -> tuple[RecordEntry, bool]:
        """The entry as it is to be stored, and whether it has been.

        The same check again, as from a retried request, adds nothing. Another answer under the
        same id must be neither lost nor mistaken for the first, so its id gets a suffix.
        """
        record = self.record
        taken = records.find(connection, guard, record.id)
        ours = (self.fingerprint, record.action.value, record.served.value)
        if taken is None or (taken.fingerprint, taken.action, taken.served) == ours:
            return self, taken is not None
        id = f"{record.id}~{hashlib.sha256(repr(ours).encode()).hexdigest()[:8]}"
        scores = {
            sink: [score.model_copy(update={"record_id": id}) for score in batch]
            for sink, batch in self.scores.items()
        }
        renamed = replace(self, record=record.model_copy(update={"id": id}), scores=scores)
        return renamed._with_free_id(connection, guard)


def commit(store: Store, entries: Sequence[RecordEntry], lost: int = 0) -> None:
    """Write the entries, and count `lost` ones, in one transaction. A taken id rejects them all."""
    guard, entries = store.guard, [_drawn_or_not(store, entry) for entry in entries]
    shared = not any(entry.audit for entry in entries)
    simple = len(entries) == 1 and entries[0].is_plain and not lost
    with store.write(shared=shared, one_statement=simple) as connection:
        by_id = sorted(enumerate(entries), key=lambda pair: pair[1].record.id)
        keys = {index: entry._insert(connection, guard) for index, entry in by_id}
        doubtful = [
            (pk, entry.fingerprint, entry.record)
            for index, entry in enumerate(entries)
            if (pk := keys[index]) is not None
        ]
        queue.add_inline(connection, guard, doubtful)
        counters.add(connection, guard, LOST, lost)


def commit_once(store: Store, entry: RecordEntry) -> str:
    """Like `commit`, when the id may be taken. Returns the one under which it is stored."""
    tried = None
    while True:
        with store.read() as connection:
            entry, stored = entry._with_free_id(connection, store.guard)
        try:
            if not stored:
                commit(store, [entry])
            return entry.record.id
        except RejectedError:
            # Another process may have taken the id since we looked.
            if tried == entry.record.id:
                raise
            tried = entry.record.id


def _drawn_or_not(store: Store, entry: RecordEntry) -> RecordEntry:
    """Drops a candidate that has no chance, since only an audit needs the store to itself."""
    if entry.audit:
        with store.read() as connection:
            if not audits.draw(connection, store.guard, entry.record, entry.audit):
                return replace(entry, audit=None)
    return entry


class EntryBuilder:
    """Masks a result's record, and works out the review, jobs and scores that it calls for."""

    def __init__(
        self,
        settings: Settings,
        sinks: Mapping[str, Sink] | None = None,
        owner: Owner = ANYBODY,
        *,
        background_judge: bool = False,
        learned: LearnedTier | None = None,
    ) -> None:
        self.settings, self._sinks, self._owner = settings, sinks or {}, owner
        self._judged, self._learned = background_judge, learned
        self._min_risk = settings.judge_min_risk if background_judge else None
        self._sample = BackgroundSample()
        self._warn = Warnings()

    def build(self, result: Result, *, hooks_hang: bool = False) -> RecordEntry:
        """With `hooks_hang`, it goes on as if `redact` and `always_score` had failed."""
        settings, whole = self.settings, result.record
        if self._sinks:
            whole = whole.model_copy(update={"sinks": tuple(self._sinks)})
        record = self._masked(whole, hooks_hang)
        fingerprint = _fingerprint(record)

        jobs, rank = [], work.URGENT
        if record.answer is not None and result.scorable:
            if settings.background:
                passed = record.action == Action.PASS
                routine = passed and (hooks_hang or not self._always_score(whole))
                chance, rank = (self._chance(record), work.ROUTINE) if routine else (1, rank)
                record = record.model_copy(update={"sample_chance": chance})
                if ticket(record.id, "sample") < chance:
                    jobs.append(Job.SCORE)
            if whole.assessments[0].retryable:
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
        return RecordEntry(
            record, fingerprint, expires_at, jobs, rank, scores, audit, for_audit, self._owner
        )

    def _scores(self, record: Record) -> Mapping[str, Sequence[Score]]:
        scores = [score for decision in record.assessments for score in scores_of(record, decision)]
        return addressed(scores, record.sinks, self._sinks)

    def _chance(self, record: Record) -> float:
        """That of an answer which passed, of being scored in the background."""
        settings = self.settings
        # No other scorer can tell a wrong refusal, and no user complains of one.
        retrieved = any(p.origin in ("document", "tool") for p in record.contexts or ())
        declined = record.grounding == Grounding.ABSTAINED and retrieved
        if self._judged and declined and settings.sample_rate:
            return 1
        if self._min_risk is not None:
            translated = any(claim.reason == TRANSLATED for claim in record.claims)
            inline = record.assessments[0]
            risk = self._learned.for_routing(inline).risk if self._learned else record.risk
            if translated or (risk is not None and risk >= self._min_risk):
                return 1
            if "sample_rate" not in settings.model_fields_set:
                return 0
        undecided = record.grounding == Grounding.UNDECIDED
        return self._sample.chance(settings.sample_rate, undecided=undecided)

    def _masked(self, record: Record, hooks_hang: bool) -> Record:
        if self.settings.redact is None:
            return record
        try:
            if hooks_hang:
                raise TimeoutError
            return redacted_record(record, self.settings.redact)
        except Exception as error:
            self._warn(f"redact failed ({describe(error)}); records are stored without texts.")
        ids = {n: pseudonym(id) for n in ("user_id", "session_id") if (id := getattr(record, n))}
        pipeline = record.pipeline.model_copy(update={"hops": ()})
        bare = {"metadata": {}, "tags": (), "pipeline": pipeline}
        return _without_texts(record).model_copy(update=bare | ids)

    def _always_score(self, record: Record) -> bool:
        predicate = self.settings.always_score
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
