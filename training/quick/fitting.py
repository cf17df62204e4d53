"""Fits each check's weights so that a claim is faulty when any doubt about it is right."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special

from rag_guard.assessment import Span
from rag_guard.scorers.quick.checks import Examination
from rag_guard.scorers.quick.doubts import Doubt
from rag_guard.text.passages import Sources
from training.datasets import Case, claim_label

Checks = dict[str, dict[str, float]]

PRIORS: Checks = tomllib.loads((Path(__file__).parent / "priors.toml").read_text("utf-8"))
PRIORS["invention_at_length"] = PRIORS["invention"]
# How much a label of each set counts. The first three are what the scorer is for, and set its
# level; each of the others is noisy or of another kind, and gets offsets of its own.
TRUST = {
    "everyday": 2.5,
    "ragtruth": 4.0,
    "summaries": 2.5,
    "qafeedback": 0.4,
    "summedits": 1.0,
    "expertqa": 0.1,
    "factcg": 0.15,
    "fm2": 0.1,
    "wice": 0.15,
    "quintd": 0.03,
    "d2teval": 0.02,
}
_OWN_LEVEL = tuple(TRUST)[3:]
_PULL = 3.0
"""How strongly a weight is drawn to its prior."""


class Example(NamedTuple):
    """A case, with the place of each of its claims and the doubts about it."""

    case: Case
    claims: list[tuple[Span, list[Doubt]]]
    abstains: bool

    @property
    def family(self) -> str:
        case = self.case
        if (case.dataset, case.task) == ("ragtruth", "summary"):
            return "summaries"
        return "everyday" if case.task == "everyday" else case.dataset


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
        examples.append(Example(case, claims, examination.abstains and not claims))
    return examples


def _bags(example: Example) -> Iterator[tuple[list[Doubt], bool]]:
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
            and doubt.check != "negation"
            and not any(claim_label(case, *mark) for mark in doubt.marks)
        ]
        yield beside, False
        yield [doubt for doubt in doubts if doubt not in beside], label


def fit(examples: Sequence[Example]) -> Checks:
    """The weights under which the labels are likeliest, near the priors and of their signs."""
    names = [(check, name) for check, weights in PRIORS.items() for name in weights]
    prior = [PRIORS[check][name] for check, name in names]
    limits = [
        (None, None) if name == "bias" or not start else (0, None) if start > 0 else (None, 0)
        for (_, name), start in zip(names, prior, strict=True)
    ]
    offsets = [(check, family) for family in _OWN_LEVEL for check in PRIORS]
    column = {name: index for index, name in enumerate(names + offsets)}
    families = list(TRUST)
    cells, bag_of, labels, family_of = [], [], [], []
    for example in examples:
        for doubts, label in _bags(example):
            for doubt in doubts:
                features = {"bias": 1, example.family: 1, **doubt.features}
                cells += [
                    (len(bag_of), column[doubt.check, name], float(value))
                    for name, value in features.items()
                    if value and (doubt.check, name) in column
                ]
                bag_of.append(len(labels))
            if doubts or label:
                labels.append(label)
                family_of.append(families.index(example.family))
    rows, columns, values = zip(*cells, strict=True)
    inputs = sparse.csr_array((values, (rows, columns)), shape=(len(bag_of), len(column)))
    bags, faulty, family = np.array(bag_of), np.array(labels), np.array(family_of)
    trust = np.array(list(TRUST.values()))[family]
    # Some faults are invisible to every check; without a leak they would inflate all weights.
    leak = np.where(family < 3, 0.01, 0.08)
    start = np.array(prior + [0] * len(offsets))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores = inputs @ weights
        hazard = leak + np.bincount(bags, np.logaddexp(0, scores), len(faulty))
        losses = np.where(faulty, -np.log(-np.expm1(-hazard)), hazard)
        slopes = trust * np.where(faulty, np.exp(-hazard) / np.expm1(-hazard), 1)
        gradient = inputs.T @ (slopes[bags] * special.expit(scores))
        away = weights - start
        return trust @ losses + _PULL / 2 * away @ away, gradient + _PULL * away

    bounds = limits + [(None, None)] * len(offsets)
    found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    checks: Checks = {check: {} for check in PRIORS}
    for (check, name), weight in zip(names, found, strict=False):
        checks[check][name] = round(float(weight), 2) + 0.0
    return checks
