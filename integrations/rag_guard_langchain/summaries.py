"""Lets the messages that `SummarizationMiddleware` removed stand in for its summary."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages

from rag_guard_langchain.shapes import SOURCES, is_summary, messages_of
from rag_guard_langchain.trail import RequestLog

_KEY = "rag_guard_summarized"
_MAX_CHARACTERS = 300_000
_MAX_MESSAGES = 500
_FIELDS = {"type", "content", "name", "tool_calls", "tool_call_id", "status"}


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
