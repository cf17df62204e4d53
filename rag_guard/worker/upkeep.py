"""Deletes what has expired, and keeps the rollups up to date."""

from __future__ import annotations

import time

import sqlalchemy as sa

from rag_guard.store import Store, audits, records, rollups
from rag_guard.store.database import in_order
from rag_guard.store.tables import cache

_EVERY_SECONDS = 600.0
_COUNT_SECONDS = 5.0


def expire(store: Store) -> float:
    """Delete one batch. Returns the seconds to rest, so that requests get their turn between."""
    with store.write(shared=True) as connection:
        if records.expire_texts(connection):
            return 0.2
        expired = in_order(cache, cache.c.expires_at <= time.time())
        connection.execute(sa.delete(cache).where(expired))
    with store.write() as connection:
        audits.lapse(connection, store.guard)
        rollups.forget_minutes(connection, store.guard)
    return _EVERY_SECONDS


def count(store: Store) -> float:
    """Add one batch of new records to the rollups. Returns the seconds to rest."""
    return 0.02 if rollups.count_batch(store) else _COUNT_SECONDS
