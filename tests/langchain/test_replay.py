"""The benchmark's agent is sent the conversation as it was recorded."""

from benchmarks.langchain_agent import replay
from rag_guard import read_messages
from tests.langchain.kit import BAD, GOOD, QUESTION


def calls(*ids):
    function = {"name": "search", "arguments": '{"query": "refunds"}'}
    made = [{"id": id, "type": "function", "function": function} for id in ids]
    return {"role": "assistant", "content": "", "tool_calls": made}


MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": QUESTION},
    calls("a", "b"),
    {"role": "tool", "tool_call_id": "a", "content": "Back in 60 seconds", "status": "error"},
    {"role": "tool", "tool_call_id": "b", "content": GOOD},
]


def test_the_agent_collects_what_the_reader_finds(guard):
    verdict = replay(guard, MESSAGES, GOOD)
    record = guard.get(verdict.id)
    assert (record.question, record.history, record.contexts) == read_messages(MESSAGES)
    assert (verdict.action, replay(guard, MESSAGES, BAD).action) == ("pass", "block")
