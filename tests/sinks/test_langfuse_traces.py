"""Scores land on the application's own trace and observation, also under concurrency."""

import asyncio
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from langfuse import Langfuse, observe
from langfuse._client.resource_manager import LangfuseResourceManager
from opentelemetry.sdk.trace import TracerProvider

from tests.sinks.helpers import PASSAGE, SPAN, TRACE, check, named

REQUESTS = 12


@pytest.fixture
def langfuse(server):
    # With another test's client still known, `@observe` would pick neither.
    LangfuseResourceManager.reset()
    client = Langfuse(tracer_provider=TracerProvider())
    yield client
    client.shutdown()
    LangfuseResourceManager.reset()


def assert_each_on_its_own(guard, server, expected):
    """`expected` has the trace and the observation of each answer's id."""
    for id in expected:
        guard.feedback(id, helpful=True, rating=4)
        guard.queue.resolve(id, grounded=True, reviewer="r")
    assert guard.flush()
    assert len(set(expected.values())) == REQUESTS
    for each in server.scores:
        assert (each["traceId"], each["observationId"]) == expected[
            each["metadata"]["rag_guard_id"]
        ]
    names = ("faithfulness", "risk", "action", "user_helpful", "user_rating", "review_grounded")
    assert [len(named(server, name)) for name in names] == [REQUESTS] * len(names)
    assert not [span for span in server.spans if span["name"] == "rag-guard"]


def on_threads(guard, wrap, scope):
    together = threading.Barrier(REQUESTS)

    @wrap
    def answer(_):
        with scope() as (ids, options):
            together.wait(10)
            return check(guard, **options).id, ids

    with ThreadPoolExecutor(REQUESTS) as pool:
        return dict(pool.map(answer, range(REQUESTS)))


def on_tasks(guard, wrap, scope):
    together = asyncio.Barrier(REQUESTS)

    @wrap
    async def answer():
        with scope() as (ids, options):
            await together.wait()
            return (await guard.acheck(answer=PASSAGE, contexts=[PASSAGE], **options)).id, ids

    async def all_at_once():
        return dict(await asyncio.gather(*(answer() for _ in range(REQUESTS))))

    return asyncio.run(all_at_once())


both_ways = pytest.mark.parametrize("run", [on_threads, on_tasks])


@both_ways
def test_under_observe(server, langfuse, make_guard, run):
    @contextmanager
    def scope():
        yield (langfuse.get_current_trace_id(), langfuse.get_current_observation_id()), {}

    guard = make_guard(sinks=["langfuse"])
    expected = run(guard, observe, scope)
    langfuse.flush()
    assert {(span["traceId"], span["id"]) for span in server.spans} == set(expected.values())
    assert_each_on_its_own(guard, server, expected)


@both_ways
@pytest.mark.parametrize("explicit", [False, True])
def test_under_a_span_which_explicit_ids_outrank(server, make_guard, run, explicit):
    tracer = TracerProvider().get_tracer("application")

    @contextmanager
    def scope():
        with tracer.start_as_current_span("request") as span:
            if explicit:
                ids = f"trace-{uuid.uuid4()}", f"step-{uuid.uuid4()}"
                yield ids, {"trace_id": ids[0], "observation_id": ids[1]}
            else:
                yield (f"{span.context.trace_id:032x}", f"{span.context.span_id:016x}"), {}

    guard = make_guard(sinks=["langfuse"])
    assert_each_on_its_own(guard, server, run(guard, lambda function: function, scope))


def test_an_explicit_trace_does_not_borrow_the_current_span(server, make_guard):
    guard = make_guard(sinks=["langfuse"])
    with TracerProvider().get_tracer("application").start_as_current_span("request"):
        check(guard, trace_id=TRACE)
    assert guard.flush()
    assert {(s["traceId"], s.get("observationId")) for s in server.scores} == {(TRACE, None)}


def test_a_stream_keeps_the_trace_in_which_it_began(server, make_guard):
    guard = make_guard(sinks=["langfuse"])
    with TracerProvider().get_tracer("application").start_as_current_span("request") as span:
        stream = guard.stream(iter([PASSAGE]), contexts=[PASSAGE])
    assert "".join(stream) == PASSAGE
    assert guard.flush()
    assert {each["traceId"] for each in server.scores} == {f"{span.context.trace_id:032x}"}


def test_background_scores_and_labels_from_a_guard_without_sinks_follow(server, make_guard):
    guard = make_guard(sinks=["langfuse"], background="quick", sample_rate=1)
    verdict = check(guard, 60, trace_id=TRACE, observation_id=SPAN)
    make_guard().queue.resolve(verdict.id, grounded=False, reviewer="r", note="private")
    assert guard.flush()
    assert {"background_risk", "review_grounded"} <= {each["name"] for each in server.scores}
    assert {(s["traceId"], s["observationId"], s.get("comment")) for s in server.scores} == {
        (TRACE, SPAN, None)
    }
