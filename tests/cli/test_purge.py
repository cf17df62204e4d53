"""What `purge` reaches outside the tables of answers."""

import json
import stat
from pathlib import Path

import pytest

from rag_guard import Masker
from rag_guard.evaluation import Run, journal
from rag_guard.privacy.redaction import pseudonym
from tests.evaluation.support import BAD, GOOD, saved
from tests.judge.openai_server import ruling, verdicts
from tests.review.traffic import DAY, later


def about(word):
    return {
        "question": f"How long is the return window at {word}?",
        "answer": f"The return window at {word} is 60 days.",
        "contexts": [f"The return window at {word} is 30 days."],
    }


def holders(word):
    return [p for p in Path(".rag_guard").rglob("*") if p.is_file() and word in p.read_bytes()]


def test_runs_of_stored_answers_lose_a_users_texts_and_still_gate(cli, database, make_guard):
    guard = make_guard()
    for user, word in (("leaves", "Zebrawood"), ("stays", "Oakwood")):
        guard.check(**about(word), user_id=user, metadata={"shop": word})
    cli("dataset", "sample", "--out", "rows.jsonl")
    cli("eval", "rows.jsonl", "--save", "main")
    before = Run("main").metrics

    assert cli("purge", "--user", "leaves", "--name", "other", "--json").json["run_rows"] == 0
    assert cli("purge", "--user", "leaves", "--dry-run", "--json").json["run_rows"] == 1
    assert holders(b"Zebrawood")
    assert "1 answer, and the texts of 1 row" in cli("purge", "--user", "leaves").out
    assert not holders(b"Zebrawood")
    (path,) = holders(b"Oakwood")
    assert (Run("main").metrics, stat.S_IMODE(path.stat().st_mode)) == (before, 0o600)
    assert cli("eval", "rows.jsonl", "--baseline", "main").code == 0
    assert cli("eval", "main", "--html", "report.html", "--csv", "rows.csv").code == 0


@pytest.mark.parametrize("key", [None, "k" * 16])
@pytest.mark.parametrize("column", ["User ID", "metadata"])
def test_rows_of_a_file_are_found_by_their_user(cli, monkeypatch, key, column):
    if key:
        monkeypatch.setenv("RAG_GUARD_REDACT_KEY", key)
    user = "buyer@example.com"
    named = {column: {"user_id": user} if column == "metadata" else user}
    saved("a.jsonl", [about("Zebrawood") | named, about("Oakwood")])
    cli("check", "a.jsonl", "--store")
    cli("eval", "a.jsonl")
    assert cli("purge", "--user", user, "--json").json == dict.fromkeys(
        ("matched", "deleted", "run_rows"), 1
    )
    assert not holders(b"Zebrawood") + holders(user.encode())
    assert holders(b"Oakwood")


@pytest.mark.parametrize("masking", [{}, {"redact": lambda text: text.replace("@", " at ")}])
def test_a_user_is_found_in_the_metadata(cli, database, make_guard, masking):
    guard, user = make_guard(**masking), "jörg@example.com"
    theirs = [
        *({"user_id": user}, {"userId": user}, {"langfuse_user_id": user}),
        *({"request": {"User ID": user}}, {"user": 1, "user_id": [user, "another"]}),
        *({"user": {"id": user}}, {"a": [{"User": {"name": "J", "ID": user}}]}),
    ]
    others = [{"user_id": f"a.{user}"}, {"superuser_id": user}, {"user_id": 7}, {"user_id": None}]
    others += [{"user": {"team": {"id": user}}}, {"user": {"name": user}, "id": user}]
    ids = [guard.check(**BAD, metadata=each).id for each in theirs + others]
    assert len(cli("export", "--user", user).lines) == 7
    assert cli("purge", "--user", user, "--json").json["deleted"] == 7
    assert [bool(guard.get(id)) for id in ids] == [False] * 7 + [True] * 6
    assert cli("purge", "--user", "7", "--json").json["deleted"] == 1


@pytest.mark.parametrize("key", ["", "k" * 16])
@pytest.mark.parametrize("user", ["ann@mail.example", 447946095800])
def test_a_run_is_purged_of_a_user_at_any_depth(cli, monkeypatch, key, user):
    theirs = [
        *({"a": {"user_id": user}}, {"a": {"b": {"userId": user}}}, {"a": [{"user_id": user}]}),
        *({"user": {"id": user}}, {"a": {"long": "x" * 300, "user": {"id": user}}}),
        *({"user_id": [*range(30), user]}, json.dumps([{"long": "x" * 300, "user_id": user}])),
    ]
    others = [{"a": {"user_id": "bob", "manager": user}}, {"user": {"team": {"id": user}}}]
    rows = [about("Zebrawood") | {"metadata": each} for each in theirs]
    rows += [about("Oakwood") | {"metadata": each} for each in others]
    with monkeypatch.context() as keyed:
        if key:
            keyed.setenv("RAG_GUARD_REDACT_KEY", key)
        cli("eval", saved("a.jsonl", rows), "--save", "s")
    assert not (key and holders(str(user).encode()))
    assert cli("purge", "--user", user, "--json").json["run_rows"] == len(theirs)
    assert not holders(b"Zebrawood") + holders(pseudonym(str(user)).encode())
    assert [bool(row.answer) for row in Run("s")] == [False] * len(theirs) + [True] * 2


@pytest.mark.parametrize("mask", [str, Masker("k" * 16)])
@pytest.mark.parametrize(
    ("user", "cell", "found"),
    [
        ("ann@mail.example", "{'b': {'userId': 'ann@mail.example'}}", True),
        ("ann@mail.example", "{'user': {'id': 'ann@mail.example'}, 'note': 'cut sh…", True),
        ("7", "{'at': datetime.date(2026, 1, 2), 'b': [{'x': {}, 'user_id': 7}]}", True),
        ("o'neil\\x", str({"user_id": "o'neil\\x"}), True),
        ("7", "{'user_id': 8, 'items': 7}", False),
        ("7", "{'user_id': 7…", False),
        ("7", "{'user_id': '7 of…", False),
    ],
)
def test_a_run_of_the_earlier_release_is_purged_by_its_columns(
    cli, monkeypatch, mask, user, cell, found
):
    cli("eval", saved("a.jsonl", [about("Zebrawood") | {"a": "CELL"}]), "--save", "s")
    path = journal.path_of("s")
    path.write_bytes(path.read_bytes().replace(b'"CELL"', json.dumps(mask(cell)).encode()))
    monkeypatch.setenv("RAG_GUARD_REDACT_KEY", "k" * 16)
    assert cli("purge", "--user", user, "--json").json["run_rows"] == found
    assert [row.answer is None for row in Run("s")] == [found]


def test_a_masked_id_in_metadata_of_format_1_is_found_with_the_key(cli, guard, monkeypatch):
    guard.check(**BAD, metadata={"user_id": Masker("k" * 16)("buyer@example.com")})
    monkeypatch.setenv("RAG_GUARD_REDACT_KEY", "k" * 16)
    assert cli("purge", "--user", "buyer@example.com", "--json").json["deleted"] == 1


@pytest.mark.parametrize("user", ["buyer@example.com", 447946095800])
def test_a_run_is_purged_without_a_store_or_the_key(cli, monkeypatch, user):
    monkeypatch.setenv("RAG_GUARD_REDACT_KEY", "k" * 16)
    cli("eval", saved("a.jsonl", [about("Zebrawood") | {"langfuse_user_id": user}]))
    assert not holders(str(user).encode())
    monkeypatch.delenv("RAG_GUARD_REDACT_KEY")
    assert cli("purge", "--user", user, "--json").json["run_rows"] == 1
    assert not holders(b"Zebrawood")


def test_old_runs_lose_their_texts_once(cli, guard):
    cli("eval", saved("a.jsonl", [about("Zebrawood"), GOOD]))
    assert cli("purge", "--older-than", "1", "--json").json["run_rows"] == 0
    with later(2 * DAY):
        erased = [cli("purge", "--older-than", "1", "--json").json["run_rows"] for _ in range(2)]
    assert (erased, holders(b"Zebrawood")) == ([2, 0], [])


def test_an_interrupted_run_is_erased_and_one_under_way_stops_the_purge(cli, guard):
    id = guard.check(**BAD, user_id="leaves").id
    cli("eval", saved("a.jsonl", [about("Zebrawood") | {"user_id": "leaves"}] * 2), "--save", "a")
    whole, partial = journal.path_of("a"), journal.RUNS / "a.jsonl.partial"
    partial.write_bytes(whole.read_bytes().rpartition(b'"scores"')[0])
    whole.unlink()
    with partial.open("rb") as writer:
        journal.lock(writer, partial)
        refused = cli("purge", "--user", "leaves")
    assert (refused.code, "another process" in refused.err, bool(guard.get(id))) == (2, True, True)
    assert cli("purge", "--user", "leaves").code == 0
    assert not holders(b"Zebrawood")
    assert list(journal.RUNS.iterdir()) == [partial]


def test_a_damaged_run_is_named_and_does_not_stop_the_purge(cli, guard):
    id = guard.check(**BAD, user_id="leaves").id
    journal.RUNS.mkdir(parents=True)
    (journal.RUNS / "old.jsonl").write_text('{"format":"rag-guard run","ver')
    result = cli("purge", "--user", "leaves")
    assert (result.code, "old.jsonl" in result.err, guard.get(id)) == (2, True, None)


def test_what_a_judge_said_of_a_file_is_purged_too(cli, guard, server):
    server.chat = verdicts(ruling(1, "invented", reason="No source names Zebrawood."))
    rows = saved("a.jsonl", [about("Zebrawood") | {"answer": "It is made of gold."}])
    cli("eval", rows, "--scorer", "openai:judge", "--metrics", "faithfulness", "--save", "own.run")
    assert holders(b"Zebrawood")
    assert cli("purge", "--older-than", "0").code == 0
    assert not holders(b"Zebrawood")
