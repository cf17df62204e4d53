"""The middleware: it checks an agent's answer before the agent's state has it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config

from rag_guard import Guard, Served, Verdict
from rag_guard.integration import to_hop
from rag_guard_langchain._callbacks import EventFilter, RequestCollector, child_config
from rag_guard_langchain._check import (
    AnswerCheck,
    CheckSetup,
    OnVerdict,
    has_preamble,
    preamble_passes,
)
from rag_guard_langchain._compat import (
    StateWithShared,
    handlers_of,
    hook_beside_others,
    shared_by_steps,
)
from rag_guard_langchain._evidence import answering
from rag_guard_langchain._request_log import warn_once
from rag_guard_langchain._rewrite import key_of, with_summary, without_preambles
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
    text is removed and the calls stay. Under the `format` setting that text is always removed. The
    result of a `return_direct` tool in which a model ran is checked as the answer.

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
            with child_config(step.events.config):
                return step.regenerated(handler(step.again(note)))

        with child_config(step.events.config):
            response = handler(request)
        if arguments := step.arguments(response):
            response = step.served(response, self.guard.check(**arguments, regenerate=regenerate))
        if has_preamble(_reply(response)):
            response = step.with_preamble_checked(response)
        step.events.show(_text(response))
        step.events.end()
        return response

    async def awrap_model_call(
        self, request: AgentRequest, handler: Callable[[AgentRequest], Awaitable[AgentResponse]]
    ) -> AgentResponse:
        step = _ModelStep(self._setup, request)

        async def regenerate(note: str) -> Any:
            with child_config(step.events.config):
                return step.regenerated(await handler(step.again(note)))

        with child_config(step.events.config):
            response = await handler(request)
        if arguments := step.arguments(response):
            verdict = await self.guard.acheck(**arguments, regenerate=regenerate)
            response = step.served(response, verdict)
        if has_preamble(_reply(response)):
            response = await asyncio.to_thread(step.with_preamble_checked, response)
        await step.events.ashow(_text(response))
        await step.events.aend()
        return response

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        call = _ToolStep(self._setup, request)
        with call.collecting():
            result = handler(request)
        if arguments := call.arguments(result):
            result = call.served(result, self.guard.check(**arguments))
        return result

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        call = _ToolStep(self._setup, request)
        with call.collecting():
            result = await handler(request)
        if arguments := call.arguments(result):
            result = call.served(result, await self.guard.acheck(**arguments))
        return result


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
        # Unlike a tag on the model, this covers events, and a model that others swap in.
        self.events = EventFilter(config, collector, hide=setup.enforcing)
        self.events.skip_graph_stream()

    def arguments(self, response: AgentResponse) -> dict[str, Any] | None:
        """Those of the check, unless the model called a tool instead of answering."""
        if (answer := self._find(response)) is None:
            return None
        self._answer = answer
        self._note_turn()
        self._check.claim()
        return self._check.of_answer(self._state, answer)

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
            return ModelResponse([scrubber.message(message)], None)
        reply = _reply(response)
        result = [with_summary(m, verdict) if m is reply else m for m in response.result]
        return ModelResponse(result, response.structured_response)

    def with_preamble_checked(self, response: AgentResponse) -> AgentResponse:
        reply, check = _reply(response), self._check
        assert reply
        if preamble_passes(reply, check, self._state, enforce=check.setup.enforcing):
            return response
        return replace(response, result=without_preambles(response.result, {key_of(reply)}))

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

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """The tool is run with this very config, and a handler takes no other."""
        before = self._config.get("callbacks")
        hide = self._direct and self._check.setup.enforcing
        manager: Any = EventFilter(self._config, self._collector, hide=hide).config["callbacks"]
        # Streams still hear of the tool itself.
        manager.handlers = [*handlers_of(self._config), self._collector]
        self._config["callbacks"] = manager
        try:
            yield
        finally:
            self._config["callbacks"] = before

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
        return {**check.arguments(self._state, answer.text), "answer": answer.text}

    def served(self, result: ToolMessage, verdict: Verdict) -> ToolMessage:
        if verdict.served != Served.ORIGINAL:
            about: dict[str, Any] = {SOURCES: []}  # Those that were noted may quote the result.
            changes = {"content": verdict.text, "artifact": None, "response_metadata": about}
            result = result.model_copy(update=changes)
        return with_summary(result, verdict)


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
