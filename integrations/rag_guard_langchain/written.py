"""Finds what a model wrote in the text of a later prompt or of a tool's result."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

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


def without_notes(messages: Sequence[Any]) -> Iterator[Any]:
    """A tool's result loses the prose that the model gave to another call, as a note or a file.

    The guard itself finds where a result repeats the arguments of its own call.
    """
    given: dict[str | None, list[str]] = {}
    notes: list[str] = []
    sources: list[str] = []
    for message in messages:
        if isinstance(message, AIMessage):
            for call in message.tool_calls:
                given[call["id"]] = prose = list(filter(_is_prose, pieces(call["args"])))
                notes += (p for p in prose if not any(p in source for source in sources))
        elif isinstance(message, BaseMessage):
            if isinstance(message, ToolMessage):
                others = [n for n in notes if n not in given.get(message.tool_call_id, ())]
                message = with_text(message, partial(without, written=others))
            sources.append(message.text)
        yield message


def _is_prose(text: str) -> bool:
    """A name, an address or a link that a tool has saved is a fact of the record from then on."""
    words = text.split()
    plain = sum(word.isalpha() and word.islower() for word in words)
    return (len(words) > 3 and plain > 1) or text.endswith("。")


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
