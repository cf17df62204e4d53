import json
import re
from pathlib import Path

import pytest

from rag_guard import InputError, evaluate
from rag_guard.evaluation import pairwise
from tests.evaluation.support import BAD, GOOD, OTHER, PASSAGE, QUESTION, saved
from tests.judge.openai_server import error

JUDGE = "openai:m"


def grading(grade, skip=0):
    def chat(call):
        names = re.findall(r"^- (\w+):", call.instructions, re.MULTILINE)[skip:]
        return {"grades": [{"criterion": n, "reason": "So.", "grade": grade(n)} for n in names]}

    return chat


def test_relevancy_is_the_mean_cosine_to_three_derived_questions(server, monkeypatch):
    server.chat = {"questions": [QUESTION, QUESTION, "penguins"]}
    with pytest.raises(InputError, match="embedding_model"):
        evaluate([GOOD], "answer_relevancy", judge=JUDGE)
    monkeypatch.setenv("RAG_GUARD_EMBEDDING_MODEL", "e")
    run = evaluate([GOOD], "answer_relevancy", judge=JUDGE)
    assert run["answer_relevancy"].mean == pytest.approx(2 / 3, abs=1e-5)
    assert run.methods["answer_relevancy"] == "judged by openai:m, embedded by e"
    assert server.calls[0].data == {"answer": PASSAGE}


def test_context_precision_by_the_judge(server):
    server.chat = lambda call: {
        "passages": [
            {"passage": int(label.split()[1]), "relevant": text == OTHER}
            for label, text in reversed(call.data.items())
            if label.startswith("passage")
        ]
    }
    row = GOOD | {"contexts": [OTHER] * 5 + [PASSAGE] * 20}
    run = evaluate([row], "context_precision", judge=JUDGE)
    assert (run["context_precision"].mean, run["context_precision.weighted"].mean) == (0.2, 1)


def test_quality_and_a_rubric_with_reasons(server):
    server.chat = grading(lambda name: {"conciseness": 1, "tone": 2}.get(name, 5))
    (result,) = run = evaluate([GOOD], "quality", judge=JUDGE, rubrics={"tone": "It is warm."})
    assert [result.scores[n] for n in ("quality", "quality.conciseness", "tone")] == [0.8, 0, 0.25]
    assert "tone 2/5: So." in result.reasons
    assert result.diagnosis == "poor_answer"
    run.to_html("report.html")
    report = " ".join(re.sub("<[^>]*>", " ", Path("report.html").read_text()).split())
    for part in (
        "quality 0.800",
        "quality.conciseness 0.000",
        "tone 0.250",
        "tone 2/5: So.",
        JUDGE,
    ):
        assert part in report
    assert all("Length earns nothing" in call.instructions for call in server.calls)


@pytest.mark.parametrize(
    "chat", [grading(lambda n: 5, skip=1), grading(lambda n: 9), {"grades": []}, error(400)]
)
def test_a_faulty_reply_is_never_a_score(server, chat):
    server.chat = chat
    run = evaluate([GOOD], "quality", judge=JUDGE)
    assert run["quality"] == (None, None, None, 0, 1)


def test_the_guards_judge_cache_and_redaction(server, make_guard):
    server.chat = grading(lambda name: 5)
    guard = make_guard(background=JUDGE, redact=lambda text: text.replace("30", "[n]"))
    for _ in range(2):
        run = evaluate([GOOD | {"note": "30"}], "quality", guard=guard)
    assert (run["quality"].mean, len(server.calls)) == (1, 1)
    assert "30" not in str(server.calls[0].data)
    assert [(r.answer, r.columns) for r in run] == [
        ("The return window is [n] days.", {"note": "[n]"})
    ]


def test_the_budget_holds_and_fails_the_gate(server, cli):
    Path("rag_guard.toml").write_text("judge_budget_tokens = 0")
    arguments = "--scorer", JUDGE, "--metrics", "faithfulness", "--fail-under", "faithfulness=0"
    done = cli("eval", saved("a.jsonl", [BAD]), *arguments)
    assert (done.code, server.calls) == (1, [])
    assert "budget is spent" in done.out


def test_faults_that_quick_finds_for_a_silent_judge_enter_no_mean(server):
    Path("rag_guard.toml").write_text("judge_budget_tokens = 0")
    assert evaluate([BAD], "hallucination_rate", scorer=JUDGE)["hallucination_rate"].scored == 0


def test_naming_a_keyless_scorer_spends_nothing(server, make_guard):
    run = evaluate([GOOD], guard=make_guard(background=JUDGE), scorer="quick")
    assert (run.methods["context_precision"], server.calls) == (
        "keyless estimate, all retrieved",
        [],
    )


def test_a_judge_as_the_scorer(server):
    rows = [row | {"question": None} for row in (GOOD, BAD)]
    run = evaluate(rows, "hallucination_rate", scorer=JUDGE)
    assert [result.scores["hallucination_rate"] for result in run] == [0, 1]


def numbered(row):
    return [row | {"question": f"Window {n}?"} for n in range(8)]


def test_a_judge_that_favours_the_first_place_picks_no_winner(server):
    server.chat = {"reason": "It came first.", "better": "first"}
    found = pairwise(numbered(GOOD), numbered(BAD), judge=JUDGE)
    assert (dict(found.counts), found.difference.outcome) == ({"order": 8}, "could be noise")
    assert len(server.calls) == 16


def test_a_win_in_both_orders(server, cli):
    server.chat = lambda call: {
        "reason": "30 is right.",
        "better": "first" if "30" in call.data["first answer"] else "second",
    }
    a, b = saved("a.jsonl", numbered(GOOD)), saved("b.jsonl", numbered(BAD)[::-1])
    found = cli("compare", a, b, "--pairwise", "--judge", JUDGE, "--json").json
    assert (found["counts"], found["difference"]["outcome"]) == ({"a": 8}, "worse")
    assert "B lost line 1: 30 is right." in cli("compare", a, b, "--pairwise", "--judge", JUDGE).out


def test_generated_pairs_are_marked_and_proven(server, cli):
    Path("docs/.git").mkdir(parents=True)
    Path("docs/.git/notes.txt").write_text(OTHER)
    Path("docs/returns.md").write_text("# Returns\n\nThe return window is 130 days.")
    server.chat = {
        "pairs": [
            {"question": QUESTION, "answer": "130 days.", "quote": "Window is 130 days"},
            {"question": "And in May?", "answer": "30 days.", "quote": "30 days"},
        ]
    }
    done = cli("dataset", "generate", "docs", "--judge", JUDGE, "--out", "set.jsonl")
    row = json.loads(Path("set.jsonl").read_text())
    assert (row["origin"], row["written_by"]) == ("model-written", JUDGE)
    assert (row["ground_truth"], row["relevant_ids"]) == ("130 days.", ["docs/returns.md"])
    assert "left out 1: its quote is not in the passage" in done.err
    assert len(server.calls) == 1
