import shutil

import pytest
from fastapi.testclient import TestClient

from rag_guard.web import console
from tests.commands import cli
from tests.judge.conftest import judged, server
from tests.web import serving
from tests.web.kit import HOME, Days, bearer

__all__ = ["cli", "judged", "server"]


@pytest.fixture
def guard(make_guard):
    return make_guard(inline=Days())


@pytest.fixture
def stranger(guard):
    return TestClient(console(guard), HOME)


@pytest.fixture
def client(guard):
    return TestClient(console(guard), HOME, headers=bearer(guard, "first"))


@pytest.fixture(scope="module")
def browser():
    # By module, since Playwright keeps an event loop running, which async tests cannot share.
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with serving.chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a broken security policy or a request to another host."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
        context.on("request", lambda r: "//127.0.0.1:" in r.url or faults.append(r.url))
        yield context.new_page()
    assert faults == []
