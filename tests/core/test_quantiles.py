"""Our quantiles are scipy's."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from rag_guard._util.stats import beta_odds, student

SHAPES = (0.05, 0.5, 1, 1.5, 2, 3, 17.3, 299, 4_000, 100_000)
TAILS = (0.025, 0.05)


def odds(a, b, tail):
    return special.betainccinv(a, b, tail) / special.betaincinv(b, a, tail)


@pytest.mark.parametrize("tail", TAILS)
def test_beta(tail):
    for a, b in product(SHAPES, SHAPES):
        assert beta_odds(a, b, tail) == pytest.approx(odds(a, b, tail), rel=1e-9, abs=0), (a, b)


@given(st.floats(-1, 9), st.floats(-1, 9), st.sampled_from(TAILS))
def test_beta_up_to_the_shape_of_a_total_that_is_known_without_error(log_a, log_b, tail):
    a, b = 10**log_a, 10**log_b
    # The largest shapes defeat some of scipy's inverses, but not the function itself.
    found = beta_odds(a, b, tail)
    low, high = (
        special.betaincc(a, b, each / (1 + each))
        if each < 1
        else special.betainc(b, a, 1 / (1 + each))
        for each in (found * 1.00001, found / 1.00001)
    )
    assert low < tail < high


def test_student():
    for freedom in (*range(1, 200), 2.5, 1_000, 100_000, 1_000_000):
        assert student(freedom, 0.025) == pytest.approx(special.stdtrit(freedom, 0.975), rel=1e-9)
