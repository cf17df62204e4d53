"""The store fails; answers are still checked and served, and the counts reconcile."""

import secrets
import shutil
import sqlite3
import threading
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import pytest
import sqlalchemy as sa

from rag_guard import StoreError
from rag_guard._util.logs import Warnings
from rag_guard.store import Store, bulk, counters, entry, tables, writer
from rag_guard.store.database import DEFAULT_PATH, DEFAULT_URL
from rag_guard.store.sqlite import SQLite
from rag_guard.store.work import SHED
from rag_guard.worker import upkeep
from tests.core.doubles import ASKED, RIGHT, WRONG, ByWord, Collect
from tests.postgres import Server
from tests.stores import listening, reconnect


@pytest.fixture(autouse=True)
def _patient_writer():
    """Not here: these tests are about the usual wait."""


@contextmanager
def locked(guard):
    with closing(sqlite3.connect(DEFAULT_PATH, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def with_pragma(guard, pragma):
    """File modes and quotas do not hold root, so SQLite is told to refuse as it would."""
    with listening(sa.Pool, "connect", lambda driver, _: driver.execute(f"PRAGMA {pragma}")):
        reconnect(guard)
        yield
    reconnect(guard)


def read_only(guard):
    return with_pragma(guard, "query_only = ON")


def full(guard):
    return with_pragma(guard, "max_page_count = 1")


def survives(guard, outage):
    asked = {**ASKED, "metadata": {"padding": "x" * 20_000}}
    with outage:
        verdicts = [guard.check(**asked, answer=answer) for answer in (RIGHT, WRONG) * 3]
    assert [(v.action, v.stored) for v in verdicts] == [("pass", False), ("block", False)] * 3
    assert guard.flush()
    assert [guard.get(v.id).text for v in verdicts] == [v.text for v in verdicts]
    assert [item.count for item in guard.queue.pending()] == [3]


@pytest.mark.parametrize("fault", [locked, read_only, full])
def test_records_wait_out_a_fault_of_sqlite(guard, fault, caplog):
    survives(guard, fault(guard))
    assert "wait in memory" in caplog.text


def test_a_hung_store_holds_one_check_for_a_quarter_second_and_then_none(make_guard, monkeypatch):
    guard, release, waits = make_guard(worker=False), threading.Event(), []

    class Watched(threading.Event):
        def wait(self, timeout=None):
            waits.append(timeout)
            return super().wait(min(timeout, 1))

    monkeypatch.setattr(writer, "_Waiting", partial(writer._Waiting, tried=Watched()))
    with listening(sa.Pool, "checkout", lambda *_: release.wait(120)):
        try:
            first = guard.check(**ASKED, answer=RIGHT)
            assert 0 < max(waits) <= 0.25
            assert not guard.flush(1)
            waits.clear()
            second = guard.check(**ASKED, answer=WRONG)
            assert max(waits) <= 0
        finally:
            release.set()
    assert (first.stored, second.stored, guard.flush()) == (False, False, True)
    assert [guard.get(each.id).answer for each in (first, second)] == [RIGHT, WRONG]


@pytest.mark.postgres
def test_records_wait_out_a_fault_of_postgres(postgres, make_guard):
    @contextmanager
    def down():
        server.stop()
        yield
        server.start()

    @contextmanager
    def refusing_writes():
        for value in ("on", "off"):
            server.sql(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            server.stop()
            server.start()
            if value == "on":
                yield

    @contextmanager
    def table_locked():
        with Store(server.url()).write() as connection:
            connection.execute(sa.text("LOCK TABLE rg_records"))
            yield

    with Server() as server:
        for fault in (down, refusing_writes, table_locked):
            with make_guard(database_url=server.url(), name=fault.__name__) as guard:
                survives(guard, fault())


def test_a_store_that_cannot_be_made_is_made_once_it_can(make_guard):
    Path("folder").write_text("a file is in the way")
    guard = make_guard(database_url="sqlite:///folder/store.db")
    verdict = guard.check(**ASKED, answer=WRONG)
    assert (verdict.action, verdict.stored) == ("block", False)
    Path("folder").unlink()
    assert guard.flush()
    assert guard.get(verdict.id).answer == WRONG


def test_a_full_buffer_gives_up_passed_answers_first_and_counts_them(guard, monkeypatch, caplog):
    monkeypatch.setattr(writer, "BUFFER_BYTES", 50_000)
    with read_only(guard):
        verdicts = [guard.check(**ASKED, answer=a) for a in [WRONG] * 5 + [RIGHT] * 30]
    assert guard.flush()
    kept = [verdict for verdict in verdicts if guard.get(verdict.id)]
    with Store(DEFAULT_URL).read() as connection:
        lost = counters.totals(connection, "default")[entry.LOST]
    assert kept[:5] == verdicts[:5]
    assert lost == len(verdicts) - len(kept) > 0
    assert "being lost" in caplog.text


def test_a_backlog_sheds_samples_and_never_flagged_answers(database, make_guard, caplog):
    with make_guard(background=ByWord(), sample_rate=1, worker=False) as guard:
        ids = [guard.check(**ASKED, answer=a).id for a in [WRONG] * 3 + [RIGHT] * 6]
    store = Store(database)
    upkeep.shed(store, 4, Warnings())
    with store.read() as connection:
        assert counters.totals(connection, "default")[SHED] == 5
        assert connection.scalar(sa.select(sa.func.count()).select_from(tables.jobs)) == 4
    assert "samples are being dropped" in caplog.text
    guard = make_guard(background=ByWord())
    assert guard.flush()
    assert [bool(guard.get(id).background) for id in ids] == [True] * 3 + [False] * 5 + [True]


def test_a_store_that_is_deleted_is_made_anew(guard):
    guard.check(**ASKED, answer=RIGHT)
    assert guard.flush()
    shutil.rmtree(".rag_guard")
    verdict = guard.check(**ASKED, answer=WRONG)
    assert guard.flush()
    with closing(sqlite3.connect(DEFAULT_PATH)) as fresh:
        assert fresh.execute("SELECT id FROM rg_records").fetchall() == [(verdict.id,)]
    assert Path(DEFAULT_PATH).stat().st_mode & 0o077 == 0


def test_a_store_that_is_deleted_just_before_a_connection_is_made_is_still_private(monkeypatch):
    store = Store(DEFAULT_URL)
    store.open()
    store.close()
    Path(DEFAULT_PATH).unlink()
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(store, "open", lambda: None)  # As if it had just looked.
        bulk.count(store, sa.true())
    assert bulk.count(store, sa.true()) == 0
    assert Path(DEFAULT_PATH).stat().st_mode & 0o077 == 0


def test_a_store_that_is_deleted_while_it_opens_takes_no_record_with_it(make_guard, monkeypatch):
    prepare, seen = SQLite.prepare, []

    def delete_once(backend, connection):
        prepare(backend, connection)
        if not seen:
            seen.append(shutil.rmtree(".rag_guard"))

    Store(DEFAULT_URL).open()
    monkeypatch.setattr(SQLite, "prepare", delete_once)
    guard = make_guard()
    verdict = guard.check(**ASKED, answer=WRONG)
    assert guard.flush()
    assert make_guard().get(verdict.id).answer == WRONG


@pytest.mark.parametrize("name", ["a b?c#d%20.db", "例.db"])
def test_any_file_name_will_do(name):
    store = Store(sa.URL.create("sqlite", database=name))
    assert bulk.count(store, sa.true()) == 0
    store.close()
    assert [path.name for path in Path().iterdir()] == [name]


def test_a_batch_that_always_fails_is_written_in_smaller_ones(guard, monkeypatch):
    def only_small(store, entries, lost):
        if len(entries) > 2:
            raise StoreError("the store failed: transaction timeout")
        entry.commit(store, entries, lost)

    monkeypatch.setattr(writer, "commit", only_small)
    monkeypatch.setattr(writer, "_RETRY_SECONDS", 0.01)
    with read_only(guard):
        verdicts = [guard.check(**ASKED, answer=WRONG) for _ in range(12)]
    assert guard.flush()
    assert all(guard.get(verdict.id) for verdict in verdicts)


def test_closing_waits_for_a_backlog_as_long_as_it_shrinks(make_guard, monkeypatch):
    monkeypatch.setattr(writer, "_BATCH", 1)
    guard, drain, permits = (
        make_guard(worker=False),
        writer.RecordWriter.drain,
        threading.Semaphore(0),
    )

    def when_permitted(*arguments):
        permits.acquire(timeout=60)
        entry.commit(*arguments)

    def time_for_one(self, timeout):
        before = self._unwritten
        permits.release()
        assert self._changed.wait_for(lambda: self._unwritten < before, 60)
        return drain(self, 0)

    monkeypatch.setattr(writer, "commit", when_permitted)
    monkeypatch.setattr(writer, "WAIT_SECONDS", 0)
    for _ in range(5):
        guard.check(**ASKED, answer=WRONG)
    with monkeypatch.context() as patch:
        patch.setattr(writer.RecordWriter, "drain", time_for_one)
        guard.close()
    assert bulk.count(Store(DEFAULT_URL), sa.true()) == 5


@pytest.mark.postgres
def test_a_record_beyond_a_limit_of_postgres_holds_up_no_other(postgres, make_guard):
    guard = make_guard(database_url=(url := postgres.new_database()))
    postgres.sql("CREATE INDEX ON rg_texts (question)", url)
    guard.check(**ASKED | {"question": secrets.token_hex(9_000)}, answer=WRONG)
    assert guard.flush()
    later = guard.check(**ASKED, answer=RIGHT)
    assert guard.flush()
    assert guard.get(later.id)
    with Store(url).read() as connection:
        assert counters.total(connection, "default", entry.LOST) == 1


def test_a_purge_that_a_reader_holds_up_says_so(make_guard, monkeypatch):
    monkeypatch.setattr("rag_guard.store.sqlite.BUSY_SECONDS", 1)
    with make_guard() as guard:
        guard.check(**ASKED, answer=WRONG)
    with closing(sqlite3.connect(DEFAULT_PATH, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM rg_records").fetchall()
        with pytest.raises(StoreError, match="try again"):
            bulk.purge(Store(DEFAULT_URL), bulk.selection(None))


def test_a_sink_that_hangs_gives_up_its_batch(make_guard, monkeypatch):
    monkeypatch.setattr("rag_guard.worker.sinks.SinkHandler.timeout", 0.1)
    release, hanging, working = threading.Event(), Collect(), Collect()
    hanging.send = lambda scores: release.wait(60)
    first = make_guard(sinks=[hanging])
    first.check(**ASKED, answer=RIGHT)
    assert not first.flush(0.5)
    assert make_guard(sinks=[working]).flush()
    release.set()
    assert "risk" in {score.name for score in working.scores}


@pytest.mark.parametrize("cause", [secrets.token_hex(5_000), "a \0 and a \ud800"], ids=len)
def test_an_odd_cause_is_stored_and_holds_up_no_other_record(database, guard, cause):
    odd = guard.check(**ASKED, answer=RIGHT, unchecked=cause)
    later = guard.check(**ASKED, answer=RIGHT)
    assert guard.flush(5)
    assert (guard.get(odd.id).action, guard.get(later.id).action) == ("flag", "pass")
