"""`rag-guard calibrate`: thresholds from labels."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError
from rich.table import Table
from rich.text import Text

from rag_guard import files
from rag_guard._util.display import DASH, counted
from rag_guard.check.pipeline import Checker
from rag_guard.cli.common import (
    AsJson,
    ColumnNames,
    GateFailed,
    GuardName,
    ScorerName,
    chosen_columns,
    existing_store,
    plain_table,
    print_json,
    progress,
    say,
    settings_of,
    shown,
    stdout,
    warn,
)
from rag_guard.errors import InputError, StoreError
from rag_guard.review.calibration import labels, output
from rag_guard.review.calibration.labels import CalibrationData
from rag_guard.review.calibration.proposal import Goals, Proposal, propose, propose_by_tag
from rag_guard.review.estimates import Estimate
from rag_guard.settings import Settings
from rag_guard.store import Store
from rag_guard.store.ledger import memory_ledger

_FIGURES = {
    "false_blocks": "grounded, blocked",
    "false_flags": "grounded, flagged or blocked",
    "misses": "ungrounded, passed (misses)",
    "ungrounded_blocked": "ungrounded, blocked",
    "agreement": "agreement with the labels",
    "reviews_per_day": "reviews a day",
}
_BAR = 20

MaxFalseBlock = Annotated[
    float, typer.Option(help="The share of grounded answers that may be blocked.")
]
MaxFalseFlag = Annotated[
    float, typer.Option(help="The share of grounded answers that may be flagged or blocked.")
]


def calibrate(
    file: Annotated[
        str | None,
        typer.Argument(help="Rows with a hallucinated column. Default: the reviewed audits."),
    ] = None,
    max_false_block: MaxFalseBlock = 0.01,
    max_false_flag: MaxFalseFlag = 0.05,
    reviews_per_day: Annotated[
        int | None, typer.Option(help="What the team can review. Default: the setting.")
    ] = None,
    answers_per_day: Annotated[
        float | None, typer.Option(help="The traffic to plan for. Default: as stored.")
    ] = None,
    tag: Annotated[str | None, typer.Option(help="Calibrate this tag alone.")] = None,
    by_tag: Annotated[bool, typer.Option("--by-tag", help="Calibrate every tag.")] = False,
    days: Annotated[int, typer.Option(min=1, max=3_660, help="How far to look back.")] = 30,
    scorer: ScorerName = None,
    column: ColumnNames = None,
    image: Annotated[
        Path | None, typer.Option("--plot", help="Also draw the plot into a PNG, SVG or PDF.")
    ] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Write it to rag_guard.toml.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Apply it even if that switches blocking off.")
    ] = False,
    name: GuardName = None,
    as_json: AsJson = False,
) -> None:
    """Propose flag_at and block_at from labels, and show what they would change."""
    if tag is not None and by_tag:
        raise InputError("give either --tag or --by-tag")
    if force and not apply:
        raise InputError("--force does nothing without --apply")
    if image:
        output.check_plot_path(image)
    settings = settings_of(name)
    reviews = settings.reviews_per_day if reviews_per_day is None else reviews_per_day
    goals = goals_of(max_false_block, max_false_flag, reviews, answers_per_day)

    if file is None:
        evidence = labels.from_store(existing_store(name)[1], settings, days, scorer)
    else:
        evidence = _from_file(file, chosen_columns(column), settings, scorer, days)
    if by_tag:
        proposal = propose_by_tag(evidence, goals, settings)
    else:
        proposal = propose(evidence, goals, settings, tag)
    if image:
        output.save_plot(proposal, image)
    losses = [
        each.blocking_lost if each.tag is None else f"Tag {each.tag}: {each.blocking_lost}"
        for each in (*proposal.tags, proposal)
        if each.blocking_lost
    ]
    refused, target = apply and bool(losses) and not force, output.target(settings)
    applied = apply and not refused and output.apply(proposal, settings)

    if as_json:
        print_json({**dict(proposal), "goals": goals, "applied": applied})
    else:
        _report(proposal, goals, evidence)
        if applied:
            say(f"Written to {target}. Restart the application to use it.")
        elif not apply and any(each.block_at for each in (proposal, *proposal.tags)):
            options = "--apply --force" if losses else "--apply"
            say(f"Nothing was changed. Add {options} to write this to {target}.")
    for loss in losses if apply else ():
        warn(loss)
    if refused:
        warn(
            f"{target} is unchanged. Check the labels of the blocked answers, raise "
            "--max-false-block, or use another scorer. To write it all the same, add --force."
        )
        raise GateFailed
    if apply and not applied:
        warn(f"{target} is unchanged, since there are no thresholds to write.")
    if applied and (variables := output.overriding_variables()):
        warn(f"unset {', '.join(variables)}: variables win over {target}.")


def goals_of(blocks: float, flags: float, reviews: int, answers: float | None) -> Goals:
    try:
        return Goals(
            max_false_block=blocks,
            max_false_flag=flags,
            reviews_per_day=reviews,
            answers_per_day=answers,
        )
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"--{str(fault['loc'][0]).replace('_', '-')}: {fault['msg']}") from None


def _from_file(
    file: str, columns: dict[str, str], settings: Settings, scorer: str | None, days: int
) -> CalibrationData:
    label = columns.pop(labels.LABEL, labels.LABEL)
    rows = files.read_all(file, require=("answer", "contexts"), columns=columns)
    with closing(Checker(settings.offline(scorer), memory_ledger(settings))) as checker:
        evidence = labels.from_rows(rows, checker, label, progress("scored"))
    store = Store.of(settings)
    try:
        return labels.with_traffic(evidence, store, days) if store.exists() else evidence
    except StoreError as error:
        warn(f"no traffic is replayed, because {error}.")
        return evidence


def _report(proposal: Proposal, goals: Goals, evidence: CalibrationData) -> None:
    model = f" ({proposal.model})" if proposal.model else ""
    source = "reviewed audits" if evidence.audited else "the file"
    say(f"Scorer {proposal.scorer}{model}, on {source}")
    _note(evidence.notes)
    for each in (*proposal.tags, proposal):
        if each is proposal and proposal.tags and not proposal.labels:
            break
        scope = "Other answers" if each.tags else "All answers" if each.tag is None else "Tag "
        about = f"{counted(each.labels, 'label')}, {each.ungrounded_labels:,} ungrounded"
        say(f"\n{scope}{each.tag or ''}: {about}", "bold")
        if each.labels_needed:
            audits = " Only audits count; review with `rag-guard review` or `rag-guard queue next`."
            stdout.print(
                f"Too few labels to keep false blocks under {goals.max_false_block:.2%}: "
                f"about {each.labels_needed:,} more are needed.{audits * evidence.audited}"
            )
        elif each.block_at is not None:
            stdout.print(f"flag_at = {each.flag_at}\nblock_at = {each.block_at}", style="green")
        if each.blocking_lost:
            say(each.blocking_lost, "bold red")
        _note(each.notes[len(evidence.notes) :])
        if each.labels:
            stdout.print("", figures(each), sep="\n")
        if each.replay:
            stdout.print("", _replay(each), sep="\n")
        if each.labels and not proposal.tags:
            stdout.print("", _plot(each), sep="\n")
    stdout.print()


def _note(notes: tuple[str, ...]) -> None:
    for note in notes:
        stdout.print(shown(note, "yellow"))


def figures(proposal: Proposal) -> Table:
    columns = {"now": proposal.current} | (
        {"proposed": proposal.proposed} if proposal.proposed else {}
    )
    table = plain_table("with 95% intervals", *columns)
    for name, title in _FIGURES.items():
        table.add_row(title, *(_estimate(name, getattr(each, name)) for each in columns.values()))
    return table


def _estimate(name: str, estimate: Estimate | None) -> str:
    if estimate is None:
        return DASH
    if name == "false_blocks":
        return f"{estimate.value:.2%} (at most {estimate.high:.2%})"
    value, low, high = (format(n, ",.0f" if "per_day" in name else ".1%") for _, n in estimate)
    return f"{value} ({low.rstrip('%')}-{high})"


def _replay(proposal: Proposal) -> Table:
    assert proposal.replay
    title = f"replay of {counted(proposal.replay.answers, 'stored answer')}"
    table = plain_table(title)
    for action in proposal.replay.changes:
        table.add_column(f"would {action}", justify="right")
    for before, counts in proposal.replay.changes.items():
        table.add_row(f"was {before}", *(f"{count:,}" for count in counts.values()))
    return table


def _plot(proposal: Proposal) -> Table:
    table = plain_table("risk", "grounded at or above", "ungrounded below", "")
    points = proposal.curve[1::2]
    marks: dict[float, list[str]] = {}
    for name in ("flag_at", "block_at"):
        if (risk := getattr(proposal, name)) is not None:
            nearest = min((abs(point.risk - risk), point.risk) for point in points)[1]
            marks.setdefault(nearest, []).append(name.removesuffix("_at"))
    for point in points:
        mark = "< " + ", ".join(marks[point.risk]) if point.risk in marks else ""
        bars = _bar(point.grounded_above, "blue"), _bar(point.ungrounded_below, "red")
        table.add_row(f"{point.risk:.2f}", *bars, mark)
    return table


def _bar(estimate: Estimate | None, colour: str) -> Text:
    """Solid up to the estimate, and dotted up to the top of its interval."""
    if estimate is None:
        return Text(DASH)
    solid, whole = round(estimate.value * _BAR), round(estimate.high * _BAR)
    return Text.assemble(f"{estimate.value:6.1%} ", (("#" * solid).ljust(whole, "."), colour))
