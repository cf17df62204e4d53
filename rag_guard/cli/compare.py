"""`rag-guard compare`: two runs, two files, or two variants of live traffic."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rag_guard._util.display import counted
from rag_guard.cli import rows as options
from rag_guard.cli.common import BAD_INPUT, AsJson, GuardName, existing_store, print_json, say, warn
from rag_guard.cli.rows import listed, pairs, progress, refuse_overwriting
from rag_guard.cli.scores import show_comparison, show_differences
from rag_guard.errors import InputError

if TYPE_CHECKING:
    from rag_guard.evaluation import Run


def compare(
    a: Annotated[
        str, typer.Argument(help="A saved run, a file of rows or, with --live, a variant.")
    ],
    b: Annotated[str, typer.Argument(help="The one to compare with it.")],
    live: Annotated[bool, typer.Option("--live", help="Compare variants, from the store.")] = False,
    days: options.Days = None,
    name: GuardName = None,
    pairwise: Annotated[
        bool, typer.Option("--pairwise", help="Have the judge choose between two files' answers.")
    ] = False,
    metrics: options.Metrics = None,
    k: options.TopK = None,
    scorer: options.ScorerName = None,
    judge: options.JudgeName = None,
    rubric: options.Rubrics = None,
    column: options.ColumnNames = None,
    worst: Annotated[int, typer.Option(min=0, help="How many rows that got worse to list.")] = 10,
    html: options.Html = None,
    as_json: AsJson = False,
) -> None:
    """Say how B differs from A, and whether that could be noise."""
    from rag_guard import evaluation

    scoring = {"--metrics": metrics, "--k": k, "--scorer": scorer}
    judging = {"--judge": judge, "--rubric": rubric, "--column": column}
    if live:
        _refuse({**scoring, **judging, "--pairwise": pairwise, "--html": html}, "with --live")
        return _live(a, b, days, name, as_json)
    _refuse({"--days": days, "--name": name}, "without --live")
    shared: dict[str, Any] = {"judge": judge, "rubrics": pairs(rubric, "--rubric", "NAME=TEXT")}
    shared |= {"columns": options.chosen_columns(column), "progress": progress("scored")}
    if pairwise:
        _refuse({**scoring, "--html": html}, "with --pairwise")
        if not (_is_rows(a) and _is_rows(b)):
            raise InputError("--pairwise needs two files of rows, with their questions and answers")
        return _pairwise(a, b, as_json, worst=worst, **shared)
    if not (_is_rows(a) or _is_rows(b)):
        _refuse(scoring | judging, "with two saved runs")

    def run_of(given: str) -> Run:
        if _is_rows(given):
            return evaluation.evaluate(given, listed(metrics), k=k, scorer=scorer, **shared)
        return evaluation.Run(Path(given) if Path(given).is_file() else given)

    first, second = run_of(a), run_of(b)
    refuse_overwriting([html], (a, b, first.path, second.path))
    comparison = evaluation.compare(first, second, worst=worst)
    if as_json:
        print_json(comparison.to_dict())
    else:
        show_comparison(comparison)
    if html:
        second.to_html(html, comparison=comparison)
    if first.errors or second.errors:
        warn("some rows could not be read, and are left out.")
        raise typer.Exit(BAD_INPUT)
    return None


def _is_rows(given: str) -> bool:
    from rag_guard.evaluation.journal import is_run

    return Path(given).is_file() and not is_run(Path(given))


def _refuse(given: dict[str, Any], where: str) -> None:
    for option, value in given.items():
        if value:
            raise InputError(f"{option} does nothing {where}")


def _live(a: str, b: str, days: float | None, name: str | None, as_json: bool) -> None:
    from rag_guard.evaluation.live import compare_variants

    found = compare_variants(existing_store(name)[1], a, b, days=days)
    if as_json:
        return print_json(found.to_dict())
    for side, variant in (("A", a), ("B", b)):
        users, answers = found.users[variant], found.answers[variant]
        say(f"{side} is {variant}: {counted(users, 'user')}, {counted(answers, 'answer')}.")
    show_differences(found.differences, "users")
    if found.users_in_both:
        say(f"Left out: {counted(found.users_in_both, 'user')} who got both variants.", "yellow")
    if found.answers_without_user:
        say(f"Left out: {counted(found.answers_without_user, 'answer')} with no user_id.", "yellow")
    return None


def _pairwise(a: str, b: str, as_json: bool, **arguments: Any) -> None:
    from rag_guard.evaluation import pairwise

    found = pairwise(a, b, **arguments)
    if as_json:
        return print_json(found.to_dict())
    show_differences({"wins": found.difference}, "pairs")
    counts = found.counts
    say(
        f"A won {counts['a']:,}, B won {counts['b']:,} and {counts['tie']:,} were tied. On "
        f"{counts['order']:,} more the judge changed its mind with the order; they count as ties."
    )
    for cause, count in found.unscored.items():
        say(f"Unscored: {cause} ({count:,}).", "yellow")
    if found.unpaired:
        say(f"Left out for want of a partner: {counted(found.unpaired, 'row')}.", "yellow")
    for row in found.worse:
        say(f"  B lost {row['row']}: {row['reason']}")
    return None
