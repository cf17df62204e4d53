"""What is particular to SQLite: a private file, in WAL mode, shared by several processes."""

from __future__ import annotations

import sqlite3
import time
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from rag_guard.errors import StoreError

FOLDER = ".rag_guard"
BUSY_SECONDS = 5.0

_PRAGMAS = (
    "foreign_keys = ON",
    # Or purged and expired texts would stay readable in the file's free pages.
    "secure_delete = ON",
    # A commit survives a killed process. Waiting for the disk too would cost ten times as much.
    "synchronous = NORMAL",
    # The worker makes checkpoints, off the request path. This is the backstop.
    "wal_autocheckpoint = 10000",
    "journal_size_limit = 67108864",
)


class SQLite:
    """One SQLite file, or a database in memory."""

    one_writer = True
    errors: tuple[type[Exception], ...] = ()

    def __init__(self, url: sa.URL, **options: Any) -> None:
        self.in_memory = url.database in (None, "", ":memory:")
        # Absolute, so that the application can change its directory.
        self.path = None if self.in_memory else Path(url.database or "").expanduser().absolute()
        self.engine = sa.create_engine(
            url.set(database=str(self.path)) if self.path else url,
            connect_args={
                "timeout": BUSY_SECONDS,
                "check_same_thread": False,
                "isolation_level": None,
            },
            **({"poolclass": sa.StaticPool} if self.in_memory else {"max_overflow": -1}),
            **options,
        )
        sa.event.listen(self.engine, "connect", _configure)

    def identity(self) -> int | None:
        """Changes when the file is deleted or replaced. Open connections would never notice."""
        try:
            return self.path.stat().st_ino if self.path else 0
        except OSError:
            return None

    def create(self) -> None:
        """Make the file, for its owner's eyes only. SQLite gives its log the same mode."""
        if self.path is None or self.path.exists():
            return
        folder = self.path.parent
        if folder.name == FOLDER or not folder.exists():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")
        self.path.touch(mode=0o600)

    def prepare(self, connection: sa.Connection) -> None:
        # When several processes switch a new file at once, SQLite skips its busy timeout.
        give_up = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            except sa.exc.OperationalError as error:
                if "locked" not in str(error.orig) or time.monotonic() > give_up:
                    raise
                time.sleep(0.02)
            else:
                return

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        # A transaction that reads first cannot wait for the write lock later: it would fail.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")

    def lock_schema(self, connection: sa.Connection) -> None:
        """A write transaction already keeps everyone else out."""

    def tidy(self, connection: sa.Connection, *, thorough: bool) -> None:
        mode = "TRUNCATE" if thorough else "PASSIVE"
        busy = connection.exec_driver_sql(f"PRAGMA wal_checkpoint({mode})").scalar()
        if busy and thorough:
            raise StoreError("a reader keeps deleted texts in the store's log; try again")


def _configure(connection: sqlite3.Connection, _: object) -> None:
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")
