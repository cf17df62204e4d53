"""Deletes what has expired."""

from __future__ import annotations

import time

import sqlalchemy as sa

from rag_guard.store import Store, records
from rag_guard.store.tables import cache

_EVERY_SECONDS = 600.0


def expire(store: Store) -> float:
    """Delete one batch. Returns the seconds to rest, so that requests get their turn between."""
    with store.write() as connection:
        if records.expire_texts(connection):
            return 0.2
        connection.execute(sa.delete(cache).where(cache.c.expires_at <= time.time()))
    return _EVERY_SECONDS
