"""Which application made a record, and for which hook."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    # They stay null for earlier answers, whose work any guard of that name may do.
    for name in ("app", "hook"):
        op.add_column("rg_records", sa.Column(name, sa.Text()))
