"""The review page, and what its keys do. Each request names the answer that it is about."""

from __future__ import annotations

from functools import partial

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydantic import StrictBool

from rag_guard.errors import InputError
from rag_guard.store import queue_stats
from rag_guard.store.browse import browse
from rag_guard.store.reviews import ReviewItem
from rag_guard.types.exchange import Model, Text
from rag_guard.types.record import Issue, Label, Record
from rag_guard.web import marking
from rag_guard.web.access import Reviewer
from rag_guard.web.site import page, site_of
from rag_guard.web.traces import trace_link

router = APIRouter()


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
