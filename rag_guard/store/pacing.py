"""Keeps work that takes many transactions from crowding out the checks."""

from __future__ import annotations

import time

from rag_guard.store.database import Store

_REST_PER_WORK = 2
_LONGEST_REST = 1.0


def make_room(store: Store, began: float) -> None:
    """Rest after a batch that began at `began`, by `time.monotonic`.

    SQLite has no line for its write lock: whoever waits sleeps and tries again, and never gets it
    from a loop that takes it straight back. The wait for the lock counts as work here, so several
    such loops slow each other down.
    """
    if store.backend.one_writer:
        time.sleep(min(_REST_PER_WORK * (time.monotonic() - began), _LONGEST_REST))
