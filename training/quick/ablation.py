"""What is lost without each check, on cases that the weights were not fitted on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from rag_guard.scorers.quick.signals import Weights
from training.quick.examples import Example
from training.quick.fitting import PRIORS
from training.thresholds import set_of

# Groups of sets, with the share of good answers at which the caught faults are counted.
_GROUPS = {
    "agents": (("agents", "assistants"), 0.07),
    "everyday": (("everyday", "everyday, not English"), 0.05),
    "long": (("conversations", "long"), 0.1),
    "people": (("ragtruth qa", "ragtruth summary", "qafeedback", "refchecker", "summedits"), 0.05),
}


def report(unseen: Sequence[tuple[Example, Weights]]) -> None:
    cases = [(each, weights) for each, weights in unseen if not each.abstains]
    sets = np.array([set_of(each.case) for each, _ in cases])
    bad = np.array([each.case.bad for each, _ in cases])

    def figures(risks: Sequence[float]) -> NDArray[np.float64]:
        """For each group: the mean AUC of its sets, and the faults that are caught."""
        found = []
        for names, share in _GROUPS.values():
            parts = [(bad[sets == name], np.array(risks)[sets == name]) for name in names]
            caught = sum(np.sum(r[b] > np.quantile(r[~b], 1 - share)) for b, r in parts)
            found.append((np.mean([roc_auc_score(*part) for part in parts]), caught))
        return np.array(found)

    risks = [each.risk(weights) for each, weights in cases]
    whole = figures(risks)
    print(f"{'AUC, faults caught':22}", *(f"{name:>14}" for name in _GROUPS))
    print(f"{'all checks':22}", *(f"{auc:8.3f}{caught:6.0f}" for auc, caught in whole))
    for check in PRIORS:
        without = [
            _risk_without(check, *case, risk) for case, risk in zip(cases, risks, strict=True)
        ]
        changes = figures(without) - whole
        print(f"- {check:20}", *(f"{auc:+8.3f}{caught:+6.0f}" for auc, caught in changes))


def _risk_without(check: str, example: Example, weights: Weights, risk: float) -> float:
    claims = [(span, [d for d in signals if d.check != check]) for span, signals in example.claims]
    return risk if claims == example.claims else example._replace(claims=claims).risk(weights)
