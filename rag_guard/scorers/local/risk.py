"""Turns what `quick` and the model say about each claim into risks, with fitted weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from rag_guard.scorers.local.doubts import SecondOpinion
from rag_guard.scorers.quick import Reading
from rag_guard.types.assessment import Thresholds
from rag_guard.types.exchange import Model

FITTED = Path(__file__).with_name("fitted.json")


class Fitted(Model):
    """What `training/local/fit.py` writes."""

    doubt_from: float
    """The model skips a long claim that `quick` calls supported, with less risk than this."""
    weights: dict[str, float]
    thresholds: Thresholds

    def claim_risk(self, features: Mapping[str, float]) -> float:
        odds = sum(self.weights[name] * value for name, value in features.items())
        return 1 / (1 + math.exp(-odds))


@cache
def fitted() -> Fitted:
    return Fitted.model_validate_json(FITTED.read_bytes())


def features(reading: Reading, second: SecondOpinion | None) -> dict[str, float]:
    """The inputs of the weights, for a claim that the model has read, or had no need to."""
    quick = _log_odds(reading.grade.risk)
    if second is None:
        return {"unread": 1, "unread_quick": quick}
    return {"read": 1, "quick": quick, "model": max(-8, min(second.opinion.unsupported, 8))}


def rescaled(risk: float, source: Thresholds, target: Thresholds) -> float:
    """The risk that leads to the same action under `target` as `risk` does under `source`."""
    if risk >= 1:
        return 1.0
    steps, onto = (0, *source, 1), (0, *target, 1)
    index = sum(risk >= threshold for threshold in source)
    share = (risk - steps[index]) / (steps[index + 1] - steps[index])
    return onto[index] + share * (onto[index + 1] - onto[index])


def _log_odds(chance: float) -> float:
    chance = max(0.001, min(chance, 0.999))
    return math.log(chance / (1 - chance))
