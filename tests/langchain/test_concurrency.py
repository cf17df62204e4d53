"""One handler and one wrapper under many requests at once."""

import asyncio
import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document

from rag_guard_langchain import GuardCallbackHandler, GuardedRunnable, guard_callback_handler
from rag_guard_langchain._request_log import RequestLog
from tests.langchain import kit

COUNT = 40  # More than an executor has threads.
QUESTIONS = [f"Order {number}?" for number in range(COUNT)]


def own_chain(delay=0, meet=lambda: None, more=""):
    """Each question has a passage and an answer of its own."""

    def reply(prompt):
        meet()
        return f"It is order {re.search(r'[0-9]+', prompt[0].text)[0]}.{more}"

    retriever = kit.Retriever(found=lambda query: [Document(f"About {query}")])
    return kit.chain(kit.model(reply, delay=delay), retriever)


@pytest.fixture
def guard(make_guard):
    return make_guard(deadline=60)


@pytest.fixture
def handler(guard, verdicts):
    return GuardCallbackHandler(guard, on_verdict=verdicts.append)


@pytest.fixture(params=["callback", "wrapper"])
def guarded(request, guard, handler, verdicts):
    def guarded(chain):
        if request.param == "wrapper":
            chain = GuardedRunnable(chain, guard, on_verdict=verdicts.append)
        return chain.with_config(callbacks=[handler])

    return guarded


def assert_each_has_its_own(guard, verdicts):
    records = [guard.get(verdict.id) for verdict in verdicts]
    assert sorted(record.question for record in records) == sorted(QUESTIONS)
    for record in records:
        assert [passage.text for passage in kit.sources(record)] == [f"About {record.question}"]
        assert record.grounding == "supported"


def logs():
    gc.collect()
    return sum(type(each) is RequestLog for each in gc.get_objects())


def test_threads(guard, guarded, handler, verdicts):
    runnable = guarded(own_chain(meet=threading.Barrier(COUNT, timeout=120).wait))

    def ask(index):
        return kit.run(runnable, ("invoke", "stream")[index % 2], QUESTIONS[index])

    with ThreadPoolExecutor(COUNT) as pool:
        assert list(pool.map(ask, range(COUNT))) == [f"It is order {n}." for n in range(COUNT)]
    assert_each_has_its_own(guard, verdicts)
    assert not kit.open_runs(handler)


async def test_asyncio(guard, guarded, handler, verdicts):
    runnable, before = guarded(own_chain(delay=0.01)), logs()
    streams = (kit.collect(runnable.astream(question)) for question in QUESTIONS[20:])
    await asyncio.gather(runnable.abatch(QUESTIONS[:20]), *streams)
    assert_each_has_its_own(guard, verdicts)
    await asyncio.sleep(0)
    assert not kit.open_runs(handler)
    assert logs() - before < 10  # Idle threads still refer to their last call.


async def test_cancellation(guarded, handler):
    class Counter(BaseCallbackHandler):
        def on_chat_model_start(self, *_, **__):
            started.append(True)

    runnable, started, config = guarded(own_chain(delay=60)), [], {"callbacks": [Counter()]}
    calls = [runnable.ainvoke(question, config) for question in QUESTIONS[:20]]
    calls += [kit.collect(runnable.astream(question, config)) for question in QUESTIONS[:20]]
    tasks = [asyncio.ensure_future(call) for call in calls]
    while len(started) < len(tasks):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert kit.open_runs(handler)
    for task in tasks:
        task.cancel()
    ends = await asyncio.gather(*tasks, return_exceptions=True)
    assert all(isinstance(end, asyncio.CancelledError) for end in ends)
    assert not kit.open_runs(handler)


@pytest.mark.parametrize("turns", range(1, 40, 5))
async def test_cancellation_at_any_moment(guarded, handler, turns):
    task = asyncio.create_task(kit.collect(guarded(own_chain()).astream(QUESTIONS[0])))
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
    assert not kit.open_runs(handler)


async def test_early_close(guarded, handler):
    runnable = guarded(own_chain(more=" And so on." * 20))

    async def leave(question):
        stream = runnable.astream(question)
        await anext(stream)
        await stream.aclose()

    await asyncio.gather(*map(leave, QUESTIONS[:10]))
    # LangChain leaves its inner generators to the event loop, which closes them a little later.
    async with asyncio.timeout(30):
        while kit.open_runs(handler):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def test_a_run_that_never_ends_is_forgotten(handler, monkeypatch):
    handler.on_chain_start(None, "lost", run_id="lost")
    monkeypatch.setattr(guard_callback_handler, "_ABANDONED_SECONDS", 0)
    own_chain().invoke(QUESTIONS[0], {"callbacks": [handler]})
    assert not kit.open_runs(handler)


def test_uvloop(guard, guarded, verdicts):
    uvloop = pytest.importorskip("uvloop")
    assert uvloop.run(guarded(own_chain()).abatch(QUESTIONS[:3]))[2] == "It is order 2."
    assert [verdict.grounding for verdict in verdicts] == ["supported"] * 3
