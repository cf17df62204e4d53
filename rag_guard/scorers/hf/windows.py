"""Sorts the sources by what they can support, and deals them out into texts that fit a model."""

from __future__ import annotations

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from rag_guard._util import deadline
from rag_guard.scorers.text import segmentation
from rag_guard.scorers.text.decoding import Decoded
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.scorers.text.records import records
from rag_guard.types.assessment import Evidence, Span
from rag_guard.types.echoes import is_free_text
from rag_guard.types.exchange import Exchange, Passage

Tokenize = Callable[[str], list[Span]]

MOST_WINDOWS = 16
"""For one claim. If there are more, the model's silence on it counts for nothing."""
_JOINT = 8
"""The tokens that are kept free for each stretch: for a line break, and words that were cut."""
_LONGEST_ARGUMENTS = 2_000
_BLANKED = re.compile(r"(?<=\S) {3,}")


class SourceText(NamedTuple):
    passage: int | None
    """`None` for an excerpt, and for a message of the user that is not among the passages."""
    text: str
    caption: str = ""


class SourceStretch(NamedTuple):
    """All or part of a source, as the model reads it."""

    text: str
    place: Evidence | None


ModelWindow = list[SourceStretch]


def firm_sources(exchange: Exchange) -> list[SourceText]:
    """Those that can support any claim."""
    numbered = enumerate(exchange.contexts)
    return _distinct([SourceText(n, p.evidence, _caption(p)) for n, p in numbered])


def weak_sources(exchange: Exchange) -> list[SourceText]:
    """The user's words, failed calls and replaced results, which support only some claims."""
    found = [
        SourceText(number, passage.text, _caption(passage))
        for number, passage in enumerate(exchange.contexts)
        if not passage.evidence
    ]
    typed = [turn.content for turn in exchange.history if turn.role == "user"]
    return _distinct(found + [SourceText(None, text) for text in (exchange.question, *typed)])


def _distinct(sources: list[SourceText]) -> list[SourceText]:
    first: dict[tuple[str, str], SourceText] = {}
    for source in sources:
        if source.text.strip():
            first.setdefault((source.text, source.caption), source)
    return list(first.values())


def _caption(passage: Passage) -> str:
    """What a tool's result is about. The model's own prose in the arguments proves nothing."""
    if not (call := passage.call):
        return ""
    written = Decoded(call.arguments[:_LONGEST_ARGUMENTS]).text
    given = [written[f.start : f.end] for record in records(written) for f in record.fields]
    names = [each for each in given if not is_free_text(each)]
    return " ".join([call.name.replace("_", " "), *names, *["failed"] * call.failed]).strip()


class Excerpts:
    """Picks the sentences around some places of `sources`."""

    def __init__(self, sources: Sequence[SourceText]) -> None:
        self._sources = sources
        self._sentences = cache(segmentation.sentences)
        self._headers = cache(_headers)

    def around(self, places: Sequence[Evidence]) -> list[SourceText]:
        found = []
        for source in self._sources:
            if own := [place for place in places if place.passage == source.passage]:
                text, chosen = source.text, self._chosen(source.text, own)
                lines = (text[start:end] + _gap(text, end) for start, end in chosen)
                found.append(SourceText(None, "".join(lines).strip(), source.caption))
        return found

    def _chosen(self, text: str, places: Sequence[Evidence]) -> list[Span]:
        deadline.stop_if_late()
        sentences, chosen = self._sentences(text), set[Span]()
        for place in places:
            first = bisect_right(sentences, place.start, key=lambda each: each.end)
            last = bisect_left(sentences, place.end, key=lambda each: each.start)
            chosen.update(sentences[max(first - 1, 0) : last + 1])
            chosen.update(h for h, stop in self._headers(text) if h.end <= place.start < stop)
        return sorted(chosen)


def _gap(text: str, end: int) -> str:
    return "\n" if text.startswith(("\n", "\r"), end) else " "


class Windows:
    """All of `sources`, in order, in windows of at most `room` tokens.

    `label` is what the caller will put before each stretch.
    """

    def __init__(
        self,
        sources: Sequence[SourceText],
        room: int,
        tokenize: Tokenize,
        language: str | None,
        label: str = "",
    ) -> None:
        joint = _JOINT + len(tokenize(label))
        self.all: list[ModelWindow] = []
        left = 0
        for source in sources:
            for stretch, size in _stretches(source, room - joint, tokenize):
                if size + joint > left:
                    self.all.append([])
                    left = room
                self.all[-1].append(stretch)
                left -= size + joint
        self.complete = len(self.all) <= MOST_WINDOWS
        self._words = lexicon(language or "en")
        self._holders: dict[str, list[int]] = defaultdict(list)
        for number, window in enumerate(self.all if len(self.all) > 1 else ()):
            deadline.stop_if_late()
            for term in self._words.terms(" ".join(stretch.text for stretch in window)):
                self._holders[term].append(number)

    def closest(self, text: str) -> list[ModelWindow]:
        """Those to read for `text`: by the rare words that they share with it, then in order."""
        scores: Counter[int] = Counter()
        for term in self._words.terms(text):
            holders = self._holders.get(term, ())
            rarity = round(100 * math.log(1 + len(self.all) / (len(holders) or 1)))
            scores.update(dict.fromkeys(holders, rarity))
        order = sorted(range(len(self.all)), key=lambda number: -scores[number])
        return [self.all[number] for number in order[:MOST_WINDOWS]]


def _stretches(
    source: SourceText, room: int, tokenize: Tokenize
) -> Iterator[tuple[SourceStretch, int]]:
    """Each with its size. All have the caption, and the rows of a table have its header."""
    deadline.stop_if_late()
    decoded = Decoded(source.text)
    text = decoded.text
    caption = f"{start_of(source.caption, room // 8, tokenize)}: " if source.caption else ""
    tokens, room = tokenize(text), room - len(tokenize(caption))
    headers = _headers(text) if len(tokens) > room else []
    for start, end in cut(text, tokens, room - bool(headers) * (room // 4)):
        deadline.stop_if_late()
        header = next((text[h.start : h.end] for h, stop in headers if h.end <= start < stop), "")
        header = header and start_of(header, room // 4 - 1, tokenize) + "\n"
        shown = caption + header + _BLANKED.sub(" ", text[start:end])
        first, last = decoded.original(start, end)
        number = source.passage
        place = None if number is None else Evidence(passage=number, start=first, end=last)
        yield SourceStretch(shown, place), len(tokenize(shown))


def _headers(text: str) -> list[tuple[Span, int]]:
    """The first row of each table, and where the table ends."""
    tables: list[tuple[Span, int]] = []
    inside = False
    for block in segmentation.blocks(text):
        if block.kind == "row":
            tables.append((tables.pop()[0] if inside else Span(block.start, block.end), block.end))
        inside = block.kind == "row"
    return tables


def cut(text: str, tokens: Sequence[Span], room: int) -> Iterator[Span]:
    """All of `text`, in overlapping parts of at most `room` tokens, at sentences if it can be."""
    first, start, room = 0, 0, max(room, 1)
    if len(tokens) > room:
        ends = [token.end for token in tokens]
        breaks = [bisect_right(ends, each.start) for each in segmentation.sentences(text)]
        while len(tokens) - first > room:
            last = first + room
            if (at := bisect_right(breaks, last) - 1) >= 0 and breaks[at] > first + room // 2:
                last = breaks[at]
            yield Span(start, tokens[last - 1].end)
            # What comes just before a sentence says who "it" is.
            again = max(last - room // 5, first + 1)
            at = bisect_left(breaks, again)
            first = breaks[at] if at < len(breaks) and breaks[at] <= last else again
            start = tokens[first].start
    yield Span(start, len(text))


def start_of(text: str, room: int, tokenize: Tokenize) -> str:
    tokens = tokenize(text)
    return text if len(tokens) <= room else text[: tokens[max(room, 0)].start]
