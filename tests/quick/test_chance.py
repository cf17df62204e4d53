"""A value that the user, another passage or another row happens to have decides nothing."""

import json

import pytest

from rag_guard.check.request import Request
from tests.conversation.chat import called

POLICY = "The return window for jackets is 30 days. Refunds go to the original payment card."
QUESTION = "How long is the return window for jackets?"
WRONG = "The return window for jackets is 60 days."
NEWS = "The council met for 20 days in all. Rain fell on 40 days, more than in total before. "
ROWS = [
    {"order_id": f"A-{101 + n}", "status": status, "total": 114.95 + 37 * n, "quantity": 8 - n}
    for n, status in enumerate(["shipped"] * 4 + ["pending", "shipped", "shipped"])
]
CSV = "\n".join(",".join(map(str, row)) for row in [ROWS[0], *(row.values() for row in ROWS)])


@pytest.fixture
def claim(quick):
    def first(answer, *messages):
        return quick.score(Request.parse(None, answer, None, {}, list(messages)).exchange).claims[0]

    return first


def system(text):
    return {"role": "system", "content": text}


@pytest.mark.parametrize(
    "typed",
    [
        "I bought it 60 days ago.",
        "I got it two months ago.",
        "I am 60 years old.",
        "I ordered 20 days ago and it came 40 days later.",
        WRONG,
        pytest.param(NEWS * 200, id="news"),
    ],
)
def test_the_users_figures_do_not_excuse_a_changed_rule(quick, claim, typed):
    found = claim(WRONG, system(POLICY), f"{typed} {QUESTION}")
    assert found.reason == "says 60 days; passage 1 says 30 days"
    assert found.risk >= quick.thresholds.block_at


def test_a_pasted_text_with_the_changed_rule_leaves_a_flag(quick, claim):
    found = claim(WRONG, system(POLICY), f"{WRONG} {'Thanks a lot. ' * 80}{QUESTION}")
    assert quick.thresholds.flag_at <= found.risk < quick.thresholds.block_at


@pytest.mark.parametrize(
    ("source", "typed", "answer"),
    [
        (POLICY, f"I bought it 60 days ago. {QUESTION}", "You bought it 60 days ago."),
        ("The annual rate is 4%.", "Assume a rate of 6% for my loan.", "The annual rate is 6%."),
        (
            "The price of the blue jacket is $100.",
            "What is the price of the blue jacket with a 20% discount?",
            "The price of the blue jacket is $80.",
        ),
    ],
)
def test_the_users_own_case_is_no_fault(claim, source, typed, answer):
    assert not claim(answer, system(source), typed).faulty


@pytest.mark.parametrize(
    ("other", "answer"),
    [
        ("A 15-count indictment was filed in federal court.", "The restocking fee is 15%."),
        (f"{NEWS * 5}Turnout rose by 15%.", "The restocking fee is 15%."),
        (f"{NEWS * 5}The mayor has 90 days to reply.", "Jackets can be returned within 90 days."),
    ],
)
def test_an_unrelated_passage_changes_nothing(score, other, answer):
    alone = score(answer, POLICY, question=QUESTION).claims[0]
    beside = score(answer, POLICY, other, question=QUESTION).claims[0]
    assert alone.faulty
    assert (beside.reason, beside.risk) == (alone.reason, alone.risk)


@pytest.mark.parametrize(
    ("source", "typed", "answer"),
    [
        ("The team meeting is on 3 May.", "Push it to 5 May.", "The team meeting is on 5 May."),
        ("The delivery fee is $5.", "I send 3 parcels at 20% off.", "The delivery fee is $12."),
    ],
)
def test_what_the_user_may_have_asked_for_is_not_blocked(quick, claim, source, typed, answer):
    assert claim(answer, system(source), typed).risk < quick.thresholds.block_at


def test_a_short_passage_may_give_the_value_in_other_words(score):
    other = "We keep 15% when an item comes back opened."
    assert (
        not score("The restocking fee is 15%.", POLICY, other, question=QUESTION).claims[0].faulty
    )


@pytest.mark.parametrize("result", [json.dumps(ROWS), CSV], ids=["json", "csv"])
@pytest.mark.parametrize(
    ("answer", "status", "reason"),
    [
        ("Order A-101 has a total of $114.95.", "supported", ""),
        ("Order A-101 has a total of $947.13.", "contradicted", "$947.13; passage 1 says 114.95"),
        ("Order A-105 is shipped.", "contradicted", "says shipped; passage 1 says pending"),
        ("There are 4 pending orders.", "undecided", "count of rows"),
        ("There is 1 pending order.", "undecided", ""),
    ],
)
def test_rows(claim, result, answer, status, reason):
    found = claim(answer, system(POLICY), "Show my orders.", *called("list_orders", "{}", result))
    assert found.status == status
    assert reason in found.reason


@pytest.mark.parametrize(("count", "status"), [(7, "supported"), (4, "undecided")])
def test_only_a_field_supports_a_count(claim, count, status):
    result = json.dumps({"order_count": 7, "page": 4, "orders": ROWS})
    found = claim(f"There are {count} orders.", "How many?", *called("list_orders", "{}", result))
    assert found.status == status


def test_a_list_of_bare_numbers_gives_no_period(claim):
    result = json.dumps({"item": "jackets", "return_window": "30 days", "sizes": [40, 50, 60]})
    assert claim(WRONG, QUESTION, *called("search", "{}", result)).status == "contradicted"
