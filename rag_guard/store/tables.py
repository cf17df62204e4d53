"""Every table. A change here needs a migration; a test compares the two.

Times are seconds since 1970, and days are UTC.
"""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData(
    naming_convention={
        "pk": "%(table_name)s_pk",
        "fk": "%(table_name)s_%(column_0_name)s_fk",
        "uq": "%(table_name)s_%(column_0_N_name)s_uq",
        "ix": "%(table_name)s_%(column_0_N_name)s_ix",
    }
)

# SQLite numbers rows by itself only in a column of exactly the type INTEGER.
Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Json = sa.JSON(none_as_null=True)


def table(name: str, *parts: Any) -> sa.Table:
    """A table under our prefix, so that the store can share the application's database."""
    return sa.Table(f"rg_{name}", metadata, *parts)


def required(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


def key() -> sa.Column[int]:
    return sa.Column("pk", Key, primary_key=True)


def of_record(**options: Any) -> sa.Column[int]:
    """The record that a row belongs to, and is deleted with."""
    target = sa.ForeignKey("rg_records.pk", ondelete="CASCADE")
    return sa.Column("record", Key, target, nullable=False, **options)


def index_where(condition: str, name: str, *columns: Any, unique: bool = False) -> sa.Index:
    where = sa.text(condition)
    return sa.Index(
        f"rg_{name}", *columns, unique=unique, sqlite_where=where, postgresql_where=where
    )


# Answers, their texts and their assessments.

UNCOUNTED, COUNTED = "counted IS NULL", "counted IS NOT NULL"

records = table(
    "records",
    key(),
    required("guard", sa.Text),
    required("id", sa.Text),
    required("created_at", sa.Double),
    required("fingerprint", sa.Text),  # Of the question, the answer and the passages.
    required("action", sa.Text),
    required("served", sa.Text),
    required("grounding", sa.Text),
    sa.Column("cause", sa.Text),
    sa.Column("risk", sa.Double),
    sa.Column("faithfulness", sa.Double),
    sa.Column("coverage", sa.Double),
    sa.Column("relevancy", sa.Double),
    sa.Column("check_ms", sa.Double),
    required("sample_chance", sa.Double),
    sa.Column("user_id", sa.Text),
    sa.Column("session_id", sa.Text),
    sa.Column("trace_id", sa.Text),
    sa.Column("observation_id", sa.Text),
    sa.Column("variant", sa.Text),
    required("tags", Json),
    required("metadata", Json),
    required("pipeline", Json),
    required("sinks", Json),
    sa.Column("item", Key),  # The review item that stands for this answer.
    sa.Column("counted", sa.Boolean),  # Null until it is in the rollups.
    sa.Column("app", sa.Text),  # With `hook`, see `rag_guard.store.owners`.
    sa.Column("hook", sa.Text),
    sa.UniqueConstraint("guard", "id"),
    sa.Index(None, "guard", "created_at"),
    index_where("item IS NOT NULL", "records_item_ix", "item"),
    index_where(UNCOUNTED, "records_uncounted_ix", "guard", "pk"),
    # A record enters this one when it is counted, so that no check pays for it.
    index_where(COUNTED, "records_repeats_ix", "guard", "fingerprint"),
)

texts = table(
    "texts",
    of_record(primary_key=True, autoincrement=False),
    sa.Column("expires_at", sa.Double),  # Null: kept until purged.
    required("question", sa.Text),
    required("answer", sa.Text),
    sa.Column("text", sa.Text),  # What was served, where that is not the answer.
    required("history", Json),
    required("queries", Json),  # Of the pipeline's hops, in order.
    sa.Column("contexts", Json),
    index_where("expires_at IS NOT NULL", "texts_expires_at_ix", "expires_at"),
)

assessments = table(
    "assessments",
    of_record(primary_key=True),
    required("stage", sa.Text, primary_key=True),
    required("created_at", sa.Double),
    required("scorer", sa.Text),
    sa.Column("model", sa.Text),
    required("settings_version", sa.Text),
    required("action", sa.Text),
    sa.Column("min_action", sa.Text, nullable=False, server_default="pass"),
    required("grounding", sa.Text),
    sa.Column("cause", sa.Text),
    required("retryable", sa.Boolean),
    sa.Column("risk", sa.Double),
    sa.Column("faithfulness", sa.Double),
    sa.Column("coverage", sa.Double),
    sa.Column("relevancy", sa.Double),
    sa.Column("relevancy_method", sa.Text),
    sa.Column("detail", Json),  # The parts that quote texts, and expire with them.
)


# The review queue, its audits, and what reviewers and end users said.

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
    required("active_at", sa.Double, server_default="0"),  # Its last repeat, complaint or doubt.
    sa.Column("archived_at", sa.Double),  # The same for all that were archived together.
    index_where("archived_at IS NOT NULL", "review_items_archived_ix", "guard", "archived_at"),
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
    required("claims", Json, server_default="[]"),
    required("guard", sa.Text, server_default=""),
    required("fingerprint", sa.Text, server_default=""),
    sa.Index(None, "guard", "fingerprint"),
)
"""Never updated. A label stands unless `undos` names it, for every record of its fingerprint."""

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


# Work that waits, and what is shared between the processes that do it.


def _leased(name: str, *parts: Any) -> sa.Table:
    """A table of work, whose rows `work.WorkQueue` hands out."""
    return table(
        name,
        key(),
        required("guard", sa.Text),
        required("lane", sa.Text),  # The name of its queue.
        of_record(index=True),
        required("created_at", sa.Double),
        required("rank", sa.Integer),  # Lower goes first.
        sa.Column("due_at", sa.Double),  # Also the end of a lease. Null: a dead letter.
        sa.Column("lease", sa.Text),
        required("attempts", sa.Integer),
        sa.Column("error", sa.Text),
        sa.Index(None, "guard", "lane", "rank", "due_at"),
        *parts,
    )


jobs = _leased("jobs")
"""Its queues are the kinds of job."""

outbox = _leased("outbox", required("name", sa.Text), required("score", Json))
"""It has a queue for each sink."""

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
"""It has a queue for each sink. A row stays, and is due while the sink lags behind it."""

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


# Sums over the records, and alerts.

SUMS = (
    *("answers", "pass", "flag", "block", "undecided", "unchecked"),
    *("served_original", "served_partial", "served_repaired", "served_fallback", "served_nothing"),
    *("faithfulness", "faithfulness_n", "coverage", "coverage_n"),
    *("check_ms", "check_ms_n", "latency_ms", "latency_ms_n"),
)

rollups = table(
    "rollups",
    required("guard", sa.Text, primary_key=True),
    required("span", sa.Integer, primary_key=True, autoincrement=False),  # In seconds.
    required("tag", sa.Text, primary_key=True),  # Empty: all answers.
    required("period", sa.Integer, primary_key=True, autoincrement=False),  # Spans since 1970.
    *(required(name, sa.Double) for name in SUMS),
)
"""With these, trends cost the same however many records there are."""

causes = table(
    "causes",
    key(),
    required("guard", sa.Text),
    of_record(index=True),
    required("created_at", sa.Double),  # The record's.
    required("kind", sa.Text),
    required("digest", sa.Text, index=True),  # Of a document, a tool's name or a question.
    sa.Index("rg_causes_latest_ix", "guard", "kind", "created_at", "digest", "record"),
)

alerts = table(
    "alerts",
    required("guard", sa.Text, primary_key=True),
    required("rule", sa.Text, primary_key=True),
    required("alert", Json),
    required("channels", Json),  # Those told of its start, and so to be told of its end.
    required("seen_at", sa.Double),
)
"""The alerts that have started and not ended."""

notices = table(
    "notices",
    key(),
    required("guard", sa.Text),
    required("channel", sa.Text),
    required("rule", sa.Text),
    required("alert", Json),
    required("created_at", sa.Double),
    required("due_at", sa.Double),
    required("attempts", sa.Integer),
    sa.Column("error", sa.Text),
    sa.Column("lease", sa.Text),
)
"""Starts and ends of alerts that a channel has yet to hear of."""


# Who may use the console.

tokens = table(
    "tokens",
    required("digest", sa.Text, primary_key=True),  # SHA-256. The token itself is never stored.
    required("guard", sa.Text),
    required("name", sa.Text),
    required("kind", sa.Text),
    required("created_at", sa.Double),
    sa.Column("expires_at", sa.Double),
)
