import sqlite3
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from rag_guard import InputError, Pipeline
from rag_guard.monitoring.trends import trends
from rag_guard.store import bulk, counters, rollups, tables
from tests.review.traffic import DAY, ask, later, store_at
from tests.stores import stop_worker, store_of


def test_an_empty_store_has_days_but_no_figures(guard):
    found = trends(store_of(guard), days=3)
    assert [day.answers for day in found.slots] == [0, 0, 0]
    assert (found.total.pass_rate, found.total.faithfulness, found.ungrounded.rate) == (None,) * 3
    with pytest.raises(InputError, match="days"):
        trends(store_of(guard), days=0)


def test_figures_by_day_and_by_tag_without_a_worker(guard, make):
    with store_at(9 * DAY):
        ask(guard, 0.1, tags=["old"])
    with store_at(DAY):
        ask(guard, 0.2, tags=["a", "a", ""], pipeline=Pipeline(total_ms=900))
    ask(guard, 0.6, tags=["a", "b"])
    ask(guard, 1.0)
    ask(guard, 0.1, contexts=None)
    ask(make(name="other"), 0.1)
    with store_of(guard).write() as connection:
        counters.add(connection, "default", "judge_tokens", 500)
        counters.add(connection, "default", "judge_usd", 0.25)

    found = trends(store_of(guard), days=2)
    yesterday, today = found.slots
    assert (yesterday.answers, yesterday.pass_rate, yesterday.latency_ms) == (1, 1, 900)
    assert today.actions == {"pass": 0, "flag": 2, "block": 1}
    assert (today.served["original"], today.served["fallback"], today.unchecked) == (2, 1, 1)
    assert today.faithfulness == pytest.approx(0.2)
    assert (yesterday.judge.tokens, today.judge.usd, found.judge.tokens) == (0, 0.25, 500)
    assert [(t.tag, t.answers, t.queue_size) for t in found.tags] == [("a", 2, 1), ("b", 1, 1)]
    tagged = trends(store_of(guard), days=2, tag="a")
    assert ([day.answers for day in tagged.slots], tagged.judge) == ([1, 1], None)


def test_each_record_is_counted_once_by_racing_readers(guard, make, monkeypatch):
    monkeypatch.setattr(rollups, "_BATCH", 3)
    monkeypatch.setattr(rollups, "READ_TIMEOUT", 600)
    stop_worker(guard)
    for _ in range(20):
        ask(guard, 0.1)
    seen, stores = [], [store_of(make()) for _ in range(3)]
    threads = [
        threading.Thread(target=lambda s=s: seen.append(trends(s).total.answers)) for s in stores
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [20, 20, 20]


def test_a_reader_leaves_a_large_backlog_and_says_so(guard, monkeypatch):
    monkeypatch.setattr(rollups, "_BATCH", 2)
    monkeypatch.setattr(rollups, "READ_TIMEOUT", 0)
    stop_worker(guard)
    for _ in range(3):
        ask(guard, 0.1)
    first, second = guard.status(), guard.status()
    assert ([problem.kind for problem in first.problems], first.last_hour.answers) == (
        ["uncounted"],
        2,
    )
    assert (second.problems, second.last_hour.answers) == ((), 3)


def test_counting_and_archiving_free_the_write_lock_between_batches(make, monkeypatch):
    guard, rests = make(), []
    stop_worker(guard)
    for number in range(5):
        ask(guard, 0.6, number)

    def rest(seconds):
        with closing(sqlite3.connect(store_of(guard).backend.path, timeout=0)) as other:
            other.execute("BEGIN IMMEDIATE")
        rests.append(seconds > 0)

    clock = SimpleNamespace(monotonic=time.monotonic, sleep=rest)
    monkeypatch.setattr("rag_guard.store.database.time", clock)
    monkeypatch.setattr(rollups, "_BATCH", 2)
    monkeypatch.setattr("rag_guard.store.archive._BATCH", 2)
    assert rollups.catch_up(store_of(guard))
    assert rests == [True] * 2
    assert guard.queue.archive(older_than_days=0).items == 5
    assert rests == [True] * 5


def test_a_record_that_reuses_a_purged_key_is_counted(guard):
    ask(guard, 0.1)
    assert trends(store_of(guard)).total.answers == 1
    with store_of(guard).write() as connection:
        connection.execute(tables.records.delete())
    ask(guard, 0.1)
    assert trends(store_of(guard)).total.answers == 2


def test_the_queue_on_past_days(guard):
    with store_at(3 * DAY):
        oldest = ask(guard, 0.6)
    with store_at(DAY):
        ask(guard, 0.7)
    with later(-DAY):
        guard.queue.resolve(oldest, grounded=True, reviewer="a")
    days = trends(store_of(guard), days=5).slots
    assert [day.queue_size for day in days] == [0, 1, 1, 1, 1]
    assert days[2].queue_age_seconds - days[1].queue_age_seconds == pytest.approx(DAY)
    assert days[3].queue_age_seconds < DAY <= days[4].queue_age_seconds


def test_the_queue_of_one_tag_began_before_the_period(guard):
    with store_at(5 * DAY):
        closed = ask(guard, 0.6, tags=["a"])
        ask(guard, 0.7, tags=["a", "b"])
    ask(guard, 0.8, tags=["b"])
    guard.queue.resolve(closed, grounded=True, reviewer="a")
    found = trends(store_of(guard), days=2, tag="a")
    assert [day.queue_size for day in found.slots] == [2, 1]
    assert found.total.queue_age_seconds == pytest.approx(5 * DAY, abs=600)
    assert [(tag.tag, tag.queue_size) for tag in found.tags] == [("b", 2)]


def test_the_last_24_hours_and_the_tags_that_changed_in_them(guard):
    for ago, tag, risks in [
        (5 * DAY, "fell", [0.1] * 12),
        (2 * 3_600, "fell", [0.6] * 9 + [0.1] * 3),
        (5 * DAY, "steady", [0.1] * 9 + [0.6]),
        (0, "steady", [0.1] * 8 + [0.6] * 2),
        (0, "new", [0.6]),
    ]:
        with store_at(ago):
            for risk in risks:
                ask(guard, risk, tags=[tag])
    found = trends(store_of(guard), days=1)
    assert (len(found.slots), found.total.answers) == (24, 23)
    assert next(slot.answers for slot in found.slots if slot.answers) == 12
    assert [(c.tag, c.before.pass_rate, c.now.pass_rate) for c in found.changes] == [
        ("fell", 1, 0.25)
    ]
    # All that are flagged are repeats of one answer, which waits under each of their tags.
    assert {tag.tag: tag.queue_size for tag in found.tags} == {"fell": 1, "steady": 1, "new": 1}

    store = store_of(guard)
    bulk.purge(store, bulk.selection(None), own_tags=True)
    assert trends(store, days=1).tags == ()
