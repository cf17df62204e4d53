"""One conversation, and a way to write others."""

RIGHT, WRONG = "Items can be returned within 21 days.", "Items can be returned within 60 days."
QUESTION = "Within how many days can items be returned?"


def called(name, arguments, result, id="c1", **more):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": result, **more},
    ]


CHAT = [
    {"role": "system", "content": "Write to help@library.example for anything else."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": WRONG},
    {"role": "user", "content": QUESTION},
    *called("search", '{"query": "returns"}', RIGHT),
]
