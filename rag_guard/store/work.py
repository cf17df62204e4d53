"""Leaves work for later, in the transaction that gives rise to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import StrEnum

import sqlalchemy as sa

from rag_guard.store import leases, tickets
from rag_guard.store.database import in_order
from rag_guard.store.prepared import Prepared
from rag_guard.store.tables import jobs, outbox
from rag_guard.types.sinks import Score

_INSERT_JOB = Prepared(sa.insert(jobs).returning(jobs.c.pk))
_INSERT_SCORE = sa.insert(outbox)


class Job(StrEnum):
    SCORE = "score"
    """Run the background scorer."""
    RECHECK = "recheck"
    """Run the inline scorer, which failed the first time."""
    NOTIFY = "notify"
    """Call `on_flag`."""


def add_job(
    connection: sa.Connection, guard: str, record: int, job: Job, rank: int = leases.URGENT
) -> None:
    ((key,),) = _INSERT_JOB(connection, leases.task(guard, job, record, rank))
    if connection.dialect.name == "postgresql":
        tickets.issue(connection, guard, job, rank, key)


def add_scores(
    connection: sa.Connection, guard: str, record: int, scores: Mapping[str, Sequence[Score]]
) -> None:
    """Put scores in the outbox, by the name of their sink."""
    rows = [
        {**leases.task(guard, sink, record), "name": score.name, "score": score}
        for sink, batch in scores.items()
        for score in batch
    ]
    if rows:
        connection.execute(_INSERT_SCORE, rows)


def replace_scores(
    connection: sa.Connection, guard: str, record: int, scores: Mapping[str, Sequence[Score]]
) -> None:
    """Like `add_scores`, but an earlier value that still waits cannot overtake the new one."""
    names = {score.name for batch in scores.values() for score in batch}
    earlier = in_order(outbox, outbox.c.record == record, outbox.c.name.in_(names))
    connection.execute(sa.delete(outbox).where(earlier))
    add_scores(connection, guard, record, scores)
