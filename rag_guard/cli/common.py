"""What the commands share: options, exit codes, the store, progress and safe output."""

from __future__ import annotations

import pkgutil
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rag_guard._util.display import split_at
from rag_guard.errors import InputError
from rag_guard.files.writer import CONTROL, line_of
from rag_guard.settings import Settings
from rag_guard.store import Store
from rag_guard.types.assessment import Claim

GATE_FAILED, BAD_INPUT, CRASHED = 1, 2, 3

stdout = Console(highlight=False, markup=False, emoji=False)
stderr = Console(highlight=False, markup=False, emoji=False, stderr=True)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
GuardName = Annotated[
    str | None, typer.Option("--name", help="The guard's name, where several share a store.")
]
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
        help="quick, local, hf:REPOSITORY, openai:MODEL or module:object; several, with commas, "
        "are tiers. Default: the inline setting.",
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


class GateFailed(Exception):
    """The one way to the exit code `GATE_FAILED`. The command has already said why."""


def settings_of(name: str | None) -> Settings:
    settings = Settings.load(**({"name": name} if name else {}))
    # For a scorer named as "module:object", which the application finds beside itself.
    sys.path += [str(Path.cwd()), *(str(f.parent) for f in [settings.settings_file] if f)]
    return settings


def existing_store(name: str | None) -> tuple[Settings, Store]:
    """The application's store. In the wrong folder, a new empty one would look like good news."""
    settings = settings_of(name)
    store = Store.of(settings)
    if not store.exists():
        raise InputError(
            f"there is no store at {store.place} (settings file: {settings.settings_file or 'none'}"
            "). Run this in the application's folder, once it has started, "
            "or set RAG_GUARD_SETTINGS_FILE or RAG_GUARD_DATABASE_URL."
        )
    return settings, store


def imported(option: str, name: str) -> object:
    """What "module:name" stands for, looked up as a script in this folder would."""
    sys.path.insert(0, str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{option}: {name} cannot be imported ({error})") from None


def say(text: str, style: str = "") -> None:
    stdout.print(shown(text, style), soft_wrap=True)


def warn(message: object) -> None:
    stderr.print(shown(f"rag-guard: {message}"), soft_wrap=True)


def print_json(value: Any) -> None:
    """One line on standard output."""
    typer.echo(line_of(value), nl=False)


def shown(text: str, style: str = "") -> Text:
    """Users' text, with nothing in it that a terminal would obey. Offsets hold."""
    return Text(CONTROL.sub(" ", text), style)


def marked(answer: str, claims: Iterable[Claim]) -> Text:
    """`answer` with its unsupported words in [[brackets]], which survive a pipe, and in red."""
    spans = (span for c in claims if c.faulty for span in c.marks or [(c.start, c.end)])
    pieces = split_at(answer, spans)
    return Text().join(shown(f"[[{p}]]", "bold red") if bad else shown(p) for p, bad in pieces)


def plain_table(*headings: str) -> Table:
    """Without `headings`, it has two columns: a title, and a text that is never cut off."""
    table = Table(*headings, box=None, show_header=bool(headings), pad_edge=False)
    if not headings:
        table.add_column(style="bold")
        table.add_column(overflow="fold")
    return table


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
