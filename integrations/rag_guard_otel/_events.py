"""Scores as OTLP messages, after the GenAI conventions for `gen_ai.evaluation.result`."""

from __future__ import annotations

import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime

from rag_guard import Score
from rag_guard.integration import needs_extra

with needs_extra("otel"):
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs_service
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_service
    from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
    from opentelemetry.proto.logs.v1 import logs_pb2 as logs
    from opentelemetry.proto.resource.v1.resource_pb2 import Resource
    from opentelemetry.proto.trace.v1 import trace_pb2 as trace

EVENT = "gen_ai.evaluation.result"
PROJECT = "openinference.project.name"
_SCOPE = "rag-guard"
_ANNOTATORS = {"quick": "CODE", "local": "CODE", "hf": "CODE", "openai": "LLM"}
_REJECTED = ("rejectedLogRecords", "rejectedSpans")

Attributes = Mapping[str, str | float | None]


def as_logs(scores: Sequence[Score], resource: Attributes) -> bytes:
    scope = logs.ScopeLogs(scope=InstrumentationScope(name=_SCOPE), log_records=map(_log, scores))
    whole = logs.ResourceLogs(resource=Resource(attributes=_pairs(resource)), scope_logs=[scope])
    return logs_service.ExportLogsServiceRequest(resource_logs=[whole]).SerializeToString()


def as_spans(scores: Sequence[Score], resource: Attributes) -> bytes:
    # Phoenix files a whole trace under the project of the first span to arrive, often ours.
    by_project = defaultdict(list)
    for score in scores:
        by_project[score.trace_project or resource.get(PROJECT)].append(_span(score))
    request = trace_service.ExportTraceServiceRequest()
    for project, spans in by_project.items():
        request.resource_spans.add(
            resource=Resource(attributes=_pairs({**resource, PROJECT: project})),
            scope_spans=[trace.ScopeSpans(scope=InstrumentationScope(name=_SCOPE), spans=spans)],
        )
    return request.SerializeToString()


def rejected(reply: bytes) -> int:
    """How many records a receiver says it left out. Some answer in JSON, or with a bare "OK"."""
    with suppress(ValueError, LookupError, TypeError):
        partial = json.loads(reply)["partialSuccess"]
        return sum(int(partial[name]) for name in _REJECTED if name in partial)
    with suppress(DecodeError):
        # The replies for logs and spans are encoded alike.
        parsed = logs_service.ExportLogsServiceResponse.FromString(reply)
        return parsed.partial_success.rejected_log_records
    return 0


def _log(score: Score) -> logs.LogRecord:
    trace_id, span_id = _context(score)
    return logs.LogRecord(
        event_name=EVENT,
        time_unix_nano=_time(score),
        observed_time_unix_nano=time.time_ns(),
        severity_number=logs.SEVERITY_NUMBER_INFO,
        trace_id=trace_id,
        span_id=span_id,
        attributes=_pairs(_attributes(score)),
    )


def _span(score: Score) -> trace.Span:
    """A span that carries the event, for receivers that take no logs."""
    (trace_id, parent), at, attributes = _context(score), _time(score), _attributes(score)
    checked, span_id = _nanoseconds(score.timestamp), _uid(score)[:8]
    trace_id = trace_id or _digest(score.record_id)[:16]
    if not parent:
        # The answer has no span, so that of its `action` stands in as the others' target.
        stand_in = _digest(f"{score.record_id}/{checked}")[:8]
        span_id, parent = (stand_in, b"") if score.name == "action" else (span_id, stand_in)
    evaluation = "evaluations.0.evaluation"
    openinference = {
        "openinference.span.kind": "EVALUATOR",
        "output.value": str(score.value),
        "session.id": None if parent else score.session_id,
        f"{evaluation}.name": score.name,
        f"{evaluation}.annotator_kind": _annotator(score),
        f"{evaluation}.identifier": score.id,
        f"{evaluation}.score": attributes["gen_ai.evaluation.score.value"],
        f"{evaluation}.label": attributes["gen_ai.evaluation.score.label"],
        f"{evaluation}.explanation": score.comment,
    }
    return trace.Span(
        name=score.name,
        kind=trace.Span.SPAN_KIND_INTERNAL,
        trace_id=trace_id,
        span_id=span_id,
        parent_span_id=parent,
        links=[trace.Span.Link(trace_id=trace_id, span_id=parent)] if parent else [],
        # At the time of the check, or a late label would stretch the trace's duration.
        start_time_unix_nano=checked,
        end_time_unix_nano=checked,
        attributes=_pairs(openinference),
        events=[trace.Span.Event(name=EVENT, time_unix_nano=at, attributes=_pairs(attributes))],
    )


def _annotator(score: Score) -> str | None:
    """`None` for a scorer of the user's, which may be of any kind."""
    if score.name.startswith(("review_", "user_")):
        return "HUMAN"
    return _ANNOTATORS.get(score.metadata.get("scorer", "").partition(":")[0])


def _attributes(score: Score) -> Attributes:
    value = score.value
    return {
        "gen_ai.evaluation.name": score.name,
        "gen_ai.evaluation.score.value": None if isinstance(value, str) else float(value),
        "gen_ai.evaluation.score.label": None if isinstance(value, float) else _label(value),
        "gen_ai.evaluation.explanation": score.comment,
        "gen_ai.response.id": None if _context(score)[1] else score.record_id,
        "session.id": score.session_id,
        "log.record.uid": _uid(score)[:16].hex(),
        "rag_guard.id": score.record_id,
        "rag_guard.score_id": score.id,
        **{f"rag_guard.{name}": text for name, text in score.metadata.items()},
    }


def _label(value: bool | str) -> str:
    return value if isinstance(value, str) else str(value).lower()


def _context(score: Score) -> tuple[bytes, bytes]:
    """The ids of the trace and the span. One that is not OpenTelemetry's is left empty."""
    trace_id = _id(score.trace_id, 16)
    return trace_id, trace_id and _id(score.observation_id, 8)


def _id(text: str | None, length: int) -> bytes:
    try:
        id = bytes.fromhex((text or "").removeprefix("0x").replace("-", ""))
    except ValueError:
        return b""
    return id if len(id) == length else b""


def _pairs(values: Attributes) -> list[KeyValue]:
    return [KeyValue(key=key, value=_any(each)) for key, each in values.items() if each is not None]


def _any(value: str | float) -> AnyValue:
    return AnyValue(string_value=value) if isinstance(value, str) else AnyValue(double_value=value)


def _time(score: Score) -> int:
    return _nanoseconds(score.given_at or score.timestamp)


def _nanoseconds(at: datetime) -> int:
    return round(at.timestamp() * 1e6) * 1_000


def _uid(score: Score) -> bytes:
    """The same for a repeat, but not for a changed label, since OTLP cannot overwrite."""
    return _digest(f"{score.id}/{score.value}/{_time(score)}")


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
