"""Agents stream by checked sentence, with the real OpenAI and Anthropic integrations."""

import asyncio
import json

import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import create_retriever_tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

from rag_guard_langchain import GuardedRunnable, GuardMiddleware
from tests.langchain import kit
from tests.langchain.kit import BAD, FALLBACK, GOOD, QUESTION, TASK, leaks
from tests.langchain.providers import said

THREAD = {"configurable": {"thread_id": "t"}}
SEARCH = create_retriever_tool(kit.Retriever(), "search", "Policies.")
ARGUMENTS = {"query": "refunds"}
# The server does not send the exclamation mark until the client has the first sentence.
SOUND = f"{GOOD} Shipping takes 5 days, so you are in good time!"
FAULTY = f"{GOOD} Shipping takes 60 fortnights. That is all that there is to say."


def completions(text, reasoning, id):
    function = {"name": "search", "arguments": json.dumps(ARGUMENTS)}
    calls = {"tool_calls": [{"id": id, "type": "function", "function": function}]} if id else {}
    return {"reasoning_content": reasoning, "content": text, **calls}


def responses(text, reasoning, id):
    summary = [{"type": "summary_text", "text": reasoning}] if reasoning else []
    call = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": "search"}
    calls = [{**call, "arguments": json.dumps(ARGUMENTS)}] if id else []
    thought = {"type": "reasoning", "id": f"rs_{id}", "summary": summary}
    return [thought, said(text, id=f"msg_{id}"), *calls]


def anthropic(text, reasoning, id):
    calls = [{"type": "tool_use", "id": id, "name": "search", "input": ARGUMENTS}] if id else []
    thought = {"type": "thinking", "thinking": reasoning, "signature": "signed"}
    return [*[thought] * bool(reasoning), {"type": "text", "text": text}, *calls]


@pytest.fixture(params=[completions, responses, anthropic])
def chat(provider, request):
    """A model whose replies are each a text, its reasoning, and the id of a call or `None`."""

    def chat(*replies):
        provider.replies, provider.requests = [request.param(*each) for each in replies], []
        if request.param is anthropic:
            return ChatAnthropic(model="m", base_url=provider.url, api_key="unused", max_tokens=99)
        options = {"use_responses_api": request.param is responses, "stream_usage": True}
        return ChatOpenAI(model="m", base_url=f"{provider.url}/v1", api_key="unused", **options)

    chat.api = request.param
    provider.go_on.clear()
    provider.gave_up = False
    yield chat
    assert not provider.gave_up, "no sentence arrived before the model had finished"


@pytest.fixture(params=["middleware", "wrapper"])
def agent(request, guard, verdicts):
    def agent(llm):
        options, saver = {"on_verdict": verdicts.append}, InMemorySaver()
        if request.param == "wrapper":
            inner = create_agent(llm, [SEARCH], checkpointer=saver)
            return GuardedRunnable(inner, guard, **options)
        middleware = [GuardMiddleware(guard, **options)]
        return create_agent(llm, [SEARCH], middleware=middleware, checkpointer=saver)

    return agent


def listen(graph, way, provider):
    """The streamed messages, each added up by its id, and all that the client got."""
    messages, got = {}, []

    def take(item):
        got.append(item)
        if way == "events":
            message = item["event"] == "on_chat_model_stream" and item["data"]["chunk"]
        else:
            message = item[0] == "messages" and item[1][0]
        if isinstance(message, AIMessage):
            id = message.id
            messages[id] = messages[id] + message if id in messages else message
            if GOOD in message.text:
                provider.go_on.set()

    async def atake(stream):
        async for item in stream:
            take(item)

    modes = {"stream_mode": ["messages", "updates", "values"]}
    if way == "stream":
        for item in graph.stream(TASK, THREAD, **modes):
            take(item)
    elif way == "astream":
        asyncio.run(atake(graph.astream(TASK, THREAD, **modes)))
    else:
        asyncio.run(atake(graph.astream_events(TASK, THREAD)))
    return list(messages.values()), got


def replies(graph):
    return [m for m in graph.get_state(THREAD).values["messages"] if isinstance(m, AIMessage)]


def outline(messages):
    return [(m.id, m.text, m.tool_calls) for m in messages]


@pytest.mark.parametrize("way", ["stream", "events"])
def test_a_sentence_arrives_before_the_model_has_finished(
    agent, chat, provider, guard, verdicts, way
):
    graph = agent(chat(("Let me look. One moment.", "Search.", "a"), (SOUND, "It is there.", None)))
    streamed, _ = listen(graph, way, provider)
    saved = replies(graph)
    assert outline(streamed) == outline(saved) and saved[0].tool_calls[0]["args"] == ARGUMENTS
    [record] = (guard.get(verdict.id) for verdict in verdicts)
    assert (record.served, record.text, saved[1].text) == ("original", SOUND, SOUND)
    assert streamed[1].response_metadata["rag_guard"]["id"] == record.id
    if chat.api is completions:
        assert record.pipeline.output_tokens == 16
    else:
        assert "It is there." in repr(streamed[1].content)


def test_a_block_takes_the_rest_and_the_reasoning(agent, chat, provider, guard, verdicts):
    graph = agent(chat(("Let me look.", "Search.", "a"), (FAULTY, "I will say fortnights.", None)))
    streamed, got = listen(graph, "astream", provider)
    assert outline(streamed) == outline(replies(graph))
    [record] = (guard.get(verdict.id) for verdict in verdicts)
    assert (record.served, record.answer, record.text) == ("partial", FAULTY, streamed[1].text)
    assert record.text.split() == f"{GOOD} {FALLBACK}".split()
    assert "I will say" not in repr(streamed) and not leaks(
        got, list(graph.get_state_history(THREAD))
    )


def test_blocked_text_leaves_its_call_and_signed_reasoning(agent, chat, provider, guard, verdicts):
    llm = chat(("Let me look.", "Search.", "a"), (FAULTY, "Once more.", "b"), (GOOD, "Done.", None))
    graph = agent(llm)
    streamed, got = listen(graph, "stream", provider)
    saved = replies(graph)
    assert outline(streamed) == outline(saved) and not leaks(
        got, list(graph.get_state_history(THREAD))
    )
    assert [m.text.strip() for m in saved] == ["Let me look.", GOOD, GOOD]
    assert [(call["id"], call["args"]) for call in saved[1].tool_calls] == [("b", ARGUMENTS)]
    [aside] = (guard.get(item.id) for item in guard.queue.pending())
    assert (aside.served, aside.text, aside.tags) == (
        "partial",
        saved[1].text,
        ("beside-tool-calls",),
    )
    assert [verdict.served for verdict in verdicts] == ["original"]
    assert "Once more." not in repr(streamed)
    if chat.api is anthropic:
        thought = {"type": "thinking", "thinking": "Once more.", "signature": "signed"}
        assert provider.requests[2]["messages"][3]["content"][0] == thought
    elif chat.api is responses:
        ids = [each.get("id") for each in provider.requests[2]["input"]]
        assert ids[5:8] == ["rs_b", "msg_b", "fc_b"]


FOUND = [
    HumanMessage(QUESTION),
    kit.calling("search"),
    ToolMessage(GOOD + SOUND[:-1], tool_call_id="call-1"),
]


@pytest.mark.parametrize("id", [None, "b"])
def test_a_wrapped_model_with_tools_streams(guard, chat, provider, id):
    chunks = []
    for chunk in GuardedRunnable(chat((SOUND, "", id)).bind_tools([SEARCH]), guard).stream(FOUND):
        chunks.append(chunk)
        provider.go_on.set()
    message = kit.total(chunks)
    assert (chunks[0].text.strip(), message.text) == (GOOD, SOUND)
    assert [call["args"] for call in message.tool_calls] == [ARGUMENTS] * bool(id)


def test_a_wrapped_models_chunks_add_up_to_what_its_provider_takes_back(guard, chat):
    llm = chat((FAULTY, "Once more.", "b")).bind_tools([SEARCH])
    bare, served = (kit.run(each, "stream", FOUND) for each in (llm, GuardedRunnable(llm, guard)))
    others = [[b for b in m.content_blocks if b["type"] != "text"] for m in (bare, served)]
    assert others[0] == others[1] and served.tool_calls and not leaks(served)
    assert served.content_blocks[0]["type"] == bare.content_blocks[0]["type"]


@pytest.mark.parametrize(("way", "text"), [("invoke", BAD), ("astream", FAULTY)])
def test_a_wrapped_model_delivers_no_reasoning_for_a_block(guard, chat, way, text):
    llm = chat((text, "I will say fortnights.", None)).bind_tools([SEARCH])
    served = kit.run(GuardedRunnable(llm, guard), way, FOUND)
    assert served.text.endswith(FALLBACK) and not leaks(served)
