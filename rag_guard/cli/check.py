"""`rag-guard check`: the guard's verdict on each row of a file."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from enum import StrEnum
from typing import Annotated

import typer
from rich.text import Text

from rag_guard import files
from rag_guard._util.display import counted, score
from rag_guard._util.threads import REMOTE_WORKERS, in_order
from rag_guard.check.pipeline import Checker
from rag_guard.cli.common import (
    BAD_INPUT,
    ColumnNames,
    File,
    GateFailed,
    GuardName,
    ScorerName,
    chosen_columns,
    marked,
    print_json,
    progress,
    settings_of,
    shown,
    stderr,
    stdout,
    warn,
)
from rag_guard.files import Row, RowError
from rag_guard.store import Store
from rag_guard.store.entry import EntryBuilder
from rag_guard.store.ledger import StoreLedger
from rag_guard.store.writer import RecordWriter
from rag_guard.types.assessment import Grounding
from rag_guard.types.record import Result
from rag_guard.types.verdict import Action, Served, Verdict

_STYLES = {Action.PASS: "green", Action.FLAG: "yellow", Action.BLOCK: "bold red"}
_HEADER = f"{'row':>5}  {'action':<6}  {'grounding':<11}  risk  coverage  "


class Level(StrEnum):
    FLAG = "flag"
    BLOCK = "block"


def check(
    file: File,
    scorer: ScorerName = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one verdict per line.")] = False,
    store: Annotated[
        bool, typer.Option("--store", help="Record the answers, and queue the doubtful ones.")
    ] = False,
    fail_on: Annotated[
        Level | None,
        typer.Option(
            help="Exit with 1 if an answer gets this action or a stricter, or its check fails."
        ),
    ] = None,
    column: ColumnNames = None,
    name: GuardName = None,
) -> None:
    """Check the answers in a file against their passages."""
    rows = files.read(file, columns=chosen_columns(column))
    settings = settings_of(name).offline(scorer).model_copy(update={"store": store})
    seen: Counter[str] = Counter()
    report = progress("checked")
    with (
        closing(Store.of(settings)) as database,
        closing(Checker(settings, StoreLedger(database, settings))) as checker,
        closing(RecordWriter(database, EntryBuilder(settings), checker.inline.semaphore)) as writer,
    ):
        if store:
            database.open()

        def judge(row: Row | RowError) -> tuple[Row, Verdict] | RowError:
            if isinstance(row, RowError):
                return row
            return row, writer.save(_as_read(checker.check(row.request())), settings.deadline)

        for result in in_order(judge, rows, REMOTE_WORKERS if checker.inline.remote else 1):
            if isinstance(result, RowError):
                seen["bad"] += 1
                warn(f"{file}: {result}")
                continue
            row, verdict = result
            if as_json:
                # A random id would lead nowhere, and make two runs differ.
                id = verdict.id if row.id or verdict.stored else str(row.position)
                print_json({"row": row.position, **dict(verdict), "id": id})
            else:
                _show(row, verdict, first=not seen["checked"])
            seen.update(["checked", verdict.action])
            seen["undecided"] += verdict.grounding == Grounding.UNDECIDED
            seen["failed"] += verdict.grounding == Grounding.UNCHECKED and row.contexts is not None
            seen["uncaptured"] += row.contexts is None
            seen["unstored"] += store and not verdict.stored
            if as_json or not stdout.is_terminal:
                report(seen["checked"])
    _sum_up(seen, as_json)
    if seen["bad"] or seen["unstored"]:
        raise typer.Exit(BAD_INPUT)
    if fail_on and (seen[Action.BLOCK] or seen[fail_on] or seen["failed"]):
        raise GateFailed


def _as_read(result: Result) -> Result:
    """Whatever the guard would have served, the answer in a file stays as it was generated."""
    record = result.record
    pipeline = record.pipeline.model_copy(update={"from_file": True})
    change = {"served": Served.ORIGINAL, "text": record.answer, "pipeline": pipeline}
    return result._replace(record=record.model_copy(update=change))


def _show(row: Row, verdict: Verdict, *, first: bool) -> None:
    """One row of the table at once, since the file may be long."""
    if first:
        stdout.print(_HEADER + "answer, with [[unsupported words]]", style="bold", soft_wrap=True)
    width = max(stdout.width - len(_HEADER), 30)
    named = shown(f"{row.id}: " if row.id else "", "dim")
    if verdict.action == Action.PASS:
        lines = [named + shown(" ".join((row.answer or "")[: 2 * width].split()))]
        lines[0].truncate(width, overflow="ellipsis")
    else:
        parts = [named + shown((row.question or "")[:300], "dim")]
        parts.append(marked(row.answer or "", verdict.claims))
        parts += [shown(f"- {reason}", "yellow") for reason in dict.fromkeys(verdict.reasons)]
        lines = [line for part in parts for line in part.split() if line.plain.strip()]
        if stdout.is_terminal:  # In a pipe, whole lines are easier to search.
            lines = [piece for line in lines for piece in line.wrap(stdout, width)]
    start = Text.assemble(
        f"{row.position:>5}  ",
        (f"{verdict.action:<6}", _STYLES[verdict.action]),
        f"  {verdict.grounding:<11}  {score(verdict.risk):>4}  {score(verdict.coverage):>8}  ",
    )
    stdout.print(start + Text("\n" + " " * len(_HEADER)).join(lines), soft_wrap=True)


def _sum_up(seen: Counter[str], as_json: bool) -> None:
    actions = ", ".join(f"{seen[action]:,} {action}" for action in Action)
    unread = f"; {counted(seen['bad'], 'row')} could not be read" if seen["bad"] else ""
    undecided = f"; {seen['undecided']:,} undecided" if seen["undecided"] else ""
    summary = f"{counted(seen['checked'], 'answer')}: {actions}{undecided}{unread}."
    (stderr if as_json else stdout).print(summary, soft_wrap=True)
    if seen["uncaptured"]:
        warn(
            f"no contexts in {counted(seen['uncaptured'], 'row')}, so nothing there is supported. "
            "If the column has another name, give --column contexts=NAME or messages=NAME."
        )
    if seen["unstored"]:
        warn(f"{counted(seen['unstored'], 'answer')} could not be stored.")
