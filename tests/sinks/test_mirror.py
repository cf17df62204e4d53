"""The review queue, mirrored to a Langfuse annotation queue."""

import subprocess
import threading
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from rag_guard.store import mirror, tables
from rag_guard.store.counters import DAY
from rag_guard.worker import sinks
from rag_guard_langfuse import LangfuseSink
from tests.sinks.helpers import SPAN, TRACE, after_a_kill, change, check, named, start, until

MIRRORING = """
    from rag_guard_langfuse import LangfuseSink
    guard = Guard(sinks=[LangfuseSink(review_queue="doubtful")])
    print(flush=True)
    for days in sys.argv[1:]:
        check(guard, days)
    sys.exit(not guard.flush(60))
"""


@pytest.fixture
def mirrored(server, make_guard, monkeypatch):
    monkeypatch.setattr(sinks, "PULL_SECONDS", 0.02)
    monkeypatch.setattr(sinks.MirrorSync, "rest", 0.03)
    return lambda **more: make_guard(sinks=[LangfuseSink(review_queue="doubtful")], **more)


def pulls(server):
    """Wait until a whole pull has begun and ended."""
    before = len(server.sent("GET", "scores"))
    until(lambda: len(server.sent("GET", "scores")) >= before + 4)


def test_nothing_is_mirrored_unless_asked(server, make_guard):
    guard = make_guard(sinks=["langfuse"])
    check(guard, 60)
    assert guard.flush()
    assert {request.path.rpartition("/")[2] for request in server.requests} == {"scores", "traces"}


def test_each_item_is_mirrored_once_where_its_scores_are(server, database, mirrored, make_guard):
    check(make_guard(), 50)  # Langfuse knows nothing of this answer.
    guard = mirrored()
    check(guard)
    check(guard, 60, trace_id=TRACE, observation_id=SPAN)
    check(guard, 60, trace_id="a-repeat")
    check(guard, 70, trace_id="only-a-trace")
    untraced = check(guard, 80)
    assert guard.flush()
    assert mirrored().flush()
    (made,) = [s["id"] for s in server.spans if untraced.id in s.values()]
    assert sorted((item["objectType"], item["objectId"]) for item in server.items) == sorted(
        [("OBSERVATION", SPAN), ("TRACE", "only-a-trace"), ("OBSERVATION", made)]
    )
    assert [queue["name"] for queue in server.queues] == ["doubtful"]
    assert [(c["name"], c["dataType"]) for c in server.configs] == [("grounded", "BOOLEAN")]


@pytest.mark.parametrize("server", [4.59, 4.16, 3], indirect=True)
def test_a_label_comes_back_once_and_so_does_a_change(server, mirrored):
    guard = mirrored()
    verdict = check(guard, 60)
    assert guard.flush()
    server.annotate(server.items[0], 0, comment="It is 30.")
    until(lambda: not guard.queue.pending())
    assert guard.flush()
    pulls(server)
    (label,) = guard.get(verdict.id).labels
    assert (label.grounded, label.reviewer, label.note) == (False, "langfuse:user-1", "It is 30.")
    assert [each["value"] for each in named(server, "review_grounded")] == [0]

    for text in ("31 days.", "30 days."):
        server.correct(server.items[0], text)
        until(lambda text=text: guard.get(verdict.id).label.correction == text)
    server.annotate(server.items[0], 1, queueId=None)
    until(lambda: guard.get(verdict.id).label.grounded)
    server.clear(server.items[0], "output")
    until(lambda: guard.get(verdict.id).label.correction is None)
    pulls(server)
    assert (len(guard.get(verdict.id).labels), len(server.items)) == (5, 1)


@pytest.fixture
def labelled(server, mirrored):
    """A guard, and the id of an answer that was labelled ungrounded in Langfuse."""
    guard = mirrored(worker=True)
    id = check(guard, 60).id
    assert guard.flush()
    server.annotate(server.items[0], 0)
    until(lambda: guard.get(id).label)
    return guard, id


def test_a_change_weeks_later_comes_back(server, mirrored):
    guard = mirrored()
    id = check(guard, 60).id
    assert guard.flush()
    change(sa.update(tables.records).values(created_at=tables.records.c.created_at - 21 * DAY))
    server.now = lambda: datetime.now(UTC) - timedelta(20)
    server.correct(server.items[0], "x" * 100_001)
    server.annotate(server.items[0], 0)
    until(lambda: guard.get(id).label)
    server.annotate(server.items[0], 1)
    until(lambda: guard.get(id).label.grounded)
    assert guard.get(id).label.correction.startswith("xxx")


@pytest.mark.parametrize("server", [4.59, 3], indirect=True)
def test_a_score_that_is_cleared_there_is_undone_here(server, database, labelled):
    guard, id = labelled
    server.correct(server.items[0], "30 days.")
    until(lambda: guard.get(id).label.correction)
    server.clear(server.items[0])
    until(lambda: [item.held_by for item in guard.queue.pending()] == [None])
    assert (guard.get(id).labels, len(guard.get(id).undone_labels)) == ((), 2)
    assert guard.flush()
    assert [each["value"] for each in named(server, "review_grounded")] == ["withdrawn"]
    server.annotate(server.items[0], 0)
    until(lambda: guard.get(id).label)


def test_clearing_there_leaves_a_label_given_here(server, labelled):
    guard, id = labelled
    guard.queue.resolve(id, grounded=True, reviewer="r")
    server.clear(server.items[0])
    until(lambda: guard.get(id).undone_labels)
    assert [label.reviewer for label in guard.get(id).labels] == ["r"]


@pytest.mark.parametrize("server", [4.59, 3], indirect=True)
def test_a_label_outlives_its_trace_in_langfuse(server, labelled):
    guard, id = labelled
    assert guard.flush()
    server.delete(lambda score: True)
    pulls(server)
    pulls(server)
    assert (len(guard.get(id).labels), guard.queue.pending()) == (1, [])
    assert 1 <= sum("traceId" in request.query for request in server.requests) <= 2


def test_a_label_pulled_by_an_earlier_release_is_not_pulled_again(server, mirrored):
    guard = mirrored(redact=lambda text: text.replace("secret", "[x]"))
    id = check(guard, 60).id
    assert guard.flush()
    server.annotate(server.items[0], 0, comment="a secret")
    until(lambda: guard.get(id).label)
    guard.queue.resolve(id, grounded=True, reviewer="r")
    pulls(server)
    change(sa.update(tables.mirrored).values(label_hash=None))
    pulls(server)
    assert [label.grounded for label in guard.get(id).labels] == [False, True]


def test_a_listing_that_meets_the_rate_limit_goes_on_where_it_was(server, monkeypatch):
    monkeypatch.setattr("rag_guard_langfuse._api._PAGE", 2)
    for n in range(7):
        server.annotate({"id": n, "queueId": "q", "objectType": "TRACE", "objectId": f"t{n}"}, 1)
    server.before = lambda request: (
        len(server.requests) % 2 and server.fail(429, headers={"Retry-After": "0"})
    )
    sink = LangfuseSink(review_queue="doubtful")
    assert len(sink.mirror.labels(datetime.now(UTC) - timedelta(1))) == 7
    sink.close()


def test_a_plan_without_room_for_the_queue_says_so_and_is_left_alone(server, mirrored, caplog):
    server.plan = "cloud:hobby"
    server.queues.append({"id": "q1", "name": "tone", "scoreConfigIds": ["other"]})
    guard = mirrored()
    check(guard, 60)
    until(lambda: "set review_queue to one that exists: 'tone'" in caplog.text)
    until(lambda: not guard.flush(0.5) and named(server, "action"))
    assert len(server.sent("POST", "annotation-queues")) == 1


def test_a_label_given_here_completes_the_item_and_does_not_come_back(server, database, mirrored):
    guard = mirrored(worker=True)
    verdict = check(guard, 60)
    assert guard.flush()
    guard.queue.resolve(verdict.id, grounded=False, reviewer="r")
    assert guard.flush()
    pulls(server)
    assert [item["status"] for item in server.items] == ["COMPLETED"]
    assert len(guard.get(verdict.id).labels) == len(server.sent("PATCH", "")) == 1


def test_a_later_label_here_is_not_undone_by_the_next_pull(server, database, mirrored):
    guard = mirrored(worker=True, redact=lambda text: text.replace("secret", "[x]"))
    verdict = check(guard, 60)
    assert guard.flush()
    server.annotate(server.items[0], 0, comment="a secret")
    until(lambda: not guard.queue.pending())
    guard.queue.resolve(verdict.id, grounded=True, reviewer="r")
    pulls(server)
    labels = guard.get(verdict.id).labels
    assert [(each.grounded, each.note) for each in labels] == [(False, "a [x]"), (True, None)]


def test_a_failure_after_storing_a_label_does_not_store_it_twice(server, mirrored, monkeypatch):
    guard, real = mirrored(), mirror.mark_labelled

    def fail_once(*arguments):
        monkeypatch.setattr(mirror, "mark_labelled", real)
        raise OSError

    monkeypatch.setattr(mirror, "mark_labelled", fail_once)
    verdict = check(guard, 60)
    assert guard.flush()
    server.annotate(server.items[0], 0)
    until(lambda: mirror.mark_labelled is real)
    pulls(server)
    assert len(guard.get(verdict.id).labels) == 1


def test_labels_given_while_the_application_was_off_are_all_pulled(server, mirrored, monkeypatch):
    monkeypatch.setattr("rag_guard_langfuse._api._PAGE", 10)
    guard = mirrored()
    for days in range(31, 56):
        check(guard, days, trace_id=f"trace-{days}")
    assert guard.flush()
    guard.close()
    server.now = lambda: datetime.now(UTC) - timedelta(hours=3)  # Its clock is also behind.
    for item in server.items:
        server.annotate(item, 0)
    again = mirrored()
    again.flush()
    until(lambda: not again.queue.pending(1))
    assert len(server.items) == 25


def test_audits_stay_here(server, mirrored):
    guard = mirrored(audit_rate=1)
    check(guard)
    assert guard.flush()
    assert ([item.reason for item in guard.queue.pending()], server.items) == (["audit"], [])


def test_other_scores_and_a_correction_alone_are_no_labels(server, mirrored):
    guard = mirrored()
    check(guard, 60)
    assert guard.flush()
    server.annotate(server.items[0], 1, name="polite")
    server.annotate(server.items[0] | {"id": "2", "objectType": "TRACE", "objectId": "other"}, 1)
    server.correct(server.items[0], "30 days.")
    pulls(server)
    assert len(guard.queue.pending()) == 1


def test_a_label_on_two_answers_is_given_to_neither(server, mirrored, caplog):
    guard = mirrored()
    for days in (60, 70):
        check(guard, days, trace_id=TRACE)
    assert guard.flush()
    (item,) = server.items
    server.annotate(item, 1)
    until(lambda: "several queued answers" in caplog.text)
    assert len(guard.queue.pending()) == 2


@pytest.mark.parametrize("applied", [True, False])
def test_an_item_whose_reply_is_lost_is_queued_once(server, mirrored, applied):
    server.fail(None, path="items", applied=applied)
    guard = mirrored()
    check(guard, 60)
    assert guard.flush()
    assert len(server.items) == 1


def test_closing_in_the_middle_of_a_batch_queues_nothing_twice(server, mirrored):
    guard, arrived, go_on = mirrored(), threading.Event(), threading.Event()
    server.down = True
    for days in range(60, 65):
        check(guard, days)
    server.before = lambda request: (
        (request.method, request.path[-5:]) == ("POST", "items") and (arrived.set(), go_on.wait(30))
    )
    server.down = False
    until(lambda: not guard.flush(0.05) and arrived.is_set())
    guard.close()
    go_on.set()
    until(lambda: server.items)
    assert mirrored().flush()
    assert len(server.items) == 5


def test_a_deleted_item_or_queue_does_not_stop_the_mirror(server, mirrored):
    guard = mirrored()
    verdict = check(guard, 60)
    assert guard.flush()
    server.items.clear()
    server.queues.clear()
    guard.queue.resolve(verdict.id, grounded=False, reviewer="r")
    check(guard, 70)
    assert guard.flush()
    assert (len(server.queues), len(server.items)) == (1, 1)


def test_a_queue_without_the_score_says_what_to_add(server, mirrored, caplog):
    server.queues.append({"id": "q1", "name": "doubtful", "scoreConfigIds": ["other"]})
    guard = mirrored()
    check(guard, 60)
    until(lambda: "add a boolean score config named 'grounded'" in caplog.text)
    until(lambda: not guard.flush(0.1) and named(server, "action"))


def test_once_each_across_a_kill_and_two_processes(server, mirrored):
    first = start(MIRRORING, *range(31, 41))
    server.before = lambda r: r.path.endswith("items") and len(server.items) == 4 and first.kill()
    after_a_kill(first)
    second = start(MIRRORING, *range(61, 76), stdout=subprocess.PIPE)
    with second:
        second.stdout.readline()
        guard = mirrored()
        for days in range(91, 106):
            check(guard, days)
        assert (guard.flush(), second.wait(90)) == (True, 0)
    targets = [item["objectId"] for item in server.items]
    assert sorted(targets) == sorted(span["id"] for span in server.spans)
    assert len(set(targets)) == len(targets) >= 35
