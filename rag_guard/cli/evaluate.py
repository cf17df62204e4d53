"""`rag-guard eval` scores a file and gates CI on it. `rag-guard compare` weighs two versions."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from rag_guard._util.display import counted, figure
from rag_guard.cli import common
from rag_guard.cli.common import (
    BAD_INPUT,
    AsJson,
    GateFailed,
    GuardName,
    existing_store,
    imported,
    listed,
    pairs,
    print_json,
    progress,
    refuse_overwriting,
    say,
    shown,
    stderr,
    stdout,
    warn,
)
from rag_guard.errors import BatchPending, InputError
from rag_guard.files import Row

if TYPE_CHECKING:
    from rag_guard.evaluation.comparison import Comparison, Difference
    from rag_guard.evaluation.results import Mean
    from rag_guard.evaluation.run import Run

_AWAITS_BATCH, _INTERRUPTED = 4, 130
_STYLES = {"better": "green", "worse": "bold red"}
_GROUPS = 30


def _gate(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Gates")


def evaluate_file(
    context: typer.Context,
    file: common.File,
    metrics: common.Metrics = None,
    k: common.TopK = None,
    scorer: common.ScorerName = None,
    judge: common.JudgeName = None,
    rubric: common.Rubrics = None,
    test_runner: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Tests the code of each answer.")
    ] = None,
    column: common.ColumnNames = None,
    by: common.By = None,
    save: Annotated[
        str | None, typer.Option(metavar="RUN", help="A name or a path. Default: the time.")
    ] = None,
    as_json: AsJson = False,
    html: common.Html = None,
    write_batch: Annotated[
        Path | None, typer.Option(help="Write the judge's calls to a new OpenAI batch file.")
    ] = None,
    read_batch: Annotated[
        list[Path] | None, typer.Option(help="Take the judge's replies from a batch's output.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(help="Write each row's scores.")] = None,
    fail_under: Annotated[list[str] | None, _gate("Fail below a mean.", "METRIC=LIMIT")] = None,
    fail_over: Annotated[list[str] | None, _gate("Fail above a mean.", "METRIC=LIMIT")] = None,
    baseline: Annotated[str | None, _gate("Fail if worse than this, beyond noise.", "RUN")] = None,
    max_drop: Annotated[float | None, _gate("Instead, fail if worse by more than this.")] = None,
    allow_unscored: Annotated[
        bool, typer.Option("--allow-unscored", help="Gate on the scored rows alone.")
    ] = False,
    allow_abstentions: Annotated[
        bool, typer.Option("--allow-abstentions", help="Allow any number of abstentions.")
    ] = False,
    allow_undecided: Annotated[
        bool, typer.Option("--allow-undecided", help="Gate on the decided claims alone.")
    ] = False,
    junit: Annotated[Path | None, _gate("Write the gates as JUnit XML.")] = None,
) -> None:
    """Score a file's answers and retrievals. Given a saved run, report on it again."""
    from rag_guard.evaluation import Run, check_gates, compare, engine, gates, journal
    from rag_guard.evaluation.run import no_such_column

    unwritten = [path for path in (html, csv, junit) if path]
    context.call_on_close(lambda: _warn_of_stale(unwritten))
    under, over, groups = _limits(fail_under, "under"), _limits(fail_over, "over"), listed(by)
    if max_drop is not None and not (baseline and 0 <= max_drop <= 1):
        raise InputError("--max-drop needs --baseline, and a number between 0 and 1")
    earlier = Run(baseline) if baseline else None
    outputs = (html, csv, junit, journal.path_of(save) if save else None)
    refuse_overwriting(outputs, (file, earlier.path if earlier else None))
    rubrics = pairs(rubric, "--rubric", "NAME=TEXT")

    def before(chosen: Sequence[str], first: Sequence[Row]) -> None:
        gates.check_limits(chosen, under, over)
        for name in groups:
            if len(first) < engine.FIRST_ROWS and not any(row.has(name) for row in first):
                raise no_such_column(name, list({n: None for row in first for n in row.columns}))

    names = listed(metrics)
    if journal.is_run(saved := Path(file) if Path(file).exists() else journal.path_of(file)):
        if (
            metrics
            or k
            or scorer
            or judge
            or rubric
            or test_runner
            or save
            or write_batch
            or read_batch
        ):
            raise InputError(f"{file} is a saved run; to score again, give the file of rows")
        run = Run(saved)
    else:
        if earlier and not names:
            names = list(earlier.methods)
            rubrics = earlier.about["settings"].get("rubrics", {}) | rubrics
            k = k or earlier.about["settings"].get("k")
        try:
            run = engine.evaluate(
                file,
                names,
                k=k,
                scorer=scorer,
                judge=judge,
                rubrics=rubrics,
                test_runner=_function(test_runner) if test_runner else None,
                columns=common.chosen_columns(column),
                save=save or engine.AUTOMATIC,
                progress=progress("scored"),
                before=before,
                write_batch=write_batch,
                read_batch=read_batch or (),
            )
        except BatchPending as pending:
            warn(pending)
            raise typer.Exit(_AWAITS_BATCH) from None
        except KeyboardInterrupt:
            warn("interrupted; the same command goes on from here.")
            raise typer.Exit(_INTERRUPTED) from None
        resumed = f", {run.resumed:,} of them from before an interruption" * bool(run.resumed)
        place = save or run.name
        stderr.print(shown(f"Saved {counted(len(run), 'row')}{resumed} as {place}"), soft_wrap=True)

    comparison = compare(earlier, run, worst=10) if earlier else None
    results = check_gates(
        run,
        fail_under=under,
        fail_over=over,
        comparison=comparison,
        max_drop=max_drop,
        allow_unscored=allow_unscored,
        allow_abstentions=allow_abstentions,
        allow_undecided=allow_undecided,
    )
    if as_json:
        gated = {"gates": [gate._asdict() for gate in results], "run": str(run.path)}
        print_json(run.to_dict(groups) | gated | {"baseline": comparison and comparison.to_dict()})
        for line in _unscored(run):
            warn(line)
    else:
        _show_run(run, groups)
        if comparison:
            stdout.print()
            _show_comparison(comparison)
    for number, gate in enumerate(results):
        line = f"{'passed' if gate.passed else 'FAILED'}: {gate.name}: {gate.message}"
        if not as_json:
            say("\n" * (not number) + line, "green" if gate.passed else "bold red")
        elif not gate.passed:
            warn(line)
    if html:
        run.to_html(html, by=groups, comparison=comparison, gates=results)
        unwritten.remove(html)
    if csv:
        run.to_csv(csv)
        unwritten.remove(csv)
    if junit:
        gates.write_junit(junit, run, results)
        unwritten.remove(junit)
    if run.errors:
        warn("some rows could not be read, and are unscored.")
        raise typer.Exit(BAD_INPUT)
    if not all(gate.passed for gate in results):
        raise GateFailed


def _warn_of_stale(reports: Sequence[Path]) -> None:
    for path in filter(os.path.isfile, reports):
        warn(f"{path} was not written; the file that is there is not of this run.")


def _limits(given: list[str] | None, side: str) -> dict[str, float]:
    option, form = f"--fail-{side}", "METRIC=LIMIT, such as faithfulness=0.8"
    try:
        return {name: float(limit) for name, limit in pairs(listed(given), option, form).items()}
    except ValueError:
        raise typer.BadParameter(f"write it as {form}", param_hint=option) from None


def _function(name: str) -> Any:
    if not callable(found := imported("--test-runner", name)):
        raise InputError(f"--test-runner: {name} is not a function; write MODULE:FUNCTION")
    return found


def compare_versions(
    a: Annotated[
        str, typer.Argument(help="A saved run, a file of rows or, with --live, a variant.")
    ],
    b: Annotated[str, typer.Argument(help="The one to compare with it.")],
    live: Annotated[bool, typer.Option("--live", help="Compare variants, from the store.")] = False,
    days: common.Days = None,
    name: GuardName = None,
    pairwise: Annotated[
        bool, typer.Option("--pairwise", help="Have the judge choose between two files' answers.")
    ] = False,
    metrics: common.Metrics = None,
    k: common.TopK = None,
    scorer: common.ScorerName = None,
    judge: common.JudgeName = None,
    rubric: common.Rubrics = None,
    column: common.ColumnNames = None,
    worst: Annotated[int, typer.Option(min=0, help="How many rows that got worse to list.")] = 10,
    html: common.Html = None,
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
    shared |= {"columns": common.chosen_columns(column), "progress": progress("scored")}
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
        _show_comparison(comparison)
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
    from rag_guard.evaluation.comparison import compare_variants

    found = compare_variants(existing_store(name)[1], a, b, days=days)
    if as_json:
        return print_json(found.to_dict())
    for side, variant in (("A", a), ("B", b)):
        users, answers = found.users[variant], found.answers[variant]
        say(f"{side} is {variant}: {counted(users, 'user')}, {counted(answers, 'answer')}.")
    _show_differences(found.differences, "users")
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
    _show_differences({"wins": found.difference}, "pairs")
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


def _unscored(run: Run) -> list[str]:
    """Why rows have no score, said once for the metrics that share their causes."""
    from rag_guard.evaluation.results import UNDECIDED

    metrics: dict[str, list[str]] = {}
    for name, causes in run.summary.causes.items():
        if causes:
            metrics.setdefault(_listed(causes.most_common()), []).append(name)
    lines = [f"Unscored on {', '.join(names)}: {causes}." for causes, names in metrics.items()]
    if any(not run[n].scored and UNDECIDED not in why for n, why in run.summary.causes.items()):
        lines.append("If a field is in a column of another name, give --column FIELD=NAME.")
    return lines


def _show_run(run: Run, by: Sequence[str]) -> None:
    from rag_guard.evaluation.results import ADVICE

    summary = run.summary
    _table(
        ("metric", ">mean", "95% interval", ">scored", ">unscored", "method"),
        (
            (name, *_mean(mean), f"{mean.unscored:,}", run.methods.get(name, ""))
            for name, mean in summary.every.items()
        ),
    )
    if summary.undecided:
        say(
            f"Answers with undecided claims: {summary.undecided:,}. faithfulness and "
            "hallucination_rate count decided claims alone, and coverage is the share of those.",
            "yellow",
        )
    for line in _unscored(run):
        say(line, "yellow")
    for column in by:
        groups = list(run.by(column).items())
        stdout.print()
        _table(
            (column, "metric", ">mean", "95% interval", ">scored"),
            (
                ("" if n else value[:40], name, *_mean(mean))
                for value, group in groups[:_GROUPS]
                for n, (name, mean) in enumerate(group.metrics.items())
            ),
        )
        if len(groups) > _GROUPS:
            say(f"--json has the other {counted(len(groups) - _GROUPS, 'group')}.")
    if summary.faults:
        say(f"\nUnsupported claims by kind: {_listed(summary.faults.most_common())}.")
    if summary.diagnoses:
        say("\nWhat to fix", "bold")
        for name, rows in summary.diagnoses.most_common():
            say(f"  {name}, {counted(rows, 'row')}. {ADVICE.get(name, '')}")
        say("\nThe worst rows", "bold")
        for result in run.worst(5):
            about = next(iter(result.reasons), result.question or "")
            say(f"  {result.name} ({result.diagnosis}): {_line(about)}")


def _show_differences(differences: Mapping[str, Difference], unit: str) -> None:
    _table(
        ("metric", ">A", ">B", ">B - A", "95% interval", f">{unit}", "B is"),
        (
            (
                name,
                figure(d.a),
                figure(d.b),
                figure(d.difference, "+"),
                _range(d.low, d.high, "+"),
                f"{d.units:,}",
                Text(d.outcome, _STYLES.get(d.outcome, "")),
            )
            for name, d in differences.items()
        ),
    )
    if any(d.outcome == "could be noise" for d in differences.values()):
        say(f"Where the interval holds 0, these {unit} do not show which is better.", "dim")


def _show_comparison(comparison: Comparison) -> None:
    say(f"A is {comparison.a} and B is {comparison.b}: {counted(comparison.pairs, 'row')} in both.")
    _show_differences(comparison.differences, "pairs")
    if comparison.only_in_a or comparison.only_in_b:
        alone = f"{comparison.only_in_a:,} of A and {comparison.only_in_b:,} of B"
        say(f"Left out for want of a partner: {alone}.", "yellow")
    for name, cause in comparison.left_out.items():
        say(f"{name} is not compared: it {cause}.", "yellow")
    for name, rows in comparison.lost.items():
        say(f"{name} leaves out {counted(rows, 'row')} that A scored and B did not.", "yellow")
    for caution in comparison.cautions:
        say(caution, "yellow")
    if comparison.worse:
        more = comparison.worse_rows > len(comparison.worse)
        say(f"\n{counted(comparison.worse_rows, 'row')} got worse{'; the worst' * more}:", "bold")
    for row in comparison.worse:
        say(f"  {row.result.name}: {_line(row.result.question or '')}")
        changes = (
            f"{name} {a:.2f} -> {'unscored' if b is None else format(b, '.2f')}"
            for name, (a, b) in row.changes.items()
        )
        say(f"    {', '.join(changes)}", "dim")


def _table(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """A heading that starts with ">" is for figures. A narrow terminal cuts nothing off."""
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(shown(name.lstrip(">")), justify="right" if name[0] == ">" else "left")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else shown(cell) for cell in row))
    for line in stdout.render_lines(table, stdout.options.update_width(1000), pad=False):
        text = Text.assemble(*((piece.text, piece.style or "") for piece in line))
        text.rstrip()
        stdout.print(text, soft_wrap=True)


def _mean(mean: Mean) -> tuple[str, str, str]:
    return figure(mean.mean), _range(mean.low, mean.high), f"{mean.scored:,}"


def _range(low: float | None, high: float | None, sign: str = "") -> str:
    return "" if low is None else f"{figure(low, sign)} to {figure(high, sign)}"


def _listed(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts)


def _line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 150 else line[:149] + "…"
