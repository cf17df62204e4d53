import threading

import pytest

from rag_guard import Assessment
from rag_guard.store.sampling import ticket
from rag_guard.worker import jobs, loop
from tests.core.doubles import (
    ASKED,
    RIGHT,
    WRONG,
    ByWord,
    Calls,
    Collect,
    Held,
    eventually,
    fail,
    scoring,
)


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(loop, "FIRST_PAUSE", 0)
    monkeypatch.setattr(jobs.JobHandler, "attempts", 3)


def test_the_caller_does_not_wait_for_the_background(make_guard):
    held = Held()
    guard = make_guard(background=held, sample_rate=1)
    verdict = guard.check(**ASKED, answer=RIGHT)
    assert held.entered.wait(30)
    assert guard.get(verdict.id).background is None
    assert not guard.flush(0.05)
    held.go.set()
    assert guard.flush()
    assert guard.get(verdict.id).background.scorer == "held"


def test_a_low_background_score_queues_the_answer_and_calls_on_flag(make_guard):
    told, sink = [], Collect()
    guard = make_guard(background=scoring(0.7), sample_rate=1, on_flag=told.append, sinks=[sink])
    verdict = guard.check(**ASKED, answer=RIGHT)
    assert guard.flush()
    (item,) = guard.queue.pending()
    assert (item.id, item.reason, item.action) == (verdict.id, "background", "pass")
    assert [record.id for record in told] == [verdict.id]
    assert {s.name: s.value for s in sink.scores}["background_risk"] == 0.7


def test_an_answer_that_is_queued_already_is_told_once(make_guard):
    told = []

    async def on_flag(record):
        told.append(record.id)

    guard = make_guard(background=scoring(0.99), on_flag=on_flag)
    verdict = guard.check(**ASKED, answer=WRONG)
    assert guard.flush()
    assert told == [item.id for item in guard.queue.pending()] == [verdict.id]


def test_the_sample_is_stable_and_its_chance_is_kept(make_guard):
    guard = make_guard(background=ByWord(), sample_rate=0.3, always_score=lambda r: "vip" in r.tags)
    ids = [guard.check(**ASKED, answer=RIGHT, id=f"a{n}").id for n in range(40)]
    priority = guard.check(**ASKED, answer=RIGHT, tags=["vip"]).id
    blocked = guard.check(**ASKED, answer=WRONG).id
    assert guard.flush()
    assert [bool(guard.get(id).background) for id in ids] == [
        ticket(id, "sample") < 0.3 for id in ids
    ]
    assert {guard.get(id).sample_chance for id in ids} == {0.3}
    for id in (priority, blocked):
        assert (guard.get(id).sample_chance, guard.get(id).background.scorer) == (1, "by_word")
    assert 2850 < sum(ticket(str(n), "sample") < 0.3 for n in range(10_000)) < 3150


def test_the_next_guard_resumes_but_one_of_another_name_does_not(make_guard):
    held = Held()
    first = make_guard(background=held, sample_rate=1)
    ids = [first.check(**ASKED, answer=RIGHT).id for _ in range(3)]
    first.close()
    stranger = ByWord()
    assert make_guard(name="other", background=stranger).flush()
    second = make_guard(background=ByWord())
    assert second.flush()
    held.go.set()
    assert [second.get(id).background.scorer for id in ids] == ["by_word"] * 3
    assert stranger.seen == []


def test_a_job_that_always_fails_is_given_up_and_blocks_no_other(make_guard, no_pauses, caplog):
    attempts = []

    def score(exchange):
        if exchange.question == "poison":
            attempts.append(1)
            fail()
        return Assessment(grounding="supported", risk=0.0)

    guard = make_guard(background=Calls(score), sample_rate=1)
    poison = guard.check(question="poison", answer=RIGHT, contexts=RIGHT)
    sound = guard.check(**ASKED, answer=RIGHT)
    assert guard.flush()
    assert (len(attempts), guard.get(poison.id).background.grounding) == (3, "unchecked")
    assert guard.get(sound.id).background.risk == 0
    assert "given up" in caplog.text
    assert "private words" not in caplog.text


def test_a_failing_hook_is_tried_again(make_guard, no_pauses):
    calls = []
    guard = make_guard(on_flag=lambda record: calls.append(record) or len(calls) > 1 or fail())
    assert guard.check(**ASKED, answer=WRONG).served == "fallback"
    assert guard.flush()
    assert len(calls) == 2


def test_a_failed_inline_check_is_made_up_for(make_guard):
    results = iter([None, Assessment(grounding="unsupported", risk=0.95)])
    guard = make_guard(inline=Calls(lambda _: next(results)))
    verdict = guard.check(**ASKED, answer=RIGHT)
    assert guard.flush()
    assert [a.stage for a in guard.get(verdict.id).assessments] == ["inline", "recheck"]
    assert [item.reason for item in guard.queue.pending()] == ["background"]


def test_threads_start_on_first_use_and_end_on_close(make_guard):
    before = set(threading.enumerate())
    guard = make_guard(background=ByWord(), sample_rate=1, sinks=[Collect()])
    assert set(threading.enumerate()) <= before
    guard.check(**ASKED, answer=RIGHT)
    guard.close()
    assert eventually(lambda: set(threading.enumerate()) <= before, 8)
