"""A store of format 0001, as the release of that format wrote it, opens whole."""

import gzip
import json
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from rag_guard.evaluation import Run
from rag_guard.store import Store, bulk, causes, rollups, tables, tokens, work
from rag_guard.store.browse import Filter, browse
from rag_guard.store.counters import DAY
from rag_guard.store.ledger import StoreLedger
from tests.core.doubles import ASKED, ByWord, Collect
from tests.stores import store_of

FOLDER = Path(__file__).parent.parent / "data" / "format-1"


def read(name):
    return gzip.decompress((FOLDER / f"{name}.gz").read_bytes()).decode()


def restore_sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(read("sqlite.sql"))


@pytest.fixture
def released(database, request):
    """Fills the database, and returns what the release exported from it."""
    engine = database.partition(":")[0]
    if engine == "sqlite":
        restore_sqlite(database.removeprefix("sqlite:///"))
    else:
        request.getfixturevalue("postgres").sql(read("postgresql.sql"), database)
    return [json.loads(line) for line in read(f"{engine}.jsonl").splitlines()]


def as_before(now, before):
    """`now` without the fields that have been added since."""
    if isinstance(before, dict):
        return {key: as_before(now[key], value) for key, value in before.items()}
    if isinstance(before, list):
        return [as_before(*pair) for pair in zip(now, before, strict=True)]
    return now


def test_every_record_is_as_it_was_and_has_no_coverage(database, released):
    store = Store(database)
    now = list(bulk.export(store, bulk.selection(None)))
    shared = [r["id"] for r in now if any(each["given_on"] for each in r["labels"])]
    for record, name in product(now, ("labels", "undone_labels")):
        record[name] = [each for each in record[name] if not each["given_on"]]
    assert shared and as_before(now, released) == released
    for part in ("labels", "undone_labels", "feedback", "audit_chance", "review"):
        assert any(record[part] for record in now), part
    assert {each["coverage"] for r in now for each in (r, *r["assessments"])} == {None}
    with store.read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "rg_version"})
        assert compare_metadata(context, tables.metadata) == []


def test_old_assessments_get_the_action_that_no_threshold_changes(database, released):
    records = bulk.export(Store(database), bulk.selection(None))
    found = [decision for record in records for decision in record["assessments"]]
    by_risk = [each for each in found if each["risk"] is not None and not each["findings"]]
    assert {each["min_action"] for each in by_risk} == {"pass"} < {e["action"] for e in by_risk}
    assert all(each["min_action"] == each["action"] for each in found if each["risk"] is None)


def test_every_value_of_every_table_outlasts_the_migrations(database, released):
    store, old = Store(database), sa.MetaData()

    def rows():
        with store.backend.engine.connect() as connection:  # Which does not migrate.
            return {
                name: connection.execute(sa.select(table).order_by(*table.primary_key)).all()
                for name, table in old.tables.items()
                if name != "rg_version"
            }

    old.reflect(store.backend.engine)
    if store.on_postgres:
        columns = [sa.Column("id", sa.BigInteger, primary_key=True), sa.Column("args", sa.JSON)]
        sa.Table("procrastinate_jobs", old, *columns, schema="rg_public_tickets")
    before = rows()
    assert [name for name, found in before.items() if not found] == []
    latest = max(row.created_at for row in before["rg_records"])
    with mock.patch("time.time", lambda: latest):
        store.open()
    after = rows()
    hours = [row for row in after["rg_rollups"] if row.span == rollups.HOUR]
    after["rg_rollups"] = [row for row in after["rg_rollups"] if row not in hours]
    assert after == before

    def sums(rows):
        figures = ((row.guard, row.tag, name, row._mapping[name]) for row in rows for name in kept)
        return dict(sum((Counter({each[:3]: each[3]}) for each in figures), Counter()))

    kept = old.tables["rg_rollups"].c.keys()[4:]
    assert sums(hours) == pytest.approx(sums(r for r in before["rg_rollups"] if r.span == DAY))
    assert causes.catch_up(store, 60)
    with store.read() as connection:
        assert causes.ranking(connection, "default", causes.CauseKind.DOCUMENT, Filter()).causes


def test_failed_work_alerts_tokens_and_the_cache_go_on(released, make_guard):
    sink, flagged, alerts = Collect(), [], []
    guard = make_guard(
        name="busy",
        sinks=[sink],
        on_flag=flagged.append,
        on_alert=alerts.append,
        keep_texts_days=36_500,
        worker=False,
    )
    with store_of(guard).write() as connection:
        for table in (tables.jobs, tables.outbox):
            assert work.revive(connection, table, "busy") == 3
        connection.execute(sa.update(tables.jobs).values(due_at=0))
        connection.execute(sa.update(tables.notices).values(due_at=0))
    assert guard.flush()
    assert sorted(record.id for record in flagged) == ["archived", "held", "skipped", "untold"]
    assert [score.name for score in sink.scores] == ["risk"] * 3
    assert ("low", "started") in [(alert.rule, alert.state) for alert in alerts]
    assert {item.id for item in guard.queue.pending()} == {"held", "skipped", "untold"}
    assert guard.queue.take("first").id == "held"
    assert tokens.holder(store_of(guard), f"rg_{'0' * 48}", tokens.Kind.PERSONAL) == "first"
    assert StoreLedger(store_of(guard), guard.settings).recall("prompt") == "reply"


def test_every_value_of_a_saved_run_is_read():
    header, *saved, _ = map(json.loads, (FOLDER / "run.jsonl").read_text().splitlines())
    run = Run(FOLDER / "run.jsonl")
    assert as_before([result.model_dump(mode="json") for result in run], saved) == saved
    assert run.methods == header["methods"]


def test_old_answers_enter_no_mean_of_coverage_and_match_no_limit_on_it(
    database, released, make_guard
):
    guard = make_guard(inline=ByWord(), off_topic=False, worker=False)
    before = guard.status().totals
    assert (before["answers"], before["faithfulness_n"], before.get("coverage_n", 0)) == (7, 5, 0)
    new = guard.check(**ASKED, answer="One is so. Two is PERHAPS so.")
    after = guard.status().totals
    assert [after[name] for name in ("answers", "undecided", "coverage", "coverage_n")] == [
        8,
        1,
        0.5,
        1,
    ]
    assert [row.id for row in browse(Store(database), Filter(max_coverage=1)).rows] == [new.id]


def test_waiting_work_and_reviews_go_on(released, make_guard):
    sink = Collect()
    guard = make_guard(background=ByWord(), sinks=[sink])
    with store_of(guard).write() as connection:  # The clock here may be behind that of the files.
        for table in (tables.jobs, tables.outbox):
            connection.execute(sa.update(table).values(due_at=0))
    assert guard.flush()
    assert guard.get("waiting").background.coverage == 1
    assert {"faithfulness", "background_coverage"} <= {score.name for score in sink.scores}
    assert "coverage" not in {score.name for score in sink.scores}
    waiting = {item.id: item.reason for item in guard.queue.pending()}
    assert (waiting["trimmed"], waiting["abstained"]) == ("blocked", "complaint")
    assert guard.queue.undo("second").id == "blocked"
    assert guard.queue.get("blocked").count == 2


@pytest.mark.postgres
def test_it_moves_to_postgres_with_old_and_new_records(postgres, make_guard):
    restore_sqlite("old.db")
    with make_guard(database_url="sqlite:///old.db", inline=ByWord(), worker=False) as guard:
        guard.check(**ASKED, answer="One is so. Two is PERHAPS so.")
    source, target = Store("sqlite:///old.db"), Store(postgres.new_database())
    bulk.move(source, target)
    moved = list(bulk.export(target, bulk.selection(None)))
    assert moved == list(bulk.export(source, bulk.selection(None)))
    assert [record["coverage"] for record in moved] == [None] * 12 + [0.5]
