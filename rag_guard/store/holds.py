"""Hands each review item to one reviewer at a time. A hold that is not renewed runs out."""

from __future__ import annotations

import time
from typing import Any

import sqlalchemy as sa

from rag_guard.store import audits, counters, queue
from rag_guard.store.database import upsert
from rag_guard.store.tables import records, skips
from rag_guard.store.tables import review_items as items

HOLD_SECONDS = 15 * 60
SKIP_SECONDS = 12 * 3_600
TAKEN = "reviews_taken"


def take(connection: sa.Connection, guard: str, reviewer: str, audit_share: float) -> int | None:
    """The key of the item that `reviewer` holds, or else of the next one, which they then hold."""
    pending = (items.c.guard == guard, items.c.status == "pending")
    # An index on the holder finds this at once; asking for the status too would mislead SQLite.
    held = sa.select(items.c.pk, items.c.guard).where(items.c.held_by == reviewer)
    key = next((pk for pk, of in connection.execute(held) if of == guard), None)
    if key is None:
        now = time.time()
        skipped = sa.exists().where(
            skips.c.item == items.c.pk, skips.c.reviewer == reviewer, skips.c.until > now
        )
        free = (sa.func.coalesce(items.c.held_until, 0) <= now, ~skipped)
        orders: list[sa.Select[Any]] = [
            sa.select(items.c.pk).where(*pending, *free).order_by(items.c.place, items.c.pk)
        ]
        taken = counters.total(connection, guard, TAKEN)
        if int((taken + 1) * audit_share) > int(taken * audit_share):
            # Behind a long queue, a skipped audit would otherwise reach nobody else.
            orders[:0] = [
                order.join(items, items.c.pk == records.c.item).where(
                    items.c.closed_day.is_(None), *free
                )
                for order in (audits.skipped_items(guard), audits.items_in_turn(guard))
            ]
        key = next(filter(None, (connection.scalar(order.limit(1)) for order in orders)), None)
        if key is None:
            return None
        counters.add(connection, guard, TAKEN)
    hold(connection, guard, reviewer, key)
    return int(key)


def resume(connection: sa.Connection, guard: str, reviewer: str, item: int) -> None:
    """Hold this item, unless it is closed or another reviewer has it."""
    free = sa.or_(
        sa.func.coalesce(items.c.held_until, 0) <= time.time(), items.c.held_by == reviewer
    )
    query = sa.select(items.c.pk).where(items.c.pk == item, items.c.closed_day.is_(None), free)
    if connection.scalar(query):
        hold(connection, guard, reviewer, item)


def hold(connection: sa.Connection, guard: str, reviewer: str, item: int) -> None:
    """Give `reviewer` this item in place of any other."""
    release(connection, guard, reviewer)
    held = {"held_by": reviewer, "held_until": time.time() + HOLD_SECONDS}
    connection.execute(sa.update(items).where(items.c.pk == item).values(held))


def release(connection: sa.Connection, guard: str, reviewer: str, item: int | None = None) -> None:
    held = sa.select(items.c.pk, items.c.guard).where(items.c.held_by == reviewer)
    keys = [pk for pk, of in connection.execute(held) if of == guard and item in (None, pk)]
    if keys:
        theirs = (items.c.pk.in_(keys), items.c.held_by == reviewer)
        connection.execute(sa.update(items).where(*theirs).values(queue.FREE))


def skip(connection: sa.Connection, guard: str, reviewer: str, item: int) -> None:
    """Leave the item to the other reviewers."""
    release(connection, guard, reviewer, item)
    until = {"until": time.time() + SKIP_SECONDS}
    row = upsert(connection, skips).values(item=item, reviewer=reviewer, **until)
    connection.execute(row.on_conflict_do_update(index_elements=skips.primary_key, set_=until))
    audits.advance(connection, guard)
