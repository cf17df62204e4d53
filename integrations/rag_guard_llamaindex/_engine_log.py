"""What LlamaIndex did to answer one request, as told by its instrumentation.

A response names neither its queries, its prompt nor its model, and the parts of an engine are
private, so this is the one way to learn them. Outside a guarded request or an agent's run it does
nothing. The dispatcher swallows exceptions, so nothing is enforced here.
"""

from __future__ import annotations

import threading
import time
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.instrumentation import get_dispatcher  # type: ignore[attr-defined]
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.instrumentation.events import llm
from llama_index.core.llms import LLM, ChatMessage, MessageRole
from llama_index.core.prompts import BasePromptTemplate
from llama_index.core.response_synthesizers import BaseSynthesizer

from rag_guard import Guard, Hop, Passage, Pipeline
from rag_guard.integration import to_hop, to_pipeline
from rag_guard_llamaindex import _compat
from rag_guard_llamaindex._compat import MethodSpan, SpanListener
from rag_guard_llamaindex._hosted_tools import field_of, hosted_results
from rag_guard_llamaindex._responses import NodeTracker

LONG = 20
"""A text of this many characters does not occur in another by chance."""

_current: ContextVar[EngineLog | None] = ContextVar("rag_guard_run", default=None)

_INPUT = ("prompt_tokens", "input_tokens", "prompt_token_count")
_OUTPUT = ("completion_tokens", "output_tokens", "candidates_token_count")
_REPLIES = (
    *(llm.LLMChatInProgressEvent, llm.LLMChatEndEvent),
    *(llm.LLMCompletionInProgressEvent, llm.LLMCompletionEndEvent),
)
_installing = threading.Lock()


@dataclass
class TemplateCall:
    """The arguments of `LLM.predict` and its relatives."""

    llm: LLM
    template: BasePromptTemplate
    values: Mapping[str, Any]

    def messages(self) -> list[ChatMessage]:
        """The prompt with its roles, which the string for a completion model has lost."""
        system = self.llm.system_prompt
        first = [ChatMessage(role=MessageRole.SYSTEM, content=system)] if system else []
        return [*first, *self.template.format_messages(llm=self.llm, **self.values)]


@dataclass
class LLMCall:
    """What a model was sent, and its reply once that is complete."""

    generated: int
    """How many of the log's generated texts were there before it."""
    synthesizes: bool = False
    template: TemplateCall | None = None
    sent: list[ChatMessage] | None = None
    reply: str | None = None

    def messages(self) -> list[ChatMessage]:
        if self.sent is None:
            self.sent = self.template.messages() if self.template else []
        return self.sent

    def chunks(self, texts: Iterable[str]) -> Iterator[str]:
        """The template's values that were made by splitting and joining `texts`."""
        whole = "\n".join(texts)
        for value in self.template.values.values() if self.template else ():
            parts = value if isinstance(value, list) else [value]
            lines = (line.strip() for part in parts for line in str(part).split("\n"))
            # A short value of the application's own may be in a text by chance.
            if (self.synthesizes or len(str(value)) >= LONG) and all(x in whole for x in lines):
                yield str(value)


class EngineLog:
    """What happened in one request. It is in a context variable, so requests share nothing."""

    def __init__(self, guard: Guard | None = None, hosted: list[Passage] | None = None) -> None:
        self.guards = [guard] if guard else []
        """Those that will check the answer."""
        self.wrapped = guard is not None
        """Whether a wrapper started it, as opposed to the callback handler."""
        self.has_wrapper = False
        """Whether a wrapper was called within it."""
        self.parent = EngineLog.current()
        self.sources = NodeTracker()
        self.hops: list[Hop] = []
        """Made as each retriever returns, because a reranker overwrites the nodes' scores."""
        self.relevance: dict[str | None, dict[str | None, float]] = {}
        """By query, then by node id."""
        self.synthesizer: BaseSynthesizer | None = None
        """The last to be called, which wrote the answer."""
        self.model: str | None = None
        self.prompts: list[LLMCall] = []
        self.generated: list[str] = []
        """The models' replies, but for those that only copy from their prompt."""
        self.hosted = [] if hosted is None else hosted
        """What the provider's own tools found, such as a file search."""
        self.queries: list[str] = []
        """What the synthesizers were asked, which a model may have rephrased."""
        self.usage: list[tuple[object, int | None, int | None]] = []
        """For each call of a model: its reply, and its input and output tokens."""
        self.spans: dict[str, tuple[float, int, bool]] = {}
        """Each open span's start, its depth in retrievers, and whether a synthesizer holds it."""
        self.generation_ms: float | None = None
        self.takes_stream = False
        """Whether a chat engine's stream is to be put in `stream` before the engine reads it."""
        self.stream: Any = None
        self._started = time.perf_counter()
        self._active: list[None] = []
        """An item for each thread or task that is working on it."""

    @staticmethod
    def current() -> EngineLog | None:
        log = _current.get()
        # A task keeps the variables of the request that started it, even after that has ended.
        return log if log and log._active else None

    @staticmethod
    def latest() -> EngineLog | None:
        """The request in which this thread or task was started, though it may have returned."""
        return _current.get()

    @staticmethod
    def enclosing() -> Iterator[EngineLog]:
        """The current request, and those that it is a part of."""
        log = EngineLog.current()
        while log:
            yield log
            log = log.parent

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        self._active.append(None)
        try:
            yield
        finally:
            self._active.pop()
            # The garbage collector closes an abandoned coroutine in some other context.
            with suppress(ValueError):
                _current.reset(token)

    def read(self, tokens: Iterable[str]) -> Generator[str]:
        """Pull a stream as part of this request: the model runs only while it is pulled."""
        iterator = iter(tokens)
        try:
            while True:
                with self._generating():
                    try:
                        token = next(iterator)
                    except StopIteration:
                        return
                yield token
        finally:
            getattr(iterator, "close", lambda: None)()

    async def aread(self, tokens: AsyncIterable[str]) -> AsyncGenerator[str]:
        iterator = aiter(tokens)
        try:
            while True:
                with self._generating():
                    try:
                        token = await anext(iterator)
                    except StopAsyncIteration:
                        return
                yield token
        finally:
            if close := getattr(iterator, "aclose", None):
                await close()

    def answering(self, answer: str | None, done: int = 0) -> LLMCall | None:
        """The call that wrote `answer`. That of a stream comes after the first `done` calls.

        Not simply the last: an evaluator or a memory may call a model after it.
        """
        answer = answer and answer.strip()
        for prompt in reversed(self.prompts[done:]):
            reply = (prompt.reply or "").strip()
            if answer is None or (answer and reply and (reply in answer or answer in reply)):
                return prompt
        return None

    def pipeline(self) -> Pipeline:
        hops = [self._with_relevance(hop) for hop in self.hops]
        tokens = [usage[1:] for usage in self.usage]
        return to_pipeline(
            hops, tokens, self._started, model=self.model, generation_ms=self.generation_ms
        )

    def _with_relevance(self, hop: Hop) -> Hop:
        if not (scores := self.relevance.get(hop.query)):
            return hop
        scored = (d.model_copy(update={"relevance": scores.get(d.id)}) for d in hop.documents)
        return hop.model_copy(update={"documents": tuple(scored)})

    @contextmanager
    def _generating(self) -> Iterator[None]:
        # Only the wait for the model counts, not the checks or a slow client.
        before, started = self.generation_ms or 0, time.perf_counter()
        try:
            with self.active():
                yield
        finally:
            self.generation_ms = before + ms_since(started)


def ms_since(started: float) -> float:
    return 1000 * (time.perf_counter() - started)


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
            if isinstance(event, _REPLIES) and event.response is not None:
                log.hosted += [p for p in hosted_results(event.response) if p not in log.hosted]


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
        field_of(reply.raw, "usage"),
        field_of(reply.raw, "usage_metadata"),
        reply.additional_kwargs,
    )
    counts = [
        next((n for p in places for name in names if isinstance(n := field_of(p, name), int)), None)
        for names in (_INPUT, _OUTPUT)
    ]
    # A model that builds `chat` on `complete` reports one call twice.
    raw = reply.raw if reply.raw is not None else (str(reply).removeprefix("assistant: "), *counts)
    if not any(
        seen is raw or (isinstance(raw, tuple) and seen == raw) for seen, _, _ in log.usage[-1:]
    ):
        log.usage.append((raw, counts[0], counts[1]))
