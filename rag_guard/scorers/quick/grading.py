"""From the doubts about an answer's claims to their risks, and the answer's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rag_guard.scorers.quick.doubts import CALCULATED, Doubt, Weights

PROVEN = 0.99
UNDECIDED = 0.3
"""The most risk of a claim that may be calculated, translated or an example."""
_LIKELIER = 0.45
_DISCOUNT = UNDECIDED / _LIKELIER
_PROOF_FROM = 0.75
"""The fitted risk that a doubt needs, besides the form of a proof."""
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


class Grade(NamedTuple):
    """What the doubts about one claim come to."""

    risk: float
    blame: Doubt | None = None
    """The doubt to name if the claim is faulty; `None` if every doubt has an excuse."""
    excuse: str = ""
    """Why a doubt that is riskier than the others decides nothing."""

    @property
    def proven(self) -> bool:
        return self.risk >= PROVEN


def grade(doubts: Iterable[Doubt], weights: Weights) -> Grade:
    rated = [(weights.risk(doubt), doubt) for doubt in doubts]
    if proofs := [pair for pair in rated if pair[1].proof and pair[0] >= _PROOF_FROM]:
        risk, doubt = max(proofs, key=lambda pair: pair[0])
        return Grade(PROVEN + risk / _PROVEN_SCALE, doubt)
    firm = [(risk, doubt) for risk, doubt in rated if not _is_excused(doubt, risk)]
    risk = unproven(1 - math.prod(1 - risk for risk, _ in firm))
    excuses = ((min(r * _DISCOUNT, UNDECIDED), d.excuse) for r, d in rated if _is_excused(d, r))
    excused, excuse = max(excuses, default=(0, ""))
    if excused > risk or not firm:
        return Grade(excused, None, excuse)
    # A doubt that names the words at fault goes before a general one.
    _, blame = max(
        firm, key=lambda pair: pair[0] * (_GENERAL_DISCOUNT if pair[1].kind == "invented" else 1)
    )
    return Grade(risk, blame, excuse)


def _is_excused(doubt: Doubt, risk: float) -> bool:
    """Almost any figure may be calculated, so that excuse yields where a fault is likelier."""
    return bool(doubt.excuse) and (doubt.excuse != CALCULATED or risk < _LIKELIER)


def combined(grades: Sequence[Grade], unseen: float) -> float:
    """The chance of at least one fault. Claims share their causes, so it adds up slowly.

    Undecided claims count as one, however many they are. So do many `unseen` words in all, which
    suggest that the writer drew on its own knowledge. Neither can flag an answer.
    """
    worst = max((each.risk for each in grades), default=0)
    if worst >= PROVEN:
        return worst
    risks = [each.risk for each in grades if each.blame or not each.excuse]
    risks.append(max((each.risk for each in grades if each.excuse and not each.blame), default=0))
    hazards = [-math.log1p(-risk) for risk in risks]
    hazards.append(-_MOST_FROM_UNSEEN * math.expm1(-unseen / _MUCH_UNSEEN))
    total = -math.expm1(-(sum(hazard**_POWER for hazard in hazards) ** (1 / _POWER)))
    return max(unproven(total), worst)


def faulty_from(grades: Sequence[Grade], risk: float, flag_at: float) -> float:
    """The risk from which a claim is named. Where doubts only add up to a flag, the worst are."""
    worst = max((each.risk for each in grades if each.blame), default=0)
    return _NEARLY_WORST * worst if worst < flag_at <= risk else flag_at


def unproven(risk: float) -> float:
    """`risk` in the same order, but under the default `block_at`."""
    knee, most = _UNPROVEN
    return min(risk, knee + (risk - knee) * (most - knee) / (1 - knee))
