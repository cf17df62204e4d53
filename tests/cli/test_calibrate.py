import csv
from pathlib import Path

import pytest

from rag_guard.settings import Settings
from tests.core.doubles import ASKED, PASSAGE, RIGHT, WRONG
from tests.evaluation.support import BAD, GOOD, saved
from tests.review.traffic import Stated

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


@pytest.mark.parametrize("options", [(), ("--by-tag",), ("--json",)])
def test_apply_switches_blocking_off_only_when_forced(cli, monkeypatch, options):
    monkeypatch.setattr("rag_guard.QuickScorer.load", lambda _: None)
    monkeypatch.setattr("rag_guard.QuickScorer.score", Stated().score)
    labels = [(0.1, False)] * 60 + [(0.995, False)] * 10 + [(0.99, True)] * 5
    rows = [GOOD | {"answer": str(risk), "hallucinated": bad, "tags": "a"} for risk, bad in labels]
    command = ("calibrate", saved("a.jsonl", rows), *LENIENT, *options)
    loss = "blocking off: of 5 ungrounded answers that the risk blocked so far, 5 would be served"
    assert loss in cli(*command).out
    refused = cli(*command, "--apply")
    assert (refused.code, loss in refused.err, "--force" in refused.err) == (1, True, True)
    assert not Path("rag_guard.toml").exists()
    forced = cli(*command, "--apply", "--force")
    assert (forced.code, loss in forced.err) == (0, True)
    assert "block_at = {quick = 0.997" in Path("rag_guard.toml").read_text()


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
