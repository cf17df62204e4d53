"""The review queue, its audits, and what reviewers and end users said."""

from __future__ import annotations

import sqlalchemy as sa

from rag_guard.store.tables.base import Json, Key, index_where, key, of_record, required, table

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
    required("place", sa.Double),  # Lower goes first.
    required("status", sa.Text),  # pending, resolved or archived
    required("tags", sa.Text),  # JSON, but as text, which both databases can group by.
    required("created_at", sa.Double),
    required("opened_day", sa.Integer),
    sa.Column("closed_day", sa.Integer),
    sa.Column("held_by", sa.Text),
    sa.Column("held_until", sa.Double),
    index_where(PENDING, "review_items_fold_uq", "guard", "fold", unique=True),
    index_where("held_by IS NOT NULL", "review_items_held_ix", "held_by"),
    sa.Index("rg_review_items_order_ix", "guard", "status", "place", "pk"),
    sa.Index("rg_review_items_reason_ix", "guard", "status", "reason", "created_at", "count"),
    sa.Index("rg_review_items_days_ix", "guard", "closed_day", "opened_day", "tags", "created_at"),
)

skips = table(
    "skips",
    sa.Column("item", Key, sa.ForeignKey(review_items.c.pk, ondelete="CASCADE"), primary_key=True),
    required("reviewer", sa.Text, primary_key=True),
    required("until", sa.Double),
)

audits = table(
    "audits",
    of_record(primary_key=True, autoincrement=False),
    required("guard", sa.Text),
    required("day", sa.Integer),
    required("action", sa.Text),
    required("ticket", sa.Double),  # The answer's random number, which is below its chance.
    required("chance", sa.Double),
    required("turn", sa.Double),  # Lower is reviewed first.
    required("state", sa.Text),
    sa.Column("grounded", sa.Boolean),  # The label that stands, on this answer or on a repeat.
    sa.Column("expires_at", sa.Double),  # When its texts would have expired.
    sa.Index(None, "guard", "day", "action"),
    sa.Index(None, "guard", "state", "turn"),
)

labels = table(
    "labels",
    key(),
    of_record(index=True),
    required("created_at", sa.Double),
    required("reviewer", sa.Text, index=True),
    required("grounded", sa.Boolean),
    sa.Column("correction", sa.Text),
    sa.Column("note", sa.Text),
    required("issues", Json),
    sa.Column("rating", sa.Integer),
)
"""Never updated. A label stands unless `undos` names it."""

undos = table(
    "undos",
    sa.Column("label", Key, sa.ForeignKey(labels.c.pk, ondelete="CASCADE"), primary_key=True),
    required("created_at", sa.Double),
)

STANDS = ~sa.exists().where(undos.c.label == labels.c.pk)

feedback = table(
    "feedback",
    key(),
    of_record(index=True),
    required("created_at", sa.Double),
    sa.Column("helpful", sa.Boolean),
    sa.Column("rating", sa.Double),
    sa.Column("comment", sa.Text),
)
