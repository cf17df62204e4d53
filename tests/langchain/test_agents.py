"""Agents and graphs."""

import asyncio
import operator
import time
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, after_model
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from langchain_core.tools import create_retriever_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

from rag_guard import AnswerBlocked, ConfigError, InputError
from rag_guard_langchain import GuardCallbackHandler, GuardedRunnable, GuardMiddleware, GuardNode
from rag_guard_langchain._compat import is_abandoned
from tests.langchain import kit
from tests.langchain.kit import BAD, FALLBACK, GOOD, QUESTION, TASK, collect, leaks, model, run

THREAD = {"configurable": {"thread_id": "t"}}
SEARCH = kit.calling("search", query="refunds")
MODES = ["values", "updates", "messages", "custom", "debug", "tasks", "checkpoints"]


def agent(llm, *middleware, artifacts=False, **options):
    form = "content_and_artifact" if artifacts else "content"
    search = create_retriever_tool(kit.Retriever(), "search", "Policies.", response_format=form)
    return create_agent(llm, [search], middleware=middleware, **options)


def chunks(graph, way, given=TASK, **options):
    stream = getattr(graph, way)(given, THREAD, **options)
    return list(stream) if way == "stream" else asyncio.run(collect(stream))


def said(tokens):
    return "".join(message.text for message, _ in tokens if isinstance(message, AIMessage))


def line(state, *steps, **options):
    graph = StateGraph(state).add_sequence([(f"step{i}", step) for i, step in enumerate(steps)])
    return graph.add_edge(START, "step0").compile(**options)


@pytest.fixture
def middleware(guard, verdicts):
    return GuardMiddleware(guard, on_verdict=verdicts.append)


@pytest.mark.parametrize("way", ["stream", "astream"])
@pytest.mark.parametrize(("answer", "served"), [(GOOD, GOOD), (BAD, FALLBACK)])
def test_the_middleware_leaks_nowhere(middleware, verdicts, way, answer, served):
    graph = agent(model(SEARCH, answer), middleware, checkpointer=InMemorySaver())
    streamed = chunks(graph, way, stream_mode=MODES)
    assert said(payload for mode, payload in streamed if mode == "messages") == served
    last = graph.get_state(THREAD).values["messages"][-1]
    assert (last.text, last.response_metadata["rag_guard"]) == (served, verdicts[0].summary())
    assert not leaks(streamed, list(graph.get_state_history(THREAD)))


async def test_the_middleware_closes_events_and_the_log(middleware):
    events = await collect(agent(model(SEARCH, BAD), middleware).astream_events(TASK))
    tokens = [e["data"]["chunk"].text for e in events if e["event"] == "on_chat_model_stream"]
    assert "".join(tokens) == FALLBACK and not leaks(events)
    patches = await collect(agent(model(SEARCH, BAD), middleware).astream_log(TASK))
    assert not leaks([patch.ops for patch in patches])


def test_a_model_that_other_middleware_swaps_in_is_hidden_too(middleware):
    graph = agent(model(lambda _: 1 / 0), middleware, ModelFallbackMiddleware(model(SEARCH, BAD)))
    assert said(chunks(graph, "stream", stream_mode="messages")) == FALLBACK


def test_the_record_of_an_agent(guard, middleware, verdicts):
    agent(model(SEARCH, GOOD), middleware, artifacts=True).invoke(TASK, THREAD)
    record = guard.get(verdicts[0].id)
    assert (record.question, record.session_id, record.tags) == (QUESTION, "t", ())
    assert [passage.id for passage in kit.sources(record)] == ["refunds", "shipping"]
    assert [(hop.query, len(hop.documents)) for hop in record.pipeline.hops] == [("refunds", 2)]


def test_tool_results_of_earlier_turns_are_evidence(guard, middleware, verdicts):
    llm = model(SEARCH, GOOD, "Shipping takes 5 days.")
    graph = agent(llm, middleware, checkpointer=InMemorySaver())
    graph.invoke(TASK, THREAD)
    graph.invoke({"messages": [("user", "And shipping?")]}, THREAD)
    record = guard.get(verdicts[1].id)
    assert (record.grounding, record.question) == ("supported", "And shipping?")
    assert [turn.content for turn in record.history] == [QUESTION, GOOD]


@pytest.mark.parametrize("form", ["middleware", "wrapper", "callback"])
@pytest.mark.parametrize(("answer", "action"), [("Hello!", "pass"), (GOOD, "block")])
def test_an_agent_that_called_no_tool_has_no_passages(guard, verdicts, form, answer, action):
    options = {"on_verdict": verdicts.append}
    if form == "middleware":
        agent(model(answer), GuardMiddleware(guard, **options)).invoke(TASK)
    elif form == "wrapper":
        GuardedRunnable(agent(model(answer)), guard, **options).invoke(TASK)
    else:
        agent(model(answer)).invoke(TASK, {"callbacks": [GuardCallbackHandler(guard, **options)]})
    assert [(v.action, kit.sources(guard.get(v.id))) for v in verdicts] == [(action, [])]


def test_passages_in_the_system_prompt(guard):
    graph = agent(model(GOOD), GuardMiddleware(guard, contexts="system_prompt"), system_prompt=GOOD)
    assert graph.invoke(TASK)["messages"][-1].text == GOOD


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
@pytest.mark.parametrize(("second", "served"), [(GOOD, GOOD), (BAD, FALLBACK), (SEARCH, FALLBACK)])
def test_the_middleware_retries_without_tools(guard, way, second, served):
    llm = model(SEARCH, BAD, second)
    messages = run(agent(llm, GuardMiddleware(guard, on_block="retry")), way, TASK)["messages"]
    assert [m.type for m in messages] == ["human", "ai", "tool", "ai"]
    assert messages[-1].text == served and not leaks(messages)
    assert BAD in llm.prompts[2][-1].text


def test_the_middleware_can_raise(guard):
    middleware = GuardMiddleware(guard, on_block="raise")
    graph = agent(model(SEARCH, BAD), middleware, checkpointer=InMemorySaver())
    with pytest.raises(AnswerBlocked):
        graph.invoke(TASK, THREAD)
    assert not leaks(graph.checkpointer.writes, graph.checkpointer.blobs)


def test_observe_mode_streams_tokens(make_guard):
    graph = agent(model(SEARCH, BAD), GuardMiddleware(make_guard(mode="observe")))
    tokens = chunks(graph, "stream", stream_mode="messages")
    assert said(tokens) == BAD and len(tokens) > 6


class Terms(BaseModel):
    """The terms."""

    length: str


@pytest.mark.parametrize("strategy", [ToolStrategy, ProviderStrategy])
@pytest.mark.parametrize("length", ["30 days", "60 fortnights"])
def test_structured_responses(middleware, strategy, length):
    reply = Terms(length=length).model_dump_json()
    reply = kit.calling("Terms", "call-2", length=length) if strategy is ToolStrategy else reply
    llm = model(SEARCH, reply)
    state = agent(llm, middleware, response_format=strategy(Terms)).invoke(TASK)
    expected = Terms(length=length) if length == "30 days" else None
    assert state.get("structured_response") == expected
    assert len(llm.prompts) == 2 and not leaks(state)


def test_middleware_wrapper_and_callback_make_one_record(guard, middleware, verdicts):
    guarded = GuardedRunnable(agent(model(SEARCH, BAD), middleware), guard, on_verdict=print)
    guarded.invoke(TASK, {"callbacks": [GuardCallbackHandler(guard, on_verdict=verdicts.append)]})
    assert len(verdicts) == len(guard.queue.pending()) == 1


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("stream", {}),
        ("astream", {"stream_mode": "values"}),
        ("stream", {"stream_mode": "messages"}),
        ("astream", {"stream_mode": "messages", "subgraphs": True}),
        ("astream", {"stream_mode": MODES}),
        ("stream", {"stream_mode": MODES, "subgraphs": True}),
        ("stream", {"stream_mode": MODES, "version": "v2"}),
    ],
)
def test_a_wrapped_graph_streams_in_every_mode(guard, way, options):
    def make(answer):
        return agent(model(SEARCH, answer), checkpointer=InMemorySaver())

    bare = chunks(make(GOOD), way, **options)
    passed = chunks(GuardedRunnable(make(GOOD), guard), way, **options)
    blocked = chunks(GuardedRunnable(make(BAD), guard), way, **options)
    steps = [sum("AIMessageChunk" not in repr(c) for c in each) for each in (passed, bare)]
    assert steps[0] == steps[1] and GOOD in repr(passed)
    assert {type(chunk) for chunk in (*bare, *passed, *blocked)} == {type(bare[0])}
    assert FALLBACK in repr(blocked) and not leaks(blocked)


@pytest.mark.parametrize("way", ["invoke", "ainvoke", "stream", "astream"])
def test_a_wrapped_graph_saves_what_was_served(guard, way):
    guarded = GuardedRunnable(agent(model(SEARCH, BAD, GOOD), checkpointer=InMemorySaver()), guard)
    chunks(guarded, way) if "stream" in way else run(guarded, way, TASK, THREAD)
    state = guarded.get_state(THREAD)
    assert [message.text for message in state.values["messages"]][3:] == [FALLBACK]
    assert not state.next and not leaks(guarded.invoke(TASK, THREAD))
    history = list(guarded.get_state_history(THREAD))
    assert len(history) == 5 + 3 and not leaks(
        history, list(guarded.runnable.checkpointer.list(None))
    )


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
def test_a_wrapped_graph_that_fails_keeps_its_steps(guard, way):
    outcomes = [lambda: None, lambda: 1 / 0]
    steps = retrieve, generate(BAD), lambda _: outcomes.pop()()
    guarded = GuardedRunnable(line(State, *steps, checkpointer=InMemorySaver()), guard)
    with pytest.raises(ZeroDivisionError):
        run(guarded, way, {"question": QUESTION}, THREAD)
    assert guarded.get_state(THREAD).next == ("step2",)
    assert run(guarded, way, None, THREAD)["answer"] == FALLBACK
    assert not leaks(guarded.get_state(THREAD).values)


def until(condition):
    """For what LangGraph does on another thread."""
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("way", ["invoke", "ainvoke", "stream"])
def test_a_wrapped_agent_saves_its_tool_calls_before_it_answers(guard, way):
    def saved():
        return guarded.get_state(THREAD).values.get("messages", [])

    def answer(_):
        until(lambda: len(saved()) == 5)
        assert [message.text for message in saved()[1::2]] == ["Let me look.", ""]
        return BAD

    @after_model
    def nothing_unchecked_is_saved(state, runtime):
        assert not leaks(list(saver.list(None)))

    first = SEARCH.model_copy(update={"content": "Let me look."})
    second = kit.calling("search", "call-2", query="more").model_copy(update={"content": BAD})
    llm, saver = model(first, second, answer), InMemorySaver()
    if way == "ainvoke":  # The loop must be free to save.
        llm.__class__ = Threaded
    guarded = GuardedRunnable(agent(llm, nothing_unchecked_is_saved, checkpointer=saver), guard)
    chunks(guarded, way, stream_mode=MODES) if way == "stream" else run(guarded, way, TASK, THREAD)
    assert saved()[-1].text == FALLBACK and not leaks(list(saver.list(None)))
    assert len(guard.queue.pending()) == 2


class Threaded(kit.Model):
    async def _agenerate(self, messages, **_):
        return await asyncio.to_thread(self._generate, messages)


@pytest.mark.parametrize(
    "update",
    [
        lambda state: {"answer": BAD},
        lambda state: {"messages": [{"role": "assistant", "content": BAD}]},
        lambda state: {"draft": model(BAD).invoke(QUESTION).text},
    ],
)
def test_a_step_that_may_hold_the_answer_is_not_saved_early(guard, update):
    class Drafting(MessagesState):
        draft: str
        answer: str
        context: list

    saver = InMemorySaver()
    steps = lambda _: {"context": [GOOD]}, update, lambda _: {"answer": BAD}
    GuardedRunnable(line(Drafting, *steps, checkpointer=saver), guard).invoke(TASK, THREAD)
    assert not leaks(list(saver.list(None)))


def test_the_input_of_a_later_step_does_not_leak(guard):
    def send(state):
        return Command(goto=Send("log", {"entry": state["answer"]}))

    graph = StateGraph(State).add_sequence([retrieve, ("write", generate(BAD)), send])
    graph.add_node("log", lambda _: {}).add_edge(START, "retrieve")
    guarded = GuardedRunnable(graph.compile(checkpointer=(saver := InMemorySaver())), guard)
    streamed = chunks(guarded, "stream", {"question": QUESTION}, stream_mode=MODES)
    assert FALLBACK in repr(streamed) and not leaks(streamed, list(saver.list(None)))


class Failing(kit.Model):
    def _stream(self, messages, **_):
        for chunk in super()._stream(messages):
            if chunk.text == " Overloaded":
                raise ConnectionError
            yield chunk


def test_a_wrapped_agent_whose_model_fails_keeps_its_calls_and_can_resume(guard):
    llm = Failing(replies=[SEARCH, f"{GOOD} That is all there is. Overloaded", GOOD])
    guarded = GuardedRunnable(agent(llm, checkpointer=InMemorySaver()), guard)
    with pytest.raises(ConnectionError):
        chunks(guarded, "stream", stream_mode="messages")
    assert guarded.get_state(THREAD).next == ("model",)
    _, call, result, answer = guarded.invoke(None, THREAD)["messages"]
    assert (call.tool_calls[0]["id"], answer.text) == (result.tool_call_id, GOOD)


def test_a_block_leaves_the_call_whose_text_it_repeats(guard):
    again = kit.calling("search", "call-2", query="more").model_copy(update={"content": GOOD})
    graph = GuardedRunnable(agent(model(SEARCH, again, kit.MIXED)), guard)
    *_, call, result, answer = graph.invoke(TASK)["messages"]
    assert (call.text, answer.text) == (GOOD, FALLBACK)
    assert call.tool_calls[0]["id"] == result.tool_call_id


class Pausing(kit.Model):
    def _stream(self, messages, **_):
        for chunk in super()._stream(messages):
            if chunk.text == " Later":
                until(lambda: is_abandoned(get_config()))
            yield chunk


@pytest.mark.parametrize("form", ["middleware", "subgraph", "invoke", "stream"])
def test_a_sync_client_that_leaves_stops_the_model(guard, middleware, verdicts, form):
    llm = Pausing(replies=[f"{GOOD} And then Later comes. Shipping takes 5 days. The end"])
    messages = [("system", GOOD), ("user", QUESTION)]
    wrapped = GuardedRunnable(llm, guard, on_verdict=verdicts.append)
    graph = agent(llm, middleware)
    if form == "subgraph":
        graph = line(MessagesState, graph)
    elif form != "middleware":
        graph = line(MessagesState, lambda _: {"messages": [run(wrapped, form, messages)]})
    stream = graph.stream({"messages": messages}, stream_mode="messages", subgraphs=True)
    _, (first, _) = next(stream)
    stream.close()
    [record] = (guard.get(verdict.id) for verdict in verdicts)
    assert (record.served, record.text) == ("partial", first.text) and " comes." not in llm.tokens


async def test_events_show_a_structured_answer_once(guard):
    class Reply(BaseModel):
        answer: str

    reply = Reply(answer=GOOD).model_dump_json()
    graph = agent(model(SEARCH, reply), response_format=ProviderStrategy(Reply))
    events = await collect(GuardedRunnable(graph, guard).astream_events(TASK))
    tokens = [e["data"]["chunk"].text for e in events if e["event"] == "on_chat_model_stream"]
    assert "".join(tokens) == reply


def test_a_subgraph_with_a_memory_reads_its_last_call(guard):
    counter = line(State, lambda _: {"steps": ["once"]}, checkpointer=True)
    steps = [lambda _: counter.invoke({}) and {"answer": " ".join(counter.invoke({})["steps"])}]

    def answers(wrap):
        graph = wrap(line(State, *steps, checkpointer=InMemorySaver()))
        return [graph.invoke({"context": []}, THREAD)["answer"] for _ in range(2)]

    assert answers(lambda graph: GuardedRunnable(graph, guard)) == answers(lambda graph: graph)


def test_a_wrapped_graph_refuses_to_save_each_step_at_once(guard):
    guarded = GuardedRunnable(agent(model(GOOD), checkpointer=InMemorySaver()), guard)
    with pytest.raises(ConfigError, match="GuardMiddleware"):
        guarded.invoke(TASK, THREAD, durability="sync")


def test_other_forms_of_invoking_a_graph(guard):
    output = GuardedRunnable(agent(model(SEARCH, BAD)), guard).invoke(TASK, version="v2")
    assert type(output).__name__ == "GraphOutput" and output.value["messages"][-1].text == FALLBACK
    updates = GuardedRunnable(agent(model(SEARCH, BAD)), guard).invoke(TASK, stream_mode="updates")
    assert updates[-1]["model"]["messages"][-1].text == FALLBACK


async def test_events_of_a_wrapped_graph(guard):
    events = await collect(GuardedRunnable(agent(model(SEARCH, BAD)), guard).astream_events(TASK))
    kinds = {event["event"] for event in events}
    assert {"on_tool_end", "on_chat_model_stream"} <= kinds and not leaks(events)


class State(TypedDict, total=False):
    question: str
    context: list
    answer: str
    steps: Annotated[list, operator.add]


def retrieve(state):
    return {"context": kit.Retriever().invoke(state["question"]), "steps": ["retrieve"]}


def generate(answer):
    return lambda state: {"answer": (kit.PROMPT | model(answer)).invoke(state).text}


@pytest.mark.parametrize("way", ["invoke", "stream"])
def test_an_interrupt_is_no_answer(guard, verdicts, way):
    steps = retrieve, lambda _: {"steps": [interrupt("Go on?")]}, generate(BAD)
    graph = line(State, *steps, checkpointer=InMemorySaver())
    guarded = GuardedRunnable(graph, guard, on_verdict=verdicts.append)
    paused = getattr(guarded, way)({"question": QUESTION}, THREAD)
    assert "__interrupt__" in (paused if way == "invoke" else list(paused)[-1]) and not verdicts
    assert guarded.invoke(Command(resume="yes"), THREAD)["answer"] == FALLBACK
    assert guard.get(verdicts[0].id).question == QUESTION
    assert graph.get_state(THREAD).values["answer"] == FALLBACK


@pytest.mark.parametrize("method", ["invoke", "stream"])
def test_a_wrapper_in_a_node_leaks_nowhere(guard, method):
    guarded = GuardedRunnable(kit.message_chain(model(kit.MIXED)), guard)

    def answer(state):
        reply = getattr(guarded, method)(state["messages"][-1].text)
        return {"messages": [kit.total(reply) if method == "stream" else reply]}

    graph = line(MessagesState, answer, checkpointer=InMemorySaver())
    streamed = chunks(graph, "stream", stream_mode=MODES)
    tokens = [payload for mode, payload in streamed if mode == "messages"]
    assert said(tokens) == graph.get_state(THREAD).values["messages"][-1].text
    assert len(tokens) == (2 if method == "stream" else 1)
    assert not leaks(streamed, list(graph.get_state_history(THREAD)))


@pytest.mark.parametrize(
    ("way", "subgraphs"), [("stream", False), ("stream", True), ("astream", True)]
)
def test_a_wrapped_subgraph_leaks_nowhere(guard, way, subgraphs):
    inner, saver = GuardedRunnable(agent(model(SEARCH, kit.MIXED)), guard), InMemorySaver()
    graph = line(MessagesState, inner, checkpointer=saver)
    streamed = chunks(graph, way, stream_mode=MODES, subgraphs=subgraphs)
    served = graph.get_state(THREAD).values["messages"][-1].text
    assert said(chunk[-1] for chunk in streamed if chunk[-2] == "messages") == served
    assert served.endswith(FALLBACK) and not leaks(streamed, list(saver.list(None)))
    assert any(chunk[-2] == "updates" and "tools" in chunk[-1] for chunk in streamed) == subgraphs


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
@pytest.mark.parametrize(("answer", "served"), [(GOOD, GOOD), (BAD, FALLBACK)])
def test_the_node_in_a_graph(guard, way, answer, served):
    graph = line(State, retrieve, generate(answer), GuardNode(guard))
    state = run(graph, way, {"question": QUESTION})
    assert (state["answer"], state["steps"]) == (served, ["retrieve"])


@pytest.mark.parametrize("mode", ["messages", "updates", "values", "saved", "events"])
def test_the_node_refuses_a_run_that_shows_the_answer_first(guard, verdicts, mode):
    node, saver = GuardNode(guard, on_verdict=verdicts.append), InMemorySaver()
    graph = line(State, retrieve, generate(GOOD), node, checkpointer=mode == "saved" and saver)
    with pytest.raises(ConfigError, match="GuardedRunnable"):
        if mode == "events":
            asyncio.run(collect(graph.astream_events({"question": QUESTION})))
        elif mode == "saved":
            graph.invoke({"question": QUESTION}, THREAD)
        else:
            chunks(graph, "stream", {"question": QUESTION}, stream_mode=mode)
    assert not verdicts


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_the_node_refuses_a_stream_in_the_modes_of_invoke(guard, way):
    graph = line(State, retrieve, generate(GOOD), GuardNode(guard))
    with pytest.raises(ConfigError, match="GuardedRunnable"):
        chunks(graph, way, {"question": QUESTION}, stream_mode=["updates", "values"])


@pytest.mark.parametrize("settings", [{"mode": "observe"}, {"stream": "after"}])
def test_the_node_records_a_stream_that_it_need_not_hold(make_guard, verdicts, settings):
    node = GuardNode(make_guard(**settings), on_verdict=verdicts.append)
    graph = line(State, retrieve, generate(BAD), node)
    assert said(chunks(graph, "stream", {"question": QUESTION}, stream_mode="messages")) == BAD
    assert [(v.action, v.served) for v in verdicts] == [("block", "original")]


def test_the_node_in_a_chain_returns_the_whole_state(guard):
    state = {"question": QUESTION, "context": [kit.REFUNDS], "answer": BAD}
    step = RunnablePassthrough() | GuardNode(guard)
    assert step.invoke(state) == {**state, "answer": FALLBACK}
    graph = line(State, lambda state: {"steps": sorted(step.invoke(state))})
    assert graph.invoke(state)["steps"] == ["answer", "context", "question", "steps"]


class Appending(TypedDict):
    messages: Annotated[list, operator.add]


class Replacing(TypedDict):
    messages: list


@pytest.mark.parametrize("state", [MessagesState, Appending, Replacing])
@pytest.mark.parametrize(("answer", "served"), [("Hello!", "Hello!"), (BAD, FALLBACK)])
def test_the_node_replaces_a_message_under_any_reducer(guard, state, answer, served):
    def reply(current):
        earlier = current["messages"] if state is Replacing else []
        return {"messages": [*earlier, model(answer).invoke(QUESTION)]}

    given = {"messages": [HumanMessage(QUESTION, id="q")]}
    messages = line(state, reply, GuardNode(guard)).invoke(given)["messages"]
    assert [message.text for message in messages] == [QUESTION, served]
    assert "rag_guard" in messages[-1].response_metadata


@pytest.mark.parametrize("given", [BAD, AIMessage(BAD), {"answer": BAD}, {"context": [GOOD]}])
def test_the_node_refuses_what_is_no_such_state(guard, given):
    with pytest.raises(InputError, match="GuardedRunnable") as caught:
        (RunnableLambda(lambda _: given) | GuardNode(guard)).invoke(QUESTION)
    assert not leaks(caught.value)
