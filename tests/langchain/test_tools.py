"""Text beside tool calls, and tool results that a model wrote."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, dynamic_prompt
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.tools import create_retriever_tool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from rag_guard_langchain import GuardedRunnable, GuardMiddleware
from tests.langchain import kit
from tests.langchain.kit import BAD, FALLBACK, GOOD, QUESTION, TASK, collect, leaks, model, run

THREAD = {"configurable": {"thread_id": "t"}, "metadata": {"rag_guard_id": "mine"}}
MODES = ["values", "updates", "messages"]
SEARCH = create_retriever_tool(kit.Retriever(), "search", "Policies.")


def saying(content, id="call-1"):
    return kit.calling("search", id, query="refunds").model_copy(update={"content": content})


def everything(agent, way):
    """The messages of the final state, and all else that a client could have read."""
    stream = getattr(agent, way)(TASK, THREAD, stream_mode=MODES)
    chunks = list(stream) if way == "stream" else asyncio.run(collect(stream))
    history = list(agent.get_state_history(THREAD))
    return history[0].values["messages"], (chunks, history)


@pytest.fixture
def agent(guard, verdicts):
    def agent(tools, *replies):
        middleware = [GuardMiddleware(guard, on_verdict=verdicts.append)]
        return create_agent(
            model(*replies), tools, middleware=middleware, checkpointer=InMemorySaver()
        )

    return agent


@pytest.mark.parametrize("way", ["stream", "astream"])
@pytest.mark.parametrize(("aside", "kept"), [(GOOD, GOOD), (BAD, "")])
def test_text_beside_a_call_is_checked(agent, guard, verdicts, way, aside, kept):
    messages, rest = everything(agent([SEARCH], saying(""), saying(aside, "call-2"), GOOD), way)
    assert [m.text for m in messages if m.type == "ai"] == ["", kept, GOOD]
    assert [m.type for m in messages].count("tool") == 2 and not leaks(rest)
    assert [verdict.id for verdict in verdicts] == ["mine"]
    queued = [guard.get(item.id) for item in guard.queue.pending()]
    expected = [] if kept else [(BAD, "nothing", ("beside-tool-calls",))]
    assert [(record.answer, record.served, record.tags) for record in queued] == expected


@pytest.mark.parametrize(
    ("aside", "kept"),
    [("Let me look that up.", True), ("<think>It may be 45 days.</think>", True), (BAD, False)],
)
def test_text_beside_the_first_call_needs_no_review(agent, guard, aside, kept):
    messages, _ = everything(agent([SEARCH], saying(aside), GOOD), "stream")
    assert [m.text for m in messages if m.type == "ai"] == [aside if kept else "", GOOD]
    assert not guard.queue.pending()


def test_other_blocks_stay_beside_the_call(agent):
    thought = {"type": "thinking", "thinking": "Hm", "signature": "s"}
    reply = saying([thought, {"type": "text", "text": BAD}])
    assert agent([SEARCH], reply, GOOD).invoke(TASK, THREAD)["messages"][1].content == [thought]


@pytest.mark.parametrize("way", kit.WAYS)
@pytest.mark.parametrize(("aside", "kept"), [(GOOD, GOOD), (kit.MIXED, "")])
def test_a_wrapped_model_keeps_its_call(guard, way, aside, kept):
    given = [HumanMessage(QUESTION), saying(""), ToolMessage(GOOD, tool_call_id="call-1")]
    guarded = GuardedRunnable(model(saying(aside, "call-2")).bind_tools([SEARCH]), guard)
    message = run(guarded, way, given)
    kept = GOOD if "stream" in way else kept  # That sentence had passed, and left.
    assert (message.text.strip(), [call["id"] for call in message.tool_calls]) == (kept, ["call-2"])


def test_observe_mode_leaves_the_text(make_guard):
    middleware = [GuardMiddleware(make_guard(mode="observe"))]
    agent = create_agent(model(saying(BAD), GOOD), [SEARCH], middleware=middleware)
    assert agent.invoke(TASK)["messages"][1].text == BAD


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_a_wrapped_graph_loses_the_text_too(guard, way):
    inner = create_agent(model(saying(BAD), GOOD), [SEARCH], checkpointer=InMemorySaver())
    messages, rest = everything(GuardedRunnable(inner, guard), way)
    assert [m.text for m in messages if m.type == "ai"] == ["", GOOD] and not leaks(rest)
    assert messages[1].tool_calls and not inner.get_state(THREAD).next
    assert not leaks(GuardedRunnable(inner, guard).invoke(TASK, THREAD))


def test_a_paused_graph_resumes_without_the_text(guard):
    approval = [HumanInTheLoopMiddleware({"search": True})]
    llm = model(saying(BAD), GOOD)
    inner = create_agent(llm, [SEARCH], middleware=approval, checkpointer=InMemorySaver())
    guarded, approved = GuardedRunnable(inner, guard), {"decisions": [{"type": "approve"}]}
    states = guarded.invoke(TASK, THREAD), guarded.invoke(Command(resume=approved), THREAD)
    assert states[1]["messages"][-1].text == GOOD and not leaks(states)


def test_an_error_that_repeats_the_call_is_no_evidence(agent):
    graph = agent([SEARCH], kit.calling("search", wrong=BAD), BAD)
    assert graph.invoke(TASK, THREAD)["messages"][-1].text == FALLBACK


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
@pytest.mark.parametrize(("answer", "served"), [(GOOD, GOOD), (BAD, FALLBACK)])
def test_a_sub_agents_invention_is_no_evidence(agent, way, answer, served):
    helper = create_agent(model(saying(""), answer), [SEARCH])
    tools = direct(lambda query: helper.invoke({"messages": [query]})["messages"][-1].text, False)
    graph = agent(tools, saying(""), answer)
    for _ in range(2):  # The second turn has only the first one's result.
        assert run(graph, way, TASK, THREAD)["messages"][-1].text == served


@pytest.mark.parametrize(("answer", "served"), [(GOOD, GOOD), (BAD, FALLBACK)])
def test_an_agent_without_tools_reads_its_system_prompt(guard, answer, served):
    middleware = [dynamic_prompt(lambda _: f"Use this: {GOOD}"), GuardMiddleware(guard)]
    state = create_agent(model(answer), middleware=middleware).invoke(TASK)
    assert state["messages"][-1].text == served


def direct(answer, return_direct=True):
    @tool("search", return_direct=return_direct)
    def search(query: str) -> str:
        """Answers by itself."""
        return answer(query)

    return [search]


@pytest.mark.parametrize("way", ["stream", "astream"])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(("answer", "served"), [(GOOD, GOOD), (BAD, FALLBACK)])
def test_a_direct_answer_is_checked_once(agent, guard, verdicts, way, wrapped, answer, served):
    chain = kit.chain(model(answer))
    if wrapped:
        chain = GuardedRunnable(chain, guard, on_verdict=verdicts.append)
    messages, rest = everything(agent(direct(chain.invoke), saying("")), way)
    assert (messages[-1].type, messages[-1].text) == ("tool", served) and not leaks(rest)
    [verdict] = verdicts
    assert [p.id for p in guard.get(verdict.id).contexts if p.id] == ["refunds", "shipping"]


async def test_a_direct_tools_events_have_what_was_served(agent):
    graph = agent(direct(kit.chain(model(BAD)).invoke), saying(""))
    events = await collect(graph.astream_events(TASK, THREAD))
    ends = [event["data"]["output"].text for event in events if event["event"] == "on_tool_end"]
    assert ends == [FALLBACK] and not leaks(events)


def test_an_agent_inside_a_direct_tool_leaks_nowhere(agent):
    helper = create_agent(model(saying(""), BAD), [SEARCH])
    tools = direct(lambda query: helper.invoke({"messages": [query]})["messages"][-1].text)
    graph = agent(tools, saying(""))
    chunks = list(graph.stream(TASK, THREAD, stream_mode=[*MODES, "tools"], subgraphs=True))
    saved = list(graph.checkpointer.list(None))
    assert any(namespace for namespace, *_ in chunks) and not leaks(chunks, saved)
    assert any(each.config["configurable"]["checkpoint_ns"] for each in saved)


def test_the_tokens_of_a_tools_own_model_are_not_streamed(agent):
    graph = agent(direct(kit.chain(model("Ask again.")).invoke, False), saying(""), "Sorry.")
    messages = [message for message, _ in graph.stream(TASK, THREAD, stream_mode="messages")]
    assert [m.text for m in messages if m.text] == ["Ask again.", "Sorry."]


async def test_a_direct_result_that_no_model_wrote_is_left_alone(agent, verdicts):
    graph = agent(direct(lambda _: "Order 77 has left."), saying(""))
    events = await collect(graph.astream_events(TASK, THREAD))
    ends = [event["data"]["output"].text for event in events if event["event"] == "on_tool_end"]
    assert ends == ["Order 77 has left."] and not verdicts
