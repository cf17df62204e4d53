"""Compares the store with the journals, once all is quiet."""

import re
from collections import Counter

import sqlalchemy as sa

from rag_guard.store import counters, entry, rollups
from rag_guard.store import tables as t
from rag_guard.store.tables import STANDS
from tests.soak.roles import LEAVES, STAYS, noted

# All that a caller may hear: that the server is away, or SQLite is busy.
_OUTAGE = re.compile(
    "connection (failed|is closed|is lost|timeout)|closed the connection|terminating connection"
    "|database is locked|a reader keeps deleted texts"
)


def faults(store):
    """What is wrong, by kind. Empty if nothing is."""
    rollups.catch_up(store)
    with store.read() as connection:
        found = _records(connection) | _remarks(connection) | _queue(connection) | _work(connection)
    found["errors that reached a caller"] = {e for e in noted("errors") if not _OUTAGE.search(e)}
    return {kind: sorted(cases) for kind, cases in found.items() if cases}


def _kept(journal):
    return {id for id in noted(journal) if id.startswith(STAYS)}


def _records(connection):
    ids = connection.scalars(sa.select(t.records.c.id)).all()
    counted = rollups.by_tag(connection, "default", 0, 9)[STAYS]["answers"]
    lost = counters.total(connection, "default", entry.LOST)
    return {
        "acknowledged records that are missing": _kept("acknowledged") - {*ids},
        "waiting records that were not written": _kept("written") - {*ids},
        "records that are there twice": [id for id in ids if "~" in id],
        "records that a purge left": [id for id in ids if id.startswith(LEAVES)],
        "records that were given up": [lost] * bool(lost),
        "the rollups' count and the true one": [counted, len(ids)] * (counted != len(ids)),
    }


def _remarks(connection):
    found = {}
    for journal, column in (("labels", t.labels.c.note), ("feedback", t.feedback.c.comment)):
        rows = connection.execute(sa.select(t.records.c.id, column).join(column.table))
        stored = Counter(map(tuple, rows))
        given = {(id, mark) for id, mark in noted(journal) if id.startswith(STAYS)}
        found[f"missing {journal}"] = given - stored.keys()
        found[f"doubled {journal}"] = [each for each, count in stored.items() if count > 1]
    standing = {*connection.scalars(sa.select(t.labels.c.note).where(STANDS))}
    undone = {*connection.scalars(sa.select(t.labels.c.note).where(~STANDS))}
    found["undone labels that stand"] = standing & {*noted("undone")}
    found["labels that nobody undid"] = undone - {*noted("undoing")}
    return found


def _queue(connection):
    items, records = t.review_items, t.records
    size = sa.select(sa.func.count()).where(records.c.item == items.c.pk).scalar_subquery()
    shown = sa.select(records.c.id).join(items, items.c.record == records.c.pk)
    queued = sa.exists().where(items.c.pk == records.c.item)
    labelled = sa.exists().where(t.labels.c.record == records.c.pk, STANDS)
    readable = sa.exists().where(t.texts.c.record == records.c.pk)
    waiting = shown.where(items.c.status == "pending")
    queries = {
        "items with a wrong count": sa.select(items.c.pk).where(items.c["count"] != size),
        "items that show another's answer": shown.where(
            records.c.item.is_distinct_from(items.c.pk)
        ),
        "doubtful answers that were never queued": sa.select(records.c.id).where(
            records.c.action != "pass", ~queued
        ),
        "labelled answers that still wait": waiting.where(labelled),
        "doubtful answers that wait without texts": waiting.where(
            records.c.action != "pass", ~readable
        ),
    }
    return {kind: connection.scalars(query).all() for kind, query in queries.items()}


def _work(connection):
    records, ids = t.records, sa.select(t.records.c.id)
    later = sa.exists().where(
        t.assessments.c.record == records.c.pk, t.assessments.c.stage == "background"
    )
    doubted = ids.where(records.c.action != "pass")
    scored = doubted.where(records.c.grounding != "unchecked")
    owed = ids.where(sa.cast(records.c.sinks, sa.Text) != "[]")
    sent = {tuple(each) for each in noted("delivered")}
    return {
        "jobs that are left": connection.scalars(sa.select(t.jobs.c.lane)).all(),
        "scores that are left": connection.scalars(sa.select(t.outbox.c.name)).all(),
        "doubts that were not scored again": connection.scalars(scored.where(~later)).all(),
        "doubts that on_flag never saw": {*connection.scalars(doubted)} - {*noted("notified")},
        "scores that never arrived": {
            (id, name)
            for name, query in (
                ("risk", owed.where(records.c.risk.is_not(None))),
                ("review_grounded", owed.join(t.labels)),
            )
            for id in connection.scalars(query)
        }
        - sent,
    }
