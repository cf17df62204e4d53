import csv
import gc
import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from examples import compare_retrievers
from rag_guard import Assessment, InputError, evaluate
from rag_guard.evaluation import Run, check_gates
from rag_guard.testing import assert_grounded
from tests.evaluation.support import BAD, DECLINED, GOOD, saved

ONE = ("--metrics", "faithfulness")


class Counting:
    """Supports everything, and is interrupted after `stop_at` rows."""

    name = "counting"

    def __init__(self, stop_at=None, fail_on=None):
        self.seen, self.stop_at, self.fail_on = [], stop_at, fail_on

    def score(self, exchange):
        self.seen.append(exchange.answer)
        if exchange.answer == self.fail_on:
            raise ConnectionError
        return Assessment(grounding="supported", faithfulness=1)

    def progress(self, done):
        if done == self.stop_at:
            raise KeyboardInterrupt

    def run(self, answers, metrics="faithfulness"):
        rows = [GOOD | {"answer": answer} for answer in answers]
        return evaluate(rows, metrics, scorer=self, save="main", progress=self.progress)


def interrupted(**options):
    with pytest.raises(KeyboardInterrupt):
        Counting(stop_at=3, **options).run("abcde")


def test_an_interrupted_run_resumes_even_from_half_a_line():
    interrupted()
    with Path(".rag_guard/runs/main.jsonl.partial").open("a") as file:
        file.write('{"row":4,"dig')
    run = (scorer := Counting()).run("abcde")
    assert (scorer.seen, run.resumed) == (["d", "e"], 3)
    assert [result.answer for result in Run("main")] == list("abcde")
    assert [path.name for path in Path(".rag_guard/runs").iterdir()] == ["main.jsonl"]


@pytest.mark.parametrize(
    ("before", "arguments", "again"),
    [
        ({}, ["aXcde"], "Xcde"),
        ({}, ["ab"], ""),
        ({}, ["abcde", "hallucination_rate"], "abcde"),
        ({"fail_on": "b"}, ["abcde"], "bcde"),
    ],
)
def test_resuming_keeps_nothing_stale(before, arguments, again):
    interrupted(**before)
    run = (scorer := Counting()).run(*arguments)
    assert "".join(scorer.seen) == again
    assert "".join(result.answer for result in run) == arguments[0]


def test_an_interruption_keeps_the_earlier_run_of_that_name():
    Counting().run("xy")
    interrupted()
    assert len(Run("main")) == 2


def test_two_writers_of_one_run():
    with pytest.raises(InputError, match="another process"):
        evaluate([GOOD], save="main", progress=lambda done: evaluate([GOOD], save="main"))


def test_python_leaves_nothing_behind_unless_asked():
    run = evaluate([GOOD])
    path = run.path
    assert not list(Path().iterdir())
    run.save("kept")
    del run
    gc.collect()
    assert not path.exists()
    assert Run("kept").about["settings"]["scorer"] == "quick"
    assert Run("kept").path.stat().st_mode & 0o077 == 0
    assert Path(".rag_guard/.gitignore").read_text() == "*\n"


def test_the_stored_format():
    Path("v1.jsonl").write_text(
        '{"format":"rag-guard run","version":1,"created_at":"2026-01-01T00:00:00Z","source":null,'
        '"methods":{"mrr":"ids, top 3"},"settings":{"k":3}}\n'
        '{"row":1,"digest":"d","case":"c","scores":{"mrr":0.5},"later":true}\n{"rows":1}\n'
    )
    assert Run("v1.jsonl")["mrr"].mean == 0.5
    text = Path("v1.jsonl").read_text()
    for changed, said in (
        (text.replace('"version":1', '"version":2'), "newer release"),
        (text.removesuffix('{"rows":1}\n'), "not a finished run"),
        (text.replace("0.5", "x"), "line 2 is damaged"),
        (text.replace("0.5", "NaN"), "line 2 is damaged"),
        (text.replace('{"mrr":0.5}', "{}"), "line 2 is damaged"),
        (text.replace('{"mrr":0.5}', '{"mrr":0.5,"other":1}'), "line 2 is damaged"),
        ("{}", "not a saved run"),
    ):
        Path("v1.jsonl").write_text(changed)
        with pytest.raises(InputError, match=said):
            Run("v1.jsonl")


def test_the_shape_of_the_json(cli):
    done = cli("eval", saved("a.jsonl", [GOOD, BAD, DECLINED]), *ONE, "--json")
    low, high = pytest.approx(0.09, abs=0.01), pytest.approx(0.91, abs=0.01)
    expected = {"mean": 0.5, "low": low, "high": high, "scored": 2, "unscored": 1}
    assert (done.code, done.json["metrics"]["faithfulness"]) == (0, expected)
    assert list(done.json["metrics"]) == ["faithfulness", "coverage"]
    assert cli("eval", done.json["run"], "--json").json["metrics"] == done.json["metrics"]


def test_by_a_column(cli):
    rows = [GOOD | {"Topic": "Returns"}, BAD | {"Topic": "returns "}, BAD]
    rows += [GOOD | {"Topic": ["Returns", "Post"]}]
    groups = cli("eval", saved("a.jsonl", rows), *ONE, "--by", "topic", "--json").json["by"][
        "topic"
    ]
    means = {name: group["metrics"]["faithfulness"]["mean"] for name, group in groups.items()}
    assert means == {"Returns": pytest.approx(2 / 3), "Post": 1, "(none)": 0}
    assert "the rows have Topic" in cli("eval", "a.jsonl", "--by", "kind").err


def test_frames_and_spreadsheets():
    rows = [GOOD | {"question": "=1+1", "+x": " @y", "n": -1}, DECLINED]
    run = evaluate(rows, "faithfulness")
    frame = run.to_pandas()
    assert (frame.question[0], frame.faithfulness.isna().tolist()) == ("=1+1", [False, True])
    run.to_csv("a.csv")
    first, second = csv.DictReader(Path("a.csv").read_text("utf-8-sig").splitlines())
    assert (first["question"], first["'+x"], first["n"]) == ("'=1+1", "' @y", "-1")
    assert (second["faithfulness"], second["coverage"]) == ("", "")
    assert second["unscored"].startswith("faithfulness: the answer abstains")


def test_the_report_keeps_text_as_text_and_loads_nothing(cli):
    tag = "<img src=x>"
    row = BAD | {"id": tag, "answer": f"{BAD['answer']} {tag}", "kind": tag}
    saved("a.jsonl", [row | {"contexts": [*BAD["contexts"], tag]}, GOOD, DECLINED])
    cli("eval", "a.jsonl", "--save", "old")
    cli("eval", "a.jsonl", "--baseline", "old", "--by", "kind", "--html", "out/report.html")
    page = Path("out/report.html").read_text()
    assert all(part in page for part in ("<svg", "<mark>60", "&lt;img", "generator_ignored"))
    assert not any(part in page for part in ("<img", "<script", "<link", "http:", "https:"))


def test_the_report_has_the_cited_evidence_the_ground_truth_and_says_what_it_leaves_out(cli):
    late = [*(f"Aisle {n} is shut." for n in range(6)), "Filler here. " * 90 + BAD["contexts"][0]]
    saved("a.jsonl", [BAD | {"contexts": late, "ground_truth": "Thirty days."}] * 22)
    cli("eval", "a.jsonl", "--metrics", "faithfulness", "--html", "report.html")
    page = Path("report.html").read_text()
    assert re.search("<blockquote[^>]*>Passage 7: [^<]*30", page)
    assert all(part in page for part in ("20 of the 22 rows", "Thirty days."))
    assert not re.search(r"[{\[]&#39;", page)


@pytest.mark.parametrize(
    ("rows", "arguments", "code"),
    [
        ([GOOD] * 4 + [BAD], ["--fail-under", "faithfulness=0.8"], 0),
        ([GOOD] * 4 + [BAD], ["--fail-under", "faithfulness=0.81"], 1),
        ([GOOD, BAD], ["--fail-over", "hallucination_rate=0.1"], 1),
        ([GOOD] * 4 + [DECLINED], ["--fail-under", "faithfulness=0.8"], 0),
        ([GOOD] * 4 + [DECLINED], ["--fail-under", "faithfulness=0.81"], 1),
        ([GOOD] * 4 + [DECLINED], ["--fail-over", "hallucination_rate=0.2"], 0),
        ([GOOD] * 4 + [DECLINED], ["--fail-over", "hallucination_rate=0.19"], 1),
        ([GOOD, DECLINED], ["--fail-under", "faithfulness=0.9", "--allow-abstentions"], 0),
        ([DECLINED], ["--fail-under", "faithfulness=0", "--allow-abstentions"], 1),
        (
            [GOOD, {"answer": "It is 9."}],
            ["--fail-under", "faithfulness=0", "--allow-abstentions"],
            1,
        ),
        ([GOOD, {"answer": "It is 9."}], ["--fail-under", "faithfulness=0", "--allow-unscored"], 0),
        ([DECLINED], ["--fail-under", "faithfulness=0", "--allow-unscored"], 1),
        ([GOOD, {"answer": 9}], ["--fail-under", "faithfulness=0", "--allow-unscored"], 2),
        ([GOOD], ["--fail-under", "hallucination_rate=0.1"], 2),
        ([GOOD], ["--fail-under", "faithfulness=80"], 2),
        ([GOOD], ["--fail-under", "faithfulness=nan"], 2),
        ([GOOD], ["--fail-under", "faithfulness"], 2),
        ([GOOD], ["--fail-under", "mrr=0.5"], 2),
        ([GOOD], ["--baseline", "nowhere"], 2),
    ],
)
def test_gates(cli, rows, arguments, code):
    assert cli("eval", saved("a.jsonl", rows), *arguments).code == code


def test_a_baseline(cli):
    def against(bad, *more, rows=40):
        saved("a.jsonl", [(BAD if n < bad else GOOD) | {"id": n} for n in range(rows)])
        return cli("eval", "a.jsonl", *more)

    against(0, *ONE, "--save", "main")
    assert against(1, "--baseline", "main").code == 0
    assert against(1, "--baseline", "main", "--max-drop", "0.01").code == 1
    assert against(10, "--baseline", "main").code == 1
    assert "10 of its rows are missing" in against(0, "--baseline", "main", rows=30).out


@pytest.mark.parametrize("baseline", ["main", "nowhere"])
def test_reports_that_a_refused_baseline_leaves_stale_are_named(cli, baseline):
    reports = "--csv", "o.csv", "--junit", "o.xml"
    assert (
        "not written" not in cli("eval", saved("a.jsonl", [GOOD]), "--save", "main", *reports).err
    )
    other = saved("b.jsonl", [GOOD | {"question": "Another?"}])
    done = cli("eval", other, "--baseline", baseline, *reports, "--html", "new.html")
    named = [f"{name} was not written" in done.err for name in ("o.csv", "o.xml", "new.html")]
    assert (done.code, named) == (2, [True, True, False])


def test_declining_more_than_the_baseline_fails(cli):
    def against(declined, *more):
        saved("a.jsonl", [(DECLINED if n < declined else GOOD) | {"id": n} for n in range(40)])
        return cli("eval", "a.jsonl", *ONE, *more)

    against(10, "--save", "main")
    assert [against(n, "--baseline", "main").code for n in (10, 11)] == [0, 0]
    done = against(30, "--baseline", "main")
    assert done.code == 1
    assert "FAILED: answered against main: it changed by -0.500" in done.out
    assert against(30, "--baseline", "main", "--allow-abstentions").code == 0


def test_a_gate_on_a_part_counts_the_rows_that_lack_it():
    rows = [{"answer": "print(1)", "passes": passes} for passes in (1, None)]
    run = evaluate(rows, "code", test_runner=lambda code, row: row.get("passes"))
    (gate,) = check_gates(run, fail_under={"code.tests": 0.9})
    assert not gate.passed
    assert "1: the part was not measured" in gate.message
    assert check_gates(run, fail_under={"code.tests": 0.9}, allow_unscored=True)[0].passed


def test_a_name_with_a_version_is_kept_with_the_other_runs(cli):
    cli("eval", saved("a.jsonl", [GOOD]), *ONE, "--save", "gpt-4.1")
    assert {path.name for path in Path().iterdir()} == {"a.jsonl", ".rag_guard"}
    assert Run("gpt-4.1").name == "gpt-4.1"


def test_what_later_releases_must_find_in_a_saved_run():
    rows = [DECLINED | {"history": [("user", "Hi")]}, {"answer": "Hello!", "relevant_ids": ["a"]}]
    assert [(each.case, each.unscored["faithfulness"]) for each in evaluate(rows, ONE[1])] == [
        ("43defd216f576b209066", "the answer abstains"),
        ("df17c1e7684b31b4a6bd", "the answer makes no claim"),
    ]


def test_a_column_of_another_name_is_hinted_at(cli):
    assert "--column" in cli("eval", saved("a.jsonl", [{"bot": "It is 9."}]), *ONE).out


def test_junit(cli):
    saved("a.jsonl", [BAD | {"id": "<a>\x01"}])
    limits = "faithfulness=0.5,answer_relevancy=0"
    cli("eval", "a.jsonl", "--fail-under", limits, "--junit", "junit.xml")
    (suite,) = ElementTree.parse("junit.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "says 60 days" in suite.find("testcase/failure").text


@pytest.mark.parametrize("option", ["--save", "--csv", "--html", "--junit"])
def test_no_output_replaces_the_input(cli, option):
    assert cli("eval", saved("a.jsonl", [GOOD]), option, "a.jsonl").code == 2
    assert json.loads(Path("a.jsonl").read_text()) == GOOD


def test_a_test_runner_from_the_command_line(cli):
    Path("my_runner.py").write_text("def run(code, row):\n    return row.get('expect') in code\n")
    saved("a.jsonl", [{"answer": "print(1)", "expect": expect} for expect in "12"])
    done = cli("eval", "a.jsonl", "-m", "code", "--test-runner", "my_runner:run", "--json")
    assert done.json["parts"]["code.tests"]["mean"] == 0.5


def test_assert_grounded_explains_itself():
    assert assert_grounded(**GOOD).grounding == "supported"
    assert_grounded(**DECLINED)
    for row, said in (
        (BAD, "(?s)claim: The return window is 60 days.*passage 1: The return window is 30"),
        (GOOD | {"contexts": None}, "not captured"),
        (GOOD | {"answer": ""}, "empty"),
        (DECLINED | {"allow_abstention": False}, "declines to answer"),
    ):
        with pytest.raises(AssertionError, match=said):
            assert_grounded(**row)
    assert not list(Path().iterdir())


def test_importing_loads_no_evaluation():
    heavy = "{'rag_guard.evaluation.metrics', 'jinja2', 'numpy', 'pandas', 'pyarrow'}"
    program = f"import sys, rag_guard; assert not {heavy} & sys.modules.keys(); rag_guard.evaluate"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_example(data_dir, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(data_dir / "corpus"), "--questions", "40"])
    compare_retrievers.main()
    assert "ndcg" in capsys.readouterr().out
    assert "Against whole-words" in Path("report.html").read_text()
