"""Setting the judge up, what goes over the wire, and what must not."""

import contextvars
import os
import subprocess
import sys
import traceback
from pathlib import Path

import openai
import pytest
from pydantic import BaseModel

import rag_guard
from rag_guard import ConfigError, Guard, Judge
from rag_guard.check.registry import find_judge
from rag_guard.scorers.judge import JudgeError, prompt
from rag_guard.settings import Settings
from rag_guard.store import Store
from rag_guard.store.ledger import StoreLedger
from tests.judge.openai_server import KEY, Raw, error
from tests.judge.shop import JUDGE, QUESTION, RETURNS, check, exchange


class Colour(BaseModel):
    name: str


def run(program):
    environment = {**os.environ, "PYTHONPATH": str(Path(rag_guard.__file__).parent.parent)}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("setting", ["inline", "background"])
@pytest.mark.parametrize("key", [None, " "])
def test_a_missing_key_fails_at_construction(monkeypatch, setting, key):
    if key:
        monkeypatch.setenv("OPENAI_API_KEY", key)
    with pytest.raises(ConfigError, match=f"{setting}: .*OPENAI_API_KEY"):
        Guard(**{setting: JUDGE})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"inline": "openai:"}, "name of a model"),
        ({"inline": "gpt-6-luna"}, "openai:<model>"),
        ({"judge_budget_usd": 5}, "judge_prices"),
        ({"judge_prices": {"input": 1}}, "judge_prices"),
        ({"judge_budget_tokens": -1}, "judge_budget_tokens"),
        ({"judge_repeats": 0}, "judge_repeats"),
        (
            {"judge_budget_usd": 5, "judge_prices": {"input": 1, "output": 1}}
            | {"embedding_model": "small"},
            "embedding price",
        ),
    ],
)
def test_faulty_settings_name_themselves(server, settings, named):
    with pytest.raises(ConfigError, match=named):
        Guard(**{"inline": JUDGE, **settings})


def test_faulty_arguments_name_themselves(server, monkeypatch):
    for arguments, named in [
        ({"client": openai.AsyncOpenAI(base_url=server.url)}, "not AsyncOpenAI"),
        ({"options": {"stream": True}}, "stream"),
        ({"options": {"extra_body": {"top_k": 1}}}, "extra_body"),
        ({"options": {"max_tokens": "many"}}, "max_tokens"),
        ({"options": {"stop": object()}}, "JSON"),
        ({"max_chars": 100}, "max_chars"),
    ]:
        with pytest.raises(ConfigError, match=named):
            Judge("judge", **arguments)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url.removeprefix("http://"))
    with pytest.raises(ConfigError, match="OPENAI_BASE_URL"):
        Judge("judge")


def test_an_sdk_that_logs_texts_is_refused(server, monkeypatch):
    monkeypatch.setattr("rag_guard.scorers.judge.endpoint.version", lambda _: "2.30.1")
    with pytest.raises(ConfigError, match=r"openai 3\.4 or later"):
        Guard(inline=JUDGE)


def test_repeats_that_cannot_differ_are_refused(server):
    with pytest.raises(ConfigError, match="judge_repeats"):
        Guard(inline=Judge("judge", options={"temperature": 0}), judge_repeats=3)


def test_prices_from_the_environment(monkeypatch):
    monkeypatch.setenv("RAG_GUARD_JUDGE_PRICES__INPUT", "0.25")
    monkeypatch.setenv("RAG_GUARD_JUDGE_PRICES__OUTPUT", "2")
    assert Settings.load(judge_budget_usd=5).judge_prices.output == 2


def test_the_request_assumes_nothing_of_the_provider(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    Judge("llama3:8b").score(exchange())
    (call,) = server.calls
    assert set(call.body) == {"model", "messages", "response_format"}
    assert (call.body["model"], call.headers["authorization"]) == ("llama3:8b", f"Bearer {KEY}")
    assert call.body["response_format"]["json_schema"]["strict"] is True


def test_openai_is_asked_not_to_store_the_texts(server):
    # Only the body is built; nothing is sent.
    judge = Judge("judge", client=openai.OpenAI(base_url="https://api.openai.com/v1"))
    assert judge.client.transport.body([], prompt.Reply)["store"] is False


def test_options_go_into_the_request(server):
    options = {"max_tokens": 900, "top_k": 1, "response_format": {"type": "json_object"}}
    assert Judge("judge", options=options).score(exchange()).grounding == "supported"
    (call,) = server.calls
    assert options.items() <= call.body.items()
    assert '"required"' in call.instructions


def test_azure(server, judged, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_BASE_URL")
    endpoint = server.url.removesuffix("/v1")
    client = openai.AzureOpenAI(azure_endpoint=endpoint, api_key="theirs", api_version="2024-10-21")
    guard = judged(inline=Judge("deployed", client=client))
    assert [check(guard).action, check(guard).action] == ["pass", "pass"]
    (call,) = server.calls
    assert call.path == "/openai/deployments/deployed/chat/completions?api-version=2024-10-21"
    assert call.headers["api-key"] == "theirs"
    assert client.max_retries == openai.DEFAULT_MAX_RETRIES


@pytest.mark.parametrize("reply", [error(401), f"{KEY} {RETURNS}"])
def test_errors_and_reprs_hold_no_key_and_no_text(server, judged, caplog, reply):
    caplog.set_level("DEBUG")
    server.chat = reply
    judge = Judge("judge")
    with pytest.raises(JudgeError) as raised:
        judge.client.ask("Name the colour.", {"text": RETURNS}, Colour)
    assert raised.value.__context__ is None
    guard = judged(inline=judge)
    shown = [judge, vars(judge), vars(judge.client), guard, guard.settings, caplog.text]
    shown += traceback.format_exception(raised.value)
    assert KEY not in repr(shown)
    assert RETURNS not in repr(shown)


@pytest.mark.parametrize("setting", ["inline", "background"])
def test_the_judge_gets_redacted_texts(server, make_guard, setting):
    settings = {setting: JUDGE, "redact": lambda text: text.replace("Kari", "NAME")}
    if setting == "background":
        settings["sample_rate"] = 1
    guard = make_guard(**settings, deadline=20)
    check(guard, "Kari owns a purple yacht.", ["Kari wrote in."], "Who is Kari?")
    assert guard.flush()
    assert "NAME" in str(server.calls)
    assert "Kari" not in str(server.calls)


def test_the_call_runs_outside_the_applications_context(server):
    span, seen = contextvars.ContextVar("span", default=None), []
    hooks = {"request": [lambda request: seen.append(span.get())]}
    client = openai.OpenAI(http_client=openai.DefaultHttpxClient(event_hooks=hooks))
    span.set("the application's")
    Judge("judge", client=client).score(exchange())
    assert seen == [None]


def test_the_call_is_not_in_a_graphs_stream(server, judged):
    from langgraph.graph import StateGraph

    guard = judged()
    graph = StateGraph(dict).add_node("guard", lambda state: {"action": check(guard).action})
    graph = graph.set_entry_point("guard").compile()
    streamed = list(graph.stream({"question": QUESTION}, stream_mode=["messages", "updates"]))
    assert streamed == [("updates", {"guard": {"action": "pass"}})]
    assert len(server.calls) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_sdk_is_imported_on_first_use_and_a_child_has_its_own_connections(server):
    program = """
import os, sys
from rag_guard import Judge
from tests.judge.shop import exchange
judge = Judge("judge")
print("openai" in sys.modules, judge.score(exchange()).grounding, flush=True)
parents = judge.client.transport.load()
if not os.fork():
    print(judge.score(exchange()).grounding, judge.client.transport.load() is parents, flush=True)
    os._exit(0)
os.wait()
"""
    assert run(program) == ["False", "supported", "supported", "False"]


@pytest.fixture
def client(server):
    settings = Settings.load(background=JUDGE, embedding_model="small")
    return find_judge(settings, StoreLedger(Store.of(settings), settings)).client


def test_any_shape_can_be_asked_for(server, client):
    server.chat = {"name": "red"}
    for repeat in (0, 0, 1):
        reply = client.ask("Name the colour.", {"text": "a red \ud800"}, Colour, repeat=repeat)
        assert reply == Colour(name="red")
    assert len(server.calls) == 2


def test_embeddings_keep_their_order_across_batches_and_are_cached(server, client):
    texts = ["red apples", *(f"text {n}" for n in range(70)), "", "apples red"]
    rows = client.embed(texts)
    assert rows[0] @ rows[-1] == pytest.approx(1)
    assert rows[0] @ rows[1] < 0.9
    assert (client.embed(texts) == rows).all()
    assert [call.body["model"] for call in server.calls] == ["small", "small"]


@pytest.mark.parametrize("vectors", [[], [[1], [1, 2]], [[0], [0]], [[1], [float("nan")]]])
def test_unusable_embeddings_are_a_failure(server, client, vectors):
    server.embeddings = Raw({"data": [{"embedding": vector} for vector in vectors]})
    with pytest.raises(JudgeError, match="not in the form"):
        client.embed(["a", "b"])
