"""The OpenTelemetry sink against a real Phoenix server. Run it with `make test-phoenix`.

Its name keeps it out of the usual run, for Phoenix is large and needs an environment of its own.
"""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from rag_guard_otel import OtelSink
from tests.sinks.helpers import check, score, statuses, until

PYTHON = Path(os.environ["PHOENIX_PYTHON"]).absolute()
# Its gRPC receiver would listen on every interface, and no setting switches that off.
SERVE = """
from unittest.mock import AsyncMock
from phoenix.server import grpc_server
grpc_server.GrpcServer.__aenter__ = AsyncMock()
from phoenix.server.main import main
main()
"""
EVALUATION = "evaluations.0.evaluation"


class Phoenix:
    def __init__(self, url):
        self.url, self.http = url, httpx.Client(base_url=url, trust_env=False)

    def is_up(self):
        with suppress(httpx.TransportError):
            return self.http.get("/healthz").is_success

    def spans(self, project, names, trace=None):
        """Once those with `names` are there, for Phoenix stores after it has answered."""
        found = []

        def arrived():
            reply = self.http.get(f"/v1/projects/{project}/spans", params={"limit": 1000})
            spans = reply.json()["data"] if reply.is_success else []
            found[:] = [s for s in spans if trace in (None, s["context"]["trace_id"])]
            there = [span["name"] for span in found]
            return all(there.count(name) >= names.count(name) for name in names)

        until(arrived)
        return found


@pytest.fixture(scope="module")
def phoenix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phoenix")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {
        "HOME": str(folder),
        "PHOENIX_WORKING_DIR": str(folder),
        "PHOENIX_HOST": "127.0.0.1",
        "PHOENIX_PORT": str(port),
        "PHOENIX_TELEMETRY_ENABLED": "false",
        "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
        "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
        "PHOENIX_ENABLE_MCP_SERVER": "false",
    }
    server = Phoenix(f"http://127.0.0.1:{port}")
    command = [PYTHON, "-c", SERVE, "serve"]
    process = subprocess.Popen(command, env=variables, cwd=folder, stdout=subprocess.DEVNULL)
    try:
        until(lambda: process.poll() is not None or server.is_up(), 240)
        assert process.poll() is None, "Phoenix did not start"
        yield server
    finally:
        process.kill()
        process.wait()
        server.http.close()


@pytest.fixture
def sink(phoenix):
    return OtelSink(endpoint=phoenix.url, as_spans=True, send_text=True)


def said(span, field):
    return span["attributes"].get(f"{EVALUATION}.{field}")


@pytest.mark.parametrize("first", ["scores", "application"])
def test_scores_are_on_their_trace_in_its_project(phoenix, sink, make_guard, first):
    project, guard = f"shop-{first}", make_guard(sinks=[sink])
    provider = TracerProvider(resource=Resource({"openinference.project.name": project}))
    exporter = OTLPSpanExporter(f"{phoenix.url}/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
    with provider.get_tracer("application").start_as_current_span("request") as request:
        verdict = check(guard, 60)
        if first == "scores":
            assert guard.flush()
    provider.shutdown()
    guard.feedback(verdict.id, helpful=False)
    for grounded in (True, False):
        guard.queue.resolve(verdict.id, grounded=grounded, reviewer="r")
        assert guard.flush()
    guard.queue.undo("r")
    assert guard.flush()

    names = ["request", "risk", "action", "user_helpful", *["review_grounded"] * 3]
    spans = phoenix.spans(project, names, f"{request.context.trace_id:032x}")
    scores = {span["name"]: span for span in spans if span["name"] != "request"}
    assert {(span["parent_id"], span["span_kind"]) for span in scores.values()} == {
        (f"{request.context.span_id:016x}", "EVALUATOR")
    }
    assert said(scores["risk"], "score") == verdict.risk
    assert said(scores["action"], "label") == "block"
    assert "60" in said(scores["action"], "explanation")
    labels = [span for span in spans if span["name"] == "review_grounded"]
    labels.sort(key=lambda span: span["events"][0]["timestamp"])
    assert [said(span, "label") for span in labels] == ["true", "false", "true"]
    kinds = [said(scores[name], "annotator_kind") for name in ("risk", "user_helpful")]
    assert kinds == ["CODE", "HUMAN"]


def test_an_answer_without_a_trace_gets_one_with_one_root(phoenix, make_guard, monkeypatch):
    monkeypatch.setenv("PHOENIX_PROJECT_NAME", "untraced")
    guard = make_guard(sinks=[OtelSink(endpoint=phoenix.url, as_spans=True)])
    verdict = check(guard, 60, session_id="s1")
    guard.feedback(verdict.id, rating=2)
    assert guard.flush()
    spans = phoenix.spans("untraced", ["risk", "action", "user_rating"])
    (root,) = [span for span in spans if span["parent_id"] is None]
    assert (root["name"], root["attributes"]["session.id"]) == ("action", "s1")
    assert {span["parent_id"] for span in spans} == {None, root["context"]["span_id"]}
    assert len({span["context"]["trace_id"] for span in spans}) == 1


def test_a_repeat_is_stored_once(phoenix, sink):
    trace = "12" * 16
    one, other = (score(name, trace_id=trace, observation_id="34" * 8) for name in ("one", "other"))
    assert statuses([*sink.send([one]), *sink.send([one, other])]) == ["accepted"] * 3
    spans = phoenix.spans("default", ["one", "other"], trace)
    assert sorted(span["name"] for span in spans) == ["one", "other"]


def test_log_records_wait_and_the_warning_says_what_to_set(phoenix):
    (delivery,) = OtelSink(endpoint=phoenix.url).send([score()])
    assert (delivery.status, "as_spans=True" in delivery.detail) == ("retry", True)
