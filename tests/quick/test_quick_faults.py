"""Each kind of fault, beside the good answer that it is one change away from."""

import pytest

PLANS = "| Plan | Price | Seats |\n|---|---|---|\n| Basic | $10 | 2 |\n| Pro | $25 | 9 |"
CSV = "plan,price,seats\nBasic,$10,2\nPro,$25,9"
SHOP = str(
    {
        "name": "Fig & Fennel",
        "hours": {"Monday": "9:0-17:0", "Tuesday": "9:0-17:0", "Wednesday": "9:0-21:30"},
        "attributes": {"OutdoorSeating": True, "Reservations": False, "Music": None},
    }
)

# A passage, an answer with a gap, and a right and a wrong way to fill it.
CASES = [
    ("The grant is $1,200 per family.", "The grant is {} per family.", "$1.2k", "$1.3k"),
    ("The fee is five percent of the price.", "The fee is {} of the price.", "5%", "15%"),
    ("Delivery takes 2 weeks.", "Delivery takes {}.", "14 days", "2 months"),
    ("The film lasts 105 minutes.", "The film lasts {}.", "1 hour and 45 minutes", "2 hours"),
    ("The sale ends on 2026-03-11.", "The sale ends on {}.", "March 11, 2026", "11 May 2026"),
    ("The desk closes at 17:30.", "The desk closes at {}.", "5:30 pm", "5:30 am"),
    ("The town has 48,730 residents.", "The town has about {} residents.", "49,000", "70,000"),
    ("Adults pay $18. Students pay $9.", "Students pay {}.", "$9", "$18"),
    ("Write to care@example.com.", "Write to {}.", "care@example.com", "help@example.com"),
    ("Call (617) 555-0143 for help.", "Call {} for help.", "617-555-0143", "617-555-0199"),
    ("See https://example.com/returns.", "See {}.", "example.com/returns", "example.com/refunds"),
    ("Set `MAX_RETRIES` to retry.", "Set {} to retry.", "MAX_RETRIES", "RETRY_LIMIT"),
    ("The bridge was designed by Ada Verne.", "{} designed the bridge.", "Ada Verne", "Tom Hale"),
    (
        "Parcels are carried by Northline. Invoices come from Ledgerly.",
        "Parcels are carried by {}.",
        "Northline",
        "Ledgerly",
    ),
    ("Gift cards are not refundable.", "Gift cards {} refundable.", "aren't", "are"),
    ("Items can be returned within 30 days.", "Items {} be returned.", "can", "cannot"),
    ("Visitors may bring their own lunch.", "Visitors {} bring their own lunch.", "can", "must"),
    ("Take the tablet before meals.", "Take the tablet {} meals.", "prior to", "after"),
    ("Bring a passport and a photo.", "Bring a passport {} a photo.", "and", "or"),
    ("Orders must be at least $50.", "Orders must be {}.", "$50 or more", "at most $50"),
    ("Parking costs $30 per month.", "Parking costs $30 {}.", "monthly", "per week"),
    (PLANS, "The Pro plan costs {}.", "$25", "$10"),
    (CSV, "The Pro plan costs {}.", "$25", "$10"),
    (SHOP, "Fig & Fennel {} reservations.", "does not take", "takes"),
    (SHOP, "Fig & Fennel has {}.", "outdoor seating", "live music"),
    ("Der Kurs kostet 1.200 Euro im Jahr.", "Der Kurs kostet {} im Jahr.", "1200 €", "1.500 €"),
    ("El envío tarda catorce días.", "El envío tarda {}.", "2 semanas", "2 meses"),
    ("Les animaux ne sont pas admis.", "Les animaux {} admis.", "ne sont pas", "sont"),
    ("退货期限是三十天。", "退货期限是{}。", "30天", "60天"),
    ("送料は1万2000円です。", "送料は{}です。", "12,000円", "13,000円"),
    ("Доставка занимает пять дней.", "Доставка занимает {}.", "5 дней", "5 недель"),
    ("تستغرق عملية الشحن ٥ أيام.", "تستغرق عملية الشحن {}.", "خمسة أيام", "9 أيام"),
    ("डिलीवरी में सात दिन लगते हैं।", "डिलीवरी में {} लगते हैं।", "7 दिन", "10 दिन"),
]


@pytest.mark.parametrize(("passage", "answer", "right", "wrong"), CASES)
def test_the_right_answer_passes_and_the_wrong_one_does_not(score, passage, answer, right, wrong):
    assert score(answer.format(right), passage).grounding == "supported"
    (claim,) = score(answer.format(wrong), passage).claims
    assert claim.faulty
    assert claim.reason


@pytest.mark.parametrize(
    ("passage", "question", "answer", "right", "wrong"),
    [
        (
            "A ticket costs $12.",
            "What do three tickets cost?",
            "Three tickets cost {}.",
            "$36",
            "$38",
        ),
        (
            "Shoes cost $40 and socks cost $6.",
            "",
            "Shoes and socks cost {} together.",
            "$46",
            "$49",
        ),
        (
            "The north trail is unsafe in winter.",
            "",
            "The north trail is {} in winter.",
            "not safe",
            "safe",
        ),
    ],
)
def test_a_right_answer_that_is_derived_is_undecided(
    score, passage, question, answer, right, wrong
):
    assert score(answer.format(right), passage, question=question).grounding == "undecided"
    assert score(answer.format(wrong), passage, question=question).grounding == "unsupported"


def test_a_range_of_days_is_held_against_each_days_hours(score):
    answer = "Fig & Fennel is open from 9 am to 5 pm, Monday to {}."
    right, wrong = (score(answer.format(day), SHOP) for day in ("Tuesday", "Wednesday"))
    assert (right.grounding, wrong.grounding) == ("undecided", "undecided")
    assert right.risk < 0.1 < 0.4 < wrong.risk


def test_an_invented_sentence_is_the_only_fault(score):
    passage = "Returns are accepted within 30 days."
    claims = score(f"{passage} A courier collects bulky furniture from your home.", passage).claims
    assert [claim.status for claim in claims] == ["supported", "unsupported"]


def test_words_that_merely_occur_in_the_context_are_no_support(score):
    passages = (
        "Members earn points on each order. Points expire after a year.",
        "Our courier delivers on weekdays. Furniture is delivered in flat boxes.",
        "Gift cards are sold in every store. Repairs are free under warranty.",
    )
    assert (
        score("Members get free furniture repairs in store.", *passages).grounding == "unsupported"
    )


def test_the_users_own_values_may_be_echoed(score):
    passage = "Items can be returned within 30 days."
    answer = "You bought the item 12 days ago, so it can be returned."
    assert score(answer, passage, question="I bought it 12 days ago.").grounding == "undecided"
    assert score(answer, passage, history=["I bought it 12 days ago."]).grounding == "undecided"
    assert score(answer, passage).grounding == "unsupported"


@pytest.mark.parametrize(
    ("answer", "grounding"),
    [
        ("Yes.", "unsupported"),
        ("Yes, the return window is 60 days.", "unsupported"),
        ("No, the return window is 30 days, not 60 days.", "undecided"),
        ("No, the return window is 30 days.", "supported"),
    ],
)
def test_a_false_premise_is_no_support(score, answer, grounding):
    question = "Is the return window 60 days?"
    assert score(answer, "The return window is 30 days.", question=question).grounding == grounding
