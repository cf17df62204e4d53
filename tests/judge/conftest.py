import pytest

from tests.judge.openai_server import OpenAIServer


@pytest.fixture
def server(monkeypatch):
    """A loopback endpoint, which "openai:<model>" reaches."""
    with OpenAIServer() as running:
        for name, value in running.environment.items():
            monkeypatch.setenv(name, value)
        yield running


@pytest.fixture
def judged(server, make_guard):
    """Makes guards whose inline scorer is the judge, with time to spare on a busy machine."""
    return lambda **settings: make_guard(**{"inline": "openai:judge", "deadline": 60, **settings})
