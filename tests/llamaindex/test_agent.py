"""The check of a workflow agent's result."""

import pytest
from llama_index.core.agent.workflow import AgentStream, FunctionAgent, ReActAgent
from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.llms import ChatMessage
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.memory import (
    ChatMemoryBuffer,
    ChatSummaryMemoryBuffer,
    Memory,
    SimpleComposableMemory,
)
from llama_index.core.storage.chat_store.base_db import MessageStatus
from llama_index.core.tools import FunctionTool, QueryEngineTool, RetrieverTool

from rag_guard import AnswerBlocked
from rag_guard_llamaindex import acheck_agent_result, check_agent_result
from tests.llamaindex import kit
from tests.llamaindex.kit import BAD, GOOD, QUESTION, engine, everything_in, tool

# The workflow library reads every attribute of an agent.
pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")

CALL = ToolCallBlock(tool_call_id="c1", tool_name="shop", tool_kwargs={"input": "Refunds?"})


def agent(shop, *steps, **options):
    steps = iter(steps)

    def reply(messages, **_):
        step = next(steps)
        return ChatMessage(
            role="assistant", **{"content": step} if isinstance(step, str) else {"blocks": [step]}
        )

    llm = MockFunctionCallingLLM(response_generator=reply)
    return FunctionAgent(tools=[shop], llm=llm, **options)


@pytest.fixture(params=["sync", "async"])
def check(request):
    async def check(*arguments, **options):
        if request.param == "sync":
            return check_agent_result(*arguments, **options)
        return await acheck_agent_result(*arguments, **options)

    return check


@pytest.fixture
def memory():
    return ChatMemoryBuffer(token_limit=2000)


def function(text):
    return FunctionTool.from_defaults(lambda input: text, name="shop", description="The shop")


async def test_an_engines_text_is_no_evidence(guard, check, memory, fallback):
    handler = agent(tool(engine(BAD)), CALL, BAD).run(QUESTION, memory=memory)
    deltas = [each.delta async for each in handler.stream_events() if isinstance(each, AgentStream)]
    result = await handler
    assert BAD in deltas  # Only `GuardedAgent` can hold these back.
    verdict = await check(result, guard, memory=memory)
    assert (verdict.action, str(result)) == ("block", fallback)
    assert "60 days" not in everything_in(result)
    assert [each.content for each in memory.get_all()] == [QUESTION, fallback]
    record = guard.get(verdict.id)
    [hop] = record.pipeline.hops
    assert (record.question, hop.query, hop.documents[0].id) == (QUESTION, "Refunds?", "refunds")


@pytest.mark.parametrize("kind", ["engine", "retriever", "function"])
async def test_a_supported_result_is_left_alone(guard, memory, kind):
    shop = {
        "engine": tool(engine("I don't know.")),
        "retriever": RetrieverTool.from_defaults(kit.Shelf(), name="shop"),
        "function": function(GOOD),
    }[kind]
    result = await agent(shop, CALL, GOOD).run(QUESTION, memory=memory)
    verdict = await acheck_agent_result(result, guard, memory=memory, id="r1")
    assert (verdict.id, verdict.grounding, str(result)) == ("r1", "supported", GOOD)
    assert len(memory.get_all()) == 4


@pytest.mark.parametrize(("answer", "action"), [(GOOD, "pass"), (BAD, "block")])
async def test_a_tool_that_returns_directly(guard, memory, answer, action):
    shop = QueryEngineTool.from_defaults(engine(answer), name="shop", return_direct=True)
    result = await agent(shop, CALL).run(QUESTION, memory=memory)
    assert (await acheck_agent_result(result, guard, memory=memory)).action == action
    assert "60 days" not in everything_in([result, memory.get_all()])


async def test_without_a_tool_call_small_talk_passes_and_a_claim_does_not(guard):
    for answer, passes in [("Hello! How can I help?", True), (GOOD, False)]:
        result = await agent(function(GOOD), answer).run("Hi")
        assert (check_agent_result(result, guard, question="Hi").action == "pass") == passes


async def test_tool_results_of_earlier_turns_count(guard, memory):
    shop = agent(function(GOOD), CALL, "Anything else?", GOOD)
    await shop.run(QUESTION, memory=memory)
    result = await shop.run("How long was that?", memory=memory)
    assert (await acheck_agent_result(result, guard, memory=memory)).grounding == "supported"


async def test_a_react_agents_reasoning_is_forgotten_too(guard, memory, fallback):
    shop = tool(engine(GOOD))
    llm = kit.model(
        'Thought: I need the shop.\nAction: shop\nAction Input: {"input": "Refunds?"}',
        f"Thought: It is 60 days.\nAnswer: {BAD}",
    )
    result = await ReActAgent(tools=[shop], llm=llm).run(QUESTION, memory=memory)
    await acheck_agent_result(result, guard, memory=memory)
    assert [each.content for each in memory.get_all()] == [QUESTION, fallback]
    assert "60 days" not in everything_in(result)


@pytest.mark.parametrize(("summary", "kept"), [(GOOD, True), (BAD, False)])
async def test_a_structured_response_is_checked_too(guard, summary, kept):
    shop = agent(function(GOOD), CALL, GOOD, structured_output_fn=lambda _: {"summary": summary})
    result = await shop.run(QUESTION)
    verdict = await acheck_agent_result(result, guard, question=QUESTION)
    assert (result.structured_response is not None, verdict.action != "block") == (kept, kept)
    assert verdict.text == str(result)


async def test_retry_calls_no_tool(make_guard, check, memory):
    shop = engine(BAD)
    result = await agent(tool(shop), CALL, BAD).run(QUESTION, memory=memory)
    llm = kit.model(GOOD)
    verdict = await check(result, make_guard(on_block="retry"), memory=memory, llm=llm)
    assert (verdict.served, str(result), shop.retriever.calls) == ("repaired", GOOD, 1)
    assert BAD in llm.prompts[0]
    assert memory.get_all()[-1].content == GOOD


async def test_raising_still_mends_the_memory_and_keeps_its_archive(make_guard, check):
    memory = Memory.from_defaults(session_id="s1")
    await memory.sql_store.add_message("s1", ChatMessage("Hello"), status=MessageStatus.ARCHIVED)
    result = await agent(function(GOOD), CALL, BAD).run(QUESTION, memory=memory)
    with pytest.raises(AnswerBlocked):
        await check(result, make_guard(on_block="raise"), memory=memory)
    assert [each.content for each in await memory.aget_all()] == ["Hello", QUESTION]
    assert [each.content for each in await memory.aget()] == [QUESTION]
    assert str(result) == ""


def test_anything_else_is_refused(guard):
    with pytest.raises(TypeError, match=r"agent\.run"):
        check_agent_result(GOOD, guard)


@pytest.mark.parametrize(("contexts", "action"), [([], "block"), ([GOOD], "pass")])
async def test_contexts_add_passages(guard, contexts, action):
    result = await ReActAgent(llm=kit.model(GOOD)).run(QUESTION)
    verdict = await acheck_agent_result(result, guard, question=QUESTION, contexts=contexts)
    assert verdict.action == action


@pytest.mark.parametrize("failing", ["add_messages", "delete_oldest_messages"])
async def test_a_failed_repair_loses_no_history(
    guard, check, fallback, monkeypatch, failing, caplog
):
    memory = Memory.from_defaults(session_id="s1")
    shop = agent(function(GOOD), "Hi!", CALL, BAD)
    await shop.run("Hello", memory=memory)
    result = await shop.run(QUESTION, memory=memory)
    monkeypatch.setattr(type(memory.sql_store), failing, broken)
    assert (await check(result, guard, memory=memory)).text == str(result) == fallback
    assert [each.content for each in await memory.aget()][:3] == ["Hello", "Hi!", QUESTION]
    assert "may remain in the memory" in caplog.text


@pytest.mark.parametrize("kind", ["buffer", "summary", "composable"])
async def test_a_repair_never_rewrites_a_chat_store(guard, kind, fallback, monkeypatch):
    buffer = ChatSummaryMemoryBuffer if kind == "summary" else ChatMemoryBuffer
    parts = [buffer.from_defaults(token_limit=2000) for _ in range(1 + (kind == "composable"))]
    memory = SimpleComposableMemory.from_defaults(parts[0], parts[1:]) if parts[1:] else parts[0]
    shop = agent(function(GOOD), "Hi!", CALL, BAD)
    await shop.run("Hello", memory=memory)
    result = await shop.run(QUESTION, memory=memory)
    for rewrites in ("set_messages", "delete_messages"):
        monkeypatch.setattr(type(parts[0].chat_store), rewrites, broken)
    await acheck_agent_result(result, guard, memory=memory)
    for part in parts:
        assert [each.content for each in part.get_all()] == ["Hello", "Hi!", QUESTION, fallback]


def broken(*_, **__):
    raise ConnectionError
