"""The protocol of sinks, and the scores that they receive."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from email.utils import mktime_tz, parsedate_tz
from typing import Literal, Protocol, Self, runtime_checkable

from rag_guard.types.assessment import UNDECIDED_RULE, WRONG_REFUSAL_RULE
from rag_guard.types.exchange import Exchange, Model
from rag_guard.types.record import Decision, Label, Record, Stage

_NAMESPACE = uuid.UUID("0c6f6d5e-8f0b-4c57-9d0e-7a1b6f3c2e44")
_FAULTS_OF_THE_BODY = (400, 409, 413, 422)
_ADVICE = {401: "check the keys", 403: "check the keys and the plan", 404: "check the URL"}


class Score(Model):
    """One named value about one answer.

    `id` and `timestamp` are the same whenever a name is sent again for the same answer,
    so that a receiver can overwrite instead of duplicating.
    """

    id: str
    name: str
    value: bool | float | str
    timestamp: datetime
    record_id: str
    trace_id: str | None = None
    observation_id: str | None = None
    trace_project: str | None = None
    run_id: str | None = None
    run_project: str | None = None
    run_dropped: bool = False
    user_id: str | None = None
    session_id: str | None = None
    metadata: dict[str, str] = {}  # noqa: RUF012 - pydantic copies defaults
    """Who made the score. Never users' text."""
    comment: str | None = None
    """Reasons or remarks that quote users' text; only for sinks with `send_text`."""
    exchange: Exchange | None = None
    """The answer's texts, on a score that `opens_trace`; only for sinks with `send_text`."""
    version: int = 0
    """Rises with each new value of one `id`, such as a changed label. 0 where none can follow."""
    given_at: datetime | None = None
    """When this value was queued."""
    repeat: bool = False
    """Whether an earlier attempt was made, which may have reached the receiver."""

    @property
    def opens_trace(self) -> bool:
        """True for exactly one score of each answer that has no trace."""
        return self.name == "action" and not self.trace_id


class Delivery(Model):
    """What became of one score."""

    status: Literal["accepted", "retry", "refused", "skipped"]
    """A refused score is kept. A skipped one was not meant for this sink, and is forgotten."""
    detail: str = ""
    """The cause of a retry or refusal. It is logged, so it holds no key and no users' text."""
    retry_after: float | None = None
    """Seconds for which the receiver asked to be left alone."""

    @classmethod
    def of_http(cls, status: int, retry_after: str | None = None) -> Self:
        """What an HTTP status and its `Retry-After` header mean for the scores in the request.

        Only a fault of the body refuses them. A wrong key or URL can be mended, so they wait.
        """
        if 200 <= status < 300:
            return cls(status="accepted")
        detail = f"HTTP {status}"
        if status in _FAULTS_OF_THE_BODY:
            return cls(status="refused", detail=detail)
        if advice := _ADVICE.get(404 if 300 <= status < 400 else status):
            detail += f"; {advice}"
        return cls(status="retry", detail=detail, retry_after=_seconds(retry_after or ""))


def _seconds(retry_after: str) -> float | None:
    try:
        date = parsedate_tz(retry_after)
        seconds = mktime_tz(date) - time.time() if date else float(retry_after)
    except (ValueError, OverflowError):
        return None
    return max(seconds, 0) if math.isfinite(seconds) else None


@runtime_checkable
class Sink(Protocol):
    """A batch of scores in, one `Delivery` for each out. If `send` raises, all are retried.

    A sink with `send_text = True` also gets comments. One with `close()` is closed with the guard.
    One whose `mirror` is a `Mirror` also gets the review queue.
    """

    @property
    def name(self) -> str: ...

    def send(self, scores: Sequence[Score]) -> Sequence[Delivery]: ...


class Mirror(Protocol):
    """A review queue elsewhere, which shows our items.

    A call that raises is repeated, after the error's `retry_after` seconds if it has any.
    A label that vanishes there is undone here, if the mirror has a method `keeps(record)` and
    that says that the other side still has the answer. Otherwise it may only have expired.
    """

    def target(self, record: Record) -> str:
        """What the other queue knows this answer by. It sends nothing."""

    def find(self, targets: Sequence[str]) -> Mapping[str, str]:
        """The ids of the items that exist for `targets`, by target."""

    def add(self, target: str) -> str:
        """Queue `target`, and return the new item's id."""

    def complete(self, item: str) -> None:
        """Take an item out of the other queue. One that is gone is no error."""

    def labels(self, since: datetime) -> Mapping[str, Label]:
        """The newest label of each target, among those given from `since` on."""


def addressed(
    scores: Sequence[Score], names: Iterable[str], sinks: Mapping[str, Sink]
) -> dict[str, Sequence[Score]]:
    """`scores` for each named sink, without users' text unless that sink asked for it."""
    bare = [s.model_copy(update={"comment": None}) if s.comment else s for s in scores]
    return {n: scores if getattr(sinks.get(n), "send_text", False) else bare for n in names}


def score_of(
    record: Record,
    name: str,
    value: bool | float | str,
    metadata: Mapping[str, str] | None = None,
    comment: str | None = None,
    version: int = 0,
) -> Score:
    """A score that lands on the trace of `record`."""
    return Score(
        id=str(uuid.uuid5(_NAMESPACE, f"{record.id}/{record.created_at.timestamp()}/{name}")),
        name=name,
        value=value,
        timestamp=record.created_at,
        record_id=record.id,
        trace_id=record.trace_id,
        observation_id=record.observation_id,
        trace_project=record.pipeline.trace_project,
        run_id=record.pipeline.run_id,
        run_project=record.pipeline.run_project,
        run_dropped=record.pipeline.run_dropped,
        user_id=record.user_id,
        session_id=record.session_id,
        metadata=dict(metadata or {}),
        comment=comment,
        version=version,
    )


def scores_of(record: Record, decision: Decision) -> list[Score]:
    """The scores that `decision` measured, named by its stage unless that is inline."""
    prefix = "" if decision.stage == Stage.INLINE else f"{decision.stage}_"
    metadata = {"scorer": decision.scorer, "settings_version": decision.settings_version}
    if decision.model:
        metadata["model"] = decision.model
    measured = {
        "faithfulness": decision.faithfulness,
        "coverage": decision.coverage,
        "risk": decision.risk,
        f"relevancy_{decision.relevancy_method or decision.scorer}": decision.relevancy,
    }
    scores = [
        score_of(record, prefix + name, value, metadata)
        for name, value in measured.items()
        if value is not None
    ]
    about = {**metadata, "grounding": decision.grounding, "served": record.served}
    reasons = [claim.reason for claim in decision.claims if claim.faulty]
    told = (UNDECIDED_RULE, WRONG_REFUSAL_RULE)
    reasons += [finding.message for finding in decision.findings if finding.rule in told]
    comment = "\n".join(reasons) or None
    action = score_of(record, f"{prefix}action", decision.action.value, about, comment)
    return [*scores, action]
