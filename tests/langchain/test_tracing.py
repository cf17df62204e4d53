"""Each record points at its own trace, with the real Langfuse SDK and LangSmith's tracer."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock
from uuid import uuid4

import pytest
from langchain.agents import create_agent
from langchain_classic.chains import RetrievalQA
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers import LangChainTracer
from langfuse import Langfuse
from langfuse.langchain import CallbackHandler
from opentelemetry import context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from rag_guard_langchain import GuardCallbackHandler, GuardedRunnable, GuardMiddleware
from tests.langchain import kit
from tests.langchain.kit import GOOD, QUESTION, chain, model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

QUESTIONS = [f"Question <{letter}>?" for letter in "abcde"]


class Tracing:
    def __init__(self, sampler=None, **options):
        self.key, self.exporter = f"pk-lf-{uuid4()}", InMemorySpanExporter()
        self.client = Langfuse(
            public_key=self.key,
            secret_key="sk-lf-unused",
            base_url="http://127.0.0.1:9",
            tracer_provider=TracerProvider(sampler),
            span_exporter=self.exporter,
            **options,
        )

    def handler(self):
        return CallbackHandler(public_key=self.key)

    def input_of(self, record):
        """The input of the observation that a record points at."""
        self.client.flush()
        ids = int(record.trace_id, 16), int(record.observation_id, 16)
        spans = self.exporter.get_finished_spans()
        [span] = [s for s in spans if (s.context.trace_id, s.context.span_id) == ids]
        return span.attributes["langfuse.observation.input"]


@pytest.fixture(scope="module")
def tracing():
    tracing = Tracing()
    yield tracing
    tracing.client.shutdown()


@pytest.fixture(autouse=True)
def _no_span_left():
    """After a sync batch, Langfuse's handler leaves its span current, for later tests to join."""
    token = context.attach(context.get_current())
    yield
    context.detach(token)


def build(form, guard, verdicts, llm):
    """The runnable, and its handlers besides Langfuse's."""
    options = {"on_verdict": verdicts.append}
    if form == "wrapper":
        return GuardedRunnable(chain(llm), guard, **options), []
    if form == "middleware":
        agent = create_agent(llm, middleware=[GuardMiddleware(guard, **options)])
        return RunnableLambda(lambda question: {"messages": [question]}) | agent, []
    handler = GuardCallbackHandler(guard, raise_on_block=form == "raising", **options)
    if form == "classic":
        return RetrievalQA.from_chain_type(llm, retriever=kit.Retriever()), [handler]
    return chain(llm), [handler]


@pytest.mark.parametrize("way", ["threads", "batch", "abatch", "astream"])
@pytest.mark.parametrize(
    "form", ["callback", "first", "raising", "classic", "wrapper", "middleware"]
)
def test_concurrent_requests_find_their_own_observation(tracing, make_guard, verdicts, form, way):
    barrier, guard = threading.Barrier(len(QUESTIONS), timeout=60), make_guard(deadline=60)

    def reply(_):
        if way == "threads":
            barrier.wait()
        return "Hello."

    runnable, ours = build(form, guard, verdicts, model(reply, delay=0.01))
    handlers = [*ours, tracing.handler()] if form == "first" else [tracing.handler(), *ours]
    config = {"callbacks": handlers}

    async def streams():
        await asyncio.gather(*(kit.collect(runnable.astream(q, config)) for q in QUESTIONS))

    if way == "threads":
        with ThreadPoolExecutor(len(QUESTIONS)) as pool:
            list(pool.map(lambda question: runnable.invoke(question, config), QUESTIONS))
    elif way == "batch":
        runnable.batch(QUESTIONS, config)
    else:
        asyncio.run(runnable.abatch(QUESTIONS, config) if way == "abatch" else streams())
    records = [guard.get(verdict.id) for verdict in verdicts]
    assert sorted(record.question for record in records) == QUESTIONS
    assert all(record.question in tracing.input_of(record) for record in records)


@pytest.mark.parametrize("form", ["callback", "wrapper", "middleware"])
async def test_without_its_handler_the_current_span_is_used(tracing, guard, verdicts, form):
    runnable, handlers = build(form, guard, verdicts, model("Hello.", delay=0.01))

    async def ask(question):
        with tracing.client.start_as_current_observation(name="request", input=question):
            await runnable.ainvoke(question, {"callbacks": handlers})

    await asyncio.gather(*map(ask, QUESTIONS))
    records = [guard.get(verdict.id) for verdict in verdicts]
    assert len(records) == len(QUESTIONS)
    assert all(record.question in tracing.input_of(record) for record in records)


@pytest.mark.parametrize("options", [{"tracing_enabled": False}, {"sampler": ALWAYS_OFF}])
@pytest.mark.parametrize("form", ["callback", "wrapper", "middleware"])
def test_a_trace_that_is_never_exported_counts_as_none(guard, verdicts, form, options):
    silent = Tracing(**options)
    runnable, handlers = build(form, guard, verdicts, model("Hello."))
    runnable.invoke(QUESTION, {"callbacks": [silent.handler(), *handlers]})
    silent.client.shutdown()
    record = guard.get(verdicts[0].id)
    assert (record.trace_id, record.observation_id) == (None, None)


def test_the_id_of_a_tracer_that_is_off_counts_as_none(guard):
    verdict = guard.check(answer="Hello.", trace_id="0" * 32, observation_id="0" * 16)
    record = guard.get(verdict.id)
    assert (record.trace_id, record.observation_id) == (None, None)


@pytest.mark.parametrize("way", ["invoke", "stream", "ainvoke", "astream"])
@pytest.mark.parametrize("bound_to", ["chain", "model"])
@pytest.mark.parametrize("form", ["callback", "wrapper"])
def test_a_handler_bound_to_a_part_is_found(tracing, guard, verdicts, form, bound_to, way):
    bound, llm = {"callbacks": [tracing.handler()]}, model("Hello.")
    inner = chain(llm).with_config(bound) if bound_to == "chain" else chain(llm.with_config(bound))
    if form == "wrapper":
        runnable = GuardedRunnable(inner, guard, on_verdict=verdicts.append)
    else:
        ours = GuardCallbackHandler(guard, on_verdict=verdicts.append)
        runnable = (RunnableLambda(str.strip) | inner).with_config(callbacks=[ours])
    result = getattr(runnable, way)(QUESTION)
    if way == "stream":
        list(result)
    elif way != "invoke":
        asyncio.run(result if way == "ainvoke" else kit.collect(result))
    assert QUESTION in tracing.input_of(guard.get(verdicts[0].id))


@pytest.mark.parametrize("form", ["callback", "wrapper"])
def test_an_explicit_id_wins(tracing, guard, verdicts, form):
    runnable, handlers = build(form, guard, verdicts, model(GOOD))
    metadata = {"rag_guard_trace_id": "f" * 32}
    runnable.invoke(QUESTION, {"callbacks": [tracing.handler(), *handlers], "metadata": metadata})
    record = guard.get(verdicts[0].id)
    assert (record.trace_id, record.observation_id) == ("f" * 32, None)


@pytest.mark.parametrize("form", ["callback", "wrapper"])
def test_the_run_id(guard, verdicts, form):
    runnable, handlers = build(form, guard, verdicts, model(GOOD))
    runnable.invoke(QUESTION, {"callbacks": handlers, "run_id": (run_id := uuid4())})
    assert guard.get(verdicts[0].id).pipeline.run_id == str(run_id)


@pytest.mark.parametrize("form", ["wrapper", "middleware"])
def test_under_langsmith_it_is_that_of_the_root(guard, verdicts, form):
    runnable, _ = build(form, guard, verdicts, model("Hello."))
    config = {"callbacks": [LangChainTracer(client=Mock())], "run_id": (run_id := uuid4())}
    (RunnableLambda(str.strip) | runnable).invoke(QUESTION, config)
    assert guard.get(verdicts[0].id).pipeline.run_id == str(run_id)
