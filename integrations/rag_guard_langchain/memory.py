"""Makes a wrapped chain remember the answer that was served, not the one that was blocked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import wraps
from typing import Any

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.channels import LastValue
from langgraph.pregel import Pregel
from langgraph.types import Overwrite

from rag_guard_langchain import _compat
from rag_guard_langchain.rewrite import Scrubber, without_preambles
from rag_guard_langchain.tracers import warn_once

PendingWrite = tuple[Any, str, tuple[Any, ...]]
"""A history or a memory, the name of its method, and the arguments. The answer is in the last."""


def unbound(runnable: Runnable[Any, Any]) -> Any:
    while isinstance(runnable, RunnableBinding):
        runnable = runnable.bound
    return runnable


class DeferredMemory:
    """For one request: `runnable` is a copy whose writes to a chat history wait for `save`."""

    def __init__(self, runnable: Runnable[Any, Any], given: Any) -> None:
        self.writes: list[PendingWrite] = []
        self.finished = True
        """Whether the run reached its end, which is when a history is written."""
        self.withheld: set[str] = set()
        """The keys of messages whose text beside their tool calls was withheld."""
        self._given = given
        self._session: tuple[RunnableWithMessageHistory, BaseChatMessageHistory] | None = None
        inner = unbound(runnable)
        self.graph = inner if isinstance(inner, Pregel) else None
        self.checkpointed = bool(self.graph and self.graph.checkpointer not in (None, True, False))
        self.runnable = self._deferring(runnable)
        self.active = self.checkpointed or self.runnable is not runnable

    def save(self, scrubber: Scrubber | None, config: RunnableConfig) -> None:
        """Write what was held back. The history is the user's, and so are its exceptions."""
        for target, method, arguments in self._served(scrubber):
            getattr(target, method)(*arguments)
        if self.checkpointed and (scrubber or self.withheld):
            self._repair(scrubber, config)

    async def asave(self, scrubber: Scrubber | None, config: RunnableConfig) -> None:
        for target, method, arguments in self._served(scrubber):
            await getattr(target, f"a{method}")(*arguments)
        if self.checkpointed and (scrubber or self.withheld):
            try:
                await self._arepair(scrubber, config)
            except Exception as error:
                warn_once(f"A graph's state could not be repaired ({type(error).__name__}).")

    def _served(self, scrubber: Scrubber | None) -> Iterator[PendingWrite]:
        writes, self.writes = self.writes, []
        if not self.finished and self._session and scrubber:
            runnable, history = self._session
            turn = [*_compat.input_messages(runnable, self._given), AIMessage(scrubber.served)]
            yield history, "add_messages", (turn,)
            return
        for target, method, (*given, written) in writes:
            yield target, method, (*given, self._clean(written, scrubber))

    def _clean(self, value: Any, scrubber: Scrubber | None) -> Any:
        value = without_preambles(value, self.withheld)
        return scrubber.scrub(value) if scrubber else value

    @warn_once.on_error
    def _repair(self, scrubber: Scrubber | None, config: RunnableConfig) -> None:
        assert self.graph
        config = _thread(config)
        if changes := self._changes(self.graph.get_state(config).values, scrubber):
            self.graph.update_state(config, changes)

    async def _arepair(self, scrubber: Scrubber | None, config: RunnableConfig) -> None:
        assert self.graph
        config = _thread(config)
        if changes := self._changes((await self.graph.aget_state(config)).values, scrubber):
            await self.graph.aupdate_state(config, changes)

    def _changes(self, state: dict[str, Any], scrubber: Scrubber | None) -> dict[str, Any]:
        assert self.graph
        channels = self.graph.channels
        return {
            key: value if isinstance(channels[key], LastValue) else Overwrite(value)
            for key, value in self._clean(state, scrubber).items()
            if value is not state[key]
        }

    def _deferring(self, runnable: Any) -> Any:
        if isinstance(runnable, RunnableBinding):
            bound = self._deferring(runnable.bound)
            same = bound is runnable.bound
            return runnable if same else runnable.model_copy(update={"bound": bound})
        if isinstance(runnable, RunnableWithMessageHistory):

            @wraps(runnable.get_session_history)
            def held(*args: Any, **kwargs: Any) -> BaseChatMessageHistory:
                self._session = runnable, runnable.get_session_history(*args, **kwargs)
                return _DeferredHistory(self._session[1], self)

            return runnable.model_copy(update={"get_session_history": held})
        if hasattr(getattr(runnable, "memory", None), "save_context"):
            return runnable.model_copy(
                update={"memory": _DeferredClassicMemory(runnable.memory, self)}
            )
        return runnable


def _thread(config: RunnableConfig) -> RunnableConfig:
    """The config of the thread's latest checkpoint, even if the run began from an earlier one."""
    given = config.get("configurable", {})
    return {"configurable": {key: given[key] for key in given if key != "checkpoint_id"}}


class _DeferredHistory(BaseChatMessageHistory):
    def __init__(self, history: BaseChatMessageHistory, memory: DeferredMemory) -> None:
        self._history, self._memory = history, memory

    @property
    def messages(self) -> list[BaseMessage]:  # type: ignore[override]
        return self._history.messages

    async def aget_messages(self) -> list[BaseMessage]:
        return await self._history.aget_messages()

    def add_messages(self, messages: Sequence[BaseMessage]) -> None:
        self._memory.writes.append((self._history, "add_messages", (list(messages),)))

    def clear(self) -> None:
        self._history.clear()


class _DeferredClassicMemory:
    """Stands in for the `memory` of a chain from langchain-classic."""

    def __init__(self, inner: Any, memory: DeferredMemory) -> None:
        self._inner, self._memory = inner, memory

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def save_context(self, inputs: Any, outputs: Any) -> None:
        self._memory.writes.append((self._inner, "save_context", (inputs, outputs)))

    async def asave_context(self, inputs: Any, outputs: Any) -> None:
        self.save_context(inputs, outputs)
