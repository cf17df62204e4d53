import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rag_guard import Verdict
from tests.evaluation.support import BAD, DECLINED, GOOD, saved
from tests.judge.openai_server import OpenAIServer, literal_judge


def test_the_table_marks_the_unsupported_words(cli):
    done = cli("check", saved("a.jsonl", [GOOD, BAD]))
    assert done.code == 0
    assert "[[60" in done.out
    assert "passage 1 says 30 days" in done.out
    assert "2 answers: 1 pass, 0 flag, 1 block." in done.out


def test_json_is_one_verdict_per_line_in_order(cli):
    done = cli("check", saved("a.jsonl", [BAD | {"id": "x"}, GOOD, DECLINED]), "--json")
    verdicts = [Verdict(**{k: v for k, v in line.items() if k != "row"}) for line in done.lines]
    assert [(v.id, v.action, v.grounding) for v in verdicts] == [
        ("x", "block", "unsupported"),
        ("2", "pass", "supported"),
        ("3", "pass", "abstained"),
    ]


def test_a_bad_row_is_named_and_the_others_are_checked(cli):
    done = cli("check", saved("a.jsonl", [GOOD, GOOD | {"contexts": 5}, BAD]), "--json")
    assert done.code == 2
    assert [(line["row"], line["action"]) for line in done.lines] == [(1, "pass"), (3, "block")]
    assert "a.jsonl: line 2: contexts: must be" in done.err


def test_contexts_that_were_not_captured_never_pass(cli):
    rows = [GOOD | {"contexts": None}, {"answer": GOOD["answer"], "sources": GOOD["contexts"]}]
    done = cli("check", saved("a.jsonl", rows), "--json")
    assert {(line["action"], line["grounding"]) for line in done.lines} == {("flag", "unchecked")}
    assert "--column contexts=NAME" in done.err
    named = cli("check", "a.jsonl", "--json", "--column", "contexts=sources")
    assert named.lines[1]["action"] == "pass"


def test_it_leaves_no_trace_and_ignores_what_acts_on_live_traffic(cli):
    Path("rag_guard.toml").write_text(
        'sinks = ["nowhere"]\nbackground = "local"\nsample_rate = 1\non_block = "raise"\n'
    )
    done = cli("check", saved("a.jsonl", [BAD]), "--json")
    assert (done.code, done.lines[0]["stored"]) == (0, False)
    assert {path.name for path in Path().iterdir()} == {"a.jsonl", "rag_guard.toml"}


def test_store_records_and_queues_once(cli, database, make_guard):
    saved("a.jsonl", [BAD | {"id": "x"}, GOOD])
    for _ in range(2):
        done = cli("check", "a.jsonl", "--store", "--json")
    guard = make_guard()
    assert [guard.get(line["id"]).action for line in done.lines] == ["block", "pass"]
    assert [(item.id, item.count) for item in guard.queue.pending()] == [("x", 1)]


def test_a_threshold_holds_only_for_its_own_scorer(cli):
    saved("a.jsonl", [GOOD])
    Path("rag_guard.toml").write_text("flag_at = 0\n")
    assert cli("check", "a.jsonl", "--json").lines[0]["action"] == "flag"
    Path("rag_guard.toml").write_text('flag_at = 0\ninline = "local"\n')
    assert cli("check", "a.jsonl", "--json", "--scorer", "quick").lines[0]["action"] == "pass"


@pytest.mark.parametrize(("level", "code"), [("flag", 1), ("block", 0)])
def test_fail_on(cli, level, code):
    assert (
        cli("check", saved("a.jsonl", [GOOD | {"contexts": None}]), "--fail-on", level)[0] == code
    )


def test_a_gate_fails_if_the_scorer_does(cli, monkeypatch):
    with OpenAIServer("No verdicts.") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        saved("a.jsonl", [GOOD | {"answer": "You have about a month."}])
        done = cli("check", "a.jsonl", "--json", "--scorer", "openai:m", "--fail-on", "block")
    assert (done.code, done.lines[0]["grounding"]) == (1, "unchecked")


def test_a_judge_keeps_the_order_and_creates_no_folder(cli, monkeypatch):
    def slow_on_good(call):
        time.sleep(0.2 * ("30" in call.data["answer"]))
        return literal_judge(call)

    with OpenAIServer(slow_on_good) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        saved("a.jsonl", [row | {"question": None} for row in (GOOD, BAD)])
        done = cli("check", "a.jsonl", "--json", "--scorer", "openai:m")
    assert [line["grounding"] for line in done.lines] == ["supported", "unsupported"]
    assert not Path(".rag_guard").exists()


def test_users_text_cannot_steer_the_terminal(cli):
    done = cli("check", saved("a.jsonl", [BAD | {"question": "\x1b[2J[bold]Window?"}]))
    assert "\x1b" not in done.out
    assert "[bold]" in done.out


def test_mistakes_in_usage(cli):
    for arguments, said in (
        (["nowhere.csv"], "nowhere.csv: cannot be read"),
        ([saved("a.jsonl", [GOOD]), "--scorer", "fast"], "no scorer 'fast'"),
        (["a.jsonl", "--column", "sources=x"], "no field 'sources'"),
    ):
        done = cli("check", *arguments)
        assert (done.code, done.out) == (2, "")
        assert said in done.err


def test_standard_input():
    command = [sys.executable, "-m", "rag_guard", "check", "-", "--json"]
    done = subprocess.run(command, input=json.dumps(BAD), capture_output=True, text=True)
    assert json.loads(done.stdout)["action"] == "block"


def test_an_export_is_read_without_the_answers_whose_texts_expired(cli, make_guard):
    guard = make_guard(keep_texts_days=0)
    guard.check(**GOOD)
    guard.check(**BAD, id="kept", metadata={"topic": "returns"})
    assert cli("export", "all.jsonl").code == 0
    done = cli("check", "all.jsonl", "--json")
    assert (done.code, [(line["row"], line["id"]) for line in done.lines]) == (0, [(2, "kept")])
    assert "had expired are left out (1)" in done.err
    groups = cli("eval", "all.jsonl", "--by", "metadata.topic", "--json").json["by"]
    assert groups["metadata.topic"]["returns"]["metrics"]["faithfulness"]["mean"] == 0


def test_a_row_is_checked_and_stored_under_its_tags_and_user(cli, guard):
    Path("rag_guard.toml").write_text("[tag_thresholds.billing]\nflag_at = 0\n")
    rows = [GOOD | {"tags": "billing; eu", "user_id": 7}, GOOD]
    first, second = cli("check", saved("a.jsonl", rows), "--store", "--json").lines
    assert (first["action"], second["action"]) == ("flag", "pass")
    record = guard.get(first["id"])
    assert (record.tags, record.user_id) == (("billing", "eu"), "7")
