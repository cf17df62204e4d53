"""Behind PgBouncer in transaction mode, with no setting."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from rag_guard import ConfigError
from rag_guard.store import Store, bulk
from tests.core.doubles import ASKED, RIGHT, WRONG, ByWord, Collect, eventually
from tests.postgres import pgbouncer

pytestmark = pytest.mark.postgres


@pytest.fixture
def url(postgres):
    if not pgbouncer():
        pytest.skip("PgBouncer is not installed")
    with postgres.pooled() as url:
        yield url


@pytest.mark.parametrize("query", ["", "?prepare_threshold=None"])
def test_applications_record_and_reviewers_label(url, make_guard, caplog, query):
    guards = [make_guard(database_url=url + query) for _ in range(3)]

    def use(guard):
        for answer in (RIGHT, WRONG) * 8:
            verdict = guard.check(**ASKED, answer=answer)
            assert verdict.stored
            guard.feedback(verdict.id, helpful=True)
        guard.queue.resolve(verdict.id, grounded=False, reviewer="one")
        return guard.get(verdict.id).label.reviewer

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(use, guards)) == ["one"] * 3
    assert guards[0].status().totals["answers"] == 48
    assert bulk.purge(Store(url), sa.true()) == 48
    assert not caplog.text


def test_a_worker_works_and_leaves_nothing_in_the_servers_sessions(postgres, url, make_guard):
    sink, stop = Collect(), threading.Event()
    settings = {"database_url": url, "background": ByWord(), "sample_rate": 1, "sinks": [sink]}
    application, worker = make_guard(**settings), make_guard(**settings)
    with ThreadPoolExecutor() as pool:
        working = pool.submit(worker.work, stop)
        try:
            ids = {application.check(**ASKED, answer=RIGHT).id for _ in range(8)}
            eventually(
                lambda: {s.record_id for s in sink.scores if s.name == "background_risk"} == ids
            )
        finally:
            stop.set()
    working.result()
    state = """SELECT current_schema(), current_setting('idle_in_transaction_session_timeout'),
        (SELECT count(*) FROM pg_prepared_statements),
        (SELECT count(*) FROM pg_listening_channels())"""
    assert [postgres.sql(state, url) for _ in range(3)] == [[("public", "0", 0, 0)]] * 3


def test_a_direct_connection_still_prepares_its_statements(postgres):
    with Store(postgres.new_database()).read() as connection:
        for _ in range(10):
            prepared = connection.scalar(sa.text("SELECT count(*) FROM pg_prepared_statements"))
    assert prepared


def test_another_threshold_is_refused():
    with pytest.raises(ConfigError, match="prepare_threshold"):
        Store("postgresql://guard@127.0.0.1/shop?prepare_threshold=often")
