"""What LlamaIndex did to answer one request."""

from __future__ import annotations

import math
import time
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llama_index.core.response_synthesizers import BaseSynthesizer
from llama_index.core.schema import NodeWithScore

from rag_guard import Guard, Hop, Pipeline, Retrieved
from rag_guard_llamaindex.prompts import Prompt
from rag_guard_llamaindex.sources import Sources

_current: ContextVar[Run | None] = ContextVar("rag_guard_run", default=None)


@dataclass
class Retrieval:
    query: str
    documents: list[tuple[str, float | None]]
    """Ids and scores, copied because a reranker overwrites the scores in its nodes."""
    ms: float | None = None

    @classmethod
    def of(cls, query: str, nodes: list[NodeWithScore], ms: float | None = None) -> Retrieval:
        finite = (n.score if math.isfinite(n.score or 0) else None for n in nodes)
        return cls(query, list(zip((n.node_id for n in nodes), finite, strict=True)), ms)


class Run:
    """Lives in a context variable, so that concurrent requests share nothing."""

    def __init__(self, guard: Guard | None = None) -> None:
        self.guards = [guard] if guard else []
        """Those that will check the answer."""
        self.wrapped = guard is not None
        """Whether a wrapper started it, as opposed to the callback handler."""
        self.has_wrapper = False
        """Whether a wrapper was called within it."""
        self.parent = Run.current()
        self.sources = Sources()
        self.retrievals: list[Retrieval] = []
        self.relevance: dict[str, dict[str, float]] = {}
        """By query, then by node id."""
        self.synthesizer: BaseSynthesizer | None = None
        """The last to be called, which wrote the answer."""
        self.model: str | None = None
        self.prompts: list[Prompt] = []
        self.written: list[str] = []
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
    def current() -> Run | None:
        run = _current.get()
        # A task keeps the variables of the request that started it, even after that has ended.
        return run if run and run._active else None

    @staticmethod
    def latest() -> Run | None:
        """The request in which this thread or task was started, though it may have returned."""
        return _current.get()

    @staticmethod
    def enclosing() -> Iterator[Run]:
        """The current request, and those that it is a part of."""
        run = Run.current()
        while run:
            yield run
            run = run.parent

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

    def answering(self, answer: str | None, done: int = 0) -> Prompt | None:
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
        times = [each.ms for each in self.retrievals if each.ms is not None]
        inputs = [count for _, count, _ in self.usage if count is not None]
        outputs = [count for _, _, count in self.usage if count is not None]
        return Pipeline(
            hops=tuple(map(self._hop, self.retrievals)),
            model=self.model,
            input_tokens=sum(inputs) if inputs else None,
            output_tokens=sum(outputs) if outputs else None,
            retrieval_ms=sum(times) if times else None,
            generation_ms=self.generation_ms,
            total_ms=ms_since(self._started),
        )

    def _hop(self, retrieval: Retrieval) -> Hop:
        relevance = self.relevance.get(retrieval.query, {})
        documents = tuple(
            Retrieved(id=id, score=score, relevance=relevance.get(id))
            for id, score in retrieval.documents
        )
        return Hop(query=retrieval.query, documents=documents, latency_ms=retrieval.ms)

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
