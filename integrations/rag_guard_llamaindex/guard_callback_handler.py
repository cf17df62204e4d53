"""Scores and flags the answers of engines that are not wrapped."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Unpack

from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse
from llama_index.core.callbacks.base_handler import BaseCallbackHandler
from llama_index.core.chat_engine.types import (
    AgentChatResponse,
    BaseChatEngine,
    StreamingAgentChatResponse,
)

from rag_guard import Action, CheckOptions, Guard, GuardError, Verdict
from rag_guard_llamaindex._check import EngineCheck, EngineSetup, FindContexts, guard_stream
from rag_guard_llamaindex._compat import MethodSpan, SpanListener
from rag_guard_llamaindex._engine_log import EngineLog, install
from rag_guard_llamaindex._responses import KEY, RESPONSES


class GuardCallbackHandler(BaseCallbackHandler):
    """Checks and records the answer of each query or chat turn that it hears of.

    It cannot withhold an answer; `GuardedQueryEngine` and `GuardedChatEngine` do, and take the
    same options.

    Set it before you build the engines. It does not see an agent's final answer. Under `aquery` and
    `achat`, the check ends just after the response returns, so use `on_verdict` or `guard.flush()`.
    """

    def __init__(
        self, guard: Guard, *, contexts: FindContexts | None = None, **options: Unpack[CheckOptions]
    ) -> None:
        super().__init__(event_starts_to_ignore=[], event_ends_to_ignore=[])
        self._setup = EngineSetup(guard, contexts, options)
        install(_QueryObserver)

    def __deepcopy__(self, memo: object) -> GuardCallbackHandler:
        return self

    # Callbacks say that this handler is attached to a request. They lack the answer of a chat
    # engine, a custom engine or an empty retrieval, so the rest comes from `_QueryObserver`.
    def start_trace(self, trace_id: str | None = None) -> None:
        for log in EngineLog.enclosing():
            if isinstance(log, _ObservedQuery) and self not in log.checks:
                log.checks[self] = EngineCheck(self._setup, log.question, log)
                log.guards.append(self._setup.guard)

    def on_event_start(
        self, event_type: Any, payload: Any = None, event_id: str = "", *_: Any, **__: Any
    ) -> str:
        self.start_trace()
        return event_id

    def on_event_end(self, *_: Any, **__: Any) -> None:
        pass

    def end_trace(self, *_: Any, **__: Any) -> None:
        pass

    def _observe(self, check: EngineCheck, request: _ObservedQuery, response: Any) -> None:
        listener = check.options.get("on_verdict")
        metadata: dict[str, Any] = {}

        def on_verdict(verdict: Verdict) -> object:
            metadata[KEY] = verdict
            if verdict.action == Action.BLOCK and check.guard.settings.mode == "enforce":
                self._setup.warn_once(
                    "An answer earned a block and was served, since GuardCallbackHandler can only "
                    "score and flag. Wrap the engine in GuardedQueryEngine or GuardedChatEngine "
                    "to withhold such answers."
                )
            return listener and listener(verdict)

        check.options.update(enforce=False, on_verdict=on_verdict)
        if isinstance(request.span.instance, BaseChatEngine):
            check.chat_engine = request.span.instance
        if isinstance(response, StreamingResponse | AsyncStreamingResponse):
            guard_stream(check, response, response)
            return
        arguments = check.arguments(response)
        if isinstance(response, (*RESPONSES, AgentChatResponse)):
            metadata.update(response.metadata or {}, **{KEY: None})
            response.metadata = metadata
        if request.on_loop:
            check.guard.submit(**arguments)
        else:
            check.guard.check(**arguments)


class _ObservedQuery(EngineLog):
    """The outermost query or chat turn. Those within it produce parts, not answers."""

    def __init__(self, span: MethodSpan) -> None:
        super().__init__()
        self.span, self.question = span, span.query
        self.on_loop = span.method.startswith("a")
        self.checks: dict[GuardCallbackHandler, EngineCheck] = {}
        self.scope = ExitStack()

    def answered(self, response: Any) -> None:
        checks, self.checks = self.checks, {}
        if not (self.has_wrapper and _has_verdict(response)):
            for handler, check in checks.items():
                try:
                    handler._observe(check, self, response)
                except Exception as error:
                    # The dispatcher would swallow it without a word.
                    cause = error if isinstance(error, GuardError) else type(error).__name__
                    handler._setup.warn_once(f"An answer went unchecked ({cause}).")


class _QueryObserver(SpanListener):
    def entered(self, span: MethodSpan) -> None:
        chats = span.calls(BaseChatEngine, "chat", "achat", "stream_chat", "astream_chat")
        if (chats or span.calls(BaseQueryEngine, "query", "aquery")) and not _in_request():
            request = _ObservedQuery(span)
            request.scope.enter_context(request.active())
        elif span.reads_chat_stream and isinstance(latest := EngineLog.latest(), _ObservedQuery):
            _watch_chat_stream(latest, span.instance)

    def left(self, span: MethodSpan, result: Any) -> None:
        request = EngineLog.latest()
        if not isinstance(request, _ObservedQuery):
            return
        if span.id == request.span.id:
            request.scope.close()
            if result is not None and not isinstance(result, StreamingAgentChatResponse):
                request.answered(result)
        elif span.reads_chat_stream and span.instance.is_done:
            chat = span.instance
            request.answered(AgentChatResponse(chat.response, chat.sources, chat.source_nodes))


def _in_request() -> bool:
    """An agent's call of a tool is no request: the handler does not check the agent's answer."""
    return any(log.wrapped or isinstance(log, _ObservedQuery) for log in EngineLog.enclosing())


def _watch_chat_stream(request: _ObservedQuery, chat: Any) -> None:
    """Count the model's time and tokens, which it spends in the engine's own thread or task."""
    if chat.chat_stream is not None:
        chat.chat_stream = request.read(chat.chat_stream)
    else:
        chat.achat_stream = request.aread(chat.achat_stream)


def _has_verdict(response: Any) -> bool:
    """Whether a wrapper has checked this very answer, which a router or chat engine passed on."""
    outputs = response.sources if isinstance(response, AgentChatResponse) else []
    candidates = [response, *(each.raw_output for each in outputs)]
    return any(KEY in (getattr(each, "metadata", None) or {}) for each in candidates)
