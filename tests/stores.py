"""The way from a test to the database behind a guard."""

from rag_guard.store import Store

opened = {}
"""A fixture closes them after each test."""


def store_of(guard):
    """Connections of its own, as a command or a console in another process would have."""
    if guard not in opened:
        opened[guard] = Store.of(guard.settings)
    return opened[guard]
