"""Exports over OTLP/HTTP by itself, because a provider would not say what was received."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

from rag_guard import ConfigError, Delivery, Score
from rag_guard.integration import needs_extra
from rag_guard_otel import _events

with needs_extra("otel"):
    import httpx

_OTLP = "OTEL_EXPORTER_OTLP"


class OtelSink:
    """Emits a `gen_ai.evaluation.result` event for each score, on the answer's trace and span.

    `endpoint` is the receiver's base URL. It and `headers` default to the `OTEL_EXPORTER_OTLP_*`
    variables. Events are log records; `as_spans` puts each in a child span instead, for
    receivers that take only traces. `send_text` adds reasons and remarks as explanations.

    No global provider is used or changed. OTLP cannot overwrite, so a repeat has the same
    `log.record.uid` or span id, and a changed label is a new event with the same
    `rag_guard.score_id`. A batch that is only partly accepted is kept as refused.

    With `as_spans`, Phoenix shows spans of the kind `EVALUATOR`, not annotations. Their project is
    that of the answer's span, or else the one in `OTEL_RESOURCE_ATTRIBUTES`, `PHOENIX_PROJECT` or
    `PHOENIX_PROJECT_NAME`.
    """

    def __init__(
        self,
        *,
        endpoint: str | None = None,
        headers: Mapping[str, str] | None = None,
        as_spans: bool = False,
        timeout: float = 10,
        send_text: bool = False,
        name: str = "otel",
    ) -> None:
        self.name, self.send_text = name, send_text
        self._as_spans, self._timeout = as_spans, timeout
        signal = "TRACES" if as_spans else "LOGS"
        exact = "" if endpoint else _variable(f"{_OTLP}_{signal}_ENDPOINT")
        base = endpoint or _variable(f"{_OTLP}_ENDPOINT")
        path = f"/v1/{signal.lower()}"
        self._url = exact or base.rstrip("/").removesuffix(path) + path
        if not self._url.startswith(("http://", "https://")):
            raise ConfigError(f"sinks: otel needs {_OTLP}_ENDPOINT, such as http://localhost:4318")
        protocol = _variable(f"{_OTLP}_{signal}_PROTOCOL") or _variable(f"{_OTLP}_PROTOCOL")
        if protocol == "grpc" and not endpoint:
            raise ConfigError(
                f"{_OTLP}_PROTOCOL is grpc, but the otel sink speaks OTLP/HTTP; give it the "
                'HTTP port, as in OtelSink(endpoint="http://localhost:4318")'
            )
        if headers is None:
            headers = _listed(f"{_OTLP}_{signal}_HEADERS") or _listed(f"{_OTLP}_HEADERS")
        self._headers = {**headers, "Content-Type": "application/x-protobuf"}
        self._resource = {"service.name": "rag-guard", **_listed("OTEL_RESOURCE_ATTRIBUTES")}
        if service := _variable("OTEL_SERVICE_NAME"):
            self._resource["service.name"] = service
        if project := _variable("PHOENIX_PROJECT") or _variable("PHOENIX_PROJECT_NAME"):
            self._resource.setdefault(_events.PROJECT, project)

    def send(self, scores: Sequence[Score]) -> list[Delivery]:
        if not self.send_text:
            scores = [score.model_copy(update={"comment": None}) for score in scores]
        with httpx.Client(headers=self._headers, timeout=self._timeout) as http:
            return self._export(http, scores)

    def __repr__(self) -> str:
        return f"OtelSink(as_spans={self._as_spans}, send_text={self.send_text})"

    def _export(self, http: httpx.Client, scores: Sequence[Score]) -> list[Delivery]:
        encode = _events.as_spans if self._as_spans else _events.as_logs
        try:
            response = http.post(self._url, content=encode(scores, self._resource))
        except httpx.HTTPError as error:
            return [Delivery(status="retry", detail=type(error).__name__)] * len(scores)
        if response.is_success and response.text.lstrip().startswith("<"):
            detail = "the reply is a web page; check the URL"
            return [Delivery(status="retry", detail=detail)] * len(scores)
        if response.is_success and _events.rejected(response.content):
            # OTLP neither says which were left out nor allows an automatic second try.
            detail = "the receiver left out part of their batch"
            return [Delivery(status="refused", detail=detail)] * len(scores)
        if response.status_code in (404, 405) and not self._as_spans:
            detail = (
                f"HTTP {response.status_code}; check the URL, and if the receiver takes only "
                "traces, as Phoenix does, use OtelSink(as_spans=True)"
            )
            return [Delivery(status="retry", detail=detail)] * len(scores)
        outcome = Delivery.of_http(response.status_code, response.headers.get("Retry-After"))
        if outcome.status == "refused" and (half := len(scores) // 2):
            return self._export(http, scores[:half]) + self._export(http, scores[half:])
        return [outcome] * len(scores)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _listed(name: str) -> dict[str, str]:
    """A variable of the form "key=value,key=value"."""
    pairs = (entry.partition("=") for entry in _variable(name).split(","))
    return {key.strip(): unquote(value.strip()) for key, equals, value in pairs if equals}
