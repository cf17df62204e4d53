"""Turns a run into pass or fail, for CI."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from rag_guard.errors import InputError
from rag_guard.evaluation import journal
from rag_guard.evaluation.comparison import Comparison, Difference
from rag_guard.evaluation.metrics import METRICS
from rag_guard.evaluation.results import ABSTAINED, NO_CLAIMS, lower_is_better
from rag_guard.evaluation.run import Place, Run

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class Gate(NamedTuple):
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
) -> list[Gate]:
    """One gate per limit, and one per metric of a comparison with a baseline.

    Against a baseline, a metric fails if it is worse beyond noise or, given `max_drop`, if it is
    worse by more than that.
    """
    under, over = dict(fail_under or {}), dict(fail_over or {})
    check_limits(run.methods, under, over)
    allowed = (ABSTAINED, NO_CLAIMS) if allow_abstentions else ()

    def gate(title: str, name: str, passed: bool, message: str) -> Gate:
        causes = run.summary.causes[name.partition(".")[0]].most_common()
        if not allow_unscored and (causes := [each for each in causes if each[0] not in allowed]):
            listed = "; ".join(f"{count:,}: {cause}" for cause, count in causes)
            return Gate(title, False, f"{message}, and rows are unscored ({listed})")
        return Gate(title, passed, message)

    def gates() -> Iterator[Gate]:
        for sign, limits in ((">=", under), ("<=", over)):
            for name, limit in limits.items():
                mean = run.summary.estimate(name).mean
                passed = mean is not None and (mean >= limit if sign == ">=" else mean <= limit)
                message = "no row was scored" if mean is None else f"the mean is {mean:.4f}"
                yield gate(f"{name} {sign} {limit:g}", name, passed, message)
        if comparison is None:
            return
        for name in run.methods:
            title = f"{name} against {comparison.a}"
            if name in comparison.differences:
                yield gate(title, name, *_against(name, comparison.differences[name], max_drop))
            elif not comparison.left_out[name].startswith("is only"):
                yield Gate(title, False, f"it {comparison.left_out[name]}")
        if comparison.only_in_a and not allow_unscored:
            # Rows that crashed the application, and so never reached the file, look like this.
            missing = f"{comparison.only_in_a:,} of its rows are missing from this run"
            yield Gate(f"rows of {comparison.a}", False, missing)

    return list(gates())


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


def _against(name: str, change: Difference, max_drop: float | None) -> tuple[bool, str]:
    if change.difference is None:
        return False, "no row was scored in both runs"
    drop = change.difference if lower_is_better(name) else -change.difference
    passed = change.outcome != "worse" if max_drop is None else drop <= max_drop
    interval = f"{change.low:+.3f} to {change.high:+.3f}"
    return passed, f"it changed by {change.difference:+.3f} ({interval}): {change.outcome}"


def write_junit(path: Place, run: Run, gates: Sequence[Gate]) -> None:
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
    with journal.reporting(path := Path(path), "written"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_NOT_XML.sub(" ", text) + "\n", encoding="utf-8")
