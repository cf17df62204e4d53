"""The first tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

KEY = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _of_record(table: str) -> sa.ForeignKeyConstraint:
    name = f"{table}_record_fk"
    return sa.ForeignKeyConstraint(["record"], ["rg_records.pk"], name=name, ondelete="CASCADE")


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def upgrade() -> None:
    op.create_table(
        "rg_alerts",
        sa.Column("guard", sa.Text(), nullable=False),
        sa.Column("rule", sa.Text(), nullable=False),
        sa.Column("alert", sa.JSON(), nullable=False),
        sa.Column("channels", sa.JSON(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("guard", "rule", name="rg_alerts_pk"),
    )
    op.create_table(
        "rg_cache",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("key", name="rg_cache_pk"),
    )
    op.create_index("rg_cache_expires_at_ix", "rg_cache", ["expires_at"])
    op.create_table(
        "rg_counters",
        sa.Column("guard", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("day", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("guard", "name", "day", name="rg_counters_pk"),
    )
    op.create_table(
        "rg_notes",
        sa.Column("guard", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("value", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("guard", "name", name="rg_notes_pk"),
    )
    op.create_table(
        "rg_notices",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("guard", sa.Text(), nullable=False),
        sa.Column("channel", sa.Text(), nullable=False),
        sa.Column("rule", sa.Text(), nullable=False),
        sa.Column("alert", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.PrimaryKeyConstraint("pk", name="rg_notices_pk"),
    )
    op.create_table(
        "rg_records",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("guard", sa.Text(), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("served", sa.Text(), nullable=False),
        sa.Column("grounding", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text()),
        sa.Column("risk", sa.Double()),
        sa.Column("faithfulness", sa.Double()),
        sa.Column("relevancy", sa.Double()),
        sa.Column("check_ms", sa.Double()),
        sa.Column("sample_chance", sa.Double(), nullable=False),
        sa.Column("user_id", sa.Text()),
        sa.Column("session_id", sa.Text()),
        sa.Column("trace_id", sa.Text()),
        sa.Column("observation_id", sa.Text()),
        sa.Column("variant", sa.Text()),
        sa.Column("tags", sa.JSON(), nullable=False),
        sa.Column("metadata", sa.JSON(), nullable=False),
        sa.Column("pipeline", sa.JSON(), nullable=False),
        sa.Column("sinks", sa.JSON(), nullable=False),
        sa.Column("item", KEY),
        sa.Column("counted", sa.Boolean()),
        sa.PrimaryKeyConstraint("pk", name="rg_records_pk"),
        sa.UniqueConstraint("guard", "id", name="rg_records_guard_id_uq"),
    )
    op.create_index("rg_records_guard_created_at_ix", "rg_records", ["guard", "created_at"])
    op.create_index("rg_records_item_ix", "rg_records", ["item"], **_where("item IS NOT NULL"))
    op.create_index(
        "rg_records_uncounted_ix", "rg_records", ["guard", "pk"], **_where("counted IS NULL")
    )
    op.create_table(
        "rg_rollups",
        sa.Column("guard", sa.Text(), nullable=False),
        sa.Column("span", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("tag", sa.Text(), nullable=False),
        sa.Column("period", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("answers", sa.Double(), nullable=False),
        sa.Column("pass", sa.Double(), nullable=False),
        sa.Column("flag", sa.Double(), nullable=False),
        sa.Column("block", sa.Double(), nullable=False),
        sa.Column("unchecked", sa.Double(), nullable=False),
        sa.Column("served_original", sa.Double(), nullable=False),
        sa.Column("served_partial", sa.Double(), nullable=False),
        sa.Column("served_repaired", sa.Double(), nullable=False),
        sa.Column("served_fallback", sa.Double(), nullable=False),
        sa.Column("served_nothing", sa.Double(), nullable=False),
        sa.Column("faithfulness", sa.Double(), nullable=False),
        sa.Column("faithfulness_n", sa.Double(), nullable=False),
        sa.Column("check_ms", sa.Double(), nullable=False),
        sa.Column("check_ms_n", sa.Double(), nullable=False),
        sa.Column("latency_ms", sa.Double(), nullable=False),
        sa.Column("latency_ms_n", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("guard", "span", "tag", "period", name="rg_rollups_pk"),
    )
    op.create_table(
        "rg_tokens",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("guard", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double()),
        sa.PrimaryKeyConstraint("digest", name="rg_tokens_pk"),
    )
    op.create_table(
        "rg_assessments",
        sa.Column("record", KEY, nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("scorer", sa.Text(), nullable=False),
        sa.Column("model", sa.Text()),
        sa.Column("settings_version", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("grounding", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text()),
        sa.Column("retryable", sa.Boolean(), nullable=False),
        sa.Column("risk", sa.Double()),
        sa.Column("faithfulness", sa.Double()),
        sa.Column("relevancy", sa.Double()),
        sa.Column("relevancy_method", sa.Text()),
        sa.Column("detail", sa.JSON()),
        _of_record("rg_assessments"),
        sa.PrimaryKeyConstraint("record", "stage", name="rg_assessments_pk"),
    )
    op.create_table(
        "rg_audits",
        sa.Column("record", KEY, autoincrement=False, nullable=False),
        sa.Column("guard", sa.Text(), nullable=False),
        sa.Column("day", sa.Integer(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("ticket", sa.Double(), nullable=False),
        sa.Column("chance", sa.Double(), nullable=False),
        sa.Column("turn", sa.Double(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("grounded", sa.Boolean()),
        sa.Column("expires_at", sa.Double()),
        _of_record("rg_audits"),
        sa.PrimaryKeyConstraint("record", name="rg_audits_pk"),
    )
    op.create_index("rg_audits_guard_day_action_ix", "rg_audits", ["guard", "day", "action"])
    op.create_index("rg_audits_guard_state_turn_ix", "rg_audits", ["guard", "state", "turn"])
    op.create_table(
        "rg_feedback",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("record", KEY, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("helpful", sa.Boolean()),
        sa.Column("rating", sa.Double()),
        sa.Column("comment", sa.Text()),
        _of_record("rg_feedback"),
        sa.PrimaryKeyConstraint("pk", name="rg_feedback_pk"),
    )
    op.create_index("rg_feedback_record_ix", "rg_feedback", ["record"])
    op.create_table(
        "rg_jobs",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("guard", sa.Text(), nullable=False),
        sa.Column("lane", sa.Text(), nullable=False),
        sa.Column("record", KEY, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double()),
        sa.Column("lease", sa.Text()),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("error", sa.Text()),
        _of_record("rg_jobs"),
        sa.PrimaryKeyConstraint("pk", name="rg_jobs_pk"),
    )
    op.create_index(
        "rg_jobs_guard_lane_rank_due_at_ix", "rg_jobs", ["guard", "lane", "rank", "due_at"]
    )
    op.create_index("rg_jobs_record_ix", "rg_jobs", ["record"])
    op.create_table(
        "rg_labels",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("record", KEY, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("reviewer", sa.Text(), nullable=False),
        sa.Column("grounded", sa.Boolean(), nullable=False),
        sa.Column("correction", sa.Text()),
        sa.Column("note", sa.Text()),
        sa.Column("issues", sa.JSON(), nullable=False),
        sa.Column("rating", sa.Integer()),
        _of_record("rg_labels"),
        sa.PrimaryKeyConstraint("pk", name="rg_labels_pk"),
    )
    op.create_index("rg_labels_record_ix", "rg_labels", ["record"])
    op.create_index("rg_labels_reviewer_ix", "rg_labels", ["reviewer"])
    op.create_table(
        "rg_mirrored",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("guard", sa.Text(), nullable=False),
        sa.Column("lane", sa.Text(), nullable=False),
        sa.Column("record", KEY, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double()),
        sa.Column("lease", sa.Text()),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("item", sa.Text()),
        sa.Column("shown", sa.Boolean(), nullable=False),
        sa.Column("labelled_at", sa.Double()),
        _of_record("rg_mirrored"),
        sa.PrimaryKeyConstraint("pk", name="rg_mirrored_pk"),
        sa.UniqueConstraint("lane", "record", name="rg_mirrored_lane_record_uq"),
    )
    op.create_index(
        "rg_mirrored_guard_lane_rank_due_at_ix", "rg_mirrored", ["guard", "lane", "rank", "due_at"]
    )
    op.create_index("rg_mirrored_record_ix", "rg_mirrored", ["record"])
    op.create_index("rg_mirrored_target_ix", "rg_mirrored", ["target"])
    op.create_table(
        "rg_outbox",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("guard", sa.Text(), nullable=False),
        sa.Column("lane", sa.Text(), nullable=False),
        sa.Column("record", KEY, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double()),
        sa.Column("lease", sa.Text()),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("score", sa.JSON(), nullable=False),
        _of_record("rg_outbox"),
        sa.PrimaryKeyConstraint("pk", name="rg_outbox_pk"),
    )
    op.create_index(
        "rg_outbox_guard_lane_rank_due_at_ix", "rg_outbox", ["guard", "lane", "rank", "due_at"]
    )
    op.create_index("rg_outbox_record_ix", "rg_outbox", ["record"])
    op.create_table(
        "rg_review_items",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("guard", sa.Text(), nullable=False),
        sa.Column("record", KEY, nullable=False),
        sa.Column("fold", sa.Text(), nullable=False),
        sa.Column("count", sa.Integer(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("urgent", sa.Boolean(), nullable=False),
        sa.Column("place", sa.Double(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("tags", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("opened_day", sa.Integer(), nullable=False),
        sa.Column("closed_day", sa.Integer()),
        sa.Column("held_by", sa.Text()),
        sa.Column("held_until", sa.Double()),
        _of_record("rg_review_items"),
        sa.PrimaryKeyConstraint("pk", name="rg_review_items_pk"),
    )
    op.create_index(
        "rg_review_items_days_ix",
        "rg_review_items",
        ["guard", "closed_day", "opened_day", "tags", "created_at"],
    )
    op.create_index(
        "rg_review_items_fold_uq",
        "rg_review_items",
        ["guard", "fold"],
        unique=True,
        **_where("status = 'pending'"),
    )
    op.create_index(
        "rg_review_items_held_ix", "rg_review_items", ["held_by"], **_where("held_by IS NOT NULL")
    )
    op.create_index(
        "rg_review_items_order_ix", "rg_review_items", ["guard", "status", "place", "pk"]
    )
    op.create_index(
        "rg_review_items_reason_ix",
        "rg_review_items",
        ["guard", "status", "reason", "created_at", "count"],
    )
    op.create_index("rg_review_items_record_ix", "rg_review_items", ["record"])
    op.create_table(
        "rg_texts",
        sa.Column("record", KEY, autoincrement=False, nullable=False),
        sa.Column("expires_at", sa.Double()),
        sa.Column("question", sa.Text(), nullable=False),
        sa.Column("answer", sa.Text(), nullable=False),
        sa.Column("text", sa.Text()),
        sa.Column("history", sa.JSON(), nullable=False),
        sa.Column("queries", sa.JSON(), nullable=False),
        sa.Column("contexts", sa.JSON()),
        _of_record("rg_texts"),
        sa.PrimaryKeyConstraint("record", name="rg_texts_pk"),
    )
    op.create_index(
        "rg_texts_expires_at_ix", "rg_texts", ["expires_at"], **_where("expires_at IS NOT NULL")
    )
    op.create_table(
        "rg_skips",
        sa.Column("item", KEY, nullable=False),
        sa.Column("reviewer", sa.Text(), nullable=False),
        sa.Column("until", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["item"], ["rg_review_items.pk"], name="rg_skips_item_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("item", "reviewer", name="rg_skips_pk"),
    )
    op.create_table(
        "rg_undos",
        sa.Column("label", KEY, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["label"], ["rg_labels.pk"], name="rg_undos_label_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("label", name="rg_undos_pk"),
    )
