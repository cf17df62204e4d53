"""`rag-guard eval`: score a file, keep the run, and gate CI on it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from rag_guard._util.display import counted
from rag_guard.cli import rows as options
from rag_guard.cli.common import (
    BAD_INPUT,
    AsJson,
    GateFailed,
    imported,
    print_json,
    say,
    shown,
    stderr,
    stdout,
    warn,
)
from rag_guard.cli.rows import listed, pairs, progress, refuse_overwriting
from rag_guard.cli.scores import show_comparison, show_run, unscored
from rag_guard.errors import InputError
from rag_guard.files import Row

_INTERRUPTED = 130


def _gate(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Gates")


def evaluate_file(
    context: typer.Context,
    file: options.File,
    metrics: options.Metrics = None,
    k: options.TopK = None,
    scorer: options.ScorerName = None,
    judge: options.JudgeName = None,
    rubric: options.Rubrics = None,
    test_runner: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Tests the code of each answer.")
    ] = None,
    column: options.ColumnNames = None,
    by: options.By = None,
    save: Annotated[
        str | None, typer.Option(metavar="RUN", help="A name or a path. Default: the time.")
    ] = None,
    as_json: AsJson = False,
    html: options.Html = None,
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
        if metrics or k or scorer or judge or rubric or test_runner or save:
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
                columns=options.chosen_columns(column),
                save=save or engine.AUTOMATIC,
                progress=progress("scored"),
                before=before,
            )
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
        for line in unscored(run):
            warn(line)
    else:
        show_run(run, groups)
        if comparison:
            stdout.print()
            show_comparison(comparison)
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
