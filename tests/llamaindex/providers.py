"""OpenAI's and Anthropic's APIs on loopback: reasoning, then text, then a call, as they send them.

Every reply is validated by the SDK's own types.
"""

import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from anthropic.types import Message, RawMessageStreamEvent
from llama_index.llms.anthropic import Anthropic
from llama_index.llms.openai import OpenAI, OpenAIResponses
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

ARGUMENTS = {"input": "Refunds?"}
LAST_WORD = "unused."
"""With `Server.resume`, a stream waits before it sends this."""
SEARCHING = "Let me search. One moment please. "


@dataclass
class Says:
    thinking: str
    text: str = ""
    calls: str = ""
    """The name of a tool."""
    found: str = ""
    """What the provider's own search finds, after the model has said `SEARCHING`."""


def tokens(text):
    return re.findall(r"\s*\S+", text)


def completion(says):
    about = {"id": "chatcmpl-1", "model": "small", "created": 1}
    # OpenAI sends no reasoning here; vLLM and DeepSeek do.
    message = {"role": "assistant", "reasoning_content": says.thinking, "content": says.text}
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{key: t} for key in ("reasoning_content", "content") for t in tokens(message[key])]
    if says.calls:
        call = {"id": "call_1", "type": "function"}
        function = {"name": says.calls, "arguments": json.dumps(ARGUMENTS)}
        message["tool_calls"] = [{**call, "function": function}]
        parts = [{**call, "function": {**function, "arguments": ""}}]
        parts += [{"function": {"arguments": t}} for t in tokens(function["arguments"])]
        deltas += [{"tool_calls": [{"index": 0, **part}]} for part in parts]
    end = {"index": 0, "finish_reason": "tool_calls" if says.calls else "stop"}
    choices = [*({"index": 0, "delta": delta} for delta in deltas), {**end, "delta": {}}]
    whole = {**about, "object": "chat.completion", "choices": [{**end, "message": message}]}
    return whole, [{**about, "object": "chat.completion.chunk", "choices": [c]} for c in choices]


def response(says):
    whole = {"id": "resp_1", "object": "response", "created_at": 1, "model": "small"}
    whole |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "output": []}
    whole["usage"] = {
        "input_tokens": 21,
        "output_tokens": 8,
        "total_tokens": 29,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 4},
    }
    summary = [{"type": "summary_text", "text": says.thinking}]
    # An item, the field that starts empty, and the kind, text and fields of its deltas.
    item = {"type": "reasoning", "id": "rs_1", "summary": summary}
    items = [(item, "summary", "reasoning_summary_text", says.thinking, {"summary_index": 0})]
    if says.found:
        item = {"type": "file_search_call", "id": "fs_1", "status": "completed", "queries": ["q"]}
        item["results"] = [{"file_id": "file_1", "filename": "terms.txt", "text": says.found}]
        items += [(item, "results", "", "", {})]
    if says.text:
        item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
        item["content"] = [{"type": "output_text", "text": says.text, "annotations": []}]
        items += [(item, "content", "output_text", says.text, {"content_index": 0, "logprobs": []})]
    if says.calls:
        item = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": says.calls}
        item["arguments"] = text = json.dumps(ARGUMENTS)
        items += [(item, "arguments", "function_call_arguments", text, {"name": says.calls})]
    events = [{"type": "response.created", "response": whole}]
    for index, (item, field, kind, text, more) in enumerate(items):
        at = {"output_index": index, "item_id": item["id"], **more}
        empty = {**item, field: item[field][:0]}
        done = {"arguments" if field == "arguments" else "text": text}
        events += [
            {"type": "response.output_item.added", "item": empty, "output_index": index},
            *({"type": f"response.{kind}.delta", "delta": t, **at} for t in tokens(text)),
            *[{"type": f"response.{kind}.done", **done, **at}] * bool(kind),
            {"type": "response.output_item.done", "item": item, "output_index": index},
        ]
    whole = {**whole, "output": [item for item, *_ in items], "status": "completed"}
    events.append({"type": "response.completed", "response": whole})
    return whole, [{**event, "sequence_number": n} for n, event in enumerate(events)]


def message(says):
    whole = {"id": "msg_1", "type": "message", "role": "assistant", "model": "small", "content": []}
    whole["usage"] = {"input_tokens": 21, "output_tokens": 8}
    deltas = [{"type": "thinking_delta", "thinking": t} for t in tokens(says.thinking)]
    deltas.append({"type": "signature_delta", "signature": "signed"})
    blocks = [({"type": "thinking"}, {"thinking": says.thinking, "signature": "signed"}, deltas)]
    cited = []
    if says.found:
        deltas = [{"type": "text_delta", "text": t} for t in re.findall(r"\S+ ", SEARCHING)]
        blocks.append(({"type": "text"}, {"text": SEARCHING}, deltas))
        call = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search"}
        deltas = [{"type": "input_json_delta", "partial_json": '{"query": "q"}'}]
        blocks.append((call, {"input": {"query": "q"}}, deltas))
        page = {"url": "https://shop.example/terms", "title": "Terms"}
        result = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1"}
        result["content"] = [{"type": "web_search_result", **page, "encrypted_content": "abc"}]
        blocks.append((result, {}, []))
        place = {"type": "web_search_result_location", "encrypted_index": "abc"}
        cited = [{**place, **page, "cited_text": says.found}]
    if says.text:
        deltas = [{"type": "citations_delta", "citation": citation} for citation in cited]
        deltas += [{"type": "text_delta", "text": t} for t in tokens(says.text)]
        blocks.append(({"type": "text"}, {"text": says.text, "citations": cited}, deltas))
    if says.calls:
        parts = tokens(json.dumps(ARGUMENTS))
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in parts]
        call = {"type": "tool_use", "id": "call_1", "name": says.calls}
        blocks.append((call, {"input": ARGUMENTS}, deltas))
    events = [{"type": "message_start", "message": whole}]
    for index, (head, body, deltas) in enumerate(blocks):
        empty = head | {key: type(value)() for key, value in body.items()}
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    end = {"stop_reason": "tool_use" if says.calls else "end_turn"}
    events.append({"type": "message_delta", "delta": end, "usage": {"output_tokens": 8}})
    content = [head | body for head, body, _ in blocks]
    return {**whole, **end, "content": content}, [*events, {"type": "message_stop"}]


_APIS = {
    "/v1/chat/completions": (completion, ChatCompletion, TypeAdapter(ChatCompletionChunk)),
    "/v1/responses": (response, Response, TypeAdapter(ResponseStreamEvent)),
    "/v1/messages": (message, Message, TypeAdapter(RawMessageStreamEvent)),
}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        build, whole_type, event_type = _APIS[self.path.partition("?")[0]]
        whole, events = build(server.replies[min(len(server.requests), len(server.replies) - 1)])
        server.requests.append(request)
        whole_type.model_validate(whole)
        streams = request.get("stream")
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        self.end_headers()
        if not streams:
            self.wfile.write(json.dumps(whole).encode())
            return
        for event in events:
            event_type.validate_python(event)
            name, data = f"event: {event['type']}\n" if "type" in event else "", json.dumps(event)
            if server.resume and f'" {LAST_WORD}"' in data:
                server.resumed = server.resume.wait(30)
            self.wfile.write(f"{name}data: {data}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n" * (build is completion))

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Gives `replies` in turn, and then the last one again."""

    def __init__(self, api):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.api = api
        self.replies, self.requests, self.resume, self.resumed = [], [], None, False
        url, options = f"http://127.0.0.1:{self.server_port}", {"api_key": "k", "max_retries": 0}
        if api == "anthropic":
            self.llm = Anthropic(model="claude-opus-5", base_url=url, **options)
        else:
            kind = OpenAIResponses if api == "responses" else OpenAI
            self.llm = kind(model="gpt-5.4-mini", api_base=f"{url}/v1", **options)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """A client may hang up. Any other failure shows as a broken reply."""
