"""The metrics of a ranking against known relevant ids, as trec_eval defines them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from rag_guard.evaluation.metrics.case import Case, Scores, Unscored


class _Ranking(NamedTuple):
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
