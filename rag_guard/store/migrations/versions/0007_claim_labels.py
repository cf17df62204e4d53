"""What a label says of single claims."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("rg_labels", sa.Column("claims", sa.JSON(), nullable=False, server_default="[]"))
