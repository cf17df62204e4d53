"""One request through a `GuardedRunnable`, of which the chain remembers only what was served."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from functools import wraps
from typing import Any

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.channels import LastValue
from langgraph.pregel import Pregel
from langgraph.types import Overwrite

from rag_guard import Served
from rag_guard_langchain import _compat
from rag_guard_langchain._callbacks import EventFilter, RequestCollector, child_config
from rag_guard_langchain._check import AnswerCheck, CheckSetup, has_preamble, preamble_passes
from rag_guard_langchain._chunks import GraphChunks
from rag_guard_langchain._request_log import RequestLog, warn_once
from rag_guard_langchain._rewrite import Scrubber, key_of, with_verdict, without_preambles
from rag_guard_langchain._shapes import FoundAnswer, at, messages_of, turn_start

PendingWrite = tuple[Any, str, tuple[Any, ...]]
"""A history or a memory, the name of its method, and the arguments. The answer is in the last."""


class WrappedCall:
    """Runs the chain, checks its output, and builds what the caller gets."""

    def __init__(
        self,
        runnable: Runnable[Any, Any],
        setup: CheckSetup,
        given: Any,
        config: RunnableConfig,
        kwargs: dict[str, Any],
        *,
        enforce: bool,
    ) -> None:
        self.guard, self.given, self.kwargs, self.enforce = setup.guard, given, kwargs, enforce
        self.collector = RequestCollector(setup.guard)
        self.check = AnswerCheck.of(setup, given, self.collector.log, config)
        self.events = EventFilter(config, self.collector, hide=enforce)
        self.config = self.events.config
        self.memory = DeferredMemory(runnable, given)
        self.runnable = self.memory.runnable
        self.answer: FoundAnswer | None = None
        self.scrubber: Scrubber | None = None
        """Set once the answer has been withheld."""
        self._second: tuple[Any, FoundAnswer] | None = None

    def invoke(self) -> Any:
        # Bound runnables merge the inherited config into their own, which would undo the filter.
        with child_config(self.config):
            output = self.runnable.invoke(self.given, self.config, **self.kwargs)
            state = self.state(output)
            served = self.serve(state)
            served = served if state is output else self.graph_chunks(output, state)
            self.events.skip_graph_stream()
            self.events.show(self.text)
            self.events.end()
        return served

    async def ainvoke(self) -> Any:
        with child_config(self.config):
            output = await self.runnable.ainvoke(self.given, self.config, **self.kwargs)
            state = self.state(output)
            served = await self.aserve(state)
            served = served if state is output else self.graph_chunks(output, state)
            self.events.skip_graph_stream()
            await self.events.ashow(self.text)
            await self.events.aend()
        return served

    @property
    def text(self) -> str:
        """The answer as served."""
        verdict = self.check.verdict
        return verdict.text if verdict else self.answer.text if self.answer else ""

    @property
    def nested(self) -> bool:
        """Whether another of our classes, further down, checks with the same guard."""
        return any(each.guard is self.guard for each in self.check.log.nested)

    def state(self, output: Any) -> Any:
        """What to check. A graph that is invoked with a stream mode returns its chunks instead."""
        chunked = self.memory.graph and self.kwargs.get("stream_mode", "values") != "values"
        return self.collector.log.output if chunked else output

    def serve(self, output: Any) -> Any:
        """The output to serve in place of a whole `output`."""
        output = self._without(self._preambles(output), output)
        try:
            if arguments := self._arguments(output, self.regenerate):
                self.guard.check(**arguments)
        finally:
            self.remember()
        return self._served(output)

    async def aserve(self, output: Any) -> Any:
        if preambles := self._preambles(output):
            output = await asyncio.to_thread(self._without, preambles, output)
        try:
            if arguments := self._arguments(output, self.aregenerate):
                await self.guard.acheck(**arguments)
        finally:
            await self.aremember()
        return self._served(output)

    def graph_chunks(self, chunks: list[Any], state: Any) -> list[Any]:
        """What to send in place of a graph's `chunks`, after the check of its final `state`."""
        chunks = list(without_preambles(chunks, self.memory.withheld))
        answer, verdict = self.answer, self.check.verdict
        if answer is None or answer.path is None or verdict is None:
            return chunks
        if self.scrubber is None:
            if isinstance(message := at(state, answer.path), AIMessage):
                # The chunks hold this very object.
                message.response_metadata["rag_guard"] = verdict.summary()
            return chunks
        assert self.memory.graph
        options = {**getattr(self.runnable, "kwargs", {}), **self.kwargs}
        graph = GraphChunks(options, self.memory.graph.stream_mode)
        return list(graph.scrubbed(chunks, state, answer.path, self.scrubber))

    def options(self, regenerate: Any) -> dict[str, Any]:
        # Running the chain again would repeat its tool calls, or add a turn to its thread.
        repeatable = not (self.check.log.tools_called or self.memory.checkpointed)
        return {"enforce": self.enforce, "regenerate": regenerate if repeatable else None}

    def regenerate(self, note: str) -> Any:
        output = self.runnable.invoke(self._again(note), self.config, **self.kwargs)
        return self._regenerated(output)

    async def aregenerate(self, note: str) -> Any:
        output = await self.runnable.ainvoke(self._again(note), self.config, **self.kwargs)
        return self._regenerated(output)

    def remember(self) -> None:
        if self._conclude():
            self.memory.save(self.scrubber, self.config)

    async def aremember(self) -> None:
        if self._conclude():
            await self.memory.asave(self.scrubber, self.config)

    def _preambles(self, output: Any) -> list[AIMessage]:
        """The output's new messages that have text beside their tool calls."""
        messages = messages_of(output)
        new = messages[turn_start(messages) + 1 :] if self.memory.graph else messages[-1:]
        preambles = [message for message in new if has_preamble(message)]
        return [] if preambles and self.nested else preambles

    def _without(self, preambles: list[AIMessage], output: Any) -> Any:
        """`output` without those of `preambles` that may not go out."""
        for message in preambles:
            if not preamble_passes(message, self.check, output, enforce=self.enforce):
                self.memory.withheld.add(key_of(message))
        return without_preambles(output, self.memory.withheld)

    def _conclude(self) -> bool:
        """Whether there is anything to remember. Nothing is, of a check that was cancelled."""
        verdict = self.check.verdict
        if self.answer and verdict and verdict.served != Served.ORIGINAL:
            self.scrubber = self.check.scrubber(self.answer.text, verdict)
        # Changing the state of a paused graph would lose its place.
        no_answer = self.answer is None and not self.check.log.interrupted
        return self.memory.active and (verdict is not None or no_answer)

    def _arguments(self, output: Any, regenerate: Any) -> dict[str, Any] | None:
        answer = self.check.answer(output)
        if answer is None or self.check.checked(answer):
            return None
        self.answer = answer
        self.check.claim()
        arguments = {**self.check.of_answer(output, answer), **self.options(regenerate)}
        if answer.path is None:
            arguments["on_block"] = "raise"  # No other text fits into this output.
        return arguments

    def _served(self, output: Any) -> Any:
        verdict, answer = self.check.verdict, self.answer
        if verdict is None or answer is None:
            return output
        if self.scrubber is None:
            return with_verdict(output, answer, verdict)
        if self._second and verdict.served == Served.REPAIRED:
            return with_verdict(*self._second, verdict)
        return self.scrubber.output(output, answer.path)

    def _again(self, note: str) -> Any:
        """The input of the second attempt. Only a conversation has a place for the note."""
        self.collector.log = RequestLog(note=note)
        self._writes, self.memory.writes = self.memory.writes, []
        conversation = isinstance(self.given, list | PromptValue) and not self.memory.active
        if conversation and (messages := messages_of(self.given)):
            return [*messages, HumanMessage(note)]
        return self.given

    def _regenerated(self, output: Any) -> Any:
        self.memory.writes = self._writes  # They get the served text, whichever that is.
        check = AnswerCheck(self.check.setup, self.given, self.collector.log, self.check.ids)
        output = self.state(output)
        answer = check.answer(output)
        if answer is None or check.unknown:
            return ""
        self._second = output, answer
        contexts = check.arguments(output, answer.text)["contexts"]
        return answer.text if contexts is None else (answer.text, contexts)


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
        inner = _unbound(runnable)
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


def _unbound(runnable: Runnable[Any, Any]) -> Any:
    while isinstance(runnable, RunnableBinding):
        runnable = runnable.bound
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
