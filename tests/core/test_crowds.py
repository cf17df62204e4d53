import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rag_guard._util import deadline
from rag_guard._util.threads import FairSemaphore
from rag_guard.check.request import Request
from rag_guard.scorers.quick import QuickScorer
from tests.core.doubles import ASKED, RIGHT, WRONG, Calls, fail


def enter(semaphore, timeout):
    with semaphore.turn(timeout):
        return True


def test_a_crowd_of_threads_takes_turns_and_is_all_checked_and_stored(make_guard, monkeypatch):
    inside, crowds, score = [], [], QuickScorer.score

    def counting(scorer, exchange):
        inside.append(exchange)
        crowds.append(len(inside))
        time.sleep(0.002)
        inside.pop()
        return score(scorer, exchange)

    monkeypatch.setattr(QuickScorer, "score", counting)
    guard = make_guard(deadline=30)
    with ThreadPoolExecutor(200) as threads:
        verdicts = list(threads.map(lambda _: guard.check(**ASKED, answer=RIGHT), range(200)))
    assert {(verdict.action, verdict.stored) for verdict in verdicts} == {("pass", True)}
    assert max(crowds) <= 2


def test_a_thread_that_hangs_inside_does_not_keep_the_others_out():
    semaphore = FairSemaphore(1, stall_seconds=0.05)
    with semaphore.turn(0), ThreadPoolExecutor() as threads:
        assert threads.submit(enter, semaphore, 60).result(30)


def test_after_a_stall_the_line_moves_on_one_by_one():
    semaphore, inside, crowds = FairSemaphore(1, stall_seconds=0.5), [], []

    def visit(name):
        with semaphore.turn(60):
            inside.append(name)
            time.sleep(0.002)
            crowds.append(len(inside))
            inside.pop()

    with semaphore.turn(0), ThreadPoolExecutor(8) as threads:
        list(threads.map(visit, range(8)))
    assert (len(crowds), max(crowds) <= 2) == (8, True)
    with semaphore.turn(0), pytest.raises(TimeoutError):
        enter(semaphore, 0.01)


def test_a_wait_for_a_turn_ends_and_leaves_the_line_as_it_was():
    semaphore = FairSemaphore(1, stall_seconds=60)
    with semaphore.turn(0), semaphore.held(), pytest.raises(TimeoutError):
        enter(semaphore, 0.01)
    assert enter(semaphore, 0)


def test_the_wait_for_a_turn_counts_against_the_deadline(make_guard):
    guard = make_guard(deadline=0.2)
    guard._checker.inline.semaphore = full = FairSemaphore(1, stall_seconds=600)
    with full.turn(0):
        verdict = guard.check(**ASKED, answer=RIGHT)
    assert (verdict.cause, verdict.stored) == ("the check missed its deadline", True)


async def test_the_wait_for_a_thread_counts_against_the_deadline(make_guard):
    guard = make_guard(deadline=0.2)
    for _ in range(256):
        guard._threads.submit(time.sleep, 2)
    assert (await guard.acheck(**ASKED, answer=RIGHT)).cause == "the check missed its deadline"


def test_a_later_tier_gets_what_a_long_wait_left_of_the_deadline(make_guard):
    left = []
    slow = Calls(lambda _: fail(left.append(deadline.time_left())))
    checker = make_guard(inline=slow, deadline=1000)._checker
    request = Request.parse(ASKED["question"], WRONG, ASKED["contexts"], {})
    assert checker.decide(request, waited=900).action == "block"
    assert 0 < left[0] <= 100


async def test_retries_that_wait_for_their_model_keep_no_check_from_a_thread(make_guard):
    guard, waiting, go = make_guard(store=False, deadline=60), [], asyncio.Event()

    async def regenerate():
        waiting.append(1)
        await go.wait()
        return RIGHT

    options = {"answer": WRONG, "on_block": "retry", "regenerate": regenerate}
    retries = asyncio.gather(*(guard.acheck(**ASKED, **options) for _ in range(300)))
    while len(waiting) < 300:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    assert (await guard.acheck(**ASKED, answer=WRONG)).action == "block"
    go.set()
    assert {verdict.served for verdict in await retries} == {"repaired"}


async def test_a_listener_that_cancels_itself_only_fails(guard):
    async def listener(verdict):
        raise asyncio.CancelledError

    assert (await guard.acheck(**ASKED, answer=RIGHT, on_verdict=listener)).action == "pass"
