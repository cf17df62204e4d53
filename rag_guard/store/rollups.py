"""Adds new records to the rollups, off the request path, and reads the sums."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

import sqlalchemy as sa

from rag_guard.store import causes, queue
from rag_guard.store.counters import DAY
from rag_guard.store.database import Store, make_room, upsert
from rag_guard.store.tables import SUMS, UNCOUNTED, records, rollups
from rag_guard.types.assessment import Grounding

MINUTE, HOUR = 60, 3_600
_KEPT_SECONDS = 3 * DAY
ALL = ""
READ_TIMEOUT = 2.0
"""The seconds that a page or a scrape spends on records that no worker has counted."""

# Small, since on SQLite a batch holds up the checks that want to write.
_BATCH = 250
_MEASURED = ("faithfulness", "coverage", "check_ms")
_READ = ("pk", "item", "created_at", "action", "served", "grounding", "tags", *_MEASURED)
_SUMMED = tuple(sa.func.sum(rollups.c[name]) for name in SUMS)

Sums = Counter[str]


def catch_up(store: Store, timeout: float = math.inf) -> bool:
    """Count every record, so that a reader is right without a worker. False if time ran out."""
    give_up = time.monotonic() + timeout
    while count_batch(store):
        if time.monotonic() >= give_up:
            return False
    return True


def count_batch(store: Store) -> bool:
    """Count some new records. True if there may be more.

    Each record is marked. A cursor would miss one that commits late, or that reuses a key.
    """
    new = sa.select(records.c.pk).where(records.c.guard == store.guard, sa.text(UNCOUNTED))
    new = new.order_by(records.c.pk)
    with store.read() as connection:
        if connection.scalar(new.limit(1)) is None:
            return False
    began = time.monotonic()
    # Not by a list of keys: each length would be another statement for the driver to remember.
    batch = records.c.pk.in_(new.limit(_BATCH).with_for_update(key_share=True).correlate(None))
    mark = sa.update(records).where(batch).values(counted=True)
    read = [*records.c[_READ], records.c.pipeline["total_ms"].as_float().label("total_ms")]
    with store.write(shared=True) as connection:
        rows = connection.execute(mark.returning(*read)).all()
        judged = _follow_up(connection, rows)
        _add(connection, store.guard, rows)
    if judged:
        with store.write() as connection:
            for fingerprint in judged:
                queue.close_repeats(connection, store.guard, fingerprint)
    if more := len(rows) >= _BATCH:
        make_room(store, began)
    return more


def forget_minutes(connection: sa.Connection, guard: str) -> None:
    """And the hours. Only the sums by day stay."""
    for span in (MINUTE, HOUR):
        old = rollups.c.period < (time.time() - _KEPT_SECONDS) // span
        connection.execute(sa.delete(rollups).where(_of(guard, span), old))


def by_day(
    connection: sa.Connection, guard: str, first: int, tag: str, span: int = DAY
) -> dict[int, Sums]:
    """Or by another `span`, in which `first` and the keys then count."""
    where = (_of(guard, span), rollups.c.tag == tag, rollups.c.period >= first)
    return _grouped(connection, _summed(rollups.c.period, *where))


def total(connection: sa.Connection, guard: str, since_day: int) -> Sums:
    return sum(by_day(connection, guard, since_day, ALL).values(), Counter())


def by_tag(
    connection: sa.Connection, guard: str, first: int, limit: int, span: int = DAY
) -> dict[str, Sums]:
    """The busiest tags first."""
    where = (_of(guard, span), rollups.c.tag != ALL, rollups.c.period >= first)
    busiest = (sa.func.sum(rollups.c.answers).desc(), rollups.c.tag)
    return _grouped(connection, _summed(rollups.c.tag, *where).order_by(*busiest).limit(limit))


def of_tags(
    connection: sa.Connection, guard: str, days: range, tags: Sequence[str]
) -> dict[str, Sums]:
    where = rollups.c.tag.in_(tags), rollups.c.period.between(days.start, days.stop - 1)
    return _grouped(connection, _summed(rollups.c.tag, _of(guard, DAY), *where))


def between(connection: sa.Connection, guard: str, start: float, end: float) -> Sums:
    """The sums of the minutes that begin after `start`, up to the one that holds `end`."""
    minutes = rollups.c.period.between(int(start // MINUTE) + 1, int(end // MINUTE))
    query = _summed(rollups.c.tag, _of(guard, MINUTE), rollups.c.tag == ALL, minutes)
    return _grouped(connection, query).get(ALL, Counter())


def _of(guard: str, span: int) -> sa.ColumnElement[bool]:
    return sa.and_(rollups.c.guard == guard, rollups.c.span == span)


def _summed(key: sa.Column[Any], *where: sa.ColumnElement[bool]) -> sa.Select[Any]:
    return sa.select(key, *_SUMMED).where(*where).group_by(key)


def _grouped(connection: sa.Connection, query: sa.Select[Any]) -> dict[Any, Sums]:
    rows = connection.execute(query)
    return {row[0]: Counter(dict(zip(SUMS, row[1:], strict=True))) for row in rows}


def _follow_up(connection: sa.Connection, rows: Sequence[Any]) -> Sequence[str]:
    """What a check leaves undone. Returns the fingerprints of new repeats of labelled answers."""
    if not rows:
        return ()
    tags: dict[int, set[str]] = defaultdict(set)
    for row in rows:
        if row.item and row.tags:
            tags[row.item].update(row.tags)
    queue.add_tags(connection, tags)
    # Padded, so that the statements do not vary with the number of rows.
    keys = [row.pk for row in rows]
    these = records.c.pk.in_(keys + keys[-1:] * (_BATCH - len(keys)))
    doubted = records.c.grounding.in_(causes.DOUBTED)
    causes.mark_stale(connection, these & (doubted | queue.LABEL.is_(False)))
    return queue.judged(connection, these)


def _add(connection: sa.Connection, guard: str, rows: Any) -> None:
    alike: dict[tuple[int, tuple[str, ...]], Sums] = defaultdict(Counter)
    for row in rows:
        sums = alike[int(row.created_at // MINUTE), tuple(row.tags)]
        sums.update(("answers", row.action, f"served_{row.served}"))
        sums["undecided"] += row.grounding == Grounding.UNDECIDED
        sums["unchecked"] += row.grounding == Grounding.UNCHECKED
        for name, value in (
            *((name, getattr(row, name)) for name in _MEASURED),
            ("latency_ms", row.check_ms if row.total_ms is None else row.total_ms),
        ):
            if value is not None:
                sums[name] += value
                sums[f"{name}_n"] += 1

    totals: dict[tuple[int, str, int], Sums] = defaultdict(Counter)
    for (minute, tags), sums in alike.items():
        totals[MINUTE, ALL, minute].update(sums)
        for tag, span in product({ALL, *tags}, (HOUR, DAY)):
            totals[span, tag, minute * MINUTE // span].update(sums)
    changes = [
        {"guard": guard, "span": span, "tag": tag, "period": period} | {n: sums[n] for n in SUMS}
        for (span, tag, period), sums in sorted(totals.items())
    ]
    if changes:
        insert = upsert(connection, rollups)
        added = {name: rollups.c[name] + insert.excluded[name] for name in SUMS}
        merge = insert.on_conflict_do_update(index_elements=rollups.primary_key, set_=added)
        connection.execute(merge, changes)
