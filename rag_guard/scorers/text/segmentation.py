"""Cutting text into blocks and sentences, in any script and with markdown understood.

A boundary depends only on the text before it and the first words after it, so the
boundaries of a stream do not move as it grows.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rag_guard.scorers.text.lexicon import common
from rag_guard.scorers.text.markup import CITATION
from rag_guard.types.assessment import Span

BlockKind = Literal["prose", "item", "heading", "row", "code"]

_LONGEST = 800
_LINE = re.compile(r"\S[^\n\r]*")
_FENCE = re.compile(r"`{3,}(?=[^`]*$)|~{3,}")
_HEADING = re.compile(r"#{1,6}\s|\*\*[^*.!?。]{1,80}\*\*:?$")
BULLET = re.compile(
    r"(?:> ?){0,3}(?:[-*+–]\s{1,4}(?:\[[ xX]\] )?|[•‣◦▪●・]\s{0,4}"
    r"|(?:\*\*)?(?:\d{1,3}[.)](?:\*\*)?\s{1,4}|\d{1,2}[、．）](?!\d)|\(\d{1,2}\) |[a-z]\) ))"
)
_CLOSERS = r"""["'”’»“)\]）」』*_]{0,4}"""
_END = re.compile(
    rf"(?=[`.!?…。！？｡।॥؟۔։።။])(?:`[^`\n]{{1,200}}`"
    rf"|(?P<stop>[.!?…]{{1,6}}|(?P<wide>[。！？｡।॥؟۔։።။]{{1,6}}))"
    rf"{_CLOSERS}(?: ?(?:{CITATION})){{0,12}}(?P<gap>\s*))"
)
_LAST_WORD = re.compile(r"(?:(\w+) )?([\w.]*)$")
_NEXT_WORD = re.compile(r"\w*")
_DAY_AND_MONTH = re.compile(r"\d\d?\.\d\d?(?:\.\d{4})?")
_SPACED_DATE = re.compile(r"(?<![\d.])(?:\d{4}\. \d\d?\. \d\d?|\d\d?\. \d\d?\. \d{4})(?!\d)")
_GLUED = re.compile(r"(?<=[a-z)]{2}\.)[A-Z][a-z]+[ ,]")


class Block(NamedTuple):
    """A paragraph, list item, heading, table row or fenced code block."""

    kind: BlockKind
    start: int
    end: int
    indent: int


def sentences(text: str) -> list[Span]:
    """The sentences, list items, table rows, headings and code blocks of `text`, in order."""
    return [span for block in blocks(text) for span in split_block(text, block)]


def blocks(text: str) -> list[Block]:
    """The blocks of `text`. Lines that were wrapped in mid-sentence are joined."""
    found: list[Block] = []
    fence = ""
    for match in _LINE.finditer(text):
        line = match[0].rstrip()
        start, end = match.start(), match.start() + len(line)
        if fence or (found and _continues(text, found[-1], line, start)):
            found[-1] = found[-1]._replace(end=end)
            if line.startswith(fence) and not line.strip(fence[:1]):
                fence = ""
            continue
        lead = text[max(0, start - 16) : start]
        indent = len(lead) - len(lead.rstrip(" \t"))
        if opening := _FENCE.match(line):
            fence = opening[0]
        found.append(Block("code" if fence else _kind(line), start, end, indent))
    return found


def rows(text: str) -> list[Block]:
    """Each line of `text` as the row of a table."""
    return [Block("row", *match.span(), 0) for match in _LINE.finditer(text)]


def pieces(text: str, start: int, end: int) -> Iterator[Span]:
    """`text[start:end]`, cut at spaces if it is longer than any real sentence."""
    while end - start > _LONGEST:
        cut = text.rfind(" ", start + _LONGEST // 2, start + _LONGEST) + 1 or start + _LONGEST
        yield Span(start, cut)
        start = cut
    yield Span(start, end)


def split_block(text: str, block: Block) -> Iterator[Span]:
    """The sentences of a paragraph or list item; any other block is one span."""
    start = block.start
    if block.kind in ("prose", "item"):
        bullet = BULLET.match(text, start, block.end)
        for match in _END.finditer(text, bullet.end() if bullet else start, block.end):
            if match["stop"] and match.end() < block.end and _ends_sentence(text, start, match):
                yield Span(start, match.start("gap"))
                start = match.end()
    yield Span(start, block.end)


def _kind(line: str) -> BlockKind:
    if _HEADING.match(line):
        return "heading"
    if BULLET.match(line):
        return "item"
    return "row" if line[0] == "|" or line.count(" | ") > 1 else "prose"


def _continues(text: str, block: Block, line: str, start: int) -> bool:
    if block.kind not in ("prose", "item") or text.count("\n", block.end, start) != 1:
        return False
    if line[0] == "[" and re.fullmatch(rf"(?: ?(?:{CITATION})){{1,12}}", line):
        return True
    last = text[block.end - 1]
    is_field = ":" in line.partition(" ")[0] or "=" in line[:30]
    wrapped = line[0].islower() and (last.isalnum() or last == ",")
    return wrapped and not is_field and not BULLET.match(line)


def _ends_sentence(text: str, start: int, match: re.Match[str]) -> bool:
    if match["wide"]:
        return True
    following = text[match.end()]
    if not match["gap"]:
        # Scraped pages often lose the space between sentences.
        glued = (
            _GLUED.match(text, match.end()) and text[match.start() - 3 : match.start()].isalpha()
        )
        return bool(glued) or (match["stop"] in "!?" and following >= "\u3040")
    if match["stop"] != ".":
        return not following.islower()
    ending = text[max(start, match.start() - 6) : match.start()]
    if len(ending) == 6 and ending.isalpha() and ending.lower() not in common("abbreviations"):
        return True
    tail = text[max(start, match.start() - 24) : match.start()]
    last = _LAST_WORD.search(" ".join(tail.split(" ")[-2:]))
    before, word = (last[1] or "", last[2]) if last else ("", "")
    if match.start("gap") > match.end("stop"):
        return not following.islower()
    if following.isdigit() and _in_spaced_date(text, match.start()):
        return False
    if _DAY_AND_MONTH.fullmatch(word):
        return not following.islower()
    if word.isdigit():
        return not following.islower() and not _is_ordinal(text, before, word, match.end())
    if word.lower() in common("abbreviations") or (word.lower() == "no" and following.isdigit()):
        return False
    if word.lower() in ("a.m", "p.m"):
        after = _NEXT_WORD.match(text, match.end(), match.end() + 20)
        zones = common("time_zones") | common("zones_after_time")
        return following.isupper() and not (after and after[0] in zones)
    if word.isalpha() and len(word) == 1:
        return before[:1].isdigit() and following.isupper()
    if "." in word and all(len(part) == 1 and part.isalpha() for part in word.split(".")):
        return False
    return not following.islower() or len(word) > 4


def _in_spaced_date(text: str, stop: int) -> bool:
    """Whether a full stop is inside "2026. 6. 30" or "30. 6. 2026"."""
    dates = _SPACED_DATE.finditer(text, max(0, stop - 10), stop + 12)
    return any(date.start() < stop < date.end() for date in dates)


def _is_ordinal(text: str, before: str, digits: str, position: int) -> bool:
    """Whether a number with a full stop counts something, as in "am 3. Mai"."""
    after = _NEXT_WORD.match(text, position, position + 20)
    leaders, months = common("ordinal_leaders"), common("ordinal_months")
    return len(digits) <= 2 and (before.lower() in leaders or bool(after and after[0] in months))
