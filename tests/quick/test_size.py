"""Of many or long passages, `quick` reads what a claim could rest on, and nothing else counts."""

import json
import random
from pathlib import Path

import pytest

from rag_guard.scorers.quick import sources
from rag_guard.scorers.text import markup, off_topic
from rag_guard.scorers.text.decoding import Decoded
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.scorers.text.passages import Caption, read_units
from rag_guard.scorers.text.sections import Section, sections
from rag_guard.types.echoes import find_echoes

LINES = (Path(__file__).parent.parent / "data/everyday.jsonl").read_text("utf-8").splitlines()
CASES = [json.loads(line) for line in LINES]
BIRDS = ("heron", "plover", "curlew", "wren", "osprey", "avocet", "bittern", "dunlin")
PLACES = ("marsh", "estuary", "reedbed", "moor", "lagoon", "heath", "dunes")
NOISE = [
    f"The {BIRDS[n % 8]} nests on the {PLACES[n % 7]}, and was seen there on {n} days. "
    f"Wardens counted {n * 7} eggs in {1950 + n}, when the winter was mild."
    for n in range(1, 101)
]
RETURNS = "You can return shoes within 30 days of delivery."
ORDERS = [
    {
        "id": f"ORD-{1000 + n}",
        "city": ("Oslo", "Graz", "Leeds")[n % 3],
        "total_usd": 20.5 + n,
        "lines": [{"sku": f"K{n}x{line}", "note": 'a "b" [c'} for line in range(2)],
    }
    for n in range(300)
]
PLANS = [
    (f"{bird.title()}{place}", 11 + 7 * a + b)
    for a, bird in enumerate(BIRDS)
    for b, place in enumerate(PLACES)
]
SHAPES = {
    "json": json.dumps({"count": 300, "data": {"orders": ORDERS}}),
    "indented": json.dumps(ORDERS, indent=1),
    "cut short": json.dumps(ORDERS)[:-2000],
    "by key": repr({order["id"]: order for order in ORDERS}),
    "lines": "\n".join(map(json.dumps, ORDERS)),
    "rows": json.dumps(
        {"columns": ["id", "city", "total_usd"], "rows": [[*o.values()][:3] for o in ORDERS * 3]}
    ),
    "markdown": "# Orders\n\n| id | city | total (USD) |\n|---|---|---|\n"
    + "\n".join("| {id} | {city} | {total_usd} |".format(**o) for o in ORDERS * 3),
    "csv": "id,city,total_usd\n"
    + "\n".join("{id},{city},{total_usd}".format(**o) for o in ORDERS * 4),
}


def action(quick, assessment):
    return sum((assessment.risk or 0) >= threshold for threshold in quick.thresholds)


@pytest.mark.parametrize(("count", "step"), [(10, 5), (100, 11)])
def test_irrelevant_passages_change_no_verdict(quick, score, count, step):
    for case in CASES[::step]:
        padded = random.Random(case["id"]).sample(NOISE, count)
        at = 0 if markup.cited(case["answer"]) else count // 2
        padded[at:at] = case["contexts"]
        alone, among = (
            score(case["answer"], *passages, question=case["question"])
            for passages in (case["contexts"], padded)
        )
        assert action(quick, among) == action(quick, alone), case["id"]


@pytest.mark.parametrize("others", [NOISE, NOISE[59:60], [" ".join(NOISE * 2)]], ids=len)
def test_a_wrong_value_in_a_passage_about_something_else_is_no_excuse(score, others):
    found = score(RETURNS.replace("30", "60"), *others, RETURNS)
    assert found.risk > 0.99
    assert found.claims[0].reason == f"says 60 days; passage {len(others) + 1} says 30 days"


@pytest.mark.parametrize(
    ("answer", "passage"),
    [
        ("Ring 020 7946 0958.", "Hotline: +44 20 7946-0958"),
        ("Write to care@fern.example.", "Mailbox: care@fern.example"),
        ("Shoes go back within 30 days.", "Shoes may be returned within thirty days."),
        ("The Lumo lamp costs €249.", "Die Lampe Lumo kostet 249 € und ist ab sofort zu haben."),
        ("退货期限是45天。", "所有商品的退货期限为45天。"),
    ],
)
def test_evidence_in_other_words_or_spellings_is_found_among_many(score, answer, passage):
    found = score(answer, *NOISE[:50], passage, *NOISE[50:])
    assert not found.claims[0].faulty
    assert found.claims[0].status == score(answer, passage).claims[0].status


@pytest.mark.parametrize("shape", SHAPES)
def test_sections_hold_the_units_of_the_whole(shape):
    text = SHAPES[shape][:9000]

    def units(*parts):
        read = (read_units(Decoded(text), lexicon("en"), Caption(), part) for part in parts)
        return [(u.start, u.end, u.column, u.terms) for each in read for u in each]

    parts, whole = sections(text), units(Section(0, len(text)))
    assert len(parts) > 5
    assert units(*parts) == whole


@pytest.mark.parametrize("shape", SHAPES)
def test_of_a_long_result_only_the_rows_in_question_are_read(score, monkeypatch, shape):
    text, read = SHAPES[shape], []

    def counting(*arguments):
        read.append(arguments[-1].end - arguments[-1].start)
        return read_units(*arguments)

    monkeypatch.setattr(sources, "read_units", counting)
    answers = [f"The total of ORD-1200 is ${total}." for total in ("220.50", "95.50", "7,000")]
    found = [score(answer, text).claims[0] for answer in answers]
    assert 0 < sum(read) / len(answers) < len(text) / 4
    assert [claim.faulty for claim in found[::2]] == [False, True]
    assert any("220.5" in text[place.start : place.end] for place in found[0].evidence)
    if shape in ("json", "markdown"):
        monkeypatch.setattr(sources, "WHOLE", len(text))
        whole = [score(answer, text).claims[0] for answer in answers]
        assert [claim.status for claim in found] == [claim.status for claim in whole]


def test_a_value_is_not_wrong_for_being_absent_from_the_rows_that_were_read(score):
    text = "\n".join(
        f"An order from Oslo was placed on 2025-{1 + n % 12:02}-{1 + n // 12:02} for ${n}7.40."
        for n in range(330)
    )
    (exact,) = score("An order from Oslo was placed on March 19, 2025.", text).claims
    assert exact.status == "supported"
    (other,) = score("An order from Oslo was placed for about $2,150.", text).claims
    assert not other.faulty


def test_a_sentence_is_read_under_its_heading_however_far_above(score):
    filler = "Members may use the hides and paths at any hour of daylight. " * 20
    text = "\n\n".join(f"## {name}\n{filler}\nThe yearly fee is ${fee}." for name, fee in PLANS)
    name, fee = PLANS[40]
    (right,) = score(f"The yearly fee of {name} is ${fee}.", text).claims
    assert right.status == "supported"
    (wrong,) = score(f"The yearly fee of {name} is $99.", text).claims
    assert wrong.reason == f"says $99; passage 1 says ${fee}"


def test_later_tiers_are_shown_the_passages_that_were_not_read(quick, exchange):
    analysis = quick.analyse(exchange(RETURNS, *NOISE, RETURNS))
    assert [tuple(each) for each in analysis.passages.values()] == [
        (text, "en") for text in (*NOISE, RETURNS)
    ]


def test_a_wrong_citation_is_found_among_many_passages(score):
    (finding,) = score("You can return shoes within 30 days [2].", *NOISE, RETURNS).findings
    assert finding.message == "cites passage 2 for what passage 101 says"


def test_an_answer_is_off_topic_among_many_passages():
    passages = [*NOISE * 2, RETURNS]
    assert off_topic("Which payment methods does the shop accept?", NOISE[4], passages)
    assert not off_topic("Which bird nests there?", "Wardens counted 35 eggs in 1955.", passages)


def test_echoes_are_found_alike_in_a_long_result():
    text = '{"town": "xOslo", "city": "Oslo", "query": "red shoes", "was": "red red shoes"}'
    arguments, lead = '{"city": "oslo", "query": "Red shoes"}', "Bored in Osloer parks. " * 200
    short = find_echoes(text, "list", arguments)
    assert [text[start:end] for start, end in short][:2] == ["Oslo", "red shoes"]
    shifted = [(start + len(lead), end + len(lead)) for start, end in short]
    assert list(find_echoes(lead + text, "list", arguments)) == shifted
