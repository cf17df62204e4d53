"""The real ChatOpenAI, against a server on loopback."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from rag_guard_langchain import GuardedRunnable, GuardMiddleware
from tests.langchain import kit
from tests.langchain.kit import BAD, FALLBACK, GOOD, QUESTION, leaks, run

USAGE = {"prompt_tokens": 21, "completion_tokens": 8, "total_tokens": 29}
ABOUT = {"id": "chatcmpl-1", "model": "small-2026", "created": 1}


class Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        stream, text = request.get("stream"), self.server.reply
        self.send_header("Content-Type", "text/event-stream" if stream else "application/json")
        self.end_headers()
        if not stream:
            message = {"role": "assistant", "content": text}
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            self.wfile.write(json.dumps({**ABOUT, "choices": [choice], "usage": USAGE}).encode())
            return
        deltas = [{"role": "assistant", "content": ""}]
        deltas += [{"content": token} for token in re.findall(".{1,3}", text, re.DOTALL)]
        events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
        events.append({"choices": [], "usage": USAGE})
        chunk = {**ABOUT, "object": "chat.completion.chunk"}
        lines = [*(json.dumps({**chunk, **event}) for event in events), "[DONE]"]
        self.wfile.write("".join(f"data: {line}\n\n" for line in lines).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def replying():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Completions)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def replying(text):
        server.reply, url = text, f"http://127.0.0.1:{server.server_port}/v1"
        return ChatOpenAI(model="small", base_url=url, api_key="unused", stream_usage=True)

    yield replying
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("way", ["invoke", "ainvoke", "stream", "astream"])
@pytest.mark.parametrize("answer", [f"{GOOD} Shipping takes 5 days.", BAD])
def test_usage_and_model(guard, replying, way, answer):
    message = run(GuardedRunnable(kit.message_chain(replying(answer)), guard), way, QUESTION)
    assert message.content == answer.replace(BAD, FALLBACK) and not leaks(message)
    assert message.usage_metadata["total_tokens"] == 29
    assert message.response_metadata["model_name"] == "small-2026"
    pipeline = guard.get(message.response_metadata["rag_guard"]["id"]).pipeline
    assert (pipeline.model, pipeline.input_tokens, pipeline.output_tokens) == ("small-2026", 21, 8)


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_a_stream_that_is_stopped(guard, replying, way):
    served = run(GuardedRunnable(kit.chain(replying(kit.MIXED)), guard), way, QUESTION)
    assert served.split() == f"{GOOD} {FALLBACK}".split()


class Reply(BaseModel):
    answer: str
    unit: str


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize("way", ["invoke", "stream"])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    ("reply", "served"),
    [
        (Reply(answer=GOOD, unit="days"), Reply(answer=GOOD, unit="days")),
        (Reply(answer=BAD, unit="fortnights"), Reply(answer=FALLBACK, unit="")),
    ],
)
def test_structured_output(guard, replying, way, raw, reply, served):
    llm = replying(reply.model_dump_json()).with_structured_output(Reply, include_raw=raw)
    output = run(GuardedRunnable(kit.message_chain(llm), guard), way, QUESTION)
    assert (output["parsed"] if raw else output) == served
    assert not leaks(output)


async def test_an_agent(guard, replying, verdicts):
    agent = create_agent(
        replying(BAD), middleware=[GuardMiddleware(guard, on_verdict=verdicts.append)]
    )
    tokens = await kit.collect(agent.astream(kit.TASK, stream_mode="messages"))
    assert [message.text for message, _ in tokens] == [FALLBACK]
    assert guard.get(verdicts[0].id).pipeline.output_tokens == 8
