"""Writing a text's characters in one way, whichever way they were encoded."""

from __future__ import annotations

import html
import re
import unicodedata
from bisect import bisect_left, bisect_right
from html.entities import html5

_ESCAPE = r"\\u(?:[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?![dD][89a-fA-F])\w{4})".replace(
    r"\w", "[0-9a-fA-F]"
)
_ENCODED = re.compile(rf"{_ESCAPE}|&(?:[A-Za-z]{{2,8}}\d?\d?|#\d{{2,6}}|#[xX][0-9a-fA-F]{{2,5}});")
# Ligatures, and what is written only to steer line breaks.
_TYPESET = re.compile("[\ufb00-\ufb06\u00ad\u2060\ufeff]")
# How Python prints the values of a row or a dictionary.
_PRINTED = re.compile(
    r"(?:^|(?<=[(\[=])|(?<=[,:] ))(?:(?:Decimal|Timestamp|UUID|np\.[a-z]+\d\d)"
    r"\((?P<plain>'?[\w.: +-]{1,40}'?)\)"
    r"|datetime\.(?P<type>date|datetime|time)\((?P<parts>\d{1,4}(?:, \d{1,6}){1,6})"
    r"(?:, tzinfo=(?:[^()]|\((?:[^()]|\([^()]{0,60}\)){0,60}\)){1,80})?\))"
)
_DURATION = re.compile(
    r"""(?<=["'])PT(?=\d)(?:(\d{1,3})H)?(?:(\d{1,4})M)?(?:(\d{1,6})S)?(?=["'])"""
)
_MAY_BE_PRINTED = ("Decimal(", "datetime.", "Timestamp(", "UUID(", "np.")
# A plain quotation mark would end the string of JSON that holds it.
_INSIDE_STRINGS = str.maketrans({'"': "”", "'": "’"})
_CLUSTER = re.compile("[\x00-\x7f]?[^\x00-\x7f]+")
_MOST_MARKS = 8


class Decoded:
    """A text as it reads, and the way back to the offsets of the original.

    JSON's `\\u00e9`, HTML's `&eacute;` and an `e` with a combining accent are all `é`, and the
    ligature `ﬁ` is two letters. Python's `datetime.date(2025, 1, 31)` is `2025-01-31`, and
    the ISO duration `"PT1H12M"` is `"1 h 12 min"`.
    """

    def __init__(self, original: str) -> None:
        self.text = original
        self._steps: list[tuple[list[int], list[int], list[tuple[int, int]]]] = []
        if "\\u" in original or "&" in original:
            self._replace([(*m.span(), _unescaped(m[0])) for m in _ENCODED.finditer(original)])
        if "(" in original and any(mark in original for mark in _MAY_BE_PRINTED):
            self._replace([(*m.span(), _value(m)) for m in _PRINTED.finditer(self.text)])
        if "PT" in original:
            self._replace([(*m.span(), _duration(m)) for m in _DURATION.finditer(self.text)])
        if not self.text.isascii():
            self._replace([(*m.span(), _letters(m[0])) for m in _TYPESET.finditer(self.text)])
            self._replace(_compositions(self.text))

    def original(self, start: int, end: int) -> tuple[int, int]:
        """The offsets in the original of `text[start:end]`."""
        for starts, ends, spans in reversed(self._steps):
            if (at := bisect_right(starts, start) - 1) >= 0:
                start = spans[at][0] if start < ends[at] else spans[at][1] + start - ends[at]
            if (at := bisect_left(starts, end) - 1) >= 0:
                end = spans[at][1] + max(0, end - ends[at])
        return start, max(start, end)

    def _replace(self, changes: list[tuple[int, int, str]]) -> None:
        parts: list[str] = []
        starts, ends, position, length = [], [], 0, 0
        for start, end, new in changes:
            parts += self.text[position:start], new
            starts.append(length + start - position)
            position, length = end, starts[-1] + len(new)
            ends.append(length)
        if changes:
            self.text = "".join(parts) + self.text[position:]
            self._steps.append((starts, ends, [change[:2] for change in changes]))


def _unescaped(written: str) -> str:
    if written[0] == "\\":
        read = bytes.fromhex(written.replace("\\u", "")).decode("utf-16-be")
    else:
        read = html.unescape(written) if written[1] == "#" else html5.get(written[1:], written)
    return read.translate(_INSIDE_STRINGS)


def _value(printed: re.Match[str]) -> str:
    if printed["plain"]:
        return printed["plain"]
    parts = [part.zfill(2) for part in printed["parts"].split(", ")]
    if printed["type"] == "time":
        return f"'{':'.join([*parts, '00'][:3])}'"
    date, time = "-".join(parts[:3]), ":".join(parts[3:6])
    return f"'{date}T{time}'" if time else date


def _duration(iso: re.Match[str]) -> str:
    parts = zip(iso.groups(), ("h", "min", "sec"), strict=True)
    return " ".join(f"{amount} {unit}" for amount, unit in parts if amount)


def _letters(typeset: str) -> str:
    return unicodedata.normalize("NFKC", typeset) if typeset.isalpha() else ""


def _compositions(text: str) -> list[tuple[int, int, str]]:
    """Each letter with its marks, or Korean syllable in parts, that is not in the form NFC."""
    changes = []
    for run in () if unicodedata.is_normalized("NFC", text) else _CLUSTER.finditer(text):
        start = run.start()
        for end in range(start + 1, run.end() + 1):
            if end < run.end() and end - start <= _MOST_MARKS and _attaches(text[end]):
                continue
            if (composed := unicodedata.normalize("NFC", text[start:end])) != text[start:end]:
                changes.append((start, end, composed))
            start = end
    return changes


def _attaches(character: str) -> bool:
    return unicodedata.category(character)[0] == "M" or "\u1160" <= character <= "\u11ff"
