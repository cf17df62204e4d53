"""Work that waits, and what is shared between the processes that do it."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from rag_guard.store.tables.base import Json, key, of_record, required, table


def _leased(name: str, *parts: Any) -> sa.Table:
    """A table of tasks, which `rag_guard.store.leases` hands out."""
    return table(
        name,
        key(),
        required("guard", sa.Text),
        required("lane", sa.Text),
        of_record(index=True),
        required("created_at", sa.Double),
        required("rank", sa.Integer),  # Lower goes first.
        sa.Column("due_at", sa.Double),  # Also the end of a lease. Null: set aside.
        sa.Column("lease", sa.Text),
        required("attempts", sa.Integer),
        sa.Column("error", sa.Text),
        sa.Index(None, "guard", "lane", "rank", "due_at"),
        *parts,
    )


jobs = _leased("jobs")
"""Its lanes are the kinds of job."""

outbox = _leased("outbox", required("name", sa.Text), required("score", Json))
"""Its lanes are the names of sinks."""

mirrored = _leased(
    "mirrored",
    required("target", sa.Text),  # What the sink's own review queue knows the answer by.
    sa.Column("item", sa.Text),  # Its id there.
    required("shown", sa.Boolean),  # Whether it still waits there.
    sa.Column("labelled_at", sa.Double),  # When the label there was last read and had changed.
    sa.Column("label_hash", sa.Text),  # Of that label, while it is there.
    sa.UniqueConstraint("lane", "record"),
    sa.Index(None, "target"),
)
"""Its lanes are the names of sinks. A row stays, and is due while the sink lags behind it."""

counters = table(
    "counters",
    required("guard", sa.Text, primary_key=True),
    required("name", sa.Text, primary_key=True),
    required("day", sa.Integer, primary_key=True, autoincrement=False),
    required("value", sa.Double),
)

cache = table(
    "cache",
    required("key", sa.Text, primary_key=True),
    required("created_at", sa.Double),
    required("expires_at", sa.Double, index=True),
    required("value", sa.Text),
)

notes = table(
    "notes",
    required("guard", sa.Text, primary_key=True),
    required("name", sa.Text, primary_key=True),
    required("updated_at", sa.Double),
    required("value", Json),
)
"""Small pieces of state, such as a cursor. Never users' text."""
