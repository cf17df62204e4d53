"""What callers do now and then: odd arguments, cancelled tasks, hooks that hang."""

import asyncio
import contextvars
import itertools
import subprocess
import sys
import threading
import uuid
import weakref

import pytest

from rag_guard import Assessment, InputError
from rag_guard._util.threads import Pool
from rag_guard.check import rules
from rag_guard.store import Store, bulk, rollups
from tests.core.doubles import ASKED, PASSAGE, RIGHT, WRONG, ByWord, Calls, Held, fail


class Unprintable:
    __str__ = fail


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def test_odd_tags_and_metadata_cost_no_record_trend_or_export(database, guard):
    long = "".join(uuid.uuid4().hex for _ in range(200))
    metadata = {str(depth): nested(depth) for depth in (90, 190, 199, 250, 254)}
    verdict = guard.check(
        **ASKED, answer=RIGHT, tags=[None, "shop", long], metadata={**metadata, "x": Unprintable()}
    )
    assert guard.get(verdict.id).tags == ("shop", long[:200])
    rollups.catch_up(Store(database))
    (exported,) = bulk.export(Store(database), bulk.selection(None))
    assert exported["metadata"]["90"] == nested(90)


def test_a_wrong_pipeline_is_named(guard):
    with pytest.raises(InputError, match="pipeline"):
        guard.check(**ASKED, answer=RIGHT, pipeline="v2")


def test_a_passage_may_have_keys_of_any_type(guard):
    row = {"rules": [{uuid.UUID(int=1): PASSAGE}]}
    assert guard.check(answer=RIGHT, contexts=[row]).grounding == "supported"


def test_passages_without_end_are_read_only_so_far(guard):
    assert guard.check(answer=RIGHT, contexts=itertools.repeat(PASSAGE)).grounding == "supported"


@pytest.mark.parametrize("answer", ["", "No JSON here."])
def test_too_many_passages_let_no_empty_or_malformed_answer_through(make_guard, answer):
    verdict = make_guard(format=r"^\{").check(answer=answer, contexts=[PASSAGE] * 1_001)
    assert verdict.served == "fallback"


def test_a_format_begins_after_the_reasoning(make_guard):
    guard = make_guard(format="^The")
    assert guard.check(**ASKED, answer=f"<think>Hm.</think>\n{RIGHT}").action == "pass"


def test_only_false_switches_enforcement_off(guard):
    assert guard.check(**ASKED, answer=WRONG, enforce=None).served == "fallback"


def test_a_finding_that_flags_does_not_block(make_guard):
    settings = {"inline": Calls(fail), "block_at": {"quick": 1}}
    for guard in (make_guard(**settings), make_guard(**settings, max_length=5)):
        assert guard.check(**ASKED, answer=WRONG).action == "flag"


def test_a_late_check_does_not_go_on_to_read_for_the_topic(make_guard, monkeypatch):
    monkeypatch.setattr(rules, "off_topic", lambda *_: True)
    assert make_guard().check(**ASKED, answer=RIGHT).findings
    late = make_guard(deadline=1e-9).check(**ASKED, answer=RIGHT)
    assert (late.grounding, late.findings) == ("unchecked", ())


def test_a_check_that_is_cancelled_before_its_retry_is_recorded(make_guard):
    held = Held()

    def score(exchange):
        held.score(exchange)
        return Assessment(grounding="unsupported", risk=1)

    guard = make_guard(inline=Calls(score), on_block="retry", deadline=60)

    async def leave():
        task = asyncio.create_task(guard.acheck(**ASKED, answer=WRONG, id="a", regenerate=fail))
        await asyncio.to_thread(held.entered.wait, 30)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(leave())
    held.go.set()
    assert guard.flush()
    assert (guard.get("a").served, len(guard.queue.pending())) == ("nothing", 1)


def test_an_async_hook_sees_the_context_and_may_be_cancelled(make_guard):
    tenant, seen = contextvars.ContextVar("tenant"), []

    async def listener(_):
        seen.append(tenant.get())
        raise asyncio.CancelledError

    tenant.set("shop")
    assert make_guard(inline=ByWord()).check(**ASKED, answer=RIGHT, on_verdict=listener).stored
    assert seen == ["shop"]


def test_an_async_hook_that_hangs_does_not_hold_up_the_exit():
    program = """
import asyncio, threading
from rag_guard import Guard
entered = threading.Event()
async def on_flag(record):
    entered.set()
    await asyncio.sleep(3600)
guard = Guard(on_flag=on_flag)
guard.check(answer="", contexts=[])
assert entered.wait(60)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=90)


def test_a_pool_whose_threads_hang_lets_go_of_cancelled_calls():
    pool, go, argument = Pool("test", 1), threading.Event(), Held()
    pool.submit(go.wait, 60)
    pool.submit(print, argument)
    argument = weakref.ref(argument)
    pool._calls[-1][0].cancel()
    while len(pool._calls) > 1:
        go.wait(0.01)
    pool.submit(int)
    assert argument() is None
    go.set()
    assert pool.drain(30)


def test_serving_imports_no_heavy_library():
    program = """
import sys, rag_guard
rag_guard.Guard().check(answer="It takes 60 days.", contexts="It takes 30 days.")
heavy = {"scipy", "openai", "typer", "numpy"}
sys.exit(", ".join(heavy & sys.modules.keys()) or 0)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=90)
