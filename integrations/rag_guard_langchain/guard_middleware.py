"""The middleware: it checks an agent's answer before the agent's state has it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal
from uuid import uuid4

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.callbacks.manager import handle_event
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config

from rag_guard import Guard, Served, Verdict
from rag_guard.integration import off_loop, to_hop
from rag_guard_langchain._callbacks import EventFilter, RequestCollector, child_config
from rag_guard_langchain._check import (
    AnswerCheck,
    CheckSetup,
    OnVerdict,
    has_preamble,
)
from rag_guard_langchain._compat import (
    StateWithShared,
    handlers_of,
    hook_beside_others,
    is_streamed,
    shared_by_steps,
)
from rag_guard_langchain._evidence import answering
from rag_guard_langchain._memory import DeferredMemory
from rag_guard_langchain._replies import ReplyStreams, StreamedReply
from rag_guard_langchain._request_log import warn_once
from rag_guard_langchain._rewrite import Scrubber, with_summary, without_preambles
from rag_guard_langchain._shapes import (
    SOURCES,
    FoundAnswer,
    Selector,
    find_answer,
    find_question,
    messages_of,
    turn_start,
)

if TYPE_CHECKING:  # Early releases of LangChain 1 take no parameters here.
    AgentRequest = ModelRequest[Any]
    AgentResponse = ModelResponse[Any]


class GuardMiddleware(AgentMiddleware[Any, Any]):
    """For `create_agent`. What the model was sent is the evidence.

    `question` and `contexts` are keys or functions of the agent's state, to which the model's
    `system_prompt` is added. `answer` is a key or a function of a structured response.

    Claims beside tool calls are recorded with the tag `beside-tool-calls`. If they are blocked, the
    calls stay, with only the sentences that were streamed already. Under the `format` setting that
    text is always removed. The result of a `return_direct` tool in which a model ran is checked as
    the answer.

    So that later turns know their sources, a tool message that a model wrote keeps them in
    `response_metadata["rag_guard_sources"]`, and a summary keeps up to 500 messages or 300,000
    characters in `"rag_guard_summarized"`. Both are saved in checkpoints, and never sent to a
    model.

    To record documents' ids, create the tool with `response_format="content_and_artifact"`.
    Retrieval times need a `GuardCallbackHandler` on the same run.
    """

    state_schema = StateWithShared

    def __init__(
        self,
        guard: Guard,
        *,
        question: Selector = None,
        answer: Selector = None,
        contexts: Selector = None,
        on_verdict: OnVerdict = None,
        on_block: Literal["fallback", "trim", "retry", "raise"] | None = None,
    ) -> None:
        super().__init__()
        self._setup = CheckSetup(guard, question, answer, contexts, on_verdict, on_block)
        self.guard = guard

    @hook_beside_others
    def before_agent(self, state: Any, runtime: Any) -> None:
        _remember(state, ensure_config())

    @hook_beside_others
    async def abefore_agent(self, state: Any, runtime: Any) -> None:
        _remember(state, ensure_config())

    def wrap_model_call(
        self, request: AgentRequest, handler: Callable[[AgentRequest], AgentResponse]
    ) -> AgentResponse:
        step = _ModelStep(self._setup, request)

        def regenerate(note: str) -> Any:
            with child_config(step.config):
                return step.regenerated(handler(step.again(note)))

        try:
            with child_config(step.config):
                response = handler(request)
            if arguments := step.arguments(response, regenerate):
                buffer = step.author and step.author.buffer
                verdict = buffer.check(arguments) if buffer else self.guard.check(**arguments)
                response = step.served(response, verdict)
            return step.finished(response)
        except BaseException:
            step.replies.break_off()
            raise

    async def awrap_model_call(
        self, request: AgentRequest, handler: Callable[[AgentRequest], Awaitable[AgentResponse]]
    ) -> AgentResponse:
        step = _ModelStep(self._setup, request)

        async def regenerate(note: str) -> Any:
            with child_config(step.config):
                return step.regenerated(await handler(step.again(note)))

        try:
            with child_config(step.config):
                response = await handler(request)
            if arguments := step.arguments(response, regenerate):
                buffer = step.author and step.author.buffer
                checking = buffer.acheck(arguments) if buffer else self.guard.acheck(**arguments)
                response = step.served(response, await checking)
            work = partial(step.finished, response)
            if has_preamble(_reply(response)):
                return await off_loop(self.guard, work)
            return await step.replies.run_off_loop(work)
        except BaseException:
            await step.replies.run_off_loop(step.replies.break_off)
            raise

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        call = _ToolStep(self._setup, request)
        try:
            with call.collecting():
                result = handler(request)
            if arguments := call.arguments(result):
                result = call.served(result, self.guard.check(**arguments))
            call.tell_end(result)
            return result
        finally:
            call.memory.save(call.scrubber(), concluded=call.ended, paused=False)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        call = _ToolStep(self._setup, request)
        try:
            with call.collecting():
                result = await handler(request)
            if arguments := call.arguments(result):
                result = call.served(result, await self.guard.acheck(**arguments))
            tell = partial(call.tell_end, result)
            await off_loop(self.guard, tell) if call.ends else tell()
            return result
        finally:
            await call.memory.asave(call.scrubber(), concluded=call.ended, paused=False)


class _ModelStep:
    """One model call of an agent."""

    def __init__(self, setup: CheckSetup, request: AgentRequest) -> None:
        config, collector = ensure_config(), RequestCollector(setup.guard)
        self._request = request
        self._state = {**request.state, "system_prompt": request.system_prompt}
        earlier = _remember(request.state, config)
        collector.log.inputs += ((0, messages) for messages in earlier)
        self._check = AnswerCheck.of(setup, self._state, collector.log, config)
        self._check.typed = _typed(request.state["messages"], earlier[0])
        self._answer = FoundAnswer("", None)
        self._second: AgentResponse | None = None
        self._enforce = enforce = setup.enforces(streamed=is_streamed(config))
        # Unlike a tag on the model, this covers events, and a model that others swap in.
        events = EventFilter(config, collector, hide=enforce)
        self.config = events.config
        self.replies = ReplyStreams(
            self._check, events, partial(dict, self._state), enforce=enforce
        )
        self.author: StreamedReply | None = None
        """The streamed reply that the response was made of."""
        # Half of a structured response can be neither checked nor used.
        if events.hidden and request.response_format is None:
            self.replies.listen()

    def arguments(self, response: AgentResponse, regenerate: Any) -> dict[str, Any] | None:
        """Those of the check, unless the model called a tool instead of answering."""
        self.author = self.replies.author(_text(response))
        if (answer := self._find(response)) is None:
            return None
        self._answer = answer
        self._note_turn()
        self._check.claim()
        options = {"enforce": self._enforce, "regenerate": regenerate}
        return {**self._check.of_answer(self._state, answer), **options}

    def again(self, note: str) -> AgentRequest:
        # If the model calls a tool now, the attempt fails: no tool runs a second time.
        self._check.log.note = note
        told = [*self._request.messages, AIMessage(self._answer.text), HumanMessage(note)]
        return self._request.override(messages=told)

    def regenerated(self, response: AgentResponse) -> Any:
        self._second, answer = response, self._find(response)
        if answer is None:
            return ""
        # The provider may have searched again.
        return answer.text, self._check.arguments(self._state, answer.text)["contexts"]

    def served(self, response: AgentResponse, verdict: Verdict) -> AgentResponse:
        if self._second and verdict.served == Served.REPAIRED:
            response = self._second
        elif verdict.served != Served.ORIGINAL:
            message = _reply(response) or AIMessage("")
            scrubber = self._check.scrubber(self._answer.text, verdict)
            if self.author and self.author.buffer.sent:
                scrubber.keep_id(message.id)
            return ModelResponse([scrubber.message(message)], None)
        reply = _reply(response)
        result = [with_summary(m, verdict) if m is reply else m for m in response.result]
        return ModelResponse(result, response.structured_response)

    def finished(self, response: AgentResponse) -> AgentResponse:
        """Check any text beside the calls, and send the streams what they lack. This blocks."""
        reply = _reply(response)
        if has_preamble(reply):
            self.replies.decide(reply, self._state)
        result = without_preambles(response.result, self.replies.kept)
        if reply and not self.author and any(r.buffer.sent for r in self.replies.open):
            # Other middleware rewrote it, and LangGraph does not stream an id that it has seen.
            result[response.result.index(reply)].id = str(uuid4())
        response = replace(response, result=result)
        self.replies.finish(_text(response), self.author, reply.id if reply else None, others=False)
        return response

    def _find(self, response: AgentResponse) -> FoundAnswer | None:
        structured, setup = response.structured_response, self._check.setup
        if structured is None:
            return find_answer(_reply(response) or "", None)
        if setup.answer or type(structured) is setup.guard.settings.format:
            return self._check.answer(structured)
        return find_answer({"structured_response": structured}, None)

    @warn_once.on_error
    def _note_turn(self) -> None:
        """Add the turn's earlier steps to the log, which has seen only this one."""
        messages, log = self._request.messages, self._check.log
        turn = messages[turn_start(messages) + 1 :]
        replies = [message for message in turn if isinstance(message, AIMessage)]
        log.replies[:0] = replies
        calls = {call["id"]: call["args"] for reply in replies for call in reply.tool_calls}
        for message in turn:
            if isinstance(message, ToolMessage):
                texts = (v for v in calls.get(message.tool_call_id, {}).values() if type(v) is str)
                artifact = message.artifact if isinstance(message.artifact, list) else ()
                documents = [item for item in artifact if hasattr(item, "page_content")]
                log.hops.append(to_hop(next(texts, None), documents))


class _ToolStep:
    """One call of an agent's tool, in which a model may write the result."""

    def __init__(self, setup: CheckSetup, request: Any) -> None:
        self._config, self._state = request.runtime.config, request.state
        _remember(self._state, self._config)
        self._direct: bool = getattr(request.tool, "return_direct", False)
        self._collector = RequestCollector(setup.guard)
        self._check = AnswerCheck.of(setup, self._state, self._collector.log, self._config)
        self._enforce = setup.enforces(streamed=is_streamed(self._config))
        self.ends: list[Callable[[Any], None]] = []
        """The end events of a `return_direct` tool, which wait for the result to serve."""
        self.ended, self._text = False, ""
        # An agent inside such a tool would save and stream the result before its check.
        late = self._direct and self._enforce
        self.memory = DeferredMemory(request.tool, None, self._config, {}, enforce=late)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """The tool is run with this very config, and a handler takes no other."""
        before = self._config.copy()
        events = EventFilter(self._config, self._collector, hide=self._enforce)
        manager: Any = events.config["callbacks"]
        # Streams still hear of the tool itself.
        late = events.hidden if self._direct else ()
        handlers = (_LateEnd(h, self.ends) if h in late else h for h in handlers_of(self._config))
        manager.handlers = [*handlers, self._collector]
        self._config.update({**self.memory.config, "callbacks": manager})
        try:
            yield
        finally:
            self._config.update({"callbacks": None, **before})

    def arguments(self, result: Any) -> dict[str, Any] | None:
        """Those of the check, if the result goes straight to the user and a model had a part."""
        check = self._check
        if not (self._direct and isinstance(result, ToolMessage)):
            return None
        answer = FoundAnswer(str(result.text), ())
        written = SOURCES in result.response_metadata or answering(check.log, answer.text)
        if not written or check.checked(answer):
            return None
        check.claim()
        self._text = answer.text
        arguments = check.arguments(self._state, answer.text)
        return {**arguments, "answer": answer.text, "enforce": self._enforce}

    def tell_end(self, served: Any) -> None:
        self.ended = True
        for end in self.ends:
            end(served)

    def scrubber(self) -> Scrubber | None:
        verdict = self._check.verdict
        withheld = verdict and verdict.served != Served.ORIGINAL
        return self._check.scrubber(self._text, verdict) if verdict and withheld else None

    def served(self, result: ToolMessage, verdict: Verdict) -> ToolMessage:
        if verdict.served != Served.ORIGINAL:
            about: dict[str, Any] = {SOURCES: []}  # Those that were noted may quote the result.
            changes = {"content": verdict.text, "artifact": None, "response_metadata": about}
            result = result.model_copy(update=changes)
        return with_summary(result, verdict)


class _LateEnd:
    """Stands in for a stream's handler, and notes a tool's end instead of passing it on."""

    def __init__(self, handler: Any, ends: list[Callable[[Any], None]]) -> None:
        self._handler, self._ends = handler, ends

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handler, name)

    def on_tool_end(self, output: Any, **event: Any) -> None:
        tell = partial(handle_event, [self._handler], "on_tool_end", "ignore_agent", **event)
        self._ends.append(tell)


def _remember(state: Any, config: RunnableConfig) -> list[list[BaseMessage]]:
    """The run's messages as they came in and as last seen, before other middleware changed them."""
    shared, messages = shared_by_steps(config), messages_of(state)
    seen = [shared.setdefault("first", messages), shared.get("last", messages)]
    shared["last"] = messages
    return seen


def _typed(messages: Sequence[BaseMessage], first: Sequence[BaseMessage]) -> str | None:
    """What the user typed of the last message, if other middleware has added to it since."""
    now, then = find_question(messages), find_question(first)
    return then if now and then and then in now else None


def _reply(response: AgentResponse) -> AIMessage | None:
    return next((m for m in reversed(response.result) if isinstance(m, AIMessage)), None)


def _text(response: AgentResponse) -> str:
    reply = _reply(response)
    return str(reply.text) if reply else ""
