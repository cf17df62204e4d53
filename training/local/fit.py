"""Fit how `quick` and the model are combined, and the thresholds; write `fitted.json`.

    python -m training.local.fit DATA_DIR

It uses only cases that the adapter never saw. Its five weights are too few to flatter the figures
that it prints, but the thresholds are chosen on those very cases, and `quick` has seen the public
ones.
"""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from rag_guard.scorers.local import decision, hub
from rag_guard.scorers.local.decision import Fitted, decide, in_doubt
from rag_guard.scorers.quick import QuickScorer
from rag_guard.types.assessment import Assessment, Grounding
from training import thresholds
from training.datasets import claim_label
from training.local.opinions import Notebook, Read, held_out_cases, read_cases
from training.thresholds import Scored, set_of

_SET_WEIGHTS = {
    "everyday": 3.0,
    "ragtruth qa": 1.5,
    "conversations": 1.0,
    "qafeedback": 1.0,
    "ragtruth summary": 0.7,
    "long": 0.7,
    "agents": 2.0,
}
_SKIPPED = 0.25
"""The share of claims, those that `quick` trusts most, that the model reads only if short."""


def fit_weights(reads: Sequence[Read], doubt_from: float) -> dict[str, float]:
    """The weights that best predict the labels of claims. Each set counts as in `_SET_WEIGHTS`."""
    rows, labels, sets = [], [], []
    # A set without spans does not say which claim is at fault.
    for read in (read for read in reads if set_of(read.case) in _SET_WEIGHTS):
        doubts = in_doubt(read.analysis, doubt_from)
        for index, second in read.seconds.items():
            reading = read.analysis.readings[index]
            label = claim_label(read.case, reading.claim.start, reading.claim.end)
            if label is not None:
                rows.append(decision.features(reading, second if index in doubts else None))
                labels.append(label)
                sets.append(set_of(read.case))
    names, sizes = sorted({name for row in rows for name in row}), Counter(sets)
    shares = np.array([_SET_WEIGHTS[name] / sizes[name] for name in sets])
    inputs = [[row.get(name, 0) for name in names] for row in rows]
    model = LogisticRegression(fit_intercept=False).fit(inputs, labels, shares / shares.mean())
    return dict(zip(names, model.coef_[0].round(3).tolist(), strict=True))


def assess(read: Read, fitted: Fitted) -> Assessment:
    """What the scorer would say with these weights."""
    if not read.analysis.readings:
        return read.analysis.assessment
    seconds = {index: read.seconds[index] for index in in_doubt(read.analysis, fitted.doubt_from)}
    return decide(read.case.exchange, read.analysis, seconds, fitted, QuickScorer().thresholds)


def scored(reads: Sequence[Read], fitted: Fitted) -> list[Scored]:
    found = [(read.case, assess(read, fitted)) for read in reads]
    return [Scored(case, a.risk or 0, a.grounding == Grounding.ABSTAINED) for case, a in found]


def fit(reads: Sequence[Read]) -> Fitted:
    trust = [r.analysis.readings[i].claim.risk or 0 for r in reads for i in r.seconds]
    doubt_from = round(float(np.quantile(trust, _SKIPPED)), 4)
    fitted = Fitted(
        doubt_from=doubt_from,
        weights=fit_weights(reads, doubt_from),
        # Under these, what stays as `quick` left it keeps its risk.
        thresholds=QuickScorer().thresholds,
    )
    # What stays as `quick` left it moves with the thresholds, so they are raised until they hold.
    while (cuts := thresholds.choose(scored(reads, fitted))).flag_at > fitted.thresholds.flag_at:
        fitted = fitted.model_copy(update={"thresholds": cuts})
    return fitted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/local"))
    arguments = parser.parse_args()
    reads = read_cases(held_out_cases(arguments.data_dir), Notebook(hub.pull(), arguments.work))
    fitted = fit(reads)
    decision.FITTED.write_text(fitted.model_dump_json(indent=2) + "\n")
    thresholds.report(scored(reads, fitted), fitted.thresholds)


if __name__ == "__main__":
    main()
