"""What a calibration rests on: labelled answers with their weights, and the traffic."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rag_guard.review.estimates import AuditSample
from rag_guard.review.statistics import Floats
from rag_guard.types.assessment import Grounding, Thresholds
from rag_guard.types.verdict import Action

PASS, FLAG, BLOCK = range(3)
LEVELS = {action.value: level for level, action in enumerate(Action)}
NO_RISK = -1.0
"""Below every threshold: the risk of an answer that thresholds do not decide."""

Mask = NDArray[np.bool_]
Levels = NDArray[np.int64]


class WeightedAnswer(NamedTuple):
    risk: float
    floor: int
    """The level of action that the rules call for, whatever the thresholds."""
    decided: int
    """The level of action that it got."""
    tags: Sequence[str] = ()
    grounded: bool | None = None
    weight: float = 1
    """How many answers it stands for."""
    first: bool = True
    """False for a repeat, which costs no second review."""

    @classmethod
    def of(cls, decision: Any, **more: Any) -> WeightedAnswer:
        """From a `Decision`, or its stored row."""
        idle = decision.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS)
        risk = NO_RISK if idle or decision.risk is None else decision.risk
        return cls(risk, LEVELS[decision.min_action], LEVELS[decision.action], **more)


class WeightedAnswers:
    """Many answers, by column."""

    def __init__(self, rows: Iterable[WeightedAnswer]) -> None:
        self.rows = list(rows)
        self.risk: Floats = np.array([row.risk for row in self.rows], dtype=float)
        self.weight: Floats = np.array([row.weight for row in self.rows], dtype=float)
        self.floor: Levels = np.array([row.floor for row in self.rows], dtype=np.int64)
        self.decided: Levels = np.array([row.decided for row in self.rows], dtype=np.int64)
        self.first: Mask = np.array([row.first for row in self.rows], dtype=bool)
        self.good: Mask = np.array([row.grounded is True for row in self.rows], dtype=bool)
        self.bad: Mask = np.array([row.grounded is False for row in self.rows], dtype=bool)
        self.unknown: Mask = ~self.good & ~self.bad

    def __len__(self) -> int:
        return len(self.rows)

    def levels(self, thresholds: Thresholds) -> Levels:
        by_risk = np.searchsorted(thresholds, self.risk, side="right")
        return np.maximum(self.floor, by_risk)


class Pace(NamedTuple):
    """How fast audits come, over all tags."""

    per_day: float
    waiting: int


@dataclass(frozen=True)
class CalibrationData:
    """All of it comes from one scorer and one model, since risks of others are on other scales."""

    scorer: str
    model: str | None
    sample: WeightedAnswers
    """With no label where an audit was skipped, or where no audit speaks for the answer."""
    heaviest: dict[int, float]
    """By level of action, the most that one labelled answer stands for."""
    traffic: WeightedAnswers
    days: float = 1
    """The time over which `traffic` came."""
    part: float = 1
    """Its share of all the traffic, and so of the reviews."""
    audited: bool = False
    """Whether the sample is the traffic's audits. Otherwise it is a file."""
    pace: Pace | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of_audits(
        cls,
        scorer: str,
        model: str | None,
        sample: AuditSample,
        answers: dict[int, WeightedAnswer],
        traffic: Sequence[WeightedAnswer],
        days: float,
    ) -> CalibrationData:
        """`answers` holds the audited answers of this scorer and model, by their record's key."""
        rows = [
            answers[audit.record]._replace(grounded=audit.grounded, weight=weight)
            for audit, weight in zip(sample.audits, sample.weights.tolist(), strict=True)
            if audit.reached and audit.record in answers
        ]
        for action, count in sample.unheard.items():
            alike = [answer for answer in traffic if answer.decided == LEVELS[action]]
            rows += [answer._replace(weight=count / len(alike)) for answer in alike]
        heaviest = {LEVELS[action]: weight for action, weight in sample.heaviest.items()}
        return cls(
            scorer,
            model,
            WeightedAnswers(rows),
            heaviest,
            WeightedAnswers(traffic),
            days,
            audited=True,
        )

    def where(self, wanted: Callable[[Sequence[str]], bool]) -> CalibrationData:
        """The answers whose tags are wanted."""
        sample = WeightedAnswers(row for row in self.sample.rows if wanted(row.tags))
        traffic = WeightedAnswers(row for row in self.traffic.rows if wanted(row.tags))
        some, whole = (traffic, self.traffic) if self.traffic else (sample, self.sample)
        part = self.part * float(some.weight.sum() / (whole.weight.sum() or 1))
        return replace(self, sample=sample, traffic=traffic, part=part)

    def heaviest_from(self, risks: Floats) -> Floats:
        """For each risk, the most that one answer of at least that risk could stand for.

        A passed answer stands for many, but cannot be a false block at a risk that none reaches.
        """
        result, strictest = np.zeros(len(risks)), 0.0
        for level, weight in sorted(self.heaviest.items()):
            seen = np.concatenate([a.risk[a.decided == level] for a in (self.sample, self.traffic)])
            if len(seen) and weight:
                result = np.maximum(result, weight * (risks <= seen.max()))
                strictest = weight
        return np.maximum(result, strictest)
