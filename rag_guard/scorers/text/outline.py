"""The outline of a markdown answer: which lines stand under which."""

from __future__ import annotations

import re

_BULLET = r"(?:[-*+•]|\d{1,3}[.)])[ \t]+"
_ITEM = re.compile(rf"([ \t]*)(?:{_BULLET})")
_HEADING = re.compile(r" {0,3}(#{1,6})[ \t]|\*\*[^*\n]{1,80}\*\*:?\s*$")
_BOLD_HEADING = 7
_ROW = 100

LINE_PREFIX = re.compile(rf"(?<![^\n])[ \t]*(?:> ?)*(?:#{{1,6}}[ \t]+|{_BULLET})?")
TABLE_RULE = re.compile(r"(?=[^|\n]*\|)(?=[^-\n]*-)[ \t|:-]+\s*$")


def depth(line: str) -> int:
    """Negative for headings, 0 for paragraphs, and growing with the indent of list items."""
    if heading := _HEADING.match(line):
        return (len(heading[1]) if heading[1] else _BOLD_HEADING) - 8
    if line.lstrip().startswith("|") or TABLE_RULE.match(line):
        return _ROW
    indent = len(line.expandtabs(4)) - len(line.expandtabs(4).lstrip())
    return indent + 1 if _ITEM.match(line) else indent


def opens_section(line: str, following: str) -> int | None:
    """If `line` introduces what follows, the depth above which lines belong to it."""
    level = depth(line)
    if TABLE_RULE.match(following) and "|" in line:
        return _ROW - 1
    if level < 0 or _ITEM.match(line) or line.rstrip(" \t\r*_").endswith((":", "：")):
        return level
    return None
