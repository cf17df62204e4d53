"""What an agent or a graph streams agrees with its state and its record, whatever happens."""

import asyncio
from functools import partial

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, ModelResponse, wrap_model_call
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import create_retriever_tool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState

from rag_guard import AnswerBlocked
from rag_guard_langchain import GuardedRunnable, GuardMiddleware
from tests.langchain import kit
from tests.langchain.kit import BAD, FALLBACK, GOOD, MIXED, TASK, collect, leaks, model
from tests.langchain.test_agents import SEARCH, THREAD, agent, chunks, line

FINDS = create_retriever_tool(kit.Retriever(), "search", "Policies.")
SOUND = f"{GOOD} Shipping takes 5 days. Ask us again."
SENTENCES = [f"{GOOD} ", "Shipping takes 5 days. ", "Ask us again."]
CUT = [f"{GOOD} ", f"\n\n{FALLBACK}"]


@pytest.fixture(params=["middleware", "wrapper"])
def guarded(request, make_guard, verdicts):
    def guarded(llm, tools=(FINDS,), **settings):
        guard, options = make_guard(**settings), {"on_verdict": verdicts.append}
        make = partial(create_agent, llm, tools, checkpointer=InMemorySaver())
        if request.param == "wrapper":
            return GuardedRunnable(make(), guard, **options)
        return make(middleware=[GuardMiddleware(guard, **options)])

    return guarded


def texts(graph, way="stream", **options):
    tokens = chunks(graph, way, stream_mode="messages", **options)
    messages = (token[1][0] if options.get("subgraphs") else token[0] for token in tokens)
    return [m.text for m in messages if isinstance(m, AIMessage) and m.text]


def last(graph):
    return graph.get_state(THREAD).values["messages"][-1]


@pytest.mark.parametrize(
    ("settings", "answer", "pieces", "served"),
    [
        ({}, SOUND, SENTENCES, "original"),
        ({}, MIXED, CUT, "partial"),
        ({"stream": "answer"}, SOUND, [SOUND], "original"),
        ({"stream": "answer"}, MIXED, [FALLBACK], "fallback"),
        ({"stream": "after"}, "In 60 fortnights.", ["In", " 60", " fortnights."], "original"),
        ({"on_block": "trim"}, f"{GOOD} {BAD} Thanks.", [f"{GOOD} ", "Thanks."], "repaired"),
    ],
)
def test_the_settings_are_obeyed(guarded, verdicts, settings, answer, pieces, served):
    graph = guarded(model(SEARCH, answer), **settings)
    assert texts(graph) == pieces
    assert [(v.text, v.served) for v in verdicts] == [("".join(pieces), served)]
    assert last(graph).text == verdicts[0].text


def test_after_still_blocks_what_is_not_streamed(guarded):
    graph = guarded(model(SEARCH, BAD), stream="after")
    assert graph.invoke(TASK, THREAD)["messages"][-1].text == FALLBACK


def test_calls_and_results_come_in_their_order(guarded):
    tokens = chunks(guarded(model(SEARCH, SOUND)), "stream", stream_mode="messages")
    assert [about["langgraph_node"] for _, about in tokens] == ["model", "tools", *["model"] * 3]
    assert tokens[0][0].tool_calls == SEARCH.tool_calls


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_as_a_subgraph(guarded, way):
    assert texts(line(MessagesState, guarded(model(SEARCH, MIXED))), way, subgraphs=True) == CUT


def test_a_block_that_is_raised_says_what_had_left(guarded, verdicts):
    graph, seen = guarded(model(SEARCH, MIXED), on_block="raise"), []
    with pytest.raises(AnswerBlocked):
        seen.extend(m for m, _ in graph.stream(TASK, THREAD, stream_mode="messages"))
    assert [(v.text, v.served) for v in verdicts] == [(seen[-1].text, "partial")]
    assert not leaks(seen, list(graph.get_state_history(THREAD)))


def test_a_second_attempt_is_streamed_once(guard):
    graph = agent(model(SEARCH, MIXED, SOUND), GuardMiddleware(guard, on_block="retry"))
    assert texts(graph) == [SOUND]


class Failing(kit.Model):
    def _stream(self, messages, **options):
        for chunk in super()._stream(messages, **options):
            if "Ask" in chunk.text:
                raise ConnectionError
            yield chunk


def test_a_model_that_fails_leaves_a_record_of_what_was_seen(guarded, verdicts):
    with pytest.raises(ConnectionError):
        texts(guarded(Failing(replies=[SEARCH, SOUND])))
    assert [(v.text, v.served) for v in verdicts] == [(SENTENCES[0], "partial")]


def test_a_model_that_takes_over_has_the_answer(guard, verdicts):
    ours = GuardMiddleware(guard, on_verdict=verdicts.append)
    graph = agent(Failing(replies=[SEARCH, SOUND]), ours, ModelFallbackMiddleware(model(SOUND)))
    assert texts(graph) == [SENTENCES[0], *SENTENCES]
    assert [verdict.text for verdict in verdicts] == [SOUND]


async def test_a_client_that_leaves_is_recorded(guarded, verdicts):
    class Endless(kit.Model):
        async def _astream(self, messages, **options):
            async for chunk in super()._astream(messages, **options):
                if "Ask" in chunk.text:
                    await asyncio.Event().wait()
                yield chunk

    graph = guarded(Endless(replies=[SEARCH, SOUND]))
    stream = graph.astream(TASK, THREAD, stream_mode="messages")
    while (await anext(stream))[0].text != SENTENCES[0]:
        pass
    await stream.aclose()
    assert [(v.text, v.served) for v in verdicts] == [(SENTENCES[0], "partial")]
    assert last(graph).type == "tool"


@pytest.mark.parametrize(
    ("change", "pieces"),
    [
        (lambda text: f"{text} Bye.", [*SENTENCES[:2], "Ask us again. Bye."]),
        (lambda text: f"{text} {BAD}", [*SENTENCES[:2], f"\n\n{FALLBACK}"]),
        (lambda text: text.upper(), [*SENTENCES[:2], SOUND.upper()]),
    ],
)
def test_what_other_middleware_makes_of_a_reply_is_checked_and_sent(guard, change, pieces):
    @wrap_model_call
    def edit(request, handler):
        [reply] = handler(request).result
        return ModelResponse(
            [reply.model_copy(update={"content": reply.text and change(reply.text)})]
        )

    assert texts(agent(model(SEARCH, SOUND), GuardMiddleware(guard), edit)) == pieces


@pytest.mark.parametrize(("answer", "delivered"), [(SOUND, True), (MIXED, False)])
def test_reasoning_content_waits_for_the_verdict(guarded, answer, delivered):
    class Reasoning(kit.Model):
        def _stream(self, messages, **options):
            thought = {"reasoning_content": "Say it plainly."} if self.prompts else {}
            yield ChatGenerationChunk(message=AIMessageChunk("", additional_kwargs=thought))
            yield from super()._stream(messages, **options)

    graph = guarded(Reasoning(replies=[SEARCH, answer]))
    tokens = chunks(graph, "stream", stream_mode="messages")
    assert "plainly" not in repr(tokens[:-1])
    assert ("plainly" in repr(tokens[-1])) == ("plainly" in repr(last(graph))) == delivered


async def test_the_middleware_under_a_wrapper_streams_once(guard, verdicts):
    def graph():
        inner = agent(model(SEARCH, MIXED), GuardMiddleware(guard, on_verdict=verdicts.append))
        return GuardedRunnable(inner, guard, on_verdict=verdicts.append)

    events = await collect(graph().astream_events(TASK))
    tokens = [e["data"]["chunk"].text for e in events if e["event"] == "on_chat_model_stream"]
    assert list(filter(None, tokens)) == texts(graph()) == CUT and len(verdicts) == 2


@pytest.mark.parametrize("method", ["invoke", "stream"])
def test_a_wrapped_model_in_a_node_streams_its_text_and_its_call(guard, method):
    reply = SEARCH.model_copy(update={"content": MIXED})
    llm = GuardedRunnable(model(reply).bind_tools(["search"]), guard)

    def answer(state):
        return {"messages": [kit.run(llm, method, [("system", GOOD), *state["messages"]])]}

    graph = line(MessagesState, answer, checkpointer=InMemorySaver())
    streamed = kit.total(m for m, _ in chunks(graph, "stream", stream_mode="messages"))
    for message in (streamed, last(graph)):
        assert (message.text, message.tool_calls) == (CUT[0], SEARCH.tool_calls)


@pytest.mark.parametrize(
    ("answer", "pieces"), [(SOUND, [*SENTENCES, "query", "yes"]), (MIXED, CUT)]
)
def test_a_graphs_other_models_do_not_hold_up_its_answer(guard, verdicts, answer, pieces):
    def step(text):
        return lambda state: model(text).invoke(state["messages"]) and {}

    def reply(state):
        return {"messages": [model(answer).invoke([("system", SOUND), *state["messages"]])]}

    graph = line(MessagesState, step("query"), reply, step("yes"))
    assert texts(GuardedRunnable(graph, guard, on_verdict=verdicts.append)) == pieces
    assert len(verdicts) == 1


def test_a_client_that_leaves_a_wrapped_graph_stops_its_model(guard, verdicts):
    def tokens():
        yield from SOUND.partition("Ask")[:1]
        while True:
            yield "on "

    class Endless(kit.Model):
        def _stream(self, messages, **options):
            yield from (ChatGenerationChunk(message=AIMessageChunk(token)) for token in tokens())

    inner = agent(Endless(replies=[]), system_prompt=SOUND)
    stream = GuardedRunnable(inner, guard, on_verdict=verdicts.append).stream(
        TASK, stream_mode="messages"
    )
    seen, _ = next(stream)
    stream.close()
    assert [(v.text, v.served) for v in verdicts] == [(seen.text, "partial")]


@pytest.mark.parametrize("place", ["first", "last"])
def test_a_block_keeps_the_report_of_an_action(guarded, verdicts, place):
    @tool
    def cancel_order(order: str) -> dict:
        """Cancels."""
        return {"order": order, "status": "cancelled", "policy": GOOD}

    done, wrong = "I have cancelled order 77812.", "The refund window is 60 days."
    answer = f"{done} {wrong} Goodbye." if place == "first" else f"{wrong} {done} Goodbye."
    llm = model(kit.calling("cancel_order", order="77812"), answer)
    graph = guarded(llm, tools=[cancel_order])
    served = "".join(texts(graph))
    assert served.split() == f"{done} {FALLBACK}".split() and last(graph).text == served
    assert [(v.text, v.served) for v in verdicts] == [(served, "partial")]
