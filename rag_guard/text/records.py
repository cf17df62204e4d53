"""Finding the fields of JSON, or of a printed Python dictionary, even if it is cut short."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_OPENING = re.compile(r"""(?:\[\s{0,40})?\{\s{0,40}(["'])[^"'\n]{1,80}\1\s{0,4}:""")
_PART = re.compile(
    r"""(?P<open>[{\[])|(?P<close>[}\]])|(?:"(?P<double>(?:[^"\\]|\\.)*+)"?"""
    r"""|'(?P<single>(?:[^'\\]|\\.)*+)'?|(?P<bare>[^\s,:{}\[\]"'`]+))(?P<key>\s{0,4}:)?"""
)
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
    records: tuple[int, int]
    """Where the object that holds it starts, and the object around that."""
    key_start: int


class Record(NamedTuple):
    """An outermost object or array."""

    start: int
    end: int
    fields: list[Field]


@dataclass
class _Level:
    keys: tuple[str, ...]
    records: tuple[int, int]
    key: str = ""
    key_start: int = -1

    @property
    def path(self) -> tuple[str, ...]:
        return (self.key, *self.keys)[:_DEEPEST_KEYS] if self.key else self.keys


def records(text: str) -> Iterator[Record]:
    """The records of `text`, which may stand among prose."""
    position = 0
    while "{" in text and (opening := _OPENING.search(text, position)):
        record = _record(text, opening.start())
        position = record.end
        yield record


def truth(value: str) -> bool | None:
    """What a field of true, false, yes or no says."""
    return _TRUTH.get(value.lower())


def is_blank(value: str) -> bool:
    """Whether a field says nothing, as null does."""
    return value.lower() in _NOTHING


def _record(text: str, start: int) -> Record:
    levels = [_Level((), (start, start))]
    fields: list[Field] = []
    for part in _PART.finditer(text, start):
        level = levels[-1]
        if part["open"]:
            inner = (part.start(), level.records[0]) if part["open"] == "{" else level.records
            levels.append(_Level(level.path, inner))
        elif part["close"]:
            levels.pop()
            if len(levels) == 1:
                return Record(start, part.end(), fields)
        else:
            group = next(name for name in ("double", "single", "bare") if part[name] is not None)
            if part["key"]:
                level.key = _KEY_BREAK.sub(" ", part[group][:80]).lower()
                level.key_start = part.start()
            else:
                key_start = level.key_start if level.key else part.start()
                fields.append(Field(level.path, *part.span(group), level.records, key_start))
    return Record(start, len(text), fields)
