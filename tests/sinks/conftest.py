import pytest

from rag_guard.worker import loop, sinks
from tests.sinks.langfuse_server import LangfuseServer


@pytest.fixture(autouse=True)
def _short_rests(monkeypatch):
    monkeypatch.setattr(sinks.OutboxSender, "rest", 0.1)
    monkeypatch.setattr(loop, "FIRST_PAUSE", 0.05)
    monkeypatch.setattr(sinks.SinkHandler, "longest_pause", 0.2)
    # Closing waits this long for a sink that is down.
    monkeypatch.setattr("rag_guard.guard._CLOSE_SECONDS", 0.1)


@pytest.fixture(autouse=True)
def _no_certificates(monkeypatch, tmp_path):
    """Every HTTP client would spend 30 ms on reading them."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


@pytest.fixture
def server(request, monkeypatch):
    """A Langfuse server that the environment points at. Its parameter is its version."""
    with LangfuseServer(getattr(request, "param", 4.59)) as running:
        for name, value in running.variables.items():
            monkeypatch.setenv(name, value)
        yield running
