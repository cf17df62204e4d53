import pytest

from tests.evaluation.support import cli  # noqa: F401
from tests.judge.openai_server import OpenAIServer


@pytest.fixture
def server(monkeypatch):
    """A loopback endpoint, which "openai:<model>" reaches."""
    with OpenAIServer() as running:
        for name, value in running.environment.items():
            monkeypatch.setenv(name, value)
        yield running
