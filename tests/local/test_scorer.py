"""Verdicts of the local scorer, with the real model."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rag_guard._util import deadline
from rag_guard.scorers.local import LocalScorer, decision
from rag_guard.scorers.quick import QuickScorer
from rag_guard.types.assessment import Thresholds
from rag_guard.types.exchange import Exchange, Passage

POLICY = (
    "Items can be returned within 30 days of delivery. Return postage is paid by the shop. "
    "Refunds go back to the original card."
)
GERMAN = "Die Ware kann innerhalb von 30 Tagen zurückgegeben werden. Das Porto zahlt der Händler."
NOISE = [f"Otter number {n} sleeps in the kelp and eats clams at dawn." for n in range(60)]
GOOD = "The shop covers the postage when you send an item back."
BAD = "Return postage is paid by the customer."


def exchange(answer, *passages):
    return Exchange(answer=answer, contexts=[Passage(text=text) for text in passages])


def action(scorer, assessment):
    return sum((assessment.risk or 0) >= threshold for threshold in scorer.thresholds)


@pytest.mark.model
def test_a_paraphrase_passes_and_a_turned_meaning_does_not(scorer):
    assert scorer.score(exchange(GOOD, POLICY)).grounding == "supported"
    found = scorer.score(exchange(f"{GOOD} {BAD}", NOISE[0], POLICY))
    assert [claim.faulty for claim in found.claims] == [False, True]
    assert found.claims[1].evidence[0].passage == 1
    assert found.claims[1].reason
    assert found.model.startswith("cross-encoder/nli-deberta-v3-xsmall+")


@pytest.mark.model
@pytest.mark.parametrize("answer", [GOOD, BAD])
def test_irrelevant_passages_do_not_change_the_verdict(scorer, answer):
    alone = scorer.score(exchange(answer, POLICY))
    for passages in ([*NOISE, POLICY], [POLICY, " ".join(NOISE)], [GERMAN, POLICY]):
        among = scorer.score(exchange(answer, *passages))
        assert action(scorer, among) == action(scorer, alone)
        assert among.cause is None


@pytest.mark.model
def test_a_false_premise_of_the_question_is_no_evidence(scorer):
    asked = exchange("Gift wrapping is free.", POLICY)
    question = "Since gift wrapping is free, how do I get it?"
    assert action(scorer, scorer.score(asked.model_copy(update={"question": question})))


@pytest.mark.model
def test_everyday_cases_are_caught_and_explained(scorer):
    lines = (Path(__file__).parents[1] / "data/everyday.jsonl").read_text("utf-8").splitlines()
    actions = {"supported": [], "unsupported": [], "abstained": []}
    for case in map(json.loads, lines):
        asked = exchange(case["answer"], *case["contexts"])
        found = scorer.score(asked.model_copy(update={"question": case["question"]}))
        faults = [claim for claim in found.claims if claim.faulty]
        assert bool(faults) == bool(action(scorer, found)), case["id"]
        assert all(claim.reason and claim.kind for claim in faults), case["id"]
        assert not any(c.reason or c.marks for c in found.claims if c.status == "supported")
        actions[case["expected"]].append(action(scorer, found))
    good, bad = actions["supported"], actions["unsupported"]
    assert good.count(0) >= 0.95 * len(good)
    assert good.count(2) <= 1
    assert bad.count(0) <= 0.25 * len(bad)


def test_a_proven_fault_stands_whatever_the_model_says(own_folder):
    scorer, asked = (
        LocalScorer(own_folder),
        exchange("Items can be returned within 60 days.", POLICY),
    )
    quick, found = QuickScorer().score(asked), scorer.score(asked)
    assert found.claims[0].reason == quick.claims[0].reason
    assert found.claims[0].status == "contradicted"
    assert action(scorer, found) == action(QuickScorer(), quick) == 2
    assert found.model.startswith("my-model+")


def test_the_models_word_alone_flags_and_never_blocks(own_folder):
    scorer = LocalScorer(own_folder)
    found = scorer.score(exchange("A zebra collects bulky furniture from your home.", POLICY))
    assert (found.grounding, action(scorer, found)) == ("unsupported", 1)


def test_a_calculation_is_left_as_quick_left_it(own_folder):
    asked = exchange("Shoes and socks cost $46 together.", "Shoes cost $40 and socks cost $6.")
    found = LocalScorer(own_folder).score(asked)
    assert (found.grounding, found.cause) == ("undecided", None)
    assert found.claims[0].reason == "it may be calculated"


def test_without_passages_a_claim_is_unsupported(own_folder):
    assert LocalScorer(own_folder).score(exchange(GOOD)).grounding == "unsupported"


@pytest.mark.parametrize(
    ("answer", "passage"),
    [
        ("Das Porto für die Ware zahlt der Händler.", GERMAN),
        ("Die Ware kann innerhalb von 60 Tagen zurückgegeben werden.", GERMAN),
        ("The postage for the zebra is paid by the dealer when it is sent back.", GERMAN),
        ("Das Porto für die Ware zahlt der Händler, wenn sie zurückgeht.", POLICY),
        ("退货运费由商家承担。", "商品可在三十天内退货。退货运费由商家承担。"),
    ],
)
def test_another_language_gets_quicks_verdict(own_folder, answer, passage):
    scorer, asked = LocalScorer(own_folder), exchange(answer, passage)
    quick, found = QuickScorer().score(asked), scorer.score(asked)
    assert found.cause is None
    assert not found.retryable
    assert [(c.status, c.reason) for c in found.claims] == [
        (c.status, c.reason) for c in quick.claims
    ]
    assert action(scorer, found) == action(QuickScorer(), quick)


def test_the_end_of_a_long_claim_is_read(own_folder):
    start = "The shop takes back " + ", ".join(["coats and hats"] * 80)
    scorer, passage = LocalScorer(own_folder), "The shop takes back coats and hats."
    plain, odd = (scorer.score(exchange(f"{start} and a {w}.", passage)) for w in ("pony", "zebra"))
    assert odd.risk > plain.risk + 0.2


@pytest.mark.parametrize("answer", ["I don't know.", "Hello!", ""])
def test_an_answer_without_claims_is_left_to_quick(own_folder, answer):
    asked = exchange(answer, POLICY)
    assert LocalScorer(own_folder).score(asked) == QuickScorer().score(asked)


def test_a_late_check_stops(own_folder):
    scorer = LocalScorer(own_folder)
    scorer.load()
    with deadline.within(-1), pytest.raises(TimeoutError):
        scorer.score(exchange(GOOD, POLICY))


def test_a_guard_uses_the_folder_of_its_settings(make_guard, own_folder):
    guard = make_guard(inline="local", local_model=own_folder)
    verdict = guard.check(question="Who pays?", answer="A zebra pays for it.", contexts=[POLICY])
    assert verdict.action != "pass"
    assert guard.get(verdict.id).assessments[0].model.startswith("my-model+")


@given(st.floats(0, 1) | st.sampled_from([0.3, 0.9]))
def test_rescaling_keeps_the_action(value):
    source, target = Thresholds(0.3, 0.9), Thresholds(0.55, 0.97)
    moved = decision.rescaled(value, source, target)
    assert 0 <= moved <= 1
    assert [value >= each for each in source] == [moved >= each for each in target]
