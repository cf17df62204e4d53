"""An honest quote is found though it is slightly off. An invented one never is."""

import pytest

from rag_guard import Evidence, Judge
from rag_guard.scorers.judge.quotes import Shown
from tests.judge.openai_server import ruling, verdicts
from tests.judge.shop import REFUNDS, RETURNS, WRONG, exchange, quoted

THREE = f"{RETURNS} Keep the receipt. {REFUNDS}"
BOTH = [RETURNS.rstrip("."), REFUNDS.rstrip(".")]


@pytest.mark.parametrize(
    ("passage", "quotes", "found"),
    [
        ("It costs $5 a month.", ['"it costs $5 a month."'], ["It costs $5 a month"]),
        (
            "So, it\n  isn’t **free** – ever",
            ["it isn't free - ever"],
            ["it\n  isn’t **free** – ever"],
        ),
        ("The ﬁrst cafe\u0301 opened.", ["The first café opened"], ["The ﬁrst cafe\u0301 opened"]),
        ("Große Straße ist gesperrt", ["STRASSE IST GESPERRT"], ["Straße ist gesperrt"]),
        ("所有商品可在30天内退货。", ["可在30天内退货。"], ["可在30天内退货"]),
        (RETURNS, ["Items can be ... days of delivery"], ["Items can be", "days of delivery"]),
        (RETURNS, ["30 days"], ["30 days"]),
        ("Yes", ["Yes"], ["Yes"]),
        (THREE, [f"{RETURNS} {REFUNDS}"], BOTH),
        (THREE, [f"{REFUNDS}\n{RETURNS}"], BOTH[::-1]),
        (THREE, [f"{RETURNS} [...] {REFUNDS}"], BOTH),
        (THREE, ["Refunds reach your card . . . days"], ["Refunds reach your card", "days"]),
        (RETURNS, [f'Passage 1: "{RETURNS}"'], BOTH[:1]),
        (RETURNS, [f"{RETURNS} (passage 1)"], BOTH[:1]),
        ("Bring:\n- a towel\n- soap", ["Bring a towel, soap"], ["Bring:\n- a towel\n- soap"]),
        ("Sadly, fees (all) apply", ["Sadly fees all apply"], ["Sadly, fees (all) apply"]),
        (THREE, [f"{RETURNS} Refunds are instant."], []),
        (THREE, [f"{WRONG} {REFUNDS}"], []),
        (THREE, ["Refunds reach your card in ... 30 days"], []),
        (THREE, ["Items ... reach ... in 5 ... days"], []),
        ("Steps: 1. 5 mg each morning", ["15 mg each morning"], []),
        ("Take 2.5 mg each morning.", ["Take 25 mg each morning"], []),
        ("Store it at 5 degrees.", ["Store it at -5 degrees"], []),
        ("Store it at -5 degrees.", ["Store it at 5 degrees"], []),
        ("After 130 days, or 30 days.", ["30 days, or"], []),
        ("Take 2.5 mg each morning.", ["5 mg each morning"], []),
        ("The monthly price is 30.50", ["The monthly price is 30"], []),
        ("These are unrefundable items.", ["refundable items"], []),
        ("It costs €5 a month.", ["It costs $5 a month"], []),
        (RETURNS, [WRONG], []),
        (RETURNS, [RETURNS, "Shipping is always free"], []),
        (RETURNS, ["Items can be ... of ... be"], []),
        (RETURNS, ["can be"], []),
        (RETURNS, ["**"], []),
    ],
)
def test_quotes(passage, quotes, found):
    shown = Shown([passage], [Evidence(passage=0, start=0, end=len(passage))])
    assert [passage[e.start : e.end] for e in shown.evidence(quotes, RETURNS)] == found


def test_sentences_joined_from_two_passages(server):
    server.chat = verdicts(ruling(1, quotes=[f"{RETURNS} {REFUNDS}"]))
    (claim,) = Judge("judge").score(exchange()).claims
    assert quoted(claim) == BOTH


@pytest.mark.parametrize(("also", "grounding"), [([RETURNS], "supported"), ([], "unchecked")])
def test_a_quote_of_the_question_is_no_fault_and_no_evidence(server, also, grounding):
    server.chat = verdicts(ruling(1, quotes=["My parcel came last week", *also]))
    asked = exchange(question="My parcel came last week. Can I return it?")
    assert Judge("judge").score(asked).grounding == grounding


def test_the_search_for_a_quote_that_almost_matches_everywhere_is_bounded(monkeypatch):
    passage = "130 days, " * 5 + "30 days"
    shown = Shown([passage], [Evidence(passage=0, start=0, end=len(passage))])
    assert shown.evidence(["30 days"], "It is 30 days.")
    monkeypatch.setattr("rag_guard.scorers.judge.quotes._MOST_COMPARED", 20)
    assert not shown.evidence(["30 days"], "It is 30 days.")
