"""The pages that show an answer, and what their keys do. A request names its answer."""

from __future__ import annotations

import hashlib
import os
import re
from datetime import timedelta
from functools import partial
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydantic import StrictBool

from rag_guard.errors import InputError, LabelConflict
from rag_guard.store import queue_stats, reviews
from rag_guard.store.browse import browse
from rag_guard.store.reviews import ReviewItem
from rag_guard.types.exchange import Model, Text
from rag_guard.types.record import ClaimLabel, Issue, Label, Record
from rag_guard.web import reading
from rag_guard.web.access import Reviewer
from rag_guard.web.site import page, site_of

router = APIRouter()
_FIELD = re.compile(r"\{(\w+)\}")
_BASE = re.compile(r"https?://[\w.:\[\]-]+(/[\w./~-]*)?", re.ASCII)


class About(Model):
    id: Text


class Seen(About):
    seen: int
    """The revision of the answer that the reviewer had before them."""


class Review(Seen):
    grounded: StrictBool
    claims: tuple[ClaimLabel, ...] = ()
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
    """Replies with the revision that this label made, which its undo must name."""
    fields = {name: value for name, value in review if name not in ("id", "seen")}
    fields |= {name: fields[name].strip() for name in ("correction", "note")}
    queue, id = site_of(request).queue, _get(request, review.id).id
    try:
        given = queue.resolve(id, reviewer=reviewer, revision=review.seen, **fields)
    except LabelConflict as error:
        message = f"{error} Label it again to overrule that, or skip it."
        return JSONResponse({"message": message, "seen": error.revision}, 409)
    now = queue.get(id)
    stands = now.label and abs(now.label.created_at - given.created_at) < timedelta(milliseconds=1)
    return JSONResponse({"seen": now.revision if stands else review.seen})


@router.post("/hold", status_code=204)
def hold(request: Request, reviewer: Reviewer, about: About) -> None:
    """Renew the hold of a reviewer who is still at work."""
    site_of(request).queue.resume(about.id, reviewer)


@router.post("/skip", status_code=204)
def skip(request: Request, reviewer: Reviewer, about: About) -> None:
    site_of(request).queue.skip(_get(request, about.id).id, reviewer=reviewer)


@router.post("/undo", status_code=204)
def undo(request: Request, reviewer: Reviewer, about: Seen) -> None:
    try:
        undone = site_of(request).queue.undo(
            reviewer, _get(request, about.id).id, revision=about.seen
        )
    except LabelConflict as error:
        raise HTTPException(409, str(error)) from None
    if undone is None:
        raise HTTPException(409, "You have no label on that answer any more.")


def _get(request: Request, id: str) -> Record:
    try:
        return site_of(request).queue.get(id)
    except InputError:
        raise HTTPException(404, "No answer has this id. It may have been purged.") from None


def _show(request: Request, record: Record, reviewer: str, waiting: int | None) -> Response:
    history = sorted((*record.labels, *record.undone_labels), key=lambda each: each.created_at)
    own = [each for each in history if each.reviewer == reviewer]
    draft = max(own, key=_last_touched, default=None)
    judged, store = draft or record.label, site_of(request).store
    with store.read() as connection:
        archived = reviews.is_archived(connection, store.guard, record.id)
    return page(
        request,
        "review.html",
        record=record,
        item=record if isinstance(record, ReviewItem) else None,
        archived=archived,
        read=reading.reading(record),
        read_apart=partial(reading.reading_apart, record),
        trace=trace_link(record, site_of(request).settings.trace_url),
        in_queue=waiting is not None,
        waiting=waiting,
        history=history,
        draft=draft,
        judged=[dict(each) for each in judged.claims] if judged else [],
        has_own_label=any(each.undone_at is None for each in own),
        issues=list(Issue),
    )


def _last_touched(label: Label) -> float:
    return (label.undone_at or label.created_at).timestamp()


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
