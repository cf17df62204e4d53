"""`rag-guard resend`: give refused scores and failed jobs another try."""

from __future__ import annotations

from rag_guard.cli.common import AsJson, GuardName, existing_store, print_json, stdout
from rag_guard.store import leases, tables


def resend(name: GuardName = None, as_json: AsJson = False) -> None:
    """Queue again the scores that a sink refused, and the jobs that were set aside."""
    _, store = existing_store(name)
    with store.write() as connection:
        scores = leases.revive(connection, tables.outbox, store.guard)
        jobs = leases.revive(connection, tables.jobs, store.guard)
    if as_json:
        print_json({"scores": scores, "jobs": jobs})
    elif scores or jobs:
        stdout.print(f"Queued again: {scores} refused score(s) and {jobs} job(s).")
        stdout.print("The running application, or `rag-guard worker`, takes them from here.")
    else:
        stdout.print(f"Nothing was refused or set aside under the guard {store.guard!r}.")
