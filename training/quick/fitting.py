"""Fits each check's weights so that a claim is faulty when any signal about it is right."""

from __future__ import annotations

import tomllib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse, special

from rag_guard.scorers.quick.features import validate
from rag_guard.scorers.quick.signals import Weights
from training.datasets import FIT_SETS, fold
from training.quick.examples import Example, bags
from training.thresholds import LEAST

Checks = dict[str, dict[str, float]]
Array = NDArray[np.float64]

PRIORS: Checks = tomllib.loads((Path(__file__).parent / "priors.toml").read_text("utf-8"))
PRIORS["invention_at_length"] = PRIORS["invention"]
validate(PRIORS, "priors.toml")
# How much a label of each set counts. These are what the scorer is for, and set its level.
TRUST = {"everyday": 1.5, "conversations": 1.0, "long": 1.0, "ragtruth": 4.0, "summaries": 2.5}
TRUST |= {"agents": 3.0, "mtragun": 1.0}
# Each of these is noisy or of another kind, and gets offsets of its own.
_OWN_LEVEL = {
    "subtle": 0.7,
    "qafeedback": 0.5,
    "summedits": 1.0,
    "expertqa": 0.1,
    "factcg": 0.15,
    "fm2": 0.1,
    "wice": 0.15,
    "refchecker": 0.5,
    "clapnq": 0.3,
    "jhars": 0.5,
    "qasem": 0.3,
    "ragtruth-scraps": 1.0,
    "quintd": 0.03,
    "d2teval": 0.02,
}
_MOST = {"long_passage": 1, "concludes": 1, "denies": 0.7, "chatty": 1.2, "after_refusal": 2}
_MOST |= {"continued": 2, "explained": 2.5, "non_claim": 3}
"""Bounds on the size of weights that say more of where the cases' writers put their faults."""
_FOLDS = 3
_APART = 0.55
"""How freely a weight for instructed assistants may differ from the common one."""
_PULL = 2.0
"""How strongly a weight is drawn to its prior."""


def cross_fitted(
    examples: Sequence[Example], reserve: Sequence[Example]
) -> tuple[Weights, list[tuple[Example, Weights]]]:
    """The weights from all examples, and cases each with weights that did not see it.

    Public cases are scored without their fold; the reserve stands for the written ones.
    """
    table = Table(examples)
    folds = np.array([fold(example.case.group, _FOLDS) for example in examples])
    *without, weights = (table.fit(folds != n) for n in range(_FOLDS + 1))
    return weights, [(each, weights) for each in reserve] + [
        (each, without[own])
        for each, own in zip(examples, folds, strict=True)
        if each.case.dataset in FIT_SETS
    ]


class Table:
    """The signals of some examples as rows, in bags of which at least one or none is right."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._names = [(check, name) for check, weights in PRIORS.items() for name in weights]
        shifts = [(check, f"{name} instructed") for check, name in self._names]
        offsets = [(check, family) for family in _OWN_LEVEL for check in PRIORS]
        column = {name: index for index, name in enumerate(self._names + shifts + offsets)}
        cells, bag_of, labels, owners = [], [], [], []
        for owner, example in enumerate(examples):
            for signals, label in bags(example):
                for signal in signals:
                    features = {"bias": 1, example.family: 1, **signal.features}
                    if features.get("instructed"):
                        features |= {f"{n} instructed": _apart(n) * v for n, v in features.items()}
                    cells += [
                        (len(bag_of), column[signal.check, name], float(value))
                        for name, value in features.items()
                        if value and (signal.check, name) in column
                    ]
                    bag_of.append(len(labels))
                if signals:
                    labels.append(label)
                    owners.append(owner)
        rows, columns, values = zip(*cells, strict=True)
        self._inputs = sparse.csr_array((values, (rows, columns)), (len(bag_of), len(column)))
        self._bags = np.array(bag_of)
        self._faulty, self._owners = np.array(labels), np.array(owners)
        families = [examples[owner].family for owner in owners]
        self._trust = np.array([(TRUST | _OWN_LEVEL)[family] for family in families])
        # Some faults are invisible to every check; without a leak they would inflate all weights.
        self._leak = np.array([0.01 if family in TRUST else 0.08 for family in families])

    def fit(self, used: NDArray[np.bool_]) -> Weights:
        """The weights under which the used examples' labels are likeliest."""
        found = self._weights(self._trust * used[self._owners]).tolist()
        checks: Checks = {check: {} for check in PRIORS}
        instructed: Checks = {check: {} for check in PRIORS}
        shifts = found[len(self._names) :]
        for (check, name), weight, shift in zip(self._names, found, shifts, strict=False):
            shifted = weight + _apart(name) * shift
            checks[check][name] = round(weight, 2) + 0.0
            instructed[check][name] = round(shifted * (shifted * _sign(check, name) >= 0), 2) + 0.0
        return Weights(checks, instructed, LEAST)

    def _loss(self, scores: Array, trust: Array) -> tuple[float, Array]:
        """The loss, and its slope at each signal's score."""
        hazard = self._leak + np.bincount(self._bags, np.logaddexp(0, scores), len(trust))
        losses = np.where(self._faulty, -np.log(-np.expm1(-hazard)), hazard)
        slopes = trust * np.where(self._faulty, np.exp(-hazard) / np.expm1(-hazard), 1)
        return float(trust @ losses), slopes[self._bags] * special.expit(scores)

    def _weights(self, trust: Array) -> Array:
        """Near the priors, and of their signs."""
        start = np.zeros(self._inputs.shape[1])
        start[: len(self._names)] = [PRIORS[check][name] for check, name in self._names]
        signs = [_sign(*name) for name in self._names] + [0] * (len(start) - len(self._names))
        sizes = [_MOST.get(name, np.inf) for _, name in self._names] + [np.inf] * len(start)
        bounds = [
            (0 if sign > 0 else -size, 0 if sign < 0 else size)
            for sign, size in zip(signs, sizes, strict=False)
        ]

        def loss(weights: Array) -> tuple[float, Array]:
            total, slopes = self._loss(self._inputs @ weights, trust)
            away = weights - start
            return total + _PULL / 2 * away @ away, self._inputs.T @ slopes + _PULL * away

        found: Array = optimize.minimize(
            loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-6}
        ).x
        return found


def _apart(name: str) -> float:
    return 1 if name == "bias" else _APART


def _sign(check: str, name: str) -> int:
    return 0 if name == "bias" else int(np.sign(PRIORS[check][name]))
