"""Quantiles of the beta and Student distributions. scipy has them too, but it takes 143 MB."""

from __future__ import annotations

import math
from statistics import NormalDist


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
