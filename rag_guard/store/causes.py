"""The documents, tools and questions behind faulty answers, worked out off the request path.

A row holds only a digest. Its name is read from an answer's texts, and so goes when they do.
"""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from enum import StrEnum
from typing import NamedTuple

import sqlalchemy as sa

from rag_guard._util.display import excerpt
from rag_guard.store import records, tables
from rag_guard.store.browse import Filter, has_tag
from rag_guard.store.database import Store, make_room
from rag_guard.store.queue import LABEL
from rag_guard.store.tables import causes
from rag_guard.types.assessment import WRONG_REFUSAL_RULE, ClaimStatus, Grounding
from rag_guard.types.exchange import Passage
from rag_guard.types.record import Decision, Record

DOUBTED = (Grounding.UNSUPPORTED, Grounding.ABSTAINED)
LATEST = 10_000
"""A ranking reads so many rows at most, so that it takes a bounded time."""

_STALE = "stale"
"""The kind of a row that only asks for its answer to be read again."""
_BATCH = 50
_SHOWN = 15
_UNCITED = 3
_NAME = 200
# In a conversation, a shorter message is a reply such as "yes, please".
_SHORTEST_QUESTION = 12
_rows = tables.records


class CauseKind(StrEnum):
    DOCUMENT = "document"
    TOOL = "tool"
    QUESTION = "question"


class Cause(NamedTuple):
    digest: str
    name: str
    answers: int
    latest: datetime


class Ranking(NamedTuple):
    causes: list[Cause]
    since: datetime | None
    """Where the ranking stops, if the period has more than `LATEST` rows."""


def mark_stale(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """Have the causes of these records worked out, or worked out again."""
    rows = sa.select(*_rows.c["guard", "pk", "created_at"], sa.literal(_STALE), sa.literal(""))
    names = ["guard", "record", "created_at", "kind", "digest"]
    connection.execute(sa.insert(causes).from_select(names, rows.where(which)))


def after_label(connection: sa.Connection, repeats: sa.ColumnElement[bool]) -> None:
    """A sound answer may have very many repeats, and a label that agrees changes none of them."""
    known = sa.exists().where(causes.c.record == _rows.c.pk)
    doubted = _rows.c.grounding.in_(DOUBTED) | _rows.c.item.is_not(None)
    mark_stale(connection, repeats & (doubted | known | LABEL.is_(False)))


def after_check(connection: sa.Connection, pk: int, record: Record, later: Decision) -> None:
    if {record.grounding, later.grounding} & {*DOUBTED}:
        mark_stale(connection, _rows.c.pk == pk)


def catch_up(store: Store, timeout: float) -> bool:
    """False if time ran out before every stale answer was read."""
    give_up = time.monotonic() + timeout
    while derive_batch(store):
        if time.monotonic() >= give_up:
            return False
    return True


def derive_batch(store: Store) -> bool:
    """Read some stale answers, newest first. True if there may be more."""
    stale = sa.select(*causes.c["pk", "record"]).where(_of(store.guard, _STALE))
    with store.read() as connection:
        marks = connection.execute(stale.order_by(causes.c.created_at.desc()).limit(_BATCH)).all()
        loaded = records.load(connection, [mark.record for mark in marks])
    if not marks:
        return False
    found = {pk: _names(record) for pk, record in loaded.items()}
    began = time.monotonic()
    with store.write(shared=True) as connection:
        records.lock(connection, list(found))
        # Only the marks that were read: one that came since still stands for its change.
        done = sa.delete(causes).where(
            causes.c.pk.in_([m.pk for m in marks]), causes.c.digest == ""
        )
        ours = set(connection.scalars(done.returning(causes.c.record))) & found.keys()
        connection.execute(
            sa.delete(causes).where(causes.c.record.in_(ours), causes.c.digest != "")
        )
        if rows := [
            {"guard": store.guard, "record": pk, "kind": kind, "digest": digest}
            | {"created_at": loaded[pk].created_at.timestamp()}
            for pk in ours
            for digest, (kind, _) in found[pk].items()
        ]:
            connection.execute(sa.insert(causes), rows)
    if more := len(marks) == _BATCH:
        make_room(store, began)
    return more


def ranking(connection: sa.Connection, guard: str, kind: CauseKind, among: Filter) -> Ranking:
    """Those behind the most answers first. Of `among`, only the period and the tag count."""
    at = causes.c.created_at
    start = at >= (among.since.timestamp() if among.since else 0)
    within = [_of(guard, kind), *([at < among.until.timestamp()] if among.until else [])]
    newest_first = sa.select(at).where(*within, start).order_by(at.desc())
    since = connection.scalar(newest_first.offset(LATEST).limit(1))
    within.append(start if since is None else at > since)
    if among.tag:
        within.append(sa.exists().where(_rows.c.pk == causes.c.record, has_tag(among.tag)))
    count, latest = sa.func.count(), sa.func.max(at)
    # As an expression, the digest no longer tempts SQLite to walk its whole index.
    digest = causes.c.digest.concat(sa.literal_column("''"))
    query = sa.select(digest, count, latest, sa.func.max(causes.c.record)).where(*within)
    top = connection.execute(
        query.group_by(digest).order_by(count.desc(), latest.desc()).limit(_SHOWN)
    ).all()
    examples = records.load(connection, [pk for *_, pk in top])
    names = {d: n for record in examples.values() for d, (_, n) in _names(record).items()}
    found = [Cause(d, names.get(d, ""), n, datetime.fromtimestamp(at, UTC)) for d, n, at, _ in top]
    return Ranking(found, None if since is None else datetime.fromtimestamp(since, UTC))


def name_of(connection: sa.Connection, guard: str, digest: str) -> str:
    """Empty if its latest answer has lost its texts."""
    latest = sa.select(sa.func.max(causes.c.record))
    pk = connection.scalar(
        latest.where(causes.c.digest == digest, causes.c.guard.concat("") == guard)
    )
    found = records.load(connection, [pk] if pk else []).values()
    return next((names[digest][1] for names in map(_names, found) if digest in names), "")


def _of(guard: str, kind: str) -> sa.ColumnElement[bool]:
    return sa.and_(causes.c.guard == guard, causes.c.kind == kind)


def _names(record: Record) -> dict[str, tuple[CauseKind, str]]:
    return {
        hashlib.sha256(f"{kind} {key}".encode()).hexdigest()[:16]: (kind, excerpt(name, _NAME))
        for kind, key, name in _causes(record)
    }


def _causes(record: Record) -> Iterator[tuple[CauseKind, str, str]]:
    """Each with what tells it from others, and its name. A label outranks the last check."""
    if record.answer is None:
        return
    checks = [d for d in record.assessments if d.answer is None and d.grounding != "unchecked"]
    check, label = (checks or record.assessments)[-1 if checks else 0], record.label
    judged = {(c.start, c.end): c.grounded for c in (label.claims if label else ())}
    faults = [c for c in check.claims if not judged.get((c.start, c.end), not c.faulty)]
    faulty = not label.grounded if label else check.grounding == Grounding.UNSUPPORTED
    had_it = any(finding.rule == WRONG_REFUSAL_RULE for finding in check.findings)
    declined = check.grounding == Grounding.ABSTAINED and not had_it
    invented = bool(faults) and all(each.status == ClaimStatus.UNSUPPORTED for each in faults)
    backed = any(
        judged.get((c.start, c.end), c.status == ClaimStatus.SUPPORTED) for c in check.claims
    )

    words = " ".join(re.findall(r"[^\s!-/:-@¿¡？。，！؟]+", (record.question or "").casefold()))
    asks = len(words) >= (_SHORTEST_QUESTION if record.history else 1)
    if asks and (declined or (faulty and invented and not backed)):
        yield CauseKind.QUESTION, words, record.question or ""
    if not faulty:
        return
    read = dict(enumerate(check.contexts or record.contexts or ()))
    sources = [each for each in read.values() if each.origin in ("document", "tool")]
    cited = [read[e.passage] for claim in faults for e in claim.evidence if e.passage in read]
    failed = [each for each in sources if each.call and each.call.failed and not each.call.replaced]
    for passage in cited + failed or sources[:_UNCITED]:
        yield from _source(passage)


def _source(passage: Passage) -> Iterator[tuple[CauseKind, str, str]]:
    if passage.call and passage.call.name:
        yield CauseKind.TOOL, passage.call.name, passage.call.name
    start = " ".join(passage.text[: 2 * _NAME].split())
    if passage.id:
        yield CauseKind.DOCUMENT, passage.id, f"{passage.id}: {start}"
    elif passage.origin == "document" and start:
        yield CauseKind.DOCUMENT, passage.text, start
    elif passage.origin == "system":
        yield CauseKind.DOCUMENT, "", "The system prompt"
