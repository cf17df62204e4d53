"""Fills the current `Run` from LlamaIndex's instrumentation.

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
from rag_guard_llamaindex._compat import Listener, Span
from rag_guard_llamaindex.run import Prompt, Run, Template, ms_since

_INPUT = ("prompt_tokens", "input_tokens", "prompt_token_count")
_OUTPUT = ("completion_tokens", "output_tokens", "candidates_token_count")
_installing = threading.Lock()


def install(*listeners: type[Listener]) -> None:
    """Join the dispatcher, once."""
    root = get_dispatcher()
    wanted: list[type[Listener]] = [_Steps, *listeners]
    with _installing:
        for listener in wanted:
            if not any(isinstance(each, listener) for each in root.span_handlers):
                root.add_span_handler(listener())
        if not any(isinstance(each, _Models) for each in root.event_handlers):
            root.add_event_handler(_Models())


class _Steps(Listener):
    def entered(self, span: Span) -> None:
        if span.reads_chat_stream and (run := Run.latest()) and run.takes_stream:
            # Left alone, the engine would read the model to its end whatever the guard decides.
            run.takes_stream, run.stream = False, _compat.take_stream(span.instance)
        prompt = span.arguments.get("prompt")
        for run in Run.enclosing():
            _, within, synthesizes = run.spans.get(span.parent_id, (0, 0, False))
            retrieves = span.calls(BaseRetriever, "retrieve", "aretrieve")
            synthesizes = synthesizes or isinstance(span.instance, BaseSynthesizer)
            run.spans[span.id] = time.perf_counter(), within + retrieves, synthesizes
            if span.calls(BaseSynthesizer, "synthesize", "asynthesize"):
                run.sources.prompted(list(span.arguments.get("nodes", ())), run.written)
                run.queries.append(span.query)
            elif isinstance(span.instance, LLM) and isinstance(prompt, BasePromptTemplate):
                # This is `predict` or one of its relatives.
                template = Template(span.instance, prompt, span.arguments.get("prompt_args") or {})
                run.prompts.append(Prompt(len(run.written), synthesizes, template))

    def left(self, span: Span, result: Any) -> None:
        for run in Run.enclosing():
            if span.id in run.spans:
                self._note(run, span, result)

    def _note(self, run: Run, span: Span, result: Any) -> None:
        started, retrievers, _ = run.spans.pop(span.id)
        if result is None:
            return
        if span.calls(BaseRetriever, "retrieve", "aretrieve"):
            # What a fusion retriever's parts return is not what the engine gets.
            outermost = retrievers == 1
            run.sources.saw(result, retrieved=outermost)
            if outermost:
                run.hops.append(to_hop(span.query, result, started))
        elif span.calls(BaseQueryEngine, "query", "aquery"):
            run.sources.answered(result)
        elif span.calls(BaseSynthesizer, "synthesize", "asynthesize"):
            run.sources.synthesized(result)
            run.synthesizer, run.generation_ms = span.instance, ms_since(started)
        elif span.calls(BaseLLM, "chat", "achat", "complete", "acomplete"):
            run.generation_ms = ms_since(started)


class _Models(BaseEventHandler):
    def handle(self, event: Any, **_: Any) -> None:
        for run in Run.enclosing():
            if isinstance(event, llm.LLMChatStartEvent | llm.LLMCompletionStartEvent):
                name = event.model_dict.get("model_name") or event.model_dict.get("model")
                run.model = name if isinstance(name, str) and name != "unknown" else None
                _note_prompt(run, event)
            elif isinstance(event, llm.LLMChatEndEvent | llm.LLMCompletionEndEvent):
                _count_tokens(run, event.response)
                _note_reply(run, event)


def _note_prompt(run: Run, event: llm.LLMChatStartEvent | llm.LLMCompletionStartEvent) -> None:
    # One call is reported by each layer that it passes, and the first has the most structure.
    last = run.prompts[-1] if run.prompts and run.prompts[-1].reply is None else None
    if isinstance(event, llm.LLMCompletionStartEvent):
        if last is None:
            run.prompts.append(Prompt(len(run.written), sent=[ChatMessage(event.prompt)]))
    elif last and last.sent is None:
        last.sent = list(event.messages)
    elif not (last and last.sent == event.messages):
        run.prompts.append(Prompt(len(run.written), sent=list(event.messages)))


def _note_reply(run: Run, event: llm.LLMChatEndEvent | llm.LLMCompletionEndEvent) -> None:
    if isinstance(event, llm.LLMCompletionEndEvent):
        reply, told = event.response.text, [event.prompt]
    else:
        reply = (event.response and event.response.message.content) or ""
        told = [each.content or "" for each in event.messages if each.role != "assistant"]
    if run.prompts and run.prompts[-1].reply is None:
        run.prompts[-1].reply = reply
    reply = reply.strip()
    if reply and reply not in run.written and not any(reply in each for each in told):
        run.written.append(reply)


def _count_tokens(run: Run, reply: Any) -> None:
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
        seen is raw or (isinstance(raw, tuple) and seen == raw) for seen, _, _ in run.usage[-1:]
    ):
        run.usage.append((raw, counts[0], counts[1]))


def _field(holder: object, name: str) -> object:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
