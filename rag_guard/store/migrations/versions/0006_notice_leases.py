"""Notices of alerts are taken under a lease, as all other work is."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("rg_notices", sa.Column("lease", sa.Text()))
