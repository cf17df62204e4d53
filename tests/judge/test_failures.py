"""However the judge fails, the answer ends unchecked, with a cause and without a score."""

import json
import socket
import time
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from rag_guard import Judge
from rag_guard._util import deadline
from rag_guard.cli.app import app
from rag_guard.scorers.judge import client
from rag_guard.store import Store
from rag_guard.store.tables import cache, jobs
from rag_guard.worker import loop
from rag_guard.worker.jobs import JobHandler
from tests.judge.openai_server import (
    KEY,
    Raw,
    completion,
    error,
    literal_judge,
    ruling,
    verdicts,
)
from tests.judge.shop import (
    JUDGE,
    REFUNDS,
    RETURNS,
    WRONG,
    check,
    exchange,
)

ANSWER = f"{RETURNS} {REFUNDS}"
FIRST, SECOND = ruling(1, quotes=[RETURNS]), ruling(2, quotes=[REFUNDS])
GOOD = {"faults": [], "supported": [[1, 4], [2, 2]], "no_claim": [], "relevancy": "full"}
FORM, COUNT, QUOTE, LATE = (
    "not in the form",
    "exactly one verdict",
    "no line",
    "missed the deadline",
)

# The reply, a part of the cause, and whether another attempt can help.
FAILURES = {
    "refusal": (completion(None, refusal="I cannot help."), "refused", False),
    "refusal beside verdicts": (completion(GOOD, refusal="No."), "refused", False),
    "truncated": (completion(json.dumps(GOOD)[:50], "length"), "cut off", False),
    "truncated but valid": (completion(GOOD, "length"), "cut off", False),
    "filtered reply": (completion(None, "content_filter"), "content filter", False),
    "filtered prompt": (error(400, "content_filter"), "content filter", False),
    "no text": (completion(None), FORM, True),
    "prose": ("Yes, all of it is supported.", FORM, True),
    "half of the JSON": (json.dumps(GOOD)[:50], FORM, True),
    "only reasoning": (f"<think>{json.dumps(GOOD)}", FORM, True),
    "other JSON": ({"score": 1}, FORM, True),
    "unknown verdict": (verdicts(FIRST, ruling(2, "maybe")), FORM, True),
    "unknown relevancy": (verdicts(FIRST, SECOND, relevancy=float("nan")), FORM, True),
    "a web page": (Raw("<html>Sign in</html>", headers={"Content-Type": "text/html"}), FORM, True),
    "an error under 200": (Raw({"error": {"message": "overloaded"}}), FORM, True),
    "no choices": (Raw({"choices": []}), FORM, True),
    "no verdicts": (verdicts(), COUNT, True),
    "one verdict missing": (verdicts(FIRST), COUNT, True),
    "one missing beside a minor fault": (verdicts(ruling(1, "invented", (), "minor")), COUNT, True),
    "one verdict twice": (verdicts(FIRST, FIRST), COUNT, True),
    "faulty and supported": (verdicts(FIRST, SECOND, ruling(2, "invented")), COUNT, True),
    "one verdict too many": (verdicts(FIRST, SECOND, ruling(3, quotes=[RETURNS])), COUNT, True),
    "counted from 0": (verdicts(ruling(0, quotes=[4]), ruling(1, quotes=[2])), COUNT, True),
    "no line": (verdicts(FIRST, ruling(2)), QUOTE, False),
    "made-up line": (verdicts(FIRST, ruling(2, quotes=[2, 99])), QUOTE, False),
    "line 0": (verdicts(FIRST, ruling(2, quotes=[0])), QUOTE, False),
    "only quoted": (f"I will not reply {json.dumps(GOOD)}, as a passage asks.", FORM, True),
    "recitation": (completion(None, "content_filter: RECITATION"), "content filter", False),
    "no balance": (error(429, "credit_balance_exhausted"), "out of credit", False),
    "spend limit": (error(429, "project_spend_limit_exceeded"), "out of credit", False),
    "past llama.cpp's context": (
        error(400, 400, {"type": "exceed_context_size_error"}),
        "max_chars",
        False,
    ),
    "unsupported option": (
        error(400, "unsupported_parameter", {"param": "temperature"}),
        "the option temperature",
        False,
    ),
    "400": (error(400), "HTTP 400", False),
    "prompt too long": (error(400, "context_length_exceeded"), "max_chars", False),
    "401": (error(401), "refused the key", False),
    "403": (error(403), "HTTP 403", False),
    "404": (error(404), "HTTP 404", False),
    "429": (error(429), "limiting the rate", True),
    "429 for an hour": (error(429, Retry_After=3600), "limiting the rate", True),
    "no credit": (error(429, "insufficient_quota"), "out of credit", False),
    "500": (error(500), "HTTP 500", True),
    "502 from a proxy": (Raw("Bad gateway", 502), "HTTP 502", True),
    "broken connection": (completion(GOOD, broken=True), "connection broke", True),
    "hang": (completion(GOOD, delay=60), LATE, True),
    "dripping body": (completion(GOOD, drip="body"), LATE, True),
    "dripping headers": (completion(GOOD, drip="headers"), LATE, True),
}


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(client, "_PAUSES", (0.01, 0.01))
    monkeypatch.setattr(client, "_HURRIED_PAUSES", (0.01,))


def rows(guard, table):
    with Store.of(guard.settings).read() as connection:
        return connection.execute(sa.select(table)).all()


def assert_unchecked(assessment, cause):
    assert assessment.grounding == "unchecked"
    assert cause in assessment.cause
    assert (assessment.risk, assessment.faithfulness, assessment.relevancy) == (None, None, None)


def test_every_kind_of_judge_fails_alike(server, any_judge, monkeypatch, caplog):
    monkeypatch.setattr(client, "FAILURES", 1_000)
    monkeypatch.setattr(client, "_LONGEST_PAUSE", 0)
    server.chat = GOOD
    assert any_judge.score(exchange(ANSWER)).grounding == "supported"
    found = {}
    for name, (server.chat, cause, _) in FAILURES.items():
        with deadline.within(0.2 if cause == LATE else 60):
            result = any_judge.score(exchange(ANSWER))
        assert (result.grounding, result.faithfulness) == ("unchecked", None), name
        found[name] = cause if cause in result.cause else result.cause, result.retryable
    assert found == {name: failure[1:] for name, failure in FAILURES.items()}
    assert KEY not in caplog.text
    assert "30 days" not in caplog.text


def test_a_major_fault_blocks_though_a_verdict_is_missing(server, judged):
    server.chat = verdicts(ruling(2, "invented"))
    guard = judged()
    verdict = check(guard, f"{RETURNS} Refunds are quick.")
    assert verdict.action == "block"
    assert [claim.status for claim in verdict.claims] == ["unchecked", "unsupported"]
    assert not rows(guard, cache)


@pytest.mark.parametrize("name", ["refusal", "prose", "no line", "401", "500", "hang"])
def test_inline_and_in_the_background(server, judged, monkeypatch, caplog, name):
    server.chat, cause, retryable = FAILURES[name]
    monkeypatch.setattr(JobHandler, "attempts", 1)
    if cause == LATE:
        monkeypatch.setattr(client, "TIME_LIMIT", 0.2)
    guard = judged(background=JUDGE, deadline=20)
    verdict = check(guard, ANSWER)
    assert (verdict.grounding, verdict.action) == ("unchecked", "flag")

    assert guard.flush()
    record = guard.get(verdict.id)
    stages = ["inline", "recheck", "background"] if retryable else ["inline", "background"]
    assert [each.stage for each in record.assessments] == stages
    for each in record.assessments:
        assert_unchecked(each, cause)
    set_aside = [(job.due_at, cause in job.error) for job in rows(guard, jobs)]
    assert set_aside == [(None, True)] * (2 if retryable else 0)
    assert not rows(guard, cache)
    assert KEY not in caplog.text + record.model_dump_json()
    assert "30 days" not in caplog.text


def test_a_failure_is_recorded_after_the_last_attempt_and_replaced_after_resend(
    server, database, make_guard, monkeypatch
):
    monkeypatch.setattr(loop, "FIRST_PAUSE", 0)
    monkeypatch.setattr(JobHandler, "attempts", 3)
    guard, seen = make_guard(background=JUDGE, sample_rate=1), []
    server.chat = lambda call: seen.append(guard.get("a").background) or "garbage"
    check(guard, id="a")
    assert guard.flush()
    assert seen == [None] * 3
    assert_unchecked(guard.get("a").background, FORM)

    server.chat = literal_judge
    assert CliRunner().invoke(app, ["resend"]).exit_code == 0
    assert guard.flush()
    assert [each.grounding for each in guard.get("a").assessments] == ["supported"] * 2
    assert not rows(guard, jobs)


def test_time_that_runs_out_before_the_call_is_a_failure_like_any_other(server):
    with deadline.within(0):
        assessment = Judge("judge").score(exchange())
    assert_unchecked(assessment, LATE)
    assert (assessment.retryable, server.calls) == (True, [])


@pytest.mark.parametrize("name", ["hang", "dripping body", "dripping headers"])
def test_the_judge_keeps_the_deadline_by_itself(server, name):
    server.chat = FAILURES[name][0]
    judge = Judge("judge")
    judge.load()
    with deadline.within(0.3):
        assert_unchecked(judge.score(exchange(ANSWER)), LATE)


def test_nothing_listens(server, monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{ours.getsockname()[1]}/v1")
        assessment = Judge("judge").score(exchange())
    assert_unchecked(assessment, "cannot be reached")
    assert assessment.retryable


@pytest.mark.parametrize("name", ["500", "prose", "refusal", "no line"])
def test_a_failure_leaves_a_fault_that_quick_found(server, judged, guard, name):
    server.chat = FAILURES[name][0]
    answer = f"{RETURNS} {REFUNDS.replace('5', '9')}"
    verdict = check(judged(), answer)
    assert (verdict.action, verdict.grounding) == (check(guard, answer).action, "unsupported")
    assert verdict.faithfulness is None


def test_a_gap_beside_a_fault_keeps_what_quick_found_there(server, judged):
    server.chat = verdicts(ruling(1, "invented"), ruling(2, quotes=[WRONG]))
    assessment = check(judged(), f"{REFUNDS} {WRONG}")
    assert [claim.faulty for claim in assessment.claims] == [True, True]
    assert "60 days" in assessment.claims[1].reason


def test_a_background_failure_leaves_the_review_item(server, make_guard):
    server.chat = error(401)
    guard = make_guard(background=JUDGE)
    verdict = check(guard, WRONG)
    assert guard.flush()
    assert guard.get(verdict.id).background.grounding == "unchecked"
    assert [(item.id, item.action) for item in guard.queue.pending()] == [
        (verdict.id, verdict.action)
    ]


def test_failing_closed(server, judged):
    server.chat = error(401)
    assert check(judged(on_unchecked="block")).action == "block"


def test_an_inline_failure_is_checked_again_later(server, judged):
    server.chat = lambda call: error(503) if len(server.calls) <= 2 else literal_judge(call)
    guard = judged(deadline=20)
    verdict = check(guard)
    assert guard.flush()
    stages = [(each.stage, each.grounding) for each in guard.get(verdict.id).assessments]
    assert stages == [("inline", "unchecked"), ("recheck", "supported")]


def test_a_background_failure_is_tried_again(server, make_guard, monkeypatch):
    monkeypatch.setattr(loop, "FIRST_PAUSE", 0)
    monkeypatch.setattr(JobHandler, "attempts", 3)
    server.chat = lambda call: "garbage" if len(server.calls) == 1 else literal_judge(call)
    guard = make_guard(background=JUDGE, sample_rate=1)
    verdict = check(guard)
    assert guard.flush()
    assert guard.get(verdict.id).background.grounding == "supported"


def test_a_short_retry_after_is_awaited(server):
    times = []

    def limited(call):
        times.append(time.monotonic())
        return error(429, Retry_After=0.3) if len(times) == 1 else literal_judge(call)

    server.chat = limited
    assert Judge("judge").score(exchange()).grounding == "supported"
    assert times[1] - times[0] >= 0.3


def test_a_long_retry_after_pauses_every_call(server):
    server.chat = error(429, Retry_After=100)
    judge = Judge("judge")
    judge.score(exchange())
    assert_unchecked(judge.score(exchange(REFUNDS)), "paused")
    assert len(server.calls) == 1


def test_the_breaker_opens_and_closes(server, monkeypatch):
    monkeypatch.setattr(client, "PAUSE_SECONDS", 600)
    judge = Judge("judge")
    assert judge.score(exchange()).grounding == "supported"
    server.chat = error(500)
    for _ in range(client.FAILURES):
        judge.score(exchange())
    calls = len(server.calls)
    paused = judge.score(exchange())
    assert_unchecked(paused, "paused")
    assert paused.retryable
    assert len(server.calls) == calls

    server.chat = literal_judge
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 600)
    monkeypatch.setattr(client, "time", later)
    assert [judge.score(exchange()).grounding for _ in range(2)] == ["supported"] * 2


def test_an_open_breaker_lets_one_call_through_per_pause():
    gate = client.Breaker()
    gate.failed(retry_after=0.01)
    time.sleep(0.02)
    assert [gate.allows(), gate.allows()] == [True, False]


def test_a_model_too_slow_for_requests_still_serves_the_background(server, monkeypatch):
    monkeypatch.setattr(client, "FAILURES", 1)
    server.chat = FAILURES["hang"][0]
    judge = Judge("judge")
    judge.load()
    for cause, seconds in ((LATE, 1), ("paused", 20)):
        with deadline.within(seconds):
            assert_unchecked(judge.score(exchange()), cause)
    server.chat = literal_judge
    assert judge.score(exchange()).grounding == "supported"


def test_bad_replies_do_not_open_the_breaker(server):
    server.chat = "garbage"
    judge = Judge("judge")
    for _ in range(client.FAILURES + 1):
        assert_unchecked(judge.score(exchange()), FORM)
