"""Lays a text out as markdown, as tables of data or plainly, and keeps the way to its offsets.

A layout is our own tags, and between them runs of the text. The text is never read as HTML.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token

from rag_guard._util.display import counted

# Without the rules for HTML, links and images, these stay text, and a reviewer sees the address.
_MARKDOWN = MarkdownIt("zero", {"maxNesting": 20}).enable(
    [
        "table",
        "fence",
        "blockquote",
        "hr",
        "list",
        "heading",
        "newline",
        "escape",
        "backticks",
        "strikethrough",
        "emphasis",
    ]
)
_MARKDOWN.disable("text_join")
_HAS_BLOCKS = re.compile(r"^ {0,3}(?:#{2,6} |```|\|? ?:?-{2,}:? ?\|)", re.MULTILINE)
_COLUMN = re.compile(r"[^\s\d].{0,60}")
_LETTER = re.compile(r"[^\W_]")
# In characters. A longer source is folded, but for its start and the text around its evidence.
_WHOLE = 2_000
_AROUND = 350
_LONGEST_LAID_OUT = 30_000


class TextRun(NamedTuple):
    start: int
    end: int
    escaped: bool = False
    """Whether it is the inside of a quoted string."""


class TableCell(NamedTuple):
    start: int
    end: int
    column: str
    first: TableCell | None
    """The cell that names its row, unless this is the one."""


@dataclass
class Layout:
    text: str
    parts: list[str | TextRun] = field(default_factory=list)
    cells: list[TableCell] = field(default_factory=list)
    """In the order of the text, as the runs are."""

    @cached_property
    def runs(self) -> list[TextRun]:
        return [part for part in self.parts if isinstance(part, TextRun)]


def markdown(text: str) -> Layout:
    return _MarkdownReader(text).layout


def plain(text: str, wanted: Iterable[tuple[int, int]] | None = None) -> Layout:
    """With `wanted`, a long text is folded around these parts."""
    layout, shown, reached = Layout(text), 0, 0
    parts = layout.parts
    if wanted is not None and len(text) > _WHOLE:
        kept = [(start - _AROUND, min(end, start + _WHOLE) + _AROUND) for start, end in wanted]
        for start, end in sorted([(0, _AROUND), *kept, (len(text), len(text))]):
            if start - reached > _AROUND:
                fold = TextRun(_next_word(text, reached), _next_word(text, start))
                size = counted(fold.end - fold.start, "more character")
                parts += '<div class="text" dir="auto">', TextRun(shown, fold.start), "</div>"
                parts += f'<details class="fold"><summary>{size}</summary>', '<div class="text">'
                parts += fold, "</div></details>"
                shown = fold.end
            reached = max(reached, end)
    parts += '<div class="text" dir="auto">', TextRun(shown, len(text)), "</div>"
    return layout


def source(
    text: str, wanted: Iterable[tuple[int, int]] = (), columns: Sequence[str] = ()
) -> Layout:
    """In the way that suits it. `columns` name the places of rows that have no keys."""
    if len(text) > _LONGEST_LAID_OUT:
        return plain(text, wanted)
    if (tree := _parsed(text)) is not None:
        return _DataReader(text, tree, columns).layout
    if _HAS_BLOCKS.search(text):
        return markdown(text)
    return _delimited(text, "\t") or _delimited(text, ",") or plain(text, wanted)


def _delimited(text: str, comma: str) -> Layout | None:
    """Lines of as many values each, under a line of names. Prose has a space after its commas."""
    value = re.compile(rf'(?:^|(?<={comma}))(?:"(?:[^"]|"")*+"|[^{comma}]*+)(?={comma}|$)')
    rows = [
        [TextRun(line.start() + m.start(), line.start() + m.end()) for m in value.finditer(line[0])]
        for line in re.finditer(r"[^\r\n]+", text)
    ]
    names = [text[start:end] for start, end, _ in next(iter(rows), ())]
    alike = len(rows) > 1 and all(len(row) == len(names) > 1 for row in rows)
    if not (alike and all(_COLUMN.fullmatch(name) for name in names)):
        return None
    layout = Layout(text, ['<div class="wide data" tabindex="0"><table>'])
    for row in rows:
        tag, first = "th" if row is rows[0] else "td", None
        layout.parts.append("<tr>")
        for name, run in zip(names, row, strict=True):
            layout.parts += f'<{tag} dir="auto">', run, f"</{tag}>"
            if tag == "td":
                layout.cells.append(TableCell(run.start, run.end, name, first))
                first = first or layout.cells[-1]
        layout.parts.append("</tr>")
    layout.parts.append("</table></div>")
    return layout


def _next_word(text: str, position: int) -> int:
    return text.find(" ", position, position + 30) + 1 or position


class _MarkdownReader:
    """The parser knows only the lines of a block, so each text is looked for from the last on."""

    def __init__(self, text: str) -> None:
        self.layout = Layout(text)
        self._text, self._parts, self._at, self._end = text, self.layout.parts, 0, 0
        self._lines = [0, *(m.end() for m in re.finditer(r"\r\n|\r|\n", text)), len(text)]
        self._columns: list[str] = []
        self._row: list[TableCell] = []
        tokens = _MARKDOWN.parse(text)
        for token, following in zip(tokens, [*tokens[1:], None], strict=False):
            self._block(token, ends_row=following is not None and following.type == "tr_close")
        self._skip_to(len(text))

    def _block(self, token: Token, *, ends_row: bool) -> None:
        if token.map:
            start, self._end = (self._lines[line] for line in token.map)
            self._skip_to(start)
        if token.type == "inline":
            first = len(self._parts)
            for child in token.children or ():
                self._inline(child)
            runs = [part for part in self._parts[first:] if isinstance(part, TextRun)]
            self._written = runs[0].start if runs else self._at
        elif token.type == "fence" and token.map:
            self._parts.append('<div class="muted">')
            self._skip_to(self._lines[token.map[0] + 1])
            self._parts.append('</div><pre dir="ltr">')
            for line in token.content.splitlines():
                self._place(line)
                self._parts.append("\n")
            self._parts.append("</pre>")
        elif token.type == "list_item_open" and token.info:
            self._at = self._text.find(token.info, self._at) + len(token.info)
            self._parts.append(f'<li value="{int(token.info)}">')
        elif token.type == "table_open":
            self._columns = []
            self._parts.append('<div class="wide" dir="auto" tabindex="0"><table>')
        elif token.type == "table_close":
            self._parts.append("</table></div>")
        elif token.type in ("th_close", "td_close"):
            self._close_cell(token.tag, ends_row=ends_row)
        elif not token.hidden:
            # The page's own headings come first.
            tag = "h4" if token.type.startswith("heading") else token.tag
            direction = "" if token.level else ' dir="auto"'
            self._parts.append(f"</{tag}>" if token.nesting < 0 else f"<{tag}{direction}>")

    def _close_cell(self, tag: str, *, ends_row: bool) -> None:
        if ends_row:
            self._skip_to(self._end)  # The parser drops the cells that the head has no column for.
        if tag == "th":
            self._columns.append(self._text[self._written : self._at].strip("*_`| \r\n"))
        else:
            column, first = self._columns[len(self._row)], next(iter(self._row), None)
            self._row.append(TableCell(self._written, self._at, column, first))
            self.layout.cells.append(self._row[-1])
        self._row = [] if ends_row else self._row
        self._parts.append(f"</{tag}>")

    def _inline(self, token: Token) -> None:
        if token.type in ("softbreak", "hardbreak"):
            self._parts.append("<br>")
        elif token.type == "code_inline":
            self._parts.append('<code dir="ltr">')
            self._place(token.content)
            self._parts.append("</code>")
        elif token.nesting:
            self._parts.append(f"</{token.tag}>" if token.nesting < 0 else f"<{token.tag}>")
        else:
            self._place(token.content)

    def _place(self, content: str) -> None:
        found = self._text.find(content, self._at, self._end)
        if found >= 0 and content:
            self._skip_to(found)
            self._at = found + len(content)
            self._parts.append(TextRun(found, self._at))
        # The parser has changed a tab, a line's end or an escaped bar in it.
        elif len(words := re.findall(r"[^\s|]+|.", content)) > 1:
            for word in words:
                if word.isspace():
                    self._parts.append(word)
                else:
                    self._place(word)

    def _skip_to(self, position: int) -> None:
        """Pass over syntax. Words that the parser left out are shown, since the user got them."""
        if _LETTER.search(skipped := self._text[self._at : position]):
            start = self._at + len(skipped) - len(skipped.lstrip("`~"))
            self._parts.append(TextRun(start, self._at + len(skipped.rstrip())))
        self._at = max(self._at, position)


def _parsed(text: str) -> ast.expr | None:
    """JSON, or what Python prints. It is parsed as one line of ASCII, so that offsets hold."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    line = re.sub(r"\\.", "xx", re.sub(r"\s", " ", text))
    try:
        found = ast.parse("(" + re.sub(r"[^ -~]", "x", line) + ")", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    whole = (found.end_col_offset or 0) - found.col_offset == len(text.strip())
    return found if whole and _is_data(found) else None


def _is_data(node: ast.expr) -> bool:
    if isinstance(node, ast.Dict):
        return bool(node.keys) and all(node.keys)
    return isinstance(node, ast.List | ast.Tuple) and bool(node.elts)


class _DataReader:
    def __init__(self, text: str, tree: ast.expr, columns: Sequence[str]) -> None:
        self.layout = Layout(text)
        self._parts, self._columns = self.layout.parts, columns
        self._parts.append('<div class="wide data" tabindex="0">')
        self._value(tree)
        self._parts.append("</div>")

    def _run(self, node: ast.expr) -> TextRun:
        start, end = node.col_offset - 1, (node.end_col_offset or 1) - 1
        quoted = isinstance(node, ast.Constant) and self.layout.text[start] in "'\""
        return TextRun(start + quoted, end - quoted, quoted)

    def _name(self, key: ast.expr | None) -> str:
        return self.layout.text[slice(*self._run(key)[:2])] if key else ""

    def _value(self, node: ast.expr) -> None:
        if not _is_data(node):
            self._parts.append(self._run(node))
        elif isinstance(node, ast.Dict):
            self._fields(node)
        elif isinstance(node, ast.List | ast.Tuple) and not self._rows(node.elts):
            for each in node.elts:
                self._parts.append('<div class="element">')
                self._value(each)
                self._parts.append("</div>")

    def _fields(self, node: ast.Dict) -> None:
        self._parts.append('<table class="fields">')
        first = None
        for key, value in zip(filter(None, node.keys), node.values, strict=True):
            self._parts += '<tr><th scope="row">', self._run(key), "</th>"
            cell = self._cell(value, self._name(key), first)
            first = first or cell
            self._parts.append("</tr>")
        self._parts.append("</table>")

    def _rows(self, nodes: Sequence[ast.expr]) -> bool:
        """Lay out records with the same keys, or rows of values. False for anything else."""
        records = [each for each in nodes if isinstance(each, ast.Dict) and _is_data(each)]
        rows = [each.values for each in records]
        heads = {tuple(map(self._name, each.keys)) for each in records}
        if not records:
            rows = [each.elts for each in nodes if isinstance(each, ast.List | ast.Tuple)]
            heads = {
                tuple(self._columns) if len(r) == len(self._columns) else ("",) * len(r)
                for r in rows
            }
        if len(rows) != len(nodes) or len(heads) != 1:
            return False
        # Documents, and records with much in them, read better one under the other.
        if any(len(self._name(v)) > _AROUND // 3 for row in rows for v in row):
            return False
        (head,) = heads
        self._parts.append("<table>")
        if any(head):
            self._parts.append(f"<tr>{''.join(f'<th>{escape(name)}</th>' for name in head)}</tr>")
        for row in rows:
            self._parts.append("<tr>")
            first = None
            for name, value in zip(head, row, strict=True):
                cell = self._cell(value, name, first)
                first = first or cell
            self._parts.append("</tr>")
        self._parts.append("</table>")
        return True

    def _cell(self, value: ast.expr, column: str, first: TableCell | None) -> TableCell | None:
        self._parts.append('<td dir="auto">' if not _is_data(value) else "<td>")
        self._value(value)
        self._parts.append("</td>")
        if _is_data(value):
            return None
        self.layout.cells.append(TableCell(*self._run(value)[:2], column, first))
        return self.layout.cells[-1]
