"""Means and differences with 95% intervals, for scores between 0 and 1.

Scores pile up at 0 and 1, where the textbook interval shrinks to nothing: ten rows of 1.0 would
prove perfection. So each interval counts a few imagined scores at the extremes, as those of
Agresti and Coull, Bonett and Price, and Agresti and Caffo do for proportions.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from rag_guard._util.stats import student

_Z = 1.959964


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
