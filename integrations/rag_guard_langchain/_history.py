"""Recovers earlier turns that reach a prompt as plain text, or as a middleware's summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages

from rag_guard_langchain._request_log import RequestLog
from rag_guard_langchain._shapes import SOURCES, conversation_in, is_summary, messages_of

TranscriptTurn = tuple[str, str] | BaseMessage

_USER, _ASSISTANT = "(?:human|user)", "(?:ai|assistant)"
_FLAGS = re.IGNORECASE | re.MULTILINE
_SPEAKER = re.compile(rf"^(?:({_USER})|{_ASSISTANT}): ", _FLAGS)
# Where nothing tells the end of a turn, it is a paragraph, up to any other label.
_PARAGRAPH = r".++(?:\n(?![\w ]{1,30}:).++)*+"
_EXCHANGE = re.compile(rf"^{_USER}: ({_PARAGRAPH})\n+{_ASSISTANT}: ({_PARAGRAPH})(?=\s*\S)", _FLAGS)
_PRINTED = re.compile(r"AIMessage|'(?:ai|assistant)'")
_GAP = 40

_KEY = "rag_guard_summarized"
_MAX_CHARACTERS = 300_000
_MAX_MESSAGES = 500
_FIELDS = {"type", "content", "name", "tool_calls", "tool_call_id", "status"}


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


def keep_summarized(messages: Sequence[BaseMessage], log: RequestLog) -> None:
    """Put them into a new summary's metadata, which lasts as long as the thread has it."""
    for summary in filter(is_summary, messages):
        if _KEY in summary.response_metadata:
            continue
        kept = {message.id for message in messages if message.id}
        for _, given in reversed(log.inputs):
            earlier = messages_of(given)
            ids = {message.id for message in earlier}
            if summary.id not in ids and not kept.isdisjoint(ids):
                removed = without_summaries(
                    [message for message in earlier if message.id not in kept]
                )
                summary.response_metadata[_KEY] = list(_newest(removed))[::-1]
                break


def without_summaries(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """With each summary replaced by what it summarises, where that is known."""
    whole: list[BaseMessage] = []
    for message in messages:
        removed = message.response_metadata.get(_KEY)
        whole += convert_to_messages(removed) if removed else [message]
    return whole


def _newest(messages: list[BaseMessage]) -> Iterator[dict[str, Any]]:
    size = 0
    for count, message in enumerate(reversed(messages)):
        saved = message.model_dump(include=_FIELDS, exclude_none=True)
        if (sources := message.response_metadata.get(SOURCES)) is not None:
            saved["response_metadata"] = {SOURCES: sources}
        size += len(str(saved))
        if is_summary(message) or size > _MAX_CHARACTERS or count >= _MAX_MESSAGES:
            # The guard reads a summary without sources as evidence that it cannot see.
            gap = HumanMessage("", additional_kwargs={"lc_source": "summarization"})
            yield gap.model_dump(include={*_FIELDS, "additional_kwargs"}, exclude_none=True)
            return
        yield saved
