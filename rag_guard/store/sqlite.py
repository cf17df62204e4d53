"""What is particular to SQLite: a private file, in WAL mode, shared by several processes."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import sqlalchemy as sa

from rag_guard.errors import StoreError
from rag_guard.store.migrations import VERSION_TABLE
from rag_guard.store.prepared import Prepared

FOLDER = ".rag_guard"
BUSY_SECONDS = 5.0
LOG_BYTES = 32_000_000
LOG_SECONDS = 600.0
"""The log is folded into the database once it is this long or this old."""

_IDENTITY = "identity"
_BEGIN, _BEGIN_WRITE = Prepared(sa.text("BEGIN")), Prepared(sa.text("BEGIN IMMEDIATE"))
# The connection that was used last has its pages and statements at hand.
_POOL = {"max_overflow": -1, "pool_use_lifo": True}
_PRAGMAS = (
    "foreign_keys = ON",
    # Or purged and expired texts would stay readable in the file's free pages.
    "secure_delete = ON",
    # A commit survives a killed process. Waiting for the disk too would cost ten times as much.
    "synchronous = NORMAL",
    # `tidy` makes checkpoints, off the request path. This is the backstop.
    "wal_autocheckpoint = 50000",
    # So the file is longer than this only while the log in it is.
    f"journal_size_limit = {LOG_BYTES}",
)


class SQLite:
    """One SQLite file, or a database in memory."""

    one_writer = True
    pooled = False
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
            **({"poolclass": sa.StaticPool} if self.in_memory else _POOL),
            **options,
        )
        sa.event.listen(self.engine, "connect", _configure)
        if self.path:
            sa.event.listen(self.engine, "do_connect", self._connect)
            sa.event.listen(self.engine, "checkout", self._check)
        self._emptied_at = time.monotonic()

    def _connect(self, _: object, pooled: Any, __: object, options: dict[str, Any]) -> Any:
        pooled.info[_IDENTITY] = self.identity()
        # "rw" leaves making the file to `create`. SQLite would make it readable by everyone.
        uri = f"file:{quote(os.fsencode(str(self.path)), safe='')}?mode=rw"
        options["uri"] = True
        return sqlite3.connect(uri, **options)

    def _check(self, _: object, pooled: Any, __: object) -> None:
        # A connection would never notice, and go on writing to a file that is gone.
        if pooled.info[_IDENTITY] != self.identity():
            raise sa.exc.DisconnectionError

    def identity(self, connection: sa.Connection | None = None) -> int | None:
        """That of the file, or of the one that `connection` has open. A new file has another."""
        if connection is not None and self.path:
            return connection.info[_IDENTITY]  # type: ignore[no-any-return]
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
        with suppress(FileExistsError):
            self.path.resolve().touch(mode=0o600, exist_ok=False)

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

    def begin(self, connection: sa.Connection, *, write: bool, shared: bool = False) -> None:
        # A transaction that reads first cannot wait for the write lock later: it would fail.
        (_BEGIN_WRITE if write else _BEGIN)(connection)

    def lock_schema(self, connection: sa.Connection) -> None:
        """A write transaction already keeps everyone else out."""

    def tidy(self, connection: sa.Connection, *, thorough: bool) -> None:
        if thorough and not _fold(connection, "TRUNCATE"):
            raise StoreError("a reader keeps deleted texts in the store's log; try again")
        if not thorough and self.path and (log := Path(f"{self.path.resolve()}-wal")).exists():
            self._tend(connection, log)

    def _tend(self, connection: sa.Connection, path: Path) -> None:
        with path.open("r+b") as log:
            # A power cut then costs only the commits since the last call.
            os.fsync(log.fileno())
            size = log.seek(0, os.SEEK_END)
        # Expired texts stay in the files until the log is folded and emptied.
        old = time.monotonic() - self._emptied_at > LOG_SECONDS
        if old or size > LOG_BYTES:
            # Most of it is copied while checks go on. But a log starts over only once all is
            # copied, which never happens under load unless they wait for the last of it.
            if not (_fold(connection, "PASSIVE") and _fold(connection, "PASSIVE")):
                return
            with _briefly(connection):
                if _fold(connection, "TRUNCATE" if old else "RESTART") and old:
                    self._emptied_at = time.monotonic()
        elif size:
            return
        # The first commit to a log waits for the disk. Let it be this one, not that of a check.
        with _briefly(connection):
            connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = version_num")


def _fold(connection: sa.Connection, mode: str) -> bool:
    """Make a checkpoint. False if it was held up, or left some of the log behind."""
    busy, frames, copied = connection.exec_driver_sql(f"PRAGMA wal_checkpoint({mode})").one()
    return bool(not busy and copied == frames)


@contextmanager
def _briefly(connection: sa.Connection) -> Iterator[None]:
    """Give up on a lock that does not come soon, since checks may be waiting behind us."""
    connection.exec_driver_sql("PRAGMA busy_timeout = 50")
    try:
        yield
    except sa.exc.OperationalError as error:
        if "locked" not in str(error.orig):
            raise
    finally:
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000:.0f}")


def _configure(connection: sqlite3.Connection, _: object) -> None:
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")
