"""Means and differences with 95% intervals, for scores between 0 and 1, and their quantiles.

Scores pile up at 0 and 1, where the textbook interval shrinks to nothing: ten rows of 1.0 would
prove perfection. So each interval counts a few imagined scores at the extremes, as those of
Agresti and Coull, Bonett and Price, and Agresti and Caffo do for proportions.

scipy has the quantiles of the beta and Student distributions too, but it takes 143 MB.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

_Z = 1.959964


def student(freedom: float, tail: float) -> float:
    """The value that Student's t exceeds with a chance of `tail`, which is under a half."""
    return math.sqrt(freedom * beta_odds(0.5, freedom / 2, 2 * tail))


def beta_odds(a: float, b: float, tail: float) -> float:
    """x / (1 - x), for the x that a beta variable exceeds with a chance of `tail`.

    Odds keep their digits where x is close to 1. The tail's logarithm is concave in theirs, so
    Newton's method arrives from any start.
    """
    log_beta = _log_beta(min(a, b), max(a, b))
    logit = math.log(a / b) - NormalDist().inv_cdf(tail) * math.sqrt(1 / a + 1 / b)
    for _ in range(100):
        log_x, log_rest = -math.log1p(math.exp(-logit)), -math.log1p(math.exp(logit))
        log_density = a * log_x + b * log_rest - log_beta
        if logit > math.log((a + 1) / (b + 1)):
            log_tail = log_density + math.log(_fraction(b, a, math.exp(log_rest)))
        else:
            log_tail = math.log1p(-math.exp(log_density) * _fraction(a, b, math.exp(log_x)))
        miss = log_tail - math.log(tail)
        logit += miss * math.exp(log_tail - log_density)
        # The step squares the miss, and the largest shapes allow no smaller one.
        if abs(miss) < 1e-6:
            break
    return math.exp(logit)


def _log_beta(small: float, large: float) -> float:
    both = small + large
    if large < 1_000:
        return math.lgamma(small) + math.lgamma(large) - math.lgamma(both)
    # Stirling's series for the last two, whose difference would lose its digits.
    rise = small * (math.log(both) - 1) + (large - 0.5) * math.log1p(small / large)
    return math.lgamma(small) - rise + small / (12 * large * both)


def _fraction(a: float, b: float, x: float) -> float:
    """The chance below `x` over the logit's density there, for x up to (a + 1) / (a + b + 2).

    This is the continued fraction of the incomplete beta function, by Lentz's method.
    """
    value, above, below = 1 / a, 1.0, math.inf
    for step in range(10_000):
        before, middle = value, a + 2 * step + 1
        odd = -(a + step) * (a + b + step) / (middle - 1)
        even = (step + 1) * (b - step - 1) / (middle + 1)
        for term in (odd * x / middle, even * x / middle):
            above, below = 1 + term / above, 1 + term / below
            value *= below / above
        if math.isclose(value, before, rel_tol=1e-13):
            break
    return value


class Interval(NamedTuple):
    value: float
    low: float
    high: float


@dataclass
class Moments:
    """Running moments, so that no score has to be kept."""

    count: float = 0
    total: float = 0
    squares: float = 0
    least: float = math.inf
    most: float = -math.inf

    def add(self, value: float, weight: float = 1) -> None:
        self.count += weight
        self.total += weight * value
        self.squares += weight * value * value
        self.least, self.most = min(self.least, value), max(self.most, value)

    @property
    def mean(self) -> float:
        # Rounded, or ten scores of 0.8 would fail a gate at 0.8.
        return round(self.total / self.count, 12) + 0.0

    def _padded(self, low: float, high: float, weight: float) -> tuple[float, float]:
        """The mean and its variance, with imagined scores at `low` and `high`."""
        padded = replace(self)
        padded.add(low, weight)
        padded.add(high, weight)
        spread = max(padded.squares / padded.count - padded.mean**2, 0)
        return padded.mean, spread / padded.count


def mean(scores: Moments) -> Interval:
    centre, variance = scores._padded(0, 1, _Z**2 / 2)
    return _around(scores.mean, centre, _Z * math.sqrt(variance), lowest=0)


def paired(differences: Moments) -> Interval:
    """The mean of row-by-row differences."""
    if differences.count < 2:
        return Interval(differences.mean, -1, 1)
    reach = max(-differences.least, differences.most) or 1
    centre, variance = differences._padded(-reach, reach, 1)
    return _around(differences.mean, centre, _t(differences.count - 1) * math.sqrt(variance))


def unpaired(a: Moments, b: Moments) -> Interval:
    """The mean of `b` less that of `a`."""
    value, fewest = round(b.mean - a.mean, 12), min(a.count, b.count)
    if fewest < 2:
        return Interval(value, -1, 1)
    ends = min(a.least, b.least), max(a.most, b.most)
    low, high = ends if ends[0] < ends[1] else (0, 1)
    (mean_a, variance_a), (mean_b, variance_b) = (each._padded(low, high, 1) for each in (a, b))
    return _around(value, mean_b - mean_a, _t(fewest - 1) * math.sqrt(variance_a + variance_b))


def _around(value: float, centre: float, reach: float, lowest: float = -1) -> Interval:
    low, high = min(centre - reach, value), max(centre + reach, value)
    return Interval(value, max(low, float(lowest)), min(high, 1.0))


def _t(freedom: float) -> float:
    return student(freedom, 0.025)
