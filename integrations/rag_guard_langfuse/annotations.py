"""A Langfuse annotation queue as the mirror of the guard's review queue."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any
from urllib.parse import quote

from rag_guard import GuardError, Label, Record
from rag_guard_langfuse.api import Api, Unavailable
from rag_guard_langfuse.traces import api_time, target_of

_SCORE = "grounded"
_QUESTION = "Do the retrieved passages support everything that the answer says?"

Entry = dict[str, Any]


class AnnotationQueue:
    """A `Mirror`. Its targets are "TRACE/<id>" and "OBSERVATION/<id>"."""

    def __init__(self, api: Api, name: str) -> None:
        self._api, self._name = api, name

    def target(self, record: Record) -> str:
        at = target_of(record.id, record.created_at, record.trace_id, record.observation_id)
        return _target(*at)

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
        verdicts: dict[str, Entry] = {}
        corrections: dict[str, Entry] = {}
        for target, score in sorted(self._annotations(since), key=lambda each: _changed(each[1])):
            if score["dataType"] == "CORRECTION":
                corrections[target] = score
            elif (score["name"], score["dataType"]) == (_SCORE, "BOOLEAN"):
                verdicts[target] = score
        return {at: _label(verdict, corrections.get(at)) for at, verdict in verdicts.items()}

    def _annotations(self, since: datetime) -> Iterator[tuple[str, Entry]]:
        # Our own scores have the source API, so a label that we sent never comes back.
        query = {"source": "ANNOTATION", "queueId": self._id, "fromTimestamp": api_time(since)}
        try:
            for score in self._api.pages("v3/scores", fields="details,subject,annotation", **query):
                yield f"{score['subject']['kind'].upper()}/{score['subject']['id']}", score
        except Unavailable as error:
            if error.status != 404:
                raise
            for score in self._api.pages("v2/scores", **query):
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
        for queue in api.pages("annotation-queues"):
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
        return str(api.call("POST", "annotation-queues", queue)["id"])


def _target(trace: str | None, observation: str | None) -> str:
    return f"OBSERVATION/{observation}" if observation else f"TRACE/{trace}"


def _changed(score: Entry) -> datetime:
    return datetime.fromisoformat(score["updatedAt"])


def _label(verdict: Entry, correction: Entry | None) -> Label:
    corrected = correction and (correction.get("stringValue") or correction["value"])
    return Label(
        grounded=bool(verdict["value"]),
        reviewer=verdict.get("authorUserId") or "unknown",
        note=verdict.get("comment") or None,
        correction=corrected or None,
        created_at=max(_changed(verdict), _changed(correction or verdict)),
    )
