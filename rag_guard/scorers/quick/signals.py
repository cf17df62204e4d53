"""What a check finds, and how the fitted weights turn that into the risk of a claim and answer."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from msgspec import Struct

from rag_guard.scorers import versions
from rag_guard.scorers.quick.features import Check, Features, validate
from rag_guard.scorers.text.passages import ParsedSource, Unit
from rag_guard.types.assessment import Span, Thresholds

CALCULATED = "it may be calculated"
COUNTED = "it may be a count of rows"
DERIVED = "it follows from other values"
EXAMPLE = "it may be an example"
REWORDED = "it is not in the words of the sources"
TRANSLATED = "it may rest on a source in another language"
UNREADABLE = "it may rest on a source that cannot be read"
UNREAD = "it may rest on any of many rows or passages"
_SIBLINGS = 12
_MOST_LOG_ODDS = 9
_LEAST_LOG_ODDS = -30

PROVEN = 0.99
UNDECIDED = 0.3
"""The most risk of a claim that may be calculated, translated or an example."""
_LIKELIER = 0.45
_DISCOUNT = UNDECIDED / _LIKELIER
_PROOF_FROM = 0.75
"""The fitted risk that a signal needs, besides the form of a proof."""
_UNPROVEN = (0.8, 0.94)
"""Without proof, the risks from the first of these up to 1 are pressed under the second."""
_POWER = 3
"""How far the worst claim alone sets an answer's risk: at 1 all claims add up."""
_MOST_FROM_UNSEEN = 0.6
_MUCH_UNSEEN = 1.5
_PROVEN_SCALE = 101
"""Keeps the order of proven risks, and keeps them under 1."""
_GENERAL_DISCOUNT = 0.6
_NEARLY_WORST = 0.9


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


class ClaimRisk(NamedTuple):
    """What the signals about one claim come to."""

    risk: float
    cause: Signal | None = None
    """The signal to name if the claim is faulty; `None` if every signal has a caveat."""
    caveat: str = ""
    """Why a signal that is riskier than the others decides nothing."""

    @property
    def proven(self) -> bool:
        return self.risk >= PROVEN


def grade(signals: Iterable[Signal], weights: Weights) -> ClaimRisk:
    rated = [(weights.risk(signal), signal) for signal in signals]
    if proofs := [pair for pair in rated if pair[1].proof and pair[0] >= _PROOF_FROM]:
        risk, signal = max(proofs, key=lambda pair: pair[0])
        return ClaimRisk(PROVEN + risk / _PROVEN_SCALE, signal)
    firm = [(risk, signal) for risk, signal in rated if not _has_caveat(signal, risk)]
    risk = unproven(1 - math.prod(1 - risk for risk, _ in firm))
    caveats = ((min(r * _DISCOUNT, UNDECIDED), d.caveat) for r, d in rated if _has_caveat(d, r))
    waived, caveat = max(caveats, default=(0, ""))
    if waived > risk or not firm:
        return ClaimRisk(waived, None, caveat)
    # A signal that names the words at fault goes before a general one.
    _, cause = max(
        firm, key=lambda pair: pair[0] * (_GENERAL_DISCOUNT if pair[1].kind == "invented" else 1)
    )
    return ClaimRisk(risk, cause, caveat)


def _has_caveat(signal: Signal, risk: float) -> bool:
    """Almost any figure may be calculated, so that caveat yields where a fault is likelier."""
    return bool(signal.caveat) and (signal.caveat != CALCULATED or risk < _LIKELIER)


def combined(grades: Sequence[ClaimRisk], unseen: float) -> float:
    """The chance of at least one fault. Claims share their causes, so it adds up slowly.

    Undecided claims count as one, however many they are. So do many `unseen` words in all, which
    suggest that the writer drew on its own knowledge. Neither can flag an answer.
    """
    worst = max((each.risk for each in grades), default=0)
    if worst >= PROVEN:
        return worst
    risks = [each.risk for each in grades if each.cause or not each.caveat]
    risks.append(max((each.risk for each in grades if each.caveat and not each.cause), default=0))
    hazards = [-math.log1p(-risk) for risk in risks]
    hazards.append(-_MOST_FROM_UNSEEN * math.expm1(-unseen / _MUCH_UNSEEN))
    total = -math.expm1(-(sum(hazard**_POWER for hazard in hazards) ** (1 / _POWER)))
    return max(unproven(total), worst)


def faulty_from(grades: Sequence[ClaimRisk], risk: float, flag_at: float) -> float:
    """The risk from which a claim is named. Where signals only add up to a flag, the worst are."""
    worst = max((each.risk for each in grades if each.cause), default=0)
    return _NEARLY_WORST * worst if worst < flag_at <= risk else flag_at


def unproven(risk: float) -> float:
    """`risk` in the same order, but under the default `block_at`."""
    knee, most = _UNPROVEN
    return min(risk, knee + (risk - knee) * (most - knee) / (1 - knee))
