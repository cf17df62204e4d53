"""Reading a passage as units: sentences, the cells of tables and the fields of records."""

from __future__ import annotations

import re
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from rag_guard._util import deadline
from rag_guard.scorers.text import markup
from rag_guard.scorers.text.decoding import Decoded
from rag_guard.scorers.text.lexicon import Lexicon
from rag_guard.scorers.text.quantities import quantity_reader
from rag_guard.scorers.text.records import Field, JsonRecord, is_blank, read_record, records, truth
from rag_guard.scorers.text.sections import Section
from rag_guard.scorers.text.segmentation import (
    BULLET,
    Block,
    blocks,
    pieces,
    rows,
    sentences,
    split_block,
)
from rag_guard.scorers.text.tokens import Token, denial, tokenize, weighted
from rag_guard.scorers.text.values import Value

Scope = tuple[tuple[set[str], float], ...]
"""Terms that are understood from the surroundings, in groups, the closest first."""

_SCALE = re.compile(
    r"(?:\(|\bin |[$€£]|usd|eur|gbp) ?(?:(?:[$€£]|usd|eur|gbp) ?)?"
    r"(?:(thousands|['’]?000s)|(millions|m(?=\)))|(billions))\b(?! of (?!dollars|euros|u\.?s))"
)
_SUFFIXES = {"s": "sec", "h": "hours"}
_SHORT_FIELD = 80
_MOST_TRIES = 50
_ABOVE = 2_000
_CAPTION = 60
_REMEMBERED_CHARACTERS = 250_000
_PER_PASSAGE = 200
_REMEMBERED_HASHES = 2_000


class Caption(NamedTuple):
    """What is known about a passage from outside its text, such as the call that returned it."""

    subject: str = ""
    columns: tuple[str, ...] = ()
    echoes: tuple[tuple[int, int], ...] = ()
    """The spans that say what the passage is about, and vouch for nothing."""


@dataclass(slots=True, eq=False)
class Unit:
    """A sentence, or a cell or field after the words of its key."""

    start: int
    end: int
    tokens: list[Token]
    scope: Scope = ()
    key: int = 0
    """How many of the tokens are its key."""
    blank: bool = False
    """Whether it is a field that says nothing, such as null."""
    truth: bool | None = None
    """What it says, if it is a field of true or false."""
    siblings: Sequence[Unit] = ()
    """The cells of its row, or the short fields of its record."""
    column: tuple[str, int] | None = None
    """The same for the cells of a column, and for one field in records of one shape."""
    subject: tuple[set[str], ...] = ()
    """The terms of its row or record and of those around, which tell it from its column."""
    echo: bool = False
    clauses: list[tuple[list[Token], dict[str, float], bool]] | None = None
    """Once a check has needed them: each with its terms, and whether it is denied."""
    terms: set[str] = field(init=False)
    values: list[int] = field(init=False)
    """The indexes of its tokens that are values."""
    sided: list[int] = field(init=False)
    """The indexes of those that have an opposite."""
    denies: bool = field(init=False)

    def __post_init__(self) -> None:
        tokens = self.tokens
        self.terms = {token.term for token in tokens if token.weight}
        self.values = [index for index, token in enumerate(tokens) if token.value]
        self.sided = [index for index, token in enumerate(tokens) if token.sides]
        self.denies = True in [token.denies for token in tokens]

    @property
    def key_terms(self) -> list[str]:
        return [token.term for token in self.tokens[: self.key]]

    def holds(self, terms: Set[str]) -> set[str]:
        """Those of `terms` that it has, or that its row, record or heading has."""
        found = self.terms & terms
        for around, closeness in self.scope:
            if closeness > 0.5:
                found |= around & terms
        return found

    def understood(self, term: str) -> float:
        """How closely the surroundings supply `term`, from 0 to 1."""
        for terms, closeness in self.scope:
            if term in terms:
                return closeness
        return 0


class ParsedSource:
    """One passage, or some sections of it, read in one language. Nothing changes it once built."""

    def __init__(
        self, decoded: Decoded, lexicon: Lexicon, caption: Caption, units: list[Unit], lower: str
    ) -> None:
        """`lower` is all of the passage in lower case."""
        self.text, self.original, self.lexicon = decoded.text, decoded.original, lexicon
        self.units, self._lower = units, lower
        self.holding: dict[str, list[int]] = {}
        """The units that hold each term."""
        self.values: dict[Value, list[tuple[int, int]]] = {}
        """The unit and token of each occurrence of each value."""
        self.flags: dict[str, list[int]] = {}
        """The fields that are true, false or null, by the last word of their key."""
        self.columns: dict[tuple[str, int], list[Unit]] = {}
        self.about = set(lexicon.terms(caption.subject))
        for number, unit in enumerate(units):
            if unit.column:
                self.columns.setdefault(unit.column, []).append(unit)
            for term in unit.terms:
                self.holding.setdefault(term, []).append(number)
            if (unit.blank or unit.truth is not None) and (words := weighted(unit.tokens)):
                self.flags.setdefault(max(reversed(words), key=words.__getitem__), []).append(
                    number
                )
            for index in unit.values:
                if value := unit.tokens[index].value:
                    self.values.setdefault(value, []).append((number, index))
        self.vocabulary = f" {' '.join(self.holding)} "
        """All terms as one string, in which to look for parts of words."""

    @cached_property
    def scale(self) -> int:
        """What a caption such as "(in thousands)" makes its figures worth."""
        # Such a caption stands at the top, or shortly before the figures.
        end = 0
        for unit in self.units:
            if unit.end > end:
                start, end = max(end - _CAPTION, unit.start - _ABOVE, 0), unit.end + _ABOVE
                if scaled := _SCALE.search(self._lower, start, end):
                    return int(1000 ** (scaled.lastindex or 0))
        return 1

    def has(self, text: str) -> bool:
        """Whether `text`, in lower case, occurs in the passage."""
        return text in self._lower

    def spells(self, word: str) -> bool:
        """Whether the passage has `word`, in any letter case, and not as part of a longer one."""
        text, start = self._lower, -1
        for _ in range(_MOST_TRIES):
            if (start := text.find(word, start + 1)) < 0:
                break
            edges = text[start - 1 : start] + text[start + len(word) : start + len(word) + 1]
            if not any(edge.isascii() and (edge.isalnum() or edge == "_") for edge in edges):
                return True
        return False


class SourceCache:
    """Reads passages, and remembers those that recur, such as a system prompt.

    To keep every passage would feed the garbage collector, whose pauses the host pays for.
    """

    def __init__(self) -> None:
        self._read: OrderedDict[tuple[str, Lexicon, Caption], ParsedSource] = OrderedDict()
        self._met: set[int] = set()
        self._size = 0
        self._lock = threading.Lock()

    def read(self, passage: str, lexicon: Lexicon, caption: Caption) -> ParsedSource:
        key = (passage, lexicon, caption)
        if source := self._read.get(key):
            return source
        decoded = Decoded(passage)
        units = read_units(decoded, lexicon, caption, Section(0, len(decoded.text)))
        source = ParsedSource(decoded, lexicon, caption, units, decoded.text.lower())
        if hash(passage) not in self._met:
            if len(self._met) > _REMEMBERED_HASHES:
                self._met.clear()
            self._met.add(hash(passage))
            return source
        # Never waiting for the lock keeps this safe after a fork.
        if len(passage) < _REMEMBERED_CHARACTERS and self._lock.acquire(blocking=False):
            try:
                self._size += (key not in self._read) * (len(passage) + _PER_PASSAGE)
                self._read[key] = source
                while self._size > _REMEMBERED_CHARACTERS:
                    (oldest, *_), _ = self._read.popitem(last=False)
                    self._size -= len(oldest) + _PER_PASSAGE
            finally:
                self._lock.release()
        return source


def read_units(
    decoded: Decoded, lexicon: Lexicon, caption: Caption, section: Section
) -> list[Unit]:
    """The units of a section, which may be the whole passage."""
    about, echoes = set(lexicon.terms(caption.subject)), caption.echoes[:_MOST_TRIES]
    units = []
    for unit in _UnitReader(decoded.text, lexicon, caption.columns).units(section):
        deadline.stop_if_late()
        if unit.end <= section.start:
            continue  # A lead is read only for what it says of the others.
        units.append(unit)
        if unit.column:
            unit.subject += (about,)
            if echoes and len(unit.tokens) > unit.key:
                start, end = decoded.original(unit.tokens[unit.key].start, unit.tokens[-1].end)
                unit.echo = any(a <= start and end <= b for a, b in echoes)
    return units


class _UnitReader:
    def __init__(self, text: str, lexicon: Lexicon, columns: Sequence[str]) -> None:
        self._text, self._lexicon, self._columns = text, lexicon, columns
        self._keys: dict[str, list[Token]] = {}
        self._title: set[str] = set()

    def units(self, section: Section) -> Iterator[Unit]:
        start, end, leads, in_record = section
        if in_record:
            yield from self._record(read_record(self._text, [*leads, (start, end)], self._columns))
            return
        position, leads = start, tuple(lead for lead in leads if lead[0] < start)
        for record in records(self._text[:end], self._columns, start):
            yield from self._prose([*leads, (position, record.start)])
            yield from self._record(record)
            position, leads = record.end, ()
        yield from self._prose([*leads, (position, end)])

    def _blocks(
        self, spans: Sequence[tuple[int, int]], *, is_table: bool
    ) -> Iterator[tuple[int, str, str, Block]]:
        """Each with the offset of its span, and that span's text as it is and without markup."""
        for offset, stop in spans:
            text = self._text[offset:stop]
            masked = markup.blank_decoration(text)
            for block in rows(text) if is_table else blocks(text):
                yield offset, text, masked, block

    def _prose(self, spans: Sequence[tuple[int, int]]) -> Iterator[Unit]:
        header: list[str] = []
        heading: set[str] = set()
        previous: set[str] = set()
        # A section of a table has the header among its leads.
        separator = markup.separator("\n".join(self._text[a:b].strip() for a, b in spans))
        for offset, text, masked, block in self._blocks(spans, is_table=bool(separator)):
            line = text[block.start : block.end]
            if markup.is_rule(line):
                continue
            if block.kind == "row":
                at = offset + block.start
                cells = [(at + a, at + b) for a, b in markup.cells(line, separator or "|")]
                if len(header) == len(cells):
                    yield from self._row(header, cells, heading)
                    continue
                header = [markup.plain(self._text[a:b]).replace("_", " ") for a, b in cells]
            else:
                header = []
            bullet = BULLET.match(line)
            for sentence in split_block(text, block):
                first = max(sentence.start, block.start + (bullet.end() if bullet else 0))
                for start, end in pieces(text, first, sentence.end):
                    tokens = tokenize(masked[start:end], self._lexicon, offset + start)
                    # A sentence that names its own subject owes little to those before.
                    carried = 0.15 if any(token.capital for token in tokens[1:3]) else 0.4
                    scope = ((heading, 0.6), (previous, carried), (self._title, 0.75 * carried))
                    unit = Unit(offset + start, offset + end, tokens, scope)
                    if tokens:
                        yield unit
                        self._title = self._title or unit.terms
                        if block.kind != "row":
                            previous = unit.terms
            is_title = block.kind == "prose" and line[-1].isalpha() and ":" not in line
            if block.kind == "heading" or line[-1] in ":：" or (is_title and len(line) < 60):
                heading = previous

    def _row(
        self, header: list[str], cells: list[tuple[int, int]], heading: set[str]
    ) -> Iterator[Unit]:
        units = [self._field(key, *cell) for key, cell in zip(header, cells, strict=True)]
        # A column counts as part of the row unless its cell denies it.
        row = {term for unit in units if unit.truth is not False for term in unit.terms}
        name = {token.term for token in units[0].tokens[units[0].key :]}
        said = {token.term for unit in units for token in unit.tokens[unit.key :] if token.weight}
        for place, unit in enumerate(units):
            unit.column, unit.subject = (header[place], place), (said, heading)
            unit.start, unit.end = cells[0][0], cells[-1][1]
            unit.scope = ((name, 1), (row, 0.55), (heading, 0.4))
            unit.siblings = units
            yield unit

    def _record(self, record: JsonRecord) -> Iterator[Unit]:
        said: dict[int, set[str]] = defaultdict(set)
        short: dict[int, list[Unit]] = defaultdict(list)
        for item in record.fields:
            above = {token.term for key in item.keys[1:] for token in self._key(key)}
            own, *outer = item.records
            around = [said[record] for record in outer]
            scope = ((above, 0.9), (said[own], 0.7), *((terms, 0.4) for terms in around[:1]))
            for unit in self._values(item):
                unit.scope = scope
                if item.end - item.start <= _SHORT_FIELD:
                    said[own].update(token.term for token in unit.tokens[unit.key :])
                    short[own].append(unit)
                    unit.column = ("".join(item.keys[:1]), item.place)
                    unit.subject = (said[own], above, *around)
                    unit.start, unit.siblings = item.key_start, short[own]
                    unit.end += self._text[item.end : item.end + 1] in ("'", '"')
                    unit.terms |= above
                yield unit

    def _values(self, item: Field) -> Iterator[Unit]:
        key = item.keys[0] if item.keys else ""
        if item.end - item.start <= _SHORT_FIELD:
            yield self._field(key, item.start, item.end)
            return
        text = markup.unbroken(self._text[item.start : item.end])
        for sentence in sentences(text):
            for start, end in pieces(text, *sentence):
                yield self._field(key, item.start + start, item.start + end)
                key = ""

    def _field(self, key: str, start: int, end: int) -> Unit:
        value = markup.unbroken(self._text[start:end])
        head = self._key(key)
        said, blank = truth(value.strip()), is_blank(value.strip())
        if head and (blank or said is not None):
            tokens = [denial(start, end), *head] if said is False else head
            return Unit(start, end, tokens, (), len(tokens), blank, said)
        tokens = tokenize(markup.blank_decoration(value), self._lexicon, start)
        if len(tokens) == 1 and (number := tokens[0].value) and not number.unit.name:
            # In `"price_usd": 84` the key holds the unit.
            units = quantity_reader(self._lexicon).units
            words = markup.key_words(key)
            named = [units[w] for w in words if w in units and len(w) > 1]
            named += [units[_SUFFIXES[w]] for w in words[1:][-1:] if _SUFFIXES.get(w) in units]
            if named and number.kind == "number" and not any(map(str.isdigit, key)):
                tokens[0].value = number._replace(unit=named[0])
        return Unit(start, end, [*head, *tokens], key=len(head))

    def _key(self, key: str) -> list[Token]:
        if key not in self._keys:
            # A key has no place of its own in the unit, so its tokens are empty spans.
            tokens = tokenize(key, self._lexicon)
            self._keys[key] = [replace(t, start=0, end=0, clause=0, capital=False) for t in tokens]
        return self._keys[key]
