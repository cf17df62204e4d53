"""Fit how `quick` and the model are combined, and the thresholds; write `fitted.json`.

    python -m training.local.fit DATA_DIR

It uses only sources that the adapter never saw. The figures that it prints are cross-validated
by source, except for the thresholds, which are chosen on those very predictions. `quick` has
seen these sources, so its part in them is somewhat flattering.
"""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from rag_guard.assessment import Assessment, Thresholds
from rag_guard.scorers.local import hub, risk
from rag_guard.scorers.local.decision import decide
from rag_guard.scorers.local.doubts import in_doubt
from rag_guard.scorers.local.risk import Fitted
from rag_guard.scorers.quick import QuickScorer
from training.datasets import claim_label, fold
from training.local.opinions import Notebook, Read, held_out_cases, read_cases

Array = NDArray[np.float64]

_FOLDS = 5
_SET_WEIGHTS = {
    "everyday": 3.0,
    "ragtruth qa": 1.5,
    "qafeedback": 1.0,
    "summedits": 2.0,
    "ragtruth summary": 0.7,
    "data to text": 0.3,
    "single claims": 0.3,
}
_PENALTY = 3e-4
_SKIPPED = 0.25
"""The share of claims, those that `quick` trusts most, that the model reads only if short."""
_FLAGGED = {"everyday": 0.03, "ragtruth qa": 0.08, "qafeedback": 0.08}
"""The most good answers to flag or block: under the targets, since the samples are small."""
_BLOCKED = 0.005
_LEAST_BLOCK_AT = 0.97
"""A few hundred good answers cannot show that a lower one blocks under 1%."""


class Table:
    """The claims of the cases that the weights decide, as arrays."""

    def __init__(self, reads: Sequence[Read], doubt_from: float) -> None:
        self.reads = [read for read in reads if _is_open(read)]
        rows, owners, labels = [], [], []
        for number, read in enumerate(self.reads):
            doubts = in_doubt(read.analysis, doubt_from)
            for index, second in read.seconds.items():
                reading = read.analysis.readings[index]
                rows.append(risk.features(reading, second if index in doubts else None))
                owners.append(number)
                labels.append(claim_label(read.case, reading.claim.start, reading.claim.end))
        self.names = sorted({name for row in rows for name in row})
        self.inputs = np.array([[row.get(name, 0) for name in self.names] for row in rows])
        self.owners = np.array(owners)
        self.starts = np.flatnonzero(np.diff(self.owners, prepend=-1))
        self.faulty = np.array(labels, float)
        self.bad = np.array([read.case.bad for read in self.reads])
        sizes = Counter(read.set for read in self.reads)
        self.weights = np.array([_SET_WEIGHTS[read.set] / sizes[read.set] for read in self.reads])

    def fit(self, used: NDArray[np.bool_]) -> tuple[dict[str, float], float]:
        """The weights and `others` that best predict the labels of claims and of answers."""
        known = ~np.isnan(self.faulty)
        answers = self.weights * used / self.weights.sum()
        claims = (answers / np.bincount(self.owners))[self.owners][known]

        def loss(values: Array) -> float:
            risks = expit(self.inputs @ values[:-1]).clip(1e-6, 1 - 1e-6)
            sound = np.log1p(-risks)
            worst = np.minimum.reduceat(sound, self.starts)
            totals = -np.expm1(worst + values[-1] * (np.add.reduceat(sound, self.starts) - worst))
            surprise = answers @ _surprise(totals, self.bad)
            surprise += claims @ _surprise(risks[known], self.faulty[known])
            return float(surprise + _PENALTY * values @ values)

        bounds = [(None, None)] * len(self.names) + [(0, 1)]
        *weights, others = minimize(loss, np.zeros(len(bounds)), bounds=bounds).x.round(4).tolist()
        return dict(zip(self.names, weights, strict=True)), others


def _surprise(chances: Array, labels: NDArray[np.generic]) -> Array:
    return -np.log(np.where(labels, chances, 1 - chances).clip(1e-9))


def _is_open(read: Read) -> bool:
    """Whether the weights decide the answer: otherwise what `quick` found stands."""
    return bool(read.seconds) and not any(each.certain for each in read.analysis.readings)


def assess(read: Read, fitted: Fitted) -> Assessment:
    """What the scorer would say with these weights."""
    if not read.analysis.readings:
        return read.analysis.assessment
    seconds = {index: read.seconds[index] for index in in_doubt(read.analysis, fitted.doubt_from)}
    return decide(read.case.exchange, read.analysis, seconds, fitted, QuickScorer().thresholds)


def choose_thresholds(reads: Sequence[Read], risks: Sequence[float]) -> Thresholds:
    """The lowest thresholds that keep the false alarms within their bounds."""

    def above(names: Sequence[str], share: float, level: int) -> float:
        good = [
            (r, x) for r, x in zip(reads, risks, strict=True) if r.set in names and not r.case.bad
        ]
        acts_at = QuickScorer().thresholds[level]
        fixed = sum(
            (r.analysis.assessment.risk or 0) >= acts_at for r, _ in good if not _is_open(r)
        )
        movable = sorted((x for r, x in good if _is_open(r)), reverse=True)
        return round(movable[max(0, int(share * len(good)) - fixed)] + 0.001, 3)

    flag_at = max(above([name], share, 0) for name, share in _FLAGGED.items())
    block_at = max(above(list(_FLAGGED), _BLOCKED, 1), _LEAST_BLOCK_AT, flag_at)
    return Thresholds(flag_at, min(block_at, 0.999))


def fit(reads: Sequence[Read]) -> tuple[Fitted, list[float]]:
    """The fitted values, and each case's risk under weights that did not see its source."""
    trust = [r.analysis.readings[i].claim.risk or 0 for r in reads for i in r.seconds]
    doubt_from = round(float(np.quantile(trust, _SKIPPED)), 4)
    table = Table(reads, doubt_from)
    folds = np.array([_fold(read) for read in table.reads])
    *others, whole = (
        Fitted(
            doubt_from=doubt_from, weights=weights, others=others, thresholds=Thresholds(0.5, 0.9)
        )
        for weights, others in (table.fit(folds != left_out) for left_out in range(_FOLDS + 1))
    )

    def risks(**changes: Thresholds) -> list[float]:
        variants = [each.model_copy(update=changes) for each in others]
        return [assess(read, variants[_fold(read)]).risk or 0 for read in reads]

    thresholds = choose_thresholds(reads, risks())
    return whole.model_copy(update={"thresholds": thresholds}), risks(thresholds=thresholds)


def _fold(read: Read) -> int:
    return fold(f"{read.case.group}/combined", _FOLDS)


def report(reads: Sequence[Read], risks: Sequence[float], fitted: Fitted) -> None:
    print(
        "set | good, bad | AUC: quick, model, local | good: flagged, blocked | bad: the same | read"
    )
    for name in _SET_WEIGHTS:
        rows = [(read, x) for read, x in zip(reads, risks, strict=True) if read.set == name]
        if not rows:
            continue
        bad, local = np.array([r.case.bad for r, _ in rows]), np.array([x for _, x in rows])
        quick = [r.analysis.assessment.risk or 0 for r, _ in rows]
        model = [max((s.opinion[0] for s in r.seconds.values()), default=0) for r, _ in rows]
        read = np.mean([len(in_doubt(r.analysis, fitted.doubt_from)) for r, _ in rows])
        cells = [name, f"{sum(~bad)}, {sum(bad)}"]
        cells.append(", ".join(f"{roc_auc_score(bad, x):.3f}" for x in (quick, model, local)))
        for group in (~bad, bad):
            cells.append(", ".join(f"{np.mean(local[group] >= t):.1%}" for t in fitted.thresholds))
        print(*cells, f"{read:.1f} claims", sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/local"))
    arguments = parser.parse_args()
    reads = read_cases(held_out_cases(arguments.data_dir), Notebook(hub.pull(), arguments.work))
    fitted, risks = fit(reads)
    risk.FITTED.write_text(fitted.model_dump_json(indent=2) + "\n")
    report(reads, risks, fitted)


if __name__ == "__main__":
    main()
