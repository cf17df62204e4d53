"""Turns one request to an engine, and the application's options for it, into a check."""

from __future__ import annotations

import logging
import weakref
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from typing import Any, Unpack

from llama_index.core.base.response.schema import (
    AsyncStreamingResponse,
    PydanticResponse,
    StreamingResponse,
)
from llama_index.core.chat_engine.types import StreamingAgentChatResponse
from llama_index.core.llms import ChatMessage
from llama_index.core.schema import NodeWithScore, TextNode

from rag_guard import (
    AsyncGuardedStream,
    CheckOptions,
    Guard,
    GuardedStream,
    Passage,
    Served,
    Verdict,
)
from rag_guard.integration import WarnOnce, current_trace, to_passages
from rag_guard_llamaindex import _compat
from rag_guard_llamaindex._compat import duplicate
from rag_guard_llamaindex._engine_log import EngineLog
from rag_guard_llamaindex._evidence import prompt_parts
from rag_guard_llamaindex._responses import (
    KEY,
    atokens_of,
    for_metadata,
    real_nodes,
    safe_metadata,
    served,
    text_of,
    tokens_of,
)

logger = logging.getLogger("rag_guard.llamaindex")

FindContexts = Callable[[Any], Any]
"""Takes the engine's response, and returns `contexts` as `Guard.check` takes them."""

_requested: ContextVar[Mapping[str, Any] | None] = ContextVar("rag_guard_options", default=None)

_STREAMS = (StreamingResponse, AsyncStreamingResponse, StreamingAgentChatResponse)


@contextmanager
def check_options(**options: Unpack[CheckOptions]) -> Iterator[None]:
    """Give `id`, `user_id`, `tags` or any option of `Guard.check` to the requests in the block.

    It holds for this thread or task, and reaches an engine that another engine or an agent calls.
    """
    token = _requested.set(_merged(_requested.get() or {}, _known(options)))
    try:
        yield
    finally:
        _requested.reset(token)


class EngineSetup:
    """A guard, and how one wrapper or handler is to call it."""

    def __init__(
        self, guard: Guard, contexts: FindContexts | None, options: Mapping[str, Any]
    ) -> None:
        if not isinstance(guard, Guard):
            raise TypeError(f"guard must be a Guard, not a {type(guard).__name__}")
        if contexts is not None and not callable(contexts):
            raise TypeError("contexts must be a function that takes the response")
        self.guard, self.contexts, self._options = guard, contexts, _known(options)
        self.warn_once = WarnOnce(logger)

    def options(self) -> dict[str, Any]:
        """Those of the request that is being made here and now."""
        options = _merged(self._options, _requested.get() or {})
        return options if options.get("trace_id") else {**options, **current_trace()}


def _known(options: Mapping[str, Any]) -> Mapping[str, Any]:
    if unknown := options.keys() - CheckOptions.__optional_keys__:
        raise TypeError(f"unexpected argument: {', '.join(sorted(unknown))}")
    return options


def _merged(general: Mapping[str, Any], particular: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**general, **{name: v for name, v in particular.items() if v is not None}}
    both = [options.get("tags") or () for options in (general, particular)]
    tags = (tag for tags in both for tag in ([tags] if isinstance(tags, str) else tags))
    merged["tags"] = tuple(dict.fromkeys(tags))
    merged["metadata"] = {**(general.get("metadata") or {}), **(particular.get("metadata") or {})}
    return merged


class EngineCheck:
    """One request to an engine, turned into one call of the guard.

    Make it before the engine returns: the trace is gone by the time that a stream is read.
    """

    def __init__(self, setup: EngineSetup, question: str, log: EngineLog | None = None) -> None:
        self._setup, self.guard, self.question = setup, setup.guard, question
        self.log = log or EngineLog(setup.guard)
        self.options = setup.options()
        for outer in EngineLog.enclosing() if log is None else ():
            outer.has_wrapper = True
            if outer.wrapped:
                self.options.pop("id", None)  # It names the outer wrapper's answer.
        self.chat_engine: object = None
        self.history: list[ChatMessage] = []
        """The chat's earlier turns, of which a prompt may hold only some."""
        self._passages: tuple[Passage, ...] | None = None
        self._done = 0
        """How many calls of a model had ended when a stream was returned."""
        self._second: Any = None

    @property
    def withholds(self) -> bool:
        """Whether the user must not see unchecked parts of a stream."""
        settings = self.guard.settings
        enforced = settings.mode == "enforce" and self.options.get("enforce", True)
        return bool(enforced and settings.stream != "after")

    def serve(self, response: Any) -> Any:
        """What the user gets in place of `response`. A stream is checked as it is read."""
        if isinstance(response, StreamingResponse | AsyncStreamingResponse):
            return guard_stream(self, response, duplicate(response))
        verdict = self.guard.check(**self.arguments(response, self._regenerate))
        return self._served(response, verdict)

    async def aserve(self, response: Any) -> Any:
        if isinstance(response, StreamingResponse | AsyncStreamingResponse):
            return guard_stream(self, response, duplicate(response))
        verdict = await self.guard.acheck(**self.arguments(response, self._aregenerate))
        return self._served(response, verdict)

    def stream(
        self, response: Any, tokens: Iterable[str], ended: Callable[[Verdict], None]
    ) -> GuardedStream:
        arguments = self._stream_arguments(response, self._regenerate, ended)
        return self.guard.stream(self.log.read(tokens), **arguments)

    def astream(
        self, response: Any, tokens: AsyncIterable[str], ended: Callable[[Verdict], None]
    ) -> AsyncGuardedStream:
        arguments = self._stream_arguments(response, self._aregenerate, ended)
        return self.guard.astream(self.log.aread(tokens), **arguments)

    def arguments(self, response: Any, regenerate: Any = None) -> dict[str, Any]:
        """Those of `Guard.check`. What cannot be read leaves the answer unchecked, and says so."""
        found: dict[str, Any] = {"question": self.question, "answer": "", "contexts": None}
        try:
            found["answer"] = answer = text_of(response)
            if answer is None and not isinstance(response, _STREAMS):
                found["unchecked"] = f"the engine returned a {type(response).__name__}"
                self._setup.warn_once(
                    f"Answers are unchecked, because {found['unchecked']}. Return a Response."
                )
            else:
                self._passages = self._contexts(response)
                if answer is None:
                    prompts = self.log.prompts
                    self._done = len(prompts) - bool(prompts and prompts[-1].reply is None)
                found.update(self._evidence(answer))
                if answer is not None:
                    self._warn_if_unknown(found)
            found["pipeline"] = self.log.pipeline()
        except Exception as error:
            found["unchecked"] = f"reading the response raised {type(error).__name__}"
            self._setup.warn_once(f"Answers are unchecked, because {found['unchecked']}.")
        if self.log.synthesizer and self._passages:
            found["regenerate"] = regenerate
        arguments = {**found, **self.options}
        on_block = arguments.get("on_block") or self.guard.settings.on_block
        if isinstance(response, PydanticResponse) and on_block == "trim":
            arguments["on_block"] = "fallback"  # An object with parts cut out fits no schema.
        return arguments

    def _contexts(self, response: Any) -> Any:
        if self._setup.contexts:
            return to_passages(self._setup.contexts(response))
        nodes = list(getattr(response, "source_nodes", None) or ())
        return to_passages(self.log.sources.evidence(nodes))

    def _evidence(self, answer: str | None) -> dict[str, Any]:
        log = self.log
        # A structured answer is not the text of a reply.
        synthesized = (each for each in reversed(log.prompts) if each.synthesizes)
        prompt = log.answering(answer, self._done) or next(synthesized, None)
        if prompt is None:
            turns = {"history": self.history} if "history" not in self.options else {}
            return {"question": self.question, "contexts": self._passages, **turns}
        prefix = _compat.prefix_messages(self.chat_engine)
        found = prompt_parts(log, self.question, prompt, prefix)
        found.earlier = found.earlier or [each for each in self.history if each.role != "system"]
        memory = next(iter(_compat.memories_of(self.chat_engine).values()), None)
        found.recall(memory, self.history)
        # The messages take the place of the history with which a stream was started.
        history = self.options.get("history")
        return {"question": None, "history": history, **found.arguments(self._passages or ())}

    def _warn_if_unknown(self, found: Mapping[str, Any]) -> None:
        if found.get("contexts") is None:
            self._setup.warn_once(
                "Answers are unchecked, because the engine shows no sources. Return them in "
                "source_nodes, or give contexts=, a function from the response to its passages."
            )

    def _stream_arguments(
        self, response: Any, regenerate: Any, ended: Callable[[Verdict], None]
    ) -> dict[str, Any]:
        arguments = self.arguments(response, regenerate)
        del arguments["answer"]
        listener = arguments.get("on_verdict")

        def seen() -> tuple[int, int]:
            return len(self.log.prompts), len(self.log.hosted)

        known = {**arguments, "seen": seen()}

        def on_verdict(verdict: Verdict) -> object:
            self._warn_if_unknown(known)
            ended(verdict)
            return listener and listener(verdict)

        def refresh() -> dict[str, Any]:
            changes = {"pipeline": self.options.get("pipeline") or self.log.pipeline()}
            # The model may be called only when the first token is asked for, and search later.
            if (now := seen()) != known["seen"] and not arguments.get("unchecked"):
                changes.update(self._evidence(None))
                known.update(changes, seen=now)
            return changes

        return {**arguments, "on_verdict": on_verdict, "refresh": refresh}

    def _again(self, note: str) -> dict[str, Any]:
        """The last step alone is repeated, on the real passages: no retrieval, no tool."""
        nodes = [
            NodeWithScore(node=TextNode(text=each.text), score=each.score)
            for each in self._passages or ()
        ]
        return {"query": f"{self.question}\n\n{note}", "nodes": nodes}

    def _regenerate(self, note: str) -> str | None:
        assert self.log.synthesizer
        second = self.log.synthesizer.synthesize(**self._again(note))
        self._second = second.get_response() if isinstance(second, StreamingResponse) else second
        return text_of(self._second)

    async def _aregenerate(self, note: str) -> str | None:
        assert self.log.synthesizer
        second = await self.log.synthesizer.asynthesize(**self._again(note))
        if isinstance(second, AsyncStreamingResponse):
            second = await second.get_response()
        self._second = second
        return text_of(second)

    def _served(self, response: Any, verdict: Verdict) -> Any:
        result = served(response, verdict, self.log.sources)
        repaired = verdict.served == Served.REPAIRED and isinstance(result, PydanticResponse)
        if repaired and isinstance(self._second, PydanticResponse):
            return PydanticResponse(self._second.response, result.source_nodes, result.metadata)
        return result


def guard_stream(check: EngineCheck, response: Any, result: Any) -> Any:
    """Make `result` stream the checked tokens of `response`, which may be the same object."""
    sources = check.log.sources
    original = duplicate(response)
    if check.withholds:
        result.source_nodes = real_nodes(original, sources)
        result.metadata = safe_metadata(original, sources, None)
    result.metadata = metadata = {**(result.metadata or {}), KEY: None}
    # Weakly, so that dropping the response closes its stream at once and stops the model.
    held = weakref.ref(result)
    texts: list[str] = []

    def ended(verdict: Verdict) -> None:
        if check.withholds and verdict.served == Served.ORIGINAL:
            metadata.update(original.metadata)
            if (response := held()) is not None:
                response.source_nodes = original.source_nodes
        metadata[KEY] = for_metadata(verdict)

    def drained(verdict: Verdict | None) -> None:
        # The framework forgets a stream that was read through `response_gen`.
        texts.append(verdict.text if verdict else "")
        if (response := held()) is not None:
            response.response_txt = texts[0]

    def pieces(stream: GuardedStream) -> Generator[str]:
        with stream:
            yield from stream
        drained(stream.verdict)

    async def apieces(stream: AsyncGuardedStream) -> AsyncGenerator[str]:
        async with stream:
            async for piece in stream:
                yield piece
        drained(stream.verdict)

    if isinstance(original, StreamingResponse):
        result.response_gen = pieces(check.stream(original, tokens_of(original), ended))
    else:
        tokens = apieces(check.astream(original, atokens_of(original), ended))

        async def async_response_gen() -> AsyncGenerator[str]:
            """Unlike the framework's, closing it closes the stream."""
            for text in texts:
                yield text
            async with aclosing(tokens):
                async for token in tokens:
                    yield token

        result.response_gen, result.async_response_gen = tokens, async_response_gen
        _compat.renew_lock(result)
    result.response_txt = None
    return result
