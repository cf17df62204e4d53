"""Fit how the scorer `hf:` weighs an entailment model, on answers that are not in English."""

from __future__ import annotations

import argparse
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.stats import beta
from sklearn.metrics import roc_auc_score

from benchmarks.languages import MODEL
from rag_guard.scorers.hf import decision
from rag_guard.scorers.hf.belief import Belief
from rag_guard.scorers.hf.checkpoint import Checkpoint
from rag_guard.scorers.hf.decision import EntailmentWeights
from rag_guard.scorers.hf.network import Network
from rag_guard.scorers.hf.pairs import read_pairs
from rag_guard.scorers.hf.windows import firm_sources
from rag_guard.scorers.quick import Analysis, ClaimRisk, QuickScorer
from rag_guard.scorers.quick.signals import TRANSLATED
from rag_guard.types.assessment import ClaimStatus, Grounding
from training import written
from training.datasets import Case, claim_label, load_fit

_WRITTEN = 200
_FLAGGED, _CONFIDENCE = 0.1, 0.8
"""As `thresholds.py` has them for everyday answers that are not in English."""
_AS_QUICK = {"bias": 0.0, "quick": 1.0}
"""`quick` was fitted on these cases, so free weights would trust it, and raise its risks."""


class Read(NamedTuple):
    case: Case
    analysis: Analysis
    beliefs: Mapping[int, Belief]


def read(case: Case, analysis: Analysis, network: Network) -> Read:
    indexes, sources = decision.open_claims(analysis), firm_sources(case.exchange)
    beliefs = read_pairs(network, case.exchange, analysis, indexes, sources)
    return Read(case, analysis, decision.tempered(beliefs, case.exchange, detects=False))


def as_translated(analysis: Analysis) -> Analysis:
    """Without what `quick` made of the open claims, as if the sources were in another language."""
    blank = {"status": ClaimStatus.UNDECIDED, "reason": TRANSLATED, "risk": 0, "evidence": ()}
    readings = tuple(
        r if r.final else r._replace(claim=r.claim.model_copy(update=blank), grade=ClaimRisk(0))
        for r in analysis.readings
    )
    risk = max((each.grade.risk for each in readings), default=None)
    assessment = analysis.assessment.model_copy(update={"risk": risk})
    return analysis._replace(readings=readings, assessment=assessment)


def fit(reads: Sequence[Read], fixed: dict[str, float], *, translated: bool) -> dict[str, float]:
    """The likeliest weights, besides those that are `fixed`."""
    names = [name for name in ("bias", "model", "contradicted") if name not in fixed]
    rows, offsets, signs = [], [], []
    for case, analysis, beliefs in reads:
        for index, belief in beliefs.items():
            reading = analysis.readings[index]
            label = claim_label(case, reading.claim.start, reading.claim.end)
            if label is not None and decision.is_translated(reading) == translated:
                found = decision.features(reading, belief)
                rows.append([found[name] for name in names])
                offsets.append(sum(weight * found[name] for name, weight in fixed.items()))
                signs.append(1 if label else -1)

    def loss(weights: np.ndarray) -> float:
        return np.logaddexp(0, -np.multiply(signs, np.dot(rows, weights) + offsets)).sum()

    best = minimize(loss, np.zeros(len(names))).x
    return fixed | {name: round(float(x), 2) for name, x in zip(names, best, strict=True)}


def risks(reads: Sequence[Read], weights: EntailmentWeights) -> np.ndarray:
    flag_at = QuickScorer().thresholds.flag_at
    return np.array(
        [decision.decide(r.analysis, r.beliefs, weights, flag_at).risk or 0 for r in reads]
    )


def within_limit(reads: Sequence[Read], weights: EntailmentWeights) -> bool:
    good = [each for each in reads if not each.case.bad]
    alarms = np.sum(risks(good, weights) >= QuickScorer().thresholds.flag_at)
    return bool(beta.ppf(_CONFIDENCE, alarms + 1, len(good) - alarms) <= _FLAGGED)


def report(name: str, reads: Sequence[Read], weights: EntailmentWeights) -> None:
    bad, flag_at = np.array([each.case.bad for each in reads]), QuickScorer().thresholds.flag_at
    before = [each._replace(beliefs={}) for each in reads]
    for scorer, found in (("quick", risks(before, weights)), ("hf", risks(reads, weights))):
        caught, flagged = (np.sum(found[group] >= flag_at) for group in (bad, ~bad))
        print(
            f"{name:12}{scorer:6} AUC {roc_auc_score(bad, found):.3f}, caught {caught} of "
            f"{bad.sum()}, flagged {flagged} of {(~bad).sum()} good answers"
        )
    found = (decision.decide(each.analysis, each.beliefs, weights, flag_at) for each in reads)
    supported = np.array([each.grounding == Grounding.SUPPORTED for each in found])
    print(f"{'':18} called supported: {sum(supported[bad])} faulty, {sum(supported[~bad])} good")


def main() -> None:
    parser = argparse.ArgumentParser("python -m training.hf", description=__doc__)
    parser.add_argument("data_dir", type=Path)
    data_dir = parser.parse_args().data_dir
    network, quick = Network(Checkpoint(MODEL)), QuickScorer()
    cases = [c for c in written.load_written() if c.dataset.startswith("languages")]
    cases = [case for case in cases if not case.abstains]
    random.Random(0).shuffle(cases)
    everyday = [read(case, quick.analyse(case.exchange), network) for case in cases[:_WRITTEN]]
    across = [read(case, as_translated(analysis), network) for case, analysis, _ in everyday]
    assistants = [
        read(case, quick.analyse(case.exchange), network)
        for case in load_fit(data_dir, "assistants")
        if case.language != "en"
    ]
    reads = [*everyday, *across, *assistants]
    weights = EntailmentWeights(
        joined=fit(reads, _AS_QUICK, translated=False), alone=fit(reads, {}, translated=True)
    )
    # The thresholds are those of `quick`, so it is the bias that gives way.
    for chosen, members in ((weights.joined, everyday), (weights.alone, across)):
        while not within_limit(members, weights):
            chosen["bias"] = round(chosen["bias"] - 0.05, 2)
            if chosen["bias"] < -10:
                raise SystemExit(f"no bias keeps the false alarms within {_FLAGGED:.0%}")
    decision.FITTED.write_text(weights.model_dump_json(indent=1) + "\n", "utf-8")
    for name, members in (("everyday", everyday), ("across", across), ("assistants", assistants)):
        report(name, members, weights)


if __name__ == "__main__":
    main()
