"""The outbox: no score is lost, and none is counted twice."""

import json
import os
import subprocess
import threading
import time
from collections import Counter

import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from rag_guard import Delivery
from rag_guard.cli.app import app
from rag_guard.store import Store, counters, tables
from rag_guard.store.database import DEFAULT_URL
from rag_guard.worker import sinks
from tests.sinks.helpers import TRACE, after_a_kill, change, check, named, rows, start, until
from tests.stores import stop_worker


class Notebook:
    name = "notebook"

    def __init__(self, fault=lambda scores: None):
        self.scores, self.fault = [], fault

    def send(self, scores):
        if (answer := self.fault(scores)) is not None:
            return answer
        self.scores += scores
        return [Delivery(status="accepted")] * len(scores)


def resend(*arguments):
    result = CliRunner().invoke(app, ["resend", *arguments])
    assert result.exit_code == 0, result.output
    return result.output


ANSWERING = """
    with Guard(sinks=["langfuse"]) as guard:
        for number in range(int(sys.argv[1]), 1_000):
            days = 60 if number % 10 == 0 else 30
            trace = f"trace-{number}" if number % 2 else None
            check(guard, days, id=f"answer-{number}", trace_id=trace)
            print(number, flush=True)
        sys.exit(not guard.flush(120))
"""


def answered(process, number):
    assert f"{number}\n" in process.stdout


def test_a_thousand_answers_outlive_an_outage_and_a_kill(server):
    server.down = True
    with start(ANSWERING, 0, stdout=subprocess.PIPE) as first:
        answered(first, 200)
        until(lambda: server.requests)
        first.kill()
    after_a_kill(first)
    # Like a client that got no reply, ask again for the last answer.
    with start(ANSWERING, len(rows(tables.records)) - 1, stdout=subprocess.PIPE) as second:
        try:
            answered(second, 999)
            assert not server.scores
            names = {row.name for row in rows(tables.outbox)}
            server.down = False
            assert second.wait(120) == 0
        finally:
            second.kill()
    assert {"faithfulness", "risk", "action"} < names
    found = Counter((each["metadata"]["rag_guard_id"], each["name"]) for each in server.scores)
    assert found == {(f"answer-{number}", name): 1 for number in range(1_000) for name in names}
    assert len(server.spans) == len({span["traceId"] for span in server.spans}) == 500
    assert rows(tables.outbox) == []
    with Store(DEFAULT_URL).read() as connection:
        assert counters.totals(connection, "default")["delivered:langfuse"] == len(found)


def test_a_kill_between_the_write_and_its_reply_duplicates_nothing(server, make_guard):
    process = start("guard = Guard(sinks=['langfuse']); check(guard); guard.flush()")
    server.before = lambda request: request.path.endswith("traces") and process.kill()
    after_a_kill(process)
    until(lambda: server.spans)
    before = len(server.scores)
    assert make_guard(sinks=["langfuse"]).flush()
    assert (len(server.scores), len(server.spans)) == (before, 1)
    assert len(server.sent("POST", "scores")) == 2


def test_closing_in_the_middle_of_a_write_duplicates_nothing(server, make_guard):
    guard, arrived, go_on = make_guard(sinks=["langfuse"]), threading.Event(), threading.Event()
    server.before = lambda r: r.path.endswith("traces") and (arrived.set(), go_on.wait(30))
    check(guard)
    guard.flush(0.01)
    assert arrived.wait(30)
    guard.close()
    go_on.set()
    until(lambda: server.spans)
    assert make_guard(sinks=["langfuse"]).flush()
    assert len(server.spans) == 1


def test_scores_arrive_without_a_flush(server, make_guard, monkeypatch):
    monkeypatch.setattr(sinks.OutboxSender, "rest", 1)
    guard = make_guard(sinks=["langfuse"])
    for _ in range(20):
        check(guard, trace_id=TRACE)
    until(lambda: len(named(server, "action")) == 20)
    assert len(server.requests) < 10


def test_retry_after_holds_even_against_a_flush(server, make_guard):
    times = []
    server.before = lambda request: times.append(time.monotonic())
    server.fail(429, headers={"Retry-After": "0.6"})
    guard = make_guard(sinks=["langfuse"])
    check(guard, trace_id=TRACE)
    until(lambda: server.requests)
    check(guard, trace_id=TRACE)
    assert guard.flush()
    assert times[1] - times[0] >= 0.6
    assert len(named(server, "action")) == 2


def test_scores_wait_for_the_right_key(server, make_guard, caplog):
    right, server.secret_key = server.secret_key, "rotated"
    guard = make_guard(sinks=["langfuse"])
    check(guard)
    until(lambda: not guard.flush(0.1) and "HTTP 401; check the keys" in caplog.text)
    server.secret_key = right
    assert guard.flush()
    assert len(named(server, "action")) == 1


def test_a_refused_score_is_kept_and_can_be_sent_again(server, make_guard):
    server.rejects = lambda body: body["name"] == "risk"
    guard = make_guard(sinks=["langfuse"])
    check(guard)
    assert guard.flush()
    (kept,) = rows(tables.outbox)
    assert (kept.name, kept.due_at, kept.error[:8]) == ("risk", None, "HTTP 207")
    server.rejects = lambda body: False
    assert "Nothing" in resend("--name", "other")
    assert json.loads(resend("--json")) == {"scores": 1, "jobs": 0}
    assert guard.flush()
    assert (len(named(server, "risk")), rows(tables.outbox)) == (1, [])
    assert "Nothing" in resend()


def test_resend_revives_jobs_too(make_guard, monkeypatch):
    monkeypatch.setattr("rag_guard.worker.jobs.JobHandler.attempts", 1)
    calls = []
    guard = make_guard(on_flag=lambda record: calls.append(record.id) or 1 / (len(calls) - 1))
    check(guard, 60)
    assert guard.flush()
    assert "0 refused score(s) and 1 job(s)" in resend()
    assert guard.flush()
    assert (len(calls), rows(tables.jobs)) == (2, [])


def test_a_dead_sink_does_not_hold_up_another(server, make_guard):
    server.down = True
    guard = make_guard(sinks=["langfuse", notebook := Notebook()])
    check(guard)
    until(lambda: not guard.flush(0.1) and notebook.scores)
    until(lambda: {row.lane for row in rows(tables.outbox)} == {"langfuse"})


@pytest.mark.parametrize("answer", [[], "accepted", [True] * 4, SystemExit("private"), KeyError()])
def test_a_sink_that_misbehaves_loses_nothing(make_guard, caplog, answer):
    answers = [answer]

    def fault(scores):
        if answers and isinstance(answers[0], BaseException):
            raise answers.pop()
        return answers.pop() if answers else None

    guard = make_guard(sinks=[notebook := Notebook(fault)])
    check(guard)
    assert guard.flush()
    assert Counter(each.name for each in notebook.scores)["action"] == 1
    assert "Sink notebook failed" in caplog.text
    assert "private" not in caplog.text


def test_a_score_that_a_sink_chokes_on_lets_the_others_pass(make_guard):
    def fault(scores):
        if any((each.record_id, each.name) == ("a0", "risk") for each in scores):
            raise ValueError

    guard = make_guard(sinks=[Notebook(fault)])
    for number in range(3):
        check(guard, id=f"a{number}")
    until(lambda: not guard.flush(0.05) and len(rows(tables.outbox)) == 1)


def test_a_score_that_a_working_sink_puts_off_is_not_sent_with_every_batch(make_guard, monkeypatch):
    monkeypatch.setattr(sinks.SinkHandler, "longest_pause", 600)
    said = {"early": Delivery(status="retry"), "known": Delivery(status="accepted")}
    guard = make_guard(
        sinks=[Notebook(lambda s: [said[each.record_id] for each in s])], worker=False
    )
    for id in said:
        guard.get(check(guard, id=id).id)
    change(sa.update(tables.outbox).values(attempts=20))
    later = time.time() + 300
    until(lambda: not guard.flush(0.05) and all(row.due_at > later for row in rows(tables.outbox)))


def test_a_row_that_cannot_be_read_is_the_only_dead_letter(make_guard):
    waiting = [Delivery(status="retry")]
    first = make_guard(sinks=[Notebook(lambda scores: waiting * len(scores))])
    check(first)
    stop_worker(first)
    change(sa.update(tables.outbox).where(tables.outbox.c.name == "risk").values(score={"v": 2}))
    assert make_guard(sinks=[notebook := Notebook()]).flush()
    assert [(row.name, row.due_at) for row in rows(tables.outbox)] == [("risk", None)]
    assert "action" in {each.name for each in notebook.scores}


def test_a_newer_label_replaces_one_that_still_waits(server, make_guard):
    server.down = True
    guard = make_guard(sinks=["langfuse"])
    verdict = check(guard, 60)
    for grounded in (False, True):
        guard.queue.resolve(verdict.id, grounded=grounded, reviewer="r")
        guard.flush(0.1)
    server.down = False
    assert guard.flush()
    assert [each["value"] for each in named(server, "review_grounded")] == [1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_delivers_on_its_own_connection(server):
    process = start("""
        import os
        guard = Guard(sinks=["langfuse"])
        check(guard)
        guard.flush()
        child = os.fork()
        for _ in range(5):
            check(guard)
            assert guard.flush()
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
    """)
    assert process.wait(60) == 0
    assert len(named(server, "action")) == len(server.spans) == 11
