"""What is particular to PostgreSQL."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from rag_guard.errors import needs_extra

_SCHEMA_LOCK = int.from_bytes(b"ragguard")


class PostgreSQL:
    """One PostgreSQL database, through psycopg."""

    one_writer = False
    in_memory = False

    def __init__(self, url: sa.URL, **options: Any) -> None:
        url = url.set(drivername="postgresql+psycopg", query={"connect_timeout": "5", **url.query})
        with needs_extra("postgres"):
            self.engine = sa.create_engine(url, **options)

    def create(self) -> None:
        """The database is its administrator's to create."""

    def prepare(self, connection: sa.Connection) -> None:
        """The server's settings serve as they are."""

    def begin(self, connection: sa.Connection, *, write: bool) -> None:
        """The driver begins with the first statement."""

    def lock_schema(self, connection: sa.Connection) -> None:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))

    def tidy(self, connection: sa.Connection) -> None:
        """The server vacuums by itself."""
