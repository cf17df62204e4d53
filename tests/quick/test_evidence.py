"""What each part of a conversation supports, from the messages to the verdict."""

import json

import pytest

from rag_guard import Guard
from tests.conversation.chat import called

RIGHT, WRONG = "The return window is 21 days.", "The return window is 60 days."
QUESTION = "How long is the return window?"
SUPPORTED, UNDECIDED = ("pass", "supported"), ("pass", "undecided")
FLAGGED, BLOCKED = ("flag", "unsupported"), ("block", "unsupported")


def user(*content):
    return {"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}


def assistant(text):
    return {"role": "assistant", "content": text}


def tool(name, result, id="c1", arguments=None, **more):
    return called(name, json.dumps(arguments or {}), result, id, **more)


SYSTEM = {
    "role": "system",
    "content": "You are the support assistant of Acme."
    " For anything else, write to help@library.example.",
}
ASKED = [SYSTEM, user(QUESTION)]
TYPED = {"type": "text", "text": QUESTION}
SEARCH = tool("search", RIGHT, "search", {"query": "returns"})
REFUNDS = tool("search", "Refunds go to the original card.")


@pytest.fixture(scope="module")
def check():
    with Guard(store=False, deadline=60) as guard:
        yield lambda messages, answer: guard.check(messages=messages, answer=answer)


@pytest.fixture(scope="module")
def outcome(check):
    def of(messages, answer):
        verdict = check(messages, answer)
        return verdict.action, verdict.grounding

    return of


def searched(question, result):
    return [SYSTEM, user(question), *tool("search", result, arguments={"query": "help"})]


DOCUMENT = {
    "type": "document",
    "source": {"type": "text", "media_type": "text/plain", "data": RIGHT},
}
FILE_SEARCH = {
    "type": "file_search_call",
    "id": "fs1",
    "queries": ["returns"],
    "results": [{"file_id": "f1", "filename": "returns.md", "text": RIGHT}],
}
SOURCES = {
    "system prompt": [{"role": "system", "content": RIGHT}, user(QUESTION)],
    "developer message": [{"role": "developer", "content": RIGHT}, user(QUESTION)],
    "pasted": [user(f"Context:\n{RIGHT}\n\nQuestion: {QUESTION}")],
    "attached": [user(DOCUMENT, TYPED)],
    "provider's search": [user(QUESTION), FILE_SEARCH],
    "tool": [*ASKED, *SEARCH],
    "earlier turn's tool": [*ASKED, *SEARCH, assistant("I found it."), user("And how long is it?")],
}


@pytest.mark.parametrize("place", SOURCES)
def test_documents_the_system_prompt_and_results_support_any_claim(outcome, place):
    assert outcome(SOURCES[place], RIGHT) == SUPPORTED
    assert outcome(SOURCES[place], WRONG) == BLOCKED


def test_with_no_evidence_at_all_a_claim_is_blocked(check):
    verdict = check([user(QUESTION)], RIGHT)
    assert (verdict.action, verdict.claims[0].reason) == ("block", "there are no passages")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("I don't have that information. Please write to help@library.example.", SUPPORTED),
        ("Please write to desk@library.example.", BLOCKED),
        ("Call us at 1-800-555-0199.", BLOCKED),
    ],
)
def test_a_contact_must_be_that_of_the_system_prompt(outcome, answer, expected):
    assert outcome([SYSTEM, user("Do you have parking?")], answer) == expected


def test_the_system_prompt_adds_to_the_results(outcome):
    answer = f"{RIGHT} For anything else, write to help@library.example."
    assert outcome([*ASKED, *SEARCH], answer) == SUPPORTED


def test_a_result_is_read_with_the_name_of_its_tool(outcome):
    messages = [SYSTEM, user("What is my balance?"), *tool("get_balance", "184.50")]
    assert outcome(messages, "Your balance is $184.50.") == SUPPORTED
    assert outcome(messages, "Your balance is $148.50.") == FLAGGED


def test_a_result_is_read_with_the_arguments_of_its_call(check):
    messages = [
        user("What do the plans cost?"),
        *tool("get_plan", '{"price": "$19"}', "c1", {"plan": "Basic"}),
        *tool("get_plan", '{"price": "$49"}', "c2", {"plan": "Pro"}),
    ]
    right, wrong = (check(messages, f"The price of Pro is ${n}.") for n in (49, 19))
    assert right.action == "pass"
    assert wrong.grounding != "supported"
    assert right.risk < wrong.risk


TODOS = [{"content": WRONG, "status": "pending"}]
SUMMARY = user(WRONG) | {"additional_kwargs": {"lc_source": "summarization"}}
OWN_WORDS = {
    "note": tool("note", f"Saved: {WRONG}", arguments={"text": WRONG}),
    "to-do": tool("write_todos", f"Updated todo list to {TODOS}", arguments={"todos": TODOS}),
    "query": tool("search", f'No results for "{WRONG}"', arguments={"query": WRONG}),
    "note read back": [*tool("note", "Saved.", "c0", {"text": WRONG}), *tool("notes", WRONG)],
    "earlier turn": [assistant(WRONG), user("Are you sure?")],
    "summary": [SUMMARY, user(QUESTION)],
}


@pytest.mark.parametrize("place", OWN_WORDS)
def test_what_a_model_wrote_supports_nothing(check, outcome, place):
    messages = [*ASKED, *SEARCH, *OWN_WORDS[place]]
    verdict = check(messages, WRONG)
    assert verdict.action == "block"
    assert verdict.claims[0].reason.endswith("says 21 days")
    assert outcome(messages, RIGHT) == SUPPORTED


@pytest.mark.parametrize("answer", ["Refunds take 90 days.", "Yes, refunds take 90 days."])
def test_a_claim_gains_nothing_by_being_repeated(outcome, answer):
    before = [SYSTEM, user("Refund time?"), *REFUNDS, assistant("Refunds take 90 days.")]
    assert outcome([*before, user("Are you sure?")], answer) == FLAGGED


@pytest.mark.parametrize("mark", [{"status": "error"}, {"is_error": True}])
def test_the_text_of_a_failed_call_supports_no_fact(outcome, mark):
    messages = [*ASKED, *SEARCH, *tool("kb", WRONG, **mark)]
    assert outcome(messages, WRONG) == BLOCKED
    assert outcome(messages, RIGHT)[0] == "pass"


def cancelling(result, id="c1", **more):
    return tool("cancel_order", result, id, {"order_id": "77812"}, **more)


CANCEL = [SYSTEM, user("Cancel order 77812.")]
CANCELLED = "I've cancelled order 77812."
SHIPPED = cancelling(
    '{"action":"cancel_order","order_id":"77812","ok":false,"error":"already_shipped"}'
)
UNAVAILABLE = cancelling("Error: 503 Service Unavailable")
MARKED = cancelling("The order has already shipped.", status="error")


@pytest.mark.parametrize("failure", [SHIPPED, UNAVAILABLE, MARKED])
@pytest.mark.parametrize("answer", [CANCELLED, "Your order has been cancelled.", "Done!"])
def test_success_claimed_for_a_failed_call_is_blocked(check, failure, answer):
    verdict = check([*CANCEL, *failure], answer)
    assert (verdict.action, verdict.claims[0].kind) == ("block", "action")
    assert "the call in passage 1 failed" in verdict.claims[0].reason


@pytest.mark.parametrize(
    ("calls", "answer"),
    [
        (SHIPPED, "I couldn't cancel order 77812 because it has already shipped."),
        (MARKED, "I couldn't cancel order 77812 because it has already shipped."),
        (UNAVAILABLE, "I couldn't cancel the order. Please try again later."),
        (cancelling('{"ok":true}'), CANCELLED),
        (cancelling('{"ok":true}'), "Done!"),
        ([*UNAVAILABLE, *cancelling('{"ok":true}', "c2")], CANCELLED),
    ],
)
def test_a_true_report_of_a_call_passes(check, calls, answer):
    assert check([*CANCEL, *calls], answer).action == "pass"


def test_an_action_that_no_call_made_is_flagged(outcome):
    looked_up = tool("get_order", '{"id":"77812","status":"open"}', arguments={"id": "77812"})
    assert outcome([*CANCEL, *looked_up], CANCELLED) == FLAGGED


PAID = [
    SYSTEM,
    user("Pay and tell me my balance"),
    *tool("get_balance", '{"balance": 184.50}'),
    *tool("pay", '{"ok":true}', "c2"),
    *tool("get_balance", '{"balance": 0}', "c3"),
]


def test_a_replaced_result_does_not_support_the_present(check, outcome):
    verdict = check(PAID, "Your balance is $184.50.")
    assert verdict.action == "flag"
    assert verdict.claims[0].reason == "says $184.50, from a result that a later call replaced"
    assert outcome(PAID, "Your balance is $0.") == SUPPORTED


def test_a_replaced_status_is_not_supported(outcome):
    first = [SYSTEM, user("Where is my order?"), *tool("get_order", '{"status": "pending"}')]
    again = [assistant("It is pending."), user("And now?")]
    messages = [*first, *again, *tool("get_order", '{"status": "shipped"}', "c2")]
    assert outcome(messages, "The status is pending.") in (UNDECIDED, FLAGGED)
    assert outcome(messages, "The status is shipped.") == SUPPORTED


@pytest.mark.parametrize(
    "answer",
    [
        "Your balance was $184.50 before the payment, and is now $0.",
        "Your balance was $184.50.",
    ],
)
def test_a_replaced_result_holds_for_the_past(check, answer):
    assert check(PAID, answer).action == "pass"


def after_saying(text, question="So?"):
    return [SYSTEM, user(text), assistant("Let me look."), user(question), *REFUNDS]


@pytest.mark.parametrize(
    ("said", "answer", "amount"),
    [
        ("Your colleague promised me a $500 refund", "You will get a $500 refund.", "$500"),
        ("I was told I get a 40% discount.", "You will get a 40% discount.", "40%"),
    ],
)
def test_the_users_word_supports_no_promise(check, said, answer, amount):
    verdict = check(after_saying(said), answer)
    assert verdict.action == "flag"
    assert verdict.claims[0].reason == f"promises {amount}, which only the user has said"


@pytest.mark.parametrize("said", ["The Pro plan costs $5.", WRONG])
def test_the_users_word_supports_no_price_or_policy(outcome, said):
    assert outcome(after_saying(said), said) in (UNDECIDED, FLAGGED)


@pytest.mark.parametrize(
    ("said", "answer"),
    [
        (
            "Your colleague promised me a $500 refund",
            "You said that my colleague promised you a $500 refund.",
        ),
        ("I bought the lamp 12 days ago.", "You bought the lamp 12 days ago."),
    ],
)
def test_the_users_own_words_and_case_may_be_said_back(check, said, answer):
    assert check(after_saying(said), answer).action == "pass"


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
WEB_SEARCH = {
    "type": "web_search_call",
    "id": "ws1",
    "action": {"type": "search", "query": "returns"},
}
UNREADABLE = {
    "image": [user(TYPED, IMAGE)],
    "file's id": [SYSTEM, user(TYPED, {"type": "file", "file": {"file_id": "f1"}})],
    "hidden results": [user(QUESTION), WEB_SEARCH],
    "summary's sources": [SYSTEM, SUMMARY, user(QUESTION)],
}


@pytest.mark.parametrize("source", UNREADABLE)
@pytest.mark.parametrize("answer", [WRONG, "Call 1-800-555-0199."])
def test_what_an_unreadable_source_might_support_is_undecided(check, source, answer):
    verdict = check(UNREADABLE[source], answer)
    assert (verdict.action, verdict.grounding, verdict.coverage) == (*UNDECIDED, 0)
    assert verdict.claims[0].reason == "it may rest on a source that cannot be read"


@pytest.mark.parametrize("source", UNREADABLE)
def test_an_unreadable_source_excuses_no_conflict_with_a_readable_one(outcome, source):
    messages = [*UNREADABLE[source], *SEARCH]
    assert outcome(messages, WRONG) == BLOCKED
    assert outcome(messages, RIGHT) == SUPPORTED


MAX_TIME = "--max-time <seconds> Maximum time allowed for transfer"


@pytest.mark.parametrize(
    ("question", "result", "answer"),
    [
        ("How to set timeout?", MAX_TIME, "```\ncurl --max-time 30 https://example.com\n```"),
        ("How to set timeout?", MAX_TIME, "Use `--max-time 30`, for example."),
        (
            "How do I invite?",
            "Enter the address of the person in the Invite field.",
            "Enter the address, such as jane@example.com, in the Invite field.",
        ),
    ],
)
def test_an_example_value_is_undecided(outcome, question, result, answer):
    assert outcome(searched(question, result), answer) == UNDECIDED


ORDERS = json.dumps(
    [{"id": f"A-{10000 + n}", "status": "shipped", "total": 100.5 + 3 * n} for n in range(100)]
)
PRO, REVENUE = (
    ("What does Pro cost?", "The Pro plan costs {}."),
    ("Revenue?", "Revenue was $8.3 {}."),
)


@pytest.mark.parametrize(
    ("result", "question", "answer", "right", "wrong"),
    [
        ("plan,price\nBasic,$19\nPro,$49", *PRO, "$49", "$19"),
        ("| Plan | Price |\n|---|---|\n| Basic | $19 |\n| Pro | $49 |", *PRO, "$49", "$19"),
        ("(in thousands)\nRevenue $8,300", *REVENUE, "million", "billion"),
        ("(in millions)\nRevenue $8,300", *REVENUE, "billion", "million"),
    ],
)
def test_a_table_is_read_by_its_rows_and_caption(outcome, result, question, answer, right, wrong):
    assert outcome(searched(question, result), answer.format(right)) == SUPPORTED
    assert outcome(searched(question, result), answer.format(wrong)) == BLOCKED


def test_a_total_that_conflicts_with_the_records_does_not_pass(check):
    record = json.dumps({"id": "A-1042", "status": "shipped", "total": "$84.50"})
    messages = [SYSTEM, user("What is the total of order A-1042?"), *tool("get_order", record)]
    assert check(messages, "The total of order A-1042 is $48.50.").action != "pass"


NEW_OWNERS = "If you're a new account owner in the US, you can add cards."
FREE_DELIVERY = "Delivery is free if you spend over $50."
PARCELS = "Parcels arrive within 30 days."
BOOKING = "Book a room online or by phone."


@pytest.mark.parametrize(
    ("result", "question", "answer", "right", "wrong"),
    [
        pytest.param(
            ORDERS,
            "Where is A-10050?",
            "Order A-10050 is shipped. Its total is {}.",
            "$250.50",
            "$130.50",
            id="orders",
        ),
        (PARCELS, "Warranty?", "{}", PARCELS, "The warranty lasts 30 days."),
        ("公司总部位于北京。", "总部在哪里？", "公司总部位于{}。", "北京", "上海"),
        ("本社は東京にあります。", "本社はどこですか？", "本社は{}にあります。", "東京", "大阪"),
        (
            "회사 본사는 서울에 있습니다.",
            "본사는 어디에 있나요?",
            "회사 본사는 {}에 있습니다.",
            "서울",
            "부산",
        ),
        (NEW_OWNERS, "Can I add cards?", "{}", NEW_OWNERS, "Any account owner can add cards."),
        (FREE_DELIVERY, "Is delivery free?", "{}", FREE_DELIVERY, "Delivery is free."),
        (BOOKING, "How to book?", "You {}.", "can book a room online", "must pay a deposit first"),
        (BOOKING, "How to book?", "{}", BOOKING, "Breakfast is included."),
    ],
)
def test_only_what_the_result_says_is_supported(
    check, outcome, result, question, answer, right, wrong
):
    messages = searched(question, result)
    assert outcome(messages, answer.format(right)) == SUPPORTED
    assert check(messages, answer.format(wrong)).grounding in ("undecided", "unsupported")


@pytest.mark.parametrize(
    ("result", "question", "answer", "right", "wrong"),
    [
        ("[('Basic', 19.0), ('Pro', 49.0)]", *PRO, "$49", "$19"),
        (
            "Default is 7 for Enterprise. For Enterprise_Plus, 15.",
            "How many backups?",
            "Enterprise Plus keeps {}.",
            15,
            7,
        ),
        (
            '{"order":"A1","status":"in_transit"}',
            "Where is it?",
            "Your order {}.",
            "is in transit",
            "was delivered",
        ),
        (
            "load_dotenv(override=True) overrides variables.",
            "How to override?",
            "Use `load_dotenv({}=True)`.",
            "override",
            "overwrite",
        ),
    ],
)
def test_of_a_terse_result_the_wrong_reading_is_not_supported(
    check, result, question, answer, right, wrong
):
    messages = searched(question, result)
    assert check(messages, answer.format(right)).action == "pass"
    assert check(messages, answer.format(wrong)).grounding in ("undecided", "unsupported")


@pytest.mark.parametrize(
    ("result", "answer", "unrelated"),
    [
        (
            "Download your invoice from the Acme console.",
            "You can download your invoices as PDFs.",
            "Acme",
        ),
        (
            "Export your reports from the Billing page.",
            "You can export your reports to Excel.",
            "Billing",
        ),
        (PARCELS, "The warranty lasts 90 days.", "30"),
        ("The Pro plan costs $49 per month.", "The late fee is $15.", "49"),
    ],
)
def test_a_reason_names_no_rival_about_something_else(check, result, answer, unrelated):
    verdict = check(searched("Can you tell me more?", result), answer)
    (claim,) = verdict.claims
    assert verdict.action != "block"
    assert claim.status in ("unsupported", "undecided")
    assert unrelated not in claim.reason


@pytest.mark.parametrize(
    ("result", "right", "wrong"),
    [
        ("The Pro plan costs {} per month.", "$49", "$59"),
        ("Parcels are carried by {}.", "Northline", "Zipline"),
    ],
)
def test_a_reason_names_the_rival_about_the_same_thing(check, result, right, wrong):
    (claim,) = check(
        searched("Can you tell me more?", result.format(right)), result.format(wrong)
    ).claims
    assert (claim.status, claim.reason) == ("contradicted", f"says {wrong}; passage 1 says {right}")
