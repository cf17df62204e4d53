import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.logs import get_logger_provider
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

from rag_guard import ConfigError, Guard
from rag_guard_otel import OtelSink
from tests.sinks.helpers import SPAN, TRACE, check, score, send_half_decided, statuses
from tests.sinks.loopback import Loopback, require

EVENT, PROJECT = "gen_ai.evaluation.result", "openinference.project.name"


class Collector(Loopback):
    def __init__(self):
        super().__init__()
        self.logs, self.spans, self.resource, self.projects = [], [], {}, []

    def answer(self, request):
        require(request.headers["content-type"] == "application/x-protobuf", "Wrong type", 415)
        require(b"poison" not in request.body, "Bad data")
        if request.path == "/v1/logs":
            (whole,) = logs.ExportLogsServiceRequest.FromString(request.body).resource_logs
            self.logs += whole.scope_logs[0].log_records
        else:
            require(request.path == "/v1/traces", "Not found", 404)
            for whole in traces.ExportTraceServiceRequest.FromString(request.body).resource_spans:
                self.spans += (spans := whole.scope_spans[0].spans)
                self.projects += [attributes(whole.resource).get(PROJECT)] * len(spans)
        self.resource = attributes(whole.resource)
        return 200, b""


def attributes(message):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in message.attributes}


def evaluation(message):
    return {k: v for k, v in attributes(message).items() if k.startswith("gen_ai.")}


@pytest.fixture
def server(monkeypatch):
    with Collector() as running:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", running.url)
        yield running


def test_an_endpoint_that_cannot_work_fails_at_construction(monkeypatch):
    with pytest.raises(ConfigError, match="OTEL_EXPORTER_OTLP_ENDPOINT"):
        Guard(sinks=["otel"])
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:9")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(ConfigError, match="OTLP/HTTP"):
        Guard(sinks=["otel"])


def test_an_event_is_what_the_sdk_would_emit(server, make_guard):
    providers = trace.get_tracer_provider(), get_logger_provider()
    guard, sdk = make_guard(sinks=["otel"]), LoggerProvider()
    sdk.add_log_record_processor(SimpleLogRecordProcessor(OTLPLogExporter()))
    with TracerProvider().get_tracer("application").start_as_current_span("request"):
        verdict = check(guard, 60)
        said = {"gen_ai.evaluation.name": "risk", "gen_ai.evaluation.score.value": verdict.risk}
        sdk.get_logger("application").emit(event_name=EVENT, attributes=said)
    sdk.shutdown()
    assert guard.flush()
    risks = [each for each in server.logs if evaluation(each) == said]
    assert len(risks) == 2
    assert len({(each.event_name, each.trace_id, each.span_id) for each in server.logs}) == 1
    action = {"gen_ai.evaluation.name": "action", "gen_ai.evaluation.score.label": "block"}
    assert action in map(evaluation, server.logs)
    assert not any(b"days" in request.body for request in server.requests)
    assert providers == (trace.get_tracer_provider(), get_logger_provider())


@pytest.mark.parametrize("trace_id", [None, "my-own-id"])
def test_without_a_span_the_event_names_the_answer(server, trace_id):
    sent = score("user_helpful", False, trace_id=trace_id, observation_id=SPAN, comment="why")
    OtelSink(send_text=True).send([sent])
    (event,) = server.logs
    assert (event.trace_id, event.span_id) == (b"", b"")
    assert evaluation(event) == {
        "gen_ai.evaluation.name": "user_helpful",
        "gen_ai.evaluation.score.value": 0,
        "gen_ai.evaluation.score.label": "false",
        "gen_ai.evaluation.explanation": "why",
        "gen_ai.response.id": "a1",
    }


def test_the_standard_variables_are_read(server, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:9")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", f"{server.url}/v1/logs")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer%20k3y=, x-team=a")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "deployment.environment.name=staging")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "shop")
    assert statuses((sink := OtelSink()).send([score()])) == ["accepted"]
    assert server.requests[0].headers["authorization"] == "Bearer k3y="
    assert server.resource == {"service.name": "shop", "deployment.environment.name": "staging"}
    assert "k3y" not in repr(sink)


def test_as_spans_a_repeat_keeps_its_id_and_a_change_does_not(server):
    first = score("review_grounded", True, observation_id=SPAN)
    sink = OtelSink(endpoint=f"{server.url}/v1/traces", as_spans=True)
    sink.send([first, first, first.model_copy(update={"value": False})])
    one, repeat, changed = server.spans
    assert one.span_id == repeat.span_id != changed.span_id
    assert (one.trace_id.hex(), one.parent_span_id.hex()) == (TRACE, SPAN)
    assert (one.events[0].name, one.links[0].span_id.hex()) == (EVENT, SPAN)
    assert attributes(one)["evaluations.0.evaluation.score"] == 1


def test_spans_name_the_project_of_the_application(server, make_guard, monkeypatch):
    monkeypatch.setenv("PHOENIX_PROJECT_NAME", "variable")
    guard = make_guard(sinks=[OtelSink(as_spans=True)])
    own, shared = (TracerProvider(resource=Resource({PROJECT: n})) for n in ("span", "global"))
    expected = {check(guard).id: "variable"}
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: shared)
    expected[check(guard).id] = "global"
    with own.get_tracer("application").start_as_current_span("request"):
        expected[check(guard).id] = "span"
    for id in expected:
        make_guard().feedback(id, helpful=True)
    assert guard.flush()
    ids = [attributes(span.events[0])["rag_guard.id"] for span in server.spans]
    assert set(zip(ids, server.projects, strict=True)) == set(expected.items())


@pytest.mark.parametrize("trace_id", [None, TRACE])
def test_without_a_span_the_others_link_to_that_of_the_action(server, make_guard, trace_id):
    guard = make_guard(sinks=[OtelSink(as_spans=True)])
    guard.feedback(check(guard, trace_id=trace_id).id, helpful=True)
    assert guard.flush()
    spans = {span.name: span for span in server.spans}
    root = spans.pop("action")
    assert (root.parent_span_id, "user_helpful" in spans) == (b"", True)
    for span in spans.values():
        assert [(link.trace_id, link.span_id) for link in span.links] == [
            (root.trace_id, root.span_id)
        ]
        assert (span.trace_id, span.parent_span_id) == (root.trace_id, root.span_id)


def test_a_span_says_what_kind_of_annotator_gave_the_score(server):
    scorers = ("quick", "local", "openai:small", "mine")
    scores = [score(metadata={"scorer": name}) for name in scorers]
    OtelSink(as_spans=True).send([*scores, score("review_rating"), score("user_rating")])
    kinds = [attributes(s).get("evaluations.0.evaluation.annotator_kind") for s in server.spans]
    assert kinds == ["CODE", "CODE", "LLM", None, "HUMAN", "HUMAN"]


def test_a_receiver_without_logs_gets_a_hint(server):
    server.fail(405)
    assert "as_spans=True" in OtelSink().send([score()])[0].detail


def test_a_label_that_changes_back_is_a_new_and_later_event(server, make_guard):
    guard = make_guard(sinks=["otel"])
    verdict = check(guard, 60)
    for grounded in (True, False, True):
        guard.queue.resolve(verdict.id, grounded=grounded, reviewer="r")
        assert guard.flush()
    labels = [e for e in server.logs if "review_grounded" in attributes(e).values()]
    assert len({attributes(each)["log.record.uid"] for each in labels}) == 3
    assert labels[0].time_unix_nano < labels[1].time_unix_nano < labels[2].time_unix_nano


@pytest.mark.parametrize("status", [None, 401, 404, 429, 503, 200])
def test_only_an_acknowledgement_counts(server, status):
    server.fail(status, body=b"<html>Sign in</html>")
    assert statuses(OtelSink().send([score(), score()])) == ["retry"] * 2


@pytest.mark.parametrize(
    ("as_spans", "reply"),
    [
        (False, logs.ExportLogsServiceResponse(partial_success={"rejected_log_records": 1})),
        (True, traces.ExportTraceServiceResponse(partial_success={"rejected_spans": 1})),
    ],
)
def test_a_partial_success_keeps_the_batch(server, as_spans, reply):
    server.fail(200, body=reply.SerializeToString())
    assert statuses(OtelSink(as_spans=as_spans).send([score(), score()])) == ["refused"] * 2


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({}, "accepted"),
        ({"partialSuccess": {}}, "accepted"),
        (b"OK", "accepted"),
        ({"partialSuccess": {"rejectedLogRecords": "1"}}, "refused"),
    ],
)
def test_a_receiver_that_answers_in_another_encoding_gets_no_endless_repeats(server, body, status):
    server.fail(200, body=body)
    assert statuses(OtelSink().send([score()])) == [status]


def test_a_bad_event_is_refused_alone(server):
    deliveries = OtelSink().send([score(), score("poison"), score()])
    assert (statuses(deliveries), len(server.logs)) == (["accepted", "refused", "accepted"], 2)


def test_coverage_arrives_beside_faithfulness(server, make_guard):
    send_half_decided(make_guard, "otel")
    sent = {each["gen_ai.evaluation.name"]: each for each in map(attributes, server.logs)}
    values = [sent[name]["gen_ai.evaluation.score.value"] for name in ("faithfulness", "coverage")]
    assert (values, sent["action"]["rag_guard.grounding"]) == ([1, 0.5], "undecided")
