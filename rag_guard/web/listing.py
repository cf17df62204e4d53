"""The list of answers, and archiving in bulk."""

from __future__ import annotations

from datetime import UTC, date, datetime, time
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic import ValidationError

from rag_guard._util.display import words
from rag_guard.errors import InputError
from rag_guard.store.browse import Filter, browse
from rag_guard.store.queue import Reason
from rag_guard.store.reviews import Archived
from rag_guard.types.assessment import Grounding
from rag_guard.types.exchange import Model
from rag_guard.types.verdict import Action, Served
from rag_guard.web.access import reviewer
from rag_guard.web.site import page, site_of

router = APIRouter(dependencies=[Depends(reviewer)])

_CHOICES = {
    "action": list(Action),
    "review": ["pending", "archived", "labelled", "grounded", "ungrounded"],
    "reason": list(Reason),
    "served": list(Served),
    "grounding": list(Grounding),
}


class ArchiveRequest(Model):
    older_than_days: float
    below_risk: float | None = None
    reason: Reason | None = None


@router.get("/answers")
def answers(request: Request, after: str | None = None) -> Response:
    asked = {name: request.query_params.get(name, "").strip() for name in Filter.model_fields}
    given = {name: value for name, value in asked.items() if value}
    found, fault = None, None
    try:
        found = browse(site_of(request).store, _filter(given), after=after)
    except InputError as error:
        fault = str(error)
    values = {"found": found, "fault": fault, "given": given, "after": after, "choices": _CHOICES}
    return page(request, "answers.html", 400 if fault else 200, **values)


@router.post("/archive")
def archive(request: Request, asked: ArchiveRequest) -> Archived:
    return site_of(request).queue.archive(**dict(asked))


def _filter(given: dict[str, str]) -> Filter:
    fields: dict[str, Any] = dict(given)
    for name, edge in (("since", time.min), ("until", time.max)):
        if name in given:
            try:
                fields[name] = datetime.combine(date.fromisoformat(given[name]), edge, UTC)
            except ValueError:
                raise InputError(f"{words(name)}: give a day, such as 2026-01-31") from None
    try:
        return Filter(**fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{words(str(fault['loc'][0]))}: {fault['msg']}") from None
