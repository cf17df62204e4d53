"""What holds for every exchange, and the figures on the everyday cases."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rag_guard._util import deadline

CASES = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "data/everyday.jsonl").read_text("utf-8").splitlines()
]
BITS = [
    *[
        "The",
        "fee",
        "is",
        "not",
        "$5",
        "or",
        "1,200.50",
        "km.",
        "Yes,",
        "No.",
        "one",
        "half",
        "May",
        "3rd",
        "9:30",
        "pm",
        "0",
        "%",
        "€",
        "at",
        "least",
        "00",
    ],
    *("\n", "\n- ", "\n1. ", "\n# ", "|", "\n|---|\n", "```", "`", "**", "[1]", ":", "?", "but"),
    *('{"a": ', '"', "'", "}", "[", "]", "null", "false", "\\u00e9", "\\", "a@b.co", "Monday"),
    *("\x00", "\ud800", "İ", "ß", "²", "½", "٣", "。", "三十天", "万", "I don't know", "per year"),
]
texts = st.one_of(
    st.text(max_size=60),
    st.lists(st.sampled_from(BITS), max_size=25).map(" ".join),
    st.lists(st.sampled_from(BITS), max_size=25).map("".join),
)


@pytest.fixture(scope="module")
def everyday(score):
    return [
        (case, score(case["answer"], *case["contexts"], question=case["question"]))
        for case in CASES
    ]


@settings(max_examples=300, deadline=None)
@given(answer=texts, passages=st.lists(texts, max_size=2), question=texts)
def test_any_text_gives_a_coherent_assessment(quick, exchange, answer, passages, question):
    read = exchange(answer, *passages, question=question)
    assessment = quick.analyse(read).assessment
    faults = [claim for claim in assessment.claims if claim.faulty]
    assert bool(faults) == ((assessment.risk or 0) >= quick.thresholds.flag_at)
    assert all(claim.reason for claim in faults)
    for claim in assessment.claims:
        assert claim.text == read.answer[claim.start : claim.end] != ""
        assert all(claim.start <= start < end <= claim.end for start, end in claim.marks)
        assert all(0 <= e.start <= e.end <= len(passages[e.passage]) for e in claim.evidence)


@pytest.mark.parametrize(
    "unit", ["a", "a ", "1", "1, ", "1.", "*", "[", "`", '{"a":', "| ", "字", "No "]
)
def test_one_huge_line(score, unit):
    line = unit * (20_000 // len(unit))
    assessment = score(line, line, question=line)
    assert all(line[claim.start : claim.end] == claim.text for claim in assessment.claims)


def test_figures_on_the_everyday_cases(quick, everyday):
    def share(expected, holds):
        found = [holds(assessment) for case, assessment in everyday if case["expected"] == expected]
        return sum(found) / len(found)

    flag_at, block_at = quick.thresholds
    assert share("unsupported", lambda a: (a.risk or 0) >= flag_at) >= 0.75
    assert share("supported", lambda a: (a.risk or 0) >= flag_at) <= 0.05
    assert share("supported", lambda a: (a.risk or 0) >= block_at) <= 0.01
    assert share("abstained", lambda a: a.grounding == "abstained") >= 0.9


def test_adding_a_sentence_never_lowers_the_risk(quick, score, everyday):
    for case, before in everyday:
        if len(case["answer"]) < 15:
            continue  # A bare yes or no is less doubtful once a reason follows.
        answer = f"{case['answer']}\n\n{case['contexts'][-1]}"
        after = score(answer, *case["contexts"], question=case["question"])
        # How the other claims are worded bears a little on a doubt, but clears no fault.
        assert (after.risk or 0) >= (before.risk or 0) - 0.03, case["id"]
        if (before.risk or 0) >= quick.thresholds.flag_at:
            assert after.risk >= max(before.risk - 0.01, quick.thresholds.flag_at), case["id"]


def test_irrelevant_passages_leave_the_verdict_alone(score, everyday):
    others = (
        "Glaciers form where snow builds up over 100 years. They move about 25 cm a day.",
        "Der Uhu ist die größte Eule Europas. Er wird bis zu 27 Jahre alt und jagt in der Nacht.",
    )
    for case, before in everyday:
        after = score(case["answer"], *case["contexts"], *others, question=case["question"])
        assert after.grounding == before.grounding, case["id"]


def test_a_long_good_answer_passes(score):
    good = [c for c in CASES if c["kind"] in ("verbatim", "multi_passage", "markdown_citations")][
        :10
    ]
    passages = dict.fromkeys(text for case in good for text in case["contexts"])
    assessment = score("\n\n".join(case["answer"] for case in good), *passages)
    assert len(assessment.claims) >= 35
    assert not any(claim.faulty for claim in assessment.claims)
    assert assessment.coverage >= 0.75


def test_threads_get_the_same_results(score, everyday):
    def again(case):
        return score(
            case["answer"], *(p + " " for p in case["contexts"]), question=case["question"]
        )

    with ThreadPoolExecutor(4) as pool:
        risks = [assessment.risk for assessment in pool.map(again, CASES[:60])]
    assert risks == pytest.approx([assessment.risk for _, assessment in everyday[:60]])


def test_it_stops_at_the_deadline(score):
    with deadline.within(0), pytest.raises(TimeoutError):
        score("The fee is $5.", "The fee is $5.")
