"""Many requests on one engine: each keeps its own passages and trace, and none leaves state."""

import asyncio
import gc
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_index.core import Settings
from llama_index.core.callbacks import CallbackManager
from llama_index.core.chat_engine import ContextChatEngine
from llama_index.core.memory import ChatMemoryBuffer
from openinference.instrumentation.llama_index import LlamaIndexInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from rag_guard_llamaindex import (
    GuardCallbackHandler,
    GuardedChatEngine,
    GuardedQueryEngine,
    check_options,
)
from rag_guard_llamaindex._engine_log import EngineLog
from tests.llamaindex import kit
from tests.llamaindex.kit import sources


def fact(text):
    number = re.search(r"[Ll]amp (\d+)", text)[1]
    return f"Lamp {number} costs {number}9 euros."


def shelf(question):
    return kit.nodes({question: fact(question)})


def question(n):
    return f"What does lamp {n} cost?"


def shared_engine(guard, form, streaming):
    if form == "callback":
        Settings.callback_manager = CallbackManager([GuardCallbackHandler(guard)])
    engine = kit.engine(fact, found=shelf, streaming=streaming)
    return engine if form == "callback" else GuardedQueryEngine(engine, guard)


def ask_all(engine, count, runner):
    def ask(n):
        with check_options(id=f"r{n}"):
            response = engine.query(question(n))
        return str(response)

    async def aask(n):
        with check_options(id=f"r{n}"):
            response = await engine.aquery(question(n))
        return str(await response.get_response() if hasattr(response, "response_gen") else response)

    async def gather():
        return await asyncio.gather(*map(aask, range(count)))

    if runner == "threads":
        with ThreadPoolExecutor(count) as threads:
            return list(threads.map(ask, range(count)))
    factory = pytest.importorskip("uvloop").new_event_loop if runner == "uvloop" else None
    with asyncio.Runner(loop_factory=factory) as loop:
        return loop.run(gather())


@pytest.mark.parametrize(
    ("form", "runner", "streaming"),
    [
        ("wrapper", "threads", False),
        ("wrapper", "uvloop", True),
        ("callback", "threads", True),
        ("callback", "asyncio", False),
    ],
)
def test_many_requests_at_once(make_guard, form, runner, streaming):
    guard = make_guard(deadline=60)
    engine = shared_engine(guard, form, streaming)
    assert ask_all(engine, 40, runner) == [fact(question(n)) for n in range(40)]
    assert guard.flush(60)
    for n in range(40):
        record = guard.get(f"r{n}")
        assert [p.id for p in sources(record)] == [hop.query for hop in record.pipeline.hops]
        assert [p.id for p in sources(record)] == [question(n)]
        assert (record.grounding, record.pipeline.input_tokens) == ("supported", 100)
    guard.close()
    gc.collect()
    assert not [
        each for each in gc.get_objects() if issubclass(type(each), EngineLog) and mine(each)
    ]


def mine(run):
    return any("lamp" in each.query for each in run.hops)


@pytest.fixture
def spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    LlamaIndexInstrumentor().instrument(tracer_provider=provider)
    yield exporter.get_finished_spans
    LlamaIndexInstrumentor().uninstrument()


def traces_by_question(spans):
    return {
        span.attributes["input.value"]: f"{span.context.trace_id:032x}"
        for span in spans()
        if span.name.endswith(("Shelf.retrieve", "Shelf.aretrieve"))
    }


@pytest.mark.parametrize("form", ["wrapper", "callback"])
@pytest.mark.parametrize("runner", ["threads", "asyncio"])
@pytest.mark.parametrize("streaming", [False, True])
def test_each_record_has_its_own_trace(guard, spans, form, runner, streaming, caplog):
    answers = ask_all(shared_engine(guard, form, streaming), 5, runner)
    assert answers == [fact(question(n)) for n in range(5)]
    guard.flush()
    traces = traces_by_question(spans)
    assert len(set(traces.values())) == 5
    assert {question(n): guard.get(f"r{n}").trace_id for n in range(5)} == traces
    assert [each for each in caplog.records if each.levelname == "ERROR"] == []


@pytest.mark.parametrize("method", ["chat", "stream_chat"])
async def test_a_traced_chat(guard, spans, ask, read, method, caplog):
    memory = ChatMemoryBuffer(token_limit=1000)
    inner = ContextChatEngine.from_defaults(kit.Shelf(shelf), llm=kit.model(fact), memory=memory)
    response = await ask(GuardedChatEngine(inner, guard), question(1), method)
    if method == "stream_chat":
        assert await read(response) == [fact(question(1))]
    assert traces_by_question(spans) == {question(1): kit.record_of(guard, response).trace_id}
    assert [each for each in caplog.records if each.levelname == "ERROR"] == []
