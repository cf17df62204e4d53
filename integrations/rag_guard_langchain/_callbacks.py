"""The handlers on a guarded run: one writes its log, and one keeps unchecked text from streams."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any
from uuid import UUID

from langchain_core.callbacks import (
    AsyncCallbackHandler,
    BaseCallbackHandler,
    BaseCallbackManager,
    CallbackManager,
)
from langchain_core.documents import Document
from langchain_core.messages import AIMessageChunk, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGenerationChunk, LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphInterrupt

from rag_guard import Guard
from rag_guard.integration import off_loop, to_hop
from rag_guard_langchain import _compat
from rag_guard_langchain._compat import fellow_handlers
from rag_guard_langchain._evidence import EvidenceReader
from rag_guard_langchain._history import keep_summarized
from rag_guard_langchain._request_log import ModelCall, RequestLog, RunScope, ToolRun, warn_once

_OUTSIDE = RunScope()

_NAME = "rag_guard"
_RELAYED = (
    *("on_retriever_start", "on_retriever_end", "on_retriever_error"),
    *("on_tool_start", "on_tool_end", "on_tool_error", "on_custom_event"),
)


class RunCollector(BaseCallbackHandler):
    """Writes events to the log of their request. Subclasses say which that is."""

    # Note-taking is far cheaper than the hand-over to a thread would be.
    run_inline = True

    def __init__(self, guard: Guard) -> None:
        self.guard = guard

    def log_of(self, run_id: UUID | None) -> RequestLog | None:
        raise NotImplementedError

    def _join(self, run_id: UUID, given: Any, event: Mapping[str, Any]) -> RequestLog:
        """The log of a run that is starting."""
        raise NotImplementedError

    def _start(
        self, run_id: UUID, given: Any, event: Mapping[str, Any]
    ) -> tuple[RequestLog, RunScope]:
        log = self._join(run_id, given, event)
        self._meet(log, fellow_handlers(), event.get("parent_run_id"), run_id)
        scope = log.scopes[run_id] = log.scopes.get(event.get("parent_run_id"), _OUTSIDE)
        if scope.retriever:
            log.composed.add(scope.retriever)
        return log, scope

    def _meet(self, log: RequestLog, handlers: list[Any], parent: UUID | None, run: UUID) -> None:
        log.tracers.add(handlers, parent, run)

    @warn_once.on_error
    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **event: Any) -> None:
        log, scope = self._start(run_id, inputs, event)
        log.inputs.append((time.perf_counter(), inputs))
        if event.get("run_type") == "prompt" and isinstance(inputs, Mapping) and scope is _OUTSIDE:
            log.variables = inputs

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if isinstance(error, GraphInterrupt) and (log := self.log_of(run_id)):
            log.interrupted = True

    @warn_once.on_error
    def on_retriever_start(
        self, serialized: Any, query: str, *, run_id: UUID, **event: Any
    ) -> None:
        log, scope = self._start(run_id, query, event)
        log.scopes[run_id] = scope._replace(retriever=run_id)
        if not scope.retriever:
            log.retrieving[run_id] = (query, time.perf_counter())

    @warn_once.on_error
    def on_retriever_end(self, documents: Sequence[Document], *, run_id: UUID, **_: Any) -> None:
        if not (log := self.log_of(run_id)):
            return
        if run_id not in log.composed:
            log.stored.extend(documents)
        if outermost := log.retrieving.get(run_id):
            query, started = outermost
            log.fetched = time.perf_counter()
            log.documents.extend(documents)
            log.hops.append(to_hop(query, documents, started))

    @warn_once.on_error
    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **event: Any
    ) -> None:
        self._model_start(run_id, messages[0], event)

    @warn_once.on_error
    def on_llm_start(
        self, serialized: Any, prompts: list[str], *, run_id: UUID, **event: Any
    ) -> None:
        self._model_start(run_id, [HumanMessage(prompts[0])], event)

    def _model_start(
        self, run_id: UUID, messages: Sequence[BaseMessage], event: Mapping[str, Any]
    ) -> None:
        log, scope = self._start(run_id, messages, event)
        log.calls[run_id] = ModelCall(run_id, list(messages), scope, time.perf_counter())
        # What a retriever does inside is no part of the answer.
        if not scope.retriever:
            log.model = str((event.get("metadata") or {}).get("ls_model_name") or "") or None
            tools = (event.get("invocation_params") or {}).get("tools")
            structured = (event.get("options") or {}).get("ls_structured_output_format")
            log.may_call = bool(tools and not structured)
        keep_summarized(messages, log)

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **_: Any) -> None:
        if (log := self.log_of(run_id)) and (call := log.calls.get(run_id)):
            call.chunks.append(getattr(chunk, "message", token))

    @warn_once.on_error
    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if not ((log := self.log_of(run_id)) and (call := log.calls.get(run_id))):
            return
        # An async model tells inline handlers of its start apart from the others.
        log.tracers.add(fellow_handlers(), run_id)
        generation = response.generations[0][0]
        call.reply = reply = getattr(generation, "message", generation.text)
        call.ended, call.chunks = time.perf_counter(), []
        if not call.scope.retriever:
            log.replied = call.ended
            log.generation_seconds += call.ended - call.started
            log.replies.append(reply)
            log.model = _model_name(reply) or log.model

    @warn_once.on_error
    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **event: Any) -> None:
        log, scope = self._start(run_id, input_str, event)
        run = ToolRun((serialized or {}).get("name") or "", event.get("inputs") or input_str)
        log.scopes[run_id] = scope._replace(tools=(*scope.tools, run))
        if not scope.retriever:
            log.tools_called.add(run.name)

    @warn_once.on_error
    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if (log := self.log_of(run_id)) and (scope := log.scopes.get(run_id)):
            EvidenceReader(log).keep_sources(output, scope.tools[-1])
            if not scope.retriever:
                log.fetched = time.perf_counter()
                log.tool_results.append(output)


class RequestCollector(RunCollector):
    """Watches the one request that it was made for."""

    def __init__(self, guard: Guard) -> None:
        super().__init__(guard)
        self.log = RequestLog()
        self.closed = False
        self.on_start: Callable[[list[Any], UUID], None] | None = None
        """Called with the handlers and the id of each run."""

    def log_of(self, run_id: UUID | None) -> RequestLog:
        return self.log

    def _join(self, run_id: UUID, given: Any, event: Mapping[str, Any]) -> RequestLog:
        return self.log

    def _meet(self, log: RequestLog, handlers: list[Any], parent: UUID | None, run: UUID) -> None:
        super()._meet(log, handlers, parent, run)
        if self.on_start:
            self.on_start(handlers, run)

    def on_chain_end(self, outputs: Any, **_: Any) -> None:
        self.log.output = outputs

    def on_llm_new_token(self, token: Any, **event: Any) -> None:
        # A chain that is closed early reads its model to the end, for the sake of its trace.
        if self.closed:
            raise GeneratorExit
        super().on_llm_new_token(token, **event)


def _model_name(reply: Any) -> str | None:
    about = getattr(reply, "response_metadata", {})
    name = about.get("model_name") or about.get("model")
    return name if isinstance(name, str) else None


def blocking(event: Callable[..., Callable[[], None] | None]) -> Any:
    """For an event of an inline handler, which returns any work that blocks.

    On a loop, the event is a coroutine that awaits the work on one of the guard's threads.
    """

    def run(handler: Any, *args: Any, **kwargs: Any) -> None:
        if work := event(handler, *args, **kwargs):
            work()

    async def arun(handler: Any, *args: Any, **kwargs: Any) -> None:
        if work := event(handler, *args, **kwargs):
            await off_loop(handler.guard, work)

    return property(lambda h: MethodType(arun if asyncio._get_running_loop() else run, h))


class EventFilter:
    """Keeps unchecked text out of `astream_events`, `astream_log` and LangGraph's message stream.

    Those streams are fed by callback handlers, past whatever wraps the model. So with `hide` their
    handlers are taken off `config`, which is for the guarded run and has `collector` added. A `run`
    tells them of the text once it has been checked.
    """

    def __init__(self, config: RunnableConfig, collector: RunCollector, hide: bool) -> None:
        given = config.get("callbacks") or []
        if isinstance(given, BaseCallbackManager):
            manager = given.copy()
        else:
            manager = CallbackManager(list(given), list(given))
        self._outer, self._parent, self._guard = config, manager.parent_run_id, collector.guard
        self.hidden = [h for h in manager.handlers if hide and _compat.feeds_a_stream(h)]
        for handler in self.hidden:
            manager.remove_handler(handler)
            if isinstance(handler, AsyncCallbackHandler):
                manager.add_handler(_Relay(handler, self._parent))
        manager.add_handler(collector)
        self.add = manager.add_handler
        self.config: RunnableConfig = {**config, "callbacks": manager}

    def raise_if_left(self) -> None:
        """LangGraph cancels an async node when the client leaves, but lets a thread write on."""
        if self.hidden and _compat.is_abandoned(self._outer):
            raise asyncio.CancelledError

    def run(self, tags: Sequence[str] = (), metadata: Mapping[str, Any] | None = None) -> ShownRun:
        """With the tags and metadata of the model that it stands for, by which clients filter."""
        manager = CallbackManager(
            self.hidden,
            parent_run_id=self._parent,
            tags=list(tags or self._outer.get("tags", ())),
            metadata=dict(metadata or self._outer.get("metadata", {})),
        )
        return ShownRun(manager, self._guard)

    def show_whole(self, text: str) -> None:
        """Only to event streams, since LangGraph's shows a node's finished message by itself."""
        self.hidden = [h for h in self.hidden if isinstance(h, AsyncCallbackHandler)]
        if self.hidden and text:
            run = self.run()
            run.show(text)
            run.end()


class ShownRun:
    """Passes checked text on as the tokens of a chat model, which is what clients listen for."""

    def __init__(self, manager: CallbackManager, guard: Guard) -> None:
        self._manager, self._about = manager, {"name": _NAME, "guard": id(guard)}
        self._run: Any = None
        self._shown: list[AIMessageChunk] = []

    @staticmethod
    def is_checked(serialized: Any, guard: Guard) -> bool:
        """Whether the model that starts is one of these, for the same guard."""
        return bool(serialized == {"name": _NAME, "guard": id(guard)})

    def show(self, part: str | AIMessageChunk) -> None:
        if not self._manager.handlers:
            return
        if self._run is None:
            [self._run] = self._manager.on_chat_model_start(self._about, [[]], name=_NAME)
        chunk = AIMessageChunk(content=part) if isinstance(part, str) else part
        chunk.id = chunk.id or (self._shown[0].id if self._shown else f"lc_run--{self._run.run_id}")
        self._shown.append(chunk)
        self._run.on_llm_new_token(str(chunk.text), chunk=ChatGenerationChunk(message=chunk))

    def end(self) -> None:
        if self._run:
            message = self._shown[0] + self._shown[1:]
            self._run.on_llm_end(LLMResult(generations=[[ChatGenerationChunk(message=message)]]))
            self._run = None


class _Relay(AsyncCallbackHandler):
    """Lets an event stream keep its retriever, tool and custom events."""

    run_inline = True
    ignore_chain = ignore_llm = ignore_chat_model = True

    def __init__(self, handler: AsyncCallbackHandler, parent: UUID | None) -> None:
        for name in _RELAYED:
            setattr(self, name, _reparented(getattr(handler, name), parent))


def _reparented(event: Any, parent: UUID | None) -> Any:
    async def relay(*args: Any, **kwargs: Any) -> None:
        if "parent_run_id" in kwargs:
            kwargs["parent_run_id"] = parent
        await event(*args, **kwargs)

    return relay


@contextmanager
def child_config(config: RunnableConfig | None) -> Iterator[None]:
    """Set the config that runnables inherit when they are given none, or merge into their own."""
    before = var_child_runnable_config.get()
    var_child_runnable_config.set(config)
    try:
        yield
    finally:
        var_child_runnable_config.set(before)
