import pytest

from rag_guard import Judge
from tests.judge.openai_server import KEY, OpenAIServer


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


def on_langchain(server, **fields):
    from langchain_openai import ChatOpenAI

    from rag_guard_langchain import ChatModelJudge

    llm = ChatOpenAI(model="judge", base_url=server.url, api_key=KEY, max_retries=0, **fields)
    return ChatModelJudge(llm)


def on_llamaindex(server, **fields):
    from llama_index.llms.openai import OpenAI

    from rag_guard_llamaindex import LLMJudge

    llm = OpenAI(model="gpt-4.1", api_base=server.url, api_key=KEY, **fields)
    return LLMJudge(llm)


@pytest.fixture(params=["openai", "langchain", "llamaindex"])
def any_judge(request, server):
    """Each kind of judge, through its real client."""
    kinds = {"langchain": on_langchain, "llamaindex": on_llamaindex}
    return kinds[request.param](server) if request.param in kinds else Judge("judge")
