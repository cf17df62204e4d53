"""Keeps an unchecked answer out of a chat engine's memory."""

from __future__ import annotations

from typing import Any

from llama_index.core.llms import ChatMessage, MessageRole
from llama_index.core.memory import BaseMemory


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


def is_answer(message: ChatMessage) -> bool:
    """Whether the assistant speaks to the user here, as opposed to calling a tool."""
    calls = message.additional_kwargs.get("tool_calls") or any(
        block.block_type == "tool_call" for block in message.blocks
    )
    return message.role == MessageRole.ASSISTANT and not calls
