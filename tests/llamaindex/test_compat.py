"""Canaries: each fails by name when a release of LlamaIndex changes an internal that we use."""

import asyncio
import threading

import pytest
from llama_index.core.agent.workflow import AgentWorkflow, ReActAgent
from llama_index.core.agent.workflow.prompts import DEFAULT_STATE_PROMPT
from llama_index.core.base.response.schema import AsyncStreamingResponse, PydanticResponse
from llama_index.core.chat_engine import (
    CondensePlusContextChatEngine,
    CondenseQuestionChatEngine,
    ContextChatEngine,
    SimpleChatEngine,
)
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.query_engine import CitationQueryEngine, MultiStepQueryEngine
from llama_index.core.workflow import Event
from pydantic import BaseModel

from rag_guard_llamaindex import _compat
from tests.llamaindex import kit
from tests.llamaindex.kit import GOOD, QUESTION


def listen(entered=lambda span: None, left=lambda span, result: None):
    class Listener(_compat.SpanListener):
        def entered(self, span):
            entered(span)

        def left(self, span, result):
            left(span, result)

    get_dispatcher().add_span_handler(Listener())


async def test_a_span_tells_its_method_query_parent_and_result(ask):
    spans, results = {}, {}
    listen(lambda span: spans.update({span.id: span}), lambda s, r: results.update({s.id: r}))
    engine = kit.engine(GOOD)
    response = await ask(engine, QUESTION)

    [query] = [s for s in spans.values() if s.calls(type(engine), "query", "aquery")]
    [retrieval] = [s for s in spans.values() if s.calls(kit.Shelf, "retrieve", "aretrieve")]
    assert query.query == retrieval.query == QUESTION
    assert results[query.id] is response
    assert results[retrieval.id] == response.source_nodes
    assert retrieval.parent_id in spans


def test_a_span_that_fails_is_left_without_a_result():
    results = {}
    listen(left=lambda span, result: results.update({span.method: result}))
    with pytest.raises(RuntimeError):
        kit.engine(RuntimeError()).query(QUESTION)
    assert results["retrieve"] and results["query"] is None


async def test_a_chat_stream_can_be_taken_before_the_engine_reads_it(ask, read):
    streams, taken = [], threading.Event()

    def take(span):
        if span.reads_chat_stream:
            streams.append(_compat.take_stream(span.instance))
            taken.set()

    listen(take)
    response = await ask(
        SimpleChatEngine.from_defaults(llm=kit.model(GOOD)), QUESTION, "stream_chat"
    )
    assert await asyncio.to_thread(taken.wait, 30)
    assert "".join(await read(response)) == ""
    [stream] = streams
    replies = [each async for each in stream] if hasattr(stream, "__aiter__") else list(stream)
    assert "".join(each.delta for each in replies) == GOOD


@pytest.mark.parametrize("in_workflow", [False, True])
async def test_one_span_runs_an_agent_from_its_question_to_its_result(in_workflow):
    runs = []
    listen(left=lambda span, result: span.runs_agent and runs.append((span, result)))
    agent = ReActAgent(llm=kit.model(f"Thought: I know.\nAnswer: {GOOD}"))
    output = await (AgentWorkflow([agent]) if in_workflow else agent).run(QUESTION)
    [(span, stop)] = runs
    assert span.arguments["start_event"].get("user_msg") == QUESTION
    assert stop.result is output


@pytest.mark.parametrize("in_workflow", [False, True])
async def test_an_agents_steps_can_be_intercepted_and_their_events_taken(in_workflow):
    names, taken, states = [], [], []

    async def around(name, step, ctx, *args, **kwargs):
        names.append(name)
        states.append(await _compat.agent_state(ctx))
        return await step(_compat.tapped(ctx, taken.append), *args, **kwargs)

    llm = kit.model("Thought: Hm.\nAction: shop\nAction Input: {}")
    agent = ReActAgent(llm=llm, early_stopping_method="generate")
    inner = AgentWorkflow([agent], early_stopping_method="generate") if in_workflow else agent
    twin = _compat.intercepted(inner, around)
    events, _ = await kit.watch(twin.run(QUESTION, max_iterations=2))
    assert vars(twin) is vars(inner)
    turn = ["model_step", "closing_step"]
    assert names == [*turn, "tool_step", "closing_step", *turn, "early_stop"]
    assert len(events) == 1 < len(taken) and all(isinstance(each, Event) for each in taken)
    last = states[-1]
    assert (last["question"], last["calls"][0].tool_name) == (QUESTION, "shop")
    assert (last["memory"].get_all()[0].content, last["agent"]) == (
        QUESTION,
        agent.name if in_workflow else None,
    )


def test_the_memory_and_the_prefix_of_a_chat_engine():
    memory = ChatMemoryBuffer.from_defaults()
    options = {"llm": kit.model(GOOD), "memory": memory}
    prefixed = [
        SimpleChatEngine.from_defaults(system_prompt="Be brief.", **options),
        ContextChatEngine.from_defaults(kit.Shelf(), system_prompt="Be brief.", **options),
    ]
    others = [
        CondensePlusContextChatEngine.from_defaults(kit.Shelf(), **options),
        CondenseQuestionChatEngine.from_defaults(kit.engine(GOOD), **options),
    ]
    for engine in prefixed:
        assert [each.content for each in _compat.prefix_messages(engine)] == ["Be brief."]
    for engine in (*prefixed, *others):
        [found] = _compat.memories_of(engine).values()
        assert found is memory


def test_a_duplicate_shares_neither_metadata_nor_nodes():
    class Window(BaseModel):
        days: int

    response = PydanticResponse(Window(days=30), kit.nodes(), {"key": "value"})
    twin = _compat.duplicate(response)
    twin.metadata.clear()
    twin.source_nodes.clear()
    assert type(twin) is PydanticResponse and twin.days == 30
    assert response.metadata == {"key": "value"} and len(response.source_nodes) == 2


async def test_an_async_stream_can_read_the_one_that_it_was_copied_from():
    async def tokens():
        yield GOOD

    response = AsyncStreamingResponse(tokens())
    twin = _compat.duplicate(response)
    twin.response_gen = response.async_response_gen()
    _compat.renew_lock(twin)
    assert str(await asyncio.wait_for(twin.get_response(), 30)) == GOOD


@pytest.mark.parametrize(
    "composed",
    [
        lambda inner: kit.sub_questions(inner, GOOD),
        lambda inner: MultiStepQueryEngine(inner, lambda query, metadata: query, num_steps=1),
    ],
    ids=["sub-question", "multi-step"],
)
def test_how_a_sub_answer_starts(composed):
    nodes = composed(kit.engine(GOOD)).query(QUESTION).source_nodes
    assert _compat.SUB_ANSWER.match(nodes[0].text)
    assert not _compat.SUB_ANSWER.match(nodes[-1].text)


def test_what_follows_an_agents_state():
    prompt = DEFAULT_STATE_PROMPT.format(state="the state", msg=QUESTION)
    state, _, asked = prompt.partition(_compat.BEFORE_MESSAGE)
    assert "the state" in state and asked.strip() == QUESTION


def test_the_default_prompts_are_known():
    llm = kit.model(GOOD)
    CitationQueryEngine(kit.Shelf(), llm=llm).query(QUESTION)
    ContextChatEngine.from_defaults(kit.Shelf(), llm=llm).chat(QUESTION)
    for prompt in llm.prompts:
        assert prompt.splitlines()[0].removeprefix("system: ").strip() in _compat.default_lines()
