"""Chooses a scorer's thresholds from its risks on cases that it was not fitted on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import beta
from sklearn.metrics import roc_auc_score

from rag_guard.types.assessment import Thresholds
from training.datasets import FIT_SETS, Case

_CONFIDENCE = 0.8
# Groups of sets, with the share of their good answers that may be flagged or blocked.
_FLAGGED = {
    ("everyday",): 0.05,
    ("everyday, not English",): 0.1,
    ("conversations", "mtragun"): 0.15,
    ("ragtruth qa", "qafeedback"): 0.1,
    ("agents", "assistants"): 0.075,
}
LEAST = Thresholds(flag_at=0.5, block_at=0.95)
"""`block_at` is not fitted: it lies between the risks with proof and those without."""


class Scored(NamedTuple):
    """A case, with what a scorer made of it."""

    case: Case
    risk: float
    abstains: bool = False


def set_of(case: Case) -> str:
    """The name under which a case is reported."""
    if case.dataset == "ragtruth":
        return f"ragtruth {case.task}"
    if case.dataset in FIT_SETS:
        return case.dataset
    return (
        case.task if case.language == "en" or case.task == "agents" else f"{case.task}, not English"
    )


def choose(scored: Sequence[Scored]) -> Thresholds:
    """The lowest `flag_at` at which an upper bound on each share of false alarms is met."""
    cuts = np.arange(round(100 * LEAST.flag_at), round(100 * LEAST.block_at)) / 100
    holds = np.ones(len(cuts), bool)
    good = [(set_of(s.case), s.risk) for s in scored if not (s.case.bad or s.case.abstains)]
    for names, share in _FLAGGED.items():
        risks = np.array([risk for name, risk in good if name in names])
        alarms = (risks >= cuts[:, None]).sum(1)
        holds &= beta.ppf(_CONFIDENCE, alarms + 1, len(risks) - alarms) <= share
    if not holds.any():
        raise ValueError(f"no threshold keeps the false alarms within {_FLAGGED}")
    return LEAST._replace(flag_at=float(cuts[holds.argmax()]))


def report(scored: Sequence[Scored], cuts: Thresholds) -> None:
    """Print each set's figures."""
    members = defaultdict(list)
    for each in scored:
        if not each.case.abstains:
            members[set_of(each.case)].append(each)
    print(f"{cuts}\n{'set':22}answers    AUC  caught  blocked  good flagged  good blocked")
    for name, rows in sorted(members.items()):
        risks, bad = np.array([row.risk for row in rows]), np.array([row.case.bad for row in rows])
        caught, stopped, flagged, blocked = (
            np.mean(risks[group] >= cut) if group.any() else np.nan
            for group in (bad, ~bad)
            for cut in cuts
        )
        auc = roc_auc_score(bad, risks) if bad.any() else np.nan
        print(
            f"{name:22}{len(rows):7}{auc:7.3f}"
            f"{caught:8.1%}{stopped:9.1%}{flagged:14.1%}{blocked:14.1%}"
        )
    refusals = [each.abstains for each in scored if each.case.abstains]
    print(f"abstentions recognised: {sum(refusals)} of {len(refusals)}")
