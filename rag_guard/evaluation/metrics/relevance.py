"""How far the answer and the passages are about the question.

With a judge, `answer_relevancy` is the mean cosine between the question and three questions derived
from the answer. Without one, it is the share of the question's words in the answer or in the
sentences that it rests on. The rule for short answers was designed with XQuAD in view, so the
figures that benchmarks/retrieval.py prints for it are not held out.

The parts of `multi_hop` are means over the hops: `precision` (relevant passages), `relevance` (that
of the best passage), `novelty` (passages that no earlier hop found) and `wasted_hops`. `coherence`
is the share of later queries whose words come from the question or from earlier passages.
"""

from __future__ import annotations

from rag_guard.evaluation.metrics.case import Case, Scores, Unscored, share
from rag_guard.files import RowHop
from rag_guard.scorers.text import RELEVANT, detect_language, relevance, sentences
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.types.exchange import Exchange

_SHORT = 6
# An answer is from a sentence that holds this much of it.
_SOURCE = 0.5
# Chunks overlap, so a passage counts as seen before it is a perfect copy.
_SEEN = 0.9


def answer_relevancy(case: Case) -> Scores:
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
    """A hop is useful if it finds a relevant passage that no earlier hop found."""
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
