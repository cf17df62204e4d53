"""What all tables share. Times are seconds since 1970, and days are UTC."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData(
    naming_convention={
        "pk": "%(table_name)s_pk",
        "fk": "%(table_name)s_%(column_0_name)s_fk",
        "uq": "%(table_name)s_%(column_0_N_name)s_uq",
        "ix": "%(table_name)s_%(column_0_N_name)s_ix",
    }
)

# SQLite numbers rows by itself only in a column of exactly the type INTEGER.
Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Json = sa.JSON(none_as_null=True)


def table(name: str, *parts: Any) -> sa.Table:
    """A table under our prefix, so that the store can share the application's database."""
    return sa.Table(f"rg_{name}", metadata, *parts)


def required(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


def key() -> sa.Column[int]:
    return sa.Column("pk", Key, primary_key=True)


def of_record(**options: Any) -> sa.Column[int]:
    """The record that a row belongs to, and is deleted with."""
    target = sa.ForeignKey("rg_records.pk", ondelete="CASCADE")
    return sa.Column("record", Key, target, nullable=False, **options)


def index_where(condition: str, name: str, *columns: Any, unique: bool = False) -> sa.Index:
    where = sa.text(condition)
    return sa.Index(
        f"rg_{name}", *columns, unique=unique, sqlite_where=where, postgresql_where=where
    )
