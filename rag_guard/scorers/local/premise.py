"""Chooses, for one claim, the few sentences of the passages that the model reads.

Records and tables are first put as short pieces of prose, which is all that the model has seen.
Every piece of every passage competes. A word's weight never depends on the passages, and
a passage is drawn on only for what it adds, so irrelevant passages leave the choice alone.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from rag_guard._util import deadline
from rag_guard.scorers.text import markup, segmentation
from rag_guard.scorers.text.lexicon import lexicon, lower
from rag_guard.types.assessment import Evidence

_LONGEST = 360
"""Characters. A longer sentence is read in overlapping windows."""
_OVERLAP = 60
_SMALL_RECORD = 200
_RECORD = re.compile(r"""\s*(?:```\w*\s*)?(?:\[\s*)?\{\s*["']""")
_TOKEN = re.compile(
    r"""(?P<open>[{\[])|(?P<close>[}\]])"""
    r"""|(?P<text>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[^\s,:{}\[\]"'`]+)(?P<key>\s*:)?"""
)
_KEY_BREAK = re.compile(r"_|(?<=[a-z]{2})(?=[A-Z][a-z]{2})")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)")
_CONSTANTS = {"true": "yes", "false": "no", "null": "unknown", "none": "unknown"}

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


class PremisePiece(NamedTuple):
    """A sentence, table row or group of fields: its offsets, and its text for the model."""

    start: int
    end: int
    text: str


def pieces(passage: str) -> list[PremisePiece]:
    """All of `passage`, in order."""
    found = _fields(passage) if _RECORD.match(passage) else _prose(passage)
    return [p._replace(text=text) for p in found if p.text for text in windows(p.text)]


def _prose(passage: str) -> Iterator[PremisePiece]:
    header: list[str] = []
    for block in segmentation.blocks(passage):
        line = passage[block.start : block.end]
        if block.kind != "row":
            header = []
            for start, end in segmentation.split_block(passage, block):
                yield PremisePiece(start, end, markup.plain(passage[start:end]))
        elif not markup.is_rule(line):
            cells = [markup.plain(line[start:end]) for start, end in markup.cells(line)]
            if len(header) == len(cells):
                cells = [f"{name}: {cell}" for name, cell in zip(header, cells, strict=True)]
            header = header or cells
            yield PremisePiece(block.start, block.end, ", ".join(cells) + ".")


@dataclass
class _OpenRecord:
    """An object or array that is still open, with its pieces so far."""

    name: str
    key: str = ""
    found: list[PremisePiece] = field(default_factory=list)


def _fields(passage: str) -> Iterator[PremisePiece]:
    """The fields of JSON, or of a printed Python dictionary, even if it is cut short."""
    levels = [_OpenRecord("")]
    for token in _TOKEN.finditer(passage):
        level = levels[-1]
        if token["open"]:
            levels.append(_OpenRecord(level.key or level.name))
        elif token["close"]:
            if len(levels) > 1:
                levels.pop()
                levels[-1].found += _closed(level, named=bool(levels[-1].key))
        elif token["key"]:
            level.key = _KEY_BREAK.sub(" ", _unquoted(token["text"])).lower()
        else:
            level.found += _value(level.key, token["text"], token.start())
    for level in levels:
        yield from level.found


def _value(key: str, text: str, at: int) -> Iterator[PremisePiece]:
    label = f"{key}: " if key else ""
    if len(text) < _SMALL_RECORD:
        value = _CONSTANTS.get(text.lower()) or _unquoted(text)
        yield PremisePiece(at, at + len(text), f"{label}{value}.")
        return
    inner = text[1:-1]
    for start, end in segmentation.sentences(inner.replace("\\n", " \n")):
        yield PremisePiece(at + 1 + start, at + 1 + end, label + _unescaped(inner[start:end]))
        label = ""


def _closed(level: _OpenRecord, *, named: bool) -> list[PremisePiece]:
    """A small record is one piece, so that each value stays with what it belongs to."""
    found, label = level.found, f"{level.name}: " if named else ""
    if found and sum(len(piece.text) for piece in found) < _SMALL_RECORD:
        text = ", ".join(piece.text.removesuffix(".") for piece in found)
        return [PremisePiece(found[0].start, found[-1].end, f"{label}{text}.")]
    return [found[0]._replace(text=label + found[0].text), *found[1:]] if found else []


def _unquoted(text: str) -> str:
    return _unescaped(text[1:-1]) if text[0] in "\"'" else text


def _unescaped(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        code = int(match[1][1:], 16) if len(match[1]) > 1 else ord(match[1])
        return " " if match[1] in "nrt" or 0xD800 <= code <= 0xDFFF else chr(code)

    return " ".join(_ESCAPE.sub(character, text).split())


def windows(text: str) -> Iterator[str]:
    """All of `text`, in overlapping parts if it is long."""
    start = 0
    while len(text) - start > _LONGEST:
        end = text.rfind(" ", start + _LONGEST // 2, start + _LONGEST - _OVERLAP)
        end = end if end > 0 else start + _LONGEST - _OVERLAP
        yield text[start:end]
        start = text.find(" ", end - _OVERLAP, end) + 1 or end
    yield text[start:]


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
