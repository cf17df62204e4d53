"""Labelled answers with the doubts that the checks raise about them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rag_guard.assessment import Span
from rag_guard.scorers.quick.checks import Examination
from rag_guard.scorers.quick.doubts import Doubt, Weights, combined
from rag_guard.text.passages import Sources
from training.datasets import FIT_SETS, Case, claim_label

_OF_THE_WHOLE = ("negation", "schedule", "verdict")
"""Checks that may be right although they mark other words than the label does."""


class Example(NamedTuple):
    """A case, with the place of each of its claims and the doubts about it."""

    case: Case
    claims: list[tuple[Span, list[Doubt]]]
    abstains: bool
    unseen: float

    def risk(self, weights: Weights) -> float:
        sound = (math.prod(1 - weights.risk(d) for d in doubts) for _, doubts in self.claims)
        return combined((1 - chance for chance in sound), self.unseen)

    @property
    def family(self) -> str:
        case = self.case
        if (case.dataset, case.task) == ("ragtruth", "summary"):
            return "summaries"
        return case.dataset if case.dataset in FIT_SETS else case.task


def examine(cases: Sequence[Case]) -> list[Example]:
    """Run the checks on each case."""
    passages, examples = Sources(), []
    for case in cases:
        examination = Examination(case.exchange, passages)
        claims = [
            (
                Span(claim.statement.start, claim.statement.end),
                [d._replace(rival=None) for d in doubts],
            )
            for claim, doubts, _ in examination.claims()
        ]
        examples.append(
            Example(case, claims, examination.abstains and not claims, examination.unseen)
        )
    return examples


def bags(example: Example) -> Iterator[tuple[list[Doubt], bool]]:
    """Groups of doubts, each with whether at least one of them is right."""
    case = example.case
    if case.bad and not case.spans:
        yield [doubt for _, doubts in example.claims for doubt in doubts], True
        return
    for span, doubts in example.claims:
        if (label := claim_label(case, *span)) is None:
            continue
        # A doubt about other words than the faulty ones is wrong, even in a faulty claim.
        beside = [
            doubt
            for doubt in doubts
            if doubt.kind != "invented"
            and doubt.check not in _OF_THE_WHOLE
            and not any(claim_label(case, *mark) for mark in doubt.marks)
        ]
        yield beside, False
        yield [doubt for doubt in doubts if doubt not in beside], label
