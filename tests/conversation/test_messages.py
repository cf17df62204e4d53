"""`messages=` on the guard's methods."""

import asyncio

import pytest

from rag_guard import InputError, Passage, ToolCall, Turn, read_messages
from rag_guard.check.limits import MAX_CONTEXT, MAX_PASSAGES
from rag_guard.check.request import Request
from rag_guard.testing import assert_grounded
from tests.conversation.chat import CHAT, QUESTION, RIGHT, WRONG, called


def test_a_chat_gives_the_question_the_history_and_the_passages_in_order():
    read = read_messages(CHAT)
    assert read.question == QUESTION
    assert read.history == (
        Turn(role="user", content="Hello"),
        Turn(role="assistant", content=WRONG),
    )
    call = ToolCall(name="search", arguments='{"query": "returns"}')
    assert read.passages == (
        Passage(text=RIGHT, origin="tool", call=call),
        Passage(text=CHAT[0]["content"], origin="system"),
        Passage(text="Hello", origin="user"),
        Passage(text=QUESTION, origin="user"),
    )


@pytest.mark.parametrize(("answer", "action"), [(RIGHT, "pass"), (WRONG, "block")])
def test_every_method_takes_messages(guard, answer, action):
    messages = [CHAT[0], *CHAT[3:]]

    async def streamed():
        stream = guard.astream([answer], messages=messages)
        _ = [piece async for piece in stream]
        return stream.verdict

    streams = [
        guard.stream([answer], messages=iter(messages)),
        guard.stream([answer], refresh=lambda: {"messages": messages}),
        guard.stream([answer], messages=iter(messages), refresh=lambda: {"tags": ["late"]}),
    ]
    assert ["".join(stream) == answer for stream in streams] == [action == "pass"] * 3
    verdicts = [
        guard.check(messages=messages, answer=answer),
        guard.submit(messages=messages, answer=answer).result(),
        asyncio.run(guard.acheck(messages=messages, answer=answer)),
        asyncio.run(streamed()),
        *(stream.verdict for stream in streams),
    ]
    assert {verdict.action for verdict in verdicts} == {action}
    for verdict in verdicts:
        record = guard.get(verdict.id)
        assert (record.question, record.contexts) == (QUESTION, read_messages(messages).passages)


def test_assert_grounded_takes_messages():
    assert_grounded(RIGHT, messages=CHAT)
    with pytest.raises(AssertionError, match="passage 1: Items can be returned within 21"):
        assert_grounded(WRONG, messages=CHAT[3:])


def test_the_system_prompt_supports_an_address(guard):
    answer = "Write to help@library.example for anything else."
    assert guard.check(messages=CHAT, answer=answer).grounding == "supported"


@pytest.mark.parametrize("again", [RIGHT, (RIGHT, ["Delivery is free."])])
def test_a_retry_is_checked_against_the_messages_too(guard, again):
    verdict = guard.check(
        messages=CHAT[3:], answer=WRONG, on_block="retry", regenerate=lambda: again
    )
    assert (verdict.served, verdict.text) == ("repaired", RIGHT)


def test_a_refresh_that_changes_nothing_adds_nothing():
    request = Request.parse(None, RIGHT, iter(["Free."]), {"history": iter(["Hi"])}, iter(CHAT))
    assert request.updated({}).updated({"messages": CHAT}).exchange == request.exchange
    later = request.updated({"messages": [*CHAT, {"role": "user", "content": "And sofas?"}]})
    assert later.exchange.question == "And sofas?"


@pytest.mark.parametrize("given", [{}, {"messages": [{"speaker": "me"}, 7, None]}])
def test_without_evidence_that_can_be_read_an_answer_is_unchecked(guard, given):
    assert guard.check(answer=RIGHT, **given).grounding == "unchecked"


@pytest.mark.parametrize("messages", ["Hello", b"Hello", 7, {"messages": CHAT}, CHAT[0]])
def test_a_wrong_type_is_named(guard, messages):
    with pytest.raises(InputError, match=f"list of messages, not a {type(messages).__name__}"):
        guard.check(messages=messages, answer=RIGHT)


def test_unknown_items_do_not_raise(guard):
    odd = [{"type": "hologram"}, 7, None, {"role": "assistant", "tool_calls": 7}, object()]
    assert guard.check(messages=[*odd, *CHAT], answer=RIGHT).grounding == "supported"
    call = {"type": "function_call", "call_id": "c1", "name": "search", "arguments": "{}"}
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot."}]}
    verdict = guard.check(contexts=[RIGHT], answer=RIGHT, history=[call, refused])
    assert guard.get(verdict.id).history == (Turn(role="assistant", content="I cannot."),)


def test_what_the_user_typed_is_no_retrieval(guard):
    verdict = guard.check(messages=[{"role": "user", "content": WRONG}], answer=WRONG)
    assert verdict.action != "pass"
    assert [finding.rule for finding in verdict.findings] == ["no_passages"]


@pytest.mark.parametrize(
    "source",
    [
        called("search", "{}", "Error: 503 Service Unavailable"),
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
    ],
)
def test_a_failed_call_or_an_image_is_not_nothing(guard, source):
    verdict = guard.check(messages=[QUESTION, *source], answer=RIGHT)
    assert "no_passages" not in [finding.rule for finding in verdict.findings]


@pytest.mark.parametrize(("count", "size"), [(MAX_PASSAGES + 5, 1), (30, MAX_CONTEXT // 25)])
def test_past_the_limits_the_oldest_of_the_users_messages_go(count, size):
    chatter = [{"role": "user", "content": f"{n} {'a' * size}"} for n in range(count)]
    request = Request.parse(None, WRONG, None, {}, [*chatter, *CHAT])
    texts = [passage.text for passage in request.exchange.contexts]
    assert request.checkable
    assert (texts[0], texts[-1]) == (RIGHT, QUESTION)
    assert chatter[0]["content"] not in texts
    assert chatter[-1]["content"] in texts


def test_a_mapping_is_a_row_unless_it_is_a_saved_passage():
    saved = read_messages(CHAT).passages
    assert read_messages([], contexts=[p.model_dump() for p in saved]).passages == saved
    for row in ({"text": "Beans", "origin": "Peru"}, {"text": "Ring us", "call": "555 0100"}):
        (passage,) = read_messages([], contexts=[row]).passages
        assert passage.origin == "document"
        assert all(value in passage.text for value in row.values())
