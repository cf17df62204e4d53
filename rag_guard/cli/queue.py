"""`rag-guard queue`: list, show and resolve the answers that wait for review."""

from __future__ import annotations

import getpass
from typing import Annotated

import typer
from rich.table import Table

from rag_guard.cli.common import (
    AsJson,
    GuardName,
    existing_store,
    figure,
    marked,
    print_json,
    shown,
    stdout,
)
from rag_guard.record import Record
from rag_guard.review.queue import ReviewQueue
from rag_guard.store import records

app = typer.Typer(help="List, show and resolve the answers that wait for review.")

Id = Annotated[str, typer.Argument(help="The answer's id.")]
Limit = Annotated[int, typer.Option(min=1, help="How many items to list.")]


@app.callback(invoke_without_command=True)
def _list_by_default(
    context: typer.Context, limit: Limit = 50, name: GuardName = None, as_json: AsJson = False
) -> None:
    if context.invoked_subcommand is None:
        list_items(limit, name, as_json)
    elif name or as_json:
        raise typer.BadParameter(f"put the options after '{context.invoked_subcommand}'")


@app.command("list")
def list_items(limit: Limit = 50, name: GuardName = None, as_json: AsJson = False) -> None:
    """List the pending items, first to be reviewed first."""
    settings, store = existing_store(name)
    items = ReviewQueue(store, settings).pending(limit)
    if as_json:
        return print_json({"items": items})
    if not items:
        return stdout.print(f"Nothing waits for review under the guard {settings.name!r}.")
    table = Table(box=None, pad_edge=False)
    table.add_column("id", no_wrap=True, min_width=min(max(len(i.id) for i in items), 40))
    for column in ("why", "risk", "count", "question and reason"):
        table.add_column(column, overflow="fold")
    for item in items:
        later = [c.reason for d in item.assessments[1:] for c in d.claims if c.faulty]
        about = shown((item.question or "")[:200], "dim") + shown(
            "\n" + next(iter(item.reasons + later), "")
        )
        risk = (item.background or item).risk if item.reason == "background" else item.risk
        table.add_row(shown(item.id), item.reason, figure(risk), str(item.count), about)
    return stdout.print(table)


@app.command()
def show(id: Id, name: GuardName = None, as_json: AsJson = False) -> None:
    """Show one answer, with its passages, assessments and labels."""
    _, store = existing_store(name)
    with store.read() as connection:
        pk = records.key_of(connection, store.guard, id)
        record = records.load(connection, [pk])[pk]
    if as_json:
        return print_json(record)
    return stdout.print(_details(record))


@app.command()
def resolve(
    id: Id,
    grounded: Annotated[
        bool,
        typer.Option("--grounded/--ungrounded", help="Whether the passages support the answer."),
    ],
    reviewer: Annotated[str | None, typer.Option(help="Default: your login name.")] = None,
    correction: Annotated[str | None, typer.Option(help="The right answer.")] = None,
    note: str | None = None,
    name: GuardName = None,
    as_json: AsJson = False,
) -> None:
    """Label an answer, which takes it out of the queue."""
    settings, store = existing_store(name)
    reviewer = getpass.getuser() if reviewer is None else reviewer
    label = ReviewQueue(store, settings).resolve(
        id, grounded=grounded, reviewer=reviewer, correction=correction, note=note
    )
    if as_json:
        return print_json({"id": id, **dict(label)})
    return stdout.print(shown(f"Labelled {id} {'grounded' if grounded else 'ungrounded'}."))


def _details(record: Record) -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    table.add_row("id", shown(record.id))
    table.add_row("time", f"{record.created_at:%Y-%m-%d %H:%M:%S} UTC")
    table.add_row("action", f"{record.action}; served: {record.served}")
    for turn in record.history:
        table.add_row(shown(turn.role), shown(turn.content, "dim"))
    if record.answer is None:
        table.add_row("answer", "(its texts are no longer stored)")
    else:
        claims = [c for d in record.assessments if d.answer is None for c in d.claims]
        table.add_row("question", shown(record.question or ""))
        table.add_row("answer", marked(record.answer, claims))
        if record.text != record.answer:
            table.add_row("served", shown(record.text or ""))
    for number, passage in enumerate(record.contexts or (), 1):
        table.add_row(f"passage {number}", shown(passage.text))
    for each in record.assessments:
        lines = [
            f"{each.scorer}: {each.action}, {each.grounding}, risk {figure(each.risk)}",
            *(claim.reason for claim in each.claims if claim.faulty),
            *(f"{finding.message}. {finding.advice}" for finding in each.findings),
            *([f"not checked: {each.cause}"] if each.cause else []),
        ]
        table.add_row(each.stage, shown("\n- ".join(lines)))
    for label in record.labels:
        said = f"{'grounded' if label.grounded else 'ungrounded'}, by {label.reviewer}"
        table.add_row("label", shown("\n".join(filter(None, (said, label.correction, label.note)))))
    return table
