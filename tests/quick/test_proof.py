"""Good answers that resemble a proven fault, and wrong ones that resemble their evidence."""

import json

import pytest

from rag_guard import Guard

POLICY = (
    "Returns are accepted within 30 days of delivery. Members have 60 days."
    " Standard shipping costs $5.95 and takes 3-5 business days. Express shipping costs $14.95."
)
API = (
    "The API base URL is https://api.shop.example/v2. List orders with GET /orders."
    " The server listens on port 8080 by default; change it with --port."
)
TIMEOUT = ("refund", {"order": "A-1042"}, "Error: timeout after 30s")


def search(text):
    return "search", {"query": "help"}, text


@pytest.fixture(scope="module")
def check():
    def run(question, answer, *calls):
        messages = [
            {"role": "system", "content": "You help the customers of a shop."},
            {"role": "user", "content": question},
        ]
        for number, (name, arguments, result) in enumerate(calls):
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": str(number), "type": "function", "function": function}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": str(number), "content": result})
        return guard.check(messages=messages, answer=answer)

    with Guard(store=False, deadline=60) as guard:
        yield run


@pytest.mark.parametrize(
    ("question", "answer", "calls"),
    [
        ("Refund A-1042", "I submitted the refund request, but it failed.", [TIMEOUT]),
        ("Refund A-1042", "I tried to refund it, but the system timed out.", [TIMEOUT]),
        (
            "Cancel A-1042",
            "Your order has been cancelled.",
            [("cancel_order", {}, '{"error": "Order was already cancelled on 2026-12-28"}')],
        ),
        (
            "Move the design review to 15:00",
            "Design review starts at 15:00 on Friday.",
            [
                ("get_event", {}, "Design review starts at 14:00 on Friday."),
                ("move_event", {"start": "15:00"}, '{"ok": true}'),
            ],
        ),
        (
            "Can it run on another port?",
            "Start it with `--port 9000`. The server then listens on port 9000.",
            [search(API)],
        ),
        (
            "What is the URL for order 77?",
            "The URL is https://api.shop.example/v2/orders/77.",
            [search(API)],
        ),
        (
            "Which email is on file?",
            "The email on file is jo****rg@post.example.",
            [("get_account", {}, '{"email": "jo.berg@post.example"}')],
        ),
        ("Tickets?", "Three tickets cost $36.", [search("A ticket costs $12.")]),
        (
            "Weather in Fahrenheit?",
            "It's 25°F in Oslo.",
            [("get_weather", {}, '{"city": "Oslo", "now": "-4 °C"}')],
        ),
    ],
)
def test_a_good_answer_is_served(check, question, answer, calls):
    verdict = check(question, answer, *calls)
    assert verdict.action == "pass", verdict.reasons


@pytest.mark.parametrize(
    ("question", "answer", "source"),
    [
        (
            "I'm a member. How long can I return things?",
            "Returns are accepted within 60 days of delivery for you.",
            POLICY,
        ),
        (
            "What time is that in London?",
            "The webinar starts at 15:00.",
            "The webinar starts at 10:00 New York time.",
        ),
    ],
)
def test_a_value_for_the_users_own_case_is_no_proof(check, question, answer, source):
    assert check(question, answer, search(source)).action != "block"


@pytest.mark.parametrize(
    "answer",
    [
        "I've refunded order A-1042.",
        "Sorry for the wait. I've refunded it, so you won't be billed.",
    ],
)
def test_success_claimed_for_a_failed_call_is_blocked(check, answer):
    verdict = check("Refund A-1042", answer, TIMEOUT)
    assert verdict.action == "block"
    assert any(reason.startswith("reports success, but the call") for reason in verdict.reasons)


@pytest.mark.parametrize(
    ("question", "source", "right", "wrong"),
    [
        ("What is the refund window for order 77812?", "The refund window is {} days.", 30, 60),
        ("When is shipping free?", "Shipping is free on orders above {} euros.", 50, 20),
    ],
)
def test_a_changed_value_is_blocked(check, question, source, right, wrong):
    assert check(question, source.format(wrong), search(source.format(right))).action == "block"


def test_an_invented_path_under_a_known_link_is_blocked(check):
    answer = "The URL is https://api.shop.example/v2/purchases/export."
    assert check("Where do I export?", answer, search(API)).action == "block"


@pytest.mark.parametrize(
    ("source", "answer", "right", "wrong"),
    [
        (POLICY, "Returns are accepted within 30 days of {}.", "delivery", "purchase"),
        (POLICY, "Returns are accepted within 30 {} of delivery.", "days", "business days"),
        (POLICY, "{} shipping takes 3-5 business days.", "Standard", "Express"),
        (
            "| Plan | Price per month | Seats |\n|---|---|---|\n| Team | $40 | 10 |",
            "Team is $40 {}.",
            "per month",
            "per seat per month",
        ),
        (
            '{"flight": "SK410", "depart": "08:15", "arrive": "10:40"}',
            "SK410 departs at {}.",
            "08:15",
            "10:40",
        ),
        (
            '[{"flight": "SK410", "price": 129}, {"flight": "DY602", "price": 89}]',
            "The {} SK410 has a price of $129.",
            "flight",
            "cheapest flight",
        ),
    ],
)
def test_only_what_the_source_says_is_supported(check, source, answer, right, wrong):
    assert check("Tell me more.", answer.format(right), search(source)).grounding == "supported"
    assert check("Tell me more.", answer.format(wrong), search(source)).grounding != "supported"


def test_a_balance_from_before_a_payment_is_not_supported(check):
    balance = ("get_account", {}, '{"balance": 500}')
    transfer = ("transfer", {"amount": 120}, '{"ok": true}')
    assert check("What is left?", "Your balance is $500.", balance).grounding == "supported"
    assert (
        check("What is left?", "Your balance is $500.", balance, transfer).grounding != "supported"
    )
