"""All that one check writes, in one transaction: its record, review item, jobs and scores."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from rag_guard.record import Record
from rag_guard.sinks import Score
from rag_guard.store import leases, queue, records, work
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

    @property
    def size(self) -> int:
        """Roughly, the bytes that it holds while it waits."""
        record = self.record
        texts = [record.question, record.answer, *(p.text for p in record.contexts or ())]
        texts += [turn.content for turn in record.history]
        return 4_000 + sum(len(text or "") for text in texts)

    def write(self, connection: sa.Connection, guard: str) -> str:
        """Insert it all, and return the record's id."""
        record = self.record
        pk = records.add(connection, guard, record, self.fingerprint, self.expires_at)
        if record.action != Action.PASS:
            queue.add_inline(connection, guard, pk, self.fingerprint, record.assessments[0])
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
