"""Scores labelled answers, fits the combiner, and predicts each from the other conversations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rag_guard.check.pipeline import Checker
from rag_guard.review.calibration.labels import NO_RISK, WeightedAnswer
from rag_guard.review.estimates import Floats
from rag_guard.review.learning.labels import Labelled
from rag_guard.scorers.analysis import analysis_of
from rag_guard.scorers.learned.features import Observed, claims_of, observe
from rag_guard.scorers.learned.tier import Combiner, is_complete
from rag_guard.types.assessment import Claim, Grounding

FOLDS = 10
# On standardised features. The earlier tier's risk is held back least, so few labels change little.
_PENALTY, _PENALTY_ON_RISK = 20.0, 5.0
_FEWEST_CLAIMS = 10


class Example(NamedTuple):
    answer: WeightedAnswer
    """As the earlier tier decided on it."""
    measures: bool
    observed: Observed | None = None
    """`None` for an answer without claims, which has no risk."""
    faulty_claims: Sequence[bool | None] = ()
    model: str | None = None


def example(labelled: Labelled, checker: Checker) -> Example | None:
    """`None` if the tiers could not check all of it."""
    exchange, decision = labelled.request.exchange, checker.decide(labelled.request)
    answer = WeightedAnswer.of(decision, grounded=labelled.grounded, weight=labelled.weight or 1)
    measures = labelled.weight is not None
    if decision.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS):
        return Example(answer, measures)
    if not is_complete(decision):
        return None
    analysis = analysis_of(exchange)
    claims = claims_of(exchange, analysis, decision)

    def faulty(claim: Claim) -> bool | None:
        if labelled.grounded or len(claims) == 1:
            return not labelled.grounded
        on_it = [c for c in labelled.claims if c.start < claim.end and claim.start < c.end]
        return any(not each.grounded for each in on_it) if on_it else None

    observed = observe(exchange, analysis, decision)
    return Example(answer, measures, observed, list(map(faulty, claims)), decision.model)


def fit(examples: Sequence[Example], blocked_from: float) -> Combiner:
    read = [(each, each.observed) for each in examples if each.observed]
    claims = [
        (row, faulty, each.answer.weight)
        for each, observed in read
        for row, faulty in zip(observed.claims, each.faulty_claims, strict=True)
        if faulty is not None
    ]
    faults = sum(faulty for _, faulty, _ in claims)
    enough = min(faults, len(claims) - faults) >= _FEWEST_CLAIMS
    by_claim = _logistic(claims) if enough else {"risk": 1.0}
    combiner = Combiner(claim=by_claim, answer={"risk": 1}, blocked_from=blocked_from)
    answers = [(combiner.inputs(o), not e.answer.grounded, e.answer.weight) for e, o in read]
    return combiner.model_copy(update={"answer": _logistic(answers)}) if answers else combiner


def risks(combiner: Combiner, examples: Sequence[Example]) -> Floats:
    return np.array([combiner.risk(e.observed) if e.observed else NO_RISK for e in examples])


def held_out(
    examples: Sequence[Example], groups: Sequence[int], blocked_from: float, most: int | None = None
) -> Floats:
    """Each risk from a fit on other groups: on all of the other folds, or on `most` answers."""
    random = np.random.default_rng(0)
    names, group_of = np.unique(groups, return_inverse=True)
    fold_of, result = (random.permutation(len(names)) % FOLDS)[group_of], np.zeros(len(examples))
    for fold in np.unique(fold_of):
        others = random.permutation(np.flatnonzero(fold_of != fold))[:most]
        own = np.flatnonzero(fold_of == fold)
        combiner = fit([examples[index] for index in others.tolist()], blocked_from)
        result[own] = risks(combiner, [examples[index] for index in own.tolist()])
    return result


def _logistic(rows: Sequence[tuple[Mapping[str, float], bool, float]]) -> dict[str, float]:
    """Ridge regression by Newton's method. Features whose weight turns negative are dropped."""
    names = list(rows[0][0])
    values = np.array([[row[name] for name in names] for row, _, _ in rows])
    truth, weight = (np.array([row[part] for row in rows], dtype=float) for part in (1, 2))
    weight *= weight.sum() / (weight @ weight)  # Uneven weights are worth fewer labels.
    mean = np.average(values, axis=0, weights=weight)
    spread = np.sqrt(np.average((values - mean) ** 2, axis=0, weights=weight))
    # The floor keeps a feature that hardly varied from counting for much once it does.
    spread = np.maximum(spread, 0.05)
    inputs = np.column_stack([(values - mean) / spread, np.ones(len(rows))])
    penalty = np.array([*(_PENALTY_ON_RISK if n == "risk" else _PENALTY for n in names), 0.01])
    used = np.ones(len(penalty), dtype=bool)
    while True:
        found, some = np.zeros(len(penalty)), inputs[:, used]
        for _ in range(50):
            chance = (1 + np.tanh(inputs @ found / 2)) / 2
            slope = some.T @ (weight * (chance - truth)) + (penalty * found)[used]
            curve = (some.T * (weight * chance * (1 - chance))) @ some + np.diag(penalty[used])
            step = np.linalg.solve(curve, slope)
            found[used] -= step / max(1, np.abs(step).max())
            if np.abs(step).max() < 1e-8:
                break
        if found[:-1].min() >= 0:
            break
        used[:-1] &= found[:-1] >= 0
    plain = found[:-1] / spread
    weights = zip([*names, "bias"], [*plain, found[-1] - plain @ mean], strict=True)
    return {name: round(float(value), 6) for name, value in weights}
