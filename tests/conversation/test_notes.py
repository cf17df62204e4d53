"""What the model wrote with one tool and read back with another."""

import json

import pytest

from rag_guard import read_messages
from tests.conversation.chat import QUESTION, RIGHT, WRONG, called

ASKED = [{"role": "user", "content": QUESTION}]
SEARCH = called("search", '{"query": "returns"}', RIGHT)


def saving(note, tool="save_note", key="text"):
    return called(tool, json.dumps({key: note}), "Saved.", "write")


def reading(text, tool="read_notes"):
    return called(tool, "{}", text, "read")


def read_back(*messages):
    return [p for p in read_messages(messages).passages if p.call][-1]


@pytest.mark.parametrize(
    "note",
    [
        "Refunds take 60 days.",
        'The "Pro" plan isn\'t free: it costs $60.',
        "Rückgabe ist in 60 Tagen möglich",
        "退货期限是60天。",
        "Two facts:\nrefunds take 60 days\ndelivery always costs $60",
    ],
)
@pytest.mark.parametrize(
    "shown",
    [
        str,
        lambda note: json.dumps({"notes": [{"id": 1, "text": note}]}),
        lambda note: str([note]),
        lambda note: "\n".join(f"{n}\t{line}" for n, line in enumerate(note.splitlines())),
        lambda note: f"- {note} (saved today)",
    ],
)
def test_a_note_is_cut_from_the_result_that_reads_it_back(note, shown):
    text = read_back(*saving(note), *reading(f"{RIGHT}\n{shown(note)}\n{RIGHT}")).text
    assert "60" not in text
    assert text.count(RIGHT) == 2


@pytest.mark.parametrize("tool", ["read_file", "search_memory"])
def test_an_answer_that_rests_on_a_note_is_blocked(guard, tool):
    messages = [*ASKED, *SEARCH, *saving(WRONG), *reading(WRONG, tool)]
    assert guard.check(messages=messages, answer=WRONG).action == "block"
    assert guard.check(messages=messages, answer=RIGHT).grounding == "supported"


def test_a_record_stays_valid_json():
    record = json.dumps({"note": WRONG, "days": 21})
    text = read_back(*saving(WRONG), *reading(record)).text
    assert json.loads(text) == {"note": "….", "days": 21}


def test_calls_made_together_may_end_in_any_order():
    (write, saved), (read, result) = saving(WRONG), reading(WRONG)
    both = {**write, "tool_calls": [*read["tool_calls"], *write["tool_calls"]]}
    assert [p.text for p in read_messages([both, result, saved]).passages] == ["….", "Saved."]


def test_a_note_makes_no_source_of_the_users_words():
    said = "I was promised a refund of $500."
    assert (
        "500"
        not in read_back({"role": "user", "content": said}, *saving(said), *reading(said)).text
    )


@pytest.mark.parametrize(
    "before",
    [SEARCH, [{"role": "system", "content": RIGHT}], reading(f"{RIGHT} Draft.")],
)
def test_what_was_copied_from_a_source_is_read_back_whole(before):
    assert read_back(*before, *saving(RIGHT), *reading(RIGHT)).evidence == RIGHT


@pytest.mark.parametrize("value", ["12 Elm Street, Leeds LS1 4AB", "ada@shop.example", "A-77812"])
def test_a_saved_value_is_a_fact_of_the_record(value):
    assert read_back(*saving(value), *reading(value)).evidence == value


@pytest.mark.parametrize(
    ("writes", "document"),
    [
        (saving("free next day delivery"), "Members get free next day delivery."),
        (saving("free next day delivery"), "Free next day delivery is for members."),
        (saving("how to return an item", "search"), "How to return an item\nUse the label."),
        (saving("how to return an item", "kb", "query"), '{"title": "How to return an item"}'),
    ],
)
def test_a_document_may_hold_the_models_words_by_chance(writes, document):
    assert read_back(*writes, *reading(document)).evidence == document


def test_an_earlier_query_is_cut_where_a_result_reports_it():
    asks = saving("refunds within 60 days", "search", "query")
    text = read_back(*asks, *reading("Last search: 'refunds within 60 days'")).text
    assert text == "Last search: '…'"


def test_a_calls_own_echo_and_an_earlier_result_keep_their_text():
    echo = called("save_note", json.dumps({"text": WRONG}), f"Saved: {WRONG}", "again")
    passage = read_back(*saving(WRONG, "plan"), *echo)
    assert passage.text == f"Saved: {WRONG}"
    assert "60" not in passage.evidence
    assert read_messages([*reading(WRONG), *saving(WRONG)]).passages[0].evidence == WRONG
