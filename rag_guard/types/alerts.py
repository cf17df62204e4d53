"""Alert rules, and the alerts that they raise."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rag_guard.types.exchange import Model

Metric = Literal[
    "faithfulness",
    "coverage",
    "latency_seconds",
    "flag_rate",
    "block_rate",
    "block_rate_jump",
    "undecided_rate",
    "unchecked_rate",
    "queue_size",
    "queue_age_hours",
]

# An alert ends only once its figure is back by this much, or one at the limit would flap.
_MARGIN = 0.05


class Rule(Model):
    metric: Metric
    above: float | None = None
    below: float | None = None
    severity: Literal["warning", "critical"] = "warning"
    window_minutes: int = Field(60, ge=1, le=1_440)
    min_answers: int = Field(20, ge=1)
    """With fewer in the window, an alert neither starts nor ends."""

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if (self.above is None) == (self.below is None):
            raise ValueError("a rule needs either above or below")
        return self

    def broken_by(self, value: float, *, firing: bool) -> bool:
        margin = _MARGIN * firing
        if self.above is not None:
            return value > self.above * (1 - margin)
        below = self.below or 0
        # A share cannot pass 1, so there the margin shrinks with the room that is left.
        return value < below + margin * (min(below, 1 - below) if 0 <= below <= 1 else below)


class Alert(Model):
    """What `on_alert` and the webhook get: once as "started", and once as "ended"."""

    id: str
    """The same at the start and at the end."""
    state: Literal["started", "ended"]
    guard: str
    rule: str
    severity: Literal["warning", "critical"]
    metric: Metric
    value: float | None
    coverage: float | None = None
    """Beside a `value` that is a faithfulness: the mean coverage of the same window."""
    started_at: datetime
    ended_at: datetime | None = None
    text: str


DEFAULTS: dict[str, Rule] = {
    "low_faithfulness": Rule(metric="faithfulness", below=0.7),
    "very_low_faithfulness": Rule(metric="faithfulness", below=0.5, severity="critical"),
    "slow": Rule(metric="latency_seconds", above=5),
    "block_rate_jump": Rule(metric="block_rate_jump", above=2),
    "unchecked": Rule(metric="unchecked_rate", above=0.05),
    "queue_age": Rule(metric="queue_age_hours", above=72),
}


def with_defaults(given: Any) -> Any:
    """The `alerts` setting: a known name changes that rule, false drops it, others are added."""
    if _is_off(given):
        return {}
    if not isinstance(given, dict):
        return given
    rules: dict[str, Any] = dict(DEFAULTS)
    for name, rule in given.items():
        if _is_off(rule):
            if rules.pop(name, None) is None:
                raise ValueError(f"no rule {name!r} to turn off; there are {', '.join(DEFAULTS)}")
        elif name in DEFAULTS and isinstance(rule, dict):
            limits = {"above", "below"} if {"above", "below"} & rule.keys() else None
            rules[name] = DEFAULTS[name].model_dump(exclude=limits) | rule
        else:
            rules[name] = rule
    return rules


def _is_off(value: Any) -> bool:
    return value is False or value == "false"
