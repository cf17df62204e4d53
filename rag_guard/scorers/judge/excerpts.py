"""Deals out passages that are too long for one call, the claims' best evidence first."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

from rag_guard._util import deadline, display
from rag_guard.scorers.judge import prompt
from rag_guard.scorers.quick import Reading
from rag_guard.scorers.text import sentences
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.types.assessment import Evidence
from rag_guard.types.exchange import Exchange

_PIECE_CHARS = 700
_LABEL_CHARS = 60
"""What the fence around a passage takes."""
_OVERLAP_CHARS = 150


class Excerpts:
    """The passages of one exchange, for calls that have `room` characters for them."""

    def __init__(self, exchange: Exchange, language: str | None, room: int) -> None:
        self._room, self._contexts = room, exchange.contexts
        passages = prompt.sources(exchange)
        # Retrievers often return a text twice. The first stands for both, if its label is the same.
        first: dict[object, int] = {}
        for n, (text, passage) in enumerate(zip(passages, self._contexts, strict=True)):
            if text.strip():
                first.setdefault((text, passage.origin, passage.call), n)
        self.pieces = [Evidence(passage=n, start=0, end=len(passages[n])) for n in first.values()]
        self._fits = sum(map(self._size, self.pieces)) <= room
        if self._fits:
            return
        self.pieces = [
            Evidence(passage=whole.passage, start=start, end=end)
            for whole in self.pieces
            for start, end in _pieces(passages[whole.passage])
        ]
        self._words = lexicon(language or "en")
        self._holders: dict[str, list[int]] = {}
        for n, piece in enumerate(self.pieces):
            deadline.stop_if_late()
            for term in self._words.terms(passages[piece.passage][piece.start : piece.end]):
                self._holders.setdefault(term, []).append(n)

    def take(self, readings: Sequence[Reading], unread: set[int]) -> list[Evidence]:
        """The next call's parts, in reading order. Their indexes are removed from `unread`."""
        if self._fits:
            unread.clear()
            return self.pieces
        rankings = [[n for n in self._ranked(reading) if n in unread] for reading in readings]
        in_turn = [n for n in chain(*zip_longest(*rankings)) if n is not None]
        taken: list[int] = []
        room = self._room
        for n in dict.fromkeys([*in_turn, *sorted(unread)]):
            room -= self._size(self.pieces[n])
            if room < 0 and taken:
                break
            taken.append(n)
        unread.difference_update(taken)
        return _joined([self.pieces[n] for n in sorted(taken)])

    def _ranked(self, reading: Reading) -> list[int]:
        """The pieces that bear on a claim: its aligned evidence, then by their rare words."""
        deadline.stop_if_late()
        scores: Counter[int] = Counter()
        for term in self._words.terms(reading.text):
            holders = self._holders.get(term, ())
            rarity = round(100 * math.log(1 + len(self.pieces) / (len(holders) or 1)))
            scores.update(dict.fromkeys(holders, rarity))
        aligned = [
            n
            for evidence in reading.claim.evidence
            for n, piece in enumerate(self.pieces)
            if piece.passage == evidence.passage and piece.start <= evidence.start < piece.end
        ]
        return [*aligned, *sorted(scores, key=lambda n: (-scores[n], n))]

    def _size(self, piece: Evidence) -> int:
        passage = self._contexts[piece.passage]
        labels = _LABEL_CHARS * (2 if passage.call else 1) + len(display.origin(passage))
        labels += len(prompt.call_behind(passage))
        return piece.end - piece.start + labels


def _pieces(text: str) -> Iterator[tuple[int, int]]:
    """Runs of whole sentences that cover `text`. An endless sentence is split with an overlap."""
    start = last = 0
    for boundary in [*(begin for begin, _ in sentences(text)), len(text)]:
        if boundary - start > _PIECE_CHARS and last > start:
            yield start, last
            start = last
        while boundary - start > 2 * _PIECE_CHARS:
            yield start, start + _PIECE_CHARS + _OVERLAP_CHARS
            start += _PIECE_CHARS
        last = boundary
    yield start, len(text)


def _joined(pieces: Sequence[Evidence]) -> list[Evidence]:
    joined: list[Evidence] = []
    for piece in pieces:
        if joined and joined[-1].passage == piece.passage and joined[-1].end >= piece.start:
            joined[-1] = joined[-1].model_copy(update={"end": piece.end})
        else:
            joined.append(piece)
    return joined
