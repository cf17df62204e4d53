import pytest
from langchain_classic.chains import ConversationalRetrievalChain
from langchain_classic.memory import ConversationBufferMemory
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.runnables import (
    RunnableGenerator,
    RunnableLambda,
    RunnablePassthrough,
    ensure_config,
)
from langchain_core.runnables.history import RunnableWithMessageHistory
from langchain_core.tools import tool

from rag_guard import AnswerBlocked
from rag_guard_langchain import GuardCallbackHandler, GuardedRunnable
from tests.langchain import kit
from tests.langchain.kit import (
    BAD,
    FALLBACK,
    GOOD,
    MIXED,
    QUESTION,
    WAYS,
    chain,
    collect,
    leaks,
    model,
    run,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

CUT = f"{GOOD} \n\n{FALLBACK}"
LONG = f"{GOOD}  Shipping takes 5 days.\n\n- Ask us.\n- Or wait. "


@pytest.mark.parametrize("way", kit.ALL_WAYS)
@pytest.mark.parametrize(("answer", "served"), [(LONG, LONG), (BAD, FALLBACK), ("", FALLBACK)])
def test_what_is_served(guard, verdicts, way, answer, served):
    guarded = GuardedRunnable(chain(model(answer)), guard, on_verdict=verdicts.append)
    assert run(guarded, way, QUESTION) == served
    assert [verdict.text for verdict in verdicts] == [served]


def test_the_default_guard(make_guard):
    guarded = GuardedRunnable(
        chain(model(GOOD, "The refund window is 60 days.")),
        make_guard(inline="quick", off_topic=True, block_at=0.5),
    )
    assert [guarded.invoke(QUESTION), guarded.invoke(QUESTION)] == [GOOD, FALLBACK]


def test_a_blocked_item_does_not_end_a_batch(guard):
    llm = model(lambda prompt: BAD if "bad" in prompt[0].text else GOOD)
    guarded = GuardedRunnable(chain(llm), guard, on_block="raise")
    good, bad = guarded.batch(["good", "bad"], return_exceptions=True)
    assert good == GOOD and isinstance(bad, AnswerBlocked)


async def test_a_call_leaves_no_config_behind(guard):
    guarded = GuardedRunnable(chain(model(GOOD)), guard)
    guarded.invoke(QUESTION)
    list(guarded.stream(QUESTION))
    await guarded.ainvoke(QUESTION)
    await collect(guarded.astream(QUESTION))
    assert ensure_config()["callbacks"] is None


def test_schemas_are_the_inner_ones(guard):
    inner = kit.PROMPT | model(GOOD)
    guarded = GuardedRunnable(inner, guard)
    assert guarded.get_input_jsonschema() == inner.get_input_jsonschema()
    assert guarded.OutputType == inner.OutputType


def test_the_record_takes_its_details_from_the_config(guard):
    metadata = {"rag_guard_id": "a1", "langfuse_user_id": 7, "rag_guard_metadata": {"plan": "pro"}}
    config = {"metadata": metadata, "tags": ["beta"], "configurable": {"thread_id": "t"}}
    message = GuardedRunnable(kit.message_chain(model(GOOD)), guard).invoke(QUESTION, config)
    assert message.response_metadata["rag_guard"]["id"] == "a1"
    record = guard.get("a1")
    assert (record.user_id, record.session_id, record.tags) == ("7", "t", ("beta",))
    assert record.metadata == {"plan": "pro"}
    assert record.pipeline.total_ms > record.pipeline.generation_ms > 0
    assert record.pipeline.retrieval_ms > 0


def test_unusable_details_cost_no_answer(guard):
    metadata = {"rag_guard_id": "x" * 300, "rag_guard_metadata": 3, "langfuse_tags": "one"}
    guarded = GuardedRunnable(chain(model(BAD)), guard)
    assert guarded.invoke(QUESTION, {"metadata": metadata}) == FALLBACK


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_a_blocked_sentence_stops_the_model(guard, verdicts, way):
    llm = model(MIXED)
    guarded = GuardedRunnable(chain(llm), guard, on_verdict=verdicts.append)
    assert run(guarded, way, QUESTION) == CUT
    assert len(llm.tokens) < 30
    assert verdicts[0].served == "partial"


def test_the_first_sentence_leaves_before_the_second_is_complete(guard):
    llm = model(LONG)
    assert next(GuardedRunnable(chain(llm), guard).stream(QUESTION)).strip() == GOOD
    assert "5" not in "".join(llm.tokens)


@pytest.mark.parametrize("way", ["stream", "astream"])
@pytest.mark.parametrize("answer", [LONG, MIXED])
def test_message_chunks(guard, way, answer):
    message = run(GuardedRunnable(kit.message_chain(model(answer)), guard), way, QUESTION)
    assert isinstance(message, AIMessageChunk) and message.id
    assert message.content == (LONG if answer == LONG else CUT)
    assert message.response_metadata["rag_guard"]["served"] in ("original", "partial")


@pytest.mark.parametrize(("size", "reasoning"), [(1, ""), (4, ""), (33, ""), (500, ""), (4, "Hm")])
def test_content_blocks_add_up_as_they_would_unguarded(guard, size, reasoning):
    def blocks(_):
        yield AIMessageChunk([{"type": "reasoning", "reasoning": reasoning, "index": 0}], id="m")
        for start in range(0, len(LONG), size):
            text = LONG[start : start + size]
            yield AIMessageChunk([{"type": "text", "text": text, "index": 1}], id="m")

    inner, given = RunnableGenerator(blocks), {"context": [kit.REFUNDS, kit.SHIPPING]}
    chunks = list(GuardedRunnable(inner, guard).stream(given))
    assert (len(chunks) == 1) == bool(reasoning)  # It keeps its place, and waits for the verdict.
    assert kit.total(chunks).content == kit.total(inner.stream(given)).content


def test_dict_chunks_bring_the_documents_first(guard):
    inner = RunnablePassthrough.assign(context=lambda _: [kit.REFUNDS]).assign(
        answer=kit.PROMPT | model(MIXED) | kit.StrOutputParser()
    )
    chunks = list(GuardedRunnable(inner, guard).stream({"question": QUESTION}))
    assert [key for chunk in chunks for key in chunk] == ["question", "context", "answer", "answer"]
    assert kit.total(chunks)["answer"] == CUT


@pytest.mark.parametrize("way", ["stream", "astream"])
@pytest.mark.parametrize("answer", [GOOD, f"{BAD} Thanks."])
def test_tokens_in_plain_dicts_are_checked_together(guard, verdicts, way, answer):
    sent = [{"context": [GOOD]}, *({"type": "token", "answer": token} for token in answer)]

    def tokens(_):
        yield from sent

    async def atokens(_):
        for chunk in sent:
            yield chunk

    inner = RunnableGenerator(tokens, atokens)
    chunks = run(GuardedRunnable(inner, guard, on_verdict=verdicts.append), way, QUESTION, add=list)
    blocked = [{"context": [GOOD], "type": "token", "answer": FALLBACK}]
    assert chunks == (sent if answer == GOOD else blocked)
    assert guard.get(verdicts[0].id).answer == answer


@pytest.mark.parametrize("settings", [{"mode": "observe"}, {"stream": "after"}])
def test_open_streams_hold_nothing(make_guard, verdicts, settings):
    guarded = GuardedRunnable(chain(model(BAD)), make_guard(**settings), on_verdict=verdicts.append)
    assert list(guarded.stream(QUESTION)) == [t for t in chain(model(BAD)).stream(QUESTION) if t]
    assert (verdicts[0].action, verdicts[0].served) == ("block", "original")


def test_a_client_that_leaves_stops_the_model_and_is_recorded(guard, verdicts):
    llm, handler = model(GOOD + " More to come." * 50), GuardCallbackHandler(guard)
    guarded = GuardedRunnable(chain(llm), guard, on_verdict=verdicts.append)
    stream = guarded.stream(QUESTION, {"callbacks": [handler]})
    seen = next(stream)
    stream.close()
    assert [(v.served, v.text) for v in verdicts] == [("partial", seen)]
    assert len(llm.tokens) < 20 and not kit.open_runs(handler)


async def test_an_async_client_that_leaves(guard, verdicts):
    llm = model(GOOD + " More to come." * 50)
    stream = GuardedRunnable(chain(llm), guard, on_verdict=verdicts.append).astream(QUESTION)
    seen = await anext(stream)
    await stream.aclose()
    assert [(v.served, v.text) for v in verdicts] == [("partial", seen)]
    assert len(llm.tokens) < 20


def placements(guard, llm):
    guarded = GuardedRunnable(chain(llm).with_config(tags=["bound"]), guard)

    async def ask(question):
        return await guarded.ainvoke(question)

    return {
        "root": guarded,
        "step": RunnableLambda(str.strip) | guarded,
        "ainvoked": RunnableLambda(ask),
        "invoked": RunnableLambda(lambda question: guarded.invoke(question)),
    }


@pytest.mark.parametrize("place", ["root", "step", "ainvoked", "invoked"])
@pytest.mark.parametrize("answer", [LONG, BAD])
async def test_events_carry_only_checked_text(guard, place, answer):
    events = await collect(placements(guard, model(answer))[place].astream_events(QUESTION))
    tokens = [e["data"]["chunk"].text for e in events if e["event"] == "on_chat_model_stream"]
    assert "".join(tokens) == events[-1]["data"]["output"] == answer.replace(BAD, FALLBACK)
    [retrieval] = [event for event in events if event["event"] == "on_retriever_end"]
    assert retrieval["data"]["output"] == [kit.REFUNDS, kit.SHIPPING]
    assert not leaks(events)


@pytest.mark.parametrize("place", ["root", "step", "ainvoked", "invoked"])
async def test_the_log_stream(guard, place):
    patches = await collect(placements(guard, model(BAD))[place].astream_log(QUESTION))
    assert kit.total(patches).state["final_output"] == FALLBACK
    assert not leaks([patch.ops for patch in patches])


@pytest.mark.parametrize("way", WAYS)
def test_trim(guard, way):
    guarded = GuardedRunnable(chain(model(f"{GOOD} {BAD}")), guard, on_block="trim")
    assert run(guarded, way, QUESTION).strip() == GOOD


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("second", "served"), [(GOOD, GOOD), (BAD, FALLBACK)])
def test_retry(guard, verdicts, way, second, served):
    inner = kit.message_chain(model(BAD, second))
    guarded = GuardedRunnable(inner, guard, on_block="retry", on_verdict=verdicts.append)
    assert run(guarded, way, QUESTION).text == served
    record = guard.get(verdicts[0].id)
    assert [assessment.stage for assessment in record.assessments] == ["inline", "repair"]


def test_retry_names_the_faults_in_a_conversation(guard):
    llm = model(BAD, GOOD)
    given = [
        HumanMessage(QUESTION),
        kit.calling("search"),
        ToolMessage(GOOD, tool_call_id="call-1"),
    ]
    assert GuardedRunnable(llm, guard, on_block="retry").invoke(given).text == GOOD
    assert BAD in llm.prompts[1][-1].text


def test_retry_never_repeats_a_tool_call(guard):
    calls = []

    @tool
    def book(question: str) -> str:
        """Has a side effect."""
        calls.append(question)
        return GOOD

    guarded = GuardedRunnable(book | model(BAD, GOOD), guard, on_block="retry")
    assert (guarded.invoke(QUESTION).text, len(calls)) == (FALLBACK, 1)


@pytest.mark.parametrize("way", WAYS)
def test_two_wrappers_make_one_record(guard, verdicts, way):
    inner = GuardedRunnable(chain(model(BAD)), guard, on_verdict=verdicts.append)
    assert run(GuardedRunnable(inner, guard, on_verdict=verdicts.append), way, QUESTION) == FALLBACK
    assert len(verdicts) == 1


@pytest.mark.parametrize(("way", "answer"), [("stream", GOOD), *((way, MIXED) for way in WAYS)])
@pytest.mark.parametrize("place", ["around", "wrapped", "deep"])
def test_a_chat_history_gets_what_was_served(guard, way, answer, place):
    history = InMemoryChatMessageHistory(messages=[HumanMessage("Hello"), AIMessage("Hi")])

    def remembering(runnable):
        keys = {"input_messages_key": "question", "history_messages_key": "history"}
        return RunnableWithMessageHistory(runnable, lambda session_id: history, **keys)

    inner = RunnablePassthrough.assign(context=lambda _: GOOD) | kit.PROMPT | model(answer)
    passed = RunnablePassthrough()
    if place == "around":
        runnable = remembering(GuardedRunnable(inner, guard))
    elif place == "deep":
        runnable = GuardedRunnable(RunnableLambda(lambda _: remembering(inner)) | passed, guard)
    else:
        runnable = GuardedRunnable(remembering(inner).with_config(tags=["chat"]), guard)
    served = run(runnable, way, {"question": QUESTION}, {"configurable": {"session_id": "s"}})
    assert [m.text for m in history.messages] == ["Hello", "Hi", QUESTION, served.text]
    record = guard.get(served.response_metadata["rag_guard"]["id"])
    assert (record.session_id, len(record.history)) == ("s", 2)
    assert not leaks(history.messages)


@pytest.mark.parametrize("way", WAYS)
def test_a_classic_memory_gets_what_was_served(guard, way):
    memory = ConversationBufferMemory(memory_key="chat_history", return_messages=True)
    inner = ConversationalRetrievalChain.from_llm(model(BAD), kit.Retriever(), memory=memory)
    inner = RunnableLambda(dict) | inner if "stream" in way else inner
    assert not leaks(run(GuardedRunnable(inner, guard), way, {"question": QUESTION}))
    assert [message.text for message in memory.chat_memory.messages] == [QUESTION, FALLBACK]


def test_the_models_own_message_is_not_changed(guard):
    message = AIMessage(GOOD)
    GuardedRunnable(
        kit.message_chain(GenericFakeChatModel(messages=iter([message]))), guard
    ).invoke(QUESTION)
    assert "rag_guard" not in message.response_metadata
