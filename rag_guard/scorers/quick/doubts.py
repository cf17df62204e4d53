"""A reason to doubt a claim, and the fitted weights that turn it into a risk."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from msgspec import Struct

from rag_guard.assessment import Span, Thresholds
from rag_guard.scorers import versions
from rag_guard.text.passages import Source, Unit

CERTAIN = 0.99
UNSURE = 0.85
"""A risk that is flagged and not blocked."""
_SIBLINGS = 12
_POWER = 3
"""How far the worst claim alone sets an answer's risk: at 1 all claims add up."""
_MOST_FROM_UNSEEN = 0.6
_MUCH_UNSEEN = 1.5


class Place(Struct, frozen=True, gc=False):
    """Some tokens of a passage: `unit.tokens[first : last + 1]`."""

    passage: int
    source: Source
    unit: Unit
    first: int = 0
    last: int = -1

    def at(self, first: int, last: int) -> Place:
        """Other tokens of the same unit."""
        return Place(self.passage, self.source, self.unit, first, last)

    def siblings(self) -> list[Place]:
        """The first cells of its row, or fields of its record."""
        return [Place(self.passage, self.source, unit) for unit in self.unit.siblings[:_SIBLINGS]]

    @property
    def text(self) -> str:
        """The words as the passage has them; the whole field if they are part of its key."""
        tokens = self.unit.tokens
        whole = self.last < 0 or self.first < self.unit.key
        start = self.unit.start if whole else tokens[self.first].start
        return self.source.text[start : self.unit.end if whole else tokens[self.last].end]


class Doubt(NamedTuple):
    """What one check found."""

    check: str
    """Names the weights that apply."""
    features: dict[str, float]
    kind: str
    marks: tuple[Span, ...] = ()
    rival: Place | None = None
    """What a passage says in place of the marked words."""
    certain: bool = False
    ceiling: float = 1
    """The most that its risk can be."""


class Weights(NamedTuple):
    """The contents of `weights.json`, which `training/quick` writes."""

    checks: dict[str, dict[str, float]]
    thresholds: Thresholds
    version: str = ""
    """Tells the risks of one fit from those of another."""

    def risk(self, doubt: Doubt) -> float:
        """The chance that the doubt is a real fault."""
        weights = self.checks[doubt.check]
        score = weights["bias"]
        for name, value in doubt.features.items():
            if value and name in weights:
                score += weights[name] * value
        risk = 1 / (1 + math.exp(-max(min(score, 9), -30)))
        return max(risk, CERTAIN) if doubt.certain else min(risk, doubt.ceiling)


def combined(risks: Iterable[float], unseen: float) -> float:
    """The chance of at least one fault. Claims share their causes, so it adds up slowly.

    Many `unseen` words in all suggest that the writer drew on its own knowledge. They count as
    one more claim, which is too slight to flag an answer by itself.
    """
    hazards = [-math.log1p(-min(risk, 0.9999)) for risk in risks]
    hazards.append(-_MOST_FROM_UNSEEN * math.expm1(-unseen / _MUCH_UNSEEN))
    return -math.expm1(-(sum(hazard**_POWER for hazard in hazards) ** (1 / _POWER)))


@cache
def fitted() -> Weights:
    """The shipped weights, read on first use."""
    data = json.loads((files(__package__) / "weights.json").read_text("utf-8"))
    return Weights(data["checks"], Thresholds(*data["thresholds"]), versions.of_quick())
