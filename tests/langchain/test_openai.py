"""The real ChatOpenAI, against a server on loopback."""

import json

import pytest
from langchain.agents import create_agent
from langchain_core.tools import create_retriever_tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from rag_guard_langchain import GuardedRunnable, GuardMiddleware
from tests.langchain import kit
from tests.langchain.kit import BAD, FALLBACK, GOOD, QUESTION, TASK, leaks, run
from tests.langchain.providers import item, said

VERSIONS = ["v0", "responses/v1", "v1"]
REFUSAL = "I cannot help with that."


@pytest.fixture(params=["middleware", "stream"])
def form(request):
    """A reply is read whole or in chunks, and by the same code in every class."""
    return request.param


@pytest.fixture
def chat(provider):
    def chat(*replies, **options):
        provider.replies, provider.requests = replies, []
        return ChatOpenAI(model="small", base_url=f"{provider.url}/v1", api_key="unused", **options)

    return chat


@pytest.fixture
def replying(chat):
    return lambda text: chat({"content": text}, stream_usage=True)


@pytest.fixture(params=VERSIONS)
def responding(chat, request):
    return lambda *replies: chat(*replies, use_responses_api=True, output_version=request.param)


@pytest.mark.parametrize("way", ["invoke", "ainvoke", "stream", "astream"])
@pytest.mark.parametrize("answer", [f"{GOOD} Shipping takes 5 days.", BAD])
def test_usage_and_model(guard, replying, way, answer):
    message = run(GuardedRunnable(kit.message_chain(replying(answer)), guard), way, QUESTION)
    assert message.content == answer.replace(BAD, FALLBACK) and not leaks(message)
    assert message.usage_metadata["total_tokens"] == 29
    assert message.response_metadata["model_name"] == "small-2026"
    pipeline = guard.get(message.response_metadata["rag_guard"]["id"]).pipeline
    assert (pipeline.model, pipeline.input_tokens, pipeline.output_tokens) == ("small-2026", 21, 8)


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_a_stream_that_is_stopped(guard, replying, way):
    served = run(GuardedRunnable(kit.chain(replying(kit.MIXED)), guard), way, QUESTION)
    assert served.split() == f"{GOOD} {FALLBACK}".split()


class Reply(BaseModel):
    answer: str
    unit: str


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize("way", ["invoke", "stream"])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    ("reply", "served"),
    [
        (Reply(answer=GOOD, unit="days"), Reply(answer=GOOD, unit="days")),
        (Reply(answer=BAD, unit="fortnights"), Reply(answer=FALLBACK, unit="")),
    ],
)
def test_structured_output(guard, replying, way, raw, reply, served):
    llm = replying(reply.model_dump_json()).with_structured_output(Reply, include_raw=raw)
    output = run(GuardedRunnable(kit.message_chain(llm), guard), way, QUESTION)
    assert (output["parsed"] if raw else output) == served
    assert not leaks(output)


FILE_SEARCH = {"type": "file_search_call", "id": "fs_1", "status": "completed", "queries": ["a"]}
HIT = {"file_id": "file-1", "filename": "terms.txt", "score": 0.8, "text": GOOD}
MCP = {"type": "mcp_call", "id": "mcp_1", "name": "terms", "server_label": "a", "arguments": "{}"}
WEB_SEARCH = {
    "type": "web_search_call",
    "id": "ws_1",
    "status": "completed",
    "action": {"type": "search", "query": "refund window"},
}


@pytest.mark.parametrize("found", [{**FILE_SEARCH, "results": [HIT]}, {**MCP, "output": GOOD}])
@pytest.mark.parametrize(("answer", "action"), [(GOOD, "pass"), (BAD, "block")])
def test_results_of_the_providers_own_tools(asked, responding, found, answer, action):
    record = asked(responding([found, said(answer)]))
    assert record.action == action and GOOD in kit.evidence(record)
    assert {passage.origin for passage in kit.sources(record)} == {"tool"}


@pytest.mark.parametrize("hidden", [FILE_SEARCH, WEB_SEARCH])
def test_hidden_results_leave_the_answer_undecided(asked, responding, hidden):
    record = asked(responding([hidden, said(GOOD)]), inline="quick")
    assert [(p.origin, p.readable) for p in kit.sources(record)] == [("tool", False)]
    assert (record.action, record.grounding) == ("pass", "undecided")


def test_a_failed_call_of_the_provider_supports_nothing(asked, responding):
    error = {"type": "http_error", "code": 503, "message": BAD}
    record = asked(responding([{**MCP, "status": "failed", "error": error}, said(BAD)]))
    assert record.action == "block" and all(p.call.failed for p in kit.sources(record))


def test_a_refusal_item_abstains(asked, responding):
    record = asked(responding([item({"type": "refusal", "refusal": REFUSAL})]))
    assert (record.answer, record.grounding, record.action) == (REFUSAL, "abstained", "pass")


def test_a_refused_completion_abstains(asked, chat):
    record = asked(chat({"refusal": REFUSAL}))
    assert (record.grounding, record.action) == ("abstained", "pass")


@pytest.mark.parametrize("way", ["invoke", "stream"])
def test_a_refusal_goes_out_as_it_came(guard, responding, way):
    llm = responding([item({"type": "refusal", "refusal": REFUSAL})])
    assert REFUSAL in repr(run(GuardedRunnable(llm, guard), way, QUESTION))
    assert run(GuardedRunnable(kit.chain(llm), guard), way, QUESTION) == ""


@pytest.mark.parametrize("streaming", [False, True])
def test_removed_text_leaves_the_reasoning_its_following_item(
    guard, provider, responding, streaming
):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": []}
    call = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "search"}
    call["arguments"] = json.dumps({"query": "refunds"})
    llm = responding([reasoning, said(BAD), call], [said(GOOD, id="msg_2")])
    llm.streaming = streaming
    search = create_retriever_tool(kit.Retriever(), "search", "Policies.")
    state = create_agent(llm, [search], middleware=[GuardMiddleware(guard)]).invoke(TASK)
    sent = provider.requests[1]["input"]
    assert [each.get("id") for each in sent[1:4]] == ["rs_1", "msg_1", "fc_1"]
    assert state["messages"][-1].text == GOOD and not leaks(state, sent)
