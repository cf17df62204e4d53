"""On PostgreSQL, each job has a ticket in Procrastinate, which calls a worker to it.

The row in `jobs` says what is owed, alike on both databases, so a ticket holds only its key.
A spare ticket finds no row and does nothing; a missing one is issued again by `reconcile`.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from rag_guard.store.prepared import Prepared
from rag_guard.store.tables import jobs

TASK = "rag_guard.job"

# A schema of their own, because the application may run another Procrastinate in this database.
_SCHEMA = "'rg_' || current_schema() || '_tickets'"
_PATH = Prepared(sa.text(f"SELECT current_setting('search_path'), quote_ident({_SCHEMA})"))
_SET_PATH = Prepared(sa.text("SELECT set_config('search_path', :path, true)"))
_RECONCILING = int.from_bytes(b"rgticket")
_BATCH, _SPARE_BATCH = 1_000, 10_000

_job_of_ticket = sa.literal_column("(procrastinate_jobs.args ->> 'job')::bigint", sa.BigInteger)


def queue(guard: str, kind: str) -> str:
    """Hashed, because it becomes part of a channel's name, which has at most 63 bytes."""
    return f"{kind}-{hashlib.sha256(guard.encode()).hexdigest()[:16]}"


def schema(connection: sa.Connection) -> str:
    """The quoted name of the tickets' schema."""
    return str(_PATH(connection).fetchone()[1])


def is_behind(connection: sa.Connection) -> bool:
    return _applied(connection) < _upgrades()[-1].name


def install(connection: sa.Connection) -> None:
    """Create or upgrade Procrastinate's tables, while the caller keeps other processes out."""
    name, applied = schema(connection), _applied(connection)
    if connection.scalar(sa.select(sa.func.to_regnamespace(name))) is None:
        _driver(connection).execute(f"CREATE SCHEMA {name}")
    scripts = [path.read_text("utf-8") for path in _upgrades() if path.name > applied]
    with _inside(connection):
        for script in scripts if applied else [_app().schema_manager.get_schema()]:
            _driver(connection).execute(script)
        # Procrastinate keeps no version of its own.
        latest = _upgrades()[-1].name
        _driver(connection).execute(f"COMMENT ON TABLE procrastinate_jobs IS '{latest}'")


def issue(connection: sa.Connection, guard: str, kind: str, rank: int, *keys: int) -> None:
    """Defer tickets in the caller's transaction."""
    deferrer = _app().configure_task(
        TASK, queue=queue(guard, kind), priority=-rank, connection=_driver(connection)
    )
    with _inside(connection):
        deferrer.batch_defer(*({"job": key} for key in keys))


def reconcile(connection: sa.Connection, guard: str, kind: str) -> None:
    """Drop the tickets of jobs that are gone, and give one to each job that is due again."""
    if not connection.scalar(sa.select(sa.func.pg_try_advisory_xact_lock(_RECONCILING))):
        return
    name = connection.scalar(sa.text(f"SELECT {_SCHEMA}"))
    columns: Any = map(sa.column, ("id", "queue_name", "status"))
    tickets: Any = sa.table("procrastinate_jobs", *columns, schema=name)
    ours, match = tickets.c.queue_name == queue(guard, kind), jobs.c.pk == _job_of_ticket
    waiting = sa.cast(tickets.c.status, sa.Text) == "todo"
    gone = sa.select(tickets.c.id).where(ours, waiting, ~sa.exists().where(match))
    if spare := connection.scalars(gone.limit(_SPARE_BATCH)).all():
        with _inside(connection):  # For the table's triggers.
            connection.execute(sa.delete(tickets).where(tickets.c.id.in_(spare), waiting))
    due = sa.select(jobs.c.pk, jobs.c.rank).where(
        jobs.c.guard == guard,
        jobs.c.lane == kind,
        jobs.c.due_at <= time.time(),
        # A ticket that a worker took and could not hand in stays taken while that worker lives.
        ~sa.exists().where(ours, waiting, match).correlate(jobs),
    )
    rows = connection.execute(due.order_by(jobs.c.rank, jobs.c.pk).limit(_BATCH)).all()
    for rank in {row.rank for row in rows}:
        issue(connection, guard, kind, rank, *(row.pk for row in rows if row.rank == rank))


@contextmanager
def _inside(connection: sa.Connection) -> Iterator[None]:
    """Procrastinate's SQL names no schema."""
    path, name = _PATH(connection).fetchone()
    _SET_PATH(connection, {"path": name})
    yield
    _SET_PATH(connection, {"path": path})


def _applied(connection: sa.Connection) -> str:
    """The last of Procrastinate's upgrades that the database has, or nothing."""
    table = sa.func.to_regclass(f"{schema(connection)}.procrastinate_jobs")
    return connection.scalar(sa.select(sa.func.obj_description(table, "pg_class"))) or ""


def _upgrades() -> list[Path]:
    return sorted(Path(_app().schema_manager.get_migrations_path()).glob("*.sql"))


def _driver(connection: sa.Connection) -> Any:
    return connection.connection.driver_connection


@cache
def _app() -> Any:
    """Never opened: it works only on the connections that it is given."""
    import procrastinate

    return procrastinate.App(connector=procrastinate.SyncPsycopgConnector())
