"""Keeps each day's audits to their cap, and tracks whose turn has come.

An audited answer may also be labelled early, because it is risky, repeated or complained about.
Counting such labels at once would bias every estimate. So audits have a random order, and a
label counts only when all audits before it have been dealt with.
"""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from rag_guard.store import queue
from rag_guard.store.counters import DAY, today
from rag_guard.store.prepared import Prepared
from rag_guard.store.sampling import Candidate, capped_chance, opening_chance
from rag_guard.store.tables import audits, records, skips, texts
from rag_guard.types.record import Record
from rag_guard.types.verdict import Action

LAPSE_DAYS = 14

_IN_GROUP = [audits.c[name] == sa.bindparam(name) for name in ("guard", "day", "action")]
_DAY_SO_FAR = Prepared(sa.select(sa.func.min(audits.c.chance), sa.func.count()).where(*_IN_GROUP))
_TICKETS = Prepared(sa.select(audits.c.ticket).where(*_IN_GROUP))
_INSERT = Prepared(sa.insert(audits))


class State(StrEnum):
    WAITING = "waiting"
    REACHED = "reached"
    """Its turn has come. Without a label, it was skipped."""
    LAPSED = "lapsed"
    """Nobody got to it. It still tells how many answers the others stand for."""


class Audit(NamedTuple):
    record: int
    day: int
    action: str
    chance: float
    reached: bool
    """Whether its turn has come. Until then its label does not count."""
    grounded: bool | None
    served: str
    tags: Sequence[str] = ()


def draw(
    connection: sa.Connection, guard: str, record: Record, candidate: Candidate
) -> float | None:
    """The candidate's chance, if it is drawn. Call `add` next, in the same transaction."""
    chance = _chance(connection, _group(guard, record), candidate)
    return chance if candidate.ticket < chance else None


def add(
    connection: sa.Connection,
    guard: str,
    pk: int,
    record: Record,
    candidate: Candidate,
    chance: float,
    expires_at: float | None,
) -> None:
    """Store a drawn audit. If that makes one too many, lower the day's chance."""
    group = _group(guard, record)
    row = {"record": pk, "ticket": candidate.ticket, "turn": candidate.turn, "chance": chance}
    _INSERT(connection, group | row | {"state": State.WAITING, "expires_at": expires_at})
    tickets = [ticket for (ticket,) in _TICKETS(connection, group)]
    lowered = capped_chance(tickets, chance, candidate.cap)
    if lowered < chance:
        peers = [audits.c[name] == value for name, value in group.items()]
        out = sa.delete(audits).where(*peers, audits.c.ticket >= lowered)
        for audit in connection.execute(out.returning(audits)).all():
            _withdraw(connection, audit)
        connection.execute(sa.update(audits).where(*peers).values(chance=lowered))


def advance(connection: sa.Connection, guard: str) -> None:
    """Mark the audits whose turn has come: those before the first that nobody has looked at."""
    skipped = sa.exists().where(records.c.pk == audits.c.record, skips.c.item == records.c.item)
    for action in Action:
        waiting = [audits.c.guard == guard, audits.c.state == State.WAITING]
        waiting.append(audits.c.action == action)
        unseen = sa.select(audits.c.turn).where(*waiting, audits.c.grounded.is_(None), ~skipped)
        first = connection.scalar(unseen.order_by(audits.c.turn).limit(1))
        before = audits.c.turn < (1 if first is None else first)
        connection.execute(sa.update(audits).where(*waiting, before).values(state=State.REACHED))


def items_in_turn(guard: str) -> sa.Select[Any]:
    """The keys of the items whose audits wait for a label, in their random order."""
    return _unlabelled(guard).where(audits.c.state == State.WAITING).order_by(audits.c.turn)


def skipped_items(guard: str) -> sa.Select[Any]:
    """The keys of the items whose audits were skipped and have not lapsed, oldest first."""
    skipped = (audits.c.state == State.REACHED, audits.c.day >= today() - LAPSE_DAYS)
    return _unlabelled(guard).where(*skipped).order_by(audits.c.day)


def lapse(connection: sa.Connection, guard: str, days: float = LAPSE_DAYS) -> None:
    """Give up the audits older than `days`. Age says nothing of an answer, so no bias comes of it.

    Skipped ones leave the queue too, but stay reached: a skip may say something of the answer.
    """
    old = sa.exists().where(
        records.c.pk == audits.c.record, records.c.created_at <= time.time() - days * DAY
    )
    mine = (audits.c.guard == guard, audits.c.day <= time.time() / DAY - days, old)
    waited = sa.update(audits).where(*mine, audits.c.state == State.WAITING)
    lapsed = connection.execute(waited.values(state=State.LAPSED).returning(audits)).all()
    skipped = sa.select(audits).where(*mine, audits.c.state == State.REACHED)
    for audit in (*lapsed, *connection.execute(skipped.where(audits.c.grounded.is_(None)))):
        if audit.grounded is None:
            _withdraw(connection, audit)


def restore(connection: sa.Connection, guard: str, items: Sequence[int]) -> None:
    """Undo `lapse` for the audits of these items, which wait again, and their labelled peers."""
    if not items:
        return
    theirs = sa.select(records.c.pk).where(records.c.item.in_(items))
    connection.execute(sa.update(texts).where(texts.c.record.in_(theirs)).values(expires_at=None))
    days = sa.select(audits.c.day).where(audits.c.record.in_(theirs)).correlate(None)
    labelled = (
        audits.c.day.in_(days),
        audits.c.action == Action.PASS,
        audits.c.grounded.is_not(None),
    )
    lapsed = sa.update(audits).where(audits.c.guard == guard, audits.c.state == State.LAPSED)
    lapsed = lapsed.where(audits.c.record.in_(theirs) | sa.and_(*labelled))
    connection.execute(lapsed.values(state=State.WAITING))


def audits_since(connection: sa.Connection, guard: str, day: int) -> list[Audit]:
    query = sa.select(
        *audits.c["record", "day", "action", "chance"],
        audits.c.state == State.REACHED,
        audits.c.grounded,
        records.c.served,
        sa.cast(records.c.tags, sa.Text),
    ).where(audits.c.guard == guard, audits.c.day >= day)
    rows, parse = connection.execute(query.join_from(audits, records)), cache(json.loads)
    return [Audit._make((*row, parse(tags))) for *row, tags in rows.all()]


def _unlabelled(guard: str) -> sa.Select[Any]:
    query = sa.select(records.c.item).select_from(audits.join(records))
    return query.where(audits.c.guard == guard, audits.c.grounded.is_(None))


def _group(guard: str, record: Record) -> dict[str, Any]:
    day = int(record.created_at.timestamp() // DAY)
    return {"guard": guard, "day": day, "action": record.action.value}


def _chance(connection: sa.Connection, group: dict[str, Any], candidate: Candidate) -> float:
    ((chance, drawn),) = _DAY_SO_FAR(connection, group)
    if drawn:
        return float(chance)
    (yesterday,) = _DAY_SO_FAR(connection, group | {"day": group["day"] - 1})
    return opening_chance(candidate, *yesterday)


def _withdraw(connection: sa.Connection, audit: sa.Row[Any]) -> None:
    """Treat the answer as if it had never been drawn."""
    if queue.drop_audit(connection, audit.record):
        expiring = sa.update(texts).where(texts.c.record == audit.record)
        connection.execute(expiring.values(expires_at=audit.expires_at))
