"""Connections, transactions, and the one order of locks that keeps them from deadlocking.

SQLite has one writer at a time, so the order matters only on PostgreSQL.

A write first takes the store's lock. `Store.write()` holds it alone, and may then change anything
in any order. That is right for whatever happens at a person's pace, or seldom.

Work that grows with traffic uses `Store.write(shared=True)`, and runs side by side. It locks rows
in this order, leaving out what it does not need:

1. one job, or rows of `mirrored`, by key;
2. records: new ones by id, or stored ones by key. A record's lock covers its texts and assessments;
3. review items, by `queue.lock_order`;
4. stored rows of the outbox, by key;
5. any other table, by key, and counters last of all.

It never deletes a record, nor changes a label, an audit or a hold. A statement that changes several
rows picks them with `in_order`. A lock that is skipped rather than awaited may be taken at any
point. A single statement that only adds a record needs no lock at all.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from rag_guard._util import locations
from rag_guard._util.threads import ForkSafe
from rag_guard.errors import ConfigError, StoreError
from rag_guard.settings import Settings
from rag_guard.store import migrations
from rag_guard.store.postgres import PostgreSQL
from rag_guard.store.prepared import json_text
from rag_guard.store.sqlite import BUSY_SECONDS, FOLDER, SQLite

DEFAULT_PATH = f"{FOLDER}/store.db"
DEFAULT_URL = f"sqlite:///{DEFAULT_PATH}"

_REST_PER_WORK = 2
_LONGEST_REST = 1.0


class RejectedError(StoreError):
    """The database works, but will not take this data."""


class Store(ForkSafe):
    """One guard's view of a database. It opens, and migrates, on first use."""

    def __init__(self, url: str, guard: str = "default", settings_file: Path | None = None) -> None:
        self.guard = guard
        self.backend = _backend(url, settings_file)
        self._opened: int | None = None
        super().__init__()

    @classmethod
    def of(cls, settings: Settings) -> Store:
        if not settings.store:
            return cls("sqlite://", settings.name)
        url = settings.database_url.get_secret_value() if settings.database_url else DEFAULT_URL
        return cls(url, settings.name, settings.settings_file)

    def for_guard(self, guard: str) -> Store:
        """The same database, as another guard sees it."""
        return Store(self.backend.engine.url.render_as_string(hide_password=False), guard)

    @property
    def on_postgres(self) -> bool:
        return isinstance(self.backend, PostgreSQL)

    @property
    def place(self) -> str:
        """Where the store is, without any password."""
        url = self.backend.engine.url
        if not self.on_postgres:
            return url.database or "memory"
        # The query is left out, since it may hold a password too.
        host = url.host or url.normalized_query.get("host", [""])[0]
        return f"{host}{f':{url.port}' if url.port else ''}/{url.database or ''}"

    def exists(self) -> bool:
        """False if opening it would create a file."""
        return not isinstance(self.backend, SQLite) or bool(
            self.backend.path and self.backend.path.exists()
        )

    def open(self) -> None:
        """Create or migrate the tables. A store from a newer release is refused, untouched."""
        if self._opened is not None:
            if self._opened == self.backend.identity():
                return
            self._opened = None  # The new file may get the number of the old one.
            self.close()
        with self._errors():
            self.backend.create()
        with self._connect(write=True) as connection:
            behind = migrations.is_behind(connection)
            self.backend.prepare(connection)
            if behind:
                self.backend.begin(connection, write=True)
                self.backend.lock_schema(connection)
                if migrations.is_behind(connection):
                    migrations.upgrade(connection)
                connection.commit()
            self._opened = self.backend.identity(connection)

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        self.open()
        with self._connect(write=False) as connection:
            self.backend.begin(connection, write=False)
            yield connection

    @contextmanager
    def write(
        self, *, shared: bool = False, one_statement: bool = False
    ) -> Iterator[sa.Connection]:
        """A transaction that commits at the end of the block. Do not nest them.

        It runs alone, unless it is `shared` and so keeps to the order of locks. `one_statement`
        is for a block that only adds a record on PostgreSQL. It saves two round trips.
        """
        self.open()
        with self._connect(write=True) as connection:
            connection.begin()
            if not (one_statement and self.on_postgres):
                self.backend.begin(connection, write=True, shared=shared)
            yield connection
            connection.commit()

    def tidy(self, *, thorough: bool = False) -> None:
        """Look after the database's log. `thorough` empties it now, deleted texts and all."""
        self.open()
        with self._connect(write=False) as connection:
            self.backend.tidy(connection, thorough=thorough)

    def close(self) -> None:
        """Close the idle connections. The next use makes new ones."""
        if not self.backend.in_memory:
            self.backend.engine.dispose()

    @contextmanager
    def _connect(self, *, write: bool) -> Iterator[sa.Connection]:
        # Threads pass on a lock sooner than SQLite, which sleeps and tries again.
        alone = self.backend.in_memory or (write and self.backend.one_writer)
        turn = self._turn
        if alone and not turn.acquire(timeout=2 * BUSY_SECONDS):
            raise StoreError("the store failed: database is locked")
        with self._idle:
            self._idle.wait_for(lambda: not self._forking)
            self._users += 1
        try:
            with self._errors(), self.backend.engine.connect() as connection:
                yield connection
        finally:
            with self._idle:
                self._users -= 1
                self._idle.notify_all()
            if alone:
                turn.release()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Drivers quote the offending values, so their errors are not passed on, or chained."""
        failures: tuple[type[Exception], ...] = (sa.exc.DBAPIError, sa.exc.TimeoutError, OSError)
        failures += self.backend.errors
        try:
            yield
        except failures as error:
            original = getattr(error, "orig", error)
            # PostgreSQL's class 54 is for what exceeds one of its limits, and always will.
            too_large = str(getattr(original, "sqlstate", None)).startswith("54")
            if too_large or isinstance(error, sa.exc.IntegrityError | sa.exc.DataError):
                kind = type(original).__name__
                raise RejectedError(f"the store rejected a value ({kind})") from None
            cause = str(original).partition("\n")[0]
            raise StoreError(f"the store failed: {cause}") from None

    def _reset(self) -> None:
        self._turn = threading.Lock()
        self._idle = threading.Condition()
        self._users = 0
        self._forking = False
        if not self.backend.in_memory:
            self.backend.engine.dispose(close=False)

    def _before_fork(self) -> None:
        # A child that inherits a SQLite connection believes that it holds the parent's locks.
        with self._idle:
            self._forking = True
            self._idle.wait_for(lambda: not self._users, 1)
        self.close()

    def _after_fork(self) -> None:
        with self._idle:
            self._forking = False
            self._idle.notify_all()


def upsert(database: sa.Connection | str, table: sa.Table) -> Any:
    """An INSERT with the ON CONFLICT clauses, which both databases spell alike."""
    if (database if isinstance(database, str) else database.dialect.name) == "sqlite":
        from sqlalchemy.dialects import sqlite

        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table)


def locked(table: sa.Table, *where: sa.ColumnElement[bool]) -> sa.Select[Any]:
    """The keys of the matching rows, which it locks in order."""
    (key,) = table.primary_key
    query = sa.select(key).where(*where).order_by(key).correlate(None)
    return query.with_for_update(key_share=True)


def in_order(table: sa.Table, *where: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
    """`where`, for an UPDATE or DELETE, which would lock rows in whatever order it found them."""
    (key,) = table.primary_key
    return key.in_(locked(table, *where))


def make_room(store: Store, began: float) -> None:
    """Let checks in after a batch of long work that began at `began`, by `time.monotonic`.

    SQLite has no line for its write lock: whoever waits sleeps and tries again, and never gets it
    from a loop that takes it straight back. The wait for the lock counts as work here, so several
    such loops slow each other down.
    """
    if store.backend.one_writer:
        time.sleep(min(_REST_PER_WORK * (time.monotonic() - began), _LONGEST_REST))


def _backend(url: str, settings_file: Path | None) -> SQLite | PostgreSQL:
    advice = "database_url: give sqlite:///path/to/file.db or postgresql://user@host/database"
    try:
        parsed = sa.make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        raise ConfigError(advice) from None
    options = {"hide_parameters": True, "json_serializer": json_text}
    if parsed.get_backend_name() == "sqlite":
        if parsed.database and parsed.database != ":memory:":
            parsed = parsed.set(database=str(locations.resolve(parsed.database, settings_file)))
        return SQLite(parsed.set(drivername="sqlite"), **options)
    if parsed.get_backend_name() in ("postgresql", "postgres"):
        return PostgreSQL(parsed, **options)
    raise ConfigError(advice)
