"""The real ChatAnthropic, against a server on loopback."""

import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool

from rag_guard_langchain import GuardMiddleware
from tests.langchain import kit
from tests.langchain.kit import BAD, GOOD, QUESTION, TASK, leaks

URL = "https://shop.example/terms"
ANSWERS = [(GOOD, "pass"), (BAD, "block")]


def text(words, **more):
    return {"type": "text", "text": words, **more}


def hosted(name, content, **arguments):
    call = {"type": "server_tool_use", "id": "srvtoolu_1", "name": name, "input": arguments}
    return [call, {"type": f"{name}_tool_result", "tool_use_id": "srvtoolu_1", "content": content}]


SEARCH_RESULT = {"type": "search_result", "source": URL, "title": "Terms", "content": [text(GOOD)]}
DOCUMENT = {
    "type": "document",
    "source": {"type": "text", "media_type": "text/plain", "data": GOOD},
}
PAGE = {"type": "web_search_result", "url": URL, "title": "Terms", "encrypted_content": "abc"}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "search", "input": {"query": "refunds"}}


@pytest.fixture(params=["middleware", "stream"])
def form(request):
    """A reply is read whole or in chunks, and by the same code in every class."""
    return request.param


@pytest.fixture(params=["v0", "v1"])
def chat(provider, request):
    def chat(*replies):
        provider.replies, provider.requests = replies, []
        options = {"base_url": provider.url, "api_key": "unused", "max_tokens": 100}
        options["model_kwargs"] = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
        return ChatAnthropic(model="small", output_version=request.param, **options)

    return chat


@pytest.mark.parametrize("block", [SEARCH_RESULT, DOCUMENT])
@pytest.mark.parametrize(("answer", "action"), ANSWERS)
def test_documents_in_the_users_message(asked, chat, provider, block, answer, action):
    record = asked(chat([text(answer)]), [HumanMessage([block, text(QUESTION)])])
    assert provider.requests[0]["messages"][0]["content"][0]["type"] == block["type"]
    assert (record.question, record.action) == (QUESTION, action)
    assert GOOD in kit.evidence(record)


@pytest.mark.parametrize(("answer", "action"), ANSWERS)
def test_a_page_that_the_provider_fetched(asked, chat, answer, action):
    page = {"type": "web_fetch_result", "url": URL, "content": DOCUMENT}
    record = asked(chat([*hosted("web_fetch", page, url=URL), text(answer)]))
    assert record.action == action and GOOD in kit.evidence(record)


def test_encrypted_results_leave_the_answer_undecided(asked, chat):
    llm = chat([*hosted("web_search", [PAGE], query="refunds"), text(GOOD)])
    record = asked(llm, inline="quick")
    assert [p.call.name for p in record.contexts if not p.readable] == ["web_search"]
    assert (record.action, record.grounding) == ("pass", "undecided")


def test_words_before_a_search_do_not_stop_the_answer(asked, chat):
    page = {"type": "web_fetch_result", "url": URL, "content": DOCUMENT}
    reply = [text("Let me look that up. "), *hosted("web_fetch", page, url=URL), text(GOOD)]
    assert asked(chat(reply), inline="quick").action == "pass"


def test_a_citation_quotes_an_encrypted_result(asked, chat):
    cited = {"type": "web_search_result_location", "url": URL, "title": "Terms"}
    cited |= {"cited_text": GOOD, "encrypted_index": "abc"}
    llm = chat([*hosted("web_search", [PAGE], query="refunds"), text(GOOD, citations=[cited])])
    assert asked(llm, inline="quick").grounding == "supported"


def test_a_refusal_abstains(asked, chat):
    record = asked(chat([]))
    assert (record.grounding, record.action) == ("abstained", "pass")


@pytest.mark.parametrize(("answer", "action"), ANSWERS)
def test_a_tool_that_returns_search_results(guard, chat, provider, verdicts, answer, action):
    @tool
    def search(query: str) -> list:
        """Policies."""
        return [SEARCH_RESULT]

    middleware = [GuardMiddleware(guard, on_verdict=verdicts.append)]
    llm = chat([text(BAD), CALL], [text(answer)])
    state = create_agent(llm, [search], middleware=middleware).invoke(TASK)
    [passage] = kit.sources(guard.get(verdicts[0].id))
    assert (passage.id, passage.call.name, verdicts[0].action) == (URL, "search", action)
    # Anthropic refuses an empty text block.
    assert [block["type"] for block in provider.requests[1]["messages"][1]["content"]] == [
        "tool_use"
    ]
    assert not leaks(state)
