"""LangSmith's feedback API over plain HTTP."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from typing import Any

from rag_guard import ConfigError, Delivery, Score
from rag_guard.integration import needs_extra

with needs_extra("langsmith"):
    import httpx

_CLOUD = "https://api.smith.langchain.com"
_RUNS_ARRIVE_WITHIN = timedelta(hours=1)
_NO_RUN = Delivery(status="refused", detail="the answer has no LangSmith run id")
_UNKNOWN_RUN = Delivery(status="refused", detail="LangSmith has no such run; is tracing on?")
_FOREIGN = Delivery(status="retry", detail="the reply is not LangSmith's; check the URL")
_EARLY = Delivery(status="retry", detail="the run has not reached LangSmith yet")
_DROPPED = Delivery(status="skipped")


class _Outage(Exception):
    """LangSmith cannot be used now, whatever is sent to it."""

    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery.model_copy(update={"status": "retry"})


class LangSmithSink:
    """Adds each score as feedback to the run in the answer's `Pipeline.run_id`.

    Arguments that are left out come from the `LANGSMITH_*` variables of LangSmith's own SDK.
    `project` is for answers whose `Pipeline.run_project` does not name one.
    `send_text` adds reasons and remarks as comments. `extend_retention` lets feedback move its
    trace to the longer and dearer retention, which LangSmith would otherwise do for every answer.

    The scores of a run that was sampled out (`Pipeline.run_dropped`) are skipped. Those of a run
    that has not reached LangSmith wait for an hour and are then refused, and those without a run id
    are refused at once.
    """

    def __init__(
        self,
        *,
        api_key: str | None = None,
        api_url: str | None = None,
        project: str | None = None,
        timeout: float = 10,
        send_text: bool = False,
        extend_retention: bool = False,
        name: str = "langsmith",
    ) -> None:
        self.name, self.send_text = name, send_text
        if not (key := (api_key or _variable("API_KEY")).strip()):
            raise ConfigError("sinks: LangSmith needs LANGSMITH_API_KEY")
        self._headers = {"x-api-key": key}
        if workspace := _variable("WORKSPACE_ID"):
            self._headers["x-tenant-id"] = workspace
        self._url = api_url or _variable("ENDPOINT") or _CLOUD
        if not self._url.startswith(("http://", "https://")):
            raise ConfigError("LANGSMITH_ENDPOINT: give a URL such as https://host")
        hosted = os.environ.get("HOSTED_LANGSERVE_PROJECT_NAME")
        self._project = (
            project or hosted or _variable("PROJECT") or _variable("SESSION") or "default"
        )
        self._timeout, self._extend_retention = timeout, extend_retention

    def send(self, scores: Sequence[Score]) -> list[Delivery]:
        deliveries: list[Delivery] = []
        with httpx.Client(base_url=self._url, headers=self._headers, timeout=self._timeout) as http:
            # For one batch only, as a project that is deleted and made anew has another id.
            project_id = cache(partial(_project_id, http))
            try:
                for score in scores:
                    deliveries.append(self._send_one(http, project_id, score))
            except httpx.HTTPError as error:
                outage = Delivery(status="retry", detail=type(error).__name__)
            except _Outage as error:
                outage = error.delivery
            else:
                return deliveries
        return deliveries + [outage] * (len(scores) - len(deliveries))

    def __repr__(self) -> str:
        return f"LangSmithSink(project={self._project!r}, send_text={self.send_text})"

    def _send_one(
        self, http: httpx.Client, project_id: Callable[[str], str | None], score: Score
    ) -> Delivery:
        if score.run_dropped:
            return _DROPPED
        try:
            run = uuid.UUID(score.run_id or "")
        except ValueError:
            return _NO_RUN
        overdue = score.repeat and datetime.now(UTC) - score.timestamp > _RUNS_ARRIVE_WITHIN
        project = score.run_project or self._project
        if (session := project_id(project)) is None:
            detail = f"there is no project {project!r} yet"
            return Delivery(status="refused" if overdue else "retry", detail=detail)
        said = self._said(score)
        feedback = {
            "id": score.id,
            "run_id": str(run),
            "session_id": session,
            "key": score.name,
            "created_at": score.timestamp.isoformat(),
            "feedback_source": {
                "type": "api",
                "metadata": {**score.metadata, "rag_guard_id": score.record_id},
            },
            "extend_trace_retention": self._extend_retention,
            **{name: value for name, value in said.items() if value is not None},
        }
        response = http.post("feedback", json=feedback)
        if response.status_code == 409:
            response = http.patch(f"feedback/{score.id}", json=said)
        if response.status_code == 404:
            return _UNKNOWN_RUN if overdue else _EARLY
        return _outcome(response)

    def _said(self, score: Score) -> dict[str, Any]:
        # LangSmith stores four decimal places.
        value = round(score.value, 4) if isinstance(score.value, float) else score.value
        kind = "value" if isinstance(value, str) else "score"
        # The other kind is cleared: a label that is withdrawn turns from a score into a word.
        return {
            "score": None,
            "value": None,
            kind: value,
            "comment": score.comment if self.send_text else None,
        }


def _project_id(http: httpx.Client, name: str) -> str | None:
    """Feedback must name its run's project by id."""
    response = http.get("sessions", params={"name": name, "limit": 1})
    if (outcome := _outcome(response)).status != "accepted":
        raise _Outage(outcome)
    return next((str(project["id"]) for project in response.json()), None)


def _outcome(response: httpx.Response) -> Delivery:
    """Raises `_Outage` in place of a retry."""
    if response.is_success and response.content:
        try:
            response.json()
        except ValueError:
            raise _Outage(_FOREIGN) from None  # A proxy's login page also comes with status 200.
    outcome = Delivery.of_http(response.status_code, response.headers.get("Retry-After"))
    if outcome.status == "retry":
        raise _Outage(outcome)
    return outcome


def _variable(name: str) -> str:
    value = os.environ.get(f"LANGSMITH_{name}") or os.environ.get(f"LANGCHAIN_{name}", "")
    return value.strip().strip("\"'")
