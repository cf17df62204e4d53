"""Keeps apart the applications that share a store under the default name.

Any process may do a record's background work. But a hook, scorer or sink that was passed as an
object belongs to one application, and gets only that application's records.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from rag_guard._util import locations
from rag_guard.settings import Settings
from rag_guard.store.database import Store
from rag_guard.store.sqlite import SQLite
from rag_guard.store.tables import jobs, outbox, records
from rag_guard.store.work import Job
from rag_guard.types.exchange import clean

_SETTINGS = {Job.SCORE: "background", Job.RECHECK: "inline", Job.NOTIFY: "on_flag"}


class Owner(NamedTuple):
    """What stays the same when an application restarts. `None` on a record stands for any."""

    app: str | None = None
    """The module that creates the guard."""
    hook: str | None = None
    """The module and name of its `on_flag`."""


ANYBODY = Owner()


def identify(settings: Settings, store: Store) -> Owner:
    """Call it while the application's code is on the stack."""
    if settings.name != Settings.model_fields["name"].default:
        return ANYBODY
    module = partial(_module, settings=settings, store=store)
    hook: Any = settings.on_flag
    if hook is not None:
        hook = inspect.unwrap(hook.func if isinstance(hook, partial) else hook)
        hook = hook if hasattr(hook, "__qualname__") else type(hook).__call__
        hook = f"{module(getattr(hook, '__globals__', {}))}:{hook.__qualname__}"
    return Owner(module(locations.caller()) or None, hook)


def takes(owner: Owner, settings: Settings, table: sa.Table) -> sa.ColumnElement[bool]:
    """The rows of `jobs` or `outbox` that a guard may work on."""
    if table is jobs:
        own_queues = [
            job.value for job, name in _SETTINGS.items() if _is_object(getattr(settings, name))
        ]
    else:
        own_queues = [sink.name for sink in settings.sinks if not isinstance(sink, str)]
    if owner == ANYBODY or not own_queues:
        return sa.true()
    anothers = records.c.app != (owner.app or "")
    if table is jobs and owner.hook:
        anothers |= (table.c.lane == Job.NOTIFY) & (records.c.hook != owner.hook)
    found = sa.exists().where(records.c.pk == table.c.record, anothers).correlate(table)
    return table.c.lane.not_in(own_queues) | ~found


def wants_notice(connection: sa.Connection, pk: int, *, own_hook: bool) -> bool:
    """Whether a hook waits for this record, be it that of another process."""
    app, hook = connection.execute(
        sa.select(*records.c["app", "hook"]).where(records.c.pk == pk)
    ).one()
    return hook is not None or (app is None and own_hook)


def hand_over(connection: sa.Connection, guard: str, app: str) -> int:
    """Let any guard do the work that waits for `app`. Returns for how many records."""
    waits = (sa.exists().where(table.c.record == records.c.pk) for table in (jobs, outbox))
    theirs = records.c.guard == guard, sa.func.coalesce(*records.c["app", "hook"]) == app
    change = sa.update(records).where(*theirs, sa.or_(*waits)).values(ANYBODY._asdict())
    return connection.execute(change).rowcount


def waiting(connection: sa.Connection, guard: str, due_before: float) -> list[str]:
    """The applications that have overdue work, as `hand_over` takes them."""
    name, names = sa.func.coalesce(*records.c["app", "hook"]), set[str]()
    for table in (jobs, outbox):
        query = sa.select(name).join_from(table, records).where(name.is_not(None)).distinct()
        names.update(
            connection.scalars(query.where(table.c.guard == guard, table.c.due_at < due_before))
        )
    return sorted(names)


def _is_object(choice: object) -> bool:
    choices = choice if isinstance(choice, list | tuple) else [choice]
    return any(each is not None and not isinstance(each, str) for each in choices)


def _module(variables: Mapping[str, Any], settings: Settings, store: Store) -> str:
    """A name that neither the launcher nor the folder of a new deployment changes."""
    # Jupyter gives a notebook's path as its session.
    file = variables.get("__file__") or variables.get("__session__")
    if not isinstance(file, str):
        return str(variables.get("__name__", ""))
    path, backend = Path(os.path.realpath(file)), store.backend
    if settings.database_url is None and isinstance(backend, SQLite) and backend.path:
        with suppress(ValueError):  # On Windows, another drive.
            return _dotted(Path(os.path.relpath(path, backend.path.parent.parent.resolve())))
    if settings.settings_file and (home := settings.settings_file.parent.resolve()) in path.parents:
        return _dotted(path.relative_to(home))
    return clean(getattr(variables.get("__spec__"), "name", None) or _imported_as(path))


def _dotted(file: Path) -> str:
    """As an import names it, so that waiting work keeps its owner when the store moves."""
    return clean(".".join(file.with_suffix("").parts).removesuffix(".__init__"))


def _imported_as(script: Path) -> str:
    """`python shop/main.py` is the application that `worker --app shop.main:guard` loads."""

    def is_package(folder: Path) -> bool:
        with suppress(OSError):
            return (folder / "__init__.py").is_file() and not folder.samefile(".")
        return False

    packages = [folder.name for folder in takewhile(is_package, script.parents)]
    return ".".join([*reversed(packages), script.stem])
