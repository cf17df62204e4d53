"""The alerts that have started, and the notices of them that a channel has yet to hear.

Every change is made at most once, however many processes evaluate the same rules.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from rag_guard.store import counters
from rag_guard.store.database import upsert
from rag_guard.store.tables import alerts, notices
from rag_guard.store.work import WorkQueue, WorkRow
from rag_guard.types.alerts import Alert

GIVEN_UP = "alert_notices_lost"


def active(connection: sa.Connection, guard: str, seen_since: float = 0) -> dict[str, Alert]:
    """By the name of their rule."""
    query = sa.select(alerts).where(alerts.c.guard == guard, alerts.c.seen_at >= seen_since)
    return {row.rule: Alert.model_validate(row.alert) for row in connection.execute(query)}


def start(connection: sa.Connection, alert: Alert, channels: Collection[str]) -> None:
    row = {"guard": alert.guard, "rule": alert.rule, "alert": alert, "seen_at": time.time()}
    insert = upsert(connection, alerts).values(**row, channels=list(channels))
    if connection.scalar(insert.on_conflict_do_nothing().returning(alerts.c.rule)):
        _add_notices(connection, alert, channels)


def mark_seen(connection: sa.Connection, alert: Alert) -> None:
    connection.execute(sa.update(alerts).where(_of_rule(alert)).values(seen_at=time.time()))


def end(connection: sa.Connection, alert: Alert, unless_seen_since: float | None = None) -> None:
    """End the alert with the id of `alert`, and tell the channels that heard of its start."""
    ended = sa.delete(alerts).where(_of_rule(alert), alerts.c.alert["id"].as_string() == alert.id)
    if unless_seen_since is not None:
        ended = ended.where(alerts.c.seen_at < unless_seen_since)
    for channels in connection.scalars(ended.returning(alerts.c.channels)).all():
        _add_notices(connection, alert, channels)


class NoticeQueue(WorkQueue):
    """The notices for one channel. Those of one rule leave in order."""

    table = notices

    def give_up(self, connection: sa.Connection, rows: Sequence[WorkRow], error: str) -> int:
        """A dead letter would hold up the rule's later notices, so only a count is kept."""
        lost = self.finish(connection, rows)
        counters.add(connection, self.store.guard, GIVEN_UP, lost)
        return lost

    def _ours(self) -> sa.ColumnElement[bool]:
        row, earlier = notices.c, notices.alias().c
        same = (earlier[name] == row[name] for name in ("guard", "channel", "rule"))
        overtakes = sa.exists().where(*same, earlier.pk < row.pk).correlate(notices)
        return sa.and_(row.guard == self.store.guard, row.channel == self.name, ~overtakes)

    def _due(self) -> sa.Select[Any]:
        row = notices.c
        return sa.select(row.pk).where(self._ours(), row.due_at <= time.time()).order_by(row.pk)


def _of_rule(alert: Alert) -> sa.ColumnElement[bool]:
    return sa.and_(alerts.c.guard == alert.guard, alerts.c.rule == alert.rule)


def _add_notices(connection: sa.Connection, alert: Alert, channels: Collection[str]) -> None:
    now = time.time()
    row = {"guard": alert.guard, "rule": alert.rule, "alert": alert, "attempts": 0}
    rows = [row | {"channel": each, "created_at": now, "due_at": now} for each in channels]
    connection.execute(sa.insert(notices), rows)
