"""Answers, their texts and their assessments."""

from __future__ import annotations

import sqlalchemy as sa

from rag_guard.store.tables.base import Json, Key, index_where, key, of_record, required, table

UNCOUNTED = "counted IS NULL"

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
