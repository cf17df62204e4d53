"""Finding the fields of JSON, or of printed Python dictionaries and rows, even if cut short."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

STRING = r""""(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?"""
"""Between either kind of quotation marks, or cut short."""
_CALL = r"[A-Za-z][\w.]{0,40}\((?:[^()]{1,80}+|\([^()]{0,80}\)){0,4}\)"
"""A printed object, such as `Decimal('1.50')`."""
_OPENING = re.compile(
    r"""(?=[\[{])(?:(?:\[\s{0,40})?\{\s{0,40}(["'])[^"'\n]{1,80}\1\s{0,4}:"""
    rf"""|\[\s{{0,40}}[(\[]\s{{0,40}}(?:"[^"\n]{{0,200}}"|'[^'\n]{{0,200}}'|[-\d.]{{1,30}}|{_CALL}),)"""
)
_PART = re.compile(
    r"""(?P<open>[{\[(])|(?P<close>[}\])])|(?:"(?P<double>(?:[^"\\]|\\.)*+)"?"""
    rf"""|'(?P<single>(?:[^'\\]|\\.)*+)'?|(?P<bare>{_CALL}|[^\s,:{{}}()\[\]"'`]+))"""
    r"(?P<key>\s{0,4}:)?"
)
_BRACKETS = re.compile(r"\([^()]*\)")
_SELECT = re.compile(r"\bselect\s(.*?)\sfrom\s", re.IGNORECASE | re.DOTALL)
_HEADERS = frozenset({"columns", "cols", "column names", "header", "headers", "fields"})
_LONGEST_QUERY = 2_000
_KEY_BREAK = re.compile(r"_|(?<=[a-z])(?=[A-Z])")
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_NOTHING = frozenset({"null", "none", "nan", "unknown", ""})
_DEEPEST_KEYS = 3


class Field(NamedTuple):
    """One value of a record; `text[start:end]` is the value without its quotes."""

    keys: tuple[str, ...]
    """Its own key in plain words, then the keys that it stands under."""
    start: int
    end: int
    records: tuple[int, ...]
    """Where the object or row that holds it starts, and then those around that."""
    key_start: int
    place: int = -1
    """Its position, if it stands in a row."""


class JsonRecord(NamedTuple):
    """An outermost object or array."""

    start: int
    end: int
    fields: list[Field]


@dataclass
class _Level:
    keys: tuple[str, ...]
    records: tuple[int, ...]
    is_list: bool = False
    place: int = -1
    key: str = ""
    key_start: int = -1

    @property
    def path(self) -> tuple[str, ...]:
        return (self.key, *self.keys)[:_DEEPEST_KEYS] if self.key else self.keys


def records(text: str, columns: Sequence[str] = (), position: int = 0) -> Iterator[JsonRecord]:
    """The records of `text`, which may stand among prose. `columns` names the places of rows."""
    while (start := next_record(text, position)) is not None:
        record = read_record(text, [(start, len(text))], columns)
        position = record.end
        yield record


def next_record(text: str, position: int) -> int | None:
    """Where the next record starts."""
    # A pattern is slow to find that there is no bracket at all.
    bracketed = position or "{" in text or "[" in text
    opening = _OPENING.search(text, position) if bracketed else None
    return opening.start() if opening else None


def truth(value: str) -> bool | None:
    """What a field of true, false, yes or no says."""
    return _TRUTH.get(value.lower())


def is_blank(value: str) -> bool:
    """Whether a field says nothing, as null does."""
    return value.lower() in _NOTHING


def selected(query: str) -> tuple[str, ...]:
    """The names of the columns that an SQL query returns, as far as it spells them out."""
    flat = query[:_LONGEST_QUERY]
    for _ in range(_DEEPEST_KEYS + 1):
        flat = _BRACKETS.sub(" ", flat)
    found = _SELECT.search(flat)
    if not found or "*" in found[1]:
        return ()
    return tuple(_plain("".join(re.findall(r"\w+", part)[-1:])) for part in found[1].split(","))


def _plain(key: str) -> str:
    return _KEY_BREAK.sub(" ", key[:80]).lower()


def read_record(text: str, spans: Sequence[tuple[int, int]], columns: Sequence[str]) -> JsonRecord:
    """The record that the first of `spans` opens. Whole members may lie between them, unread."""
    start = spans[0][0]
    levels = [_Level((), (start,))]
    fields: list[Field] = []
    named: list[str] = []
    for part in chain.from_iterable(_PART.finditer(text, *span) for span in spans):
        level = levels[-1]
        if part["open"]:
            is_row = part["open"] != "{" and level.is_list
            holds = (part.start(),) if is_row or part["open"] == "{" else ()
            records = (*holds, *level.records)[: _DEEPEST_KEYS + 1]
            levels.append(_Level(level.path, records, part["open"] == "[", 0 if is_row else -1))
        elif part["close"]:
            levels.pop()
            if len(levels) == 1:
                return JsonRecord(start, part.end(), fields)
        else:
            group = "bare" if part["bare"] else "single" if part["double"] is None else "double"
            if part["key"]:
                level.key, level.key_start = _plain(part[group]), part.start()
                continue
            keys, place = level.path, level.place
            if place >= 0:
                header = named or columns
                keys = (header[place] if place < len(header) else "", *keys)[:_DEEPEST_KEYS]
                level.place += 1
            elif level.is_list and keys and keys[0] in _HEADERS:
                named.append(_plain(part[group]))
            key_start = level.key_start if level.key else part.start()
            fields.append(Field(keys, *part.span(group), level.records, key_start, place))
    return JsonRecord(start, spans[-1][1], fields)
