"""Gives each test LlamaIndex defaults of its own, none of which is OpenAI's."""

from uuid import uuid4

import pytest
from llama_index.core import MockEmbedding, Settings
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.llms import MockLLM


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch):
    monkeypatch.setattr(Settings, "_callback_manager", None)
    monkeypatch.setattr(Settings, "_llm", MockLLM())
    monkeypatch.setattr(Settings, "_embed_model", MockEmbedding(embed_dim=2))
    for handlers in ("span_handlers", "event_handlers"):
        monkeypatch.setattr(get_dispatcher(), handlers, list(getattr(get_dispatcher(), handlers)))


@pytest.fixture(scope="session")
def database_url(tmp_path_factory):
    """One store for all these tests, since making one takes longer than any of them."""
    return f"sqlite:///{tmp_path_factory.mktemp('llamaindex')}/store.db"


@pytest.fixture
def make_guard(make_guard, database_url):
    def make(**settings):
        return make_guard(**{"database_url": database_url, "name": uuid4().hex, **settings})

    return make


@pytest.fixture
def fallback(guard):
    return guard.settings.fallback_text


@pytest.fixture(params=["sync", "async"])
def ask(request):
    """Calls `query` or `chat`, in its plain or its async form."""

    async def ask(engine, question, method="query", **options):
        if request.param == "sync":
            return getattr(engine, method)(question, **options)
        return await getattr(engine, f"a{method}")(question, **options)

    return ask


@pytest.fixture
def read():
    """Reads any streaming response: all of its pieces, or `most` before hanging up."""

    async def read(response, most=None):
        pieces = []
        if getattr(response, "achat_stream", None) or "Async" in type(response).__name__:
            stream = response.async_response_gen()
            async for piece in stream:
                pieces.append(piece)
                if len(pieces) == most:
                    await stream.aclose()
        else:
            stream = response.response_gen
            for piece in stream:
                pieces.append(piece)
                if len(pieces) == most:
                    stream.close()
        return pieces

    return read
