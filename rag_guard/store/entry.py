"""All that one check writes, in one transaction: its record, review item, jobs and scores."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import sqlalchemy as sa
from pydantic_core import to_json

from rag_guard.record import Record
from rag_guard.review.sampling import Candidate
from rag_guard.sinks import Score
from rag_guard.store import audits, leases, queue, records, work
from rag_guard.store.owners import ANYBODY, Owner
from rag_guard.store.work import Job
from rag_guard.verdict import Action


@dataclass(frozen=True)
class Entry:
    record: Record
    fingerprint: str
    expires_at: float | None = None
    """When its texts are deleted."""
    jobs: Sequence[Job] = ()
    rank: int = leases.URGENT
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

    def write(self, connection: sa.Connection, guard: str) -> str:
        """Insert it all, and return the record's id."""
        record, expires_at, audit = self.record, self.expires_at, self.audit
        chance = audits.draw(connection, guard, record, audit) if audit else None
        if chance:
            record, expires_at = (self.whole or record).model_copy(update={"id": record.id}), None
        pk = records.add(connection, guard, record, self.fingerprint, expires_at, self.owner)
        if record.action != Action.PASS:
            queue.add_inline(connection, guard, pk, self.fingerprint, record, alone=bool(chance))
        if audit and chance:
            if record.action == Action.PASS:
                queue.add_audit(connection, guard, pk, self.fingerprint, record, audit.turn)
            audits.add(connection, guard, pk, record, audit, chance, self.expires_at)
        for job in self.jobs:
            work.add_job(connection, guard, pk, job, self.rank)
        work.add_scores(connection, guard, pk, self.scores)
        return record.id

    def write_once(self, connection: sa.Connection, guard: str) -> str:
        """Like `write`, when the id may be taken.

        The same check again, as from a retried request, adds nothing. Another answer under the
        same id must be neither lost nor mistaken for the first, so its id gets a suffix.
        """
        record = self.record
        taken = records.find(connection, guard, record.id)
        if taken is None:
            return self.write(connection, guard)
        ours = (self.fingerprint, record.action.value, record.served.value)
        if (taken.fingerprint, taken.action, taken.served) == ours:
            return record.id
        id = f"{record.id}~{hashlib.sha256(repr(ours).encode()).hexdigest()[:8]}"
        scores = {
            sink: [score.model_copy(update={"record_id": id}) for score in batch]
            for sink, batch in self.scores.items()
        }
        renamed = replace(self, record=record.model_copy(update={"id": id}), scores=scores)
        return renamed.write_once(connection, guard)
