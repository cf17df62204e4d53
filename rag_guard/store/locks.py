"""The one order in which transactions take their locks, so that none can deadlock.

SQLite has one writer at a time, so all this matters only on PostgreSQL.

A write first takes the store's lock. `Store.write()` holds it alone, and may then change anything
in any order. That is right for whatever happens at a person's pace, or seldom.

Work that grows with traffic uses `Store.write(shared=True)`, and runs side by side. It locks rows
in this order, leaving out what it does not need:

1. one job, or rows of `mirrored`, by key;
2. records: new ones by id, or stored ones by key. A record's lock covers its texts and assessments;
3. review items, by `queue.lock_order`;
4. stored rows of the outbox, by key;
5. any other table, by key, and counters last of all.

It never deletes a record, nor changes a label, an audit or a hold. A statement that changes several
rows picks them with `in_order`. A lock that is skipped rather than awaited may be taken at any
point. A single statement that only adds a record needs no lock at all.
"""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa


def locked(table: sa.Table, *where: sa.ColumnElement[bool]) -> sa.Select[Any]:
    """The keys of the matching rows, which it locks in order."""
    (key,) = table.primary_key
    query = sa.select(key).where(*where).order_by(key).correlate(None)
    return query.with_for_update(key_share=True)


def in_order(table: sa.Table, *where: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
    """`where`, for an UPDATE or DELETE, which would lock rows in whatever order it found them."""
    (key,) = table.primary_key
    return key.in_(locked(table, *where))
