"""The callback handler: it scores and flags a chain without wrapping it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any
from uuid import UUID

from langchain_core.documents import Document
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config

from rag_guard import Action, AnswerBlocked, Guard, Verdict
from rag_guard_langchain._callbacks import RequestCollector, RunCollector
from rag_guard_langchain._check import AnswerCheck, CheckSetup, OnVerdict, RequestIds
from rag_guard_langchain._compat import fellow_handlers, handlers_of
from rag_guard_langchain._evidence import EvidenceReader
from rag_guard_langchain._request_log import ModelCall, RequestLog, logger, warn_once
from rag_guard_langchain._shapes import Selector

# LangChain reports no end for a run that is cancelled while it starts.
_ABANDONED_SECONDS = 3600


@dataclass
class _OpenRequest:
    root: UUID
    check: AnswerCheck
    wrapped: bool
    """Whether a `GuardedRunnable` further out checks this answer."""
    runs: list[UUID] = field(default_factory=list)
    graph: bool = False
    """Whether the root is a graph, which does not tell a callback whether it streams."""
    streaming_call: ModelCall | None = None
    """The last model to start, unless another of our classes holds its tokens back."""
    tokens: list[str] = field(default_factory=list)

    def is_streaming(self, run_id: UUID) -> bool:
        return self.streaming_call is not None and self.streaming_call.id == run_id


_FinalWork = dict[str, Any] | Callable[[], None] | None
"""What the end of a run leaves to do: the arguments of a check, or a function that blocks."""


def _ends_a_run(event: Callable[..., _FinalWork]) -> Any:
    """Make an event do its work as a coroutine if it is called on a loop, and at once if not.

    LangChain awaits a coroutine function, but drops its exceptions in a sync run. Choosing by the
    caller keeps the check off the event loop without a thread for every other event.
    """

    def run(handler: GuardCallbackHandler, *args: Any, **kwargs: Any) -> None:
        if callable(work := event(handler, *args, **kwargs)):
            work()
        elif work:
            handler._after(handler.guard.check(**work))

    async def arun(handler: GuardCallbackHandler, *args: Any, **kwargs: Any) -> None:
        if callable(work := event(handler, *args, **kwargs)):
            await asyncio.to_thread(work)
        elif work:
            handler._after(await handler.guard.acheck(**work))

    def choose(handler: GuardCallbackHandler) -> MethodType:
        on_a_loop = handler.run_inline and asyncio._get_running_loop() is not None
        return MethodType(arun if on_a_loop else run, handler)

    return property(choose)


class GuardCallbackHandler(RunCollector):
    """Checks and records the answer of each run. One handler serves any number of requests.

    A callback cannot change an answer; `GuardedRunnable` can. With `raise_on_block`, a blocked
    answer raises `AnswerBlocked`, which in a stream comes after the last token.

    That error ends a whole batch, and handlers later in the list miss the end of the run, so put
    such a handler last. A graph does not tell a callback whether it streams, so its record then
    still says `served="original"`.
    """

    def __init__(
        self,
        guard: Guard,
        *,
        question: Selector = None,
        answer: Selector = None,
        contexts: Selector = None,
        on_verdict: OnVerdict = None,
        raise_on_block: bool = False,
    ) -> None:
        super().__init__(guard)
        self._setup = CheckSetup(guard, question, answer, contexts, on_verdict, "raise")
        self.raise_error = raise_on_block
        # An inline handler goes first, and raising there would cost tracers their last event.
        self.run_inline = not raise_on_block
        self._requests: dict[UUID | None, _OpenRequest] = {}
        self._warned = False

    def __deepcopy__(self, memo: object) -> GuardCallbackHandler:
        return self

    def log_of(self, run_id: UUID | None) -> RequestLog | None:
        request = self._requests.get(run_id)
        return request.check.log if request else None

    def _join(self, run_id: UUID, given: Any, event: Mapping[str, Any]) -> RequestLog:
        # A root is any run whose parent is unknown: the handler may be bound to a part.
        if request := self._requests.get(event.get("parent_run_id")):
            request.check.ids.learn(var_child_runnable_config.get())
            if len(request.runs) == 1:
                request.graph = any(t.startswith("graph:step:") for t in event.get("tags") or ())
        else:
            self._forget_abandoned()
            handlers = fellow_handlers()
            ids = RequestIds(event.get("metadata") or {}, event.get("tags"))
            wrapped = any(
                isinstance(h, RequestCollector) and h.guard is self.guard for h in handlers
            )
            request = _OpenRequest(
                run_id, AnswerCheck(self._setup, given, RequestLog(), ids), wrapped
            )
            request.check.log.tracers.start(run_id, handlers)
        request.runs.append(run_id)
        self._requests[run_id] = request
        return request.check.log

    def _model_start(self, run_id: UUID, prompt: Sequence[Any], event: Mapping[str, Any]) -> None:
        super()._model_start(run_id, prompt, event)
        request, handlers = self._requests[run_id], handlers_of(var_child_runnable_config.get())
        if not (call := request.check.log.calls[run_id]).scope.retriever:
            held = any(isinstance(handler, RequestCollector) for handler in handlers)
            request.streaming_call, request.tokens = None if held else call, []

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **_: Any) -> None:
        super().on_llm_new_token(token, chunk=chunk, run_id=run_id)
        if (request := self._requests.get(run_id)) and request.is_streaming(run_id):
            request.tokens.append(chunk.text if chunk else str(token))

    @_ends_a_run
    def on_chain_end(self, outputs: Any, *, run_id: UUID, **event: Any) -> _FinalWork:
        return self._end(outputs, run_id, event)

    @_ends_a_run
    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> _FinalWork:
        super().on_llm_end(response, run_id=run_id)
        log = self.log_of(run_id)
        return self._end(log.replies[-1] if log and log.replies else None, run_id, {})

    @_ends_a_run
    def on_chain_error(self, error: BaseException, *, run_id: UUID, **event: Any) -> _FinalWork:
        return self._failed(error, run_id, event)

    def on_retriever_end(self, documents: Sequence[Document], *, run_id: UUID, **_: Any) -> None:
        super().on_retriever_end(documents, run_id=run_id)
        self._leave(run_id)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        super().on_tool_end(output, run_id=run_id)
        self._leave(run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        request = self._requests.get(run_id)
        if request and request.is_streaming(run_id):
            request.streaming_call = None  # The chain may go on without this model.
        self._failed(error, run_id, {})

    on_retriever_error = on_tool_error = on_llm_error

    def _end(self, output: Any, run_id: UUID, event: Mapping[str, Any]) -> _FinalWork:
        if "inputs" in event and self._is_cut_short(run_id):
            return self._failed(GeneratorExit(), run_id, event)
        return self._arguments(output, run_id, event)

    def _failed(self, error: BaseException, run_id: UUID, event: Mapping[str, Any]) -> _FinalWork:
        """There is something to record only if a request ends because its client has left."""
        super().on_chain_error(error, run_id=run_id)
        request = self._leave(run_id)
        if request and isinstance(error, GeneratorExit | asyncio.CancelledError):
            return partial(self._record_seen, request, event)
        return None

    @warn_once.on_error
    def _record_seen(self, request: _OpenRequest, event: Mapping[str, Any]) -> None:
        """Record the tokens of a stream that was closed early, as a partial answer."""
        check, seen = request.check, "".join(request.tokens)
        if not (seen.strip() and ("inputs" in event or request.graph)):
            return
        check.given = event.get("inputs") or check.given
        arguments = check.arguments(None, seen)
        # Before there are sources, a model writes queries and plans, not the answer.
        found = EvidenceReader(check.log, check.given).held(None) or check.log.fetched
        if found or self._setup.contexts:
            with self.guard.stream([seen], **arguments, enforce=False) as stream:
                next(stream)

    def _is_cut_short(self, run_id: UUID) -> bool:
        """A sync stream that is closed ends as if it were complete, while its model still runs."""
        request = self._requests.get(run_id)
        if request is None or request.root != run_id or not request.tokens:
            return False
        return request.streaming_call is not None and request.streaming_call.ended is None

    @warn_once.on_error
    def _arguments(self, output: Any, run_id: UUID, event: Mapping[str, Any]) -> _FinalWork:
        """Those of the check, if this run is a root with an answer that nobody else checks."""
        request, streamed = self._leave(run_id), "inputs" in event
        if request is None or request.wrapped or (streamed and output is None):
            return None
        check = request.check
        if streamed:
            check.given = event["inputs"]  # The start of a stream has only a placeholder.
        answer = check.answer(output)
        if answer is None or check.checked(answer):
            return None
        enforce = self.raise_error and not (streamed or request.graph or request.tokens)
        return {**check.of_answer(output, answer), "enforce": enforce}

    def _after(self, verdict: Verdict) -> None:
        if verdict.action != Action.BLOCK or not self._setup.enforcing:
            return
        if self.raise_error:
            raise AnswerBlocked(verdict)
        if not self._warned:
            self._warned = True
            logger.warning(
                "Answer %s was blocked but served all the same, because a callback cannot "
                "replace it. To withhold such answers, use GuardedRunnable(chain, guard).",
                verdict.id,
            )

    def _leave(self, run_id: UUID) -> _OpenRequest | None:
        """Forget the request, and return it, if `run_id` is its root."""
        request = self._requests.get(run_id)
        if request is None or request.root != run_id:
            return None
        for run in request.runs:
            self._requests.pop(run, None)
        return request

    def _forget_abandoned(self) -> None:
        with suppress(StopIteration, RuntimeError):  # Another thread may be changing the dict.
            run_id, oldest = next(iter(self._requests.items()))
            if time.perf_counter() - oldest.check.log.started > _ABANDONED_SECONDS:
                self._leave(oldest.root)
                self._requests.pop(run_id, None)
