"""The action of each assessment that holds whatever the thresholds."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_NAMES = ("action", "min_action", "grounding", "cause", "risk", "faithfulness")


def upgrade() -> None:
    column = sa.Column("min_action", sa.Text(), nullable=False, server_default="pass")
    op.add_column("rg_assessments", column)
    table = sa.table("rg_assessments", sa.column("detail", sa.JSON), *map(sa.column, _NAMES))
    row = table.c
    findings = sa.func.replace(row.detail["findings"].as_string(), " ", "")

    def broke(*rules: str) -> sa.ColumnElement[bool]:
        return sa.or_(*(findings.contains(f'"rule":"{rule}"', autoescape=True) for rule in rules))

    # Earlier assessments did not say why they acted, so it is told from what they found.
    unchecked = (row.grounding == "unchecked") | (
        row.cause.is_not(None) & row.faithfulness.is_(None)
    )
    least = sa.case(
        (row.risk.is_(None) | broke("empty", "format", "undecided"), row.action),
        (unchecked | broke("citation", "length", "off_topic"), "flag"),
        else_="pass",
    )
    op.execute(sa.update(table).where(row.action != "pass").values(min_action=least))
