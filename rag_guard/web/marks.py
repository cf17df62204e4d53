"""Turns a layout into HTML with marks in it. All of the text is escaped here."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple, TypeVar

from markupsafe import Markup, escape

from rag_guard.web.layout import Layout, TableCell, TextRun

Placed = TypeVar("Placed", TextRun, TableCell)

_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\[nrt\"'/\\]")
_BLANK_LINES = re.compile(r"\n\s*\n")
_LEAD = 45
_LONGEST_QUOTE = 600
_MOST_CELLS = 10


class Mark(NamedTuple):
    start: int
    end: int
    kind: str
    claim: int | None = None
    """The index of the claim that a click on it chooses."""
    number: int = 0
    """Of a doubt, to show where it starts."""


def html(layout: Layout, marks: Iterable[Mark] = ()) -> Markup:
    pen = _Pen(layout.text, marks)
    return Markup("".join(p if isinstance(p, str) else pen.write(p) for p in layout.parts))


def quote(
    layout: Layout, start: int, end: int, marks: Iterable[Mark], *, lead: bool = False
) -> Markup:
    """A part on its own. A table's cells come with their columns, and the name of their row."""
    pen = _Pen(layout.text, marks)

    def between(start: int, end: int) -> str:
        found: list[str] = []
        reached = start
        for run in _touching(layout.runs, start, end):
            apart = any(c.isspace() or c in "|," for c in layout.text[reached : run.start])
            inside = run._replace(start=max(run.start, start), end=min(run.end, end))
            found += " " * apart, pen.write(inside)
            reached = run.end
        return "".join(found).strip()

    cells = _touching(layout.cells, start, end)
    named: list[TableCell] = [*dict.fromkeys(c for cell in cells for c in (cell.first, cell) if c)]
    named = [cell for cell in named if cell in cells or cell.end - cell.start <= 2 * _LEAD]
    if cells and all(cell.end - cell.start <= _LONGEST_QUOTE // 2 for cell in cells):
        pairs = (
            f"<div><dt>{escape(cell.column)}</dt><dd>{between(cell.start, cell.end)}</dd></div>"
            for cell in named[:_MOST_CELLS]
        )
        more = "<div><dt></dt><dd>…</dd></div>" * (len(named) > _MOST_CELLS)
        return Markup(f'<dl class="cells" dir="auto">{"".join(pairs)}{more}</dl>')
    low, high = start, end
    if lead:
        low, high = (cells[0].start, cells[-1].end) if cells else (0, len(layout.text))
    first, last = _widened(layout.text, start, min(end, start + _LONGEST_QUOTE), low, high)
    shown = "… " * (first > low) + between(first, last) + " …" * (last < high)
    return Markup(f'<blockquote dir="auto">{shown}</blockquote>')


def _touching(parts: list[Placed], start: int, end: int) -> list[Placed]:
    first = bisect_right(parts, start, key=lambda part: part.end)
    return parts[first : bisect_left(parts, end, key=lambda part: part.start)]


def _widened(text: str, start: int, end: int, low: int, high: int) -> tuple[int, int]:
    """By a few whole words, between `low` and `high`."""
    first = (text.find(" ", start - _LEAD, start) + 1 or start) if start - _LEAD > low else low
    last = max(text.rfind(" ", end, end + _LEAD), end) if end + _LEAD < high else high
    return first, last


class _Pen:
    """Marks may overlap, and a scorer's offsets may lie outside the text."""

    def __init__(self, text: str, marks: Iterable[Mark]) -> None:
        opening: dict[int, list[Mark]] = defaultdict(list)
        cuts = {0, len(text)}
        for mark in marks:
            start, end = max(mark.start, 0), min(mark.end, len(text))
            if start < end:
                opening[start].append(mark)
                cuts |= {start, end}
        self._text, self._cuts, self._numbered = text, sorted(cuts), {0}
        self._over: list[list[Mark]] = [[]]
        for start in self._cuts:
            self._over.append([m for m in self._over[-1] if m.end > start] + opening[start])

    def write(self, run: TextRun) -> str:
        first = bisect_right(self._cuts, run.start)
        inside = self._cuts[first : bisect_right(self._cuts, run.end - 1)]
        found = []
        for n, (start, end) in enumerate(pairwise([run.start, *inside, run.end]), first):
            text = _BLANK_LINES.sub("\n\n", self._text[start:end])
            if text:
                found.append(self._piece(_ESCAPES.sub(_decoded, text) if run.escaped else text, n))
        return "".join(found)

    def _piece(self, text: str, index: int) -> str:
        if not (over := self._over[index]):
            return str(escape(text))
        kinds = {mark.kind for mark in over}
        tag = "mark" if kinds & {"doubt", "fault", "evidence"} else "span"
        about = f'class="{" ".join(sorted(kinds))}"'
        # Doubts first, and then the narrowest, since a click chooses the first.
        by_rank = sorted(over, key=lambda m: (m.kind not in ("doubt", "evidence"), m.end - m.start))
        if claims := dict.fromkeys(str(m.claim) for m in by_rank if m.claim is not None):
            about += f' data-claims="{" ".join(claims)}"'
        if new := sorted({mark.number for mark in over} - self._numbered):
            self._numbered.update(new)
            about += f' data-n="{" ".join(map(str, new))}"'
        return f"<{tag} {about}>{escape(text)}</{tag}>"


def _decoded(found: re.Match[str]) -> str:
    if found[0][1] == "u":
        return bytes.fromhex(found[0].replace("\\u", "")).decode("utf-16-be", "replace")
    return {"n": "\n", "r": "", "t": "\t"}.get(found[0][1], found[0][1])
