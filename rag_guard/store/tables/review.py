"""The review queue, and what reviewers and end users said."""

from __future__ import annotations

import sqlalchemy as sa

from rag_guard.store.tables.base import index_where, key, of_record, required, table

PENDING = "status = 'pending'"

review_items = table(
    "review_items",
    key(),
    required("guard", sa.Text),
    of_record(index=True),  # The answer that is shown.
    required("fold", sa.Text),  # Answers with the same value share one pending item.
    required("count", sa.Integer),
    required("reason", sa.Text),
    required("urgent", sa.Boolean),
    required("priority", sa.Double),
    required("status", sa.Text),
    required("created_at", sa.Double),
    sa.Column("closed_at", sa.Double),
    index_where(PENDING, "review_items_fold_uq", "guard", "fold", unique=True),
    sa.Index(None, "guard", "status", "urgent", "priority"),
)

labels = table(
    "labels",
    key(),
    of_record(index=True),
    required("created_at", sa.Double),
    required("reviewer", sa.Text),
    required("grounded", sa.Boolean),
    sa.Column("correction", sa.Text),
    sa.Column("note", sa.Text),
)

feedback = table(
    "feedback",
    key(),
    of_record(index=True),
    required("created_at", sa.Double),
    sa.Column("helpful", sa.Boolean),
    sa.Column("rating", sa.Double),
    sa.Column("comment", sa.Text),
)
