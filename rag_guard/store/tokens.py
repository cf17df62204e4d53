"""The console's tokens. They are long and random, so a plain hash of each is enough to keep."""

from __future__ import annotations

import hashlib
import secrets
import time
from datetime import datetime
from enum import StrEnum

import sqlalchemy as sa

from rag_guard.errors import InputError
from rag_guard.store import holds
from rag_guard.store.counters import DAY
from rag_guard.store.database import Store
from rag_guard.store.tables import tokens
from rag_guard.types.exchange import Model, clean

_LONGEST_NAME = 200


class Kind(StrEnum):
    PERSONAL = "personal"
    METRICS = "metrics"
    """Reads /metrics, and nothing else."""
    LINK = "link"
    """Signs one browser in, once."""
    SESSION = "session"
    """What a browser keeps in its cookie."""


LIFETIMES = {Kind.LINK: 3_600, Kind.SESSION: 14 * DAY}


class Grant(Model):
    """A token that holds, without its secret."""

    name: str
    kind: Kind
    created_at: datetime
    expires_at: datetime | None


def issue(store: Store, name: str, kind: Kind) -> str:
    """A new token. It cannot be read again."""
    name = name.strip()
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise InputError(f"give a name of 1 to {_LONGEST_NAME} printable characters")
    with store.write() as connection:
        same = sa.select(tokens).where(_of(store), tokens.c.name == name, tokens.c.kind == kind)
        if kind not in LIFETIMES and connection.execute(same).first():
            raise InputError(f"{name} has a {kind} token already. To replace it, revoke it first.")
        return _insert(connection, store.guard, name, kind)


def holder(store: Store, token: str, *kinds: Kind) -> str | None:
    """Whose token this is, if it holds and is of one of these kinds."""
    with store.read() as connection:
        query = sa.select(tokens.c.name).where(_is(store, token, *kinds))
        name: str | None = connection.scalar(query)
    return name


def sign_in(store: Store, token: str) -> str | None:
    """A session for a personal token, or for a link, which is spent. None for any other."""
    kinds = (Kind.PERSONAL, Kind.LINK)
    # Read first, so that strangers cannot make checks wait for the write lock.
    if holder(store, token, *kinds) is None:
        return None
    with store.write() as connection:
        query = sa.select(tokens).where(_is(store, token, *kinds))
        row = connection.execute(query).first()
        if row is None:
            return None
        connection.execute(sa.delete(tokens).where(_is(store, token, Kind.LINK)))
        return _insert(connection, store.guard, row.name, Kind.SESSION)


def sign_out(store: Store, session: str) -> None:
    with store.write() as connection:
        connection.execute(sa.delete(tokens).where(_is(store, session, Kind.SESSION)))


def revoke(store: Store, name: str) -> int:
    """End all of someone's tokens, links and sessions, which it counts, and their hold."""
    theirs = sa.delete(tokens).where(_of(store), tokens.c.name == clean(name).strip())
    with store.write() as connection:
        holds.release(connection, store.guard, clean(name).strip())
        return connection.execute(theirs).rowcount


def grants(store: Store) -> list[Grant]:
    query = sa.select(*tokens.c[tuple(Grant.model_fields)]).where(_of(store))
    with store.read() as connection:
        rows = connection.execute(query.order_by(tokens.c.name, tokens.c.created_at))
        return [Grant(**row) for row in rows.mappings()]


def _insert(connection: sa.Connection, guard: str, name: str, kind: Kind) -> str:
    token, now = f"rg_{secrets.token_hex(24)}", time.time()
    connection.execute(sa.delete(tokens).where(tokens.c.expires_at <= now))
    row = {"digest": _digest(token), "guard": guard, "name": name, "kind": kind, "created_at": now}
    expires_at = now + LIFETIMES[kind] if kind in LIFETIMES else None
    connection.execute(sa.insert(tokens).values(**row, expires_at=expires_at))
    return token


def _of(store: Store) -> sa.ColumnElement[bool]:
    alive = sa.or_(tokens.c.expires_at.is_(None), tokens.c.expires_at > time.time())
    return sa.and_(tokens.c.guard == store.guard, alive)


def _is(store: Store, token: str, *kinds: Kind) -> sa.ColumnElement[bool]:
    return sa.and_(_of(store), tokens.c.digest == _digest(token), tokens.c.kind.in_(kinds))


def _digest(token: str) -> str:
    return hashlib.sha256(clean(token).strip().encode()).hexdigest()
