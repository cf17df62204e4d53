"""Cutting a passage into sections that can be read on their own, without reading its words."""

from __future__ import annotations

import re
from typing import NamedTuple

from rag_guard._util import deadline
from rag_guard.scorers.text import markup
from rag_guard.scorers.text.records import STRING, next_record

Stretch = tuple[int, int]

_PROSE = 500
_FIELDS = 250
"""The characters from which a section ends at the next chance."""
_WHOLE = 3_000
"""An object, an array or a string of up to this many characters is never cut."""
_LONGEST_LEAD = 400
_LONGEST_TITLE = 60
_DEEPEST = 8
_LINE = re.compile(r"\S[^\n]*")
_CUTS = (
    re.compile(r"[.!?。！？](?:(?<=[a-z]{4}.) (?=[A-Z])|(?<![.!?]))"),
    re.compile(r"[.!?।؟] |\\n"),
    re.compile(r"\s"),
)
"""Where to cut a long line, the surest end of a sentence first."""
_TO_BRACKET = re.compile(rf"""(?:[^"'{{}}\[\]()]++|{STRING})*+(.)?""", re.DOTALL)
_TO_COMMA = re.compile(rf"""(?:[^"'{{}}\[\](),]++|{STRING})*+(.)?""", re.DOTALL)


class Section(NamedTuple):
    """A few sentences, rows or fields."""

    start: int
    end: int
    leads: tuple[Stretch, ...] = ()
    """What it stands under: a heading and a table's header, or the start of each outer record."""
    in_record: bool = False


def sections(text: str) -> list[Section]:
    """The sections of `text`, in order."""
    if len(text) < 2 * _PROSE:
        return [Section(0, len(text))]
    return _Cutter(text).sections


class _Cutter:
    def __init__(self, text: str) -> None:
        self.sections: list[Section] = []
        self._text, self._start = text, 0
        self._ends: dict[int, int] = {}
        """Where each bracket is closed."""
        self._heading: tuple[Stretch, ...] = ()
        self._header: tuple[Stretch, ...] = ()
        self._leads: tuple[Stretch, ...] = ()
        """Those of the section that is under way."""
        self._is_table = bool(markup.separator(text[:_WHOLE]))
        position = 0
        while (start := next_record(text, position)) is not None:
            self._lines(position, start)
            position = self._match_brackets(start)
            if position - start > _WHOLE:
                self._cut(start)
                self._record(start, ())
            else:
                self._cut(position, _PROSE)
        self._lines(position, len(text))
        self._cut(len(text))

    def _cut(self, at: int, least: int = 1) -> None:
        if at - self._start >= least:
            deadline.stop_if_late()
            self.sections.append(Section(self._start, at, self._leads))
            self._start, self._leads = at, self._heading + self._header

    def _lines(self, start: int, end: int) -> None:
        for match in _LINE.finditer(self._text, start, end):
            line, span = match[0].rstrip(), match.span()
            is_row = self._is_table or line[0] == "|" or line.count(" | ") > 1
            is_short = len(line) < _LONGEST_LEAD
            is_title = len(line) < _LONGEST_TITLE and line[-1].isalpha() and line[0].isupper()
            is_heading = line[0] == "#" or line[-1] in ":：" or line.endswith("**") or is_title
            if not is_row:
                self._header = ()
            if is_heading and is_short and not is_row:
                self._heading = (span,)
                self._cut(span[0], _PROSE // 2)
            else:
                # A line in lower case may go on with the sentence before it.
                self._cut(span[0], _PROSE * (1 if is_row or not line[0].islower() else 3))
            if is_row and not self._header and len(line) < _WHOLE:
                self._header = (span,)
            if len(line) > (_WHOLE if is_row else _PROSE):
                self._sentences(*span)

    def _sentences(self, start: int, end: int) -> None:
        while (least := max(start, self._start + _PROSE)) < end - _PROSE // 2:
            most = min(least + _PROSE, end)
            found = next(filter(None, (cut.search(self._text, least, most) for cut in _CUTS)), None)
            self._cut(found.end() if found else most)

    def _match_brackets(self, start: int) -> int:
        """Returns the end of the record, which may be cut short."""
        opened: list[int] = []
        for match in _TO_BRACKET.finditer(self._text, start):
            if not match[1]:
                break
            if match[1] in "{[(":
                opened.append(match.end() - 1)
                continue
            self._ends[opened.pop()] = match.end()
            if not opened:
                return match.end()
        self._ends.update(dict.fromkeys(opened, len(self._text)))
        return len(self._text)

    def _record(self, start: int, outer: tuple[Stretch, ...]) -> None:
        """Cuts a long object or array between its members. `outer` leads up to its bracket."""
        text, end = self._text, self._ends[start]
        head = member = position = self._start = start + 1
        naming = text[start] != "["

        def cut(at: int, least: int = 1) -> None:
            if at - self._start >= least:
                deadline.stop_if_late()
                leads = (*outer, (start, min(head, self._start)))
                self.sections.append(Section(self._start, at, leads, in_record=True))
                self._start = at

        while position < end and (match := _TO_COMMA.match(text, position)):
            position = match.end()
            if position - match.start() > _WHOLE:
                cut(member)
                self._sentences(match.start(), position)
                self._cut(position)
                naming = False
            if match[1] == ",":
                member = position
                # The first fields of a record say what those further down are about.
                naming = naming and position - start < _LONGEST_LEAD
                head = position if naming else head
                cut(position, _FIELDS)
            elif (closed := self._ends.get(position - 1)) and match[1]:
                naming = naming and text.find("{", position - 1, closed) < 0
                if closed - position > _WHOLE:
                    cut(member)
                    if len(outer) < 2 * _DEEPEST:
                        key = (max(member, position - _LONGEST_LEAD), position - 1)
                        self._record(position - 1, (*outer, (start, head), key))
                    else:
                        self._sentences(position, closed)
                        self._cut(closed)
                position = closed
            else:
                break
        cut(end)
