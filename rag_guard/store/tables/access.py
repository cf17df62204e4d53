"""Who may use the console."""

from __future__ import annotations

import sqlalchemy as sa

from rag_guard.store.tables.base import required, table

tokens = table(
    "tokens",
    required("digest", sa.Text, primary_key=True),  # SHA-256. The token itself is never stored.
    required("guard", sa.Text),
    required("name", sa.Text),
    required("kind", sa.Text),
    required("created_at", sa.Double),
    sa.Column("expires_at", sa.Double),
)
