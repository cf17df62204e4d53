"""Turns a run into pass or fail, for CI."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from rag_guard.errors import InputError
from rag_guard.evaluation.comparison import Comparison, Difference
from rag_guard.evaluation.metrics import METRICS
from rag_guard.evaluation.results import ANSWERED, COVERAGE, DECLINED, UNDECIDED, lower_is_better
from rag_guard.evaluation.run import Run, RunPath
from rag_guard.files.writer import writing

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_TOO_LITTLE = "the scorer decided too little to tell"
_DECIDE_MORE = "; use a deeper --scorer, or see --allow-undecided"


class GateResult(NamedTuple):
    name: str
    passed: bool
    message: str


def check_gates(
    run: Run,
    *,
    fail_under: Mapping[str, float] | None = None,
    fail_over: Mapping[str, float] | None = None,
    comparison: Comparison | None = None,
    max_drop: float | None = None,
    allow_unscored: bool = False,
    allow_abstentions: bool = False,
    allow_undecided: bool = False,
) -> list[GateResult]:
    """One gate per limit, and one per metric of a comparison with a baseline.

    Unscored rows fail a gate. Abstentions do so only if they may hide something: if the limit would
    be missed had they all scored the worst, or if there are more of them than in the baseline.
    Against a baseline, a metric fails if it is worse beyond noise or, given `max_drop`, if it is
    worse by more than that. A gate also fails if it would, were the undecided claims faults.
    """
    under, over = dict(fail_under or {}), dict(fail_over or {})
    check_limits(run.methods, under, over)
    allow_abstentions |= allow_unscored

    def gate(title: str, name: str, passed: bool, message: str) -> GateResult:
        causes = [] if allow_unscored else _causes(run, name).most_common()
        failed = (f"{n:,}: {cause}" for cause, n in causes if cause not in (*DECLINED, UNDECIDED))
        if listed := "; ".join(failed):
            message += f", and rows are unscored ({listed}); see --allow-unscored"
        return GateResult(title, passed and not listed, message)

    def gates() -> Iterator[GateResult]:
        for sign, limits in ((">=", under), ("<=", over)):
            for name, limit in limits.items():
                found = _within(run, name, limit, allow_abstentions, allow_undecided)
                yield gate(f"{name} {sign} {limit:g}", name, *found)
        if comparison is None:
            return
        for name in (*run.methods, ANSWERED):
            title, cause = f"{name} against {comparison.a}", comparison.left_out.get(name)
            if cause and not cause.startswith("is only"):
                yield GateResult(title, False, f"it {cause}")
            elif name in comparison.differences and not (name == ANSWERED and allow_abstentions):
                yield gate(title, name, *_against(run, name, comparison, max_drop, allow_undecided))
        if comparison.only_in_a and not allow_unscored:
            # Rows that crashed the application, and so never reached the file, look like this.
            missing = f"{comparison.only_in_a:,} of its rows are missing from this run"
            yield GateResult(f"rows of {comparison.a}", False, missing)

    return list(gates())


def _causes(run: Run, name: str) -> Counter[str]:
    """Why rows are unscored. A part can be missing where its metric has a score."""
    metric = name.partition(".")[0]
    if metric not in run.methods:
        return Counter()
    lacking = run.summary.estimate(name).unscored - run.summary.estimate(metric).unscored
    return run.summary.causes[metric] + Counter({"the part was not measured": lacking})


def _within(
    run: Run, name: str, limit: float, allow_abstentions: bool, allow_undecided: bool
) -> tuple[bool, str]:
    mean, _, _, rows, _ = run.summary.estimate(name)
    if mean is None:
        return False, _none_scored(run, name, "no row was scored")
    worst = float(lower_is_better(name))

    def holds(value: float) -> bool:
        return value <= limit if worst else value >= limit

    message = f"the mean is {mean:.4f}{_coverage(run, name)}"
    if name == "faithfulness" and (faulty := run.summary.faulty):
        # Among many claims, a fault in every answer hardly moves this mean.
        message += f", with an unsupported claim in {faulty:,} of {len(run):,} answers"
    if not holds(mean):
        return False, message
    caveat = ""
    if unsure := run.summary.at_worst.get(name):
        if not holds(unsure.mean):
            caveat = f", but {_TOO_LITTLE}: it could be {unsure.mean:.4f}"
            if not allow_undecided:
                return False, message + caveat + _DECIDE_MORE
        elif not allow_undecided:
            mean, rows = unsure.mean, int(unsure.count)
    declined = sum(_causes(run, name)[cause] for cause in DECLINED)
    at_worst = round((mean * rows + worst * declined) / (rows + declined), 10)
    if declined and not holds(at_worst) and not allow_abstentions:
        return False, (
            f"{message}, but {declined:,} of {len(run):,} rows abstain or claim nothing, so it "
            f"could be {at_worst:.4f}; see --allow-abstentions"
        )
    return True, message + caveat


def _coverage(run: Run, name: str) -> str:
    mean = run.summary.estimate(COVERAGE[name]).mean if name in COVERAGE else None
    return "" if mean is None else f" at a coverage of {mean:.2f}"


def _none_scored(run: Run, name: str, message: str) -> str:
    undecided = _causes(run, name)[UNDECIDED]
    return f"{message}: {_TOO_LITTLE}; use a deeper --scorer" if undecided else message


def check_limits(
    metrics: Collection[str], under: Mapping[str, float], over: Mapping[str, float]
) -> None:
    """Raise `InputError` for a limit that could never do its job."""
    for limits, wrong_way, other in ((under, True, "over"), (over, False, "under")):
        for name, limit in limits.items():
            metric, _, part = name.partition(".")
            parts = METRICS[metric].parts if metric in METRICS else ()
            if metric not in metrics or (part and part not in parts):
                raise InputError(f"a gate names {name!r}, but the run has {', '.join(metrics)}")
            if not 0 <= limit <= 1:
                raise InputError(f"the limit for {name} must be between 0 and 1")
            if lower_is_better(name) == wrong_way:
                better = "lower" if wrong_way else "higher"
                raise InputError(f"{better} is better for {name}: use --fail-{other}")


def _against(
    run: Run, name: str, comparison: Comparison, max_drop: float | None, allow_undecided: bool
) -> tuple[bool, str]:
    def holds(change: Difference) -> bool:
        drop = (change.difference or 0) * (1 if lower_is_better(name) else -1)
        return change.outcome != "worse" if max_drop is None else drop <= max_drop

    change, at_worst = comparison.differences[name], comparison.at_worst.get(name)
    if change.difference is None:
        return False, _none_scored(run, name, "no row was scored in both runs")
    interval = f"{change.low:+.3f} to {change.high:+.3f}"
    message = f"it changed by {change.difference:+.3f} ({interval}){_coverage(run, name)}"
    if holds(change) and at_worst and not holds(at_worst):
        message += f", but {_TOO_LITTLE}: the change could be {at_worst.difference:+.3f}"
        return allow_undecided, message + _DECIDE_MORE * (not allow_undecided)
    return holds(change), f"{message}: {change.outcome}"


def write_junit(path: RunPath, run: Run, gates: Sequence[GateResult]) -> None:
    """One test case per gate. A failure lists the worst rows."""
    counts = {"tests": str(len(gates)), "failures": str(sum(not g.passed for g in gates))}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="rag-guard", errors="0")
    rows = "\n".join(f"{r.name}: {r.diagnosis}. {'; '.join(r.reasons)}" for r in run.worst())
    for gate in gates:
        case = ElementTree.SubElement(suite, "testcase", classname="rag-guard", name=gate.name)
        if gate.passed:
            ElementTree.SubElement(case, "system-out").text = gate.message
        else:
            ElementTree.SubElement(case, "failure", message=gate.message).text = rows
    text = ElementTree.tostring(root, encoding="unicode")
    with writing(Path(path)) as file:
        file.write(_NOT_XML.sub(" ", text) + "\n")
