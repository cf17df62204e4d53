"""`rag-guard learn`: a tier that is fitted to the user's own labels."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import ExitStack, closing
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

import typer

from rag_guard import files
from rag_guard._util.display import counted
from rag_guard.check.pipeline import Checker
from rag_guard.check.registry import find_learned, is_judge
from rag_guard.cli import calibrate, common
from rag_guard.cli.common import AsJson, ColumnNames, GateFailed, GuardName, say, warn
from rag_guard.errors import ConfigError, InputError
from rag_guard.review.calibration import output
from rag_guard.review.calibration.labels import LABEL
from rag_guard.review.calibration.proposal import Goals
from rag_guard.review.estimates import Estimate
from rag_guard.review.learning import labels
from rag_guard.review.learning.fit import example
from rag_guard.review.learning.labels import Labelled
from rag_guard.review.learning.study import ONLY_AS_BEFORE, RECALL, Study, interval, study
from rag_guard.scorers.learned.tier import NAME, LearnedFile, LearnedTier
from rag_guard.settings import Settings, scorer_name
from rag_guard.store.ledger import memory_ledger

_CHOSEN = (
    "These labels were not drawn at random, so the figures may not hold for the traffic, and the "
    "learned risk will not block. Review the audits, or label `rag-guard dataset sample`."
)
_MASKED = "Stored texts are masked, so the fit has seen masks where live checks see the words."


def learn(
    file: Annotated[
        str | None,
        typer.Argument(
            help="Rows with a hallucinated column. Default: the stored labels and judge's verdicts."
        ),
    ] = None,
    scorers: Annotated[
        list[str] | None,
        typer.Option(
            "--scorer",
            help="The scorer to build on; repeat it to compare several. "
            "Default: the inline tiers before any judge.",
        ),
    ] = None,
    max_false_block: calibrate.MaxFalseBlock = 0.01,
    max_false_flag: calibrate.MaxFalseFlag = 0.05,
    answers_per_day: Annotated[
        float | None, typer.Option(help="The traffic, so that flags fit reviews_per_day.")
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=3_660, help="How far to look back.")] = 90,
    column: ColumnNames = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Save it, if the gain is beyond chance.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Apply it even if tags lose their own thresholds.")
    ] = False,
    name: GuardName = None,
    as_json: AsJson = False,
) -> None:
    """Fit the inline check to your labels, and show the gain on held-out ones."""
    if apply and len(scorers or ()) > 1:
        raise InputError("--apply takes one --scorer")
    if force and not apply:
        raise InputError("--force does nothing without --apply")
    settings, left_out = common.settings_of(name), Counter[str]()
    goals = calibrate.goals_of(
        max_false_block, max_false_flag, settings.reviews_per_day, answers_per_day
    )
    if file is None:
        found = labels.from_store(common.existing_store(name)[1], days, left_out)
    else:
        columns = common.chosen_columns(column)
        label = columns.pop(LABEL, LABEL)
        rows = files.read_all(file, require=("answer", "contexts"), columns=columns)
        found = labels.from_rows(rows, label, left_out)
    try:
        found, studies = _studies(found, scorers, settings, goals, left_out)
    except InputError as error:
        raise InputError(" ".join([f"{str(error).rstrip('.')}.", *_notes(left_out)])) from None
    first, notes = studies[0], _notes(left_out) + [_MASKED] * bool(settings.redact and not file)
    notes += [_CHOSEN] * any(each.chosen for each in found)

    wanted = apply and not first.objection
    refused = wanted and bool(settings.tag_thresholds) and not force
    saved = _save(first.file, settings) if wanted and not refused else None
    by, target = Counter(each.by for each in found), output.target(settings)
    if as_json:
        each = [_summary(one, first) for one in studies]
        about = {"labels": len(found), "labelled_by": by, "left_out": left_out, "notes": notes}
        common.print_json(
            each[0] | about | {"scorers": each, "applied": bool(saved), "file": saved}
        )
    else:
        say(f"{counted(len(found), 'label')}: {', '.join(f'{k} {n:,}' for k, n in by.items())}")
        for note in notes:
            say(note, "yellow")
        for one in studies:
            _report(one, first)
        if saved:
            undo = f"set it to {settings.learned.name}" if settings.learned else "remove it"
            say(f"Saved as {saved}. Deploy it with {target}, and restart the application.")
            say(f"The line `learned` there names it. To roll back, {undo}.")
        elif not apply and not first.objection and len(studies) == 1:
            say("Nothing was changed. Add --apply to use it.")
    if refused:
        warn(
            f"{target} is unchanged, since tag_thresholds would not hold for the learned risk. "
            "Add --force, and then run `rag-guard calibrate --by-tag` on new labels."
        )
        raise GateFailed
    if apply and not saved:
        warn(f"{target} is unchanged, since {first.objection}.")
    if saved and scorers:
        warn(f"it is used only by a guard whose inline tiers are {', '.join(first.file.tiers)}.")
    if saved and os.environ.get("RAG_GUARD_LEARNED"):
        warn(f"unset RAG_GUARD_LEARNED: variables win over {target}.")


def _studies(
    found: list[Labelled],
    scorers: list[str] | None,
    settings: Settings,
    goals: Goals,
    left_out: Counter[str],
) -> tuple[list[Labelled], list[Study]]:
    """On the same labels: those of the answers that every scorer could check."""
    inline = takewhile(
        lambda name: not name.startswith("openai:"), map(scorer_name, settings.inline)
    )
    with ExitStack() as stack:
        checkers = []
        for choice in scorers or [",".join(inline) or "quick"]:
            checker = Checker(settings.offline(choice), memory_ledger(settings))
            checkers.append(stack.enter_context(closing(checker)))
            if any(map(is_judge, checker.inline.scorers)):
                raise InputError("--scorer: a judge gives no risk; name the tiers before it")
        kept, report = [], common.progress("scored")
        for done, labelled in enumerate(found, 1):
            examples = [e for checker in checkers if (e := example(labelled, checker))]
            if len(examples) == len(checkers):
                kept.append((labelled, examples))
            else:
                left_out["a scorer gave no risk for them"] += 1
            report(done)
        found = [labelled for labelled, _ in kept]
        return found, [
            study(found, [each[n] for _, each in kept], checker, goals, _in_use(settings, checker))
            for n, checker in enumerate(checkers)
        ]


def _in_use(settings: Settings, checker: Checker) -> LearnedTier | None:
    try:
        return find_learned(settings, checker.inline.scorers)
    except ConfigError as error:  # This command is how to get a new one.
        warn(error)
        return None


def _save(fitted: LearnedFile, settings: Settings) -> Path:
    """Each fit has a file of its own, so the earlier ones remain to roll back to."""
    path = output.target(settings).with_name(f"rag_guard.{fitted.id}.json")
    with output.editing(settings) as document:
        path.write_text(fitted.model_dump_json(indent=1) + "\n", "utf-8")
        document[NAME] = path.name
        # Thresholds that were calibrated for an earlier fit are on another scale.
        for table in (document, *document.get("tag_thresholds", {}).values()):
            for chosen in (table.get("flag_at"), table.get("block_at")):
                if isinstance(chosen, dict):
                    chosen.pop(NAME, None)
    return path


def _notes(left_out: Counter[str]) -> list[str]:
    return [f"Answers left out, because {why}: {count:,}." for why, count in left_out.items()]


def _estimates(one: Study, first: Study) -> dict[str, Estimate]:
    values = {"auc_before": one.before, "auc_after": one.after, "gain": one.after - one.before}
    values |= {} if one is first else {"lead_over_first": one.after - first.after}
    return {name: interval(each) for name, each in values.items()}


def _summary(one: Study, first: Study) -> dict[str, Any]:
    summary: dict[str, Any] = {"scorer": one.file.tiers[-1], "beyond_chance": one.beyond_chance}
    for name, estimate in _estimates(one, first).items():
        summary |= {name: estimate.value, f"{name}_interval": [estimate.low, estimate.high]}
    for name, (before, after) in (("caught", one.caught), ("judge_calls", one.judge_calls)):
        summary |= {f"{name}_before": before, f"{name}_after": after}
    summary["objection"] = one.objection
    kept = ("flag_at", "block_at", "labels_needed", "current", "proposed")
    return summary | {name: getattr(one.proposal, name) for name in kept}


def _report(one: Study, first: Study) -> None:
    proposal, table = one.proposal, common.plain_table()
    say(f"\nScorer {one.file.tiers[-1]}, on held-out conversations, with 95% intervals", "bold")
    for name, each in _estimates(one, first).items():
        title = name.replace("_", " ").replace("auc", "AUC")
        table.add_row(title, f"{each.value:.3f} ({each.low:.3f} to {each.high:.3f})")
    caught = "{:.0%} before, {:.0%} after".format(*one.caught)
    table.add_row("faults caught", f"{caught}, at as many false flags")
    calls = "{:.0%} of the answers before, {:.0%} after".format(*one.judge_calls)
    table.add_row("judge calls", f"{calls}, to see {RECALL:.0%} of the faults")
    common.stdout.print(table)
    if one.objection:
        say(f"It is not worth using, since {one.objection}. More labels may help.", "yellow")
        return
    say(f"\nflag_at = {proposal.flag_at}\nblock_at = {proposal.block_at}", "green")
    if proposal.block_at == ONLY_AS_BEFORE:
        say(f"It blocks just what {one.file.tiers[-1]} blocks: these labels allow no more.")
    for note in proposal.notes:
        say(note, "yellow")
    common.stdout.print("", calibrate.figures(proposal), "", sep="\n")
