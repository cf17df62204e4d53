"""Turns one run into the arguments of a check. All four public classes go through here."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeGuard, cast

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from pydantic import BaseModel

from rag_guard import (
    AnswerBlocked,
    CheckOptions,
    ConfigError,
    Exchange,
    Grounding,
    Guard,
    InputError,
    Passage,
    QuickScorer,
    Verdict,
    without_reasoning,
)
from rag_guard.integration import current_trace, to_passages
from rag_guard_langchain._callbacks import RunCollector
from rag_guard_langchain._compat import handlers_of
from rag_guard_langchain._evidence import CheckInputs, EvidenceReader, answering, merged
from rag_guard_langchain._request_log import InnerCheck, ModelCall, RequestLog, warn_once
from rag_guard_langchain._rewrite import Scrubber
from rag_guard_langchain._sentences import SentenceBuffer
from rag_guard_langchain._shapes import (
    FoundAnswer,
    Selector,
    UnknownShape,
    at,
    fields,
    find_answer,
    find_history,
    find_question,
    refusal_in,
    state_of,
    text_of,
)

OnVerdict = Callable[[Verdict], object] | None

_MAX_ID = 200
_NOT_CAPTURED = (
    "no LangChain model wrote it, and its passages were not captured. Return them under the key "
    "'context', or pass contexts= with their key or a function."
)

# From the config's keys to the arguments of a check. Later ones win.
_KEYS = {
    "langfuse_user_id": "user_id",
    "user_id": "user_id",
    "thread_id": "session_id",
    "langfuse_session_id": "session_id",
    "session_id": "session_id",
    "rag_guard_id": "id",
    "rag_guard_variant": "variant",
    "rag_guard_trace_id": "trace_id",
    "rag_guard_observation_id": "observation_id",
    "rag_guard_metadata": "metadata",
}
_STEP_TAG = re.compile(r"(?:seq:step|map:key|graph:step|langsmith):")

_PREAMBLE_TAG = "beside-tool-calls"
_quick = cache(QuickScorer)


@dataclass(frozen=True)
class CheckSetup:
    """What the user gave one of our classes."""

    guard: Guard
    question: Selector = None
    answer: Selector = None
    contexts: Selector = None
    on_verdict: OnVerdict = None
    on_block: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.guard, Guard):
            raise ConfigError(f"guard must be a Guard, not a {type(self.guard).__name__}")
        for name in ("question", "answer", "contexts"):
            selector = getattr(self, name)
            if not (selector is None or isinstance(selector, str) or callable(selector)):
                raise ConfigError(f"{name} must be a key or a function")
        if self.on_block not in (None, "fallback", "trim", "retry", "raise"):
            raise ConfigError("on_block must be one of fallback, trim, retry, raise")

    @property
    def enforcing(self) -> bool:
        return self.guard.settings.mode == "enforce"

    def enforces(self, *, streamed: bool) -> bool:
        return self.enforcing and not (streamed and self.guard.settings.stream == "after")


class AnswerCheck:
    """Finds the answer of one request, builds the arguments of its check, and keeps the verdict."""

    def __init__(self, setup: CheckSetup, given: Any, log: RequestLog, ids: RequestIds) -> None:
        self.setup, self.given, self.log, self.ids = setup, given, log, ids
        self.unknown: str | None = None
        """Why no answer was found, if one should have been."""
        self.typed: str | None = None
        """The question, where the input no longer has it as the user wrote it."""
        self.verdict: Verdict | None = None
        self._advice: str | None = None
        """What the application can do about an answer that was not checked."""
        self._outer: list[RequestLog] = []
        self._nested = InnerCheck(setup.guard)

    @classmethod
    def of(
        cls, setup: CheckSetup, given: Any, log: RequestLog, config: RunnableConfig
    ) -> AnswerCheck:
        """For a run that others of our classes may be watching."""
        check = cls(setup, given, log, RequestIds.of(config))
        run_id = getattr(config.get("callbacks"), "parent_run_id", None)
        log.tracers.start(run_id, handlers_of(config))
        collectors = (
            handler for handler in handlers_of(config) if isinstance(handler, RunCollector)
        )
        check._outer = [outer for collector in collectors if (outer := collector.log_of(run_id))]
        return check

    def claim(self) -> None:
        """Tell those who watch from further out that this answer is being checked."""
        for log in self._outer:
            if self._nested not in log.nested:
                log.nested.append(self._nested)

    def unclaim(self) -> None:
        """Take that back, if no verdict came of it."""
        for log in self._outer:
            if self.verdict is None and self._nested in log.nested:
                log.nested.remove(self._nested)

    def answer(self, output: Any) -> FoundAnswer | None:
        """`None` if the output is no answer, as a tool call or a paused graph's state is not."""
        answer = self._answer(output)
        # Unless a model ran, an answer in a paused graph is that of an earlier turn.
        paused = self.log.interrupted and (self.unknown or not self.log.replies)
        return None if paused else answer

    def _answer(self, output: Any) -> FoundAnswer | None:
        self.unknown, expected = None, self.setup.guard.settings.format
        if isinstance(output, BaseModel) and type(output) is expected:
            return FoundAnswer(output.model_dump_json(by_alias=True), None)
        try:
            return find_answer(output, self.setup.answer, self.log.generated(), self.given)
        except UnknownShape as error:
            self.unknown = str(error)
        except Exception as error:
            self.unknown = f"finding the answer raised {type(error).__name__}; correct answer="
        return FoundAnswer("", None)

    def checked(self, answer: FoundAnswer) -> InnerCheck | None:
        """The check further down that makes one here needless."""
        return self.log.checked(self.setup.guard, None if self.unknown else answer.text)

    def arguments(self, output: Any, answer: str) -> dict[str, Any]:
        """All but the answer itself. This raises nothing: what goes wrong becomes a cause."""
        arguments: dict[str, Any] = {"contexts": None, "unchecked": self.unknown}
        arguments.update(self._about(output) or {})
        arguments["question"] = question = self._question(output)
        try:
            if found := self._evidence(output, answer, question):
                arguments["question"] = found.question or question
                arguments["history"] = found.history or arguments.get("history")
                arguments["contexts"] = found.contexts
        except Exception as error:
            ours = isinstance(error, UnknownShape | InputError)
            cause = f"finding the passages raised {type(error).__name__}; correct contexts="
            arguments["unchecked"] = self.unknown or (str(error) if ours else cause)
        captured = arguments["contexts"] is not None
        self._advice = arguments["unchecked"] or (None if captured else _NOT_CAPTURED)
        return {**arguments, "on_block": self.setup.on_block, "on_verdict": self._on_verdict}

    def of_answer(self, output: Any, answer: FoundAnswer) -> dict[str, Any]:
        """All the arguments, for a whole answer."""
        arguments = {**self.arguments(output, answer.text), "answer": answer.text}
        if not (answer.text.strip() or self.unknown):
            # A parser makes an empty string of a refusal.
            reply = self.log.replies[-1] if self.log.replies else None
            if (refusal := refusal_in(reply or at(output, answer.path or ()))) is not None:
                arguments.update(answer=refusal, refused=True)
        return arguments

    def _on_verdict(self, verdict: Verdict) -> object:
        self.verdict = self._nested.verdict = verdict
        self._nested.ended = time.perf_counter()
        if self._advice and verdict.grounding == Grounding.UNCHECKED:
            warn_once(f"An answer was not checked: {self._advice}")
        return self.setup.on_verdict and self.setup.on_verdict(verdict)

    def scrubber(self, blocked: str, verdict: Verdict) -> Scrubber:
        # Where the caller gets an exception, a saved conversation still needs a reply.
        served = verdict.text or self.setup.guard.settings.fallback_text
        return Scrubber(blocked, verdict, served, self.log.structured_reply())

    @warn_once.on_error
    def _about(self, output: Any) -> dict[str, Any]:
        (tracers := self.log.tracers).refresh()
        about: dict[str, Any] = dict(self.ids.options(tracers.observation))
        if len(str(about.get("id"))) > _MAX_ID:
            warn_once(f"A rag_guard_id of more than {_MAX_ID} characters was ignored.")
            del about["id"]
        if not isinstance(about.get("metadata", {}), dict):
            warn_once("A rag_guard_metadata that is not a dict was ignored.")
            del about["metadata"]
        # Retrieval may have happened before this run, in sight of a callback around it.
        log = self.log if self.log.hops else next((t for t in self._outer if t.hops), None)
        about["pipeline"] = (log or self.log).pipeline(**tracers.pipeline_fields())
        about["history"] = find_history(self.given, output, self.log.variables)
        return about

    @warn_once.on_error
    def _question(self, output: Any) -> str | None:
        selector, log = self.setup.question, self.log
        if callable(selector):
            return find_question(selector(self.given))
        if selector is not None:
            if (found := self._keyed(selector, self.given, output)) is None:
                warn_once(f"The input has no key {selector!r}; correct question=")
            return find_question(found)
        state = None if text_of(output) else output  # Or the answer would pass for it.
        if named := find_question(self.typed, self.given, state, log.variables):
            return named
        # Under another name, it is the input that was searched for, or the one that asks.
        texts = [value for value in fields(self.given).values() if isinstance(value, str)]
        queries = [hop.query for hop in log.hops]
        asking = (text for text in texts if text in queries or text.rstrip().endswith(("?", "？")))
        return find_question(*asking, *(texts if queries and len(texts) == 1 else queries))

    def _evidence(self, output: Any, answer: str, question: str | None) -> CheckInputs | None:
        added = self._selected(output)
        logged = [t for t in (self.log, *reversed(self._outer)) if t.calls][:1]
        authors = [call for log in logged for call in answering(log, answer)]
        last = [call for log in logged for call in log.calls.values()][-1:]
        found = [self._sent(call, question, added or ()) for call in reversed(authors or last)]
        if not authors:
            log = next((t for t in (self.log, *self._outer) if t.hops), self.log)
            if unseen := EvidenceReader(log, self.given, question).unseen(output, added):
                found.insert(0, unseen)
        return found[0]._replace(contexts=merged(*(f.contexts for f in found))) if found else None

    def _sent(self, call: ModelCall, question: str | None, added: Sequence[Passage]) -> CheckInputs:
        # From further out, the steps that made this run's input were seen too.
        log = next(t for t in (*self._outer, self.log) if call.id in t.calls)
        evidence = EvidenceReader(log, self.given, question, self.log.note)
        return evidence.of(log.calls[call.id], added)

    def _selected(self, output: Any) -> Sequence[Passage] | None:
        selector = self.setup.contexts
        if callable(selector):
            return to_passages(selector(output))
        if selector is None:
            return None
        if (found := self._keyed(selector, output, self.given, self.log.variables)) is None:
            raise UnknownShape(f"the run has no key {selector!r}; correct contexts=")
        return to_passages(found)

    @staticmethod
    def _keyed(key: str, *sources: Any) -> Any:
        values = (state_of(source).get(key) for source in sources)
        return next((value for value in values if value is not None), None)


class RequestIds:
    """The arguments of a check that come from the config and from the span around a run."""

    def __init__(self, given: Mapping[str, Any], tags: Iterable[str] | None) -> None:
        self._given, self._tags = given, tags
        self._span = current_trace()
        self._learnt = False

    @classmethod
    def of(cls, config: RunnableConfig) -> RequestIds:
        """For the run whose children get `config`."""
        given = {**config.get("configurable", {}), **config.get("metadata", {})}
        return cls(given, config.get("tags"))

    def learn(self, config: RunnableConfig | None) -> None:
        """From the config of a run inside this one, for a callback is told little at the start."""
        if config and not self._learnt:
            self._learnt = True
            self._given = {**config.get("configurable", {}), **self._given}

    def options(self, observation: CheckOptions) -> CheckOptions:
        given = self._given
        options = {name: given[key] for key, name in _KEYS.items() if given.get(key) is not None}
        if "trace_id" not in options:
            options.update(observation or self._span)
        more = given.get("langfuse_tags")
        tags = [*(self._tags or ()), *(more if isinstance(more, list) else ())]
        options["tags"] = [tag for tag in dict.fromkeys(map(str, tags)) if not _STEP_TAG.match(tag)]
        return cast(CheckOptions, options)


def has_preamble(message: Any) -> TypeGuard[AIMessage]:
    """Whether `message` has a preamble: text beside its tool calls."""
    if not isinstance(message, AIMessage):
        return False
    return bool((message.tool_calls or message.invalid_tool_calls) and message.text.strip())


def served_preamble(
    message: AIMessage,
    check: AnswerCheck,
    source: Any,
    streamed: SentenceBuffer | None,
    *,
    enforce: bool,
) -> str:
    """What is served of the text beside a message's tool calls. This blocks."""
    whole, guard = str(message.text), check.setup.guard
    text = without_reasoning(whole).strip()
    cut = whole if not enforce else streamed.sent if streamed else ""
    stopped = bool(streamed and streamed.stopped)
    if not stopped and _read(text, ()) in (Grounding.NO_CLAIMS, Grounding.ABSTAINED):
        return whole
    arguments = check.arguments(source, whole)
    if guard.settings.format:
        return cut  # The block is certain.
    # Models announce their first search all the time, and recording that would bury the review
    # queue. So until something has been found, `quick` decides alone.
    passages = arguments["contexts"]
    if passages is not None and all(p.origin in ("system", "user") for p in passages):
        grounding = _read(text, tuple(passages))
        undecided = grounding == Grounding.UNDECIDED and guard.settings.on_undecided != "block"
        return whole if (undecided or grounding == Grounding.SUPPORTED) and not stopped else cut
    arguments = as_aside(arguments)
    tags = [*arguments.get("tags", ()), _PREAMBLE_TAG]
    # No apology belongs before a call that goes through.
    arguments.update(answer=whole, tags=tags, enforce=enforce, on_block="raise")
    try:
        return (streamed.check(arguments) if streamed else guard.check(**arguments)).text
    except AnswerBlocked as blocked:
        return blocked.verdict.text


def as_aside(arguments: dict[str, Any]) -> dict[str, Any]:
    """The id and the listener are the answer's, and nobody asked a question of other text."""
    asked = [("user", question)] if (question := arguments["question"]) else []
    history = [*(arguments.get("history") or ()), *asked]
    return {**arguments, "id": None, "on_verdict": None, "question": None, "history": history}


@warn_once.on_error
def _read(text: str, passages: tuple[Passage, ...]) -> Grounding:
    return _quick().score(Exchange(question="", answer=text, contexts=passages)).grounding
