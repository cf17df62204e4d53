"""Lists stored answers, newest first, with filters, search and keyset paging."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Any, Literal

import sqlalchemy as sa
from pydantic import AwareDatetime, Field

from rag_guard.errors import InputError
from rag_guard.privacy.redaction import Redact, spellings
from rag_guard.store.database import Store
from rag_guard.store.queue import LABEL, Reason
from rag_guard.store.tables import COUNTED, UNCOUNTED, causes, feedback, labels, records, texts
from rag_guard.store.tables import review_items as items
from rag_guard.types.assessment import Grounding, Share
from rag_guard.types.exchange import Model, Text, clean
from rag_guard.types.verdict import Action, Served

TIMEOUT = 0.1
_PREVIEW = 300
_STRIDE = 4_000
_FEW = 10_000
_LATEST = 1e11
_MOST_COUNTED = 1_000
_QUOTES = "'’‘ʼ`´\"“”„‚«»‹›「」『』"

_Position = tuple[float, int]
_KEY = sa.tuple_(records.c.created_at, records.c.pk)
_NEWEST_FIRST = (records.c.created_at.desc(), records.c.pk.desc())


class Filter(Model):
    """What to list. All conditions must hold."""

    search: Text | None = Field(None, max_length=200)
    """Words that all occur in the question, the answer or what was served, in any case.

    Or the whole id of an answer, a user, a session or a trace.
    """
    action: Action | Literal["flag_or_block"] | None = None
    served: Served | None = None
    grounding: Grounding | None = None
    review: Literal["pending", "archived", "labelled", "grounded", "ungrounded"] | None = None
    reason: Reason | None = None
    complaint: bool = False
    tag: Text | None = None
    user_id: Text | None = None
    session_id: Text | None = None
    behind: Text | None = None
    """The digest of a document, a tool or a question, from `causes`."""
    min_risk: Share | None = None
    max_risk: Share | None = None
    max_coverage: Share | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None


class ListedAnswer(Model):
    """One answer in a list. Its texts are cut short, and `None` once they have expired."""

    id: str
    created_at: datetime
    action: Action
    served: Served
    grounding: Grounding
    risk: float | None
    faithfulness: float | None
    coverage: float | None
    tags: tuple[str, ...]
    question: str | None
    answer: str | None
    status: Literal["pending", "resolved", "archived"] | None
    reason: Reason | None
    grounded: bool | None
    """The label that stands."""


class Page(Model):
    rows: tuple[ListedAnswer, ...]
    count: int
    """The answers that match, from this page on. Unless `counted_all`, there may be more."""
    counted_all: bool = True
    cursor: str | None = None
    """Pass it as `after` for older answers. None: there are no more."""
    searched_to: datetime | None = None
    """Set when time ran out before the page was full. `cursor` carries on from here."""


def browse(
    store: Store,
    filter: Filter | None = None,
    *,
    after: str | None = None,
    limit: int = 50,
    timeout: float = TIMEOUT,
    redact: Redact | None = None,
) -> Page:
    """One page. A rare filter is given `timeout` seconds, and then returns what it has.

    `redact` is the guard's, so that ids and words are found as they were stored.
    """
    filter, give_up = filter or Filter(), time.monotonic() + timeout
    if not 1 <= limit <= 1_000:
        raise InputError("limit: must be from 1 to 1000")
    position = _parse(after) if after else None
    period = [records.c.guard == store.guard]
    period += [records.c.created_at >= filter.since.timestamp()] if filter.since else []
    period += [records.c.created_at < filter.until.timestamp()] if filter.until else []

    with store.read() as connection:
        dialect = connection.dialect.name
        narrow = list(_conditions(filter, redact))
        if filter.search and not after:
            named = _rows().where(*period, *narrow, records.c.id == filter.search.strip())
            if rows := connection.execute(named).all():
                return _page(rows, count=1)
        narrow += [_search(filter.search, redact, dialect)] if filter.search else []

        if (few := _few(connection, store.guard, filter)) is not None:
            # As an expression, the guard no longer tempts SQLite to walk its whole index.
            period[:1] = [records.c.guard.concat("") == store.guard, records.c.pk.in_(few)]
        found: list[sa.Row[Any]] = []
        while True:
            # Each step looks at a fixed number of records, so that it takes a bounded time.
            older = [*period, *([sa.tuple_(*position) > _KEY] if position else [])]
            keys = sa.select(*_KEY.clauses).where(*older).order_by(*_NEWEST_FIRST)
            end = (
                None
                if few is not None
                else connection.execute(keys.offset(_STRIDE).limit(1)).first()
            )
            stretch = keys.where(*narrow, sa.tuple_(*end) <= _KEY if end else sa.true())
            found += connection.execute(stretch.limit(_MOST_COUNTED + 1 - len(found)))
            position = (end[0], end[1]) if end else None
            if len(found) > _MOST_COUNTED or position is None or time.monotonic() > give_up:
                break
        chosen = _rows().where(records.c.pk.in_([key.pk for key in found[:limit]]))
        rows = connection.execute(chosen.order_by(*_NEWEST_FIRST)).all()
    count = min(len(found), _MOST_COUNTED)
    page = partial(_page, rows, count=count, counted_all=count == len(found) and position is None)
    if len(found) > limit:
        return page(cursor=_cursor(found[limit - 1].created_at, found[limit - 1].pk))
    return page(cursor=_cursor(*position), searched_to=position[0]) if position else page()


def has_tag(tag: str) -> sa.ColumnElement[bool]:
    """A condition on `records`, exact on both databases."""
    spelled = json.dumps(tag, ensure_ascii=False)
    stored = sa.cast(records.c.tags, sa.Text)
    # `replace` minds case, unlike SQLite's LIKE. In a list, a tag follows "[" or ",".
    return sa.or_(*(sa.func.replace(stored, start + spelled, "") != stored for start in "[,"))


def _few(connection: sa.Connection, guard: str, filter: Filter) -> Any:
    """The only records that can match, if a small table names them."""
    options: list[Any] = []
    if filter.review in ("labelled", "grounded", "ungrounded"):
        ours = sa.select(records.c.pk).where(records.c.guard == guard).correlate(None)
        labelled = sa.select(labels.c.fingerprint).where(labels.c.guard == guard)
        counted = ours.where(sa.text(COUNTED), records.c.fingerprint.in_(labelled))
        options.append(sa.union_all(counted, ours.where(sa.text(UNCOUNTED))))
    if filter.complaint:
        options.append(sa.select(feedback.c.record).where(feedback.c.helpful.is_(False)))
    if filter.behind:
        options.append(sa.select(causes.c.record).where(causes.c.digest == filter.behind))
    return next((o for o in options if connection.scalar(o.offset(_FEW).limit(1)) is None), None)


def _rows() -> sa.Select[Any]:
    return sa.select(
        *(column for column in records.c if column.name in ListedAnswer.model_fields),
        *(sa.func.substr(texts.c[n], 1, _PREVIEW).label(n) for n in ("question", "answer")),
        items.c.status,
        items.c.reason,
        LABEL.label("grounded"),
    ).select_from(records.outerjoin(texts).outerjoin(items, items.c.pk == records.c.item))


def _page(rows: Any, **paging: Any) -> Page:
    return Page(rows=tuple(ListedAnswer(**row._mapping) for row in rows), **paging)


def _conditions(filter: Filter, redact: Redact | None) -> Iterator[sa.ColumnElement[bool]]:
    if filter.action:
        yield records.c.action.in_(filter.action.split("_or_"))
    for name in ("served", "grounding"):
        if value := getattr(filter, name):
            yield records.c[name] == value
    for name in ("user_id", "session_id"):
        if value := getattr(filter, name):
            yield records.c[name].in_(spellings(value, redact))
    if filter.behind:
        # As an expression, so that the answer's own few rows are read, and not the cause's.
        digest = causes.c.digest.concat("")
        yield sa.exists().where(causes.c.record == records.c.pk, digest == filter.behind)
    if filter.tag:
        yield has_tag(filter.tag)
    if filter.min_risk is not None:
        yield records.c.risk >= filter.min_risk
    if filter.max_risk is not None:
        yield records.c.risk <= filter.max_risk
    if filter.max_coverage is not None:
        yield records.c.coverage <= filter.max_coverage
    if filter.complaint:
        yield sa.exists().where(feedback.c.record == records.c.pk, feedback.c.helpful.is_(False))
    queued = sa.exists().where(items.c.pk == records.c.item).correlate(records)
    if filter.reason:
        yield queued.where(items.c.reason == filter.reason)
    if filter.review in ("pending", "archived"):
        yield queued.where(items.c.status == filter.review)
    elif filter.review == "labelled":
        yield LABEL.is_not(None)
    elif filter.review:
        yield LABEL.is_(filter.review == "grounded")


def _search(asked: str, redact: Redact | None, dialect: str) -> sa.ColumnElement[bool]:
    ids = spellings(asked.strip(), redact)
    found: list[Any] = [records.c[name].in_(ids) for name in ("user_id", "session_id", "trace_id")]
    for spelled in {asked, clean((redact or str)(asked))}:
        words = (word.strip(_QUOTES) or word for word in spelled.split())
        mentions = (_mentions(word, dialect) for word in words)
        found.append(
            sa.exists().where(texts.c.record == records.c.pk, *mentions).correlate(records)
        )
    return sa.or_(*found)


def _mentions(word: str, dialect: str) -> sa.ColumnElement[bool]:
    columns = (texts.c.question, texts.c.answer, texts.c.text)
    # SQLite, and PostgreSQL in the C locale, know the case of ASCII letters only.
    cases = [sorted({c, *(x for x in (c.lower(), c.upper()) if len(x) == 1)}) for c in word]
    cases = [[*_QUOTES] if each[0] in _QUOTES else each for each in cases]
    if word.isascii() and not any(c in _QUOTES for c in word):
        like = "contains" if dialect == "sqlite" else "icontains"
        found = [getattr(column, like)(word, autoescape=True) for column in columns]
    elif dialect == "sqlite":
        pattern = "".join("^" if each == ["^"] else f"[{''.join(each)}]" for each in cases)
        found = [column.op("GLOB", is_comparison=True)(f"*{pattern}*") for column in columns]
    else:
        pattern = "".join(f"(?:{'|'.join(map(re.escape, each))})" for each in cases)
        found = [column.regexp_match(pattern) for column in columns]
    return sa.or_(*found)


def _cursor(created_at: float, pk: int) -> str:
    return f"{created_at!r}_{pk}"


def _parse(cursor: str) -> _Position:
    time_, _, pk = cursor.partition("_")
    try:
        if 0 <= float(time_) < _LATEST and 0 <= int(pk) < 2**63:
            return float(time_), int(pk)
    except ValueError:
        pass
    raise InputError("after: this is not the cursor of a page")
