"""A Langfuse annotation queue as the mirror of the guard's review queue."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any
from urllib.parse import quote

from rag_guard import GuardError, Label, Record
from rag_guard_langfuse._api import LangfuseApi, Unavailable
from rag_guard_langfuse._traces import TraceTarget, api_time, shortened, target_of

_SCORE, _CORRECTION = "grounded", "output"
_LONGEST_TEXT = 99_000
_PLAN_RETRY_SECONDS = 3_600
_QUESTION = "Do the retrieved passages support everything that the answer says?"

RemoteScore = dict[str, Any]


class AnnotationQueue:
    """A `Mirror`. Its targets are "TRACE/<id>" and "OBSERVATION/<id>"."""

    def __init__(self, api: LangfuseApi, name: str) -> None:
        self._api, self._name = api, name

    def target(self, record: Record) -> str:
        return _target(*_place(record))

    def find(self, targets: Sequence[str]) -> Mapping[str, str]:
        with self._queue_may_be_gone():
            items = self._api.pages(self._items)
            queued = ((f"{item['objectType']}/{item['objectId']}", item["id"]) for item in items)
            return {target: id for target, id in queued if target in targets}

    def add(self, target: str) -> str:
        kind, _, id = target.partition("/")
        with self._queue_may_be_gone():
            item = self._api.call("POST", self._items, {"objectType": kind, "objectId": id})
        return str(item["id"])

    def complete(self, item: str) -> None:
        path = f"{self._items}/{quote(item, safe='')}"
        try:
            self._api.call("PATCH", path, {"status": "COMPLETED"})
        except Unavailable as error:
            if error.status != 404:
                raise

    def labels(self, since: datetime) -> Mapping[str, Label]:
        verdicts: dict[str, RemoteScore] = {}
        corrections: dict[str, RemoteScore] = {}
        # Our own scores have the source API, so a label that we sent never comes back. The queue
        # is no filter: Langfuse leaves it off a correction, and off an edit on the trace's page.
        found = self._scores([_SCORE, _CORRECTION], since, source="ANNOTATION")
        for target, score in sorted(found, key=lambda each: _changed(each[1])):
            if score["dataType"] == "CORRECTION":
                corrections[target] = score
            elif (score["name"], score["dataType"]) == (_SCORE, "BOOLEAN"):
                verdicts[target] = score
        return {at: _label(verdict, corrections.get(at)) for at, verdict in verdicts.items()}

    def keeps(self, record: Record) -> bool:
        """The answer's own score is older than any label, so retention would take it first."""
        since = record.created_at - timedelta(seconds=1)
        found = self._scores(["action"], since, traceId=_place(record).trace)
        return any((s.get("metadata") or {}).get("rag_guard_id") == record.id for _, s in found)

    def _scores(
        self, names: Sequence[str], since: datetime, **query: str
    ) -> Iterator[tuple[str, RemoteScore]]:
        """Each with its target."""
        query["fromTimestamp"], fields = api_time(since), "details,subject,annotation"
        try:
            for score in self._api.pages("v3/scores", name=",".join(names), fields=fields, **query):
                yield f"{score['subject']['kind'].upper()}/{score['subject']['id']}", score
        except Unavailable as error:
            if error.status != 404:
                raise
            for name in names:
                for score in self._api.pages("v2/scores", name=name, **query):
                    yield _target(score.get("traceId"), score.get("observationId")), score

    @contextmanager
    def _queue_may_be_gone(self) -> Iterator[None]:
        try:
            yield
        except Unavailable as error:
            if error.status == 404:
                self.__dict__.pop("_id", None)
            raise

    @property
    def _items(self) -> str:
        return f"annotation-queues/{quote(self._id, safe='')}/items"

    @cached_property
    def _id(self) -> str:
        """The queue's id. The queue and its score are created if need be."""
        api = self._api
        configs = [
            config["id"]
            for config in api.pages("score-configs")
            if (config["name"], config["dataType"]) == (_SCORE, "BOOLEAN")
            and not config["isArchived"]
        ]
        queues = list(api.pages("annotation-queues"))
        for queue in queues:
            if self._name in (queue["name"], queue["id"]):
                if set(configs).isdisjoint(queue["scoreConfigIds"]):
                    raise GuardError(
                        f"add a boolean score config named {_SCORE!r} to the Langfuse queue "
                        f"{self._name!r}, so that reviewers can give their verdict"
                    )
                return str(queue["id"])
        if not configs:
            config = {"name": _SCORE, "dataType": "BOOLEAN", "description": _QUESTION}
            configs = [api.call("POST", "score-configs", config)["id"]]
        queue = {"name": self._name, "description": _QUESTION, "scoreConfigIds": configs[:1]}
        try:
            return str(api.call("POST", "annotation-queues", queue)["id"])
        except Unavailable as error:
            if error.status != 405 or not queues:
                raise
            existing = ", ".join(repr(each["name"]) for each in queues)
            raise Unavailable(
                "the Langfuse plan allows no further annotation queue; "
                f"set review_queue to one that exists: {existing}",
                _PLAN_RETRY_SECONDS,
            ) from None


def _place(record: Record) -> TraceTarget:
    return target_of(record.id, record.created_at, record.trace_id, record.observation_id)


def _target(trace: str | None, observation: str | None) -> str:
    return f"OBSERVATION/{observation}" if observation else f"TRACE/{trace}"


def _changed(score: RemoteScore) -> datetime:
    return datetime.fromisoformat(score["updatedAt"])


def _label(verdict: RemoteScore, correction: RemoteScore | None) -> Label:
    corrected = correction and (correction.get("stringValue") or correction["value"])
    return Label(
        grounded=bool(verdict["value"]),
        reviewer=verdict.get("authorUserId") or "unknown",
        note=shortened(verdict.get("comment") or "", _LONGEST_TEXT) or None,
        correction=shortened(corrected or "", _LONGEST_TEXT) or None,
        created_at=max(_changed(verdict), _changed(correction or verdict)),
    )
