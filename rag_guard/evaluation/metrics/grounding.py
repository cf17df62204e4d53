"""The metrics that rest on a scorer's claims."""

from __future__ import annotations

import re
from dataclasses import replace

from rag_guard.assessment import Assessment, Grounding
from rag_guard.evaluation.metrics.case import Case, Scores, Unscored
from rag_guard.exchange import Exchange
from rag_guard.scorers.quick import QuickScorer
from rag_guard.text import RELEVANT, detect_language, relevance
from rag_guard.text.lexicon import lexicon
from rag_guard.text.tokens import tokenize

_BARE = 4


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
    if isinstance(case.tools.checker.scorer, QuickScorer) and not assessment.cause:
        found = _bare_truth_found(truth, case.exchange())
        if found is not None and assessment.grounding != Grounding.ABSTAINED:
            case.reasons += [] if found else [f"not in the passages: {truth}"]
            return {"": float(found)}
    if assessment.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS):
        raise Unscored("the ground truth makes no claim")
    case.reasons += [f"not in the passages: {c.text}" for c in assessment.claims if c.faulty]
    return _supported_share(assessment)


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


def _supported_share(assessment: Assessment) -> Scores:
    if assessment.faithfulness is None:
        raise _unchecked(assessment)
    return {"": assessment.faithfulness}


def _unchecked(assessment: Assessment) -> Unscored:
    cause = assessment.cause or "not every claim was checked"
    return Unscored(cause, retryable=assessment.retryable)
