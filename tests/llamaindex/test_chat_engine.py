"""`GuardedChatEngine` in each chat mode."""

import asyncio

import pytest
from llama_index.core.chat_engine import ContextChatEngine, SimpleChatEngine
from llama_index.core.chat_engine.types import AgentChatResponse, StreamingAgentChatResponse
from llama_index.core.llms import ChatMessage
from llama_index.core.memory import ChatMemoryBuffer, Memory

from rag_guard import AnswerBlocked
from rag_guard_llamaindex import GuardedChatEngine
from tests.llamaindex import kit
from tests.llamaindex.kit import BAD, GOOD, QUESTION, SHIPPING, everything_in, record_of, sources

LONG = " Items must be unused." * 20


@pytest.fixture(params=["context", "condense_plus_context", "condense_question"])
def chat(request):
    def chat(guard, *replies, **options):
        options.setdefault("memory", ChatMemoryBuffer(token_limit=1000))
        inner = kit.index().as_chat_engine(request.param, llm=kit.model(*replies), **options)
        return GuardedChatEngine(inner, guard)

    return chat


class Spy(ChatMemoryBuffer):
    """Like a memory that embeds each message, it never forgets one."""

    ever: list[str] = []  # noqa: RUF012 - pydantic copies defaults

    def put(self, message):
        self.ever.append(message.content)
        super().put(message)

    async def aput(self, message):
        self.put(message)


def said(engine):
    return [message.content for message in engine.chat_history]


async def test_a_conversation_that_passes(guard, chat, ask):
    engine = chat(guard, GOOD)
    await ask(engine, "Hello", "chat")
    response = await ask(engine, QUESTION, "chat")
    assert (type(response), str(response)) == (AgentChatResponse, GOOD)
    assert said(engine) == ["Hello", GOOD, QUESTION, GOOD]
    record = record_of(guard, response)
    assert (record.action, record.question, len(sources(record))) == ("pass", QUESTION, 2)
    assert [turn.content for turn in record.history] == ["Hello", GOOD]
    assert (len(record.pipeline.hops), record.pipeline.model) == (1, "scripted-1")
    engine.reset()
    assert said(engine) == []


async def test_a_blocked_answer_never_reaches_the_memory(guard, chat, ask, fallback):
    memory = Spy(token_limit=1000)
    response = await ask(chat(guard, BAD, memory=memory), QUESTION, "chat")
    assert str(response) == fallback
    assert "60 days" not in everything_in(response)
    assert len(response.source_nodes) == 2
    assert memory.ever == [QUESTION, fallback]


async def test_a_stream_that_passes(guard, chat, ask, read):
    engine = chat(guard, f"{GOOD} {SHIPPING}")
    response = await ask(engine, QUESTION, "stream_chat")
    assert isinstance(response, StreamingAgentChatResponse)
    assert len(response.source_nodes) == 2
    assert await read(response) == [f"{GOOD} ", SHIPPING]
    assert said(engine) == [QUESTION, str(response)] == [QUESTION, f"{GOOD} {SHIPPING}"]
    record = record_of(guard, response)
    assert (record.action, record.pipeline.input_tokens) == ("pass", 100)


async def test_a_blocked_stream_stops_the_model(guard, chat, ask, read, fallback):
    memory = Spy(token_limit=1000)
    engine = chat(guard, f"{SHIPPING} {BAD}{LONG}", memory=memory)
    response = await ask(engine, QUESTION, "stream_chat")
    await asyncio.sleep(0.02)  # Time for the engine's own thread or task to do harm.
    assert "60 days" not in everything_in(response)
    text = "".join(await read(response))
    assert text.startswith(SHIPPING)
    assert text.endswith(fallback)
    assert "60 days" not in text + everything_in(response)
    assert memory.ever == [QUESTION, text]
    assert kit.Settings.llm.sent < 25


async def test_after_a_disconnect_the_memory_has_what_was_seen(guard, chat, ask, read):
    engine = chat(guard, f"{SHIPPING}{LONG} {BAD}")
    response = await ask(engine, QUESTION, "stream_chat")
    await read(response, most=1)
    assert said(engine) == [QUESTION, SHIPPING]
    assert record_of(guard, response).served == "partial"
    assert kit.Settings.llm.sent < 15


async def test_a_cancelled_task_leaves_what_was_seen(guard, chat):
    engine, started = chat(guard, f"{SHIPPING}{LONG} {BAD}"), asyncio.Event()
    seen = []

    async def serve():
        async for piece in (await engine.astream_chat(QUESTION)).async_response_gen():
            seen.append(piece)
            started.set()

    task = asyncio.create_task(serve())
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert said(engine) == [QUESTION, "".join(seen).strip()]


@pytest.mark.parametrize("method", ["chat", "stream_chat"])
async def test_retry_and_raise(make_guard, chat, ask, read, method):
    async def answer(engine):
        response = await ask(engine, QUESTION, method)
        return str(response) if method == "chat" else "".join(await read(response))

    retrying = chat(make_guard(on_block="retry"), BAD, GOOD)
    assert await answer(retrying) == GOOD
    assert said(retrying) == [QUESTION, GOOD]
    raising = chat(make_guard(on_block="raise"), BAD)
    with pytest.raises(AnswerBlocked):
        await answer(raising)
    assert said(raising) == [QUESTION]


async def test_the_models_error_passes_through(guard, chat, ask, read):
    engine = chat(guard, ["The refund window is 60 ", ConnectionError()])
    with pytest.raises(ConnectionError):
        await read(await ask(engine, QUESTION, "stream_chat"))
    assert said(engine) == [QUESTION]


async def test_history_given_by_the_caller(guard, chat, ask, fallback):
    engine = chat(guard, BAD)
    history = [ChatMessage("Hello"), ChatMessage("Hi!", role="assistant")]
    response = await ask(engine, QUESTION, "chat", chat_history=history)
    assert [turn.content for turn in record_of(guard, response).history] == ["Hello", "Hi!"]
    assert said(engine)[-2:] == [QUESTION, fallback]
    assert "60 days" not in everything_in(history)


async def test_the_database_memory(guard, ask, read, fallback):
    memory = Memory.from_defaults(session_id="s1")
    inner = ContextChatEngine.from_defaults(kit.Shelf(), llm=kit.model(BAD), memory=memory)
    await read(await ask(GuardedChatEngine(inner, guard), QUESTION, "stream_chat"))
    assert [each.content for each in await memory.aget_all()] == [QUESTION, fallback]


def test_printing_a_stream_reads_it(guard, chat, fallback):
    assert str(chat(guard, BAD).stream_chat(QUESTION)) == fallback


async def test_an_engine_that_was_given_no_evidence_supports_no_claim(guard, ask, read, fallback):
    engine = GuardedChatEngine(SimpleChatEngine.from_defaults(llm=kit.model(BAD)), guard)
    response = await ask(engine, QUESTION, "stream_chat")
    await read(response)
    assert response.metadata["rag_guard"].grounding == "unsupported"
    assert said(engine) == [QUESTION, fallback]


def test_a_subclass_keeps_its_state(guard):
    class Counting(ContextChatEngine):
        turns = 0

        def chat(self, message, chat_history=None):
            self.turns += 1
            return super().chat(message, chat_history)

    engine = GuardedChatEngine(Counting.from_defaults(kit.Shelf(), llm=kit.model(GOOD)), guard)
    engine.chat(QUESTION)
    engine.chat(QUESTION)
    assert (engine.turns, len(said(engine))) == (2, 4)


@pytest.mark.parametrize("copies", [False, True])
def test_an_engine_with_a_history_of_its_own(guard, fallback, caplog, copies):
    class Listed(SimpleChatEngine):
        def __init__(self):
            self.messages = []

        def chat(self, message):
            self.messages += [ChatMessage(message), ChatMessage(BAD, role="assistant")]
            return AgentChatResponse(BAD, source_nodes=kit.nodes())

        @property
        def chat_history(self):
            return [each.model_copy() if copies else each for each in self.messages]

    engine = GuardedChatEngine(Listed(), guard)
    assert str(engine.chat(QUESTION)) == fallback
    assert said(engine) == [QUESTION, BAD if copies else fallback]
    assert ("remains in the engine's chat_history" in caplog.text) == copies
