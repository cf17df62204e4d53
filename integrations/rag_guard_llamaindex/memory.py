"""Keeps an unchecked answer out of a memory, and a model's recollections out of the evidence."""

from __future__ import annotations

import re
from typing import Any

from llama_index.core.llms import ChatMessage, MessageRole
from llama_index.core.memory import (
    BaseMemory,
    ChatSummaryMemoryBuffer,
    Memory,
    SimpleComposableMemory,
)
from llama_index.core.memory.simple_composable_memory import (
    DEFAULT_INTRO_HISTORY_MESSAGE,
    DEFAULT_OUTRO_HISTORY_MESSAGE,
)
from llama_index.core.memory.types import BaseChatStoreMemory

_STORED = (BaseChatStoreMemory, ChatSummaryMemoryBuffer)
_BLOCKS = re.compile(r"<memory>.*</memory>", re.DOTALL)
# Facts that a model extracted, and earlier turns that a vector store found.
_RECOLLECTION = re.compile(r"<(fact|message)\b.*?(?:</\1>|\Z)", re.DOTALL)
_EMPTY_TAGS = re.compile(r"<([^<>\n]+)>\s*</\1>")


class HeldMemory:
    """Stands in for the memory during one turn, and passes on everything but the answer.

    Mending afterwards would not do: a memory may embed, summarise or share a message at once.
    """

    def __init__(self, memory: BaseMemory, history: list[ChatMessage]) -> None:
        self._memory, self._history = memory, history
        self.answer: ChatMessage | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._memory, name)

    def put(self, message: ChatMessage) -> None:
        if not self._holds(message):
            self._memory.put(message)

    async def aput(self, message: ChatMessage) -> None:
        if not self._holds(message):
            await self._memory.aput(message)

    def put_messages(self, messages: list[ChatMessage]) -> None:
        for message in messages:
            self.put(message)

    async def aput_messages(self, messages: list[ChatMessage]) -> None:
        for message in messages:
            await self.aput(message)

    def set(self, messages: list[ChatMessage]) -> None:
        self._memory.set(self._without_answer(messages))

    async def aset(self, messages: list[ChatMessage]) -> None:
        await self._memory.aset(self._without_answer(messages))

    def _without_answer(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        new = messages and messages[-1] not in self._history
        return messages[:-1] if new and self._holds(messages[-1]) else messages

    def _holds(self, message: ChatMessage) -> bool:
        if is_answer(message):
            self.answer = message
        return self.answer is message


def without_recollections(text: str) -> str:
    """`text` less what a memory put there about earlier turns. Static blocks stay."""
    before, found, rest = text.partition(DEFAULT_INTRO_HISTORY_MESSAGE)
    if found:
        text = before + rest.rpartition(DEFAULT_OUTRO_HISTORY_MESSAGE)[2]
    if "</memory>" not in text:
        return text
    return _BLOCKS.sub(_without_recollections, text)


def _without_recollections(blocks: re.Match[str]) -> str:
    kept, count = _RECOLLECTION.subn("", blocks[0])
    return _EMPTY_TAGS.sub("", _EMPTY_TAGS.sub("", kept)) if count else kept


def turn_start(messages: list[ChatMessage]) -> int:
    """The index after the user's last message."""
    return max((i + 1 for i, m in enumerate(messages) if m.role == MessageRole.USER), default=0)


async def replace_turn(memory: BaseMemory, served: list[ChatMessage]) -> None:
    """Put `served` in place of all that follows the user's last message.

    `set` is a last resort: stores clear the history and then write it, and may fail in between.
    """
    if isinstance(memory, SimpleComposableMemory):
        # Each part took the turn. One that is a vector store cannot give it back.
        others = (m for m in memory.secondary_memory_sources if isinstance(m, (Memory, *_STORED)))
        for part in (memory.primary_memory, *others):
            await replace_turn(part, served)
        return
    if isinstance(memory, Memory):
        # This store can delete only from the start, so the copy is written first.
        store, key = memory.sql_store, memory.session_id
        messages = await store.get_messages(key)
        if kept := [*messages[: turn_start(messages)], *served]:
            await store.add_messages(key, kept)
        await store.delete_oldest_messages(key, len(messages))
        return
    messages = list(await memory.aget_all())
    if isinstance(memory, _STORED):
        for _ in messages[turn_start(messages) :]:
            await memory.chat_store.adelete_last_message(memory.chat_store_key)
        await memory.aput_messages(served)
    else:
        await memory.aset([*messages[: turn_start(messages)], *served])


def is_answer(message: ChatMessage) -> bool:
    """Whether the assistant speaks to the user here, as opposed to calling a tool."""
    calls = message.additional_kwargs.get("tool_calls") or any(
        block.block_type == "tool_call" for block in message.blocks
    )
    return message.role == MessageRole.ASSISTANT and not calls
