"""Numbers the lines of the passages, and deals them out where one call cannot hold them all."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, zip_longest
from typing import NamedTuple

from rag_guard._util import deadline, display
from rag_guard.scorers.judge import prompt
from rag_guard.scorers.text import sentences
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.types.assessment import Evidence
from rag_guard.types.exchange import Exchange

_LINE_CHARS = 400
_PIECE_CHARS = 700
_CALL_CHARS = 1_000  # Rows mean nothing without the whole of their query.
_NUMBER_CHARS, _LABEL_CHARS = 6, 80
"""What a line's number, and the fence around a passage, take."""
_BREAKS = (r"[}\])], ?", r", (?!\d)|,(?=[\"'])|\\n", r"[ ，、]")
"""Where a long line is cut, best first: after a record, a field or a word."""


class SourceLine(NamedTuple):
    text: str
    place: Evidence


class Shown(NamedTuple):
    """The sources of one call."""

    blocks: dict[str, str]
    places: list[Evidence | None]
    """Of each line, in the order of their numbers. `None` for a question that is no passage."""

    def evidence(self, numbers: Sequence[int]) -> tuple[Evidence, ...] | None:
        """`None` unless every number is that of a line."""
        if not numbers or not all(1 <= n <= len(self.places) for n in numbers):
            return None
        return tuple(dict.fromkeys(filter(None, (self.places[n - 1] for n in numbers))))


class Sources:
    """The passages of one exchange, for calls that have `room` characters for them."""

    def __init__(self, exchange: Exchange, language: str | None, room: int) -> None:
        self._exchange, self._room = exchange, room
        # Retrievers often return a text twice. The first stands for both, if its label is the same.
        first: dict[object, int] = {}
        for n, passage in enumerate(exchange.contexts):
            if passage.readable and (passage.call or passage.text.strip()):
                first.setdefault((passage.text, passage.origin, passage.call), n)
        # The system prompt is the same in every call, so a provider can cache it if it comes first.
        order = sorted(first.values(), key=lambda n: exchange.contexts[n].origin != "system")
        self.pieces = [piece for n in order for piece in _pieces(self._lines(n))]
        self._fits = self._size(self.pieces) <= room
        self._words = lexicon(language or "en")
        self._holders: dict[str, list[int]] = {}
        for n, piece in enumerate(() if self._fits else self.pieces):
            deadline.stop_if_late()
            for term in self._words.terms(" ".join(line.text for line in piece)):
                self._holders.setdefault(term, []).append(n)

    def take(self, sought: Sequence[str], unread: set[int]) -> Shown:
        """The pieces closest to the `sought` sentences. Their indexes are removed from `unread`."""
        taken = set(unread) if self._fits else self._closest(sought, unread)
        unread -= taken
        shown, contexts = Shown({}, []), self._exchange.contexts

        def add(label: str, texts: Sequence[str], places: Sequence[Evidence | None]) -> None:
            shown.blocks[label] = prompt.numbered(texts, len(shown.places) + 1)
            shown.places.extend(places)

        lines = (line for n in sorted(taken) for line in self.pieces[n])
        for index, group in groupby(lines, lambda line: line.place.passage):
            passage, found = contexts[index], list(group)
            if (call := self._call(index)) and call != found[0]:
                found.insert(0, call)
            label = prompt.labelled(f"passage {index + 1}", passage)
            if passage.origin == "system" and not shown.blocks:
                label = display.origin(passage)
            add(label, [line.text for line in found], [line.place for line in found])
        if turns := prompt.earlier_turns(self._exchange.history):
            shown.blocks["earlier turns, not evidence"] = turns
        if question := self._exchange.question.strip():
            typed = [n for n, p in enumerate(contexts) if p.origin == "user" and p.text == question]
            place = Evidence(passage=typed[-1], start=0, end=len(question)) if typed else None
            add("question", [question], [place])
        return shown

    def _lines(self, index: int) -> Iterator[SourceLine]:
        passage = self._exchange.contexts[index]
        # Echoes of a call's arguments are blank, so that they cannot be cited.
        text = passage.evidence or passage.text
        if call := self._call(index):
            yield call
        for sentence in sentences(text):
            deadline.stop_if_late()
            for start, end in _cut(text, *sentence):
                # In YAML and code, the indent says what a line belongs to.
                before = text[max(start - 40, 0) : start].rpartition("\n")[2]
                indent = before if before.isspace() else ""
                line = indent + re.sub(r"(?<=\S) {3,}", " ", text[start:end])
                yield SourceLine(line, Evidence(passage=index, start=start, end=end))

    def _call(self, index: int) -> SourceLine | None:
        passage = self._exchange.contexts[index]
        if not passage.call:
            return None
        empty = "" if passage.text.strip() else " (the result is empty)"
        text = " ".join(display.call(passage, _CALL_CHARS).split())
        return SourceLine(f"call: {text}{empty}", Evidence(passage=index, start=0, end=0))

    def _closest(self, sought: Sequence[str], unread: set[int]) -> set[int]:
        in_turn = [n for n in chain(*zip_longest(*map(self._ranked, sought))) if n is not None]
        # The closest pieces are shown again, since a sentence may need one of them and a later one.
        again = self._fitting((n for n in in_turn if n not in unread), self._room // 4, least=0)
        room = self._room - sum(map(self._cost, again))
        return again | self._fitting([*(n for n in in_turn if n in unread), *sorted(unread)], room)

    def _fitting(self, indexes: Iterable[int], room: int, least: int = 1) -> set[int]:
        taken: set[int] = set()
        for n in dict.fromkeys(indexes):
            room -= self._cost(n)
            if room < 0 and len(taken) >= least:
                break
            taken.add(n)
        return taken

    def _cost(self, index: int) -> int:
        call = self._call(self.pieces[index][0].place.passage)
        return self._size([self.pieces[index]]) + len(call.text if call else "")

    def _ranked(self, text: str) -> list[int]:
        """The pieces that share words with `text`, by the rarity of those."""
        deadline.stop_if_late()
        scores: Counter[int] = Counter()
        for term in self._words.terms(text):
            holders = self._holders.get(term, ())
            rarity = round(100 * math.log(1 + len(self.pieces) / (len(holders) or 1)))
            scores.update(dict.fromkeys(holders, rarity))
        return sorted(scores, key=lambda n: (-scores[n], n))

    def _size(self, pieces: Sequence[Sequence[SourceLine]]) -> int:
        labels = _LABEL_CHARS * len({piece[0].place.passage for piece in pieces})
        return labels + sum(len(line.text) + _NUMBER_CHARS for line in chain(*pieces))


def _cut(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """JSON has no sentences, and a cited line should still show a reviewer where to look."""
    while end - start > 1.5 * _LINE_CHARS:
        window = text[start + _LINE_CHARS // 4 : start + _LINE_CHARS]
        breaks = ([found.end() for found in re.finditer(each, window)] for each in _BREAKS)
        cut = start + _LINE_CHARS // 4 + next(filter(None, breaks), [len(window)])[-1]
        yield start, cut
        start = cut
    yield start, end


def _pieces(lines: Iterator[SourceLine]) -> Iterator[list[SourceLine]]:
    """Runs of lines, which are dealt out together so that each keeps some context."""
    piece: list[SourceLine] = []
    for line in lines:
        if piece and sum(len(each.text) for each in (*piece, line)) > _PIECE_CHARS:
            yield piece
            piece = []
        piece.append(line)
    if piece:
        yield piece
