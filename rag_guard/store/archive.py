"""Closes the review items that nobody will reach, and opens them again."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from rag_guard._util.display import counted
from rag_guard.store import audits, counters, queue
from rag_guard.store.counters import DAY
from rag_guard.store.database import Store, make_room
from rag_guard.store.queue import Reason
from rag_guard.store.tables import records, texts
from rag_guard.store.tables import review_items as items
from rag_guard.types.exchange import Model

_BATCH = 250
_KEPT = {
    "active_kept": "with a newer repeat, complaint or doubt",
    "risky_kept": "with a block, a complaint or a higher risk",
    "held_kept": "that a reviewer has open",
    "audits_kept": "for audits",
}


class Archived(Model):
    """The items that were closed, or opened again, and the old ones that stay, by reason."""

    items: int
    answers: int
    active_kept: int = 0
    """They have had a repeat, a complaint or another doubt since."""
    risky_kept: int = 0
    """They are blocked, complained about, or not below the risk."""
    held_kept: int = 0
    """A reviewer has them open."""
    audits_kept: int = 0
    """An estimate waits for their label."""
    at: float | None = None
    """Names this archiving, to undo it."""

    def summary(self, did: str) -> str:
        """The counts as sentences, the first of which starts with `did`."""
        kept = (
            f" Spared: {counted(count, 'item')} {why}."
            for name, why in _KEPT.items()
            if (count := getattr(self, name))
        )
        size = f"{counted(self.items, 'item')}, for {counted(self.answers, 'answer')}"
        return f"{did} {size}.{''.join(kept)}"


def close(
    store: Store, days: float, below_risk: float | None, reason: str | None, *, dry_run: bool
) -> Archived:
    """Close the items that have been idle for `days`, unless there is a reason to keep them."""
    guard, now = store.guard, time.time()
    before = now - days * DAY
    needed = audits.items_in_turn(guard).order_by(None).where(records.c.item.is_not(None))
    if reason == Reason.AUDIT:
        # A newer repeat does not lapse. Out of the queue, it would hold up all later audits.
        needed = needed.where(records.c.created_at > before)
    kept = sa.case(
        (items.c.pk.in_(needed.correlate(None)), "audits_kept"),
        (items.c.active_at > before, "active_kept"),
        (sa.false() if below_risk is None else ~queue.below(below_risk), "risky_kept"),
        (items.c.held_until > now, "held_kept"),
    )
    old = sa.select(items.c.pk, items.c["count"], kept).where(
        items.c.guard == guard,
        items.c.status == "pending",
        items.c.created_at <= before,
        sa.true() if reason is None else items.c.reason == reason,
    )
    with store.read() as connection:
        rows = connection.execute(old).all()
    spared = Counter(why for *_, why in rows if why)
    counts = {pk: count for pk, count, why in rows if not why}
    if dry_run:
        return Archived(items=len(counts), answers=sum(counts.values()), **spared)

    closed = {"status": "archived", "closed_day": counters.today(), "archived_at": now}
    change = sa.update(items).where(items.c.closed_day.is_(None), kept.is_(None))
    change = change.values(closed | queue.FREE).returning(items.c["count"])
    done: list[int] = []
    for batch in _batches(store, list(counts)):
        with store.write() as connection:
            done += _count(connection, guard, connection.scalars(change.where(batch)).all(), 1)
    if reason == Reason.AUDIT:
        with store.write() as connection:
            audits.lapse(connection, guard, days)
    return Archived(items=len(done), answers=sum(done), at=now if done else None, **spared)


def latest(connection: sa.Connection, guard: str) -> float | None:
    """The last archiving that can be undone."""
    query = sa.select(sa.func.max(items.c.archived_at))
    at: float | None = connection.scalar(
        query.where(items.c.guard == guard, items.c.archived_at.is_not(None))
    )
    return at


def reopen(store: Store, at: float | None) -> Archived:
    """Undo an archiving, or the last. What was labelled since, or lost its texts, stays closed."""
    guard = store.guard
    with store.read() as connection:
        at = at or latest(connection, guard)
        theirs = items.c.archived_at.is_not(None), items.c.archived_at == at
        keys = connection.scalars(
            sa.select(items.c.pk).where(items.c.guard == guard, *theirs)
        ).all()
    readable = sa.exists().where(texts.c.record == items.c.record)
    wanted = sa.select(items).join(records, records.c.pk == items.c.record)
    wanted = wanted.where(queue.LABEL.is_(None), (items.c.reason != Reason.AUDIT) | readable)
    done: list[int] = []
    for batch in _batches(store, keys):
        with store.write() as connection:
            change = sa.update(items).where(batch, items.c.archived_at + 0 == at)
            ours = connection.scalars(change.values(archived_at=None).returning(items.c.pk)).all()
            found = connection.execute(wanted.where(items.c.pk.in_(ours))).all()
            opened = [queue.reopen(connection, item) for item in found]
            audits.restore(connection, guard, [i.pk for i in found if i.reason == Reason.AUDIT])
            done += _count(connection, guard, opened, -1)
    return Archived(items=len(done), answers=sum(done))


def _batches(store: Store, keys: Sequence[int]) -> Iterator[sa.ColumnElement[bool]]:
    """With rests, so that checks get their turn at the store."""
    for start in range(0, len(keys), _BATCH):
        began = time.monotonic()
        yield items.c.pk.in_(keys[start : start + _BATCH])
        make_room(store, began)


def _count(connection: sa.Connection, guard: str, sizes: Sequence[Any], sign: int) -> Sequence[int]:
    counters.add(connection, guard, queue.ARCHIVED_ITEMS, sign * len(sizes))
    counters.add(connection, guard, queue.ARCHIVED_ANSWERS, sign * sum(sizes))
    return sizes
