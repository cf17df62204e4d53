import gzip
import json
import random
from pathlib import Path

import ir_measures
import pytest

from examples.compare_retrievers import retrieve
from rag_guard import InputError, evaluate
from rag_guard.evaluation.metrics.code import _code_of
from tests.evaluation.support import BAD, DECLINED, GOOD, OTHER, PASSAGE, QUESTION

IDS = ["precision", "recall", "mrr", "hit_rate", "ndcg"]


def result(row, metrics, **options):
    (only,) = evaluate([row], metrics, **options)
    return only


def test_faithfulness_counts_claims_and_hallucination_rate_counts_answers():
    half = {
        "answer": "The return window is 30 days. Shipping costs $9.",
        "contexts": [PASSAGE, "Shipping costs $5."],
    }
    run = evaluate([GOOD, half], "faithfulness, hallucination_rate")
    assert (run["faithfulness"].mean, run["hallucination_rate"].mean) == (0.75, 0.5)
    assert run.to_dict()["faults"] == {"number": {"claims": 1, "answers": 1}}


def test_what_was_not_scored_is_counted_apart():
    rows = [GOOD, DECLINED, GOOD | {"contexts": None}, GOOD | {"answer": ""}, GOOD | {"answer": 5}]
    run = evaluate(rows, ["faithfulness", "hallucination_rate", "context_recall"])
    assert (run["faithfulness"].mean, *run["faithfulness"][3:]) == (1, 1, 4)
    assert (run["hallucination_rate"].mean, *run["hallucination_rate"][3:]) == (0, 1, 4)
    assert run["context_recall"] == (None, None, None, 0, 5)
    assert list(run.summary.causes["faithfulness"]) == [
        "the answer abstains",
        "the context was not captured",
        "the answer is empty",
        "the row could not be read",
    ]
    assert run.errors == ["row 5: answer: must be text, not a number"]


def test_a_scorer_that_fails_scores_nothing():
    class Broken:
        name = "broken"

        def score(self, exchange):
            raise RuntimeError(exchange.answer)

    run = evaluate([GOOD, BAD], ["faithfulness", "hallucination_rate"], scorer=Broken())
    assert [each.scored for each in run.metrics.values()] == [0, 0, 0]
    assert dict(run.summary.causes["faithfulness"]) == {"the scorer raised RuntimeError": 2}


@pytest.mark.parametrize(
    ("k", "plain", "weighted"),
    [(3, 2 / 3, (1 + 2 / 3) / 2), (5, 3 / 5, (1 + 2 / 3 + 3 / 4) / 3), (None, 3 / 5, 29 / 36)],
)
def test_context_precision(k, plain, weighted):
    row = {"question": QUESTION, "contexts": [PASSAGE, OTHER, PASSAGE, PASSAGE, OTHER]}
    assert result(row, "context_precision", k=k).scores == pytest.approx(
        {"context_precision": plain, "context_precision.weighted": weighted}
    )


def test_context_recall():
    row = GOOD | {"ground_truth": f"{PASSAGE} {OTHER}"}
    assert result(row, "context_recall").scores["context_recall"] == 0.5
    assert result(row | {"contexts": []}, "context_recall").scores["context_recall"] == 0


@pytest.mark.parametrize(
    ("truth", "passage", "expected"),
    [
        ("Ada Byron", "The Acme Group chose Ada Byron to lead the team at Leeds Castle.", 1),
        ("four", "The team has 4 leaders.", 1),
        ("showmanship", OTHER, 0),
        ("12%", OTHER, 0),
        ("30", "The team has 130 leaders.", 0),
    ],
)
def test_context_recall_of_a_bare_ground_truth(truth, passage, expected):
    row = {"question": "What leads the team?", "ground_truth": truth, "contexts": [passage]}
    assert result(row, "context_recall").scores["context_recall"] == expected


def test_an_answer_from_a_tool_that_was_called_for_the_question_is_not_called_off_topic():
    document = {"question": QUESTION, "answer": OTHER, "contexts": [OTHER]}
    from_tool = {"text": OTHER, "origin": "tool", "call": {"name": "lookup", "arguments": "{}"}}
    metrics = ["faithfulness", "answer_relevancy"]
    assert result(document, metrics).diagnosis == "off_topic"
    assert result(document | {"contexts": [from_tool]}, metrics).diagnosis is None


def test_an_answer_in_other_words_is_not_called_off_topic():
    passage = "Acme reported its results for Q2. Revenue was $413 million."
    row = {"question": "How did Acme do in Q2?", "answer": "Revenue was $413 million, they say."}
    found = result(row | {"contexts": [passage]}, "answer_relevancy")
    assert (found.scores["answer_relevancy"], found.diagnosis) == (0, None)


def test_keyless_relevancy_is_named_and_credits_a_short_answer():
    row = GOOD | {"contexts": [PASSAGE, OTHER]}
    answers = [PASSAGE, "30 days", OTHER, "I don't know."]
    run = evaluate([row | {"answer": answer} for answer in answers], "answer_relevancy")
    full, short, beside, declined = (each.scores.get("answer_relevancy") for each in run)
    assert min(full, short) > 0.5 > beside
    assert declined is None
    assert (
        result(row | {"answer": "Antarctic ice"}, "answer_relevancy").scores["answer_relevancy"]
        == 0
    )
    assert run.methods == {"answer_relevancy": "keyless estimate"}
    assert not result({"question": QUESTION, "answer": "30 days"}, "answer_relevancy").scores


def agrees_with_trec_eval(rows, k):
    names = dict(zip(("P", "R", "RR", "Success", "nDCG"), IDS, strict=True))
    measures = {ir_measures.parse_measure(f"{theirs}@{k}"): ours for theirs, ours in names.items()}
    grades = {row["id"]: row["relevant_ids"] for row in rows}
    ranks = {row["id"]: {d: -float(n) for n, d in enumerate(row["retrieved_ids"])} for row in rows}
    ours = {each.id: each.scores for each in evaluate(rows, IDS, k=k)}
    theirs = list(ir_measures.iter_calc(measures, grades, ranks))
    assert len(theirs) == len(rows) * len(IDS)
    for each in theirs:
        assert ours[each.query_id][measures[each.measure]] == pytest.approx(each.value)


def test_id_metrics_agree_with_ir_measures_on_xquad(data_dir):
    passages, questions = (
        list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines()))
        for path in sorted((data_dir / "corpus").glob("*-en.*"))
    )
    rows = [
        {
            "id": row["id"],
            "retrieved_ids": [passage["id"] for passage in row["contexts"]],
            "relevant_ids": dict.fromkeys(row["relevant_ids"], 1),
        }
        for row in retrieve(passages, questions, "unicode61")
    ]
    for k in (1, 3, 10):
        agrees_with_trec_eval(rows, k)


@pytest.mark.parametrize("k", [1, 4, 20])
def test_id_metrics_agree_with_ir_measures_on_grades_and_short_lists(k):
    draw = random.Random(k)
    rows = [
        {
            "id": str(number),
            "retrieved_ids": draw.sample("abcdefghij", draw.randint(1, 8)),
            "relevant_ids": {id: draw.randint(1, 3) for id in draw.sample("abcdefghij", 3)},
        }
        for number in range(50)
    ]
    agrees_with_trec_eval(rows, k)


def test_edges_of_the_id_metrics():
    twice = result({"retrieved_ids": ["a", "a"], "relevant_ids": ["a"]}, IDS).scores
    assert (twice["precision"], twice["recall"], twice["ndcg"]) == (0.5, 1, 1)
    nothing = result({"retrieved_ids": [], "relevant_ids": ["a"]}, IDS)
    assert nothing.scores == dict.fromkeys(IDS, 0)
    assert not result({"retrieved_ids": ["a"], "relevant_ids": []}, IDS).scores
    assert not result({"contexts": ["no id"], "relevant_ids": ["a"]}, IDS).scores


def test_multi_hop():
    founder, born = "Acme was founded by Ada Byron.", "Ada Byron was born in Leeds."
    hops = [
        {"query": "Who founded Acme?", "contexts": [founder, OTHER]},
        {"query": "Where was Ada Byron born?", "contexts": [born]},
        {"query": "Who founded Acme?", "contexts": [founder]},
        {"query": "volcanic soil chemistry", "contexts": []},
    ]
    found = result({"question": "Where was Acme's founder born?", "hops": hops}, None)
    assert [hop["precision"] for hop in found.hops] == [0.5, 1, 1, 0]
    assert [hop["novelty"] for hop in found.hops] == [1, 1, 0, 0]
    assert (found.scores["multi_hop"], found.scores["multi_hop.wasted_hops"]) == (0.5, 0.5)
    assert found.scores["multi_hop.coherence"] == pytest.approx(2 / 3)
    assert found.diagnosis == "wasted_hops"


DOCS = ["from shop import Client. Client(token=...).refund(order) refunds an order."]
CODE = "from shop import Client\n\nClient(token=key).refund(' 7'.strip())\n"


def code(source, **options):
    answer = f"Try this:\n\n```python\n{source}```\nThat is all."
    return result({"answer": answer, "contexts": DOCS}, "code", **options)


def test_sound_code():
    parts = ["code", "code.parses", "code.apis", "code.lint", "code.security"]
    assert code(CODE).scores == dict.fromkeys(parts, 1)
    own = "import json\ndef show(x):\n    print(json.dumps(x, indent=2))\nshow(x=1)\n"
    assert "code.apis" not in code(own).scores
    assert result({"answer": CODE, "contexts": DOCS}, "code").scores["code"] == 1


def test_faulty_code():
    invented = code(CODE.replace("refund", "undo_sale"))
    assert invented.scores["code.apis"] == 0.75
    assert "undo_sale is in no passage" in invented.reasons
    assert code("def f(:\n").scores == {"code": 0, "code.parses": 0}
    unsafe = code("import os\neval(input())  # noqa\n").scores
    assert (unsafe["code.lint"], unsafe["code.security"]) == (0, 0)
    for answer in ("Ask the support team.", "```js\nconst a = 1;\n```"):
        assert result({"answer": answer}, "code").unscored == {
            "code": "the answer has no Python code"
        }


def test_a_fence_on_one_huge_line_is_no_code():
    for filler in "a` ":
        assert _code_of("```" + filler * 1_000_000) == ("", "")


def test_only_the_users_runner_runs_code():
    source, given = "open('ran', 'w')\n", []
    found = code(source, test_runner=lambda text, row: given.append(text) or 0.5)
    assert (found.scores["code.tests"], given) == (0.5, [source])
    assert not Path("ran").exists()
    assert not code(CODE, test_runner=lambda text, row: 1 / 0).scores
    assert not code(CODE, test_runner=lambda text, row: 7).scores


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (GOOD, {}, None),
        (BAD, {}, "generator_ignored"),
        (BAD | {"contexts": [OTHER]}, {}, "retrieval_missed"),
        (BAD | {"contexts": [OTHER] * 4 + [PASSAGE]}, {}, "ranked_low"),
        (DECLINED, {}, None),
        (DECLINED | {"ground_truth": PASSAGE}, {}, "generator_ignored"),
        (DECLINED | {"ground_truth": PASSAGE, "contexts": [OTHER]}, {}, "retrieval_missed"),
        (GOOD | {"answer": OTHER, "contexts": [PASSAGE, OTHER]}, {}, "off_topic"),
        ({"retrieved_ids": ["a", "b"], "relevant_ids": ["c"]}, {}, "retrieval_missed"),
        ({"retrieved_ids": ["a", "b"], "relevant_ids": ["b"]}, {"k": 1}, "ranked_low"),
        ({"retrieved_ids": ["a", "b"], "relevant_ids": ["b"]}, {}, None),
    ],
)
def test_diagnosis(row, options, expected):
    assert result(row, None, **options).diagnosis == expected


@pytest.mark.parametrize(
    ("metrics", "options", "said"),
    [
        ("faithfullness", {}, "did you mean faithfulness"),
        ("quality", {}, "needs a judge"),
        ("mrr", {"k": 0}, "k must be"),
        (None, {"rubrics": {"mrr": "Kind."}}, "name of its own"),
        (None, {"rubrics": {"blocked": "Kind."}}, "name of its own"),
        ("mrr", {"test_runner": print}, "is for the metric code"),
    ],
)
def test_what_cannot_work_is_refused(metrics, options, said):
    with pytest.raises(InputError, match=said):
        evaluate([GOOD], metrics, **options)
