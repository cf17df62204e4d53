"""Streaming query engines."""

import asyncio
import gc

import pytest
from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse

from rag_guard import AnswerBlocked
from rag_guard_llamaindex import GuardedQueryEngine
from tests.llamaindex import kit
from tests.llamaindex.kit import BAD, GOOD, QUESTION, SHIPPING, everything_in, record_of

LONG = " Items must be unused." * 20


def guarded(guard, *replies, **options):
    return GuardedQueryEngine(kit.engine(*replies, streaming=True), guard, **options)


async def test_a_passed_stream_arrives_whole_and_can_be_printed_afterwards(guard, ask, read):
    answer = f"{GOOD}\n\n{SHIPPING} "
    response = await ask(guarded(guard, answer), QUESTION)
    assert type(response) in (StreamingResponse, AsyncStreamingResponse)
    assert (len(response.source_nodes), response.metadata["rag_guard"]) == (2, None)
    pieces = await read(response)
    assert len(pieces) > 1
    assert "".join(pieces) == str(response) == response.response_txt == answer
    record = record_of(guard, response)
    assert (record.action, record.pipeline.model) == ("pass", "scripted-1")
    assert (record.pipeline.input_tokens, record.pipeline.output_tokens) == (100, 7)


async def test_a_blocked_sentence_stops_the_model(guard, ask, read, fallback):
    response = await ask(guarded(guard, f"{SHIPPING} {BAD}{LONG}"), QUESTION)
    text = "".join(await read(response))
    assert text.startswith(SHIPPING)
    assert text.endswith(fallback)
    assert "60 days" not in text + str(response) + everything_in(response)
    assert kit.Settings.llm.sent < 25
    assert response.metadata["rag_guard"].served == "partial"


async def test_every_way_to_read_a_stream_is_guarded(guard, fallback, capsys):
    engine = guarded(guard, BAD)
    assert str(engine.query(QUESTION)) == fallback
    whole = engine.query(QUESTION).get_response()
    assert (str(whole), whole.metadata["rag_guard"].action) == (fallback, "block")
    assert str(await engine.aquery(QUESTION)) == fallback
    assert str(await (await engine.aquery(QUESTION)).get_response()) == fallback
    response = await engine.aquery(QUESTION)
    assert [piece async for piece in response.response_gen] == [fallback]
    assert str(await response.get_response()) == fallback
    assert [piece async for piece in response.async_response_gen()] == [fallback]
    engine.query(QUESTION).print_response_stream()
    await (await engine.aquery(QUESTION)).print_response_stream()
    assert capsys.readouterr().out == f"{fallback}{fallback}\n"


async def test_a_disconnect_records_what_was_seen(guard, ask, read):
    response = await ask(guarded(guard, GOOD + LONG), QUESTION)
    [seen] = await read(response, most=1)
    record = record_of(guard, response)
    assert (record.served, record.text) == ("partial", seen)
    assert kit.Settings.llm.sent < 15


def test_dropping_a_response_hangs_up_without_the_garbage_collector(guard):
    told = []
    response = guarded(guard, GOOD + LONG, on_verdict=told.append).query(QUESTION)
    next(response.response_gen)
    gc.disable()
    try:
        del response
        assert [verdict.served for verdict in told] == ["partial"]
        assert kit.Settings.llm.hung_up
    finally:
        gc.enable()


async def test_retry_raise_and_observe(make_guard, ask, read):
    retried = await ask(guarded(make_guard(on_block="retry"), BAD, GOOD), QUESTION)
    assert "".join(await read(retried)) == GOOD
    raising = await ask(guarded(make_guard(on_block="raise"), BAD), QUESTION)
    with pytest.raises(AnswerBlocked):
        await read(raising)
    assert raising.metadata["rag_guard"].served == "nothing"
    observed = await ask(guarded(make_guard(mode="observe"), BAD), QUESTION)
    assert len(await read(observed)) == len(BAD.split())


async def test_the_models_error_passes_through(guard, ask, read):
    error = ConnectionError()
    response = await ask(guarded(guard, ["The ", "refund ", error]), QUESTION)
    with pytest.raises(ConnectionError) as raised:
        await read(response)
    assert raised.value is error


async def test_no_nodes_is_an_abstention(guard, ask, read):
    engine = GuardedQueryEngine(kit.engine(BAD, found=[], streaming=True), guard)
    response = await ask(engine, QUESTION)
    assert await read(response) == ["Empty Response"]
    assert response.metadata["rag_guard"].grounding == "abstained"


async def test_an_async_listener_is_awaited(guard, read):
    told = asyncio.Queue()
    await read(await guarded(guard, GOOD, on_verdict=told.put).aquery(QUESTION))
    assert told.get_nowait().action == "pass"
