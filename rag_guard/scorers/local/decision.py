"""Joins what `quick` found with the model's opinions into one assessment."""

from __future__ import annotations

from collections.abc import Mapping

from rag_guard.assessment import Assessment, Claim, ClaimStatus, Thresholds
from rag_guard.exchange import Exchange
from rag_guard.scorers.local.doubts import Second, readable
from rag_guard.scorers.local.risk import Fitted, features, rescaled
from rag_guard.scorers.quick import Analysis, Reading, combined

_NOT_ENGLISH = "the model reads only English, so other text was compared by words and values alone"
_QUOTE = 160
_CLEARED = {"status": ClaimStatus.SUPPORTED, "reason": "", "kind": None, "marks": ()}


def decide(
    exchange: Exchange,
    analysis: Analysis,
    seconds: Mapping[int, Second],
    fitted: Fitted,
    quick_thresholds: Thresholds,
) -> Assessment:
    """The assessment, given the model's opinions by the index of their claim.

    A certain fault, and a claim that the model cannot read, stay as `quick` left them.
    """

    def kept(claim: Claim) -> Claim:
        if claim.risk is None:
            return claim
        least = fitted.thresholds.flag_at if claim.faulty else 0
        risk = rescaled(claim.risk, quick_thresholds, fitted.thresholds)
        return claim.model_copy(update={"risk": max(risk, least)})

    quick, english = analysis.assessment, readable(analysis)
    stands = [r.certain or not ok for r, ok in zip(analysis.readings, english, strict=True)]
    claims = [
        kept(reading.claim) if stands[index] else _weighed(reading, seconds.get(index), fitted)
        for index, reading in enumerate(analysis.readings)
    ]
    if all(stands):
        total = quick.risk and rescaled(quick.risk, quick_thresholds, fitted.thresholds)
    else:
        risks = [claim.risk for claim in claims if claim.risk is not None]
        total, least = max(combined(risks, analysis.unseen), *risks), fitted.thresholds.flag_at
        has_foreign = not set(analysis.passage_languages) <= {analysis.language, None}
        if has_foreign and (quick.risk or 0) < quick_thresholds.block_at:
            # A passage that the model did not read may hold what seems to be missing.
            total = min(total, sum(fitted.thresholds) / 2)
        if total >= least:  # Where doubts add up to a flag, the riskiest claim is named for it.
            least = min(least, max(risks))
        for index, claim in enumerate(claims):
            if claim.risk is not None and claim.risk >= least:
                claims[index] = _faulty(claim, seconds.get(index), exchange)
            elif not stands[index]:
                claims[index] = claim.model_copy(update=_CLEARED)
    return Assessment.of(
        claims,
        risk=total,
        findings=quick.findings,
        relevancy=quick.relevancy,
        relevancy_method=quick.relevancy_method,
        cause=quick.cause or (None if all(english) else _NOT_ENGLISH),
    )


def _weighed(reading: Reading, second: Second | None, fitted: Fitted) -> Claim:
    claim = reading.claim
    evidence = second.evidence if second and not claim.faulty else claim.evidence
    risk = fitted.claim_risk(features(reading, second))
    return claim.model_copy(update={"risk": risk, "evidence": evidence})


def _faulty(claim: Claim, second: Second | None, exchange: Exchange) -> Claim:
    """`claim` as a fault. A reason from `quick` is kept, since it names the very words."""
    if claim.faulty:
        return claim
    status, kind, reason = ClaimStatus.UNSUPPORTED, "invented", "no passage says this"
    if second and second.evidence:
        best = second.evidence[0]
        quote = " ".join(exchange.passages[best.passage][best.start : best.end].split())
        quote = quote if len(quote) <= _QUOTE else f"{quote[:_QUOTE]}…"
        kind, reason = "meaning", f'does not follow from passage {best.passage + 1}: "{quote}"'
        if second.opinion.unsupported > 0 and second.opinion.contradicted > 0:
            status = ClaimStatus.CONTRADICTED
            reason = f'conflicts with passage {best.passage + 1}: "{quote}"'
    return claim.model_copy(update={"status": status, "kind": kind, "reason": reason})
