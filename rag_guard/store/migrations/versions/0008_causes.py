"""Labels that hold for repeats, archiving by activity, the causes of faults, and sums by hour."""

import json
import time
from collections import Counter, defaultdict

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_KEY = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_HOUR = 3_600
_MEASURES = ("faithfulness", "coverage", "check_ms", "latency_ms")
_SUMS = (
    *("answers", "pass", "flag", "block", "undecided", "unchecked"),
    *(f"served_{each}" for each in ("original", "partial", "repaired", "fallback", "nothing")),
    *(name + end for name in _MEASURES for end in ("", "_n")),
)


def upgrade() -> None:
    _labels()
    _items()
    _causes()
    _hours()


def _index_where(condition: str, name: str, table: str, *columns: str) -> None:
    where = sa.text(condition)
    op.create_index(name, table, list(columns), sqlite_where=where, postgresql_where=where)


def _labels() -> None:
    for name in ("guard", "fingerprint"):
        op.add_column("rg_labels", sa.Column(name, sa.Text(), nullable=False, server_default=""))
        op.execute(
            f"UPDATE rg_labels SET {name} ="
            f" (SELECT {name} FROM rg_records WHERE pk = rg_labels.record)"
        )
    op.create_index("rg_labels_guard_fingerprint_ix", "rg_labels", ["guard", "fingerprint"])
    names = ("rg_records_repeats_ix", "rg_records", "guard", "fingerprint")
    _index_where("counted IS NOT NULL", *names)


def _items() -> None:
    table = "rg_review_items"
    op.add_column(table, sa.Column("active_at", sa.Double(), nullable=False, server_default="0"))
    op.add_column(table, sa.Column("archived_at", sa.Double()))
    _index_where("archived_at IS NOT NULL", f"{table}_archived_ix", table, "guard", "archived_at")
    op.execute(f"UPDATE {table} SET active_at = created_at")
    for rows in (
        "max(r.created_at) FROM rg_records r",
        "max(f.created_at) FROM rg_records r JOIN rg_feedback f ON f.record = r.pk AND NOT helpful",
    ):
        latest = f"(SELECT {rows} WHERE r.item = {table}.pk)"
        op.execute(
            f"UPDATE {table} SET active_at = {latest}"
            f" WHERE status = 'pending' AND {latest} > active_at"
        )


def _causes() -> None:
    op.create_table(
        "rg_causes",
        sa.Column("pk", _KEY, nullable=False),
        sa.Column("guard", sa.Text(), nullable=False),
        sa.Column("record", _KEY, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["record"], ["rg_records.pk"], name="rg_causes_record_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("pk", name="rg_causes_pk"),
    )
    op.create_index("rg_causes_record_ix", "rg_causes", ["record"])
    op.create_index("rg_causes_digest_ix", "rg_causes", ["digest"])
    columns = ["guard", "kind", "created_at", "digest", "record"]
    op.create_index("rg_causes_latest_ix", "rg_causes", columns)
    # Those of earlier answers are worked out in the background.
    op.execute(
        "INSERT INTO rg_causes (guard, record, created_at, kind, digest)"
        " SELECT guard, pk, created_at, 'stale', '' FROM rg_records JOIN rg_texts ON record = pk"
        " WHERE item IS NOT NULL OR grounding IN ('unsupported', 'abstained')"
        " OR pk IN (SELECT record FROM rg_labels)"
    )


def _hours() -> None:
    """Sum up the last day's answers that were counted before there were sums by hour."""
    names = ("guard", "created_at", "counted", "action", "served", "grounding", "tags")
    pipeline = sa.column("pipeline", sa.JSON)
    row = sa.table("rg_records", pipeline, *map(sa.column, (*names, *_MEASURES[:3]))).c
    rollups = sa.table("rg_rollups", *map(sa.column, ("guard", "span", "tag", "period", *_SUMS)))
    latency = sa.func.coalesce(row.pipeline["total_ms"].as_float(), row.check_ms)
    measured = (row.faithfulness, row.coverage, row.check_ms, latency)
    alike = (sa.cast(row.tags, sa.Text), row.action, row.served, row.grounding)
    sums = (total(each) for each in measured for total in (sa.func.sum, sa.func.count))
    query = sa.select(*alike, sa.func.count(), *sums).group_by(*alike)
    connection, now = op.get_bind(), int(time.time() // _HOUR)
    for guard in connection.scalars(sa.select(rollups.c.guard).distinct()).all():
        for hour in range(now - 23, now + 1):
            during = row.created_at >= hour * _HOUR, row.created_at < (hour + 1) * _HOUR
            ours = query.where(row.guard == guard, row.counted.is_not(None), *during)
            by_tag: dict[str, Counter[str]] = defaultdict(Counter)
            for tags, action, served, grounding, count, *rest in connection.execute(ours):
                found = dict.fromkeys(("answers", action, f"served_{served}", grounding), count)
                found |= {name: value or 0 for name, value in zip(_SUMS[11:], rest, strict=True)}
                for tag in {"", *json.loads(tags)}:
                    by_tag[tag].update(found)
            key = {"guard": guard, "span": _HOUR, "period": hour}
            if rows := [key | {"tag": t} | {n: s[n] for n in _SUMS} for t, s in by_tag.items()]:
                connection.execute(sa.insert(rollups), rows)
