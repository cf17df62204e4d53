import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rag_guard._util import deadline
from rag_guard._util.threads import Turnstile
from rag_guard.check.request import Request
from rag_guard.scorers.quick import QuickScorer
from tests.core.doubles import ASKED, RIGHT, WRONG, Calls, fail


def enter(turnstile, timeout):
    with turnstile.turn(timeout):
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
    assert max(crowds) <= 4


def test_a_thread_that_hangs_inside_does_not_keep_the_others_out():
    turnstile = Turnstile(1, patience=0.05)
    with turnstile.turn(0), ThreadPoolExecutor() as threads:
        assert threads.submit(enter, turnstile, 60).result(30)


def test_a_wait_for_a_turn_ends_and_leaves_the_line_as_it_was():
    turnstile = Turnstile(1, patience=60)
    with turnstile.turn(0), turnstile.held(), pytest.raises(TimeoutError):
        enter(turnstile, 0.01)
    assert enter(turnstile, 0)


def test_the_wait_for_a_turn_counts_against_the_deadline(make_guard):
    guard = make_guard(deadline=0.2)
    guard._server.checker.turnstile = full = Turnstile(1, patience=600)
    with full.turn(0):
        verdict = guard.check(**ASKED, answer=RIGHT)
    assert (verdict.cause, verdict.stored) == ("the check missed its deadline", True)


async def test_the_wait_for_a_thread_counts_against_the_deadline(make_guard):
    guard = make_guard(deadline=0.2)
    for _ in range(32):
        guard._server.threads.submit(time.sleep, 0.5)
    assert (await guard.acheck(**ASKED, answer=RIGHT)).cause == "the check missed its deadline"


def test_quick_keeps_its_part_of_the_deadline_after_a_long_wait(make_guard):
    left = []
    slow = Calls(lambda _: fail(left.append(deadline.time_left())))
    checker = make_guard(inline=slow, deadline=1000)._server.checker
    request = Request.parse(ASKED["question"], WRONG, ASKED["contexts"], {})
    assert checker.decide(request, waited=900).action == "block"
    assert 0 < left[0] <= 50
