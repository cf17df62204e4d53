import json
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from rag_guard import Delivery, InputError
from rag_guard.store import Store, bulk, ledger, tables
from rag_guard.store.database import DEFAULT_URL
from tests.commands import as_json, run
from tests.core.doubles import ASKED, RIGHT, WRONG, ByWord, Collect


class Refusing:
    name, send_text = "collect", True

    def send(self, scores):
        return [Delivery(status="refused")] * len(scores)


def dump(url):
    with Store(url).read() as connection:
        return {
            table.name: connection.execute(sa.select(table).order_by(*table.primary_key)).all()
            for table in tables.metadata.sorted_tables
        }


def fill(guard, user, word):
    id = guard.check(
        question=f"How long, {word}?",
        answer=f"The return window at {word} is 60 days.",
        contexts=f"The return window at {word} is 30 days.",
        history=[("user", word)],
        metadata={"said": word},
        user_id=user,
        tags=[word, "shop"],
    ).id
    guard.feedback(id, helpful=False, comment=word)
    guard.queue.resolve(id, grounded=False, reviewer="reviewer", correction=word)
    assert guard.flush()
    return id


def test_purge_leaves_nothing_of_a_user_under_any_guard(database, make_guard):
    guards = [make_guard(name=name, background=ByWord(), sinks=[Refusing()]) for name in "ab"]
    for guard in guards:
        fill(guard, "leaves", "Zebrawood")
    kept = fill(guards[0], "stays", "Oakwood")
    counted = as_json("purge", "--user", "leaves", "--dry-run")
    assert counted == {"matched": 2, "deleted": 0, "run_rows": 0}
    assert as_json("purge", "--user", "leaves")["deleted"] == 2
    assert "Zebrawood" not in repr(dump(database))
    assert not [path for path in Path().glob("store.db*") if b"Zebrawood" in path.read_bytes()]
    assert {row.tag for row in dump(database)["rg_rollups"]} == {"", "shop", "Oakwood"}
    assert guards[0].get(kept).label.correction == "Oakwood"


def test_purge_by_age_keeps_the_review_of_a_newer_repeat(database, make_guard):
    guard = make_guard()
    old, new = (guard.check(**ASKED, answer=WRONG).id for _ in range(2))
    before = guard.get(new).created_at.timestamp()
    assert bulk.purge(Store(database), bulk.selection(None, before=before)) == 1
    assert guard.get(old) is None
    assert [(item.id, item.count) for item in guard.queue.pending()] == [(new, 1)]


def test_purge_finds_a_user_whose_id_was_masked(make_guard):
    guard = make_guard(redact_key="k" * 16)
    guard.check(**ASKED, answer=RIGHT, user_id="buyer@example.com")
    assert "example.com" not in repr(dump(DEFAULT_URL))
    store = Store(DEFAULT_URL)
    assert bulk.purge(store, bulk.of_user(store, "buyer@example.com")) == 1


def test_purge_takes_what_a_judge_cached_in_the_meantime(guard, monkeypatch):
    def cache_a_reply(connection, _):
        key = ledger._scope("default") + "reply"
        row = {"key": key, "created_at": 0, "expires_at": 1e12, "value": "Zebrawood"}
        connection.execute(sa.insert(tables.cache), row)

    guard.check(**ASKED, answer=RIGHT, user_id="leaves")
    monkeypatch.setattr(bulk.queue, "forget", cache_a_reply)
    store = Store(DEFAULT_URL)
    assert bulk.purge(store, bulk.of_user(store, "leaves")) == 1
    assert "Zebrawood" not in repr(dump(DEFAULT_URL))


@pytest.mark.parametrize(("name", "left"), [(None, 0), ("default", 1)])
def test_purge_takes_what_a_judge_cached_for_no_record(name, left):
    store = Store(DEFAULT_URL)
    with store.write() as connection:
        for guard in ("default", "other"):
            row = {"key": ledger._scope(guard), "created_at": 0, "expires_at": 1e12, "value": ""}
            connection.execute(sa.insert(tables.cache), row)
    assert bulk.purge(store, bulk.selection(name) & bulk.of_user(store, "leaves"), guard=name) == 0
    assert len(dump(DEFAULT_URL)["rg_cache"]) == left


@pytest.mark.postgres
def test_move_leaves_a_file_alone_that_is_no_store(postgres):
    with closing(sqlite3.connect("shop.db")) as other:
        other.execute("CREATE TABLE orders (id)")
    before = Path("shop.db").read_bytes()
    with pytest.raises(InputError, match="not a store"):
        bulk.move(Store("sqlite:///shop.db"), Store(postgres.new_database()))
    assert Path("shop.db").read_bytes() == before


def test_purge_needs_to_be_told_what():
    result = run("purge")
    assert (result.returncode, "--older-than" in result.stderr) == (2, True)


def test_export_writes_everything_privately_and_overwrites_nothing(database, make_guard):
    guard = make_guard(background=ByWord())
    id = fill(guard, "someone", "Oakwood")
    make_guard(name="other").check(**ASKED, answer=RIGHT)
    assert as_json("export", "all.jsonl")["exported"] == 2
    first, second = map(json.loads, Path("all.jsonl").read_text().splitlines())
    assert guard.get(id).model_dump(mode="json").items() <= first.items()
    assert (first["review"]["status"], second["guard"]) == ("resolved", "other")
    assert stat.S_IMODE(Path("all.jsonl").stat().st_mode) == 0o600
    assert run("export", "all.jsonl").returncode == 2


@pytest.mark.postgres
def test_a_store_moves_whole_and_goes_on_working(postgres, make_guard, monkeypatch):
    monkeypatch.setenv("RAG_GUARD_NAME", "shop")
    with make_guard(background=ByWord(), sinks=[Refusing()], audit_rate=1) as guard:
        fill(guard, "someone", "Oakwood")
    with make_guard(background=ByWord(), sinks=[Collect()], worker=False) as guard:
        waiting = guard.check(**ASKED, answer=WRONG).id
    before, url = dump(DEFAULT_URL), postgres.new_database()
    monkeypatch.setenv("RAG_GUARD_DATABASE_URL", url)
    assert as_json("move")["tables"]["rg_records"] == 2
    assert dump(url) == before == dump(DEFAULT_URL)

    sink = Collect()
    guard = make_guard(background=ByWord(), sinks=[sink])
    assert guard.check(**ASKED, answer=RIGHT).stored
    assert guard.flush()
    assert guard.get(waiting).background
    assert waiting in {score.record_id for score in sink.scores}
    again = run("move")
    assert (again.returncode, "holds records already" in again.stderr) == (2, True)


def test_a_users_export_holds_nothing_that_was_written_about_anothers_repeat(database, make_guard):
    guard, store = make_guard(), Store(database)
    for user in ("first", "second"):
        guard.check(**ASKED, answer=WRONG, id=f"of-{user}", user_id=user)
    guard.queue.resolve("of-first", grounded=False, reviewer="a", note="The first has complained.")
    (own,) = bulk.export(store, bulk.of_user(store, "second"))
    assert ([each["grounded"] for each in own["labels"]], "first" in str(own)) == ([False], False)
    assert str(list(bulk.export(store, bulk.selection(None)))).count("complained") == 2
