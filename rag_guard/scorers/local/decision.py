"""Joins what `quick` found with the model's opinions into one assessment."""

from __future__ import annotations

from collections.abc import Mapping

from rag_guard.scorers.local.doubts import SecondOpinion, is_open
from rag_guard.scorers.local.risk import Fitted, features, rescaled
from rag_guard.scorers.quick import Analysis, ClaimRisk, Reading, combined, unproven
from rag_guard.types.assessment import Assessment, Claim, ClaimStatus, Thresholds
from rag_guard.types.exchange import Exchange

_QUOTE = 160
_SURE = 0.1
"""The most risk of a claim that is called supported on the model's word."""
_UNSURE = "the model cannot tell whether the sources say it"


def decide(
    exchange: Exchange,
    analysis: Analysis,
    seconds: Mapping[int, SecondOpinion],
    fitted: Fitted,
    quick_thresholds: Thresholds,
) -> Assessment:
    """The assessment, given the model's opinions by the index of their claim.

    A claim that is not open to the model stays as `quick` left it. The model's word is no proof,
    so it can flag an answer, but not block one.
    """

    def kept(reading: Reading) -> ClaimRisk:
        risk = rescaled(reading.grade.risk, quick_thresholds, fitted.thresholds)
        least = fitted.thresholds.flag_at if reading.claim.faulty else 0
        return reading.grade._replace(risk=max(risk, least))

    quick, readings, opened = analysis.assessment, analysis.readings, is_open(analysis)
    grades = [
        ClaimRisk(unproven(fitted.claim_risk(features(reading, seconds.get(index)))))
        if opened[index]
        else kept(reading)
        for index, reading in enumerate(readings)
    ]
    total, least = combined(grades, analysis.unseen), fitted.thresholds.flag_at
    if total >= least:  # Where doubts add up to a flag, the riskiest claim is named for it.
        least = min(least, max(grade.risk for grade in grades))
    claims = []
    for index, (reading, grade) in enumerate(zip(readings, grades, strict=True)):
        claim, second = reading.claim.model_copy(update={"risk": grade.risk}), seconds.get(index)
        if second and not claim.faulty:
            claim = claim.model_copy(update={"evidence": second.evidence})
        if grade.risk >= least:
            claim = _faulty(claim, second, exchange)
        elif opened[index]:
            claim = _cleared(claim, second)
        claims.append(claim)
    return Assessment.of(
        claims,
        risk=total,
        findings=quick.findings,
        relevancy=quick.relevancy,
        relevancy_method=quick.relevancy_method,
    )


def _cleared(claim: Claim, second: SecondOpinion | None) -> Claim:
    """`claim` as supported, if one of the two says so and the other does not object."""
    if second is None and not claim.faulty:
        return claim
    entailed = second is not None and second.opinion.unsupported < 0
    sure = entailed and (claim.status == ClaimStatus.SUPPORTED or (claim.risk or 0) <= _SURE)
    status, reason = (ClaimStatus.SUPPORTED, "") if sure else (ClaimStatus.UNDECIDED, _UNSURE)
    return claim.model_copy(update={"status": status, "reason": reason, "kind": None, "marks": ()})


def _faulty(claim: Claim, second: SecondOpinion | None, exchange: Exchange) -> Claim:
    """`claim` as a fault. A reason from `quick` is kept, since it names the very words."""
    if claim.faulty:
        return claim
    status, kind, reason = ClaimStatus.UNSUPPORTED, "invented", "no passage says this"
    if second and second.evidence:
        best = second.evidence[0]
        quote = " ".join(exchange.contexts[best.passage].text[best.start : best.end].split())
        quote = quote if len(quote) <= _QUOTE else f"{quote[:_QUOTE]}…"
        kind, reason = "meaning", f'does not follow from passage {best.passage + 1}: "{quote}"'
        if second.opinion.unsupported > 0 and second.opinion.contradicted > 0:
            status = ClaimStatus.CONTRADICTED
            reason = f'conflicts with passage {best.passage + 1}: "{quote}"'
    return claim.model_copy(update={"status": status, "kind": kind, "reason": reason})
