"""A sign that a claim is faulty, and the fitted weights that turn it into a risk."""

from __future__ import annotations

import json
import math
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from msgspec import Struct

from rag_guard.scorers import versions
from rag_guard.scorers.quick.features import Check, Features, validate
from rag_guard.scorers.text.passages import ParsedSource, Unit
from rag_guard.types.assessment import Span, Thresholds

CALCULATED = "it may be calculated"
DERIVED = "it follows from other values"
EXAMPLE = "it may be an example"
REWORDED = "it is not in the words of the sources"
TRANSLATED = "it may rest on a source in another language"
UNREADABLE = "it may rest on a source that cannot be read"
_SIBLINGS = 12
_MOST_LOG_ODDS = 9
_LEAST_LOG_ODDS = -30


class SourcePlace(Struct, frozen=True, gc=False):
    """Some tokens of a passage: `unit.tokens[first : last + 1]`."""

    passage: int
    source: ParsedSource
    unit: Unit
    first: int = 0
    last: int = -1

    def at(self, first: int, last: int) -> SourcePlace:
        """Other tokens of the same unit."""
        return SourcePlace(self.passage, self.source, self.unit, first, last)

    def siblings(self) -> list[SourcePlace]:
        """The first cells of its row, or fields of its record."""
        return [
            SourcePlace(self.passage, self.source, unit) for unit in self.unit.siblings[:_SIBLINGS]
        ]

    @property
    def text(self) -> str:
        """The words as the passage has them; the whole field if they are part of its key."""
        tokens = self.unit.tokens
        whole = self.last < 0 or self.first < self.unit.key
        start = self.unit.start if whole else tokens[self.first].start
        return self.source.text[start : self.unit.end if whole else tokens[self.last].end]


class Signal(NamedTuple):
    """What one check found."""

    check: Check
    features: Features
    kind: str
    marks: tuple[Span, ...] = ()
    alternative: SourcePlace | None = None
    """What a passage says in place of the marked words."""
    proof: bool = False
    """Whether it is of a kind that may block."""
    caveat: str = ""
    """Why it can only leave the claim undecided."""
    same_subject: bool = False
    """Whether `alternative` is known to be about the same thing, so that a reason may name it."""


class Weights(NamedTuple):
    """The contents of `weights.json`, which `training/quick` writes."""

    checks: dict[str, dict[str, float]]
    instructed: dict[str, dict[str, float]]
    """For assistants with a prompt or tools, which calculate and advise as well as report."""
    thresholds: Thresholds
    version: str = ""
    """Tells the risks of one fit from those of another."""

    def risk(self, signal: Signal) -> float:
        """The chance that the signal is a real fault."""
        checks = self.instructed if signal.features.get("instructed") else self.checks
        weights = checks[signal.check]
        score = weights["bias"]
        for name, value in signal.features.items():
            if value and name in weights:
                score += weights[name] * value
        return 1 / (1 + math.exp(-max(min(score, _MOST_LOG_ODDS), _LEAST_LOG_ODDS)))


@cache
def fitted() -> Weights:
    """The shipped weights, read on first use."""
    data = json.loads((files(__package__) / "weights.json").read_text("utf-8"))
    for part in ("checks", "instructed"):
        validate(data[part], f'"{part}" of weights.json')
    cuts = Thresholds(*data["thresholds"])
    return Weights(data["checks"], data["instructed"], cuts, versions.of_quick())
