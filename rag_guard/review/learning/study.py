"""Compares the risks before and after learning, on held-out labels, and calibrates the new ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rag_guard.check.pipeline import Checker
from rag_guard.check.policy import Policy
from rag_guard.errors import InputError
from rag_guard.review.calibration.labels import LEVELS, CalibrationData, Mask, WeightedAnswers
from rag_guard.review.calibration.proposal import Goals, Proposal, propose
from rag_guard.review.estimates import TAIL, Estimate, Floats
from rag_guard.review.learning import fit
from rag_guard.review.learning.fit import Example
from rag_guard.review.learning.labels import FEWEST, Labelled, conversations
from rag_guard.scorers.learned import features
from rag_guard.scorers.learned.tier import NAME, STEPS, LearnedFile, LearnedTier
from rag_guard.types.assessment import Thresholds

RECALL = 0.9
ONLY_AS_BEFORE = 0.95
"""The `block_at` that no learned risk reaches, but all that the earlier tier blocks."""
_RESAMPLES = 1_000
_FEWEST_GROUPS = 20


class Study(NamedTuple):
    """The AUCs are those of the labels, and then of each resample of their conversations."""

    file: LearnedFile
    before: Floats
    after: Floats
    judge_calls: tuple[float, float]
    """Before and after, the share of answers among which `RECALL` of the faulty ones rank."""
    caught: tuple[float, float]
    """Before and after, the share of faults that are caught within `max_false_flag`."""
    proposal: Proposal

    @property
    def beyond_chance(self) -> bool:
        return interval(self.after - self.before).low > 0

    @property
    def objection(self) -> str | None:
        """Why it is not to be used. AUC also rises by answers that no threshold reaches."""
        if not self.beyond_chance:
            return "the gain is not beyond chance"
        before, after = self.caught
        return "it catches fewer faults at as many false flags" if after < before else None


def study(
    labels: Sequence[Labelled],
    examples: Sequence[Example],
    checker: Checker,
    goals: Goals,
    in_use: LearnedTier | None = None,
) -> Study:
    """A learned tier that is `in_use` is the one to beat, though it may have seen these labels."""
    groups = conversations(labels)
    measures = np.array([each.measures for each in examples], dtype=bool)
    sample = WeightedAnswers(each.answer for each in examples if each.measures)
    drawn, base = np.array(groups)[measures], checker.inline.last
    _refuse_too_few(sample, drawn, len(examples))
    if len(models := {each.model for each in examples if each.observed}) != 1:
        raise InputError(f"{base.name} gave {'risks of several models' if models else 'no risk'}")
    (model,) = models

    blocked_from = checker.policy.thresholds(base).block_at
    after = fit.held_out(examples, groups, blocked_from)[measures]
    before, decided = sample.risk, sample.decided
    if in_use and in_use.fitted.model == model:
        before = fit.risks(in_use.fitted.combiner, examples)[measures]
        now = Policy(checker.settings, [in_use, base]).thresholds(in_use)
        decided = np.maximum(sample.floor, np.searchsorted(now, before, side="right"))

    rows = zip(sample.rows, after.tolist(), decided.tolist(), strict=True)
    unseen = WeightedAnswers(row._replace(risk=risk, decided=level) for row, risk, level in rows)
    heaviest = dict.fromkeys(LEVELS.values(), float(sample.weight.max()))
    evidence = CalibrationData(NAME, None, unseen, heaviest, WeightedAnswers(()))
    # Only a random sample can bound the false blocks.
    lowest = ONLY_AS_BEFORE if any(each.chosen for each in labels) else 0
    proposal = propose(evidence, goals, checker.settings, block_within=(lowest, ONLY_AS_BEFORE))
    assert proposal.flag_at is not None and proposal.block_at is not None

    faults, steps = sample.weight * sample.bad, np.arange(1, STEPS + 1) / STEPS
    recalls = (faults[sample.risk >= step].sum() / faults.sum() for step in steps)
    equal = np.floor(1e4 * np.array([threshold(after, faults, each) for each in recalls])) / 1e4
    file = LearnedFile(
        version=features.version(),
        tiers=("quick", *(scorer.name for scorer in checker.inline.scorers)),
        model=model,
        labels=len(examples),
        combiner=fit.fit(examples, blocked_from),
        thresholds=Thresholds(proposal.flag_at, proposal.block_at),
        equal_recall=(0, *equal.clip(0).tolist()),
    )
    weights = _resampled(drawn) * sample.weight
    aucs = [_auc(weights, sample.bad, each) for each in (before, after)]
    calls = [judge_calls(each, sample.bad, sample.weight, RECALL) for each in (before, after)]
    old, new = (caught(r, sample.bad, sample.weight, goals.max_false_flag) for r in (before, after))
    return Study(file, aucs[0], aucs[1], (calls[0], calls[1]), (old, new), proposal)


def interval(values: Floats) -> Estimate:
    low, high = np.nanquantile(values, [TAIL, 1 - TAIL])
    return Estimate(value=values[0], low=low, high=high)


def threshold(risks: Floats, weights: Floats, share: float) -> float:
    """The highest risk that this share of the weight reaches."""
    order = np.argsort(-risks)
    reached = weights[order].cumsum() / weights.sum()
    return float(risks[order][np.searchsorted(reached, share - 1e-9)]) if share else 1


def judge_calls(risks: Floats, faulty: Mask, weights: Floats, recall: float) -> float:
    """The share of answers that a judge must read, riskiest first, to see that many faults."""
    return float(np.average(risks >= threshold(risks, weights * faulty, recall), weights=weights))


def caught(risks: Floats, faulty: Mask, weights: Floats, false_flags: float) -> float:
    """The share of faults that are flagged when at most that share of the good answers is."""
    highest_passed = threshold(risks, weights * ~faulty, min(false_flags + 1e-6, 1))
    return float(np.average(risks > highest_passed, weights=weights * faulty))


def _refuse_too_few(sample: WeightedAnswers, groups: Floats, labels: int) -> None:
    good, bad, count = sample.good.sum(), sample.bad.sum(), len(set(groups))
    if labels and not len(sample):
        raise InputError(
            f"too few labels on answers that passed: it takes {FEWEST}, since doubted answers "
            f"say nothing of the rest. Labels in all: {labels:,}. Review the audits or other "
            "passed answers, or set a judge as `background`."
        )
    if min(good, bad) < FEWEST or count < _FEWEST_GROUPS:
        raise InputError(
            f"too few labels: there are {good:,} grounded and {bad:,} ungrounded ones, from "
            f"{count:,} conversations. It takes {FEWEST} of each, from {_FEWEST_GROUPS}."
        )


def _resampled(groups: Floats) -> Floats:
    """How often each answer counts when whole groups are drawn. Row 0 is the data as it is."""
    names, group_of = np.unique(groups, return_inverse=True)
    count = len(names)
    drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    return np.vstack([np.ones(count), drawn])[:, group_of]


def _auc(weights: Floats, faulty: Mask, risks: Floats) -> Floats:
    """For each row of weights, the chance that a faulty answer outranks a good one."""
    order = np.argsort(risks)
    starts = np.unique(risks[order], return_index=True)[1]
    bad, good = (np.add.reduceat((weights * m)[:, order], starts, 1) for m in (faulty, ~faulty))
    wins, pairs = (bad * (good.cumsum(1) - good / 2)).sum(1), bad.sum(1) * good.sum(1)
    return np.asarray(wins / np.where(pairs > 0, pairs, np.nan))
