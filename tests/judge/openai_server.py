"""An OpenAI-compatible server on loopback, whose replies the test scripts."""

import json
import re
import threading
import zlib
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

KEY = "sk-loopback-0123456789"


@dataclass
class Call:
    """One request."""

    path: str
    headers: dict
    body: dict

    @property
    def instructions(self):
        return self.body["messages"][0]["content"]

    @property
    def data(self):
        """The fenced texts, by label."""
        block = r"<([^<>\n]+) (\w{16})>\n(.*?)\n</\2>"
        found = re.findall(block, self.body["messages"][1]["content"], re.DOTALL)
        return {label: text for label, _, text in found}

    @property
    def schema(self):
        return self.body["response_format"]["json_schema"]["schema"]

    @property
    def claims(self):
        return list(_numbered(self.data["answer"]).values())

    @property
    def lines(self):
        """Those of the sources, by number."""
        sources = (text for label, text in self.data.items() if label != "answer")
        return _numbered("\n".join(sources))

    @property
    def passages(self):
        texts = (text for label, text in self.data.items() if label.startswith("passage"))
        return [" ".join(_numbered(text).values()) for text in texts]


def _numbered(text):
    return {int(n): line for n, line in re.findall(r"^(\d+)\| (.*(?:\n  .*)*)", text, re.M)}


@dataclass
class Raw:
    """A whole HTTP response."""

    body: object = ""
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0
    """Seconds before the first byte."""
    drip: str | None = None
    """From where it comes a byte at a time: "headers" or "body"."""
    broken: bool = False
    """Whether the connection closes halfway."""


def completion(content, finish="stop", refusal=None, usage=(100, 20), **raw):
    text = content if isinstance(content, str | list | None) else json.dumps(content)
    message = {"role": "assistant", "content": text, "refusal": refusal}
    body = {"id": "1", "object": "chat.completion", "created": 1, "model": "judge"}
    body["choices"] = [{"index": 0, "message": message, "finish_reason": finish}]
    if usage:
        counts = (*usage, sum(usage))
        names = ("prompt_tokens", "completion_tokens", "total_tokens")
        body["usage"] = dict(zip(names, counts, strict=True))
    return Raw(body, **raw)


def error(status, code=None, said=None, **headers):
    """An error that repeats the key, as OpenAI's 401 does in part."""
    fields = {"message": f"Something about {KEY}", "type": "error", "code": code, **(said or {})}
    return Raw({"error": fields}, status, {n.replace("_", "-"): v for n, v in headers.items()})


def ruling(sentence, verdict="supported", quotes=(), severity="major", reason="Because."):
    """`quotes` stand for the lines that hold them, or are the numbers of lines."""
    return SimpleNamespace(**locals())


def verdicts(*rulings, relevancy="full"):
    """A script that gives these rulings."""

    def reply(call):
        def holding(quote):
            return next((n for n, text in call.lines.items() if quote.lower() in text.lower()), 999)

        def lines(each):
            return [quote if isinstance(quote, int) else holding(quote) for quote in each.quotes]

        shown = ("sentence", "verdict", "severity", "reason")
        return {
            "faults": [
                {name: getattr(each, name) for name in shown} | {"lines": lines(each)}
                for each in rulings
                if each.verdict not in ("supported", "no_claim")
            ],
            "supported": [[r.sentence, *lines(r)] for r in rulings if r.verdict == "supported"],
            "no_claim": [each.sentence for each in rulings if each.verdict == "no_claim"],
            "relevancy": relevancy,
        }

    return reply


def literal_judge(call):
    """Supports exactly the sentences that a passage holds, letter case and the last stop aside."""
    lines = {n: text.lower() for n, text in call.lines.items()}
    rulings = []
    for number, sentence in enumerate(call.claims, 1):
        holding = [n for n, text in lines.items() if sentence.lower().rstrip(".") in text]
        rulings.append(ruling(number, "supported" if holding else "invented", holding[:1]))
    return verdicts(*rulings)(call)


def word_vectors(call):
    """Embeds texts as counts of their words, so that shared words mean a high cosine."""
    rows = []
    for index, text in enumerate(call.body["input"]):
        vector = [0.0] * 256
        for word in re.findall(r"\w+", text.lower()) or [""]:
            vector[zlib.crc32(word.encode()) % 256] += 1
        rows.append({"object": "embedding", "index": index, "embedding": vector})
    tokens = 10 * len(rows)
    return Raw({"data": rows, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}})


class OpenAIServer:
    """`chat` and `embeddings` are each a reply, or a function from a `Call` to one.

    A reply is a `Raw`, or else the content of a completion: a string or an object for JSON.
    """

    def __init__(self, chat=literal_judge, embeddings=word_vectors):
        self.chat, self.embeddings = chat, embeddings
        self.calls = []
        self.stopping = threading.Event()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.script = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        self.environment = {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": KEY}

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self._http.shutdown()
        self._http.server_close()

    def reply(self, call):
        self.calls.append(call)
        script = self.embeddings if "/embeddings" in call.path else self.chat
        while callable(script):
            script = script(call)
        reply = script if isinstance(script, Raw) else completion(script)
        return _as_tool_call(reply, call) if call.body.get("tool_choice") == "required" else reply


def _as_tool_call(reply, call):
    """A model that must call a tool writes its JSON as the arguments."""
    choices = reply.body.get("choices") if isinstance(reply.body, dict) else None
    text = choices and choices[0]["message"]["content"]
    if not (isinstance(text, str) and text.startswith("{")):
        return reply
    function = {"name": call.body["tools"][0]["function"]["name"], "arguments": text}
    calls = [{"id": "1", "type": "function", "function": function}]
    message = choices[0]["message"] | {"content": None, "tool_calls": calls}
    return replace(reply, body=reply.body | {"choices": [choices[0] | {"message": message}]})


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        script = self.server.script
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        raw = script.reply(Call(self.path, headers, request))
        body = (raw.body if isinstance(raw.body, str) else json.dumps(raw.body)).encode()
        fields = {"Content-Type": "application/json", "Content-Length": len(body), **raw.headers}
        lines = [f"HTTP/1.1 {raw.status} -", *(f"{k}: {v}" for k, v in fields.items()), "", ""]
        head = "\r\n".join(lines).encode()
        whole = head + (body[: len(body) // 2] if raw.broken else body)
        at_once = {None: len(whole), "body": len(head), "headers": 0}[raw.drip]
        self.close_connection = raw.broken
        script.stopping.wait(raw.delay)
        try:
            self.wfile.write(whole[:at_once])
            for n in range(at_once, len(whole)):
                script.stopping.wait(0.05)
                self.wfile.write(whole[n : n + 1])
        except OSError:
            self.close_connection = True

    def log_message(self, *_):
        pass
