"""Evaluation with a scorer that leaves claims undecided."""

import re
import shlex
from pathlib import Path

import pytest

from rag_guard import Assessment, InputError, evaluate
from rag_guard.evaluation import Run, check_gates, compare
from tests.conftest import ROOT
from tests.core.doubles import ASKED, ByWord, Calls
from tests.evaluation.support import GOOD, saved

SO, FALSE, PERHAPS = "It is so. ", "It is FALSE. ", "It is PERHAPS so. "
TOO_LITTLE = "the scorer decided too little to tell"


def run_of(*answers, metrics=("faithfulness", "hallucination_rate"), **options):
    rows = [ASKED | {"id": n, "answer": answer} for n, answer in enumerate(answers)]
    return evaluate(rows, metrics, scorer=ByWord(), **options)


def test_faithfulness_counts_decided_claims_and_coverage_comes_with_it():
    run = run_of(SO + PERHAPS, SO + FALSE + PERHAPS * 2, PERHAPS, SO)
    assert {name: (each.mean, each.scored) for name, each in run.metrics.items()} == {
        "faithfulness": (pytest.approx(2.5 / 3), 3),
        "hallucination_rate": (pytest.approx(1 / 3), 3),
        "coverage": (0.5, 4),
    }
    assert run.to_dict()["undecided"] == 3
    assert run.summary.causes["faithfulness"] == {"the scorer decided no claim": 1}
    assert [result.id for result in run.worst()] == ["1"]


def test_the_terminal_and_the_report_say_how_much_is_undecided(cli):
    run_of(PERHAPS, PERHAPS, save="open")
    shown = cli("eval", "open", "--html", "report.html").out
    assert "--column" not in shown
    for text in (shown, Path("report.html").read_text()):
        assert "Answers with undecided claims: 2." in text


@pytest.mark.parametrize(("grounding", "share"), [("supported", 1), ("undecided", 0)])
def test_a_scorer_without_claims_decides_all_or_nothing(grounding, share):
    scorer = Calls(lambda _: Assessment(grounding=grounding))
    run = evaluate([GOOD], "hallucination_rate", scorer=scorer)
    assert (run["coverage"].mean, run["hallucination_rate"].scored) == (share, share)


def test_context_recall_has_its_own_coverage():
    rows = [GOOD | {"ground_truth": truth} for truth in (SO + PERHAPS, PERHAPS)]
    run = evaluate(rows, "context_recall", scorer=ByWord())
    assert (run["context_recall"].mean, run["context_recall.coverage"].mean) == (1, 0.25)
    (gate,) = check_gates(run, fail_under={"context_recall": 0.5})
    assert (gate.passed, TOO_LITTLE in gate.message) == (False, True)


@pytest.mark.parametrize(
    ("answers", "allowed", "passed", "said"),
    [
        ([SO * 4 + PERHAPS], {}, True, "the mean is 1.0000 at a coverage of 0.80"),
        ([SO * 3 + PERHAPS], {}, False, f"{TOO_LITTLE}: it could be 0.7500"),
        ([SO] * 4 + [PERHAPS], {}, True, "at a coverage of 0.80"),
        ([SO, PERHAPS], {"allow_unscored": True}, False, TOO_LITTLE),
        ([SO, PERHAPS], {"allow_undecided": True}, True, TOO_LITTLE),
        ([SO + FALSE + PERHAPS], {"allow_undecided": True}, False, "the mean is 0.5000"),
        ([PERHAPS], {"allow_undecided": True}, False, TOO_LITTLE),
        ([SO * 9 + FALSE] * 3, {}, True, "an unsupported claim in 3 of 3 answers"),
    ],
)
def test_a_limit_holds_only_if_undecided_claims_could_not_break_it(answers, allowed, passed, said):
    (gate,) = check_gates(run_of(*answers), fail_under={"faithfulness": 0.8}, **allowed)
    assert (gate.passed, said in gate.message) == (passed, True), gate.message


def test_abstentions_and_undecided_claims_add_up():
    def score(exchange):
        declines = exchange.answer == "No idea."
        return Assessment(grounding="abstained") if declines else ByWord().score(exchange)

    rows = [ASKED | {"answer": answer} for answer in [SO] * 7 + [PERHAPS, "No idea.", "No idea."]]
    run, limit = evaluate(rows, "faithfulness", scorer=Calls(score)), {"faithfulness": 0.75}
    assert "could be 0.7000" in check_gates(run, fail_under=limit)[0].message
    for allowed in ("allow_undecided", "allow_abstentions"):
        assert check_gates(run, fail_under=limit, **{allowed: True})[0].passed


def documented(path):
    """The options of the gate that a file shows."""
    text = (ROOT / path).read_text().replace("\n          --", " --")
    return shlex.split(re.search(r"rag-guard eval answers.jsonl (.*--baseline.*)", text)[1])


@pytest.mark.parametrize("path", ["docs/evaluation.md", "examples/evaluate.github.yml"])
@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (SO, FALSE, ("the mean is 1.0000", "worse")),
        (SO, PERHAPS, (TOO_LITTLE, TOO_LITTLE)),
        (PERHAPS, "It is PERHAPS not so.", (TOO_LITTLE, TOO_LITTLE)),
    ],
)
def test_the_documented_gate_never_passes_a_fault_in_every_answer(cli, path, before, after, said):
    run_of(*[SO * 9 + before] * 10, save="eval/baseline.jsonl")
    run_of(*[SO * 9 + after] * 10, save="new")
    done = cli("eval", "new", *documented(path), "--json")
    limit, against = (gate for gate in done.json["gates"] if "hallucination" in gate["name"])
    assert (done.code, limit["passed"], against["passed"]) == (1, False, False)
    assert said[0] in limit["message"]
    assert said[1] in against["message"]


def test_the_documented_gate_on_real_faults_and_on_none(cli):
    days = range(21, 31)
    passage = " ".join(f"Parcels to zone {n} arrive in {n + 20} days." for n in days)
    good = [{"id": n, "answer": passage, "contexts": [passage]} for n in range(10)]
    bad = [row | {"answer": passage.replace("45 days", "95 days")} for row in good]
    cli("eval", saved("answers.jsonl", good), "--save", "eval/baseline.jsonl")
    options = documented("docs/evaluation.md")
    assert [cli("eval", saved("a.jsonl", rows), *options).code for rows in (good, bad)] == [0, 1]


def test_against_a_baseline_only_changed_rows_can_hide_a_fault(cli):
    run_of(*[SO + PERHAPS] * 10, save="main")
    run_of(*[SO + PERHAPS] * 10, save="same")
    run_of(*[SO + "PERHAPS it is."] * 10, save="reworded")
    run_of(*[SO + PERHAPS * 3] * 10, save="vaguer")

    def failed(name, *more):
        gates = cli("eval", name, "--baseline", "main", "--json", *more).json["gates"]
        return [gate["name"].split()[0] for gate in gates if not gate["passed"]]

    assert failed("same") == failed("reworded", "--allow-undecided") == []
    assert failed("reworded") == ["faithfulness", "hallucination_rate"]
    assert failed("reworded", "--max-drop", "0.5") == ["hallucination_rate"]
    assert failed("vaguer", "--allow-undecided") == ["coverage"]


def test_live_variants_are_compared_with_their_coverage(cli, database, make_guard):
    guard = make_guard(inline=ByWord(), off_topic=False)
    sides = {"old": [SO] * 3, "new": [PERHAPS, SO + PERHAPS, FALSE]}
    for variant, answers in sides.items():
        for answer in answers:
            guard.check(**ASKED, answer=answer, user_id=variant, variant=variant)
    found = cli("compare", "old", "new", "--live", "--json").json["metrics"]
    names = ("faithfulness", "hallucination_rate", "coverage", "answered")
    assert [found[name]["b"] for name in names] == [0.5, 0.5, 0.5, 1]


def test_a_released_run_opens_whole_but_its_claims_were_counted_in_another_way(cli):
    path = ROOT / "tests/data/format-1/run.jsonl"
    run = Run(path)
    assert (len(run), run["faithfulness"].mean, "coverage" in run.metrics) == (4, 0.5, False)
    assert run.worst()[0].reasons == ("says 60 days; passage 1 says 30 days",)
    done = cli("eval", str(path), "--fail-under", "faithfulness=0.3", "--html", "report.html")
    assert (done.code, "coverage" in done.out) == (0, False)

    rows = [ASKED | {"id": result.id, "answer": result.answer} for result in run]
    found = compare(run, evaluate(rows))
    assert found.differences["context_precision"].units == 4
    assert "two ways" in found.left_out["faithfulness"]
    with pytest.raises(InputError, match="score both alike"):
        compare(run, evaluate(rows, "faithfulness"))
