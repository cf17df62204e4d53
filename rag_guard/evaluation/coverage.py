"""Finds the questions that users ask and a test set lacks, by their words.

The cut for "similar" is a convention. It rarely claims too much, as a test on XQuAD holds, but how
many real paraphrases it misses is not measured.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from rag_guard.errors import InputError
from rag_guard.scorers.text import detect_language
from rag_guard.scorers.text.lexicon import lexicon

SIMILAR = 0.5
"""The cosine between two questions' words from which one covers the other."""

_EXAMPLES = 3
# A word that many questions have finds no neighbour that their rarer words would not.
_COMMON = 300

Vector = dict[str, float]


@dataclass
class Gap:
    """Similar questions, none of which the set covers."""

    count: int = 0
    examples: list[str] = field(default_factory=list)


@dataclass
class Coverage:
    questions: int
    covered: int
    gaps: list[Gap]
    """Most asked first."""

    def to_dict(self, gaps: int) -> dict[str, Any]:
        share = self.covered / self.questions
        return vars(self) | {"coverage": share, "gaps": [vars(gap) for gap in self.gaps[:gaps]]}


class _Index:
    def __init__(self) -> None:
        self._vectors: list[Vector] = []
        self._having: dict[str, list[int]] = defaultdict(list)

    def add(self, vector: Vector) -> None:
        for term in vector:
            self._having[term].append(len(self._vectors))
        self._vectors.append(vector)

    def nearest(self, vector: Vector, least: float) -> int | None:
        def cosine(number: int) -> float:
            return sum(w * self._vectors[number].get(term, 0) for term, w in vector.items())

        lists = sorted((self._having[term] for term in vector if term in self._having), key=len)
        near = {n for at, each in enumerate(lists) if not at or len(each) <= _COMMON for n in each}
        best = max(sorted(near), key=cosine, default=None)
        return best if best is not None and cosine(best) >= least - 1e-9 else None


def coverage(tested: Iterable[str], asked: Iterable[str], *, similar: float = SIMILAR) -> Coverage:
    """Which of the `asked` questions resemble none of the `tested` ones."""
    known, topics, gaps = _Index(), _Index(), list[Gap]()
    for question in tested:
        known.add(_vector(question))
    total = covered = 0
    for question, count in Counter(" ".join(text.split()) for text in asked).most_common():
        if not (vector := _vector(question)):
            continue
        total += count
        if known.nearest(vector, similar) is not None:
            covered += count
            continue
        if (number := topics.nearest(vector, similar)) is None:
            number = len(gaps)
            topics.add(vector)
            gaps.append(Gap())
        gaps[number].count += count
        gaps[number].examples = [*gaps[number].examples, question][:_EXAMPLES]
    if not total:
        raise InputError("there are no production questions to compare the set with")
    return Coverage(total, covered, sorted(gaps, key=lambda gap: -gap.count))


def _vector(question: str) -> Vector:
    terms = lexicon(detect_language(question, "en")).terms(question)
    length = math.hypot(*terms.values())
    return {term: weight / length for term, weight in terms.items()}
