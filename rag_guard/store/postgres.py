"""What is particular to PostgreSQL."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from rag_guard.errors import needs_extra
from rag_guard.store import tickets
from rag_guard.store.prepared import Prepared

_BEGIN = Prepared(sa.text("BEGIN"))
_SCHEMA_LOCK = int.from_bytes(b"ragguard")
# Without these, a server that vanishes holds a connection for a quarter of an hour.
_TIMEOUTS = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10"}


class PostgreSQL:
    """One PostgreSQL database, through psycopg."""

    one_writer = False
    in_memory = False

    def __init__(self, url: sa.URL, **options: Any) -> None:
        url = url.set(drivername="postgresql+psycopg", query={**_TIMEOUTS, **url.query})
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

    def identity(self) -> int | None:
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

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        # Each statement of a read sees the latest commits anyway. And the rollback that would end
        # its transaction makes psycopg forget the statements that it has prepared.
        if write:
            _BEGIN(connection)

    def lock_schema(self, connection: sa.Connection) -> None:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))

    def tidy(self, connection: sa.Connection, *, thorough: bool) -> None:
        """The server vacuums by itself."""
