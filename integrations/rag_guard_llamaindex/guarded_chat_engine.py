"""A chat engine that serves, and remembers, only what the guard allows."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, Unpack

from llama_index.core.chat_engine.types import BaseChatEngine, StreamingAgentChatResponse
from llama_index.core.llms import ChatMessage, ChatResponse, MessageRole, TextBlock
from llama_index.core.memory import BaseMemory

from rag_guard import AsyncGuardedStream, CheckOptions, Guard, GuardedStream, Verdict
from rag_guard_llamaindex import _compat
from rag_guard_llamaindex._check import EngineCheck, EngineSetup, FindContexts
from rag_guard_llamaindex._engine_log import install
from rag_guard_llamaindex._responses import KEY, RESPONSES, for_metadata, real_nodes, safe_outputs

ChatHistory = list[ChatMessage] | None


class GuardedChatEngine(BaseChatEngine):
    """Checks each answer of `engine`. The verdict is in `response.metadata["rag_guard"]`.

    The memory gets the text that the user got. The options are those of `GuardedQueryEngine`.

    The model runs while a stream is read, so one that nobody reads adds no answer to the memory. A
    custom engine must keep its history in a `BaseMemory` attribute, or blocked text may stay there.
    """

    def __init__(
        self,
        engine: BaseChatEngine,
        guard: Guard,
        *,
        contexts: FindContexts | None = None,
        **options: Unpack[CheckOptions],
    ) -> None:
        if not isinstance(engine, BaseChatEngine):
            raise TypeError(
                f"engine must be a chat engine, not a {type(engine).__name__}; "
                "a query engine needs GuardedQueryEngine, and an agent GuardedAgent"
            )
        self.engine, self._setup = engine, EngineSetup(guard, contexts, options)
        install()

    def __getattr__(self, name: str) -> Any:
        if name == "engine" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.engine, name)

    @property
    def chat_history(self) -> list[ChatMessage]:
        return self.engine.chat_history

    def reset(self) -> None:
        self.engine.reset()

    def chat(self, message: str, chat_history: ChatHistory = None, **kwargs: Any) -> Any:
        turn = _ChatTurn(self.engine, self._setup, message)
        with turn.engine(turn.history(chat_history)) as engine:
            response = engine.chat(message, **_given(chat_history), **kwargs)
        text = ""
        try:
            response = turn.check.serve(response)
            text = str(response)
        finally:
            turn.remember(text)
        return response

    async def achat(self, message: str, chat_history: ChatHistory = None, **kwargs: Any) -> Any:
        turn = _ChatTurn(self.engine, self._setup, message)
        with turn.engine(await turn.ahistory(chat_history)) as engine:
            response = await engine.achat(message, **_given(chat_history), **kwargs)
        text = ""
        try:
            response = await turn.check.aserve(response)
            text = str(response)
        finally:
            await turn.aremember(text)
        return response

    def stream_chat(
        self, message: str, chat_history: ChatHistory = None, **kwargs: Any
    ) -> GuardedChatStream:
        turn = _ChatTurn(self.engine, self._setup, message, streams=True)
        with turn.engine(turn.history(chat_history)) as engine:
            response = engine.stream_chat(message, **_given(chat_history), **kwargs)
        result = turn.response_for(response)
        stream = turn.check.stream(response, turn.tokens(response), turn.ended)
        result.chat_stream = turn.messages(stream)
        return result

    async def astream_chat(
        self, message: str, chat_history: ChatHistory = None, **kwargs: Any
    ) -> GuardedChatStream:
        turn = _ChatTurn(self.engine, self._setup, message, streams=True)
        with turn.engine(await turn.ahistory(chat_history)) as engine:
            response = await engine.astream_chat(message, **_given(chat_history), **kwargs)
        result = turn.response_for(response)
        stream = turn.check.astream(response, turn.atokens(response), turn.ended)
        result.achat_stream = turn.amessages(stream)
        return result


@dataclass
class GuardedChatStream(StreamingAgentChatResponse):
    """Has `metadata`, which the framework's lacks. Closing its generator stops the model."""

    is_writing_to_memory: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.chat_stream is not None:
            for _ in self.response_gen:
                pass
        return self.response

    @property
    def response_gen(self) -> Generator[str]:
        if self.chat_stream is None:
            raise ValueError("This stream is async: read async_response_gen().")
        with closing(self.chat_stream):
            for each in self.chat_stream:
                yield self._add(each)
        self.is_done = True

    async def async_response_gen(self) -> AsyncGenerator[str]:
        if self.achat_stream is None:
            raise ValueError("This stream is not async: read response_gen.")
        async with aclosing(self.achat_stream):
            async for each in self.achat_stream:
                yield self._add(each)
        self.is_done = True

    def _add(self, each: ChatResponse) -> str:
        self.unformatted_response = each.message.content or ""
        self.response = self.unformatted_response.strip()
        return each.delta or ""


class _ChatTurn:
    """One message and its answer."""

    def __init__(
        self, engine: BaseChatEngine, setup: EngineSetup, message: str, *, streams: bool = False
    ) -> None:
        self.check = EngineCheck(setup, str(message))
        self.check.log.takes_stream = streams
        self._engine, self._setup = engine, setup
        self._memories = _compat.memories_of(engine)
        self._memory = next(iter(self._memories.values()), None)
        self._held: _DeferringMemory | None = None
        self._metadata: dict[str, Any] = {KEY: None}

    def history(self, given: ChatHistory) -> list[ChatMessage]:
        return list(self._engine.chat_history if given is None else given)

    async def ahistory(self, given: ChatHistory) -> list[ChatMessage]:
        if given is None and self._memory is not None:
            return list(await self._memory.aget_all())
        return self.history(given)

    @contextmanager
    def engine(self, history: list[ChatMessage]) -> Iterator[BaseChatEngine]:
        """The engine to ask: a copy for this turn, whose memory does not take the answer."""
        self.check.history, self.check.chat_engine = history, self._engine
        twin = self._engine
        if self._memory is not None:
            twin, self._held = copy.copy(twin), _DeferringMemory(self._memory, history)
            vars(twin).update(
                {k: self._held for k, v in self._memories.items() if v is self._memory}
            )
        before = dict(vars(twin))
        try:
            with self.check.log.active():
                yield twin
        finally:
            # A subclass may keep state of its own.
            changed = {k: v for k, v in vars(twin).items() if k not in before or before[k] is not v}
            vars(self._engine).update(changed)

    def remember(self, text: str) -> None:
        if self._memory is None:
            self._repair_history(text)
        elif text:
            self._memory.put(self._message(text))

    async def aremember(self, text: str) -> None:
        if self._memory is None:
            self._repair_history(text)
        elif text:
            # A server cancels the task of a client that has left.
            await asyncio.shield(self._memory.aput(self._message(text)))

    def response_for(self, response: StreamingAgentChatResponse) -> GuardedChatStream:
        """The response for the user, with no path to the unchecked tokens."""
        outputs, nodes = response.sources, response.source_nodes
        if not nodes:  # The framework overlooks those of an async stream.
            raws = (each.raw_output for each in outputs)
            nodes += [n for raw in raws if isinstance(raw, RESPONSES) for n in raw.source_nodes]
        if self.check.withholds:
            sources = self.check.log.sources
            outputs = safe_outputs(outputs, "", sources)
            nodes = real_nodes(response, sources)
        return GuardedChatStream(sources=outputs, source_nodes=nodes, metadata=self._metadata)

    def ended(self, verdict: Verdict) -> None:
        self._metadata[KEY] = for_metadata(verdict)

    def tokens(self, response: StreamingAgentChatResponse) -> Generator[str]:
        # The tokens come by one of two ways: the log has taken the model's stream, or it has not.
        yield from response.response_gen
        if (stream := self.check.log.stream) is not None:
            with closing(stream):
                for each in stream:
                    yield each.delta or ""

    async def atokens(self, response: StreamingAgentChatResponse) -> AsyncGenerator[str]:
        await asyncio.sleep(0)  # Lets the engine's task end, which saves a poll of 100 ms.
        async with aclosing(response.async_response_gen()) as tokens:
            async for token in tokens:
                yield token
        if (stream := self.check.log.stream) is not None:
            async with aclosing(stream):
                async for each in stream:
                    yield each.delta or ""

    def messages(self, stream: GuardedStream) -> Generator[ChatResponse]:
        seen = ""
        try:
            with stream:
                for piece in stream:
                    seen += piece
                    yield ChatResponse(message=_assistant_message(seen), delta=piece)
        finally:
            self.remember(seen.strip())

    async def amessages(self, stream: AsyncGuardedStream) -> AsyncGenerator[ChatResponse]:
        seen = ""
        try:
            async with stream:
                async for piece in stream:
                    seen += piece
                    yield ChatResponse(message=_assistant_message(seen), delta=piece)
        finally:
            await self.aremember(seen.strip())

    def _message(self, text: str) -> ChatMessage:
        written = self._held and self._held.answer
        return written if written and written.content == text else _assistant_message(text)

    def _repair_history(self, text: str) -> None:
        """For an engine that keeps its messages in something other than a LlamaIndex memory."""
        if answer := self._wrong_answer(text):
            answer.blocks, answer.additional_kwargs = [TextBlock(text=text)], {}
            if self._wrong_answer(text):
                self._setup.warn_once(
                    "A withheld answer remains in the engine's chat_history, which cannot be "
                    "changed from outside. Keep the history in a BaseMemory attribute."
                )

    def _wrong_answer(self, text: str) -> ChatMessage | None:
        for last in self._engine.chat_history[-1:]:
            new = not any(last is each for each in self.check.history)
            if new and _is_answer(last) and (last.content or "").strip() != text.strip():
                return last
        return None


class _DeferringMemory:
    """Stands in for the memory during one turn, and passes on everything but the answer.

    Repairing afterwards would not do: a memory may embed, summarise or share a message at once.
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
        if _is_answer(message):
            self.answer = message
        return self.answer is message


def _is_answer(message: ChatMessage) -> bool:
    """Whether the assistant speaks to the user here, as opposed to calling a tool."""
    calls = message.additional_kwargs.get("tool_calls") or any(
        block.block_type == "tool_call" for block in message.blocks
    )
    return message.role == MessageRole.ASSISTANT and not calls


def _given(history: ChatHistory) -> dict[str, Any]:
    return {} if history is None else {"chat_history": history}


def _assistant_message(text: str) -> ChatMessage:
    return ChatMessage(role=MessageRole.ASSISTANT, content=text)
