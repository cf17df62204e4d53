"""What the commands that read rows share: their options, and how they show progress and faults."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

from rag_guard.cli.common import stderr
from rag_guard.errors import InputError

File = Annotated[
    str,
    typer.Argument(
        help="JSON Lines, JSON, CSV, TSV (also gzipped) or Parquet; - is standard input."
    ),
]
ScorerName = Annotated[
    str | None,
    typer.Option(
        "--scorer",
        help="quick, local, openai:MODEL or module:object; several, with commas, are tiers. "
        "Default: the inline setting.",
    ),
]
ColumnNames = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="FIELD=NAME", help="Read a field from a column of your own."),
]
JudgeName = Annotated[
    str | None,
    typer.Option("--judge", help="openai:MODEL. Default: the guard's own judge, if it has one."),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option(
        "--metrics", "-m", help="Names, with commas. Default: all that the columns allow."
    ),
]
TopK = Annotated[
    int | None, typer.Option("--k", "-k", min=1, help="Score the top k. Default: all retrieved.")
]
Rubrics = Annotated[
    list[str] | None,
    typer.Option("--rubric", metavar="NAME=TEXT", help="A criterion of your own, for the judge."),
]
By = Annotated[
    list[str] | None, typer.Option("--by", metavar="COLUMN", help="Group the rows by a column.")
]
Html = Annotated[Path | None, typer.Option(help="Write a report, in one file.")]
Days = Annotated[float | None, typer.Option(min=0, help="Only the answers of the last days.")]


def listed(given: Iterable[str] | None) -> list[str]:
    """The values of an option that may be repeated, or hold commas."""
    return [part.strip() for text in given or () for part in text.split(",") if part.strip()]


def pairs(given: Iterable[str] | None, option: str, form: str) -> dict[str, str]:
    """Options of the form NAME=VALUE."""
    split = [text.partition("=") for text in given or ()]
    if not all(name.strip() and value.strip() for name, _, value in split):
        raise typer.BadParameter(f"write it as {form}", param_hint=option)
    return {name.strip(): value.strip() for name, _, value in split}


def chosen_columns(given: Iterable[str] | None) -> dict[str, str]:
    return pairs(given, "--column", "FIELD=NAME, such as contexts=sources")


def progress(verb: str) -> Callable[[int], None]:
    """Says now and then how many rows are done, in lines that suit a CI log too."""
    started = last = time.monotonic()

    def report(done: int) -> None:
        nonlocal last
        now = time.monotonic()
        if now - last >= max(3, min(60, (now - started) / 5)):
            last = now
            stderr.print(f"{verb} {done:,} rows in {now - started:.0f} s", style="dim")

    return report


def refuse_overwriting(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]) -> None:
    taken = {Path(path).resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} is named twice, and would be overwritten")
        taken.add(path.resolve())
