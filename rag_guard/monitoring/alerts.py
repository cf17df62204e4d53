"""Starts and ends alerts. Their state is in the store, so each is told once among all processes."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from functools import cache, partial
from typing import NamedTuple

from rag_guard.store import Connection, Store, alerts, queue_stats, rollups
from rag_guard.store.counters import DAY
from rag_guard.store.rollups import Sums
from rag_guard.types.alerts import Alert, Rule

_LOWEST_USUAL_BLOCK_RATE = 0.005
_ORPHAN_SECONDS = 3_600
_WORDS = {
    "faithfulness": ("mean faithfulness", "{:.2f}"),
    "coverage": ("mean coverage", "{:.2f}"),
    "latency_seconds": ("mean latency", "{:.3g} s"),
    "flag_rate": ("the flag rate", "{:.1%}"),
    "block_rate": ("the block rate", "{:.1%}"),
    "block_rate_jump": ("the block rate", "{:.1f} times that of the day before"),
    "undecided_rate": ("the share of undecided answers", "{:.1%}"),
    "unchecked_rate": ("the share of unchecked answers", "{:.1%}"),
    "queue_size": ("the review queue", "{:,.0f} items"),
    "queue_age_hours": ("the longest wait for review", "{:.1f} hours"),
}


class RuleValue(NamedTuple):
    value: float
    coverage: float | None = None
    """Where the value is a faithfulness."""

    @property
    def remark(self) -> str:
        return "" if self.coverage is None else f", at a coverage of {self.coverage:.2f}"


def measure(store: Store, rules: Mapping[str, Rule]) -> dict[str, RuleValue]:
    """Each rule's figure, where there are enough answers. The rollups must be up to date."""
    now, values = time.time(), {}
    with store.read() as connection:
        between = cache(partial(rollups.between, connection, store.guard))
        for name, rule in rules.items():
            start = now - rule.window_minutes * 60
            value: float | None
            if rule.metric == "queue_size":
                value = queue_stats.waiting(connection, store.guard)
            elif rule.metric == "queue_age_hours":
                value = (queue_stats.longest_wait(connection, store.guard) or 0) / 3_600
            elif rule.metric == "block_rate_jump":
                value = _jump(between(start, now), between(start - DAY, start), rule.min_answers)
            else:
                value = _mean(between(start, now), rule.metric, rule.min_answers)
            if value is not None:
                beside = rule.metric == "faithfulness"
                coverage = _mean(between(start, now), "coverage", 1) if beside else None
                values[name] = RuleValue(value, coverage)
    return values


def watched(connection: Connection, guard: str) -> dict[str, Alert]:
    """The alerts that a process still evaluates. Any other may have ended with nobody to say so."""
    return alerts.active(connection, guard, seen_since=time.time() - _ORPHAN_SECONDS)


def evaluate(store: Store, rules: Mapping[str, Rule], channels: Collection[str]) -> None:
    """Start and end alerts, and leave a notice of each for every channel."""
    rollups.catch_up(store)
    values, guard = measure(store, rules), store.guard
    with store.read() as connection:
        firing = alerts.active(connection, guard)
    broken = {n for n, at in values.items() if rules[n].broken_by(at.value, firing=n in firing)}
    if not firing and not broken:
        return

    with store.write(shared=True) as connection:
        for name in sorted(broken | firing.keys()):
            if name not in firing:
                alerts.start(connection, started(guard, name, rules[name], values[name]), channels)
            elif name not in rules:
                # Another process may have this rule. Only its long silence ends the alert.
                alerts.end(connection, _ended(firing[name], None), time.time() - _ORPHAN_SECONDS)
            elif name in broken or name not in values:
                alerts.mark_seen(connection, firing[name])
            else:
                alerts.end(connection, _ended(firing[name], values[name]))


def started(guard: str, name: str, rule: Rule, figure: RuleValue) -> Alert:
    subject, form = _WORDS[rule.metric]
    side, limit = ("below", rule.below) if rule.above is None else ("above", rule.above)
    window = "" if rule.metric.startswith("queue") else f" over {rule.window_minutes} minutes"
    limit_text = f"{limit:g} times" if rule.metric == "block_rate_jump" else form.format(limit)
    said = f"{subject}{window} is {form.format(figure.value)}, {side} {limit_text}{figure.remark}"
    return Alert(
        id=uuid.uuid4().hex,
        state="started",
        guard=guard,
        rule=name,
        severity=rule.severity,
        metric=rule.metric,
        value=figure.value,
        coverage=figure.coverage,
        started_at=datetime.now(UTC),
        text=f"rag-guard {guard}, {rule.severity} {name}: {said}.",
    )


def _ended(alert: Alert, figure: RuleValue | None) -> Alert:
    subject, form = _WORDS[alert.metric]
    why = "its rule was removed"
    if figure:
        why = f"{subject} is {form.format(figure.value)}{figure.remark}"
    text = f"rag-guard {alert.guard}, {alert.rule} has ended: {why}."
    now = figure._asdict() if figure else dict.fromkeys(RuleValue._fields)
    return alert.model_copy(
        update={"state": "ended", **now, "ended_at": datetime.now(UTC), "text": text}
    )


def _mean(sums: Sums, metric: str, fewest: int) -> float | None:
    if metric in ("faithfulness", "coverage"):
        total, count = float(sums[metric]), sums[f"{metric}_n"]
    elif metric == "latency_seconds":
        total, count = sums["latency_ms"] / 1_000, sums["latency_ms_n"]
    else:
        total, count = sums[metric.removesuffix("_rate")], sums["answers"]
    return total / count if count >= fewest else None


def _jump(window: Sums, before: Sums, fewest: int) -> float | None:
    """Blocks as a multiple of the usual, less two standard errors, so that chance is no jump."""
    if min(window["answers"], before["answers"]) < fewest:
        return None
    usual = max(before["block"] / before["answers"], _LOWEST_USUAL_BLOCK_RATE)
    return max(window["block"] - 2 * math.sqrt(window["block"]), 0) / (usual * window["answers"])
