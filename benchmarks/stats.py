"""Statistics with bootstrap intervals. Each takes one row of weights per resample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
RESAMPLES = 1000
BINS = 10


class Estimate(NamedTuple):
    """A figure and its 95% percentile interval."""

    value: float
    low: float
    high: float


def resample(sources: Sequence[str]) -> Floats:
    """How often each answer counts when whole sources are drawn. Row 0 is the data as it is."""
    names, source_of = np.unique(sources, return_inverse=True)
    n = len(names)
    counts = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), RESAMPLES)
    return np.vstack([np.ones(n), counts])[:, source_of]


def ratio(weights: Floats, part: ArrayLike, whole: ArrayLike) -> Estimate | None:
    """The sum of `part` over the sum of `whole`."""
    return estimate(weights @ np.asarray(part, float), weights @ np.asarray(whole, float))


def f1(weights: Floats, both: ArrayLike, found: ArrayLike, true: ArrayLike) -> Estimate | None:
    """F1 from each answer's counts: found and true, found, true."""
    return ratio(weights, np.multiply(both, 2.0), np.add(found, true, dtype=float))


def auc(weights: Floats, labels: ArrayLike, scores: ArrayLike) -> Estimate | None:
    """The chance that a faulty answer outranks a good one; a tie counts half."""
    return estimate(*_wins(weights, labels, scores))


def auc_gain(
    weights: Floats, labels: ArrayLike, before: ArrayLike, after: ArrayLike
) -> Estimate | None:
    """The difference of two AUCs, on the same resamples."""
    (old, pairs), (new, _) = (_wins(weights, labels, scores) for scores in (before, after))
    return estimate(new - old, pairs)


def _wins(weights: Floats, labels: ArrayLike, scores: ArrayLike) -> tuple[Floats, Floats]:
    faulty = _sum_by(scores, weights * np.asarray(labels))
    good = _sum_by(scores, weights) - faulty
    wins = faulty * (good.cumsum(axis=1) - good / 2)
    return wins.sum(axis=1), faulty.sum(axis=1) * good.sum(axis=1)


def calibration_error(weights: Floats, labels: ArrayLike, risks: ArrayLike) -> Estimate | None:
    """The mean gap between risk and the share of faults, over bins of equal width."""
    bins = np.minimum(np.floor(np.multiply(risks, BINS)), BINS - 1)
    gaps = _sum_by(bins, weights * np.subtract(risks, labels, dtype=float))
    return estimate(np.abs(gaps).sum(axis=1), weights.sum(axis=1))


def median_ratio(above: Sequence[float], below: Sequence[float]) -> Estimate | None:
    """The ratio of the medians of paired timings."""
    n = len(above)
    drawn = np.vstack([np.arange(n), np.random.default_rng(0).integers(n, size=(RESAMPLES, n))])
    return estimate(*(np.median(np.take(times, drawn), axis=1) for times in (above, below)))


def best_f1_threshold(labels: ArrayLike, scores: ArrayLike) -> float:
    """The score from which flagging gives the highest F1."""
    faulty, values = np.asarray(labels, bool), np.asarray(scores, float)
    candidates = np.unique(values)
    flagged = values >= candidates[:, None]
    halves = (flagged & faulty).sum(axis=1) / (flagged.sum(axis=1) + faulty.sum())
    return float(candidates[halves.argmax()])


def ceiling(scores: Sequence[float], share: float) -> float:
    """The lowest score that at most `share` of `scores` exceed."""
    return float(np.quantile(scores, 1 - share, method="inverted_cdf"))


def _sum_by(keys: ArrayLike, weights: Floats) -> Floats:
    """One column per distinct key, in ascending order."""
    order = np.argsort(keys)
    _, starts = np.unique(np.asarray(keys)[order], return_index=True)
    return np.add.reduceat(weights[:, order], starts, axis=1)


def estimate(above: Floats, below: Floats) -> Estimate | None:
    if not below[0]:
        return None
    values = above[below > 0] / below[below > 0]
    low, high = np.percentile(values, [2.5, 97.5])
    return Estimate(float(values[0]), float(low), float(high))
