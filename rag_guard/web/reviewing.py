"""The pages that list and show answers, and what their keys do. A request names its answer."""

from __future__ import annotations

import hashlib
import os
import re
from datetime import UTC, date, datetime, time
from functools import partial
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydantic import StrictBool, ValidationError

from rag_guard._util.display import words
from rag_guard.errors import InputError
from rag_guard.store import queue_stats
from rag_guard.store.browse import Filter, browse
from rag_guard.store.queue import Reason
from rag_guard.store.reviews import Archived, ReviewItem
from rag_guard.types.assessment import Grounding
from rag_guard.types.exchange import Model, Text
from rag_guard.types.record import Issue, Label, Record
from rag_guard.types.verdict import Action, Served
from rag_guard.web import marking
from rag_guard.web.access import Reviewer, reviewer
from rag_guard.web.site import page, site_of

router = APIRouter()
_CHOICES = {
    "action": list(Action),
    "review": ["pending", "archived", "labelled", "grounded", "ungrounded"],
    "reason": list(Reason),
    "served": list(Served),
    "grounding": list(Grounding),
}
_FIELD = re.compile(r"\{(\w+)\}")
_BASE = re.compile(r"https?://[\w.:\[\]-]+(/[\w./~-]*)?", re.ASCII)


class About(Model):
    id: Text


class Review(About):
    grounded: StrictBool
    seen: int
    """The `_revision` of the answer that the reviewer had before them."""
    correction: Text = ""
    note: Text = ""
    issues: tuple[Issue, ...] = ()
    rating: int | None = None


@router.get("/")
def next_item(request: Request, reviewer: Reviewer, id: str | None = None) -> Response:
    """With `id`, the queue goes on from that answer, as after an undo of a label or a skip."""
    site = site_of(request)
    record = site.queue.resume(_get(request, id).id, reviewer) if id else site.queue.take(reviewer)
    with site.store.read() as connection:
        waiting = queue_stats.waiting(connection, site.store.guard)
    if record is None:
        any_answers = bool(browse(site.store, limit=1).rows)
        return page(request, "done.html", waiting=waiting, any_answers=any_answers)
    return _show(request, record, reviewer, waiting)


@router.get("/answer")
def one_answer(request: Request, reviewer: Reviewer, id: str) -> Response:
    return _show(request, _get(request, id), reviewer, waiting=None)


@router.post("/label")
def label(request: Request, reviewer: Reviewer, review: Review) -> Response:
    record = _get(request, review.id)
    fields = review.model_dump(exclude={"id", "seen"})
    fields["reviewer"] = reviewer
    fields |= {name: fields[name].strip() or None for name in ("correction", "note")}
    if (standing := record.label) and review.seen != _revision(record):
        # The same label again is a retry of a request whose reply was lost.
        if standing.model_dump(include=set(fields)) == fields:
            return Response(status_code=204)
        who = "You" if standing.reviewer == reviewer else standing.reviewer
        message = (
            f"{who} labelled this {'grounded' if standing.grounded else 'ungrounded'} after this "
            "page was opened. Label it again to overrule that, or skip it."
        )
        return JSONResponse({"message": message, "seen": _revision(record)}, 409)
    site_of(request).queue.resolve(review.id, **fields)
    return Response(status_code=204)


@router.post("/skip", status_code=204)
def skip(request: Request, reviewer: Reviewer, about: About) -> None:
    site_of(request).queue.skip(_get(request, about.id).id, reviewer=reviewer)


@router.post("/undo", status_code=204)
def undo(request: Request, reviewer: Reviewer, about: About) -> None:
    if site_of(request).queue.undo(reviewer, _get(request, about.id).id) is None:
        raise HTTPException(409, "You have no label on that answer any more.")


def _get(request: Request, id: str) -> Record:
    try:
        return site_of(request).queue.get(id)
    except InputError:
        raise HTTPException(404, "No answer has this id. It may have been purged.") from None


def _revision(record: Record) -> int:
    """Grows with every label and every undo."""
    return len(record.labels) + 2 * len(record.undone_labels)


def _show(request: Request, record: Record, reviewer: str, waiting: int | None) -> Response:
    history = sorted((*record.labels, *record.undone_labels), key=lambda each: each.created_at)
    own = [each for each in history if each.reviewer == reviewer]
    return page(
        request,
        "review.html",
        record=record,
        item=record if isinstance(record, ReviewItem) else None,
        marked=marking.marked(record),
        marked_apart=partial(marking.marked_apart, record),
        trace=trace_link(record, site_of(request).settings.trace_url),
        in_queue=waiting is not None,
        waiting=waiting,
        seen=_revision(record),
        history=history,
        draft=max(own, key=_last_touched, default=None),
        has_own_label=any(each.undone_at is None for each in own),
        issues=list(Issue),
    )


def _last_touched(label: Label) -> float:
    return (label.undone_at or label.created_at).timestamp()


class ArchiveRequest(Model):
    older_than_days: float
    below_risk: float | None = None
    reason: Reason | None = None


@router.get("/answers", dependencies=[Depends(reviewer)])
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


@router.post("/archive", dependencies=[Depends(reviewer)])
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


def trace_link(record: Record, template: str | None) -> str | None:
    """None where the answer lacks an id that the address needs."""
    trace_id = record.trace_id
    if not trace_id and "langfuse" in record.sinks:
        # The trace that the sink makes for an answer without one.
        trace_id = hashlib.sha256(record.id.encode()).hexdigest()[:32]
    ids = {
        "id": record.id,
        "trace_id": trace_id,
        "observation_id": record.observation_id,
        "session_id": record.session_id,
        "run_id": record.pipeline.run_id,
    }
    template = template or _langfuse()
    if not template or not all(ids[name] for name in _FIELD.findall(template)):
        return None
    return _FIELD.sub(lambda field: quote(ids[field[1]] or "", safe=""), template)


def _langfuse() -> str | None:
    base = os.environ.get("LANGFUSE_BASE_URL") or os.environ.get("LANGFUSE_HOST") or ""
    if not base and os.environ.get("LANGFUSE_PUBLIC_KEY"):
        base = "https://cloud.langfuse.com"
    base = base.strip().rstrip("/")
    return f"{base}/trace/{{trace_id}}" if _BASE.fullmatch(base) else None
