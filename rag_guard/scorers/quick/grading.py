"""From the signals about an answer's claims to their risks, and the answer's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rag_guard.scorers.quick.signals import CALCULATED, Signal, Weights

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
