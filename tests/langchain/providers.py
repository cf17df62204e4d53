"""OpenAI's and Anthropic's APIs on loopback. Every reply is validated by the SDK's own types."""

import json
import re
from http.server import BaseHTTPRequestHandler
from uuid import uuid4

from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

MODEL = "small-2026"
_UNWRITTEN = {
    "message": {"content": []},
    "reasoning": {"summary": []},
    "function_call": {"arguments": ""},
}


def tokens(text):
    return re.findall(".{1,3}", text, re.DOTALL)


def completion(message):
    about = {"id": f"chatcmpl-{uuid4().hex}", "model": MODEL, "created": 1}
    usage = {"prompt_tokens": 21, "completion_tokens": 8, "total_tokens": 29}
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "stop"}
    deltas = [{"role": "assistant", "content": ""}]
    texts = {key: text for key, text in message.items() if key != "tool_calls"}
    deltas += [{key: token} for key, text in texts.items() for token in tokens(text)]
    for index, call in enumerate(message.get("tool_calls", ())):
        choice["finish_reason"], function = "tool_calls", call["function"]
        parts = [{**call, "function": {**function, "arguments": ""}}]
        parts += [{"function": {"arguments": token}} for token in tokens(function["arguments"])]
        deltas += [{"tool_calls": [{"index": index, **part}]} for part in parts]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    end = choice["finish_reason"]
    events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": end}]})
    events.append({"choices": [], "usage": usage})
    whole = {**about, "object": "chat.completion", "choices": [choice], "usage": usage}
    return whole, [{**about, "object": "chat.completion.chunk", **event} for event in events]


def item(*parts, id="msg_1"):
    about = {"type": "message", "id": id, "role": "assistant", "status": "completed"}
    return {**about, "content": list(parts)}


def said(text, *annotations, id="msg_1"):
    return item({"type": "output_text", "text": text, "annotations": list(annotations)}, id=id)


def response(items):
    whole = {"id": f"resp_{uuid4().hex}", "object": "response", "created_at": 1, "model": MODEL}
    whole |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "output": []}
    events = [{"type": "response.created", "response": {**whole, "status": "in_progress"}}]
    for index, item in enumerate(items):
        place = {"output_index": index}
        empty = {**item, **_UNWRITTEN.get(item["type"], {})}
        events.append({"type": "response.output_item.added", "item": empty, **place})
        for number, part in enumerate(item.get("summary", ())):
            at = {**place, "item_id": item["id"], "summary_index": number}
            kind, blank = "response.reasoning_summary", {**part, "text": ""}
            events.append({"type": f"{kind}_part.added", "part": blank, **at})
            events += [
                {"type": f"{kind}_text.delta", "delta": t, **at} for t in tokens(part["text"])
            ]
        if item["type"] == "function_call":
            kind, at = "response.function_call_arguments.delta", {**place, "item_id": item["id"]}
            events += [{"type": kind, "delta": t, **at} for t in tokens(item["arguments"])]
        for number, part in enumerate(item["content"] if item["type"] == "message" else ()):
            at = {**place, "item_id": item["id"], "content_index": number}
            kind = f"response.{part['type']}"
            key, more = ("text", {"logprobs": []}) if "text" in part else ("refusal", {})
            events += [
                {"type": f"{kind}.delta", "delta": t, **at, **more} for t in tokens(part[key])
            ]
            for count, note in enumerate(part.get("annotations", ())):
                added = {"annotation": note, "annotation_index": count}
                events.append({"type": f"{kind}.annotation.added", **added, **at})
            events.append({"type": f"{kind}.done", key: part[key], **at, **more})
        events.append({"type": "response.output_item.done", "item": item, **place})
    whole = {**whole, "output": items, "status": "completed"}
    events.append({"type": "response.completed", "response": whole})
    return whole, [{**event, "sequence_number": n} for n, event in enumerate(events)]


def message(blocks):
    whole = {
        "id": f"msg_{uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": [],
    }
    whole["usage"] = {"input_tokens": 21, "output_tokens": 8}
    events = [{"type": "message_start", "message": whole}]
    for index, block in enumerate(blocks):
        start, deltas = block, []
        if block["type"] == "text":
            start = {"type": "text", "text": ""}
            deltas = [
                {"type": "citations_delta", "citation": c} for c in block.get("citations", ())
            ]
            deltas += [{"type": "text_delta", "text": token} for token in tokens(block["text"])]
        elif block["type"] == "thinking":
            start = {"type": "thinking", "thinking": "", "signature": ""}
            deltas = [{"type": "thinking_delta", "thinking": t} for t in tokens(block["thinking"])]
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        elif "input" in block:
            start, parts = {**block, "input": {}}, tokens(json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in parts]
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    kinds = {block["type"] for block in blocks}
    # Anthropic's refusal is a stop reason, with no content.
    end = {"stop_reason": "tool_use" if "tool_use" in kinds else "end_turn" if kinds else "refusal"}
    events.append({"type": "message_delta", "delta": end, "usage": {"output_tokens": 8}})
    return {**whole, **end, "content": blocks}, [*events, {"type": "message_stop"}]


_APIS = {
    "/v1/chat/completions": (completion, ChatCompletion, TypeAdapter(ChatCompletionChunk)),
    "/v1/responses": (response, Response, TypeAdapter(ResponseStreamEvent)),
    "/v1/messages": (message, Message, TypeAdapter(RawMessageStreamEvent)),
}


class Provider(BaseHTTPRequestHandler):
    """Gives the server's `replies` in turn, and then the last one again.

    A stream pauses before an exclamation mark until `go_on` is set.
    """

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        replies, requests = self.server.replies, self.server.requests
        build, whole_type, event_type = _APIS[self.path.partition("?")[0]]
        whole, events = build(replies[min(len(requests), len(replies) - 1)])
        requests.append(request)
        whole_type.model_validate(whole)
        body, kind = json.dumps(whole), "application/json"
        if request.get("stream"):
            body, kind = "", "text/event-stream"
            for event in events:
                event_type.validate_python(event)
                body += f"event: {event['type']}\n" if "type" in event else ""
                body += f"data: {json.dumps(event)}\n\n"
            body += "data: [DONE]\n\n" if build is completion else ""
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        start, mark, rest = body.partition("!" if request.get("stream") else "\0")
        self.wfile.write(start.encode())
        if mark and not self.server.go_on.wait(20):
            self.server.gave_up = True
        self.wfile.write((mark + rest).encode())

    def log_message(self, *_):
        pass
