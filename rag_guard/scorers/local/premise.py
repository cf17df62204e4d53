"""Chooses, for one claim, the few sentences of the passages that the model reads.

Every sentence of every passage competes. A word's weight never depends on the passages, and
a passage is drawn on only for what it adds, so irrelevant passages leave the choice alone.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from rag_guard._util import deadline
from rag_guard.scorers.local.records import PremisePiece, pieces
from rag_guard.scorers.text.lexicon import lexicon, lower
from rag_guard.types.assessment import Evidence

_WORD = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_]+(?:'[^\W\d_]+)?")
_NUMBER_WEIGHT = 1.5
_PHRASE_WEIGHT = 0.4
_QUESTION_WEIGHT = 0.25
_ONCE_COVERED = 0.3
"""What is left of a word's weight once a chosen sentence holds it."""
_NEW_PASSAGE = 0.22
"""The share of the claim's weight that a further passage must add."""
_LEAST_GAIN = 0.04
_TITLE = 80
_QUESTION = 150


class Premise(NamedTuple):
    """The text that a claim is read against, and where it comes from, best first."""

    text: str
    evidence: tuple[Evidence, ...]


class Passages:
    """The passages of one exchange, indexed by word."""

    def __init__(self, passages: Sequence[str]) -> None:
        self._pieces: list[tuple[int, PremisePiece]] = []
        self._first: dict[int, int] = {}
        self._holding: dict[str, list[int]] = defaultdict(list)
        for number, passage in enumerate(passages):
            deadline.stop_if_late()
            for piece in pieces(passage):
                self._first.setdefault(number, len(self._pieces))
                for term in _terms(piece.text):
                    self._holding[term].append(len(self._pieces))
                self._pieces.append((number, piece))

    def premise(self, claim: str, question: str) -> Premise:
        """The text that bears on `claim`: the more it says, the more it gets."""
        size = min(max(230 + 2 * len(claim), 400), 700)
        weights = {term: w * _QUESTION_WEIGHT for term, w in _terms(question).items()}
        own = _terms(claim)
        chosen = self._cover(weights | own, sum(own.values()), size)
        evidence = tuple(
            Evidence(passage=number, start=piece.start, end=piece.end)
            for number, piece in (self._pieces[index] for index in chosen)
        )
        read = sorted(self._with_neighbours(chosen or [0][: len(self._pieces)], size))
        # By relevance, so that the order in which passages were retrieved does not matter.
        rank = {item.passage: -place for place, item in enumerate(reversed(evidence))}
        read.sort(key=lambda index: rank.get(self._pieces[index][0], 0))
        text = " ".join(self._text(index) for index in read)
        # An answer leans on what the user said: "So you are within the limit."
        asked = " ".join(question[-_QUESTION:].split())
        if asked and asked not in claim and not _repeats(claim, asked):
            text = f"Question: {asked} Sources: {text}"
        return Premise(text, evidence)

    def _text(self, index: int) -> str:
        return self._pieces[index][1].text

    def _cover(self, weights: dict[str, float], total: float, size: int) -> list[int]:
        """Greedily, the sentences that add most of the claim's words."""
        shared: dict[int, list[str]] = defaultdict(list)
        for term in weights:
            for index in self._holding.get(term, ()):
                shared[index].append(term)
        chosen: list[int] = []
        while shared:
            used = {self._pieces[index][0] for index in chosen}
            gains = {}
            for index, terms in shared.items():
                gain, length = sum(weights[term] for term in terms), len(self._text(index))
                known = self._pieces[index][0] in used
                least = (_LEAST_GAIN if known else _NEW_PASSAGE) * total
                if not chosen or (gain >= least and length <= size):
                    gains[index] = gain / (length + 100) ** 0.35
            if not gains:
                break
            best = max(gains, key=lambda index: (gains[index], self._text(index)))
            chosen.append(best)
            size -= len(self._text(best))
            for term in shared.pop(best):
                weights[term] *= _ONCE_COVERED
        return chosen

    def _with_neighbours(self, chosen: list[int], size: int) -> set[int]:
        """Fill the room with titles and adjacent sentences, which say who "it" is."""
        read = set(chosen)
        size -= sum(len(self._text(index)) for index in read)
        titles = [(self._first[self._pieces[index][0]], index) for index in chosen]
        near = [(title, index) for title, index in titles if len(self._text(title)) < _TITLE]
        near += [(index + step, index) for step in (-1, 1, 2, -2, 3, -3) for index in chosen]
        for index, beside in near:
            if index in read or not 0 <= index < len(self._pieces):
                continue
            length = len(self._text(index))
            if self._pieces[index][0] == self._pieces[beside][0] and length <= size:
                read.add(index)
                size -= length
        return read


def _repeats(claim: str, question: str) -> bool:
    """Whether the claim mostly says what the question took for granted, which is no evidence."""
    if claim.lower().startswith(("you ", "you'")):  # Users are the source for what they did.
        return False
    said, asked = lexicon("en").terms(claim), lexicon("en").terms(question)
    return sum(weight for term, weight in said.items() if term in asked) > 0.7 * sum(said.values())


def _terms(text: str) -> dict[str, float]:
    """The weight of each content word of `text`, and of each two in a row."""
    english = lexicon("en")
    words = []
    for word in _WORD.findall(lower(text)):
        if word[0].isdigit():
            words.append((word.replace(",", ""), _NUMBER_WEIGHT))
        elif (entry := english.word(word)).weight:
            words.append((entry.term, entry.weight))
    # Without a space, so that "wi-fi" also finds "wifi".
    return {a + b: _PHRASE_WEIGHT for (a, _), (b, _) in pairwise(words)} | dict(words)
