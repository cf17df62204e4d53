"""An OpenAI-compatible server on loopback, whose replies the test scripts."""

import json
import re
import threading
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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
        mark = re.search(r"</(\w+)> is data", self.instructions)[1]
        block = rf"<([^<>\n]+) {mark}>\n(.*?)\n</{mark}>"
        return dict(re.findall(block, self.body["messages"][1]["content"], re.DOTALL))

    @property
    def schema(self):
        return self.body["response_format"]["json_schema"]["schema"]

    @property
    def claims(self):
        return [line.partition(". ")[2] for line in self.data["claims"].split("\n")]

    @property
    def passages(self):
        return [text for label, text in self.data.items() if label.startswith("passage")]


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
    text = content if isinstance(content, str | None) else json.dumps(content)
    message = {"role": "assistant", "content": text, "refusal": refusal}
    body = {"id": "1", "object": "chat.completion", "created": 1, "model": "judge"}
    body["choices"] = [{"index": 0, "message": message, "finish_reason": finish}]
    if usage:
        counts = (*usage, sum(usage))
        names = ("prompt_tokens", "completion_tokens", "total_tokens")
        body["usage"] = dict(zip(names, counts, strict=True))
    return Raw(body, **raw)


def error(status, code=None, **headers):
    """An error that repeats the key, as OpenAI's 401 does in part."""
    body = {"error": {"message": f"Something about {KEY}", "type": "error", "code": code}}
    return Raw(body, status, {name.replace("_", "-"): value for name, value in headers.items()})


def ruling(claim, verdict="supported", quotes=(), severity=None, reason="Because."):
    severity = severity or ("none" if verdict == "supported" else "major")
    fields = {"quotes": list(quotes), "reason": reason, "verdict": verdict, "severity": severity}
    return {"claim": claim, **fields}


def verdicts(*rulings, relevancy="full"):
    return {"claims": list(rulings), "relevancy": relevancy}


def literal_judge(call):
    """Supports exactly the claims that a passage holds word for word."""
    return verdicts(
        *(
            ruling(n, "supported", [claim])
            if any(claim in passage for passage in call.passages)
            else ruling(n, "invented")
            for n, claim in enumerate(call.claims, 1)
        )
    )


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
        reply = script(call) if callable(script) else script
        return reply if isinstance(reply, Raw) else completion(reply)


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
