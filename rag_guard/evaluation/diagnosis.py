"""Says which stage of the pipeline let a row down."""

from __future__ import annotations

from collections.abc import Mapping

from rag_guard.evaluation.metrics import METRICS
from rag_guard.evaluation.metrics.case import Case
from rag_guard.evaluation.results import ABSTAINED
from rag_guard.scorers.text import RELEVANT, off_topic, relevance
from rag_guard.types.assessment import ClaimStatus, Grounding

ADVICE = {
    "retrieval_missed": (
        "Retrieval missed it. Check that the document is indexed; then try other chunk sizes, "
        "hybrid search or query rewriting."
    ),
    "ranked_low": "Retrieval found it but ranked it low. Add a reranker, or pass more passages on.",
    "generator_ignored": (
        "The generator had relevant passages, and ignored them or went beyond them. Tell it to "
        "answer from the passages alone, give it fewer of them, or try a stronger model."
    ),
    "off_topic": "The answer is beside the question. Put the question last in the prompt.",
    "wasted_hops": "A hop added nothing. Stop earlier, or show the planner what it already has.",
    "poor_answer": "The answer fell short of its criteria. The row's reasons say how.",
}

# A relevant passage is ranked low when it is not among the first few, or not in the top k.
_FIRST_FEW = 3
_NAMED = 5
_POOR = 0.5
_RETRIEVAL = {name for name, metric in METRICS.items() if metric.by == "ids"}
_RETRIEVAL |= {"context_precision", "context_recall"}


def diagnose(case: Case, scores: Mapping[str, float], unscored: Mapping[str, str]) -> str | None:
    """A key of `ADVICE`, or `None` for a row that did not fail."""
    unsupported = case.assessment is not None and case.assessment.grounding == Grounding.UNSUPPORTED
    declined = ABSTAINED in unscored.values()
    if unsupported or declined or scores.keys() & _RETRIEVAL:
        # A good answer shows that words misjudged its passages.
        answered = scores.get("faithfulness") == 1 and scores.get("answer_relevancy", 1) >= RELEVANT
        if fault := _retrieval_fault(case, scores, guess=not answered):
            return fault
    # Declining is right unless the answer is known to have been there.
    recalled = scores.get("context_recall") == scores.get("context_recall.coverage") == 1
    was_there = recalled or scores.get("recall") == 1
    if unsupported or (declined and was_there) or scores.get("code.apis", 1) < 1:
        return "generator_ignored"
    if _is_off_topic(case, scores.get("answer_relevancy", 1)):
        return "off_topic"
    if scores.get("multi_hop", 1) < 1:
        return "wasted_hops"
    graded = [scores.get(name, 1) for name in ("quality", *case.tools.rubrics)]
    return "poor_answer" if min(graded) < _POOR or scores.get("code", 1) < 1 else None


def _is_off_topic(case: Case, relevancy: float) -> bool:
    if case.tools.judge or relevancy >= RELEVANT:
        return case.tools.judge is not None and relevancy < _POOR
    # Good answers often share few words with their question, so the guard's rule must agree.
    texts = case.exchange()
    said = [turn.content for turn in texts.history]
    return off_topic(texts.question, texts.answer, texts.passages, said)


def _retrieval_fault(case: Case, scores: Mapping[str, float], *, guess: bool) -> str | None:
    """By the best evidence there is: relevant ids, the ground truth, then the passages' words."""
    row, ids, k = case.row, case.ranking(), case.tools.k
    if row.relevant_ids and ids is not None:
        for id in list(row.relevant_ids)[:_NAMED]:
            where = f"is at rank {ids.index(id) + 1}" if id in ids else "was not retrieved"
            if id not in ids[: min(k or _FIRST_FEW, _FIRST_FEW)]:
                case.reasons.append(f"the relevant {id} {where}")
        if not row.relevant_ids.keys() <= set(ids):
            return "retrieval_missed"
        if not row.relevant_ids.keys() <= set(ids[:k]):
            return "ranked_low"
        relevant = [id in row.relevant_ids for id in ids]
    elif scores.get("context_recall", 1) < 1 or row.contexts == ():
        return "retrieval_missed"
    elif not guess or row.retrieved is None or not row.question:
        return None
    else:
        relevant = case.relevant or [
            relevance(row.question, passage.text) >= RELEVANT for passage in row.retrieved
        ]
        claims = case.assessment.claims if case.assessment else ()
        # A passage that contradicts the answer is about the same thing.
        at_hand = any(claim.status == ClaimStatus.CONTRADICTED for claim in claims)
        if not any(relevant):
            return None if at_hand or "context_recall" in scores else "retrieval_missed"
    return None if any(relevant[: min(k or _FIRST_FEW, _FIRST_FEW)]) else "ranked_low"
