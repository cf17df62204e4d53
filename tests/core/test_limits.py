"""Odd input through the whole path: no crash, no runaway pattern, and offsets that hold."""

import logging

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rag_guard import Guard
from rag_guard.types.exchange import clean
from tests.core.doubles import ASKED, RIGHT

PIECES = [
    *("The fee", " is ", "not ", "30", "1,200.50", "٣", "²", "½", " days", "%", "$", "3 May 2024"),
    *("9:30 pm", "Dr. Lee", "a@b.example", "https://x.example/a_b", "+1 555 0100", "f(x)", "价格"),
    *(
        ". ",
        "\n",
        "\r\n",
        "\n- ",
        "\n1. ",
        "|",
        "|-|",
        "```",
        "**",
        "# ",
        "[1]",
        "{",
        '"',
        ":",
        "}",
    ),
    *("\x00", "\ud800", "\u202e", "İ", "ß", "e\u0301", "😀", "<think>", "</think>", "。", "  "),
]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=30).map("".join)


@pytest.fixture(scope="module")
def trimming():
    with Guard(
        on_block="trim", redact_key="k" * 16, database_url="sqlite://", deadline=60
    ) as guard:
        yield guard


def holds(guard, caplog, question, answer, contexts):
    caplog.clear()
    verdict = guard.check(question=question, answer=answer, contexts=contexts)
    # The guard hides its own faults from the caller, but not from the log.
    assert [r.message for r in caplog.records if r.levelno >= logging.WARNING] == []
    for claim in verdict.claims:
        assert claim.text == clean(answer)[claim.start : claim.end] != ""
        assert all(claim.start <= start < end <= claim.end for start, end in claim.marks)
        assert all(0 <= e.start <= e.end <= len(contexts[e.passage]) for e in claim.evidence)
    assert verdict.stored


@settings(deadline=None, suppress_health_check=list(HealthCheck))
@given(question=texts, answer=texts, contexts=st.lists(texts, max_size=3))
def test_any_text(trimming, caplog, question, answer, contexts):
    holds(trimming, caplog, question, answer, contexts)
    holds(trimming, caplog, question, answer, [*contexts, answer[::2], answer[1:]])


@pytest.mark.parametrize(
    "unit",
    ["a", "1", "1,", "1 ", "a@", "a.", " ", "\n", "*", "[", "(", '{"a":', "|", "-", "字", "A "],
)
def test_one_huge_line_ends_before_the_deadline(trimming, caplog, unit):
    """A runaway pattern would need hours at this size, and so miss any deadline."""
    line = "It is 5 " + unit * (60_000 // len(unit))
    holds(trimming, caplog, line, line, ["It is 6.", line[8:]])


def test_metadata_nested_too_deeply_costs_no_check(guard):
    deep = []
    for _ in range(5_000):
        deep = [deep]
    verdict = guard.check(**ASKED, answer=RIGHT, metadata={"deep": deep, "plain": 1})
    assert guard.get(verdict.id).metadata["plain"] == 1


def test_a_passage_nested_too_deeply_is_refused_with_its_cause(guard):
    deep = {}
    for _ in range(5_000):
        deep = {"a": deep}
    verdict = guard.check(answer=RIGHT, contexts=[deep])
    assert (verdict.grounding, "nested" in verdict.cause) == ("unchecked", True)
