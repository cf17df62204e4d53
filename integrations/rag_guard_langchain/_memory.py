"""Holds back what a wrapped run writes down, so that it remembers only what was served."""

from __future__ import annotations

import asyncio
import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial, wraps
from itertools import takewhile
from typing import Any, NamedTuple

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, RunnableSequence
from langgraph.channels import LastValue
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel
from langgraph.types import Overwrite

from rag_guard import ConfigError
from rag_guard_langchain import _compat
from rag_guard_langchain._request_log import warn_once
from rag_guard_langchain._rewrite import Scrubber, without_preambles

Clean = Callable[[Any], Any]


class PendingWrite(NamedTuple):
    target: Any
    """A chat history, a classic memory or a checkpointer."""
    method: str
    arguments: Callable[[Clean], tuple[Any, ...]]
    """Builds them, given the function that takes blocked text out."""
    thread: tuple[Any, Any] | None = None
    """The id and the namespace, for a checkpointer."""
    state: Mapping[str, Any] = {}
    """The channels that a checkpointer is to write."""


class DeferredMemory:
    """For one request: `runnable` and `config` are copies whose writes wait for `save`."""

    def __init__(
        self,
        runnable: Runnable[Any, Any],
        given: Any,
        config: RunnableConfig,
        kept: Mapping[str, str],
        *,
        enforce: bool,
    ) -> None:
        """`kept` is filled with what is left of blocked text beside tool calls."""
        self.writes: list[PendingWrite] = []
        self.finished = True
        """Whether the run reached its end, which is when a history is written."""
        self.checkpointed = self.has_history = False
        self.may_save: Callable[[Mapping[str, Any]], bool] = lambda _: False
        """Whether a step of a graph, with these channels, need not wait. It may block."""
        self._saving, self._asaving = threading.Lock(), asyncio.Lock()
        self._given, self._kept, self._enforce, self._thread = given, kept, enforce, _thread(config)
        self._sessions: list[tuple[Any, BaseChatMessageHistory]] = []
        self._chunks: list[tuple[Any, str, Any]] = []
        self._parent_stream = _compat.parent_stream(config)
        inner = unbound(runnable)
        self._graph = inner if isinstance(inner, Pregel) else None
        self.runnable = self._deferring(runnable)
        self.config = _compat.diverted(config, self._held, self._chunks) if enforce else config

    def refuse(self, options: Mapping[str, Any]) -> None:
        """Raise if the run asks for what cannot be kept."""
        if self._enforce and self.checkpointed and options.get("durability") == "sync":
            raise ConfigError(
                'A wrapped graph saves its answer after the check, so durability="sync" cannot be '
                "kept. Use GuardMiddleware, or GuardedRunnable inside the node that answers."
            )

    def defer_histories(self, handlers: Iterable[Any], run_id: Any) -> None:
        """Take over each `RunnableWithMessageHistory`, at any depth, whose run is starting."""

        def deferred(owner: Any, history: BaseChatMessageHistory) -> BaseChatMessageHistory:
            self.has_history = True
            self._sessions.append((owner, history))
            return _DeferredHistory(history, self)

        for handler in handlers:
            _compat.swap_history(handler, run_id, deferred)

    def save(self, scrubber: Scrubber | None, *, concluded: bool, paused: bool) -> None:
        """Write what was held back. The targets are the user's, and so are their exceptions.

        Of a run that is not `concluded`, only the checkpoints are written.
        """
        for write, arguments in self._served(scrubber, concluded):
            getattr(write.target, write.method)(*arguments)
        if self._needs_repair(scrubber, paused):
            self._repair(scrubber)

    async def asave(self, scrubber: Scrubber | None, *, concluded: bool, paused: bool) -> None:
        for write, arguments in self._served(scrubber, concluded):
            await getattr(write.target, f"a{write.method}")(*arguments)
        if self._needs_repair(scrubber, paused):
            try:
                await self._arepair(scrubber)
            except Exception as error:
                warn_once(f"A graph's state could not be repaired ({type(error).__name__}).")

    def _served(
        self, scrubber: Scrubber | None, concluded: bool
    ) -> Iterator[tuple[PendingWrite, tuple[Any, ...]]]:
        clean = partial(self._clean, scrubber=scrubber)
        writes, self.writes = self.writes, []
        if not (concluded and self.finished):
            writes = [write for write in writes if write.thread]
        for owner, history in self._sessions if scrubber and not self.finished else ():
            assert scrubber
            with suppress(KeyError, ValueError):  # A step before it may have made its input.
                turn = [*_compat.input_messages(owner, self._given), AIMessage(scrubber.served)]
                yield PendingWrite(history, "add_messages", clean), (turn,)
        yield from ((write, write.arguments(clean)) for write in writes)
        for namespace, mode, payload in self._chunks if concluded else ():
            if not (scrubber and mode in IN_PIECES):
                self._parent_stream((namespace, mode, clean(payload)))

    def _clean(self, value: Any, scrubber: Scrubber | None) -> Any:
        value = without_preambles(value, self._kept)
        return scrubber.scrub(value) if scrubber else value

    def _needs_repair(self, scrubber: Scrubber | None, paused: bool) -> bool:
        """An earlier run that failed may have saved the text. A paused one would lose its place."""
        own = self._graph and self.checkpointed and not _compat.is_subgraph(self._thread)
        return bool(own and (scrubber or self._kept) and not paused)

    @warn_once.on_error
    def _repair(self, scrubber: Scrubber | None) -> None:
        assert self._graph
        if changes := self._changes(self._graph.get_state(self._thread).values, scrubber):
            self._graph.update_state(self._thread, changes)

    async def _arepair(self, scrubber: Scrubber | None) -> None:
        assert self._graph
        if changes := self._changes((await self._graph.aget_state(self._thread)).values, scrubber):
            await self._graph.aupdate_state(self._thread, changes)

    def _changes(self, state: dict[str, Any], scrubber: Scrubber | None) -> dict[str, Any]:
        assert self._graph
        channels = self._graph.channels
        return {
            key: value if isinstance(channels[key], LastValue) else Overwrite(value)
            for key, value in self._clean(state, scrubber).items()
            if value != state[key]
        }

    def _deferring(self, runnable: Any) -> Any:
        changes: dict[str, Any] = {}
        if isinstance(runnable, RunnableBinding):
            changes = {"bound": self._deferring(runnable.bound)}
        elif isinstance(runnable, RunnableSequence):
            first, *middle, last = map(self._deferring, runnable.steps)
            changes = {"first": first, "last": last}
            if any(new is not old for new, old in zip(middle, runnable.middle, strict=True)):
                changes["middle"] = middle
        elif isinstance(runnable, Pregel):
            if isinstance(runnable.checkpointer, BaseCheckpointSaver) and self._enforce:
                self.checkpointed, runnable = True, copy.copy(runnable)
                runnable.checkpointer = self._held(runnable.checkpointer)
        elif hasattr(getattr(runnable, "__dict__", {}).get("memory"), "save_context"):
            self.has_history = True
            changes = {"memory": _DeferredClassicMemory(runnable.memory, self)}
        if any(new is not getattr(runnable, name) for name, new in changes.items()):
            return runnable.model_copy(update=changes)
        return runnable

    def _held(self, saver: Any) -> Any:
        """A copy of a checkpointer, which shares its storage and hands its writes to us."""

        def put(config: Any, checkpoint: Any, *more: Any) -> Any:
            def arguments(clean: Clean) -> tuple[Any, ...]:
                values = _cleaned(state.items(), clean)
                return config, {**checkpoint, "channel_values": dict(values)}, *more

            state = checkpoint["channel_values"]
            self.writes.append(PendingWrite(saver, "put", arguments, _place(config), state))
            return {"configurable": {**config["configurable"], "checkpoint_id": checkpoint["id"]}}

        def put_writes(config: Any, writes: Any, *more: Any, **named: Any) -> None:
            def arguments(clean: Clean) -> tuple[Any, ...]:
                return config, _cleaned(writes, clean), *more, *named.values()

            writes = list(writes)
            write = PendingWrite(saver, "put_writes", arguments, _place(config), dict(writes))
            self.writes.append(write)

        def read(config: Any) -> list[PendingWrite]:
            """A subgraph with a memory of its own reads what its last call wrote."""
            return [write for write in self.writes if write.thread == _place(config)]

        def get_tuple(config: Any) -> Any:
            self._write(partial(read, config))
            return saver.get_tuple(config)

        async def aget_tuple(config: Any) -> Any:
            await self._awrite(partial(read, config))
            return await saver.aget_tuple(config)

        def saving(hold: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = hold(*args, **kwargs)
                self._write(self._early)
                return result

            return call

        def asaving(hold: Callable[..., Any]) -> Callable[..., Any]:
            async def call(*args: Any, **kwargs: Any) -> Any:
                result = hold(*args, **kwargs)
                await self._awrite(self._early)
                return result

            return call

        held = copy.copy(saver)
        held.get_tuple, held.aget_tuple = get_tuple, aget_tuple
        held.put, held.aput = saving(put), asaving(put)
        # LangGraph reads from the signature whether a checkpointer takes the task's path.
        held.aput_writes = wraps(saver.aput_writes)(asaving(put_writes))
        held.put_writes = wraps(saver.put_writes)(saving(put_writes))
        return held

    def _early(self) -> list[PendingWrite]:
        """The steps before the first that may hold the answer, since each builds on the last."""
        steps = [write for write in self.writes if write.thread]
        return list(takewhile(lambda write: self.may_save(write.state), steps))

    def _write(self, due: Callable[[], list[PendingWrite]]) -> None:
        with self._saving:
            for write, arguments in self._taken(due()):
                getattr(write.target, write.method)(*arguments)

    async def _awrite(self, due: Callable[[], list[PendingWrite]]) -> None:
        async with self._asaving:
            for write, arguments in self._taken(await asyncio.to_thread(due)):
                await getattr(write.target, f"a{write.method}")(*arguments)

    def _taken(self, writes: list[PendingWrite]) -> Iterator[tuple[PendingWrite, tuple[Any, ...]]]:
        for write in writes:
            if write in self.writes:  # A cancelled run may have saved it meanwhile.
                self.writes.remove(write)
                yield write, write.arguments(partial(self._clean, scrubber=None))


IN_PIECES = ("custom", "tools")
"""The stream modes that may carry an answer in pieces, which cannot be recognised."""


def unbound(runnable: Runnable[Any, Any]) -> Any:
    while isinstance(runnable, RunnableBinding):
        runnable = runnable.bound
    return runnable


def _cleaned(channels: Iterable[tuple[str, Any]], clean: Clean) -> list[tuple[str, Any]]:
    """Each value is cleaned under its key, as in a state. `__start__` has the caller's input."""
    return [(k, v if k == "__start__" else clean({k: v})[k]) for k, v in channels]


def _place(config: Any) -> tuple[Any, Any]:
    given = config["configurable"]
    return given.get("thread_id"), given.get("checkpoint_ns", "")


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
        turn = list(messages)
        write = PendingWrite(self._history, "add_messages", lambda clean: (clean(turn),))
        self._memory.writes.append(write)

    def clear(self) -> None:
        self._history.clear()


class _DeferredClassicMemory:
    """Stands in for the `memory` of a chain from langchain-classic."""

    def __init__(self, inner: Any, memory: DeferredMemory) -> None:
        self._inner, self._memory = inner, memory

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def save_context(self, inputs: Any, outputs: Any) -> None:
        write = PendingWrite(self._inner, "save_context", lambda clean: (inputs, clean(outputs)))
        self._memory.writes.append(write)

    async def asave_context(self, inputs: Any, outputs: Any) -> None:
        self.save_context(inputs, outputs)
