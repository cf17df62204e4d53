"""`rag-guard dataset`: build the sets that `eval` scores."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from rag_guard import files
from rag_guard._util.display import counted
from rag_guard.cli import common
from rag_guard.cli.common import (
    AsJson,
    GuardName,
    chosen_columns,
    existing_store,
    listed,
    print_json,
    say,
    warn,
)
from rag_guard.errors import InputError
from rag_guard.files.writer import line_of, write_new
from rag_guard.store import Store, traffic

app = typer.Typer(help="Build test sets, and see what they lack.", no_args_is_help=True)

Out = Annotated[
    Path | None, typer.Option("--out", "-o", help="A new .jsonl file. Default: standard output.")
]
Seed = Annotated[int, typer.Option(help="Another seed gives another draw.")]


@app.command()
def golden(out: Out = None, days: common.Days = None, name: GuardName = None) -> None:
    """Make a set of the reviewed answers, with their labels and corrections."""
    from rag_guard.evaluation import datasets

    rows = datasets.golden(existing_store(name)[1], days=days)
    _write(rows, out, "no answer has been reviewed; start with rag-guard review")


@app.command()
def sample(
    file: Annotated[str | None, typer.Argument(help="Default: the answers in the store.")] = None,
    size: Annotated[int, typer.Option("--size", "-n", min=1, help="How many rows.")] = 100,
    by: common.By = None,
    equal: Annotated[bool, typer.Option("--equal", help="As many from each group.")] = False,
    seed: Seed = 0,
    out: Out = None,
    column: common.ColumnNames = None,
    days: common.Days = None,
    name: GuardName = None,
) -> None:
    """Draw a random sample, stratified by the columns of --by."""
    from rag_guard.evaluation import datasets

    if file and (days or name):
        raise InputError("--days and --name are for the store, not for a file")
    if file:
        rows = files.read_all(file, require=(), columns=chosen_columns(column))
    else:
        store, days = _traffic(name, days)
        rows = map(datasets.row_of, traffic.stored(store, days=days))
    drawn = datasets.sample(rows, size, by=listed(by), equal=equal, seed=seed)
    _write(drawn, out, "no stored answer of these days still has its texts; see --days")


@app.command()
def generate(
    documents: Annotated[
        list[Path],
        typer.Argument(exists=True, help="Text or Markdown files, folders, or rows with a text."),
    ],
    judge: common.JudgeName = None,
    passages: Annotated[int, typer.Option(min=1, help="How many to draw; one call each.")] = 50,
    per_passage: Annotated[int, typer.Option(min=1, max=10, help="Questions for each.")] = 2,
    seed: Seed = 0,
    out: Out = None,
) -> None:
    """Have the judge write questions and answers about documents."""
    from rag_guard.evaluation import datasets, engine

    if not (every := list(datasets.passages_of(documents))):
        raise InputError("found no text; give .txt, .md or .rst files, or rows with a text column")
    drawn = sorted(random.Random(seed).sample(range(len(every)), min(passages, len(every))))
    dropped: Counter[str] = Counter()
    with engine.grading("this", None, judge) as grader:
        warn(f"asking {grader.name} about {len(drawn):,} of {counted(len(every), 'passage')}.")
        rows = datasets.generate(
            (every[number] for number in drawn),
            grader,
            per_passage=per_passage,
            dropped=lambda cause: dropped.update([cause]),
        )
        try:
            _write(rows, out, "the judge wrote no usable question")
        finally:
            for cause, count in dropped.items():
                warn(f"left out {count:,}: {cause}.")


@app.command()
def coverage(
    file: common.File,
    questions: Annotated[
        str | None, typer.Option(help="A file of production questions. Default: the store's.")
    ] = None,
    similar: Annotated[
        float, typer.Option(min=0.01, max=1, help="How alike two questions' words must be.")
    ] = 0.5,
    gaps: Annotated[int, typer.Option(min=0, help="How many gaps to list.")] = 20,
    column: common.ColumnNames = None,
    days: common.Days = None,
    name: GuardName = None,
    as_json: AsJson = False,
) -> None:
    """List the production questions that resemble none in a set."""
    from rag_guard.evaluation.datasets import coverage

    def read(source: str) -> Iterable[str]:
        rows = files.read_all(source, require=("question",), columns=chosen_columns(column))
        return (row.question or "" for row in rows)

    if questions:
        asked = read(questions)
    else:
        store, days = _traffic(name, days)
        asked = traffic.questions(store, days=days)
    found = coverage(read(file), asked, similar=similar)
    if as_json:
        return print_json(found.to_dict(gaps))
    share = f"{found.covered:,} of {counted(found.questions, 'question')}"
    say(f"The set covers {share} ({found.covered / found.questions:.0%}), going by their words.")
    if found.gaps[:gaps]:
        say(f"\nasked  not covered ({counted(len(found.gaps), 'group')})", "bold")
    for gap in found.gaps[:gaps]:
        say(f"{gap.count:>5,}  " + "\n       ".join(text[:200] for text in gap.examples))
    return None


def _traffic(name: str | None, days: float | None) -> tuple[Store, float | None]:
    """The store, and how far back to read it. Of older days, only the queued answers have texts."""
    settings, store = existing_store(name)
    kept = settings.keep_texts_days
    if not kept or (days or 0) > kept:
        warn(f"passed answers keep their texts for {kept:g} days, so doubtful ones are favoured.")
    return store, (kept or None) if days is None else days


def _write(rows: Iterable[Mapping[str, Any]], out: Path | None, if_none: str) -> None:
    count = 0
    if out:
        count = write_new(out, rows)
    else:
        for row in rows:
            typer.echo(line_of(row), nl=False)
            count += 1
    if not count:
        raise InputError(if_none)
    warn(f"wrote {counted(count, 'row')}{f' to {out}' * bool(out)}.")
