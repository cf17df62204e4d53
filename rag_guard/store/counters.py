"""Daily totals of what leaves no row behind, such as delivered scores or lost records."""

from __future__ import annotations

import time

import sqlalchemy as sa

from rag_guard.store.database import upsert
from rag_guard.store.tables import counters

DAY = 86_400


def today() -> int:
    return int(time.time() // DAY)


def add(
    connection: sa.Connection, guard: str, name: str, amount: float = 1, day: int | None = None
) -> None:
    """`day` is for work that began before midnight and ends after it."""
    if amount:
        day = today() if day is None else day
        row = upsert(connection, counters).values(guard=guard, name=name, day=day, value=amount)
        total = {"value": counters.c.value + amount}
        connection.execute(
            row.on_conflict_do_update(index_elements=counters.primary_key, set_=total)
        )


def totals(connection: sa.Connection, guard: str, since_day: int = 0) -> dict[str, float]:
    query = (
        sa.select(counters.c.name, sa.func.sum(counters.c.value))
        .where(counters.c.guard == guard, counters.c.day >= since_day)
        .group_by(counters.c.name)
    )
    return {name: float(value) for name, value in connection.execute(query)}


def total(connection: sa.Connection, guard: str, name: str) -> int:
    """One counter, over all days."""
    query = sa.select(sa.func.sum(counters.c.value))
    return round(
        connection.scalar(query.where(counters.c.guard == guard, counters.c.name == name)) or 0
    )


def by_day(connection: sa.Connection, guard: str, since_day: int) -> dict[int, dict[str, float]]:
    days: dict[int, dict[str, float]] = {}
    query = sa.select(counters).where(counters.c.guard == guard, counters.c.day >= since_day)
    for row in connection.execute(query):
        days.setdefault(row.day, {})[row.name] = row.value
    return days
