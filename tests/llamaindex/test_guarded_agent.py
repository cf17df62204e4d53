"""`GuardedAgent` around each kind of workflow agent."""

import asyncio
import json
import re

import pytest
from llama_index.core.agent.workflow import (
    AgentOutput,
    AgentStream,
    AgentStreamStructuredOutput,
    AgentWorkflow,
    CodeActAgent,
    FunctionAgent,
    ReActAgent,
    ToolCallResult,
)
from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.llms import ChatMessage, ChatResponse, TextBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.memory import ChatMemoryBuffer, Memory
from llama_index.core.tools import FunctionTool, QueryEngineTool
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent
from workflows.errors import WorkflowCancelledByUser

from rag_guard import AnswerBlocked
from rag_guard_llamaindex import GuardedAgent, GuardedQueryEngine, check_options
from tests.llamaindex import kit
from tests.llamaindex.kit import (
    BAD,
    GOOD,
    QUESTION,
    SHIPPING,
    deltas,
    everything_in,
    sources,
    watch,
)

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")

SEARCH = ("shop", {"input": "Refunds?"})
THOUGHT = "Maybe 60 days."


class Model(MockFunctionCallingLLM):
    """Streams `steps` in turn. Each is a text, or a tool's name, arguments and any text beside."""

    def __init__(self, *steps):
        steps = iter(steps)

        def reply(messages, **_):
            if isinstance(step := next(steps), str):
                return ChatMessage(step, role="assistant")
            call = ToolCallBlock(tool_call_id=step[0], tool_name=step[0], tool_kwargs=step[1])
            return ChatMessage([*(TextBlock(text=t) for t in step[2:]), call], role="assistant")

        super().__init__(response_generator=reply, is_chat_model=True)

    async def astream_chat(self, messages, **_):
        message = (await self.achat(messages)).message

        async def stream():
            for token in re.findall(r"\s*\S+", message.content or ""):
                if "HANG" in token:
                    await asyncio.Event().wait()
                yield ChatResponse(message=message, delta=token, raw={"all": message.content})
            yield ChatResponse(message=message, delta="", raw={"all": message.content})

        return stream()


def function_agent(tools, *steps, **options):
    """Its calls come after reasoning in tags."""
    steps = [s if isinstance(s, str) else (*s, f"<think>{THOUGHT}</think>") for s in steps]
    return FunctionAgent(tools=tools, llm=Model(*steps), **options)


def react_agent(tools, *steps, **options):
    replies = [
        f"Thought: {THOUGHT}\nAnswer: {step}"
        if isinstance(step, str)
        else f"Thought: {THOUGHT}\nAction: {step[0]}\nAction Input: {json.dumps(step[1])}"
        for step in steps
    ]
    return ReActAgent(tools=tools, llm=Model(*replies), **options)


def workflow(tools, *steps):
    """One agent makes the first call, and hands over."""
    handoff = ("handoff", {"to_agent": "shop", "reason": "It knows."})
    desk = function_agent(tools, steps[0], handoff, name="desk", description="Searches")
    shop = function_agent(tools, *steps[1:], name="shop", description="Sells")
    return AgentWorkflow([desk, shop], root_agent="desk")


@pytest.fixture(params=[function_agent, react_agent, workflow])
def agent(request):
    return request.param


@pytest.fixture
def shop():
    """A tool whose own model gets it wrong."""
    return [kit.tool(kit.engine(BAD))]


class Spy(ChatMemoryBuffer):
    """Like a memory that embeds each message, it never forgets one."""

    ever: list[str] = []  # noqa: RUF012 - pydantic copies defaults

    async def aput(self, message):
        self.ever.append(message.content)
        await super().aput(message)

    async def aput_messages(self, messages):
        for message in messages:
            await self.aput(message)


def record_of(guard, result):
    return guard.get(result["rag_guard"]["id"])


async def test_an_answer_streams_by_sentence_and_its_reasoning_follows(guard, agent, shop):
    handler = GuardedAgent(agent(shop, SEARCH, f"{GOOD} {SHIPPING}"), guard).run(QUESTION)
    events, result = await watch(handler)
    streamed = [each for each in events if isinstance(each, AgentStream)]
    assert deltas(events) == [f"{GOOD} ", SHIPPING]
    assert THOUGHT in streamed[-1].thinking_delta
    assert "60 days" not in everything_in([e for e in events if e is not streamed[-1]][:-2])
    record = record_of(guard, result)
    assert str(result) == streamed[-1].response == record.text == f"{GOOD} {SHIPPING}"
    assert (record.served, record.question) == ("original", QUESTION)
    assert [passage.id for passage in sources(record)] == ["refunds", "shipping"]
    assert (await handler.ctx.store.get("memory")).get_all()[-1].content.endswith(record.text)
    found = next(each for each in events if isinstance(each, ToolCallResult)).tool_output
    assert (GOOD in found.content, len(found.raw_output.source_nodes)) == (True, 2)


async def test_a_block_leaves_the_claim_nowhere(guard, agent, shop, fallback):
    memory, inner = Spy(token_limit=2000), agent(shop, SEARCH, f"{SHIPPING} {BAD} {GOOD}")
    handler = GuardedAgent(inner, guard).run(QUESTION, memory=memory)
    events, result = await watch(handler)
    assert "60 days" not in everything_in([events, result, memory.get_all()])
    assert "60 days" not in json.dumps(handler.ctx.to_dict())
    if agent is not workflow:  # There, the memory has taken the steps before the hand-off.
        assert "60 days" not in everything_in(memory.ever)
    record = record_of(guard, result)
    assert (record.served, record.text) == ("partial", f"{SHIPPING} \n\n{fallback}")
    last = [each for each in events if isinstance(each, AgentOutput)][-1]
    assert "".join(deltas(events)) == str(last) == str(result) == record.text
    assert memory.get_all()[-1].content.endswith(record.text)
    assert "Refunds?" in everything_in(memory.get_all())  # The model still knows what it did.


@pytest.mark.parametrize(
    ("settings", "pieces", "served", "awaited"),
    [
        ({}, 2, "partial", "fallback"),
        ({"stream": "answer"}, 1, "fallback", "fallback"),
        ({"stream": "after"}, 14, "original", "fallback"),
        ({"mode": "observe"}, 14, "original", "original"),
        ({"on_block": "trim"}, 1, "repaired", "repaired"),
    ],
    ids=str,
)
async def test_the_settings_with_and_without_a_reader(
    make_guard, shop, settings, pieces, served, awaited
):
    guard = make_guard(**settings)
    guarded = GuardedAgent(function_agent(shop, *[SEARCH, f"{SHIPPING} {BAD}"] * 2), guard)
    events, result = await watch(guarded.run(QUESTION))
    said = deltas(events[[type(each) for each in events].index(ToolCallResult) :])
    record = record_of(guard, result)
    assert (len(said), record.served, record.action) == (pieces, served, "block")
    assert "".join(said) == str(result) == record.text
    result = await guarded.run(QUESTION)
    record = record_of(guard, result)
    assert (record.served, record.text) == (awaited, str(result))


async def test_a_block_still_reports_an_action_that_succeeded(guard, fallback):
    def cancel_order(order: str):
        return {"action": "cancel_order", "order_id": order, "ok": True}

    done, memory = "I've cancelled order 77812.", Spy(token_limit=2000)
    steps = ("cancel_order", {"order": "77812"}), f"{BAD} {done}"
    inner = function_agent([cancel_order], *steps, system_prompt=GOOD)
    events, result = await watch(GuardedAgent(inner, guard).run("Cancel 77812.", memory=memory))
    assert "".join(deltas(events)) == str(result) == memory.ever[-1] == f"{done}\n\n{fallback}"
    assert result["rag_guard"]["served"] == "partial"


async def test_retry_calls_no_tool(make_guard, shop):
    guard, memory = make_guard(on_block="retry"), Memory.from_defaults()
    handler = GuardedAgent(function_agent(shop, SEARCH, BAD, GOOD), guard).run(
        QUESTION, memory=memory
    )
    events, result = await watch(handler)
    assert (deltas(events), str(result), result["rag_guard"]["served"]) == (
        [GOOD],
        GOOD,
        "repaired",
    )
    assert shop[0].query_engine.retriever.calls == 1
    assert (await memory.aget())[-1].content == GOOD
    assert "60 days" not in everything_in([events, await memory.aget_all()])


async def test_a_context_goes_on_after_a_raise_and_keeps_the_sources(guard, agent, shop):
    guarded = GuardedAgent(agent(shop, SEARCH, BAD, GOOD), guard, on_block="raise")
    ctx, memory, events = Context(guarded), Spy(token_limit=2000), []
    handler = guarded.run(QUESTION, ctx=ctx, memory=memory)
    with pytest.raises(AnswerBlocked) as blocked:
        async for event in handler.stream_events():
            events.append(event)
        await handler
    assert (blocked.value.verdict.served, deltas(events)) == ("nothing", [])
    assert "60 days" not in everything_in([events, memory.get_all(), ctx.to_dict()])
    record = record_of(guard, await guarded.run("Are you sure?", ctx=ctx, memory=memory))
    assert (record.question, record.grounding) == ("Are you sure?", "supported")


async def test_a_later_turn_is_checked_against_the_sources_of_an_earlier_one(guard, shop):
    guarded = GuardedAgent(function_agent(shop, SEARCH, "Anything else?", BAD), guard)
    memory = Memory.from_defaults()
    await guarded.run("Look it up, please.", memory=memory)
    record = record_of(guard, await guarded.run(QUESTION, memory=memory))
    assert (record.action, sources(record)[0].id) == ("block", "refunds")


async def test_a_note_in_a_contexts_state_supports_nothing(guard):
    async def note(ctx: Context, text: str):
        await ctx.store.set("state", {"policy": GOOD, "notes": [text]})
        return "Saved."

    guarded = GuardedAgent(function_agent([note], ("note", {"text": BAD}), "Noted!", BAD), guard)
    ctx = Context(guarded.agent)
    await guarded.run("Take a note.", ctx=ctx)
    record = record_of(guard, await guarded.run(QUESTION, ctx=ctx))
    assert (GOOD in kit.evidence(record), "60 days" in kit.evidence(record)) == (True, False)


async def test_a_cancelled_run_records_what_was_seen(guard, shop):
    inner = function_agent(shop, SEARCH, f"{GOOD} It is 60 days for HANG")
    handler = GuardedAgent(inner, guard, id="r1").run(QUESTION)
    events = []
    async for event in handler.stream_events():
        events.append(event)
        if deltas([event]):
            await handler.cancel_run()
    with pytest.raises(WorkflowCancelledByUser):
        await handler
    guard.flush()
    assert (guard.get("r1").served, [guard.get("r1").text]) == ("partial", deltas(events))
    assert "It is 60" not in json.dumps(handler.ctx.to_dict())


@pytest.mark.parametrize(("saved", "answer"), [(False, GOOD), (True, GOOD), (True, BAD)])
async def test_a_human_in_the_loop(guard, shop, saved, answer):
    async def confirm(ctx: Context) -> str:
        asked = InputRequiredEvent(prefix="Sure?")
        return (await ctx.wait_for_event(HumanResponseEvent, asked, "confirm")).response

    tools = [*shop, FunctionTool.from_defaults(confirm)]
    guarded = GuardedAgent(function_agent(tools, SEARCH, ("confirm", {}), answer), guard)
    handler = guarded.run(QUESTION)
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            break
    if saved:
        state = json.loads(json.dumps(handler.ctx.to_dict()))
        await handler.cancel_run()
        memory = await handler.ctx.store.get("memory")  # LlamaIndex leaves it out of the state.
        handler = guarded.run(ctx=Context.from_dict(guarded, state))
        await handler.ctx.store.set("memory", memory)
    handler.ctx.send_event(HumanResponseEvent(response="Yes"))
    events, result = await watch(handler)
    record = record_of(guard, result)
    assert (record.question, record.action) == (QUESTION, "pass" if answer == GOOD else "block")
    assert (GOOD in kit.evidence(record), BAD in kit.evidence(record)) == (True, False)
    assert BAD not in everything_in(events) + json.dumps(handler.ctx.to_dict())


@pytest.mark.parametrize(
    ("answer", "summary", "kept"), [(GOOD, GOOD, True), (GOOD, BAD, False), (BAD, GOOD, False)]
)
async def test_a_structured_response(guard, shop, answer, summary, kept):
    inner = function_agent(shop, SEARCH, answer, structured_output_fn=lambda _: {"said": summary})
    events, result = await watch(GuardedAgent(inner, guard).run(QUESTION))
    streamed = [each.output for each in events if isinstance(each, AgentStreamStructuredOutput)]
    assert (streamed, result.structured_response) == (
        ([{"said": GOOD}], {"said": GOOD}) if kept else ([], None)
    )
    assert kept or "60 days" not in everything_in(events)
    assert str(result) == record_of(guard, result).text
    if summary == BAD:
        assert (str(result), result["rag_guard_structured"]["served"]) == (GOOD, "nothing")


@pytest.mark.parametrize(
    ("agent", "answer"), [(function_agent, GOOD), (function_agent, BAD), (react_agent, BAD)]
)
async def test_a_tool_that_returns_directly(guard, agent, answer, fallback):
    direct = QueryEngineTool.from_defaults(kit.engine(answer), name="shop", return_direct=True)
    memory = Spy(token_limit=2000)
    guarded = GuardedAgent(agent([direct], SEARCH, GOOD), guard)
    events, result = await watch(guarded.run(QUESTION, memory=memory))
    assert str(result) == record_of(guard, result).text == (GOOD if answer == GOOD else fallback)
    assert memory.ever[-1].endswith(str(result))
    assert answer == GOOD or "60 days" not in everything_in([events, memory.ever])
    assert record_of(guard, await guarded.run("Sure?", memory=memory)).grounding == "supported"


async def test_the_answer_after_too_many_steps(guard, shop, fallback):
    inner = function_agent(shop, SEARCH, SEARCH, BAD, early_stopping_method="generate")
    memory = Spy(token_limit=2000)
    handler = GuardedAgent(inner, guard).run(QUESTION, memory=memory, max_iterations=2)
    events, result = await watch(handler)
    assert deltas(events) == [str(result)] == memory.ever[1:] == [fallback]
    assert "60 days" not in everything_in(events) + json.dumps(handler.ctx.to_dict())


async def test_react_replies_outside_its_format(guard, fallback):
    inner = ReActAgent(llm=Model(f"Thought: {BAD}", BAD, GOOD), system_prompt=GOOD)
    guarded = GuardedAgent(inner, guard)
    events, result = await watch(guarded.run(QUESTION))
    assert deltas(events) == [str(result)] == [fallback]
    assert "60 days" not in everything_in(events)
    assert deltas((await watch(guarded.run(QUESTION)))[0]) == [GOOD]


async def test_text_that_the_deltas_left_out_is_not_served(guard):
    class Uneven(Model):
        async def astream_chat(self, messages, **_):
            async def stream():
                yield ChatResponse(message=ChatMessage(BAD, role="assistant"), delta=GOOD)

            return stream()

    guarded = GuardedAgent(FunctionAgent(llm=Uneven(), system_prompt=GOOD), guard)
    events, result = await watch(guarded.run(QUESTION))
    assert (str(result), "60 days" in everything_in(events)) == (GOOD, False)


async def test_runs_at_once_have_their_own_options_and_evidence(guard):
    def reply(messages, **_):
        if messages[-1].role == "tool":
            return ChatMessage(GOOD, role="assistant")
        days = {"input": messages[-1].content}
        call = ToolCallBlock(tool_call_id="c", tool_name="shop", tool_kwargs=days)
        return ChatMessage([call], role="assistant")

    def found(query):
        return kit.nodes({"refunds": GOOD if query == "Ann" else BAD})

    engine = GuardedQueryEngine(kit.engine("I don't know.", found=found), guard)
    inner = FunctionAgent(llm=MockFunctionCallingLLM(response_generator=reply))
    guarded, inner.tools = GuardedAgent(inner, guard), [kit.tool(engine)]  # A later change counts.

    async def ask(name):
        with check_options(id=name):
            await watch(guarded.run(name))
        return guard.get(name).action, guard.get(name).answer

    assert await asyncio.gather(ask("Ann"), ask("Bo")) == [("pass", GOOD), ("block", GOOD)]


async def test_what_cannot_be_guarded_is_refused(guard):
    coder = CodeActAgent(code_execute_fn=lambda code: "", llm=Model())
    for inner in (coder, AgentWorkflow([coder])):
        with pytest.raises(TypeError, match=r"CodeActAgent.*acheck_agent_result"):
            GuardedAgent(inner, guard)
    with pytest.raises(TypeError, match=r"GuardedAgent\(AgentWorkflow"):
        await AgentWorkflow([GuardedAgent(function_agent([], BAD), guard)]).run(QUESTION)
