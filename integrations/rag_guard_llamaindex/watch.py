"""Fills the current `EngineLog` from LlamaIndex's instrumentation.

A response names neither its queries, its prompt nor its model, and the parts of an engine are
private, so this is the one way to learn them. Outside a guarded request or an agent's run it does
nothing. The dispatcher swallows exceptions, so nothing is enforced here.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from typing import Any

from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.instrumentation import get_dispatcher  # type: ignore[attr-defined]
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.instrumentation.events import llm
from llama_index.core.llms import LLM, ChatMessage
from llama_index.core.prompts import BasePromptTemplate
from llama_index.core.response_synthesizers import BaseSynthesizer

from rag_guard.integration import to_hop
from rag_guard_llamaindex import _compat
from rag_guard_llamaindex._compat import MethodSpan, SpanListener
from rag_guard_llamaindex.run import EngineLog, LLMCall, TemplateCall, ms_since

_INPUT = ("prompt_tokens", "input_tokens", "prompt_token_count")
_OUTPUT = ("completion_tokens", "output_tokens", "candidates_token_count")
_installing = threading.Lock()


def install(*listeners: type[SpanListener]) -> None:
    """Join the dispatcher, once."""
    root = get_dispatcher()
    wanted: list[type[SpanListener]] = [_SpanCollector, *listeners]
    with _installing:
        for listener in wanted:
            if not any(isinstance(each, listener) for each in root.span_handlers):
                root.add_span_handler(listener())
        if not any(isinstance(each, _LLMCollector) for each in root.event_handlers):
            root.add_event_handler(_LLMCollector())


class _SpanCollector(SpanListener):
    def entered(self, span: MethodSpan) -> None:
        if span.reads_chat_stream and (log := EngineLog.latest()) and log.takes_stream:
            # Left alone, the engine would read the model to its end whatever the guard decides.
            log.takes_stream, log.stream = False, _compat.take_stream(span.instance)
        prompt = span.arguments.get("prompt")
        for log in EngineLog.enclosing():
            _, within, synthesizes = log.spans.get(span.parent_id, (0, 0, False))
            retrieves = span.calls(BaseRetriever, "retrieve", "aretrieve")
            synthesizes = synthesizes or isinstance(span.instance, BaseSynthesizer)
            log.spans[span.id] = time.perf_counter(), within + retrieves, synthesizes
            if span.calls(BaseSynthesizer, "synthesize", "asynthesize"):
                log.sources.prompted(list(span.arguments.get("nodes", ())), log.generated)
                log.queries.append(span.query)
            elif isinstance(span.instance, LLM) and isinstance(prompt, BasePromptTemplate):
                # This is `predict` or one of its relatives.
                template = TemplateCall(
                    span.instance, prompt, span.arguments.get("prompt_args") or {}
                )
                log.prompts.append(LLMCall(len(log.generated), synthesizes, template))

    def left(self, span: MethodSpan, result: Any) -> None:
        for log in EngineLog.enclosing():
            if span.id in log.spans:
                self._note(log, span, result)

    def _note(self, log: EngineLog, span: MethodSpan, result: Any) -> None:
        started, retrievers, _ = log.spans.pop(span.id)
        if result is None:
            return
        if span.calls(BaseRetriever, "retrieve", "aretrieve"):
            # What a fusion retriever's parts return is not what the engine gets.
            outermost = retrievers == 1
            log.sources.saw(result, retrieved=outermost)
            if outermost:
                log.hops.append(to_hop(span.query, result, started))
        elif span.calls(BaseQueryEngine, "query", "aquery"):
            log.sources.answered(result)
        elif span.calls(BaseSynthesizer, "synthesize", "asynthesize"):
            log.sources.synthesized(result)
            log.synthesizer, log.generation_ms = span.instance, ms_since(started)
        elif span.calls(BaseLLM, "chat", "achat", "complete", "acomplete"):
            log.generation_ms = ms_since(started)


class _LLMCollector(BaseEventHandler):
    def handle(self, event: Any, **_: Any) -> None:
        for log in EngineLog.enclosing():
            if isinstance(event, llm.LLMChatStartEvent | llm.LLMCompletionStartEvent):
                name = event.model_dict.get("model_name") or event.model_dict.get("model")
                log.model = name if isinstance(name, str) and name != "unknown" else None
                _note_prompt(log, event)
            elif isinstance(event, llm.LLMChatEndEvent | llm.LLMCompletionEndEvent):
                _count_tokens(log, event.response)
                _note_reply(log, event)


def _note_prompt(
    log: EngineLog, event: llm.LLMChatStartEvent | llm.LLMCompletionStartEvent
) -> None:
    # One call is reported by each layer that it passes, and the first has the most structure.
    last = log.prompts[-1] if log.prompts and log.prompts[-1].reply is None else None
    if isinstance(event, llm.LLMCompletionStartEvent):
        if last is None:
            log.prompts.append(LLMCall(len(log.generated), sent=[ChatMessage(event.prompt)]))
    elif last and last.sent is None:
        last.sent = list(event.messages)
    elif not (last and last.sent == event.messages):
        log.prompts.append(LLMCall(len(log.generated), sent=list(event.messages)))


def _note_reply(log: EngineLog, event: llm.LLMChatEndEvent | llm.LLMCompletionEndEvent) -> None:
    if isinstance(event, llm.LLMCompletionEndEvent):
        reply, told = event.response.text, [event.prompt]
    else:
        reply = (event.response and event.response.message.content) or ""
        told = [each.content or "" for each in event.messages if each.role != "assistant"]
    if log.prompts and log.prompts[-1].reply is None:
        log.prompts[-1].reply = reply
    reply = reply.strip()
    if reply and reply not in log.generated and not any(reply in each for each in told):
        log.generated.append(reply)


def _count_tokens(log: EngineLog, reply: Any) -> None:
    if reply is None:
        return
    places = (
        _field(reply.raw, "usage"),
        _field(reply.raw, "usage_metadata"),
        reply.additional_kwargs,
    )
    counts = [
        next((n for p in places for name in names if isinstance(n := _field(p, name), int)), None)
        for names in (_INPUT, _OUTPUT)
    ]
    # A model that builds `chat` on `complete` reports one call twice.
    raw = reply.raw if reply.raw is not None else (str(reply).removeprefix("assistant: "), *counts)
    if not any(
        seen is raw or (isinstance(raw, tuple) and seen == raw) for seen, _, _ in log.usage[-1:]
    ):
        log.usage.append((raw, counts[0], counts[1]))


def _field(holder: object, name: str) -> object:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
