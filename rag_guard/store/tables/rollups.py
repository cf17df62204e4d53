"""Sums over the records, so that trends cost the same however many there are."""

from __future__ import annotations

import sqlalchemy as sa

from rag_guard.store.tables.base import required, table

SUMS = (
    *("answers", "pass", "flag", "block", "unchecked"),
    *("served_original", "served_partial", "served_repaired", "served_fallback", "served_nothing"),
    *("faithfulness", "faithfulness_n", "check_ms", "check_ms_n", "latency_ms", "latency_ms_n"),
)

rollups = table(
    "rollups",
    required("guard", sa.Text, primary_key=True),
    required("span", sa.Integer, primary_key=True, autoincrement=False),  # A minute or a day.
    required("tag", sa.Text, primary_key=True),  # Empty: all answers.
    required("period", sa.Integer, primary_key=True, autoincrement=False),  # Spans since 1970.
    *(required(name, sa.Double) for name in SUMS),
)
