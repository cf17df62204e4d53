"""Finds what a model wrote in the text of a later prompt or of a tool's result."""

from __future__ import annotations

import re
from collections.abc import Iterable

_SHORT, _LONG = 20, 60
_SENTENCE_ENDS = (".", "!", "?", "。")
_OPENS = re.compile(r"""(?:^|[:=>\]"'*-]|\\n)[ \t]*\Z""", re.MULTILINE)
_CLOSES = re.compile(r"""\.?[ \t\r]*(?:$|["'<]|\\n)""", re.MULTILINE)


def without_quoted(text: str, pieces: Iterable[str]) -> str:
    """`text` with a line break in place of each of these pieces."""
    for piece in pieces:
        at = text.find(piece)
        while at >= 0:
            if _is_quoted(text, at, piece):
                text = f"{text[:at]}\n{text[at + len(piece) :]}"
            at = text.find(piece, at + 1)
    return text


def _is_quoted(text: str, at: int, piece: str) -> bool:
    """A query or a grader's "yes" is in many a document by chance, so it must stand apart."""
    end = at + len(piece)
    if len(piece) >= _LONG or (len(piece) >= _SHORT and piece.endswith(_SENTENCE_ENDS)):
        return True
    if len(piece) < _SHORT and not (re.search(r"\d", piece) and not piece.isdigit()):
        return text[max(at - 1, 0) : at] in "\n" and text[end : end + 1] in "\n"
    return bool(_OPENS.search(text, max(at - _SHORT, 0), at) and _CLOSES.match(text, end))
