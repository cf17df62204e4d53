import logging
import threading
from http.server import ThreadingHTTPServer
from uuid import uuid4

import pytest
from langchain.agents import create_agent

from rag_guard_langchain import GuardCallbackHandler, GuardedRunnable, GuardMiddleware
from rag_guard_langchain._request_log import warn_once
from tests.langchain.kit import FALLBACK, QUESTION, Numbers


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


@pytest.fixture(scope="session")
def provider():
    """One for all tests, since the SDKs' clients are slow to make and are kept by address."""
    from tests.langchain.providers import Provider  # The SDKs take seconds to import.

    server = ThreadingHTTPServer(("127.0.0.1", 0), Provider)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.go_on, server.gave_up = threading.Event(), False
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["middleware", "wrapper", "stream", "callback"])
def form(request):
    return request.param


@pytest.fixture
def asked(form, make_guard):
    """The record of a model's answer to `messages`, by each way of guarding it."""

    def asked(llm, messages=(("user", QUESTION),), **settings):
        guard, verdicts, messages = make_guard(**settings), [], list(messages)
        options = {"on_verdict": verdicts.append}
        if form == "middleware":
            agent = create_agent(llm, middleware=[GuardMiddleware(guard, **options)])
            agent.invoke({"messages": messages})
        elif form == "wrapper":
            GuardedRunnable(llm, guard, **options).invoke(messages)
        elif form == "stream":
            list(GuardedRunnable(llm, guard, **options).stream(messages))
        else:
            llm.invoke(messages, {"callbacks": [GuardCallbackHandler(guard, **options)]})
        [verdict] = verdicts
        return guard.get(verdict.id)

    return asked


@pytest.fixture(autouse=True)
def _no_hidden_fault(caplog):
    """Faults in callbacks and bookkeeping are only logged, so a test would not notice them."""
    warn_once.reset()
    yield
    logged = [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.WARNING]
    faults = [m for m in logged if " failed (" in m or "Error in " in m or "repaired" in m]
    assert not [fault for fault in faults if "AnswerBlocked" not in fault]
    assert not [message for message in logged if "fortnight" in message]
