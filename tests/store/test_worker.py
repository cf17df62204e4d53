"""`guard.work`, which `rag-guard worker` runs, when things go wrong around it."""

import threading
from contextlib import contextmanager

import pytest

from rag_guard.store import work
from rag_guard.worker import tickets, upkeep, worker
from tests.core.doubles import ASKED, RIGHT, ByWord, Calls, Held, eventually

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
