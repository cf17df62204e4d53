"""Work on a whole store: purge it, read it all out, or move it to PostgreSQL."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from rag_guard.errors import InputError, StoreError
from rag_guard.privacy.redaction import Redact, pseudonym, spellings, users_in
from rag_guard.store import ledger, migrations, queue, records, reviews, rollups, tables
from rag_guard.store.counters import DAY
from rag_guard.store.database import Store, make_room, upsert

_BATCH = 500
_rows, _items = tables.records, tables.review_items

Which = sa.ColumnElement[bool]


def selection(guard: str | None, *, before: float | None = None) -> Which:
    """The records that match all that is given. Without `guard`, those of every guard."""
    return sa.and_(
        sa.true() if guard is None else _rows.c.guard == guard,
        sa.true() if before is None else _rows.c.created_at < before,
    )


def of_user(store: Store, user: str | None, redact: Redact | None = None) -> Which:
    """The records that name `user`, as their `user_id` or in their metadata. Without one, all."""
    if user is None:
        return sa.true()
    ids = spellings(user, redact)
    named = sa.cast(_rows.c.metadata, sa.Text).ilike("%user%id%")
    pks: list[int] = []
    for batch in _batches(store, named):
        with store.read() as connection:
            query = sa.select(*_rows.c["pk", "metadata"]).where(_rows.c.pk.in_(batch))
            pks += (pk for pk, held in connection.execute(query) if ids & set(users_in(held)))
    # Written into the statement, since the number of parameters is limited.
    found = sa.bindparam("of_user", pks, sa.BigInteger, expanding=True, literal_execute=True)
    return _rows.c.user_id.in_(ids) | _rows.c.pk.in_(found)


def count(store: Store, which: Which) -> int:
    with store.read() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(_rows).where(which)) or 0


def guards_of(store: Store, which: Which) -> Sequence[str]:
    with store.read() as connection:
        return connection.scalars(sa.select(_rows.c.guard).where(which).distinct()).all()


def ids_among(store: Store, which: Which, guards: Sequence[str], ids: Sequence[str]) -> set[str]:
    """Those of `ids` that name a record of `which`. Ids are indexed under their `guards`."""
    query = sa.select(_rows.c.id).where(which, _rows.c.guard.in_(guards), _rows.c.id.in_(ids))
    with store.read() as connection:
        return set(connection.scalars(query))


def purge(store: Store, which: Which, *, guard: str | None = None, own_tags: bool = False) -> int:
    """Delete records with all that belongs to them, in batches that let checks through.

    The judge's cache goes too, that of `guard` or of all: it may quote answers without a record.
    `own_tags` also deletes the sums of a tag that only they had on a day, since it may name a user.
    """
    for name in guards_of(store, which):
        # The daily sums stay.
        rollups.catch_up(store.for_guard(name))
    # First, so that a purge that is cut short and run again still gets to it.
    _clear_cache(store, guard)
    if own_tags:
        _forget_tags(store, which)
    deleted = 0
    for pks in _batches(store, which):
        began = time.monotonic()
        with store.write() as connection:
            reviews.forget_labels(connection, pks)
            queue.forget(connection, pks)
            deleted += connection.execute(sa.delete(_rows).where(_rows.c.pk.in_(pks))).rowcount
        make_room(store, began)
    # Again, since a worker may have judged some of these answers in the meantime.
    _clear_cache(store, guard)
    store.tidy(thorough=True)
    return deleted


def export(store: Store, which: Which) -> Iterator[dict[str, Any]]:
    """Each record as JSON data, with its guard and its place in the review queue."""
    about = (
        sa.select(_rows.c.pk, _rows.c.guard, _items.c.status, _items.c.reason)
        .outerjoin(_items, _items.c.pk == _rows.c.item)
        .order_by(_rows.c.pk)
    )
    for pks in _batches(store, which):
        with store.read() as connection:
            loaded = records.load(connection, pks)
            rows = connection.execute(about.where(_rows.c.pk.in_(loaded))).all()
            repeats = {e.given_on for r in loaded.values() for e in (*r.labels, *r.undone_labels)}
            among = sa.select(_rows.c.id).where(which, _rows.c.id.in_(repeats - {None}))
            exported = {None, *connection.scalars(among)} if repeats - {None} else {None}
        for pk, guard, status, reason in rows:
            data = loaded[pk].model_dump(mode="json")
            for label in (*data["labels"], *data["undone_labels"]):
                if label["given_on"] not in exported:  # That repeat may be another user's.
                    label.update(given_on=pseudonym(label["given_on"]), note=None, correction=None)
            yield {
                "guard": guard,
                **data,
                "review": status and {"status": status, "reason": reason},
            }


def move(source: Store, target: Store) -> dict[str, int]:
    """Copy every table in one transaction, and return the counts. `source` stays as it is."""
    if source.on_postgres or not target.on_postgres:
        raise InputError("a store moves from SQLite to PostgreSQL")
    # Opening any other file would add our tables to it, and then move nothing.
    if not (source.exists() and _is_store(source)):
        raise InputError(f"{source.place} is not a store of rag-guard")
    copied = {}
    with source.read() as reading, target.write() as writing:
        writing.execute(sa.text(f"LOCK TABLE {_rows.name} IN EXCLUSIVE MODE"))
        if writing.scalar(sa.select(sa.exists(_rows))):
            raise InputError(f"{target.place} holds records already; move to an empty database")
        for table in tables.metadata.sorted_tables:
            copied[table.name] = _copy(table, reading, writing)
    return copied


def _forget_tags(store: Store, which: Which) -> None:
    with store.read() as connection:
        rows = connection.execute(
            sa.select(_rows.c.guard, _rows.c.created_at, _rows.c.tags).where(which)
        )
        theirs = Counter(
            (guard, int(at // DAY), tag) for guard, at, tags in rows for tag in {*tags}
        )
    sums = tables.rollups
    with store.write() as connection:
        for (guard, day, tag), answers in theirs.items():
            tagged = sa.delete(sums).where(sums.c.guard == guard, sums.c.tag == tag)
            alone = sums.c.tag != rollups.ALL, sums.c.answers <= answers
            of_day = tagged.where(sums.c.span == DAY, sums.c.period == day, *alone)
            if connection.execute(of_day).rowcount:
                hours = sums.c.period.between(24 * day, 24 * day + 23)
                connection.execute(tagged.where(sums.c.span == rollups.HOUR, hours))


def _clear_cache(store: Store, guard: str | None) -> None:
    with store.write(shared=True) as connection:
        ledger.clear_cache(connection, guard)


def _is_store(source: Store) -> bool:
    try:
        with source.backend.engine.connect() as connection:
            return sa.inspect(connection).has_table(migrations.VERSION_TABLE)
    except sa.exc.DatabaseError:
        return False


def _copy(table: sa.Table, reading: sa.Connection, writing: sa.Connection) -> int:
    # A worker that was started early may have left notes of its own.
    insert = upsert(writing, table)
    insert = insert.on_conflict_do_update(
        index_elements=table.primary_key, set_={c.name: insert.excluded[c.name] for c in table.c}
    )
    copied = 0
    for rows in reading.execute(sa.select(table)).mappings().partitions(_BATCH):
        writing.execute(insert, [dict(row) for row in rows])
        copied += len(rows)
    if (writing.scalar(sa.select(sa.func.count()).select_from(table)) or 0) < copied:
        raise StoreError(f"{table.name} did not arrive whole; nothing was moved")
    if "pk" in table.c:
        sequence = sa.func.pg_get_serial_sequence(table.name, "pk")
        writing.execute(sa.select(sa.func.setval(sequence, sa.func.max(table.c.pk))))
    return copied


def _batches(store: Store, which: Which) -> Iterator[list[int]]:
    last = 0
    while True:
        with store.read() as connection:
            query = sa.select(_rows.c.pk).where(which, _rows.c.pk > last).order_by(_rows.c.pk)
            pks = list(connection.scalars(query.limit(_BATCH)))
        if not pks:
            return
        yield pks
        last = pks[-1]
