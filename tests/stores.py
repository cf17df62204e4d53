"""The way from a test to the database behind a guard."""

from contextlib import contextmanager

import sqlalchemy as sa

from rag_guard.store import Store

opened = {}
"""A fixture closes them after each test."""


def store_of(guard):
    """Connections of its own, as a command or a console in another process would have."""
    if guard not in opened:
        opened[guard] = Store.of(guard.settings)
    return opened[guard]


@contextmanager
def listening(kind, event, listener):
    """Hear an event of every `sa.Engine` or `sa.Pool`, and so of a guard's own."""
    sa.event.listen(kind, event, listener)
    try:
        yield
    finally:
        sa.event.remove(kind, event, listener)


# What no other connection to the store can do.


def stop_worker(guard):
    """Its work then waits, as that of a killed process would, and nothing is tidied."""
    guard._worker.stop()


def reconnect(guard):
    guard._store.close()


def all_written(guard, timeout):
    """Like `flush`, but without the background work."""
    return guard._writer.drain(timeout)
