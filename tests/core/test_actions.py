"""A block does not hide an action that succeeded."""

import pytest

from tests.conversation.chat import called
from tests.core.doubles import PASSAGE, WRONG

DONE = '{"order_id": "A-1234", "status": "cancelled"}'
REPORT = "I've cancelled your order A-1234."


def conversation(result=DONE, tool="cancel_order"):
    asked = [{"role": "system", "content": PASSAGE}, "Cancel order A-1234."]
    return [*asked, *called(tool, '{"order_id": "A-1234"}', result)]


@pytest.mark.parametrize(
    ("result", "report"), [(DONE, REPORT), ('{"ok": true}', "Your order has been cancelled.")]
)
@pytest.mark.parametrize("order", ["{} {wrong}", "{wrong} {}", "- {wrong}\n- {}"])
def test_the_report_is_kept_in_a_check_and_in_a_stream(guard, result, report, order):
    answer, messages = order.format(report, wrong=WRONG), conversation(result)
    verdict = guard.check(messages=messages, answer=answer)
    assert verdict.text == f"{report}\n\n{guard.settings.fallback_text}"
    assert (verdict.action, verdict.served) == ("block", "partial")
    streamed = "".join(guard.stream(iter(f"{answer}\n\nAnything else?"), messages=messages))
    assert streamed.split() == verdict.text.split()


@pytest.mark.parametrize(
    ("messages", "answer"),
    [
        (conversation("Error: it has shipped"), f"{REPORT} {WRONG}"),
        (conversation(tool="get_order"), f"Order A-1234 is cancelled. {WRONG}"),
        (conversation(), f"I've cancelled your order A-9999. {WRONG}"),
        (conversation(), f"I've cancelled your order A-1234, and {WRONG.lower()} {WRONG}"),
        (conversation(), f'{{"done": "{REPORT}", "note": "{WRONG}"}}'),
    ],
)
def test_nothing_else_is(guard, messages, answer):
    assert guard.check(messages=messages, answer=answer).text == guard.settings.fallback_text


@pytest.mark.parametrize(
    ("messages", "report"),
    [
        (conversation(), "Ihre Bestellung A-1234 wurde storniert."),
        (
            conversation('{"reference": "BK-77", "time": "19:00"}', "book_table"),
            "Your table is booked for 19:00. Your reference is BK-77.",
        ),
    ],
)
def test_a_report_is_kept_in_another_language_and_with_its_details(guard, messages, report):
    verdict = guard.check(messages=messages, answer=f"{report} {WRONG}")
    assert verdict.text == f"{report}\n\n{guard.settings.fallback_text}"
