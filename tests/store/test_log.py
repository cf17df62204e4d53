"""SQLite's log: it stays short, and no check waits for the disk on its account."""

import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import pytest

from rag_guard.store import records, sqlite
from rag_guard.store.database import DEFAULT_PATH
from tests.core.doubles import ASKED, RIGHT
from tests.stores import stop_worker, store_of

LOG = Path(f"{DEFAULT_PATH}-wal")


@pytest.fixture
def idle(make_guard):
    """A guard on a store that exists already, with no background work of its own."""
    make_guard().close()
    guard = make_guard(keep_texts_days=1e-9)
    stop_worker(guard)
    return guard


def restarts():
    """The commit that starts the log, or starts it over, waits for the disk."""
    return struct.unpack(">I", LOG.read_bytes()[12:16])[0]


def test_the_first_check_finds_the_log_begun(idle):
    before = restarts()
    idle.check(**ASKED, answer=RIGHT)
    store_of(idle).tidy()
    idle.check(**ASKED, answer=RIGHT)
    assert restarts() == before


def test_a_long_log_starts_over_between_checks(idle, monkeypatch):
    monkeypatch.setattr(sqlite, "LOG_BYTES", 10_000)
    idle.check(**ASKED, answer=RIGHT)
    before = restarts()
    store_of(idle).tidy()
    assert restarts() == before + 1


def test_an_old_log_is_emptied_of_expired_texts(idle, monkeypatch):
    idle.check(**ASKED, answer="Zebrawood? Thanks!")
    with store_of(idle).write() as connection:
        records.expire_texts(connection)
    assert b"Zebrawood" in LOG.read_bytes()
    monkeypatch.setattr(sqlite, "LOG_SECONDS", 0)
    store_of(idle).tidy()
    log = LOG.read_bytes()
    idle.close()  # Reading the database's file would drop this process's locks on it.
    assert b"Zebrawood" not in log + Path(DEFAULT_PATH).read_bytes()


@pytest.mark.parametrize("begin", ["BEGIN", "BEGIN IMMEDIATE"])
def test_tidying_gives_way_to_a_long_transaction(idle, monkeypatch, begin):
    monkeypatch.setattr(sqlite, "LOG_SECONDS", 0)
    with closing(sqlite3.connect(DEFAULT_PATH, isolation_level=None)) as other:
        other.execute(begin)
        other.execute("SELECT * FROM rg_records").fetchall()
        store_of(idle).tidy()
    with store_of(idle).read() as connection:
        assert connection.exec_driver_sql("PRAGMA busy_timeout").scalar() == 5_000
    assert idle.check(**ASKED, answer=RIGHT).stored
