"""What is particular to PostgreSQL."""

from __future__ import annotations

from functools import cache
from typing import Any

import sqlalchemy as sa

from rag_guard.errors import ConfigError, needs_extra
from rag_guard.store import tickets
from rag_guard.store.prepared import Prepared

IDLE_SECONDS = 15.0
"""The server ends a transaction that is idle for this long, as that of a frozen process is."""

_SCHEMA_LOCK = int.from_bytes(b"ragguard")
_STORE_LOCK = f"{int.from_bytes(b'ragg')}, coalesce(hashtext(current_schema()), 0)"
# Without these, a server that vanishes holds a connection for a quarter of an hour.
_TIMEOUTS = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10"}


class PostgreSQL:
    """One PostgreSQL database, through psycopg."""

    one_writer = False
    in_memory = False

    def __init__(self, url: sa.URL, **options: Any) -> None:
        url = url.set(drivername="postgresql+psycopg", query={**_TIMEOUTS, **url.query})
        if "prepare_threshold" in url.query:
            if str(url.query["prepare_threshold"]).lower() != "none":
                raise ConfigError("database_url: leave out prepare_threshold, or make it None")
            options["connect_args"] = {"prepare_threshold": None}
        with needs_extra("postgres"):
            import procrastinate
            import psycopg
        self.engine = sa.create_engine(
            url, isolation_level="AUTOCOMMIT", pool_recycle=300, pool_use_lifo=True, **options
        )
        self.errors: tuple[type[Exception], ...] = (
            psycopg.Error,
            procrastinate.exceptions.ConnectorException,
        )
        """What Procrastinate's statements raise, which do not pass through SQLAlchemy."""
        self.pooled = False
        """Whether connections lead through a pooler, where no state outlasts a transaction."""
        sa.event.listen(self.engine, "connect", self._connected, insert=True)

    def _connected(self, driver: Any, _: object) -> None:
        # A pooler greets its client with a process id that it made up.
        driver.autocommit = True
        pid = driver.execute("SELECT pg_backend_pid()", prepare=False).fetchone()[0]
        self.pooled = pid != driver.info.backend_pid or driver.prepare_threshold is None
        if self.pooled:
            driver.prepare_threshold = None

    def identity(self, connection: sa.Connection | None = None) -> int | None:
        return 0

    def create(self) -> None:
        """The database is its administrator's to create."""

    def prepare(self, connection: sa.Connection) -> None:
        """Install Procrastinate, which has versions of its own."""
        if tickets.is_behind(connection):
            self.begin(connection, write=True)
            self.lock_schema(connection)
            if tickets.is_behind(connection):
                tickets.install(connection)
            connection.commit()

    def begin(self, connection: sa.Connection, *, write: bool, shared: bool = False) -> None:
        # Each statement of a read sees the latest commits anyway. And the rollback that would end
        # its transaction makes psycopg forget the statements that it has prepared.
        if write:
            _begin(shared, IDLE_SECONDS)(connection)

    def lock_schema(self, connection: sa.Connection) -> None:
        """Also keeps out an earlier release, which knows no other lock."""
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))

    def tidy(self, connection: sa.Connection, *, thorough: bool) -> None:
        """The server vacuums by itself."""


@cache
def _begin(shared: bool, idle_seconds: float) -> Prepared:
    """Begins a write and takes the store's lock, in one round trip."""
    statements = (
        # At a stricter level, the transaction would not see what the lock's last holder did.
        "BEGIN ISOLATION LEVEL READ COMMITTED",
        f"SET LOCAL idle_in_transaction_session_timeout = {idle_seconds * 1000:.0f}",
        f"SELECT pg_advisory_xact_lock{'_shared' * shared}({_STORE_LOCK})",
    )
    return Prepared(sa.text("; ".join(statements)))
