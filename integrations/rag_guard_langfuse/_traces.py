"""Where an answer's scores land, and the trace that is made for an answer without one."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from rag_guard import Exchange, Score
from rag_guard_langfuse._api import LangfuseApi, Rejected, Unavailable, batches

_LEVELS = {"flag": "WARNING", "block": "WARNING"}
_TEXT_LENGTH = 30_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class TraceTarget(NamedTuple):
    trace: str
    observation: str | None


def target_of(id: str, at: datetime, trace: str | None, observation: str | None) -> TraceTarget:
    """The application's own trace, or else one whose ids follow from the answer's."""
    if trace:
        return TraceTarget(trace, observation or None)
    # The same as `Langfuse.create_trace_id(seed=id)`, so that users can link to it.
    return TraceTarget(_digest(id)[:32], _digest(f"{id}/{_nanoseconds(at)}")[:16])


def score_target(score: Score) -> TraceTarget:
    return target_of(score.record_id, score.timestamp, score.trace_id, score.observation_id)


def create(api: LangfuseApi, scores: Sequence[Score], environment: str | None) -> None:
    """Make the traces of `scores`. Langfuse 4 keeps a span that is sent twice as two."""
    made = _existing(api, [score for score in scores if score.repeat])
    new = [score for score in scores if score_target(score).observation not in made]
    spans = {place: _span(score, environment) for place, score in enumerate(new)}
    for batch in batches(spans):
        scope = {"scope": {"name": "rag-guard"}, "spans": [spans[place] for place in batch]}
        resource = {"attributes": _attributes({"service.name": "rag-guard"})}
        body = {"resourceSpans": [{"resource": resource, "scopeSpans": [scope]}]}
        api.call("POST", "otel/v1/traces", body)


def _existing(api: LangfuseApi, scores: Sequence[Score]) -> set[str]:
    if not scores:
        return set()
    ids = [score_target(score).observation for score in scores]
    condition = {"type": "stringOptions", "column": "id", "operator": "any of", "value": ids}
    start = min(score.timestamp for score in scores) - timedelta(seconds=1)
    query = {"filter": json.dumps([condition]), "fromStartTime": api_time(start)}
    try:
        return {each["id"] for each in api.pages("v2/observations", fields="core", **query)}
    except (Rejected, Unavailable) as error:
        # Langfuse 3 has no such listing, and merges a repeated span by itself.
        if isinstance(error, Unavailable) and error.status not in (403, 404, 405, 501):
            raise
        return set()


def api_time(at: datetime) -> str:
    return at.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _span(score: Score, environment: str | None) -> dict[str, Any]:
    target, at = score_target(score), str(_nanoseconds(score.timestamp))
    attributes = {
        "langfuse.trace.name": "rag-guard",
        "langfuse.environment": environment,
        "langfuse.observation.type": "guardrail",
        "langfuse.observation.level": _LEVELS.get(str(score.value)),
        "langfuse.observation.metadata.rag_guard_id": score.record_id,
        "user.id": score.user_id,
        "session.id": score.session_id,
        **(_texts(score.exchange) if score.exchange else {}),
    }
    return {
        "traceId": target.trace,
        "spanId": target.observation,
        "name": "rag-guard",
        "kind": 1,
        "startTimeUnixNano": at,
        "endTimeUnixNano": at,
        "attributes": _attributes(attributes),
    }


def _texts(exchange: Exchange) -> dict[str, str]:
    texts = [passage.text for passage in exchange.contexts]
    share = 2 * _TEXT_LENGTH // max(len(texts), 1)
    fits = sum(map(len, texts)) <= 2 * _TEXT_LENGTH
    given = {
        "question": shortened(exchange.question),
        "passages": [text if fits else shortened(text, share) for text in texts],
    }
    return {
        "langfuse.observation.input": json.dumps(given, ensure_ascii=False),
        "langfuse.observation.output": shortened(exchange.answer),
    }


def shortened(text: str, length: int = _TEXT_LENGTH) -> str:
    """`text`, cut visibly where it could push a request over the server's limit."""
    return text if len(text) <= length else f"{text[:length]} […]"


def _attributes(values: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": {"stringValue": text}} for key, text in values.items() if text]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _nanoseconds(at: datetime) -> int:
    return (at - _EPOCH) // timedelta(microseconds=1) * 1_000
