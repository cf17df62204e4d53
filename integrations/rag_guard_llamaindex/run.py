"""What LlamaIndex did to answer one request."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llama_index.core.llms import LLM, ChatMessage, MessageRole
from llama_index.core.prompts import BasePromptTemplate
from llama_index.core.response_synthesizers import BaseSynthesizer

from rag_guard import Guard, Hop, Pipeline
from rag_guard.integration import to_pipeline
from rag_guard_llamaindex.sources import NodeTracker

LONG = 20
"""A text of this many characters does not occur in another by chance."""

_current: ContextVar[EngineLog | None] = ContextVar("rag_guard_run", default=None)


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

    def __init__(self, guard: Guard | None = None) -> None:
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
