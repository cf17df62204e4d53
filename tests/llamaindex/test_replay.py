"""The benchmark's agent gives the guard what the recorded conversation holds."""

import json

import pytest

from benchmarks.llamaindex_agent import replay
from tests.llamaindex.kit import BAD, GOOD, QUESTION, SHIPPING

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")


def calls(**queries):
    made = [
        {"id": id, "function": {"name": "search", "arguments": json.dumps({"query": query})}}
        for id, query in queries.items()
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


MESSAGES = [
    {"role": "system", "content": "You work for a lamp shop."},
    {"role": "assistant", "content": "Welcome!"},
    {"role": "user", "content": "Is the red lamp in stock?"},
    calls(a="stock"),
    {"role": "tool", "tool_call_id": "a", "content": "The warehouse is busy.", "status": "error"},
    {"role": "assistant", "content": "It costs 99 euros."},
    {"role": "user", "content": QUESTION},
    calls(b="refunds", c="shipping"),
    {"role": "tool", "tool_call_id": "b", "content": GOOD},
    {"role": "tool", "tool_call_id": "c", "content": SHIPPING},
]


@pytest.mark.parametrize(("answer", "action"), [(GOOD, "pass"), (BAD, "block")])
def test_a_replay_has_the_evidence_of_the_messages(guard, answer, action):
    played = guard.get(replay(guard, MESSAGES, answer).id)
    read = guard.get(guard.check(messages=MESSAGES, answer=answer).id)
    assert (played.action, played.question, played.history) == (action, QUESTION, read.history)
    assert set(played.contexts) == set(read.contexts)
    assert [p.call.failed for p in played.contexts if p.call] == [True, False, False]
