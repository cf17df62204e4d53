"""One request through a `GuardedRunnable`: run the chain, check its output, build the reply."""

from __future__ import annotations

import asyncio
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableConfig

from rag_guard import Served
from rag_guard_langchain.curtain import EventFilter, child_config
from rag_guard_langchain.graphs import GraphChunks
from rag_guard_langchain.memory import DeferredMemory
from rag_guard_langchain.reading import AnswerCheck, CheckSetup
from rag_guard_langchain.rewrite import Scrubber, key_of, with_verdict, without_preambles
from rag_guard_langchain.shapes import FoundAnswer, at, messages_of, turn_start
from rag_guard_langchain.tools import has_preamble, preamble_passes
from rag_guard_langchain.trail import RequestLog
from rag_guard_langchain.watcher import RequestCollector


class WrappedCall:
    """One request: run the chain, check its output, and build what the caller gets."""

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
