"""Finds where a tool's result only repeats the arguments that the model gave it.

Words are compared, so case, spacing and escapes do not matter. The text is read once.
"""

from __future__ import annotations

import html
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_LETTER = re.compile(r"\w")
_ESCAPE = re.compile(
    r"""\\{1,4}(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|([nrt])|(["'/]))"""
    r"|&(?:amp|quot|apos|lt|gt|#x?[0-9a-fA-F]{2,4});"
)
_PAGING = re.compile(r"(?i)limit|offset|page|(top_?)?[kn]|(max|num|per|page)_?(results|size|page)")
_SEARCHING = re.compile(r"(?i)search|retriev|look_?up|find|quer|keyword|question|topic|^q$|^term")
_ABOUT_A_SEARCH = re.compile(
    r"(?i)\b(?:quer|search|results?\b|match|found\b|find\b|nothing\b|hits\b|suche|ergebnis|treffer"
    r"|recherch|résultat|b[uú]s[cq]|resultad|risultat|запрос|результат)|搜索|查询|找到|検索|검색"
)
_QUOTE = "\"'`“”‘’«»„「」"
# What stands between a value and the word before it, or the word after it.
_OPENS = re.compile(rf"[:：=|>\[(]|\W[{_QUOTE}]|[\"“«„「]")
_CLOSES = re.compile(rf"[\n|<\])}}]|[{_QUOTE}]\W|[\"”»」]|,[\s'\"]*[\"']")
_GOES_ON = re.compile(r"[ .:/-]\w")
_FIELD = re.compile(r"""(\w+)["']?\s*[:=]\s*\[?["']\W*\Z""")
_INTRODUCES = re.compile(r"(?i)\b(?:for|matching|about|on|für|pour|para|per|запросу)\W+\Z")
_CONTENT_KEY = re.compile(r"(?i)title|name|heading|text|content|body|snippet|answer|question")
_CUT_SHORT = re.compile(r"\W{0,3}\w{0,30} ?(?:\.\.\.|…)")
_RUNS_IN, _RUNS_ON = re.compile(r"[^\W\d],? *\Z"), re.compile(r" *[^\W\d]")
_AROUND = 60
_LONG_TEXT, _FEW_OPENINGS = 2_000, 50
_LONG_NOTE = 60  # In characters.
_PHRASE, _SENTENCE = 3, 6  # In words.


class Echo(NamedTuple):
    """A span of a tool's result that repeats an argument."""

    start: int
    end: int


@dataclass(slots=True)
class _Node:
    """Of a tree in which each argument is a path of words."""

    next: dict[str, _Node] = field(default_factory=dict)
    key: str | None = None
    """The name of the argument that ends here."""


def find_echoes(text: str, tool: str, arguments: str) -> tuple[Echo, ...]:
    root = _Node()
    _grow(root, _values(arguments))
    if not root.next:
        return ()
    plain, place = _unescaped(text)
    found = []
    for start, end, words, key in _occurrences(plain, root):
        search = bool(_SEARCHING.search(tool) or _SEARCHING.search(key))
        if (_repeats_query if search else _repeats_value)(plain, start, end, words, key):
            found.append(Echo(place(start), place(end)))
    return tuple(found)


def is_free_text(echo: str) -> bool:
    """Whether it may state something. An id, a number or a short name only says which record."""
    plain = _unescaped(echo)[0]
    words = plain.split()
    if len(re.findall(f"[{_UNSPACED}]", plain)) > 4:
        return True
    lower = any(word[0].isalpha() and word == word.lower() for word in words)
    return len(words) > 4 or (len(words) > 1 and lower)


class Notes:
    """The prose that a model has given to its calls, which another call may read back."""

    def __init__(self) -> None:
        self._root = _Node()

    def add(self, tool: str, arguments: str, sources: Sequence[str]) -> bool:
        """Whether there was any. What the model copied from `sources` is not its own."""
        own = [
            ("query" if _SEARCHING.search(tool) else key, value)
            for key, value in _values(arguments)
            if _is_prose(value) and not any(value.strip() in source for source in sources)
        ]
        _grow(self._root, own)
        return bool(own)

    def find(self, text: str) -> Iterator[Echo]:
        plain, place = _unescaped(text)
        for start, end, words, key in _occurrences(plain, self._root):
            query = _SEARCHING.search(key)
            if (
                _repeats_query(plain, start, end, words, key)
                if query
                else _apart(plain, start, end)
            ):
                yield Echo(place(start), place(end))


def _is_prose(text: str) -> bool:
    """A name, an address or a link that a tool has saved is a fact of the record from then on."""
    words = text.split()
    plain = sum(word.rstrip(".,:;!?").isalpha() and word.islower() for word in words)
    return (len(words) > 3 and plain > 1) or text.rstrip().endswith("。")


def _apart(text: str, start: int, end: int) -> bool:
    """A few words may be part of a document's sentence by chance."""
    inside = _RUNS_IN.search(text, max(start - _AROUND, 0), start) or _RUNS_ON.match(text, end)
    return not inside or end - start >= _LONG_NOTE


def _grow(root: _Node, values: Iterable[tuple[str, str]]) -> None:
    for key, value in values:
        node = root
        for word in _WORD.findall(_unescaped(value)[0]):
            node = node.next.setdefault(word.casefold(), _Node())
        node.key = key


def _values(arguments: str) -> Iterator[tuple[str, str]]:
    try:
        waiting: list[tuple[str, Any]] = [("", json.loads(arguments))]
    except (ValueError, RecursionError):
        waiting = [("", arguments)]
    while waiting:
        key, value = waiting.pop()
        if isinstance(value, dict):
            waiting.extend(value.items())
        elif isinstance(value, list):
            waiting.extend((key, each) for each in value)
        elif isinstance(value, str):
            # A tool may number the lines of a note, or show only some.
            yield from ((key, part) for part in {value, *value.splitlines()})
        elif type(value) in (int, float) and not _PAGING.fullmatch(key):
            whole = str(value).removesuffix(".0")
            forms = (whole, f"{whole}0") if "." in whole else (whole, f"{whole}.0", f"{whole}.00")
            yield from ((key, form) for form in forms)


def _unescaped(text: str) -> tuple[str, Callable[[int], int]]:
    """`text` as it reads, and what maps an offset in that back to `text`."""
    places: list[int] = []
    shifts = [0]

    def read(escape: re.Match[str]) -> str:
        code = escape[1] or escape[2]
        sign = chr(int(code, 16)) if code else "\n" if escape[3] else escape[4]
        places.append(escape.start() - shifts[-1])
        shifts.append(shifts[-1] + len(escape[0]) - 1)
        return sign or html.unescape(escape[0])[:1] or " "

    plain = _ESCAPE.sub(read, text) if "\\" in text or "&" in text else text
    return plain, lambda at: at + shifts[bisect_left(places, at)]


def _occurrences(text: str, root: _Node) -> Iterator[tuple[int, int, int, str]]:
    """Start, end, number of words and name of each argument in `text`. It never steps back."""
    node, start, end, depth = root, 0, 0, 0
    longest = None
    # The last word ends a match that is under way.
    for word in _words(text + " _", root, lambda: depth > 0):  # noqa: B023
        folded = word[0].casefold() if word.start() < len(text) else ""
        if depth and folded not in node.next:
            if node.key is None and depth >= _PHRASE and _CUT_SHORT.match(text, end):
                longest = start, end, _SENTENCE, ""
            if longest:
                yield longest
            node, depth, longest = root, 0, None
        if following := node.next.get(folded):
            start = start if depth else word.start()
            node, end, depth = following, word.end(), depth + 1
            if node.key is not None:
                longest = start, end, depth, node.key


def _words(text: str, root: _Node, matching: Callable[[], bool]) -> Iterator[re.Match[str]]:
    """The words of `text`. Between matches, a long one is skipped to the next that may open one."""
    folded = text.casefold()
    if len(text) < _LONG_TEXT or len(root.next) > _FEW_OPENINGS or len(folded) != len(text):
        yield from _WORD.finditer(text)
        return
    position, openings = 0, re.compile("|".join(map(re.escape, root.next)))
    while True:
        if not matching():
            if not (opening := openings.search(folded, position)):
                return
            position = opening.start()
            if position and (around := _WORD.match(text, position - 1)) and around.end() > position:
                position = around.end()  # It is inside another word.
                continue
        if not (word := _WORD.search(text, position)):
            return
        yield word
        position = word.end()


def _surroundings(text: str, start: int, end: int) -> tuple[str, str, str, str]:
    """The line before and after a span, and of those the signs up to the nearest word."""
    before = text[max(start - _AROUND, 0) : start].rpartition("\n")[2]
    after = (text[end : end + _AROUND] + "\n" * (end + _AROUND > len(text))).partition("\n")
    rest = after[0] + after[1]
    left, right = _LETTER.split(before[::-1], 1)[0], _LETTER.split(rest, 1)[0]
    return before, rest, left[::-1], right


def _repeats_value(text: str, start: int, end: int, words: int, key: str) -> bool:
    if words >= _SENTENCE and end - start > 2 * _SENTENCE:
        return True
    if _GOES_ON.match(text, end):
        return False
    before, _, left, right = _surroundings(text, start, end)
    if end - start == 1 and not (key and key.casefold() in before[-len(key) - 5 :].casefold()):
        return False  # One digit is in many a record by chance.
    if words < _PHRASE and re.match(r"""["']\s*:""", right):
        return False  # The name of a field that was asked for.
    closed = _CLOSES.search(right) or ("=" in left and right.startswith(", "))
    return bool(closed and (words >= _PHRASE or _OPENS.search(left)))


def _repeats_query(text: str, start: int, end: int, words: int, key: str) -> bool:
    """Documents hold the words that found them, so here the place must show an echo."""
    before, after, left, right = _surroundings(text, start, end)
    closed = _CLOSES.search(right)
    if closed and (named := _FIELD.search(before)) and re.search("[\"']", right):
        return named[1] == key or not _CONTENT_KEY.search(named[1])
    if not (closed or re.match(r"[.?!:]\s", right)):
        return False
    if _OPENS.search(left):
        return bool(_ABOUT_A_SEARCH.search(before) or _ABOUT_A_SEARCH.search(after))
    return bool(_INTRODUCES.search(before) and _ABOUT_A_SEARCH.search(re.split("[:.]", before)[-1]))
