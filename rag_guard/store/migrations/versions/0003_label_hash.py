"""What a sink's own review queue last said of an answer."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("rg_mirrored", sa.Column("label_hash", sa.Text()))
