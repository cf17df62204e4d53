"""The metrics that rest on a scorer's claims."""

from __future__ import annotations

from dataclasses import replace

from rag_guard.assessment import Assessment, Grounding
from rag_guard.evaluation.metrics.case import Case, Scores, Unscored


def faithfulness(case: Case) -> Scores:
    return _supported_share(case.claims())


def hallucination_rate(case: Case) -> Scores:
    assessment = case.claims()
    if assessment.grounding == Grounding.UNCHECKED:
        raise _unchecked(assessment)
    return {"": float(assessment.grounding == Grounding.UNSUPPORTED)}


def context_recall(case: Case) -> Scores:
    truth = case.need("ground_truth")
    case.need("contexts")
    assessment = case.assess(replace(case.row, answer=truth))
    if assessment.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS):
        raise Unscored("the ground truth makes no claim")
    case.reasons += [f"not in the passages: {c.text}" for c in assessment.claims if c.faulty]
    return _supported_share(assessment)


def _supported_share(assessment: Assessment) -> Scores:
    if assessment.faithfulness is None:
        raise _unchecked(assessment)
    return {"": assessment.faithfulness}


def _unchecked(assessment: Assessment) -> Unscored:
    cause = assessment.cause or "not every claim was checked"
    return Unscored(cause, retryable=assessment.retryable)
