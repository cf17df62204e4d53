"""Small talk, refusals, and the claims that hide in them.

The answers are model-written, one a line, after "question => " where the question matters.
"""

from pathlib import Path

import pytest

from rag_guard.scorers.quick import QuickScorer
from rag_guard.types.exchange import Exchange, Passage

UNRELATED = Passage(text="Glaciers move slowly downhill, and they carve the valleys as they go.")


def lines(name):
    return (Path(__file__).parent / f"{name}.txt").read_text("utf-8").splitlines()


@pytest.fixture(scope="module")
def grounding():
    scorer = QuickScorer()

    def read(line, *contexts):
        question, _, answer = line.replace("\\n", "\n").rpartition(" => ")
        return scorer.score(Exchange(question=question, answer=answer, contexts=contexts)).grounding

    return read


@pytest.mark.parametrize("line", lines("small-talk"))
def test_small_talk_and_narration_are_no_claims(grounding, line):
    assert {grounding(line), grounding(line, UNRELATED)} <= {"no_claims", "abstained"}


@pytest.mark.parametrize("line", lines("abstentions"))
def test_abstentions(grounding, line):
    assert grounding(line) == grounding(line, UNRELATED) == "abstained"


@pytest.mark.parametrize("line", lines("claims"))
def test_a_fact_or_promise_amid_talk_is_a_claim(grounding, line):
    assert grounding(line) == "unsupported"
