import csv
from pathlib import Path

import pytest

from rag_guard.settings import Settings
from tests.core.doubles import ASKED, PASSAGE, RIGHT, WRONG
from tests.evaluation.support import BAD, GOOD, saved

LENIENT = ("--max-false-block", "0.1")


def write(good, label="Hallucinated"):
    rows = [(RIGHT, "no", "a; b")] * good + [(WRONG, "YES", "a")] * 5 + [(WRONG, "", "")]
    with Path("rows.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["question", "contexts", "answer", label, "tags"])
        writer.writerows([ASKED["question"], PASSAGE, *row] for row in rows)
    return "rows.csv"


def test_a_file_gives_thresholds_that_only_apply_writes(cli, make_guard):
    found = cli("calibrate", write(40), *LENIENT, "--json").json
    assert (found["labels"], found["ungrounded_labels"], found["applied"]) == (45, 5, False)
    assert found["notes"][0] == "Rows left out, having no label: 1."
    assert [path.name for path in Path().iterdir()] == ["rows.csv"]

    make_guard().check(answer=RIGHT, **ASKED)
    result = cli("calibrate", "rows.csv", *LENIENT, "--apply", "--plot", "plot.png")
    assert "replay of 1 stored answer" in result.out
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    assert Settings.load().block_at == {"quick": found["block_at"]}
    guard = make_guard()
    assert [guard.check(answer=a, **ASKED).action for a in (RIGHT, WRONG)] == ["pass", "block"]


def test_too_few_labels_change_nothing(cli):
    result = cli("calibrate", write(20), "--apply", "--json")
    assert (result.code, result.json["flag_at"], result.json["block_at"]) == (0, None, None)
    assert not Path("rag_guard.toml").exists()
    assert "more are needed" in " ".join(cli("calibrate", "rows.csv").out.split())


def test_tags_and_a_label_column_of_another_name(cli, monkeypatch):
    monkeypatch.setenv("RAG_GUARD_BLOCK_AT", "0.99")
    file = write(40, "wrong")
    assert "--column hallucinated=NAME" in cli("calibrate", file).err
    result = cli(
        "calibrate", file, *LENIENT, "--column", "hallucinated=wrong", "--by-tag", "--apply"
    )
    assert "Tag a: 45 labels" in result.out
    assert "unset RAG_GUARD_BLOCK_AT" in result.err
    assert Settings.load().tag_thresholds.keys() == {"a", "b"}


@pytest.mark.parametrize(
    "option", [("--max-false-block", "5"), ("--reviews-per-day", "0"), ("--plot", "x.txt")]
)
def test_a_bad_option_is_named(cli, option):
    result = cli("calibrate", write(1), *option)
    assert (result.code, option[0] in result.err) == (2, True)


def test_rows_of_a_stratified_sample_count_by_their_weights(cli):
    rows = [GOOD | {"hallucinated": False, "sample_weight": 19}] * 10
    rows += [BAD | {"hallucinated": False, "sample_weight": 1}] * 10
    found = cli("calibrate", saved("a.jsonl", rows), "--answers-per-day", "200", "--json").json
    assert found["current"]["false_blocks"]["value"] == pytest.approx(0.05)
    assert found["current"]["reviews_per_day"]["value"] == pytest.approx(10)
    refused = cli("calibrate", saved("a.jsonl", [rows[0] | {"sample_weight": 0}]))
    assert (refused.code, "sample_weight: must be above 0" in refused.err) == (2, True)


def test_a_golden_set_is_not_taken_for_a_random_sample(cli, guard):
    guard.queue.resolve(guard.check(**BAD).id, grounded=False, reviewer="a")
    cli("dataset", "golden", "--out", "golden.jsonl")
    assert "review queue" in cli("calibrate", "golden.jsonl", "--json").json["notes"][0]
