"""`rag-guard resend`: give refused scores and failed jobs another try."""

from __future__ import annotations

from typing import Annotated

import typer

from rag_guard._util.display import counted
from rag_guard.cli.common import AsJson, GuardName, existing_store, print_json, say, stdout
from rag_guard.errors import InputError
from rag_guard.store import owners, tables, work

Adopt = Annotated[
    str | None,
    typer.Option(metavar="APP", help="Let any guard do the work of a renamed application."),
]


def resend(adopt: Adopt = None, name: GuardName = None, as_json: AsJson = False) -> None:
    """Queue again the scores that a sink refused, and the jobs that failed every attempt."""
    _, store = existing_store(name)
    with store.write() as connection:
        adopted = owners.hand_over(connection, store.guard, adopt) if adopt else 0
        if adopt and not adopted:
            raise InputError(f"no work waits for {adopt!r}")
        scores = work.revive(connection, tables.outbox, store.guard)
        jobs = work.revive(connection, tables.jobs, store.guard)
    if adopted and not as_json:
        say(f"Any guard may now do the work that waits for {counted(adopted, 'answer')}.")
    if as_json:
        print_json({"scores": scores, "jobs": jobs} | ({"adopted": adopted} if adopt else {}))
    elif scores or jobs:
        stdout.print(f"Queued again: {scores} refused score(s) and {jobs} job(s).")
        stdout.print("The running application, or `rag-guard worker`, takes them from here.")
    elif not adopted:
        stdout.print(f"Nothing was refused or given up under the guard {store.guard!r}.")
