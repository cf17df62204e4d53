"""Finds what a model wrote in the text of a later prompt or of a tool's result."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from langchain_core.messages import BaseMessage

from rag_guard_langchain.trail import ModelCall, fields_of

_SHORT, _LONG = 20, 60
_SENTENCE_ENDS = (".", "!", "?", "。")
_OPENS = re.compile(r"""(?:^|[:=>\]"'*-]|\\n)[ \t]*\Z""", re.MULTILINE)
_CLOSES = re.compile(r"""\.?[ \t\r]*(?:$|["'<]|\\n)""", re.MULTILINE)


def pieces_of(call: ModelCall) -> list[str]:
    """The parts of a reply that a parser may have passed on."""
    structured = fields_of(call.reply)
    whole = [str(structured), json.dumps(structured, default=str)] if structured else []
    return pieces([call.text, *whole, structured])


def pieces(value: Any) -> list[str]:
    """Each text in `value` and each of its lines, escaped too, with the longest first."""
    texts = {part.strip() for text in _texts(value) for part in (text, *text.splitlines())}
    found = {form for text in texts if any(map(str.isalnum, text)) for form in forms(text)}
    return sorted(found, key=len, reverse=True)


def forms(text: str) -> Iterator[str]:
    """As it is, and as it looks in a printed list or in JSON."""
    yield text
    yield repr(text)[1:-1]
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]


def without(text: str, written: Iterable[str]) -> str:
    """`text` with a line break in place of each of these pieces."""
    for piece in written:
        at = text.find(piece)
        while at >= 0:
            if _is_quoted(text, at, piece):
                text = f"{text[:at]}\n{text[at + len(piece) :]}"
            at = text.find(piece, at + 1)
    return text


def with_text(message: BaseMessage, change: Callable[[str], str]) -> BaseMessage:
    def block(each: Any) -> Any:
        if isinstance(each, str):
            return change(each)
        return {**each, "text": change(each["text"])} if isinstance(each.get("text"), str) else each

    old = message.content
    new = change(old) if isinstance(old, str) else [block(each) for each in old]
    return message if new == old else message.model_copy(update={"content": new})


def _is_quoted(text: str, at: int, piece: str) -> bool:
    """A query or a grader's "yes" is in many a document by chance, so it must stand apart."""
    end = at + len(piece)
    if len(piece) >= _LONG or (len(piece) >= _SHORT and piece.endswith(_SENTENCE_ENDS)):
        return True
    if len(piece) < _SHORT and not (re.search(r"\d", piece) and not piece.isdigit()):
        return text[max(at - 1, 0) : at] in "\n" and text[end : end + 1] in "\n"
    return bool(_OPENS.search(text, max(at - _SHORT, 0), at) and _CLOSES.match(text, end))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(part)
