"""One request through a `GuardedRunnable`, of which the chain remembers only what was served."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.pregel import Pregel
from langgraph.types import Command

from rag_guard import Served
from rag_guard.integration import off_loop
from rag_guard_langchain._callbacks import EventFilter, RequestCollector, child_config
from rag_guard_langchain._check import AnswerCheck, CheckSetup, has_preamble
from rag_guard_langchain._chunks import ChunkBuffer, GraphChunks
from rag_guard_langchain._compat import is_streamed
from rag_guard_langchain._memory import DeferredMemory, unbound
from rag_guard_langchain._replies import ReplyStreams, StreamedReply
from rag_guard_langchain._request_log import RequestLog
from rag_guard_langchain._rewrite import Scrubber, with_verdict, without_preambles
from rag_guard_langchain._shapes import FoundAnswer, at, find_answer, messages_of, turn_start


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
        streaming: bool = False,
    ) -> None:
        self.guard, self.given, self.kwargs = setup.guard, given, kwargs
        inner, options = unbound(runnable), {**getattr(runnable, "kwargs", {}), **kwargs}
        self.graph = GraphChunks(options, inner.stream_mode) if isinstance(inner, Pregel) else None
        # A chain's models are not shown: its later steps may make anything of their text.
        heard = bool(self.graph or isinstance(inner, BaseChatModel)) and is_streamed(config)
        self.enforce = enforce = setup.enforces(streamed=streaming or heard)
        self.collector = RequestCollector(setup.guard)
        self.check = AnswerCheck.of(setup, given, self.collector.log, config)
        self.chunks = chunks = ChunkBuffer(setup.answer, given, holding=enforce)
        self.events = events = EventFilter(config, self.collector, hide=enforce)
        self.replies = ReplyStreams(self.check, events, lambda: chunks.output, enforce=enforce)
        self.memory = DeferredMemory(
            runnable, given, events.config, self.replies.kept, enforce=enforce
        )
        self.memory.refuse(options)
        self.memory.may_save = self._precedes_answer
        self.collector.on_start = self.memory.defer_histories
        self.runnable, self.config = self.memory.runnable, self.memory.config
        self.answer: FoundAnswer | None = None
        self.scrubber: Scrubber | None = None
        """Set once the answer has been withheld."""
        self._second: tuple[Any, FoundAnswer] | None = None
        self._author: StreamedReply | None = None
        self._remembered = False
        if self.graph and self.graph.has_tokens:
            heard = streaming
        # `contexts` is read from the output, so no sentence could be checked before the end.
        if enforce and heard and not setup.contexts and (self.graph or not streaming):
            self.replies.listen()

    def invoke(self) -> Any:
        # Bound runnables merge the inherited config into their own, which would undo the filter.
        with child_config(self.config):
            try:
                output = self.runnable.invoke(self.given, self.config, **self.kwargs)
                served = self.serve(state := self.state(output))
            except BaseException:
                self.break_off()
                raise
        return served if state is output else self.graph_chunks(output, state)

    async def ainvoke(self) -> Any:
        with child_config(self.config):
            try:
                output = await self.runnable.ainvoke(self.given, self.config, **self.kwargs)
                served = await self.aserve(state := self.state(output))
            except BaseException:
                await self.abreak_off()
                raise
        return served if state is output else self.graph_chunks(output, state)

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
        chunked = self.graph and self.kwargs.get("stream_mode", "values") != "values"
        return self.collector.log.output if chunked else output

    def serve(self, output: Any) -> Any:
        """The output to serve in place of a whole `output`. Streams get the rest of it here."""
        output = self._without(self._preambles(output), output)
        if arguments := self._arguments(output, self.regenerate):
            self._author.buffer.check(arguments) if self._author else self.guard.check(**arguments)
        self._remember(self.memory.save, concluded=True)
        served = self._served(output)
        self._finish(served)
        return served

    async def aserve(self, output: Any) -> Any:
        work = partial(self._without, preambles := self._preambles(output), output)
        output = await off_loop(self.guard, work) if preambles else work()
        if arguments := self._arguments(output, self.aregenerate):
            buffer = self._author and self._author.buffer
            await (buffer.acheck(arguments) if buffer else self.guard.acheck(**arguments))
        await self._aremember(concluded=True)
        served = self._served(output)
        await self.replies.run_off_loop(partial(self._finish, served))
        return served

    def break_off(self) -> None:
        """End a run that failed, was left, or whose block is raised."""
        self._note_seen()
        self._remember(self.memory.save, concluded=bool(self.check.verdict))

    async def abreak_off(self) -> None:
        await self.replies.run_off_loop(self._note_seen)
        await self._aremember(concluded=bool(self.check.verdict))

    def graph_chunks(self, chunks: list[Any], state: Any) -> list[Any]:
        """What to send in place of a graph's `chunks`, after the check of its final `state`."""
        chunks = list(without_preambles(chunks, self.replies.kept))
        answer, verdict = self.answer, self.check.verdict
        if answer is None or answer.path is None or verdict is None:
            return chunks
        if self.scrubber is None:
            if isinstance(message := at(state, answer.path), AIMessage):
                # The chunks hold this very object.
                message.response_metadata["rag_guard"] = verdict.summary()
            return chunks
        assert self.graph
        return list(self.graph.scrubbed(chunks, state, answer.path, self.scrubber))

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

    def _preambles(self, output: Any) -> list[AIMessage]:
        """The run's new messages that have text beside their tool calls."""
        messages = messages_of(output)
        new = messages[turn_start(messages) + 1 :] if self.graph else messages[-1:]
        new = [] if self.nested else new
        return list(filter(has_preamble, [*new, *(reply.whole for reply in self.replies.open)]))

    def _without(self, preambles: list[AIMessage], output: Any) -> Any:
        """`output` without what may not go out of `preambles`."""
        for message in preambles:
            self.replies.decide(message, output)
        return without_preambles(output, self.replies.kept)

    def _precedes_answer(self, state: Mapping[str, Any]) -> bool:
        """Whether all that models wrote so far is tool calls. It checks their text, and blocks."""
        log, setup = self.check.log, self.check.setup
        replies = list(log.replies)
        in_tools = any(call.scope.tools and call.reply for call in list(log.calls.values()))
        if in_tools or not all(map(log.ran_tools, replies)) or self._has_own_text(state):
            return False
        preambles = list(filter(has_preamble, replies))
        if preambles and (setup.contexts or self.nested):
            return False  # Their passages come with the output, or another guard sees to them.
        for message in preambles:
            self.replies.decide(message, state)
        return True

    def _has_own_text(self, state: Mapping[str, Any]) -> bool:
        """Whether `state` has an answer, or a reply from code that is no LangChain model."""
        with suppress(Exception):  # Most steps have no answer, and `answer=` may raise for them.
            answer = find_answer(state, self.check.setup.answer, given=self.given)
            if answer and answer.text:
                return True
        messages = messages_of(state)
        said = [m for m in messages[turn_start(messages) + 1 :] if m.type == "ai" and m.text]
        if self.given is None or isinstance(self.given, Command):
            said = [m for m in said if not has_preamble(m)]  # The run before has saved those.
        return not {m.text.strip() for m in said} <= self.check.log.generated()

    def _note_seen(self) -> None:
        if (text := self.replies.break_off()) is not None:
            self.answer = self.answer or FoundAnswer(text, ())

    def _remember(self, save: Any, *, concluded: bool) -> Any:
        """Call `save`, once, with what is known of the answer."""
        if self._remembered:
            return None
        self._remembered, verdict = True, self.check.verdict
        if self.answer and verdict and verdict.served != Served.ORIGINAL:
            self.scrubber = self.check.scrubber(self.answer.text, verdict)
            if self._author and self._author.buffer.sent:
                self.scrubber.keep_id(getattr(self._author.whole, "id", None))
        return save(self.scrubber, concluded=concluded, paused=self.check.log.interrupted)

    async def _aremember(self, *, concluded: bool) -> None:
        if saving := self._remember(self.memory.asave, concluded=concluded):
            # A cancelled request must not cost the thread its checkpoints.
            await (asyncio.shield(saving) if self.memory.writes else saving)

    def _finish(self, served: Any) -> None:
        answer, id = self.answer, None
        if answer and answer.path is not None and self.scrubber and not self._second:
            id = getattr(at(served, answer.path), "id", None)
        if self.scrubber and id is None:
            id = self.scrubber.id_for(getattr(self._author and self._author.whole, "id", None))
        self.replies.finish(self.text, self._author, id, others=True)

    def _arguments(self, output: Any, regenerate: Any) -> dict[str, Any] | None:
        answer = self.check.answer(output)
        if answer is None or self.check.checked(answer):
            return None
        self.answer, self._author = answer, self.replies.author(answer.text)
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
        conversation = isinstance(self.given, list | PromptValue) and not self.memory.has_history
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
