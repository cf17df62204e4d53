"""`rag-guard worker`: a process that does a guard's background work."""

from __future__ import annotations

import signal
import threading
from typing import Annotated

import typer

from rag_guard.cli.common import GuardName, existing_store, imported, settings_of, shown, stderr
from rag_guard.errors import InputError
from rag_guard.guard import Guard

App = Annotated[
    str | None,
    typer.Option(metavar="MODULE:GUARD", help="Your own guard, with its hooks and sinks."),
]


def worker(app: App = None, name: GuardName = None) -> None:
    """Score, notify and deliver in the background, until stopped."""
    if app and name:
        raise InputError("--name does not go with --app, whose guard has its own name")
    if not app:
        existing_store(name)
    stop = threading.Event()
    with _own_guard(app) if app else Guard(name=settings_of(name).name) as guard:
        if not guard.settings.store:
            raise InputError("this guard has no store, so it has no background work")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        stderr.print(shown(f"Working for the guard {guard.settings.name!r}. Ctrl-C stops."))
        guard.work(stop)


def _own_guard(app: str) -> Guard:
    if not isinstance(guard := imported("--app", app), Guard):
        raise InputError(f"--app {app} is a {type(guard).__name__}; give module:name of a Guard")
    return guard
