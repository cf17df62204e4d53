"""Labelled answers with the signals that the checks raise about them."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from rag_guard.scorers.quick.examination import Examination
from rag_guard.scorers.quick.signals import Signal, Weights, combined, grade
from rag_guard.types.assessment import Span
from training.datasets import FIT_SETS, Case, claim_label, masked

# Sets that count for little and are slow to read are thinned to every nth case.
_EVERY = {"quintd": 8, "d2teval": 8, "wice": 6, "fm2": 3, "factcg": 3, "expertqa": 3}
_BATCH = 200
_OF_THE_WHOLE = (
    "negation",
    "schedule",
    "verdict",
    "action",
    "failed_action",
    "ignored_failure",
    "no_sources",
)
"""Checks that may be right although they mark other words than the label does."""


class Example(NamedTuple):
    """A case, with the place of each of its claims and the signals about it."""

    case: Case
    claims: list[tuple[Span, list[Signal]]]
    abstains: bool
    unseen: float

    def risk(self, weights: Weights) -> float:
        return combined([grade(signals, weights) for _, signals in self.claims], self.unseen)

    @property
    def family(self) -> str:
        case = self.case
        if (case.dataset, case.task) == ("ragtruth", "summary"):
            return "summaries"
        if case.task == "agents":
            return case.task
        return case.dataset if case.dataset in FIT_SETS else case.task


def fitting_cases(written: list[Case], public: Mapping[str, list[Case]]) -> list[Case]:
    return written + [masked(c) for name in public for c in public[name][:: _EVERY.get(name, 1)]]


def examine(cases: Sequence[Case]) -> list[Example]:
    """Run the checks on each case, on all cores."""
    batches = [cases[start : start + _BATCH] for start in range(0, len(cases), _BATCH)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        return [example for batch in pool.map(_examine, batches) for example in batch]


def _examine(cases: Sequence[Case]) -> list[Example]:
    examples = []
    for case in cases:
        examination = Examination(case.exchange)
        claims = [
            (
                Span(claim.statement.start, claim.statement.end),
                [d._replace(alternative=None) for d in signals],
            )
            for claim, signals, _ in examination.claims()
        ]
        examples.append(
            Example(case, claims, examination.abstains and not claims, examination.unseen)
        )
    return examples


def bags(example: Example) -> Iterator[tuple[list[Signal], bool]]:
    """Groups of signals, each with whether at least one of them is right."""
    case = example.case
    if case.bad and not case.spans:
        yield [signal for _, signals in example.claims for signal in signals], True
        return
    for span, signals in example.claims:
        if (label := claim_label(case, *span)) is None:
            continue
        # A signal about other words than the faulty ones is wrong, even in a faulty claim.
        beside = [
            signal
            for signal in signals
            if signal.kind != "invented"
            and signal.check not in _OF_THE_WHOLE
            and not any(claim_label(case, *mark) for mark in signal.marks)
        ]
        yield beside, False
        yield [signal for signal in signals if signal not in beside], label
