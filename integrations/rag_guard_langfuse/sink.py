"""Puts scores on Langfuse's traces."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from rag_guard import ConfigError, Delivery, Score
from rag_guard_langfuse import _traces
from rag_guard_langfuse._annotations import AnnotationQueue
from rag_guard_langfuse._api import LangfuseApi, Rejected, Unavailable, batches, variable
from rag_guard_langfuse._scores import ACCEPTED, ScoreBody, ScoreWriter

_ENVIRONMENT = re.compile(r"(?!langfuse)[a-z0-9_-]{1,40}")
_TYPES = {bool: "BOOLEAN", float: "NUMERIC", str: "CATEGORICAL"}


class LangfuseSink:
    """Puts each answer's scores on its Langfuse trace, and makes a trace where it has none.

    Arguments that are left out come from the `LANGFUSE_*` variables of Langfuse's own SDK.
    With `send_text`, reasons and remarks go along as comments, and a trace that is made here
    shows the question, the passages and the answer. `review_queue` names an annotation queue
    that mirrors the guard's review queue; it is created if it does not exist.

    A trace that is made here has the id `Langfuse.create_trace_id(seed=verdict.id)`. The sink
    ignores `LANGFUSE_TRACING_ENABLED` and `LANGFUSE_SAMPLE_RATE`; a span that was sampled out
    counts as none.

    Batches go to `/api/public/scores` from Langfuse 4.59 on, and to `/api/public/ingestion` before.
    If a proxy closes that path, scores go one by one and are dated on arrival, so a repeat on
    another UTC day becomes a second score.

    Langfuse does not date an edit, so all labels of the queue are read every 30 seconds, plus 10
    for each hundred labels. A changed score, comment or correction is a new label, and a cleared
    score undoes it. Where several answers share one observation, its label is ignored with a
    warning. If the plan allows no further queue, a warning names the one that exists.
    """

    def __init__(
        self,
        *,
        public_key: str | None = None,
        secret_key: str | None = None,
        base_url: str | None = None,
        environment: str | None = None,
        timeout: float | None = None,
        send_text: bool = False,
        review_queue: str | None = None,
        name: str = "langfuse",
    ) -> None:
        self.name, self.send_text = name, send_text
        self._api = LangfuseApi(public_key, secret_key, base_url, timeout)
        self._environment = environment or variable("LANGFUSE_TRACING_ENVIRONMENT") or None
        if self._environment and not _ENVIRONMENT.fullmatch(self._environment):
            raise ConfigError(
                "LANGFUSE_TRACING_ENVIRONMENT: Langfuse takes up to 40 lowercase letters, digits, "
                "hyphens and underscores, not starting with 'langfuse'"
            )
        self.mirror = AnnotationQueue(self._api, review_queue) if review_queue else None
        self._writer = ScoreWriter(self._api)

    def send(self, scores: Sequence[Score]) -> list[Delivery]:
        bodies = {place: self._body(score) for place, score in enumerate(scores)}
        done: dict[int, Delivery] = {}
        others = ACCEPTED
        try:
            for batch in batches(bodies):
                for place, delivery in self._writer.write({n: bodies[n] for n in batch}):
                    done[place] = delivery
        except Unavailable as error:
            others = error.delivery
        # Traces go last: a score can be repeated without harm, and a trace cannot.
        taken = [place for place, delivery in done.items() if delivery == ACCEPTED]
        if untraced := [place for place in taken if scores[place].opens_trace]:
            done |= dict.fromkeys(untraced, self._trace([scores[place] for place in untraced]))
        return [done.get(place, others) for place in bodies]

    def close(self) -> None:
        self._api.close()

    def __repr__(self) -> str:
        return f"LangfuseSink(base_url={str(self._api.url)!r}, send_text={self.send_text})"

    def _body(self, score: Score) -> ScoreBody:
        target = _traces.score_target(score)
        comment = score.comment if self.send_text else None
        body = {
            "id": score.id,
            "timestamp": _traces.api_time(_ordered_time(score)),
            "traceId": target.trace,
            "observationId": target.observation,
            "name": score.name,
            "value": int(score.value) if isinstance(score.value, bool) else score.value,
            "dataType": _TYPES[type(score.value)],
            "environment": self._environment,
            "metadata": {**score.metadata, "rag_guard_id": score.record_id},
        }
        body = {key: value for key, value in body.items() if value is not None}
        # Only a null clears the comment of an earlier version.
        return body | {"comment": _traces.shortened(comment) if comment else None}

    def _trace(self, scores: Sequence[Score]) -> Delivery:
        if not self.send_text:
            scores = [score.model_copy(update={"exchange": None}) for score in scores]
        try:
            _traces.create(self._api, scores, self._environment)
        except Unavailable as error:
            return error.delivery
        except Rejected as error:
            return Delivery(status="refused", detail=f"{error} for the trace")
        return ACCEPTED


def _ordered_time(score: Score) -> datetime:
    """The answer's time, and a millisecond more for each version.

    Langfuse merges a score's versions in the order of their timestamps, and settles a tie by
    chance. One on another UTC day would be stored as a second score.
    """
    at = score.timestamp.astimezone(UTC)
    if not score.version:
        return at
    last_second = at.replace(hour=23, minute=59, second=59, microsecond=0)
    later = min(at, last_second) + timedelta(milliseconds=score.version)
    return min(later, last_second + timedelta(milliseconds=999))
