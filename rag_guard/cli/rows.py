"""What the commands that read rows share: their options, and how they show progress and faults."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

from rag_guard.cli.common import shown, stderr

File = Annotated[
    str,
    typer.Argument(
        help="JSON Lines, JSON, CSV, TSV (also gzipped) or Parquet; - is standard input."
    ),
]
ScorerName = Annotated[
    str | None,
    typer.Option("--scorer", help="quick, local or openai:MODEL. Default: the inline setting."),
]
ColumnNames = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="FIELD=NAME", help="Read a field from a column of your own."),
]


def pairs(given: Iterable[str] | None, option: str, form: str) -> dict[str, str]:
    """Options of the form NAME=VALUE."""
    split = [text.partition("=") for text in given or ()]
    if not all(name.strip() and value.strip() for name, _, value in split):
        raise typer.BadParameter(f"write it as {form}", param_hint=option)
    return {name.strip(): value.strip() for name, _, value in split}


def chosen_columns(given: Iterable[str] | None) -> dict[str, str]:
    return pairs(given, "--column", "FIELD=NAME, such as contexts=sources")


def warn(message: object) -> None:
    stderr.print(shown(f"rag-guard: {message}"), soft_wrap=True)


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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
