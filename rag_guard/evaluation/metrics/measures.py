"""How each metric but `code` is measured: from claims, by relevance, from ids, or by a judge."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from rag_guard.evaluation.metrics.case import Case, Scores, Unscored, share
from rag_guard.evaluation.results import UNDECIDED
from rag_guard.files import RowHop
from rag_guard.scorers.text import RELEVANT, detect_language, relevance, sentences
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.scorers.text.tokens import tokenize
from rag_guard.types.assessment import Assessment, Grounding
from rag_guard.types.exchange import Exchange

_BARE = 4
_SHORT = 6
# An answer is from a sentence that holds this much of it.
_SOURCE = 0.5
# Chunks overlap, so a passage counts as seen before it is a perfect copy.
_SEEN = 0.9
QUALITY = {
    "completeness": "It answers every part of the question that the passages allow.",
    "accuracy": "Its facts agree with the reference answer or, without one, with the passages.",
    "coherence": "It is clear and in a sensible order, and does not contradict itself.",
    "conciseness": "It has no padding, no repetition and nothing that was not asked for.",
    "groundedness": "Everything that it claims is stated in the passages or follows from them.",
}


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
    for decided in (assessment.coverage, Assessment.of(assessment.claims).coverage):
        if decided is not None:
            return decided
    # A user's scorer may name no claims, and decide on the answer as a whole.
    return float(assessment.grounding != Grounding.UNDECIDED)


def _unchecked(assessment: Assessment) -> Unscored:
    cause = assessment.cause or "not every claim was checked"
    return Unscored(cause, retryable=assessment.retryable)


def answer_relevancy(case: Case) -> Scores:
    """With a judge, the mean cosine between the question and three derived from the answer.

    Without one, it is the share of the question's words in the answer or in the sentences that it
    rests on. The rule for short answers was designed with XQuAD in view, so the figures that
    benchmarks/retrieval.py prints for it are not held out.
    """
    question = case.need("question")
    case.need("answer")
    exchange, estimate = case.exchange(), case.quickly().relevancy
    if judge := case.tools.judge:
        return {"": judge.relevancy(question, exchange.answer)}
    _need_words(question)
    short = len(_terms(exchange.answer)) <= _SHORT
    if short and (by_source := _by_source(question, exchange)) is not None:
        return {"": by_source}
    if estimate is None:
        estimate = relevance(question, exchange.answer)
        if short and not estimate:
            raise Unscored("the answer is too short for an estimate without passages")
    return {"": estimate}


def _by_source(question: str, exchange: Exchange) -> float | None:
    """An answer like "30 days" shares no word with its question; the sentence it is from does."""
    answer = exchange.answer
    held = [
        (relevance(answer, text[start:end]), text[start:end])
        for text in exchange.passages
        if relevance(answer, text) >= _SOURCE
        for start, end in sentences(text)
    ]
    best = max((much for much, _ in held), default=0)
    sources = (sentence for much, sentence in held if much == best >= _SOURCE)
    return max((relevance(question, f"{answer}\n{each}") for each in sources), default=None)


def context_precision(case: Case) -> Scores:
    question = case.need("question")
    case.need("contexts")
    if not case.tools.judge:
        _need_words(question)
    case.exchange()  # Refuses a row past the limits.
    if case.row.retrieved is None:
        raise Unscored("the row has no retrieved passages")
    case.relevant = case.which_relevant(question, case.row.retrieved)
    top = case.relevant[: case.tools.k]
    at_each_hit = [share(top[:rank]) for rank, hit in enumerate(top, 1) if hit]
    return {"": share(top), "weighted": share(at_each_hit)}


def multi_hop(case: Case) -> Scores:
    """A hop is useful if it finds a relevant passage that no earlier hop found.

    The parts are means over the hops: `precision` (relevant passages), `relevance` (that of the
    best passage), `novelty` (passages that no earlier hop found) and `wasted_hops`. `coherence` is
    the share of later queries whose words come from the question or from earlier passages.
    """
    hops: tuple[RowHop, ...] = case.need("hops")
    if not hops:
        raise Unscored("the row has no hops")
    seen: list[str] = []
    follows = []
    for number, (query, passages) in enumerate(hops, 1):
        texts = [passage.text for passage in passages]
        relevant = case.which_relevant(query, passages)
        new = [not any(t == old or relevance(t, old) >= _SEEN for old in seen) for t in texts]
        wasted = not any(a and b for a, b in zip(relevant, new, strict=True))
        if wasted:
            found = "only what earlier hops had found" if any(relevant) else "nothing relevant"
            case.reasons.append(f"hop {number} found {found}")
        if number > 1:
            known = [case.row.question or "", hops[0].query, *seen]
            follows.append(relevance(query, "\n".join(known)) >= RELEVANT)
        case.hops.append(
            {
                "precision": share(relevant),
                "relevance": max((relevance(query, text) for text in texts), default=0.0),
                "novelty": share(new),
                "wasted_hops": float(wasted),
            }
        )
        seen += texts
    parts = {name: share([hop[name] for hop in case.hops]) for name in case.hops[0]}
    coherence = {"coherence": share(follows)} if follows else {}
    return {"": 1 - parts["wasted_hops"], **parts, **coherence}


def _need_words(question: str) -> None:
    if not _terms(question):
        raise Unscored("the question has no words to compare")


def _terms(text: str) -> dict[str, float]:
    return lexicon(detect_language(text, "en")).terms(text)


class _Ranking(NamedTuple):
    """Against known relevant ids. Its metrics are as trec_eval defines them."""

    gains: list[float]
    """Of the top k."""
    grades: list[float]
    """Of all relevant ids, best first."""
    k: int

    @property
    def hits(self) -> int:
        return sum(gain > 0 for gain in self.gains)


def _ranking(case: Case) -> _Ranking:
    left, ids = dict(case.need("relevant_ids")), case.ranking()
    if ids is None:
        raise Unscored("the row has no retrieved_ids")
    if not left:
        raise Unscored("no id is relevant")
    k, grades = case.tools.k or max(len(ids), 1), sorted(left.values(), reverse=True)
    # An id that comes again takes up a place and earns nothing.
    return _Ranking([left.pop(id, 0.0) for id in ids[:k]], grades, k)


def precision(case: Case) -> Scores:
    ranking = _ranking(case)
    return {"": ranking.hits / ranking.k}


def recall(case: Case) -> Scores:
    ranking = _ranking(case)
    return {"": ranking.hits / len(ranking.grades)}


def hit_rate(case: Case) -> Scores:
    return {"": float(_ranking(case).hits > 0)}


def mrr(case: Case) -> Scores:
    return {"": next((1 / rank for rank, gain in enumerate(_ranking(case).gains, 1) if gain), 0.0)}


def ndcg(case: Case) -> Scores:
    ranking = _ranking(case)
    return {"": _discounted(ranking.gains) / _discounted(ranking.grades[: ranking.k])}


def _discounted(gains: Iterable[float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))


def quality(case: Case) -> Scores:
    case.need("contexts")
    parts = _graded(case, QUALITY)
    return {"": share(list(parts.values())), **parts}


def rubric(name: str, case: Case) -> Scores:
    return {"": _graded(case, {name: case.tools.rubrics[name]})[name]}


def _graded(case: Case, criteria: Mapping[str, str]) -> Scores:
    case.need("answer")
    grades = case.need_judge().grades(case.exchange(), case.row.ground_truth, criteria)
    case.reasons += [f"{grade.criterion} {grade.grade}/5: {grade.reason}" for grade in grades]
    return {grade.criterion: (grade.grade - 1) / 4 for grade in grades}
