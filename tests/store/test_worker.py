"""The lease loop, upkeep and `guard.work`, when things go wrong around them."""

import threading
import time
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from rag_guard.store import tables, work
from rag_guard.worker import loop, tickets, upkeep, worker
from rag_guard.worker.jobs import JobHandler
from tests.core.doubles import ASKED, RIGHT, WRONG, ByWord, Calls, Held, eventually
from tests.stores import store_of

TICKETS = "rg_public_tickets.procrastinate_jobs"


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(worker, "_RECONCILE_SECONDS", 0.2)
    monkeypatch.setattr(tickets, "HEARTBEAT_SECONDS", 0.5)
    monkeypatch.setattr(work, "LEASE_SECONDS", 3)


@contextmanager
def working(guard):
    stop = threading.Event()
    thread = threading.Thread(target=guard.work, args=[stop], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(30)
    assert not thread.is_alive()


def only_job(guard):
    with store_of(guard).read() as connection:
        return connection.execute(sa.select(tables.jobs)).one()


def test_pauses_grow_to_a_limit_and_retry_after_only_lengthens_them():
    assert [loop.backoff(n, 900) for n in (0, 1, 2, 3, 4, 10**6)] == [0, 5, 30, 180, 900, 900]
    assert [loop.backoff(2, 60, asked) for asked in (1, 120, 1e9)] == [30, 120, 3_600]


def test_a_hook_can_ask_for_a_longer_pause(make_guard):
    def on_flag(record):
        error = RuntimeError()
        error.retry_after = 1_000
        raise error

    guard, began = make_guard(on_flag=on_flag), time.time()
    guard.check(**ASKED, answer=WRONG)
    assert guard.flush()
    assert only_job(guard).due_at >= began + 1_000


def test_a_hook_that_hangs_is_given_up_and_holds_up_no_other(make_guard, monkeypatch):
    monkeypatch.setattr(JobHandler, "timeout", 1)
    monkeypatch.setattr(JobHandler, "attempts", 1)
    release, told = threading.Event(), []
    guard = make_guard(on_flag=lambda r: release.wait(60) if r.id == "hangs" else told.append(r.id))
    for id in ("hangs", "returns"):
        guard.check(**ASKED, answer=WRONG, id=id)
    assert guard.flush()
    release.set()
    job = only_job(guard)
    assert (told, job.due_at, job.error[:12]) == (["returns"], None, "TimeoutError")


def test_a_chore_that_hangs_lets_no_lease_run_out(make_guard, monkeypatch):
    chore, scorer = Held(), Held()
    monkeypatch.setattr(upkeep, "count", lambda store: chore.score(None) and 600)
    guard = make_guard(background=scorer, sample_rate=1)
    guard.check(**ASKED, answer=RIGHT)
    try:
        assert chore.entered.wait(30) and scorer.entered.wait(30)
        taken = only_job(guard)
        eventually(lambda: only_job(guard).due_at > taken.due_at)
        assert only_job(guard).lease == taken.lease
    finally:
        chore.go.set()
        scorer.go.set()


def test_a_chore_that_fails_stops_no_other(make_guard, monkeypatch, caplog):
    counted = threading.Event()
    monkeypatch.setattr(upkeep, "expire", lambda store: 1 / 0)
    monkeypatch.setattr(upkeep, "count", lambda store: counted.set() or 600)
    make_guard().check(**ASKED, answer=RIGHT)
    assert counted.wait(30)
    assert "Upkeep (expiry) failed" in caplog.text


def test_a_worker_whose_model_never_loads_can_be_stopped(make_guard):
    held = Held()
    with working(make_guard(background=Calls(held.score, load=lambda: held.score(None)))):
        assert held.entered.wait(30)
    held.go.set()


def test_a_worker_says_what_work_it_cannot_do(make_guard, monkeypatch, caplog):
    make_guard(background=ByWord(), sample_rate=1, worker=False).check(**ASKED, answer=RIGHT)
    monkeypatch.setattr(upkeep, "_NEGLECTED_SECONDS", 0.1)
    with working(make_guard()):
        eventually(lambda: "(score) waits for a scorer" in caplog.text)


@pytest.mark.postgres
def test_a_worker_outlives_a_restart_of_the_database(postgres, make_guard, caplog):
    url, held = postgres.new_database(), Held()
    application = make_guard(database_url=url, background=ByWord(), sample_rate=1)
    ids = [application.check(**ASKED, answer=RIGHT).id for _ in range(3)]
    with working(make_guard(database_url=url, background=held)):
        assert held.entered.wait(60)
        postgres.stop()
        try:
            held.go.set()
            ids.append(application.check(**ASKED, answer=RIGHT).id)
            eventually(lambda: "A job waits" in caplog.text)
        finally:
            postgres.start()
        scored = "SELECT count(*) FROM rg_assessments WHERE stage = 'background'"
        eventually(lambda: postgres.sql(scored, url) == [(4,)], 90)
    assert [application.get(id).background.scorer for id in ids] == ["held"] * 4
    assert "not-in-any-log" not in caplog.text


@pytest.mark.postgres
def test_a_ticket_that_was_never_handed_in_strands_no_job(postgres, make_guard):
    url = postgres.new_database()
    guard = make_guard(database_url=url, background=ByWord(), sample_rate=1)
    id = guard.check(**ASKED, answer=RIGHT).id
    # As if a worker that is still alive had lost its connection while it held the ticket.
    holder = "INSERT INTO procrastinate_workers (id, last_heartbeat) OVERRIDING SYSTEM VALUE"
    postgres.sql(
        f"SET search_path = rg_public_tickets; {holder} VALUES (99, now() + interval '1 hour');"
        "UPDATE procrastinate_jobs SET status = 'doing', worker_id = 99",
        url,
    )
    with working(guard):
        eventually(lambda: guard.get(id).background)
    later = guard.check(**ASKED, answer=RIGHT).id
    assert guard.flush()
    assert guard.get(later).background


@pytest.mark.postgres
def test_a_process_that_only_flushes_leaves_no_tickets(postgres, make_guard):
    url = postgres.new_database()
    guard = make_guard(database_url=url, background=ByWord(), sample_rate=1)
    guard.check(**ASKED, answer=RIGHT)
    assert guard.flush()
    eventually(lambda: postgres.sql(f"SELECT count(*) FROM {TICKETS}", url) == [(0,)])
