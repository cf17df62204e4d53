"""Check an answer from the OpenAI SDK against the messages that the model was sent.

It needs OPENAI_API_KEY, and OPENAI_BASE_URL for a server other than OpenAI's.
"""

import json

from openai import OpenAI

from rag_guard import Guard

ORDERS = {"A-1042": {"status": "shipped", "total": "$84.50"}}
GET_ORDER = {
    "name": "get_order",
    "description": "Look up an order.",
    "parameters": {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]},
}

client = OpenAI()
messages = [
    {"role": "system", "content": "You answer for a shop. Refer people to help@shop.example."},
    {"role": "user", "content": "What is the total of order A-1042?"},
]
while True:
    completion = client.chat.completions.create(
        model="gpt-5.4-mini", messages=messages, tools=[{"type": "function", "function": GET_ORDER}]
    )
    reply = completion.choices[0].message
    if not reply.tool_calls:
        break
    messages.append(reply)
    for call in reply.tool_calls:
        id = json.loads(call.function.arguments)["id"]
        order = {"id": id, **ORDERS.get(id, {"error": "no such order"})}
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(order)})

with Guard() as guard:
    verdict = guard.check(messages=messages, answer=reply.content or reply.refusal)
print(verdict.text)
print(verdict.action, *verdict.reasons)
