"""Failed calls, replaced results, and echoes of a call's arguments."""

import json

import pytest

from rag_guard import Passage, ToolCall, read_messages
from tests.conversation.chat import RIGHT, called


def call_of(result, tool="orders", **more):
    return read_messages(called(tool, "{}", result, **more)).passages[0].call


@pytest.mark.parametrize(
    "result",
    [
        '{"action":"cancel_order","order_id":"77812","ok":false,"error":"already_shipped"}',
        "{'success': False, 'message': 'Too late'}",
        '{"error": {"message": "Too late"}}',
        '{"status": "error", "message": "Too late"}',
        '{"status": "failed", "message": "Too late"}',
        '{"statusCode": 503, "body": "Later"}',
        '{"code": 404, "message": "No such order"}',
        '{"errors": [{"message": "Denied"}], "data": null}',
        {"ok": False},
        "Error: 503 Service Unavailable",
        "ERROR: the order has shipped",
        "Error: ValueError('no')\n Please fix your mistakes.",
        "Error invoking tool 'orders' with kwargs {} with error: " + "id is missing. " * 60,
        "Error fetching the order",
        "Tool error: the order has shipped",
        "An error occurred while cancelling.",
        "Failed to cancel the order.",
        "Cancellation failed: the order has shipped",
        "requests.exceptions.ConnectionError: refused",
        "HTTP 429 Too Many Requests",
        "502 Bad Gateway",
        "409 SLOT_TAKEN: choose another time",
        "AccessDenied: the role may not cancel orders",
        "permission denied for table orders",
        "(sqlite3.OperationalError) no such table: orders",
        'Traceback (most recent call last):\n  File "a.py", line 1\nKeyError: 7',
    ],
)
def test_a_result_that_is_a_failure(result):
    assert call_of(result).failed


@pytest.mark.parametrize(
    "result",
    [
        '{"ok": true, "error": null}',
        '{"error": "", "errors": [], "status": 200}',
        '{"mean": 4.2, "error": 0.3}',
        '{"payment": "p1", "status": "failed", "amount": 12}',
        '{"code": 404, "meaning": "The page is gone"}',
        '{"hits": [{"error": "disk full", "status": 500}]}',
        '{"data": {"price": 5}, "errors": [{"message": "No stock figure"}]}',
        "{not JSON",
        "Error codes\nE42 is a blocked drum.",
        "Error handling is described in chapter 4.",
        "Error 503 means that the service is down.",
        "Error: E42\nCause: a blocked drum.\nSolution: empty it.",
        "ValueError: raised when an argument is out of range.",
        "Error: E42. " + "Open the flap and clean the filter. " * 30,
        "ERROR: disk full\nERROR: disk still full",
        "0 failed",
        "Last error: none",
        "Standard error: 0.03",
        "Failed logins: 3",
        "404 orders were shipped.",
        "404 orders: all shipped",
        "No results.",
    ],
)
def test_a_result_that_is_no_failure(result):
    assert not call_of(result).failed


def test_a_log_search_may_find_one_error():
    assert not call_of("ERROR: disk full", "search_logs").failed
    assert call_of("Error: the index is away", "search_logs").failed


@pytest.mark.parametrize("flag", [{"status": "error"}, {"is_error": True}])
def test_a_call_that_is_marked_as_failed_supports_nothing(flag):
    (passage,) = read_messages(called("kb", "{}", RIGHT, **flag)).passages
    assert (passage.text, passage.evidence, passage.call.failed) == (RIGHT, "", True)


def replaced(tool, *results, arguments=('{"a": 1, "b": 2}', '{"b":2,"a":1}')):
    calls = (called(tool, arguments[n % 2], result) for n, result in enumerate(results))
    return [p.call.replaced for p in read_messages([m for c in calls for m in c]).passages]


@pytest.mark.parametrize("tool", ["get_balance", "balance", "getRefund", "refund_status"])
def test_a_later_result_replaces_an_earlier_one(tool):
    assert replaced(tool, "184.50", "0") == [True, False]


@pytest.mark.parametrize("tool", ["create_ticket", "sendEmail", "get_next_page", "roll_dice"])
def test_calls_that_each_do_something_do_not_replace_each_other(tool):
    assert replaced(tool, "4", "6") == [False, False]
    assert replaced(tool, "Error: busy", "6") == [True, False]


def test_what_else_is_not_replaced():
    assert replaced("balance", "184.50", "184.50") == [False, False]
    assert replaced("balance", "184.50", "Error: busy") == [False, False]
    assert replaced("balance", "184.50", "0", arguments=('{"a": 1}', '{"a": 2}')) == [False, False]
    assert replaced("ticket", '{"id": 1}', '{"id": 2}') == [False, False]
    unknown = [{"role": "tool", "name": "kb", "tool_call_id": n, "content": n} for n in "ab"]
    assert [passage.evidence for passage in read_messages(unknown).passages] == ["a", "b"]


def result(text, tool="save", **arguments):
    call = ToolCall(name=tool, arguments=json.dumps(arguments))
    return Passage(text=text, origin="tool", call=call)


NOTES = [
    "Refunds take 60 days",
    "60 days",
    'The "Pro" plan isn\'t free: it costs $60.',
    "Rückgabe in 60 Tagen möglich",
    "退货期限是60天。",
    "Two facts:\nrefunds take 60 days\ndelivery costs $60",
]
ECHOING = [
    lambda note: f"Saved note: {note}",
    lambda note: f"Saved '{note}' at noon.",
    lambda note: json.dumps({"ok": True, "note": note}),
    lambda note: json.dumps({"message": f'Saved "{note}" at noon.'}),
    lambda note: f"Updated todo list to {[{'content': note, 'status': 'pending'}]}",
    lambda note: f"<note>{note.lower()}</note>",
    lambda note: f"No results for {note}",
]


@pytest.mark.parametrize("note", NOTES)
@pytest.mark.parametrize("form", range(len(ECHOING)))
def test_free_text_that_comes_back_is_blanked(note, form):
    text = f"{RIGHT}\n{ECHOING[form](note)}\n{RIGHT}"
    arguments = {"query": note} if "No results" in text else {"todos": [{"content": note}]}
    passage = result(text, **arguments)
    assert len(passage.evidence) == len(text)
    assert "60" not in passage.evidence
    assert passage.evidence.count(RIGHT) == 2


@pytest.mark.parametrize(
    "text",
    [
        '{"query": "refunds within 60 days", "hits": []}',
        "0 results for 'Refunds within 60 days'.",
        'Your search "refunds within 60 days" did not match anything.',
        "No documents found for refunds within 60 days. Try other words.",
        "Query: refunds within 60 days\n1. Delivery",
    ],
)
def test_a_query_that_comes_back_is_blanked(text):
    assert "60" not in result(text, "search", query="refunds within 60 days").evidence


def test_an_echo_that_is_cut_short_is_blanked():
    note = "Refunds take 60 days from the delivery of the parcel"
    assert "60" not in result(f"Saved: {note[:35]}...", note=note).evidence


@pytest.mark.parametrize(
    "text",
    [
        "Members get free next day delivery.",
        "Free next day delivery is for members.",
        "Benefits: free next day delivery",
        'Tick "Free next day delivery" at the checkout.',
        '{"title": "Free next day delivery", "text": "Members get free next day delivery"}',
        "Free next day delivery\nMembers only.",
        "Found 1 result: members qualify for free next day delivery.",
    ],
)
def test_a_document_may_hold_the_search_words(text):
    passage = result(text, "kb", query="free next day delivery")
    assert (passage.echoes, passage.evidence) == ((), text)


def test_ids_names_and_numbers_are_echoes_but_stay():
    text = '{"id": "A-77812", "item": "Oak Desk 120", "amount": 50.00, "fee": 50.75, "stock": 5}'
    passage = result(text, "refund", id="A-77812", item="Oak Desk 120", amount=50, limit=5)
    assert [text[a:b] for a, b in passage.echoes] == ["A-77812", "Oak Desk 120", "50.00"]
    assert passage.evidence == text


def test_a_copy_has_its_own_echoes_and_none_are_saved():
    passage = result("Saved: refunds take 60 days", note="refunds take 60 days")
    assert passage.echoes == ((7, 27),)
    assert passage.model_copy(update={"text": RIGHT}).evidence == RIGHT
    again = Passage.model_validate_json(passage.model_dump_json())
    assert (again, hash(again)) == (passage, hash(passage))
