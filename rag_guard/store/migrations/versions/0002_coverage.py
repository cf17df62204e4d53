"""Coverage, and the count of undecided answers."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    # Earlier answers have no coverage, so it stays null for them, and enters no mean.
    for table in ("rg_records", "rg_assessments"):
        op.add_column(table, sa.Column("coverage", sa.Double()))
    for name in ("undecided", "coverage", "coverage_n"):
        op.add_column(
            "rg_rollups", sa.Column(name, sa.Double(), nullable=False, server_default="0")
        )
