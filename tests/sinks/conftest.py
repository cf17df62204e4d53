import pytest

from tests.sinks.langfuse_server import LangfuseServer


@pytest.fixture
def server(request, monkeypatch):
    """A Langfuse server that the environment points at. Its parameter is its version."""
    with LangfuseServer(getattr(request, "param", 4.59)) as running:
        for name, value in running.variables.items():
            monkeypatch.setenv(name, value)
        yield running
