"""Agents and engines on the real OpenAI and Anthropic integrations."""

import json
import threading

import pytest
from llama_index.core.agent.workflow import AgentStream, FunctionAgent
from llama_index.core.chat_engine import ContextChatEngine
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.query_engine import RetrieverQueryEngine

from rag_guard_llamaindex import (
    GuardedAgent,
    GuardedChatEngine,
    GuardedQueryEngine,
    acheck_agent_result,
)
from tests.llamaindex import kit
from tests.llamaindex.kit import BAD, GOOD, QUESTION, SHIPPING, deltas, everything_in, watch
from tests.llamaindex.providers import ARGUMENTS, Says, Server

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")

DRAFT = "I will say 60 days."
ANSWER = f"{GOOD} {SHIPPING} Items must be unused."


@pytest.fixture(scope="module", params=["chat", "responses", "anthropic"])
def server(request):
    with Server(request.param) as server, pytest.MonkeyPatch.context() as patch:
        # The integration (0.12.3) calls this `TypedDict`, which the SDK (2.25) has made a union.
        patch.setattr("llama_index.llms.anthropic.utils.MessageParam", dict)
        yield server
        server.shutdown()


@pytest.fixture
def agent(server, guard):
    def agent(*replies, **options):
        server.replies, server.requests, server.resume = replies, [], None
        agent.verdicts, agent.calls = [], []

        def shop(input: str) -> str:
            """Search the shop's policies."""
            agent.calls.append({"input": input})
            return ANSWER

        inner = FunctionAgent(tools=[shop], llm=server.llm, **options)
        return GuardedAgent(inner, guard, on_verdict=agent.verdicts.append, id="r1")

    return agent


async def test_the_first_sentence_arrives_while_the_model_waits(server, agent, guard):
    shop = agent(Says("I need the shop.", "Let me look.", "shop"), Says("It says 30.", ANSWER))
    server.resume, events = threading.Event(), []
    handler = shop.run(QUESTION)
    async for event in handler.stream_events():
        events.append(event)
        if isinstance(event, AgentStream) and GOOD in event.delta:
            server.resume.set()
    result = await handler
    assert server.resumed
    assert "".join(deltas(events)) == f"Let me look.{ANSWER}"
    assert str(result) == guard.get("r1").text == ANSWER
    assert result["rag_guard"]["id"] == "r1"
    assert [verdict.action for verdict in agent.verdicts] == ["pass", "pass"]
    [reasoning] = [e.thinking_delta for e in events if getattr(e, "thinking_delta", None)]
    assert reasoning == "I need the shop.\n\nIt says 30."


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_block_delivers_no_reasoning_of_any_step(agent, guard, fallback, streaming):
    memory = ChatMemoryBuffer(token_limit=2000)
    shop = agent(Says(DRAFT, "", "shop"), Says(DRAFT, f"{SHIPPING} {BAD}"), streaming=streaming)
    handler = shop.run(QUESTION, memory=memory)
    events, result = await watch(handler)
    assert "60 days" not in everything_in([events, memory.get_all(), handler.ctx.to_dict()])
    record = guard.get("r1")
    assert record.text == str(result) == memory.get_all()[-1].content
    assert record.text == (f"{SHIPPING} \n\n{fallback}" if streaming else fallback)
    assert "".join(deltas(events)) == record.text * streaming
    assert [each.role for each in memory.get_all()] == ["user", "assistant", "tool", "assistant"]


async def test_blocked_text_beside_a_call_is_left_out_and_the_call_is_made(server, agent, guard):
    beside = Says(DRAFT, f"{BAD} Let me make sure of that in the shop's policies.", "shop")
    handler = agent(beside, Says("It says 30.", GOOD), system_prompt=GOOD).run(QUESTION)
    events, result = await watch(handler)
    assert "60 days" not in everything_in([events, handler.ctx.to_dict()])
    assert (agent.calls, deltas(events), str(result)) == ([ARGUMENTS], [GOOD], GOOD)
    told = [(each.action, each.served, each.id == "r1") for each in agent.verdicts]
    assert told == [("block", "nothing", False), ("pass", "original", True)]
    again = json.dumps(server.requests[1])
    assert (BAD in again, again.count("call_1")) == (False, 2)
    if "Anthropic" in server.llm.class_name():  # It refuses a call without its signed thinking.
        thinking, call = server.requests[1]["messages"][1]["content"]
        assert (thinking["thinking"], thinking["signature"]) == (DRAFT, "signed")
        assert call["input"] == ARGUMENTS


FOUND = "The refund window for members is 45 days."


@pytest.mark.parametrize("server", ["responses", "anthropic"], indirect=True)
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("form", ["agent", "result", "engine"])
async def test_what_the_provider_found_is_evidence(server, agent, guard, read, form, streams):
    shop = agent(Says("Search.", FOUND, found=FOUND), Says("Again.", FOUND), streaming=streams)
    memory = ChatMemoryBuffer(token_limit=2000)
    if form == "agent":
        await watch(shop.run(QUESTION, memory=memory))
        await shop.run("Once more, please.", memory=memory)
        verdicts = agent.verdicts
    elif form == "result":
        verdicts = [await acheck_agent_result(await shop.agent.run(QUESTION), guard)]
    else:
        engine = RetrieverQueryEngine.from_args(kit.Shelf(), llm=server.llm, streaming=streams)
        response = GuardedQueryEngine(engine, guard).query(QUESTION)
        assert FOUND in ("".join(await read(response)) if streams else str(response))
        verdicts = [response.metadata["rag_guard"]]
    assert [(v.action, v.served) for v in verdicts] == [("pass", "original")] * len(verdicts)
    passages = guard.get(verdicts[0].id).contexts
    assert any(FOUND in passage.text for passage in passages)
    assert any(not passage.readable for passage in passages) == (server.api == "anthropic")


@pytest.mark.parametrize("streams", [False, True])
async def test_an_engine_delivers_no_reasoning_of_a_blocked_answer(
    server, guard, read, fallback, streams
):
    server.resume, memory = None, ChatMemoryBuffer(token_limit=2000)
    chat = ContextChatEngine.from_defaults(kit.Shelf(), llm=server.llm, memory=memory)
    query = RetrieverQueryEngine.from_args(kit.Shelf(), llm=server.llm, streaming=streams)
    chat, query = GuardedChatEngine(chat, guard), GuardedQueryEngine(query, guard)
    for text in (BAD, f"<think>{DRAFT}</think>\n{SHIPPING} {BAD}"):
        server.replies = [Says(DRAFT, text)]
        for ask in (chat.stream_chat if streams else chat.chat, query.query):
            response = ask(QUESTION)
            assert ("".join(await read(response)) if streams else str(response)) == fallback
            assert "60 days" not in everything_in([response, memory.get_all()])
