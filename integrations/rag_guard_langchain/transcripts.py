"""Takes the turns of a chat out of a prompt that has them as plain text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from langchain_core.messages import BaseMessage

from rag_guard_langchain.shapes import conversation_in

TranscriptTurn = tuple[str, str] | BaseMessage

_USER, _ASSISTANT = "(?:human|user)", "(?:ai|assistant)"
_FLAGS = re.IGNORECASE | re.MULTILINE
_SPEAKER = re.compile(rf"^(?:({_USER})|{_ASSISTANT}): ", _FLAGS)
# Where nothing tells the end of a turn, it is a paragraph, up to any other label.
_PARAGRAPH = r".++(?:\n(?![\w ]{1,30}:).++)*+"
_EXCHANGE = re.compile(rf"^{_USER}: ({_PARAGRAPH})\n+{_ASSISTANT}: ({_PARAGRAPH})(?=\s*\S)", _FLAGS)
_PRINTED = re.compile(r"AIMessage|'(?:ai|assistant)'")
_GAP = 40


def split_transcript(
    text: str, values: Iterable[Any], sources: Sequence[str]
) -> tuple[str, list[TranscriptTurn]]:
    """`text` without its earlier turns, and those turns.

    `values` are what the prompt may have been made of. A transcript that is one of `sources`,
    or holds one, was retrieved and stays.
    """
    found: list[TranscriptTurn] = []

    def retrieved(part: str) -> bool:
        return any(part in each or (each in part and _SPEAKER.search(each)) for each in sources)

    for value in values:
        if isinstance(value, str):
            turns = _turns_of(value.strip())
            if turns and value.strip() in text and not retrieved(value.strip()):
                text, found = text.replace(value.strip(), "\n"), found + turns
        elif any(message.type == "ai" for message in conversation_in(value)):
            messages = conversation_in(value)
            if _PRINTED.search(text) and str(value) in text:
                text, found = text.replace(str(value), "\n"), [*found, *messages]
            elif (rest := _cut(text, messages)) != text:
                text, found = rest, [*found, *(m for m in messages if m.type in ("human", "ai"))]

    def take(exchange: re.Match[str]) -> str:
        if retrieved(exchange[1]):
            return exchange[0]
        found.extend([("user", exchange[1]), ("assistant", exchange[2])])
        return ""

    return _EXCHANGE.sub(take, text), found


def _turns_of(text: str) -> list[TranscriptTurn]:
    """The turns of a text that is a transcript from its first word."""
    if not _SPEAKER.match(text):
        return []
    _, *parts = _SPEAKER.split(text)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    turns = [("user" if user else "assistant", said.strip()) for user, said in pairs]
    return [*turns] if any(role == "assistant" for role, _ in turns) else []


def _cut(text: str, messages: list[BaseMessage]) -> str:
    """Only a reply right after its question is cut: a document may have the same words."""
    turns = [(m.type, said) for m in messages if m.type != "tool" and (said := m.text.strip())]
    for (role, asked), (next_role, replied) in pairwise(turns):
        start = text.find(asked) if (role, next_role) == ("human", "ai") else -1
        while start >= 0:
            end = start + len(asked)
            if (at := text.find(replied, end, end + _GAP + len(replied))) >= 0:
                line = text.rfind("\n", 0, start) + 1
                # With the speaker's label, whatever the application calls them.
                start = line if start - line <= _GAP else start
                text = text[:start] + text[at + len(replied) :]
                break
            start = text.find(asked, end)
    return text
