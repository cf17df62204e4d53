"""Sums over the records, and alerts."""

from __future__ import annotations

import sqlalchemy as sa

from rag_guard.store.tables.base import Json, key, required, table

SUMS = (
    *("answers", "pass", "flag", "block", "undecided", "unchecked"),
    *("served_original", "served_partial", "served_repaired", "served_fallback", "served_nothing"),
    *("faithfulness", "faithfulness_n", "coverage", "coverage_n"),
    *("check_ms", "check_ms_n", "latency_ms", "latency_ms_n"),
)

rollups = table(
    "rollups",
    required("guard", sa.Text, primary_key=True),
    required("span", sa.Integer, primary_key=True, autoincrement=False),  # A minute or a day.
    required("tag", sa.Text, primary_key=True),  # Empty: all answers.
    required("period", sa.Integer, primary_key=True, autoincrement=False),  # Spans since 1970.
    *(required(name, sa.Double) for name in SUMS),
)
"""With these, trends cost the same however many records there are."""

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
)
"""Starts and ends of alerts that a channel has yet to hear of."""
