import gzip
import json
from collections import Counter
from pathlib import Path

import pytest

from rag_guard import evaluate
from rag_guard.evaluation import datasets
from rag_guard.evaluation.datasets import coverage
from tests.evaluation.support import BAD, GOOD, PASSAGE, QUESTION, saved
from tests.review.traffic import DAY, store_at


def test_a_golden_set_has_the_labels_that_stand(cli, database, make_guard):
    guard = make_guard()
    for id in ("corrected", "sound", "wrong", "incomplete", "undone", "unseen"):
        guard.check(**(BAD if id == "corrected" else GOOD) | {"question": f"Window, {id}?"}, id=id)
    assert cli("dataset", "golden").code == 2
    resolve = guard.queue.resolve
    resolve("corrected", grounded=True, reviewer="a")
    resolve("corrected", grounded=False, reviewer="b", correction=PASSAGE)
    resolve("sound", grounded=True, reviewer="a")
    resolve("wrong", grounded=False, reviewer="a")
    resolve("incomplete", grounded=True, reviewer="a", issues=["incomplete"])
    resolve("undone", grounded=True, reviewer="c")
    guard.queue.undo("c")

    rows = cli("dataset", "golden").lines
    assert [(row["id"], row["hallucinated"], row["ground_truth"]) for row in rows] == [
        ("corrected", True, PASSAGE),
        ("sound", False, PASSAGE),
        ("wrong", True, None),
        ("incomplete", False, None),
    ]
    assert evaluate(rows, "context_recall")["context_recall"].scored == 2


@pytest.fixture
def topics():
    kinds = ["common"] * 150 + ["some"] * 48 + ["rare"] * 2
    return saved("a.jsonl", [GOOD | {"id": n, "topic": kind} for n, kind in enumerate(kinds)])


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ([], {"common": 14, "some": 5, "rare": 1}),
        (["--equal"], {"common": 9, "some": 9, "rare": 2}),
    ],
)
def test_a_stratified_sample(cli, topics, more, expected):
    rows = cli("dataset", "sample", topics, "--size", 20, "--by", "topic", *more).lines
    assert Counter(row["topic"] for row in rows) == expected
    assert sum(row["sample_weight"] for row in rows) == pytest.approx(200)


def test_a_sample_follows_its_seed_and_replaces_no_file(cli, topics):
    first, again, other = (cli("dataset", "sample", topics, "--seed", n).out for n in (1, 1, 2))
    assert first == again != other
    assert len(cli("dataset", "sample", topics, "--size", 999).lines) == 200
    assert "exists" in cli("dataset", "sample", topics, "--out", topics).err
    assert "no column 'kind'" in cli("dataset", "sample", topics, "--by", "kind").err
    assert "more strata" in cli("dataset", "sample", topics, "--by", "topic", "-n", 2).err


def test_a_sample_of_the_store(cli, guard, monkeypatch):
    monkeypatch.setattr("rag_guard.store.traffic._AT_ONCE", 2)
    for row in (BAD, *[GOOD] * 6):
        guard.check(**row)
    rows = cli("dataset", "sample", "--size", 2, "--by", "action").lines
    assert {row["action"]: row["sample_weight"] for row in rows} == {"pass": 6, "block": 1}


def test_coverage(cli, guard):
    asked = ["What is the return window?", "Do you ship parcels to Norway?", "Reset my password"]
    for question in (*asked, "Can you ship a parcel to Norway?", ""):
        guard.check(**GOOD | {"question": question})
    saved("set.jsonl", [{"question": QUESTION}])
    found = cli("dataset", "coverage", "set.jsonl", "--json").json
    assert (found["coverage"], [gap["count"] for gap in found["gaps"]]) == (0.25, [2, 1])
    Path("log.csv").write_text("\n".join(["Question", *asked]))
    assert "covers 1 of 3" in cli("dataset", "coverage", "set.jsonl", "--questions", "log.csv").out


def test_questions_on_other_subjects_are_rarely_covered(data_dir):
    passages, questions = (
        list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines()))
        for path in sorted((data_dir / "corpus").glob("*-en.*"))
    )
    titles = sorted({passage["title"] for passage in passages})
    title_of = {passage["id"]: passage["title"] for passage in passages}
    tested, asked = (
        [each["question"] for each in questions if title_of[each["passage_id"]] in titles[start::4]]
        for start in (0, 2)
    )
    found = coverage(tested, asked)
    assert found.covered / found.questions < 0.01


def test_documents_are_cut_between_sentences_and_nothing_is_lost():
    text = " ".join(f"Parcel {n} weighs a lot." for n in range(300))
    Path("a.txt").write_text(text)
    pieces = [passage.text for passage in datasets.passages_of([Path("a.txt")])]
    assert " ".join(pieces) == text
    assert all(len(piece) <= datasets.CHUNK and piece.endswith(".") for piece in pieces)
    rows = saved("b.jsonl", [{"id": "d1", "text": PASSAGE}])
    assert [(p.id, p.text) for p in datasets.passages_of([Path(rows)])] == [("d1", PASSAGE)]


def test_a_sample_leaves_out_the_days_of_which_only_doubtful_answers_are_left(cli, guard):
    with store_at(10 * DAY):
        guard.check(**BAD, id="old")
    guard.check(**GOOD, id="new")
    assert [row["id"] for row in cli("dataset", "sample").lines] == ["new"]
    further = cli("dataset", "sample", "--days", "30")
    assert (len(further.lines), "doubtful ones are favoured" in further.err) == (2, True)
