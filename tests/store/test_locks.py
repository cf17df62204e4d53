"""Transactions that meet on PostgreSQL neither deadlock nor lose anything."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from rag_guard import StoreError
from rag_guard.store import Store, bulk, queue, records, tables
from tests.core.doubles import ASKED, RIGHT, ByWord, eventually
from tests.stores import listening, stop_worker

pytestmark = pytest.mark.postgres

REPEATED = [f"Number {n} is FALSE." for n in range(6)]


@pytest.fixture
def url(postgres):
    before, url = postgres.deadlocks(), postgres.new_database()
    yield url
    assert postgres.deadlocks() == before


@pytest.fixture
def make(url, make_guard):
    return lambda **more: make_guard(database_url=url, inline=ByWord(), off_topic=False, **more)


@contextmanager
def outage(url):
    """Records pile up behind a locked table, and are then written all at once."""
    with Store(url).backend.engine.connect() as connection:
        connection.exec_driver_sql("BEGIN; LOCK TABLE rg_records IN EXCLUSIVE MODE")
        yield


def waiting_for_a_lock(postgres, url):
    query = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    return len(postgres.sql(f"{query} AND datname = current_database()", url))


@pytest.mark.parametrize("audit_rate", [0, 0.2])
def test_batches_with_the_same_repeats_in_other_orders(url, make, monkeypatch, audit_rate):
    monkeypatch.setattr("rag_guard.store.writer.WAIT_SECONDS", 0)
    chance = random.Random(1)
    guards = [make(audit_rate=audit_rate, reviews_per_day=20) for _ in range(4)]
    with outage(url):
        for guard in guards:
            for answer in chance.sample([*REPEATED, RIGHT, RIGHT] * 10, 80):
                guard.check(**ASKED, answer=answer)
    assert all(guard.flush() for guard in guards)
    assert bulk.count(Store(url), sa.true()) == 320
    blocked = [item.count for item in guards[0].queue.pending() if item.reason == "blocked"]
    assert blocked == [40] * 6


def test_batches_with_the_same_ids_in_other_orders(url, make, monkeypatch):
    monkeypatch.setattr("rag_guard.store.writer.WAIT_SECONDS", 0)
    chance, guards = random.Random(1), [make() for _ in range(3)]
    with outage(url):
        for guard in guards:
            for id in chance.sample(range(40), 40):
                guard.check(**ASKED, answer=REPEATED[0], id=str(id))
    assert all(guard.flush() for guard in guards)
    assert [item.count for item in guards[0].queue.pending()] == [40]


def test_a_repeat_may_arrive_after_any_statement_of_a_label_or_an_undo(postgres, url, make):
    reviewer, application = make(), make()
    first = reviewer.check(**ASKED, answer=REPEATED[0]).id
    here, arrivals = threading.current_thread(), []

    def arrive(*_):
        if threading.current_thread() is here and next(statements) == turn:
            arrivals.append(pool.submit(application.check, **ASKED, answer=REPEATED[0]))
            eventually(lambda: arrivals[-1].done() or waiting_for_a_lock(postgres, url))

    with ThreadPoolExecutor() as pool, listening(sa.Engine, "after_cursor_execute", arrive):
        for turn in itertools.count():
            statements = itertools.count()
            reviewer.queue.resolve(first, grounded=False, reviewer="one")
            reviewer.queue.undo("one")
            if len(arrivals) == turn:
                break
            assert arrivals[-1].result().stored
    assert len(reviewer.get(first).undone_labels) == turn + 1 > 20
    assert [item.count for item in reviewer.queue.pending()] == [1 + len(arrivals)]


def test_texts_that_a_complaint_keeps_do_not_expire_under_it(postgres, url, make):
    guard = make(keep_texts_days=1e-9)
    stop_worker(guard)
    id, store = guard.check(**ASKED, answer=RIGHT).id, Store(url)

    def expire():
        with store.write(shared=True) as connection:
            records.expire_texts(connection)

    with ThreadPoolExecutor() as pool, store.write(shared=True) as connection:
        queue.add_complaint(connection, records.key_of(connection, "default", id))
        expiry = pool.submit(expire)
        eventually(lambda: waiting_for_a_lock(postgres, url))
    expiry.result()
    assert (guard.get(id).answer, len(guard.get(id).claims)) == (RIGHT, 1)


def test_a_frozen_process_loses_its_locks(url, make, monkeypatch):
    guard = make()
    monkeypatch.setattr("rag_guard.store.postgres.IDLE_SECONDS", 0.2)
    with pytest.raises(StoreError), Store(url).write() as frozen:
        assert guard.check(**ASKED, answer=REPEATED[0]).stored
        frozen.execute(sa.delete(tables.records))
    assert len(guard.queue.pending()) == 1


def test_a_stricter_isolation_of_the_database_is_not_ours(postgres, url):
    name = url.rpartition("/")[2]
    postgres.sql(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    with Store(url).write() as connection:
        assert connection.scalar(sa.text("SHOW transaction_isolation")) == "read committed"
