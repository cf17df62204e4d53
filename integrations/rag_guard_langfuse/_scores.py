"""Writes scores, in whichever format the server takes."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rag_guard import Delivery
from rag_guard_langfuse._api import FOREIGN, LangfuseApi, Rejected, Unavailable, parsed

ACCEPTED = Delivery(status="accepted")

ScoreBody = dict[str, Any]
PostScores = Callable[[LangfuseApi, Sequence[ScoreBody]], None]
"""Posts scores. Raises `Rejected` unless the server took them all."""


def _as_list(api: LangfuseApi, bodies: Sequence[ScoreBody]) -> None:
    """For servers from 4.59."""
    response = api.request("POST", "scores", bodies)
    if response.status_code == 207:
        if parsed(response).get("rejected") != 0:
            raise Rejected(response)
    elif response.status_code != 202 and "id" not in parsed(response):
        raise Unavailable(FOREIGN)


def _as_events(api: LangfuseApi, bodies: Sequence[ScoreBody]) -> None:
    """For older servers, which keep a score's timestamp only when it comes this way."""
    # The server drops an event whose id it has just seen, and a changed label must get through.
    events = [
        {
            "id": str(uuid.uuid4()),
            "type": "score-create",
            "timestamp": body["timestamp"],
            "body": _undated(body),
        }
        for body in bodies
    ]
    response = api.request("POST", "ingestion", {"batch": events}, optional=True)
    reply = parsed(response)
    for error in reply.get("errors", ()):
        if (outcome := Delivery.of_http(error["status"])).status == "retry":
            raise Unavailable(outcome.detail)
    if reply.get("errors"):
        raise Rejected(response)
    if len(reply.get("successes", ())) != len(events):
        raise Unavailable(FOREIGN)


def _as_one(api: LangfuseApi, bodies: Sequence[ScoreBody]) -> None:
    """For an older server without the ingestion endpoint. It dates the score on arrival."""
    (body,) = bodies
    if "id" not in api.call("POST", "scores", _undated(body)):
        raise Unavailable(FOREIGN)


_FORMATS = (_as_list, _as_events, _as_one)


class ScoreWriter:
    """Finds the server's format, and the scores that it rejects."""

    def __init__(self, api: LangfuseApi) -> None:
        self._api = api
        self._format: PostScores = _as_list

    def write(self, bodies: dict[int, ScoreBody]) -> Iterator[tuple[int, Delivery]]:
        """The server does not say which scores of a list it rejects, so halve the list."""
        places = list(bodies)
        if len(places) == 1:
            yield places[0], self._write_one(bodies[places[0]])
        elif self._format is not _as_one and not self._fault(self._format, *bodies.values()):
            yield from ((place, ACCEPTED) for place in places)
        else:
            for half in (places[: len(places) // 2], places[len(places) // 2 :]):
                yield from self.write({place: bodies[place] for place in half})

    def _write_one(self, body: ScoreBody) -> Delivery:
        usual = self._format
        fault = self._fault(usual, body)
        for other in (each for each in _FORMATS if each is not usual):
            if fault is None or not fault.of_the_format:
                break
            second = self._fault(other, body)
            if second is None or not second.of_the_format:
                fault = second
            # A server may take several formats. Only a second refusal rules the usual one out.
            if fault is None and self._fault(usual, body):
                self._format = other
        if fault is None:
            return ACCEPTED
        reply = "" if body["comment"] else f": {self._api.quote(fault.reply)}"
        return Delivery(status="refused", detail=f"{fault}{reply}")

    def _fault(self, post: PostScores, *bodies: ScoreBody) -> Rejected | None:
        try:
            post(self._api, bodies)
        except Rejected as error:
            return error
        return None


def _undated(body: ScoreBody) -> ScoreBody:
    return {key: value for key, value in body.items() if key != "timestamp"}
