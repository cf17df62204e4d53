import sqlite3
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from rag_guard import Guard, Hop, Passage, Pipeline, Retrieved, StoreError, Turn
from rag_guard.store import Store, records, rollups, tables
from tests.core.doubles import ASKED, PASSAGE, RIGHT, WRONG, ByWord, Collect, eventually
from tests.stores import stop_worker


def test_the_default_store_is_private_and_ignored_by_git(guard):
    subprocess.run(["git", "init", "-q"], check=True)
    assert guard.check(**ASKED, answer=RIGHT).stored
    folder = Path(".rag_guard")
    for path in (folder, *folder.glob("store.db*")):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""
    assert sqlite3.connect(folder / "store.db").execute("PRAGMA journal_mode").fetchone() == (
        "wal",
    )


def test_without_a_store_nothing_is_written(make_guard):
    verdict = make_guard(store=False).check(**ASKED, answer=WRONG)
    assert (verdict.action, verdict.stored, list(Path().iterdir())) == ("block", False, [])


def test_the_migrations_make_the_tables_that_the_code_expects(database):
    with Store(database).read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "rg_version"})
        assert compare_metadata(context, tables.metadata) == []


def test_a_record_comes_back_whole(database, make_guard):
    given = {
        "id": "a/1",
        "question": "How long?",
        "answer": WRONG,
        "contexts": (Passage(text=PASSAGE, id="doc", score=0.5),),
        "history": (Turn(role="user", content="Hi"),),
        "user_id": "u",
        "session_id": "s",
        "trace_id": "t",
        "observation_id": "o",
        "variant": "b",
        "tags": ("shop",),
        "metadata": {"plan": ["free", 1, None]},
        "pipeline": Pipeline(hops=[Hop(query="window", documents=[Retrieved(id="doc")])]),
    }
    verdict = make_guard().check(**given)
    record = make_guard().get("a/1")
    assert {name: getattr(record, name) for name in given} == given
    assert (record.claims, record.text, record.risk) == (verdict.claims, verdict.text, verdict.risk)
    assert record.assessments[0].scorer == "quick"
    assert make_guard(name="other").get("a/1") is None


@pytest.mark.parametrize(
    "odd", ["\x00", "\ud800", "'; DROP TABLE rg_records; --%s", "x" * 90_000], ids=len
)
def test_any_text_is_served_as_given_and_stored(database, make_guard, odd):
    guard = make_guard(mode="observe", background=ByWord(), sample_rate=1, sinks=[Collect()])
    answer = f"The return window {odd} is 60 days."
    verdict = guard.check(
        question=odd,
        answer=answer,
        contexts=[PASSAGE + odd],
        history=[("user", odd)],
        id=odd[:50],
        user_id=odd[:50],
        tags=[odd[:50]],
        metadata={odd: {"deep": [odd, float("nan")]}},
    )
    assert guard.flush()
    assert verdict.text == answer
    assert len(guard.get(odd[:50]).answer) == len(answer)
    assert guard.get(verdict.id).background


def test_a_repeated_id_neither_doubles_nor_loses_an_answer(database, make_guard):
    guard = make_guard()
    ids = [guard.check(**ASKED, answer=answer, id="a").id for answer in (RIGHT, RIGHT, WRONG)]
    assert ids[:2] == ["a", "a"]
    assert [guard.get(id).answer for id in ids] == [RIGHT, RIGHT, WRONG]


def test_texts_of_passed_answers_expire_and_scores_stay(database, make_guard):
    guard = make_guard(keep_texts_days=1e-9)
    passed, blocked, labelled = (guard.check(**ASKED, answer=a).id for a in (RIGHT, WRONG, RIGHT))
    guard.queue.resolve(labelled, grounded=True, reviewer="reviewer")
    with Store(database).write() as connection:
        records.expire_texts(connection)
    assert (guard.get(passed).answer, guard.get(passed).claims) == (None, ())
    assert guard.get(passed).faithfulness == 1
    assert guard.get(blocked).answer == WRONG


def test_zero_days_keeps_only_what_a_job_or_a_review_needs(database, make_guard):
    guard = make_guard(keep_texts_days=0, background=ByWord(), sample_rate=1, off_topic=False)
    sound = guard.check(**ASKED, answer=RIGHT)
    doubted = guard.check(answer="It is DOUBTFUL.", contexts=["It is DOUBTFUL."])
    assert guard.flush()
    assert eventually(lambda: guard.get(sound.id).answer is None)
    assert guard.get(sound.id).background.grounding == "supported"
    assert guard.get(doubted.id).answer == "It is DOUBTFUL."


def test_counting_uses_the_same_statements_however_many_records_are_new(database, guard):
    """The driver keeps each one that it has seen, which made memory creep."""
    stop_worker(guard)
    store, seen, sizes = Store(database), set(), []
    sa.event.listen(store.backend.engine, "before_cursor_execute", lambda *a: seen.add(a[2]))
    for new in (2, 3):
        for _ in range(new):
            guard.check(**ASKED, answer=RIGHT)
        rollups.catch_up(store)
        sizes.append(len(seen))
    assert sizes[0] == sizes[1]


def test_processes_that_start_at_once_migrate_safely_and_lose_nothing(database):
    program = f"""
from rag_guard import Guard
with Guard() as guard:
    for n in range(25):
        guard.check(**{ASKED!r}, answer={WRONG!r})
    assert guard.flush(90)
"""
    running = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(4)]
    assert [process.wait(120) for process in running] == [0] * 4
    with Guard() as guard:
        assert [item.count for item in guard.queue.pending()] == [100]


def test_a_store_from_a_newer_release_is_refused_untouched(database):
    store = Store(database)
    with store.write() as connection:
        connection.execute(sa.text("UPDATE rg_version SET version_num = '9999'"))
    with pytest.raises(StoreError, match=r"format 9999.*upgrade rag-guard"):
        Guard()
    with store.read() as connection:
        assert connection.scalar(sa.text("SELECT version_num FROM rg_version")) == "9999"
