import pytest

from tests.review.traffic import Stated


@pytest.fixture
def make(make_guard):
    """Makes guards that take the risk from the answer, and audit nothing unless asked."""
    return lambda **more: make_guard(**{"inline": Stated(), "audit_rate": 0, **more})


@pytest.fixture
def guard(database, make):
    return make()
