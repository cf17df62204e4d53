"""Real processes: killed at random, forked by gunicorn, or gone as soon as they have answered."""

import json
import os
import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import pytest
import sqlalchemy as sa

from rag_guard.store import Store, bulk, tables
from tests.conftest import ROOT
from tests.core.doubles import ASKED, RIGHT, ByWord, eventually

WORKER = ["-m", "rag_guard", "worker", "--app", "shop:guard"]


@pytest.fixture
def start(database):
    started = []

    def start(*arguments, pass_fds=(), **variables):
        path = os.pathsep.join(map(str, [Path(__file__).parent, ROOT]))
        env = {**os.environ, "PYTHONPATH": path, **variables}
        started.append(subprocess.Popen([sys.executable, *arguments], env=env, pass_fds=pass_fds))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait(60)


def lines(name):
    return Path(name).read_text().split("\n")[:-1] if Path(name).exists() else []


def waiting(store):
    with store.read() as connection:
        return sum(
            connection.scalar(sa.select(sa.func.count()).where(table.c.due_at.is_not(None)))
            for table in (tables.jobs, tables.outbox)
        )


def everything(store):
    return {record["id"]: record for record in bulk.export(store, bulk.selection(None))}


def test_kills_lose_and_double_nothing(database, start):
    chance, store = random.Random(1), Store(database)
    for _ in range(3):
        before = len(lines("labelled"))
        both = [start("-c", "import shop; shop.answer_forever()"), start(*WORKER)]
        eventually(lambda before=before: len(lines("labelled")) > before + 10, 90)
        for process in both:
            time.sleep(chance.random() / 2)
            process.kill()
    last = start(*WORKER)
    eventually(lambda: not waiting(store), 90)
    last.terminate()
    assert last.wait(60) == 0

    stored = everything(store)
    assert set(lines("acknowledged")) <= stored.keys()
    # A record also shows the labels that were given on its repeats.
    own = {id: sum(not each["given_on"] for each in r["labels"]) for id, r in stored.items()}
    assert all(own[id] == 1 for id in lines("labelled"))
    delivered = [line.split()[:2] for line in set(lines("delivered"))]
    for id, record in stored.items():
        assert [each["stage"] for each in record["assessments"]] == ["inline", "background"]
        for name in ("risk", "background_risk", *["review_grounded"] * own[id]):
            assert delivered.count([id, name]) == 1
    assert set(lines("flagged")) == {id for id, r in stored.items() if r["action"] == "block"}


def test_a_job_that_kills_every_worker_is_a_dead_letter(database, start):
    program = "import shop; shop.answer(question='poison'); shop.answer()"
    assert start("-c", program, RAG_GUARD_WORKER="false").wait(90) == 0
    store, worker = Store(database), start(*WORKER, RETRIES="1")

    def drained():
        nonlocal worker
        if worker.poll() is not None:
            worker = start(*WORKER, RETRIES="1")
        return not waiting(store)

    eventually(drained, 120)
    assert len(lines("poisoned")) == 2
    assert [len(record["assessments"]) for record in everything(store).values()] == [1, 2]


def test_gunicorn_with_preload_and_four_workers(database, start):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        options = f"-m gunicorn --preload -w 4 -b fd://{listener.fileno()} shop:wsgi"
        server = start(
            *options.split(), pass_fds=[listener.fileno()], WARM_UP="1", RAG_GUARD_WORKER="true"
        )
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda _: json.load(urlopen(url, timeout=90)), range(60)))
    store = Store(database)
    eventually(lambda: len(everything(store)) == 61 and not waiting(store), 90)
    server.terminate()
    assert server.wait(60) == 0
    stored = everything(store)
    assert len({pid for _, pid in replies}) > 1
    assert all(len(stored[id]["assessments"]) == 2 for id, _ in replies)
    assert sorted(lines("flagged")) == sorted(id for id, _ in replies)


@pytest.mark.parametrize("leave", ["", "os._exit(0)"], ids=["script", "frozen handler"])
def test_a_short_process_exits_and_leaves_its_work_for_the_next(start, make_guard, leave):
    program = f"""
import os, time, shop
while not (verdict := shop.answer(question="hang")).stored:
    pass
shop.journal("acknowledged", verdict.id)
time.sleep(0.3)
{leave}
"""
    assert start("-c", program, RAG_GUARD_WORKER="true", RAG_GUARD_NAME="shop").wait(90) == 0
    guard = make_guard(name="shop", background=ByWord(), worker=True)
    guard.check(**ASKED, answer=RIGHT)
    assert eventually(lambda: guard.get(lines("acknowledged")[0]).background)


@pytest.mark.postgres
def test_on_postgres_the_application_only_enqueues(postgres, make_guard):
    url, scorer = postgres.new_database(), ByWord()
    with make_guard(database_url=url, background=scorer, sample_rate=1) as guard:
        for _ in range(2):  # The repeat is rolled back, and so must its ticket be.
            guard.check(**ASKED, answer=RIGHT, id="same")
    tickets = postgres.sql("SELECT args FROM rg_public_tickets.procrastinate_jobs", url)
    assert (tickets, scorer.seen) == ([({"job": 1},)], [])
