"""`GuardCallbackHandler` and `GuardPostprocessor`, which watch and do not withhold."""

import threading

import pytest
from llama_index.core import QueryBundle, Settings
from llama_index.core.callbacks import CallbackManager
from llama_index.core.chat_engine import CondenseQuestionChatEngine, ContextChatEngine
from llama_index.core.llms import ChatMessage
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.postprocessor import SimilarityPostprocessor

from rag_guard import RELEVANT
from rag_guard_llamaindex import (
    GuardCallbackHandler,
    GuardedChatEngine,
    GuardedQueryEngine,
    GuardPostprocessor,
    check_options,
)
from tests.llamaindex import kit
from tests.llamaindex.kit import (
    BAD,
    GOOD,
    QUESTION,
    engine,
    record_of,
    router,
    sources,
    sub_questions,
)


@pytest.fixture
def records(guard):
    """Attaches a handler, and gives the records of the verdicts that anyone was told of."""
    told = []
    Settings.callback_manager = CallbackManager([GuardCallbackHandler(guard)])

    def records():
        assert guard.flush()
        return [guard.get(verdict.id) for verdict in told]

    records.listen = lambda **options: check_options(on_verdict=told.append, **options)
    return records


def buffer():
    return ChatMemoryBuffer(token_limit=1000)


async def test_it_flags_serves_and_says_once_what_would_block(records, ask, caplog):
    plain = kit.index().as_query_engine(llm=kit.model(BAD))
    with records.listen(user_id="u1"):
        responses = [await ask(plain, QUESTION) for _ in range(2)]
    first, _ = records()
    assert (first.action, first.served, first.user_id) == ("block", "original", "u1")
    assert (len(first.pipeline.hops), first.pipeline.input_tokens) == (1, 100)
    assert [(str(r), r.metadata["rag_guard"].action) for r in responses] == [(BAD, "block")] * 2
    assert caplog.text.count("GuardedQueryEngine") == 1


async def test_a_stream_is_not_held(records, ask, read):
    with records.listen():
        response = await ask(engine(BAD, streaming=True), QUESTION)
    assert len(await read(response)) == len(BAD.split())
    [record] = records()
    assert (record.action, record.text, record.pipeline.output_tokens) == ("block", BAD, 7)


@pytest.mark.parametrize("mode", ["context", "condense_plus_context", "condense_question"])
@pytest.mark.parametrize("method", ["chat", "stream_chat"])
async def test_a_chat_turn_makes_one_record(records, ask, read, mode, method):
    chat = kit.index().as_chat_engine(mode, llm=kit.model(BAD), memory=buffer())
    with records.listen():
        response = await ask(chat, QUESTION, method)
    if method == "stream_chat":
        assert "".join(await read(response)) == BAD
    [record] = records()
    assert (record.question, record.answer, record.action) == (QUESTION, BAD, "block")
    assert (len(sources(record)), record.pipeline.input_tokens) == (2, 100)


def test_a_chat_model_gives_the_history_and_is_counted_once(records):
    llm = kit.Scripted(replies=[GOOD], chats=True)
    chat = ContextChatEngine.from_defaults(kit.Shelf(), llm=llm, memory=buffer())
    with records.listen():
        chat.chat(QUESTION, [ChatMessage("Hello"), ChatMessage("Hi!", role="assistant")])
    [record] = records()
    assert [turn.content for turn in record.history] == ["Hello", "Hi!"]
    assert record.pipeline.input_tokens == 100


async def test_only_the_outermost_answer_is_checked(records, ask):
    with records.listen():
        await ask(sub_questions(engine(BAD), BAD), QUESTION)
        await ask(engine(BAD, found=[]), QUESTION)
        await ask(kit.Shelf(), QUESTION, "retrieve")
    found = {(r.grounding, len(r.pipeline.hops)) for r in records()}
    assert (found, len(records())) == ({("unsupported", 2), ("abstained", 1)}, 2)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("form", ["query", "router", "chat", "chat_over_query"])
async def test_with_a_wrapper_there_is_one_record(guard, records, ask, read, form, streaming):
    outer = GuardedQueryEngine(engine(BAD, streaming=streaming), guard)
    method = "query" if "chat" not in form else "stream_chat" if streaming else "chat"
    if form == "router":
        outer = router([outer])
    elif form == "chat":
        inner = ContextChatEngine.from_defaults(kit.Shelf(), memory=buffer())
        outer = GuardedChatEngine(inner, guard)
    elif form == "chat_over_query":
        outer = CondenseQuestionChatEngine.from_defaults(outer, memory=buffer())
    with records.listen(id="r1"):
        response = await ask(outer, QUESTION, method)
    if streaming:
        await read(response)
    assert [(record.id, record.served) for record in records()] == [("r1", "fallback")]


def test_it_hears_only_engines_that_it_is_attached_to(guard):
    told = []
    manager = CallbackManager([GuardCallbackHandler(guard, on_verdict=told.append)])
    engine(GOOD).query(QUESTION)
    assert told == []
    engine(GOOD, callback_manager=manager).query(QUESTION)
    assert len(told) == 1


async def test_it_never_raises_and_hides_no_error(make_guard, ask, caplog):
    guard = make_guard(on_block="raise")
    Settings.callback_manager = CallbackManager([GuardCallbackHandler(guard)])
    with pytest.raises(ConnectionError):
        await ask(engine(ConnectionError()), QUESTION)
    response = await ask(engine(BAD), QUESTION)
    guard.flush()
    assert (str(response), response.metadata["rag_guard"].action) == (BAD, "block")
    with check_options(id="x" * 1000):
        assert str(await ask(engine(GOOD), QUESTION)) == GOOD
    assert "id is longer" in caplog.text


async def test_an_async_check_runs_off_the_loop(guard):
    threads = []
    handler = GuardCallbackHandler(
        guard, on_verdict=lambda _: threads.append(threading.get_ident())
    )
    await engine(GOOD, callback_manager=CallbackManager([handler])).aquery(QUESTION)
    guard.flush()
    assert len(threads) == 1
    assert threads != [threading.get_ident()]


async def test_the_postprocessor_scores_and_changes_nothing(guard, ask, caplog):
    inner = engine(GOOD, found=kit.nodes()[::-1], node_postprocessors=[GuardPostprocessor(guard)])
    response = await ask(GuardedQueryEngine(inner, guard), QUESTION)
    assert response.source_nodes == kit.nodes()[::-1]
    [hop] = record_of(guard, response).pipeline.hops
    shipping, refunds = hop.documents
    assert shipping.relevance < RELEVANT <= refunds.relevance
    assert (shipping.score, refunds.score) == (0.5, 0.75)
    assert "checks no answer" not in caplog.text


@pytest.mark.parametrize("told", [{"drop_irrelevant": True}, {"min_relevance": 0.2}])
def test_the_postprocessor_filters_when_told(records, told):
    with records.listen():
        engine(GOOD, node_postprocessors=[GuardPostprocessor(**told)]).query(QUESTION)
    [record] = records()
    assert [passage.id for passage in sources(record)] == ["refunds"]
    assert [each.relevance is not None for each in record.pipeline.hops[0].documents] == [True] * 2


@pytest.mark.parametrize("query", [None, QueryBundle(""), QueryBundle("And that?")])
def test_a_query_that_measures_nothing_drops_nothing(query):
    processor = GuardPostprocessor(drop_irrelevant=True)
    assert processor.postprocess_nodes(kit.nodes(), query) == kit.nodes()


def test_alone_the_postprocessor_says_once_that_it_checks_no_answer(caplog):
    plain = engine(BAD, node_postprocessors=[GuardPostprocessor()])
    assert [str(plain.query(QUESTION)) for _ in range(2)] == [BAD, BAD]
    assert caplog.text.count("checks no answer") == 1


def test_nodes_that_a_postprocessor_dropped_are_no_evidence(guard):
    drop = SimilarityPostprocessor(similarity_cutoff=0.9)
    response = GuardedQueryEngine(engine(GOOD, node_postprocessors=[drop]), guard).query(QUESTION)
    record = record_of(guard, response)
    assert (record.grounding, sources(record)) == ("abstained", ())
