import logging
from uuid import uuid4

import pytest

from rag_guard_langchain.faults import warn_once
from tests.langchain.kit import FALLBACK, Numbers


@pytest.fixture(scope="session")
def database_url(tmp_path_factory):
    """One store for all these tests, since making one takes longer than any of them."""
    return f"sqlite:///{tmp_path_factory.mktemp('langchain')}/store.db"


@pytest.fixture
def make_guard(make_guard, database_url):
    def make(**settings):
        defaults = {"inline": Numbers(), "fallback_text": FALLBACK, "off_topic": False}
        store = {"database_url": database_url, "name": uuid4().hex, "audit_rate": 0}
        return make_guard(**{**defaults, **store, **settings})

    return make


@pytest.fixture
def verdicts():
    return []


@pytest.fixture(autouse=True)
def _no_hidden_fault(caplog):
    """Faults in callbacks and bookkeeping are only logged, so a test would not notice them."""
    warn_once.cache_clear()
    yield
    logged = [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.WARNING]
    faults = [m for m in logged if " failed (" in m or "Error in " in m or "repaired" in m]
    assert not [fault for fault in faults if "AnswerBlocked" not in fault]
    assert not [message for message in logged if "fortnight" in message]
