"""What the model is given to read."""

import json

import pytest

from rag_guard.scorers.local.premise import Passages, pieces, windows

POLICY = "Returns\n\nItems can be returned within 30 days. Return postage is paid by the shop."
OTHERS = [
    "The museum opens at nine. Its shop sells posters.",
    "Otters hold hands while they sleep, and eat a quarter of their weight in a day.",
]
CLAIM = "The shop pays the return postage."


def premise(passages, claim=CLAIM):
    return Passages(passages).premise(claim, "")


def test_evidence_points_at_the_sentence_that_bears_on_the_claim():
    best = premise([*OTHERS, POLICY]).evidence[0]
    assert best.passage == 2
    assert POLICY[best.start : best.end] == "Return postage is paid by the shop."


@pytest.mark.parametrize("passages", [[POLICY, *OTHERS], [*OTHERS * 40, POLICY]])
def test_irrelevant_passages_leave_the_premise_alone(passages):
    assert premise(passages).text == premise([POLICY]).text


@pytest.mark.parametrize("filler", ["Aisle nine is restocked daily. ", "aisle nine and ", "x"])
def test_the_end_of_a_long_passage_is_read(filler):
    text = premise([f"{filler * 3000} return postage is paid by the shop"]).text
    assert "paid by the shop" in text
    assert len(text) < 700


def test_a_claim_can_draw_on_two_passages():
    text = premise([OTHERS[1], POLICY], "Otters sleep holding hands; the shop pays postage.").text
    assert "Otters" in text
    assert "postage" in text


def test_windows_hold_every_word():
    words = [f"word{number}" for number in range(500)]
    parts = list(windows(" ".join(words)))
    assert {word for part in parts for word in part.split()} == set(words)
    assert max(map(len, parts)) <= 360


def test_a_table_row_is_read_with_its_header():
    table = "| Plan | Price |\n|---|---|\n| Pro | $20 |"
    assert pieces(table)[-1].text == "Plan: Pro, Price: $20."


@pytest.mark.parametrize("written", [json.dumps, repr])
def test_a_record_is_read_as_fields(written):
    record = {"name": "Café Ost", "outdoorSeating": False, "wifi": None, "hours": {"Mon": "9-17"}}
    [piece] = pieces(written(record))
    assert piece.text == "name: Café Ost, outdoor seating: no, wifi: unknown, hours: mon: 9-17."


@pytest.mark.parametrize("passages", [[], [""], ["   \n"], ['{"a": [[[{'], ["}]"]])
def test_passages_that_say_nothing_give_no_evidence(passages):
    assert premise(passages).evidence == ()
