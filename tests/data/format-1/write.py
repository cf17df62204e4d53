"""Wrote this folder's files, with the release that had store format 0001 and run format 1.

    PYTHONPATH=CHECKOUT_OF_6830b1e python tests/data/format-1/write.py

They stand for what users have, so never write them again with later code.
"""

import gzip
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from rag_guard.jobs import tasks

import rag_guard
from rag_guard import Delivery, Guard, QuickScorer
from rag_guard.scorers.judge.ledger import Usage
from rag_guard.store import tokens, writer
from rag_guard.store.ledger import StoreLedger
from tests import postgres

FOLDER = Path(__file__).absolute().parent
ASKED = {
    "question": "How long is the return window?",
    "contexts": ["The return window is 30 days. Refunds are paid to the original card."],
}
RIGHT, WRONG = "The return window is 30 days.", "The return window is 60 days."
NOTE = "the model reads only English, so other text was compared by words and values alone"


class Noting:
    """As `local` was, on an answer that is not in English."""

    name = "noting"

    def score(self, exchange):
        return QuickScorer().score(exchange).model_copy(update={"cause": NOTE})


class Away:
    name = "collect"

    def send(self, scores):
        return [Delivery(status="retry")] * len(scores)


class Elsewhere:
    """A review queue that shows all items, and has no labels."""

    def target(self, record):
        return record.id

    def find(self, targets):
        return {}

    def add(self, target):
        return f"item of {target}"

    def complete(self, item):
        pass

    def labels(self, since):
        return {}


class Refusing:
    name, mirror = "collect", Elsewhere()

    def send(self, scores):
        return [Delivery(status="refused" if s.name == "risk" else "accepted") for s in scores]


def fail(_):
    raise RuntimeError


def fill_the_other_tables(shared):
    """Under a name of its own: work that failed, an alert, a cache, tokens and a queue in use."""
    tasks.RETRY_SECONDS = ()
    shared = shared | {"name": "busy", "audit_rate": 0}
    rule = {"metric": "faithfulness", "below": 0.5, "min_answers": 1}
    hooks = {"on_flag": fail, "on_alert": fail, "alerts": {"low": rule}}
    with Guard(**shared | {"worker": True}, **hooks, sinks=[Refusing()]) as guard:
        for days, id in ((61, "archived"), (62, "skipped"), (63, "held")):
            guard.check(**ASKED, answer=WRONG.replace("60", str(days)), id=id)
            if id == "archived":
                guard.queue.archive(older_than_days=0)
        assert guard.flush()
        guard.queue.skip("skipped", reviewer="first")
        assert guard.queue.take("first").id == "held"
        ledger = StoreLedger(guard._store, guard.settings)
        ledger.remember("prompt", "reply")
        ledger.reserve(Usage(10, 5))(Usage(10, 5))
        # Of all tokens only a digest is stored, so a test needs to know this one.
        with patch("secrets.token_hex", return_value="0" * 48):
            tokens.issue(guard._store, "first", tokens.Kind.PERSONAL)
    with Guard(**shared, on_flag=fail) as guard:
        guard.check(**ASKED, answer=WRONG, id="untold")


def fill(url):
    shared = {"database_url": url, "keep_texts_days": 36_500, "audit_rate": 1, "worker": False}
    shared["deadline"], writer.WAIT_SECONDS = 60, 60  # For a busy machine.
    with Guard(**shared | {"worker": True}, background="quick", sample_rate=1) as guard:
        guard.check(**ASKED, answer=RIGHT, id="passed", user_id="u1", tags=["returns"])
        guard.check(**ASKED, answer=WRONG, id="blocked", history=[("user", "Hi")])
        guard.check(**ASKED, answer=WRONG, id="repeat")
        both = f"Refunds are paid to the original card. {WRONG}"
        guard.check(**ASKED, answer=both, id="trimmed", on_block="trim")
        guard.check(**ASKED, answer="I don't know.", id="abstained")
        guard.check(answer=RIGHT, contexts=None, id="unchecked")
        assert guard.flush()
        guard.queue.resolve("passed", grounded=False, reviewer="first")
        guard.queue.undo("first")
        guard.queue.resolve("passed", grounded=True, reviewer="first", rating=5)
        guard.queue.resolve("blocked", grounded=False, reviewer="second", correction=RIGHT)
        guard.feedback("abstained", helpful=False, comment="It is on the website.")
        guard.status()
    with Guard(**shared, name="noted", inline=Noting()) as guard:
        guard.check(answer="Die Frist beträgt 30 Tage.", contexts=["Die Frist beträgt 30 Tage."])
    with Guard(**shared, background="quick", sample_rate=1, sinks=[Away()]) as guard:
        guard.check(**ASKED, answer="Refunds are paid to the original card.", id="waiting")
    fill_the_other_tables(shared)


def keep(name, text):
    (FOLDER / f"{name}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def output(*command, **variables):
    return subprocess.check_output(command, env=os.environ | variables, text=True)


def exported(url):
    return output(sys.executable, "-m", "rag_guard", "export", RAG_GUARD_DATABASE_URL=url)


with tempfile.TemporaryDirectory() as folder, postgres.Server() as server:
    os.chdir(folder)
    fill(url := f"sqlite:///{folder}/store.db")
    keep("sqlite.jsonl", exported(url))
    keep("sqlite.sql", "\n".join(sqlite3.connect("store.db").iterdump()))

    fill(url := server.new_database())
    keep("postgresql.jsonl", exported(url))
    pg_dump = (postgres.programs() / "pg_ctl").resolve().with_name("pg_dump")
    dump = output(pg_dump, "--inserts", "--no-owner", url)
    keep("postgresql.sql", re.sub(r"(?m)^(--|\\).*\n", "", dump))

    answers = [RIGHT, WRONG, f"Refunds are paid to the original card. {WRONG}", "I don't know."]
    rows = [ASKED | {"id": str(n), "answer": answer} for n, answer in enumerate(answers)]
    rag_guard.evaluate(rows, save="run.jsonl")
    (FOLDER / "run.jsonl").write_text(Path("run.jsonl").read_text())
