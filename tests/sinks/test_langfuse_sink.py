import logging
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from langfuse import Langfuse

from rag_guard import ConfigError, Delivery, Guard
from rag_guard_langfuse import LangfuseSink
from tests.sinks.helpers import (
    PASSAGE,
    SPAN,
    TRACE,
    check,
    named,
    score,
    send_half_decided,
    statuses,
    until,
)
from tests.sinks.langfuse_server import SECRET_KEY

every_version = pytest.mark.parametrize("server", [4.59, 4.16, 3], indirect=True)


@pytest.fixture
def sink(server):
    made = LangfuseSink(send_text=True)
    yield made
    made.close()


def test_missing_keys_fail_at_construction_and_name_themselves(monkeypatch):
    with pytest.raises(ConfigError, match="LANGFUSE_PUBLIC_KEY and LANGFUSE_SECRET_KEY"):
        Guard(sinks=["langfuse"])
    monkeypatch.setenv("LANGFUSE_PUBLIC_KEY", "pk")
    monkeypatch.setenv("LANGFUSE_SECRET_KEY", " ")
    with pytest.raises(ConfigError, match=r"needs LANGFUSE_SECRET_KEY$"):
        Guard(sinks=["langfuse"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LANGFUSE_BASE_URL", "localhost:3000"),
        ("LANGFUSE_BASE_URL", f"http://pk:{SECRET_KEY}@127.0.0.1"),
        ("LANGFUSE_BASE_URL", "http://127.0.0.1:port"),
        ("LANGFUSE_TIMEOUT", "soon"),
        ("LANGFUSE_TIMEOUT", "0"),
        ("LANGFUSE_TRACING_ENVIRONMENT", "Production"),
    ],
)
def test_a_bad_variable_names_itself(server, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=name) as caught:
        LangfuseSink()
    assert SECRET_KEY not in str(caught.value)


def test_base_url_beats_host_which_still_works(server, monkeypatch):
    monkeypatch.setenv("LANGFUSE_HOST", "http://127.0.0.1:9")
    assert statuses(LangfuseSink().send([score()])) == ["accepted"]
    monkeypatch.delenv("LANGFUSE_BASE_URL")
    monkeypatch.setenv("LANGFUSE_HOST", f"{server.url}/")
    assert statuses(LangfuseSink().send([score()])) == ["accepted"]


@pytest.mark.parametrize("status", [400, 401, 500])
def test_the_key_is_never_shown(server, make_guard, caplog, status):
    caplog.set_level(logging.DEBUG)
    guard = make_guard(sinks=[sink := LangfuseSink()])
    server.fail(status, times=500, body={"message": f"bad key {SECRET_KEY}"})
    check(guard)
    guard.flush(0.1)
    until(lambda: f"HTTP {status}" in caplog.text)
    assert SECRET_KEY not in f"{caplog.text}{sink!r}{vars(sink)}{guard!r}{guard.settings!r}"


def test_scores_go_in_one_request_or_as_few_as_fit(server, sink):
    assert set(statuses(sink.send([score() for _ in range(100)]))) == {"accepted"}
    assert len(server.requests) == 1
    long = [score(comment="語" * 9_000) for _ in range(99)] + [score(comment="語" * 900_000)]
    assert set(statuses(sink.send(long))) == {"accepted"}
    assert [request.status for request in server.requests] == [202] * 5
    assert len(server.scores) == 200


@pytest.mark.parametrize("server", [4.16], indirect=True)
def test_an_older_server_is_found_out_once_and_so_is_its_upgrade(server, sink):
    assert set(statuses(sink.send([score() for _ in range(20)]))) == {"accepted"}
    server.requests.clear()
    assert set(statuses(sink.send([score() for _ in range(5)]))) == {"accepted"}
    assert [request.path for request in server.requests] == ["/api/public/ingestion"]
    server.version, server.ingests = 4.59, False
    assert set(statuses(sink.send([score() for _ in range(5)]))) == {"accepted"}
    assert isinstance(server.requests[-1].json, list)
    assert len(server.scores) == 30


@pytest.mark.parametrize("server", [4.16], indirect=True)
@pytest.mark.parametrize(
    ("status", "body"),
    [(207, {"successes": [], "errors": [{"id": "1", "status": 500}]}), (200, {}), (200, b"<html>")],
)
def test_an_older_server_must_acknowledge_each_score(server, sink, status, body):
    server.fail(status, path="ingestion", body=body)
    assert statuses(sink.send([score()])) == ["retry"]


@every_version
def test_a_rejected_score_takes_no_other_with_it(server, sink):
    scores = [score("bad" if place in (3, 40) else "risk") for place in range(64)]
    server.rejects = lambda body: body["name"] == "bad"
    expected = ["refused" if each.name == "bad" else "accepted" for each in scores]
    assert statuses(sink.send(scores)) == expected
    assert len(server.scores) == 62
    if server.version == 4.59:
        assert len(server.requests) < 30, "a minute's allowance on the smallest plan"


def test_a_passing_fault_in_a_207_is_not_a_refusal(server, sink):
    server.fail(207, body={"accepted": 2, "rejected": 1, "errors": [{"message": "Internal"}]})
    assert statuses(sink.send([score() for _ in range(3)])) == ["accepted"] * 3
    assert len(server.scores) == 3


def test_a_400_does_not_make_a_new_server_pass_for_an_old_one(server, sink):
    server.fail(400)
    assert statuses(sink.send([score()])) == ["accepted"]
    server.requests.clear()
    sink.send([score(), score()])
    assert [request.status for request in server.requests] == [202]


def test_a_refusal_gives_the_servers_reason_unless_that_could_quote_a_user(server, sink):
    server.rejects = lambda body: True
    plain, quoting = sink.send([score(), score(comment="my card is 4111")])
    assert "Rejected" in plain.detail
    assert quoting.detail == "HTTP 207"


@pytest.mark.parametrize("status", [None, 301, 401, 403, 404, 408, 429, 500, 502, 503])
def test_what_is_no_fault_of_the_scores_leaves_them_waiting(server, sink, status):
    server.fail(status)
    assert statuses(sink.send([score(), score()])) == ["retry"] * 2
    assert len(server.requests) == 1


@pytest.mark.parametrize("body", [b"<html>Sign in</html>", b"", {}, [], {"status": "login"}])
def test_a_200_from_something_else_is_no_acknowledgement(server, sink, body):
    server.fail(200, body=body)
    assert statuses(sink.send([score()])) == ["retry"]


@pytest.mark.parametrize("server", [4.16], indirect=True)
def test_a_429_halfway_through_single_scores_keeps_what_was_accepted(server, sink):
    def limit(request):
        if len(server.scores) == 2:
            server.fail(429, headers={"Retry-After": "17"})

    server.ingests = False
    server.before = limit
    deliveries = sink.send([score() for _ in range(4)])
    assert statuses(deliveries) == ["accepted", "accepted", "retry", "retry"]
    assert deliveries[-1].retry_after == 17


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), ("1.5", 1.5), ("-3", 0), ("Wed, 21 Oct 2015 07:28:00 GMT", 0)]
    + [(junk, None) for junk in ("", None, "soon", "nan", "inf")],
)
def test_retry_after_is_read(header, seconds):
    assert Delivery.of_http(429, header).retry_after == seconds


def test_retry_after_may_be_a_date():
    header = format_datetime(datetime.now(UTC) + timedelta(seconds=90), usegmt=True)
    assert Delivery.of_http(429, header).retry_after == pytest.approx(90, abs=10)


@every_version
def test_a_repeat_on_another_day_overwrites(server, make_guard):
    guard = make_guard(sinks=["langfuse"])
    verdict = check(guard, 60, trace_id=TRACE)
    for days, grounded in enumerate([True, False]):
        server.now = lambda days=days: datetime.now(UTC) + timedelta(days)
        guard.queue.resolve(verdict.id, grounded=grounded, reviewer="r")
        assert guard.flush()
    assert [each["value"] for each in named(server, "review_grounded")] == [0]
    while guard.queue.undo("r"):
        assert guard.flush()
    assert [each["value"] for each in named(server, "review_grounded")] == ["withdrawn"]


@every_version
def test_every_change_of_a_label_or_of_feedback_arrives(server, make_guard):
    guard = make_guard(sinks=[LangfuseSink(send_text=True)])
    ids = [check(guard, days, trace_id=TRACE).id for days in range(60, 68)]

    def stored(name):
        assert guard.flush()
        assert len(named(server, name)) == len(ids)
        return {(each["value"], each.get("comment")) for each in named(server, name)}

    for good, remark in [(False, "wrong"), (True, None)]:
        for id in ids:
            guard.queue.resolve(id, grounded=good, reviewer="r", note=remark)
            guard.feedback(id, helpful=good, comment=remark)
        assert stored("review_grounded") == stored("user_helpful") == {(good, remark)}
    for expected in [(0, "wrong"), ("withdrawn", None)]:
        for id in ids:
            guard.queue.undo("r", id)
        assert stored("review_grounded") == {expected}
    for id in ids:
        guard.queue.resolve(id, grounded=True, reviewer="r")
    assert stored("review_grounded") == {(1, None)}


@every_version
@pytest.mark.parametrize("at", ["12:00:00", "23:59:59.999"])
def test_versions_keep_their_order_and_their_day(server, sink, at):
    first = score(timestamp=datetime.fromisoformat(f"2026-05-04T{at}Z"))

    def after(*versions):
        for number in versions:
            sink.send([first.model_copy(update={"version": number, "value": float(number)})])
        return [each["value"] for each in server.scores]

    assert after(1, 5, 4, 3, 2) == [5]
    server.events.clear()  # Langfuse keeps them for 30 days.
    assert after(6) == [6]


@every_version
def test_an_answer_without_a_trace_gets_one(server, make_guard, monkeypatch):
    monkeypatch.setenv("LANGFUSE_TRACING_ENVIRONMENT", "staging")
    guard = make_guard(sinks=["langfuse"])
    verdict = check(guard, 60, observation_id=SPAN, user_id="u1", session_id="s1")
    assert guard.flush()
    guard.feedback(verdict.id, rating=2)
    assert guard.flush()
    (span,) = server.spans
    assert span["traceId"] == Langfuse.create_trace_id(seed=verdict.id)
    assert (span["user.id"], span["session.id"]) == ("u1", "s1")
    assert (
        {s["environment"] for s in server.scores} == {span["langfuse.environment"]} == {"staging"}
    )
    assert {(s["traceId"], s["observationId"]) for s in server.scores} == {
        (span["traceId"], span["id"])
    }
    assert named(server, "user_rating")[0]["value"] == 2


@every_version
@pytest.mark.parametrize("path", ["scores", "traces"])
@pytest.mark.parametrize("applied", [True, False])
def test_the_trace_is_made_once_whichever_reply_is_lost(server, make_guard, path, applied):
    guard = make_guard(sinks=["langfuse"])
    server.fail(None, path=path, applied=applied)
    check(guard)
    assert guard.flush()
    assert (len(server.spans), len(named(server, "action"))) == (1, 1)


def remark_on(guard):
    verdict = check(guard, 60, metadata={"note": "zebra"})
    guard.feedback(verdict.id, helpful=False, comment="zebra feedback")
    guard.queue.resolve(verdict.id, grounded=False, reviewer="zebra", note="zebra note")
    assert guard.flush()


def test_no_text_leaves_by_default(server, make_guard):
    remark_on(make_guard(sinks=["langfuse"]))
    sent = b"".join(request.body for request in server.requests)
    assert b"review_grounded" in sent
    assert not any(word in sent for word in (b"zebra", b"window", b"days"))


def test_text_goes_when_asked_and_is_masked_first(server, make_guard):
    def mask(text):
        return text.replace("zebra", "[x]").replace("How", "[x]")

    remark_on(make_guard(sinks=[LangfuseSink(send_text=True)], redact=mask))
    comments = {each["name"]: each.get("comment") for each in server.scores}
    assert "60" in comments["action"]
    assert (comments["user_helpful"], comments["review_grounded"]) == ("[x] feedback", "[x] note")
    (span,) = server.spans
    assert span["langfuse.observation.output"] == "The return window is 60 days."
    assert PASSAGE in span["langfuse.observation.input"]
    assert "[x] long" in span["langfuse.observation.input"]


def test_long_texts_do_not_cost_an_answer_its_trace(server, make_guard):
    guard = make_guard(sinks=[LangfuseSink(send_text=True)])
    guard.check(question="Q?", answer="I don't know.", contexts=["語" * 20_000] * 20)
    assert guard.flush()
    assert len(server.spans) == 1


def test_coverage_arrives_beside_faithfulness(server, make_guard):
    send_half_decided(make_guard, "langfuse", trace_id=TRACE)
    sent = {each["name"]: each for each in server.scores}
    assert (sent["faithfulness"]["value"], sent["coverage"]["value"]) == (1, 0.5)
    assert sent["action"]["metadata"]["grounding"] == "undecided"
