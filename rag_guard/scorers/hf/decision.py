"""Picks the claims that the model reads, and joins its beliefs with what `quick` found."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from rag_guard.scorers.hf.belief import Belief
from rag_guard.scorers.quick import Analysis, ClaimRisk, Reading, combined, unproven
from rag_guard.scorers.quick.signals import REWORDED, TRANSLATED, UNDECIDED
from rag_guard.types.assessment import Assessment, Claim, ClaimStatus
from rag_guard.types.exchange import Exchange, Model

FITTED = Path(__file__).with_name("fitted.json")

_MOST_ODDS = 8.0
_SURE = 3.0
"""The log odds, about 95%, from which an entailment model's silence may flag a claim."""
CONFIRMS = -2.0
"""The log odds against support, about 12%, under which a detector calls a claim supported."""
_ENTAILS = -4.0
"""The same for an entailment model, which is too sure of itself."""
_MOST_SUPPORTED = 0.2
"""The most risk of a claim that is called supported."""
_DETECTOR = {"model": 1.0, "quick": 0.5}
"""Not fitted. A detector was trained for this very task, so `quick` only shifts its odds."""
_UNSURE = "the model cannot tell whether the sources say it"
_IN_PART = "the model read only some of the sources"


class EntailmentWeights(Model):
    """What `training/hf.py` writes."""

    joined: dict[str, float]
    alone: dict[str, float]
    """For a claim in another language than its sources, of whose words `quick` knows nothing."""


@cache
def fitted() -> EntailmentWeights:
    return EntailmentWeights.model_validate_json(FITTED.read_bytes())


def is_translated(reading: Reading) -> bool:
    return reading.claim.reason == TRANSLATED and reading.grade.caveat in ("", REWORDED)


def open_claims(analysis: Analysis) -> list[int]:
    """Those that are a matter of meaning, and not of proof, arithmetic or a tool's call."""
    return [n for n, each in enumerate(analysis.readings) if not each.final or is_translated(each)]


def tempered(beliefs: dict[int, Belief], exchange: Exchange, *, detects: bool) -> dict[int, Belief]:
    """Without the model's certainty that nothing supports a claim, where that misleads."""
    if not all(passage.readable for passage in exchange.contexts):
        return {n: belief._replace(complete=False) for n, belief in beliefs.items()}
    # Assistants explain and advise, which no source entails.
    if not detects and any(passage.origin in ("system", "tool") for passage in exchange.contexts):
        return {n: b._replace(unsupported=min(b.unsupported, _SURE)) for n, b in beliefs.items()}
    return beliefs


def features(reading: Reading, belief: Belief) -> dict[str, float]:
    quick = max(0.02, min(reading.grade.risk, 0.98))
    against = belief.contradicted
    odds = {
        "model": belief.unsupported,
        "contradicted": min(belief.unsupported, 0) if against is None else against,
        "quick": math.log(quick / (1 - quick)),
    }
    return {"bias": 1} | {name: max(-_MOST_ODDS, min(x, _MOST_ODDS)) for name, x in odds.items()}


def graded(reading: Reading, belief: Belief, weights: EntailmentWeights | None) -> ClaimRisk:
    """`weights` is `None` for a detector. No model's word is proof, so it never blocks."""
    chosen = _DETECTOR
    if weights:
        chosen = weights.alone if is_translated(reading) else weights.joined
    odds = sum(chosen.get(name, 0) * value for name, value in features(reading, belief).items())
    risk, before = unproven(1 / (1 + math.exp(-odds))), reading.grade
    denies = belief.complete and belief.unsupported > (_SURE if weights else 0)
    if belief.conflicts or denies:
        return ClaimRisk(risk, before.cause)
    # With a caveat, any number of such claims count as one.
    return ClaimRisk(min(risk, max(before.risk, UNDECIDED)), before.cause, _UNSURE)


def decide(
    analysis: Analysis,
    beliefs: Mapping[int, Belief],
    weights: EntailmentWeights | None,
    flag_at: float,
) -> Assessment:
    """On `quick`'s scale of risk. A claim without a belief stays as `quick` left it."""
    quick, readings = analysis.assessment, analysis.readings
    if not beliefs:
        return quick
    grades = [
        graded(reading, beliefs[index], weights) if index in beliefs else reading.grade
        for index, reading in enumerate(readings)
    ]
    total = combined(grades, analysis.unseen)
    # Where doubts only add up to a flag, the riskiest claim is named for it.
    doubts = [each.risk if each.cause or not each.caveat else 0 for each in grades]
    least = min(flag_at, max(doubts) or flag_at) if total >= flag_at else flag_at
    claims = []
    for index, (reading, grade) in enumerate(zip(readings, grades, strict=True)):
        claim, belief = reading.claim.model_copy(update={"risk": grade.risk}), beliefs.get(index)
        if belief and belief.evidence and not claim.faulty:
            claim = claim.model_copy(update={"evidence": belief.evidence})
        if doubts[index] >= least:
            claim = _faulty(claim, belief)
        elif belief or (claim.faulty and total < flag_at):
            claim = _cleared(claim, belief, detects=weights is None)
        claims.append(claim)
    kept = {name: getattr(quick, name) for name in ("findings", "relevancy", "relevancy_method")}
    return Assessment.of(claims, risk=total, **kept)


def _faulty(claim: Claim, belief: Belief | None) -> Claim:
    """A reason from `quick` is kept, since it names the very words."""
    if claim.faulty:
        return claim
    status, reason = ClaimStatus.UNSUPPORTED, "the model finds no support for it in the passages"
    if belief and belief.conflicts:
        status, reason = ClaimStatus.CONTRADICTED, "the model finds that the passages say otherwise"
    marks = belief.marks if belief else ()
    update = {"status": status, "kind": "meaning", "reason": reason, "marks": marks}
    return claim.model_copy(update=update)


def _cleared(claim: Claim, belief: Belief | None, *, detects: bool) -> Claim:
    """`claim` as supported, if one of the two says so and the other does not object."""
    status, reason = ClaimStatus.UNDECIDED, _UNSURE
    if belief and not claim.faulty:
        objects = belief.unsupported > 0 and belief.complete if detects else belief.conflicts
        sure = belief.unsupported < (CONFIRMS if detects else _ENTAILS)
        confirms = sure and (claim.risk or 0) <= _MOST_SUPPORTED
        if confirms or (claim.status == ClaimStatus.SUPPORTED and not objects):
            status, reason = ClaimStatus.SUPPORTED, ""
        elif not belief.complete:
            reason = _IN_PART
    return claim.model_copy(update={"status": status, "reason": reason, "kind": None, "marks": ()})
