"""The metrics that rest on a scorer's claims."""

from __future__ import annotations

import re
from dataclasses import replace

from rag_guard.evaluation.metrics.case import Case, Scores, Unscored
from rag_guard.evaluation.results import UNDECIDED
from rag_guard.scorers.text import RELEVANT, detect_language, relevance
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.scorers.text.tokens import tokenize
from rag_guard.types.assessment import Assessment, Grounding
from rag_guard.types.exchange import Exchange

_BARE = 4


def faithfulness(case: Case) -> Scores:
    return {"": _supported_share(case.claims())}


def coverage(case: Case) -> Scores:
    return {"": _decided_share(case.claims())}


def hallucination_rate(case: Case) -> Scores:
    assessment = case.claims()
    if not _decided_share(assessment):
        raise Unscored(UNDECIDED)
    return {"": float(assessment.grounding == Grounding.UNSUPPORTED)}


def context_recall(case: Case) -> Scores:
    truth = case.need("ground_truth")
    case.need("contexts")
    assessment = case.assess(replace(case.row, answer=truth))
    if not case.tools.checker.inline.scorers and not assessment.cause:
        found = _bare_truth_found(truth, case.exchange())
        if found is not None and assessment.grounding != Grounding.ABSTAINED:
            case.reasons += [] if found else [f"not in the passages: {truth}"]
            return {"": float(found), "coverage": 1}
    if assessment.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS):
        raise Unscored("the ground truth makes no claim")
    case.reasons += [f"not in the passages: {c.text}" for c in assessment.claims if c.faulty]
    parts = {"coverage": _decided_share(assessment)}
    if not parts["coverage"]:
        raise Unscored(UNDECIDED, parts=parts)
    return {"": _supported_share(assessment), **parts}


def _bare_truth_found(truth: str, exchange: Exchange) -> bool | None:
    """A ground truth is often a bare name or figure, which gives `quick` little to align.

    True if a relevant passage quotes it, false if no passage has any of it; otherwise unknown.
    """
    words = lexicon(detect_language("\n".join([truth, *exchange.passages[:1]]), "en"))
    tokens = tokenize(truth, words)
    terms = {token.term for token in tokens if token.weight}
    if not terms or len(tokens) > _BARE or any(token.roles & {"yes", "no"} for token in tokens):
        return None
    whole = rf"(?<![\w-])(?<!\d[.,]){re.escape(truth.rstrip('.'))}(?![\w-]|[.,]\d)"
    quoting = (text for text in exchange.passages if re.search(whole, text, re.IGNORECASE))
    if any(relevance(exchange.question, text) >= RELEVANT for text in quoting):
        return True
    for text in exchange.passages:
        if relevance(truth, text) or any(token.term in terms for token in tokenize(text, words)):
            return None
    return False


def _supported_share(assessment: Assessment) -> float:
    if not _decided_share(assessment):
        raise Unscored(UNDECIDED)
    if assessment.faithfulness is None:
        raise _unchecked(assessment)
    return assessment.faithfulness


def _decided_share(assessment: Assessment) -> float:
    if assessment.grounding == Grounding.UNCHECKED:
        raise _unchecked(assessment)
    for share in (assessment.coverage, Assessment.of(assessment.claims).coverage):
        if share is not None:
            return share
    # A user's scorer may name no claims, and decide on the answer as a whole.
    return float(assessment.grounding != Grounding.UNDECIDED)


def _unchecked(assessment: Assessment) -> Unscored:
    cause = assessment.cause or "not every claim was checked"
    return Unscored(cause, retryable=assessment.retryable)
