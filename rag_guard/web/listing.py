"""The pages that find answers: the list with its archiving, and the causes of faults."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic import ValidationError

from rag_guard._util.display import words
from rag_guard.errors import InputError
from rag_guard.monitoring.trends import periods
from rag_guard.store import archive, causes, rollups
from rag_guard.store.browse import Filter, browse
from rag_guard.store.causes import CauseKind
from rag_guard.store.queue import Reason
from rag_guard.store.rollups import READ_TIMEOUT
from rag_guard.types.assessment import Grounding
from rag_guard.types.exchange import Model
from rag_guard.types.verdict import Action, Served
from rag_guard.web.access import reviewer
from rag_guard.web.site import in_address, page, site_of

router = APIRouter(dependencies=[Depends(reviewer)])
_CHOICES = {
    "action": [*Action, "flag_or_block"],
    "review": ["pending", "archived", "labelled", "grounded", "ungrounded"],
    "reason": list(Reason),
    "served": list(Served),
    "grounding": list(Grounding),
}
_DAY = len("2026-01-31")


class ArchiveRequest(Model):
    older_than_days: float
    below_risk: float | None = None
    reason: Reason | None = None
    dry_run: bool = False


class UnarchiveRequest(Model):
    at: float


@router.get("/answers")
def answers(request: Request, after: str | None = None) -> Response:
    site, given = site_of(request), _given(request, *Filter.model_fields)
    found, fault, behind = None, None, ""
    try:
        chosen = _filter(given)
        found = browse(site.store, chosen, after=after, redact=site.settings.redact)
    except InputError as error:
        chosen, fault = Filter(), str(error)
    with site.store.read() as connection:
        archived_at = archive.latest(connection, site.store.guard)
        if chosen.behind:
            behind = causes.name_of(connection, site.store.guard, chosen.behind)
    values: dict[str, Any] = {"found": found, "fault": fault, "given": given, "after": after}
    values |= {"choices": _CHOICES, "behind": behind, "archived_at": archived_at}
    return page(request, "answers.html", 400 if fault else 200, **values)


@router.post("/archive")
def close(request: Request, asked: ArchiveRequest) -> dict[str, Any]:
    done = site_of(request).queue.archive(**dict(asked))
    return {**dict(done), "message": done.summary("This archives" if asked.dry_run else "Archived")}


@router.post("/unarchive")
def reopen(request: Request, asked: UnarchiveRequest) -> dict[str, Any]:
    done = site_of(request).queue.unarchive(asked.at)
    return {**dict(done), "message": done.summary("Brought back")}


@router.get("/causes")
def what_to_fix(request: Request, days: int = 7) -> Response:
    store, given = site_of(request).store, _given(request, "since", "until", "tag")
    dated = "since" in given or "until" in given
    if not dated:
        given["since"] = in_address(datetime.fromtimestamp(periods(days).start, UTC))
    among = _filter(given)
    complete = rollups.catch_up(store, READ_TIMEOUT) and causes.catch_up(store, READ_TIMEOUT)
    with store.read() as connection:
        rankings = {
            kind: causes.ranking(connection, store.guard, kind, among) for kind in CauseKind
        }
    values: dict[str, Any] = {"rankings": rankings, "given": given, "complete": complete}
    return page(request, "causes.html", days=None if dated else days, **values)


def _given(request: Request, *names: str) -> dict[str, str]:
    return {name: value for name in names if (value := request.query_params.get(name, "").strip())}


def _filter(given: dict[str, str]) -> Filter:
    """`until` takes in the whole of a day, and stops short of a time."""
    fields: dict[str, Any] = dict(given)
    for name in given.keys() & {"since", "until"}:
        try:
            moment = datetime.fromisoformat(given[name])
            moment += timedelta(name == "until" and len(given[name]) <= _DAY)
        except (ValueError, OverflowError):
            raise InputError(f"{words(name)}: give a day, such as 2026-01-31") from None
        fields[name] = moment.replace(tzinfo=moment.tzinfo or UTC)
    try:
        return Filter(**fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{words(str(fault['loc'][0]))}: {fault['msg']}") from None
