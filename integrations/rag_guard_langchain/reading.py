"""Turns one run into the arguments of a check. All four public classes go through here."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from pydantic import BaseModel

from rag_guard import ConfigError, Guard, InputError, Verdict, to_passages
from rag_guard_langchain import shapes
from rag_guard_langchain.faults import contained, warn_once
from rag_guard_langchain.origin import Origin, handlers_of
from rag_guard_langchain.passages import find_passages
from rag_guard_langchain.rewrite import Scrubber
from rag_guard_langchain.shapes import Answer, Selector, UnknownShape
from rag_guard_langchain.trail import Nested, Trail, Watcher

OnVerdict = Callable[[Verdict], object] | None

_MAX_ID = 200


@dataclass(frozen=True)
class Setup:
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


class Reading:
    """One request, from its input to the arguments of its check."""

    def __init__(self, setup: Setup, given: Any, trail: Trail, origin: Origin) -> None:
        self.setup, self.given, self.trail, self.origin = setup, given, trail, origin
        self.unknown: str | None = None
        """Why no answer was found, if one should have been."""
        self.verdict: Verdict | None = None
        self._outer: list[Trail] = []
        self._nested = Nested(setup.guard)

    @classmethod
    def of(cls, setup: Setup, given: Any, trail: Trail, config: RunnableConfig) -> Reading:
        """For a run that others of our classes may be watching."""
        reading = cls(setup, given, trail, Origin.of(config))
        run_id = getattr(config.get("callbacks"), "parent_run_id", None)
        watchers = (handler for handler in handlers_of(config) if isinstance(handler, Watcher))
        reading._outer = [outer for watcher in watchers if (outer := watcher.trail_of(run_id))]
        return reading

    def claim(self) -> None:
        """Tell those who watch from further out that this answer is being checked."""
        for trail in self._outer:
            if self._nested not in trail.nested:
                trail.nested.append(self._nested)

    def unclaim(self) -> None:
        """Take that back, if no verdict came of it."""
        for trail in self._outer:
            if self.verdict is None and self._nested in trail.nested:
                trail.nested.remove(self._nested)

    def answer(self, output: Any) -> Answer | None:
        """`None` if the output is no answer, as a tool call or a paused graph's state is not."""
        answer = self._answer(output)
        # Unless a model ran, an answer in a paused graph is that of an earlier turn.
        paused = self.trail.interrupted and (self.unknown or not self.trail.replies)
        return None if paused else answer

    def _answer(self, output: Any) -> Answer | None:
        self.unknown, expected = None, self.setup.guard.settings.format
        if isinstance(output, BaseModel) and type(output) is expected:
            return Answer(output.model_dump_json(by_alias=True), None)
        try:
            return shapes.find_answer(output, self.setup.answer, self.trail.generated(), self.given)
        except UnknownShape as error:
            self.unknown = str(error)
        except Exception as error:
            self.unknown = f"finding the answer raised {type(error).__name__}; correct answer="
        return Answer("", None)

    def checked(self, answer: Answer) -> Nested | None:
        """The check further down that makes one here needless."""
        return self.trail.checked(self.setup.guard, None if self.unknown else answer.text)

    def arguments(self, output: Any) -> dict[str, Any]:
        """All but the answer. This raises nothing: what goes wrong becomes a cause."""
        arguments: dict[str, Any] = {"contexts": None, "unchecked": self.unknown}
        arguments.update(self._about(output) or {})
        try:
            arguments["contexts"] = self._contexts(output)
        except Exception as error:
            ours = isinstance(error, UnknownShape | InputError)
            cause = f"finding the passages raised {type(error).__name__}; correct contexts="
            arguments["unchecked"] = self.unknown or (str(error) if ours else cause)
        arguments["question"] = self._question(output)
        return {**arguments, "on_block": self.setup.on_block, "on_verdict": self.tell}

    def tell(self, verdict: Verdict) -> object:
        self.verdict = self._nested.verdict = verdict
        self._nested.ended = time.perf_counter()
        if verdict.cause == "the context was not captured":
            warn_once(
                "An answer was not checked, because its passages were not captured. Return them "
                "under the key 'context', or pass contexts= with their key or a function."
            )
        elif verdict.cause and verdict.cause.endswith(("=", "function")):
            warn_once(f"An answer was not checked: {verdict.cause}")
        return self.setup.on_verdict and self.setup.on_verdict(verdict)

    def scrubber(self, blocked: str, verdict: Verdict) -> Scrubber:
        # Where the caller gets an exception, a saved conversation still needs a reply.
        served = verdict.text or self.setup.guard.settings.fallback_text
        return Scrubber(blocked, verdict, served, self.trail.structured_reply())

    @contained
    def _about(self, output: Any) -> dict[str, Any]:
        self.origin.look()
        about: dict[str, Any] = dict(self.origin.options())
        if len(str(about.get("id"))) > _MAX_ID:
            warn_once(f"A rag_guard_id of more than {_MAX_ID} characters was ignored.")
            del about["id"]
        if not isinstance(about.get("metadata", {}), dict):
            warn_once("A rag_guard_metadata that is not a dict was ignored.")
            del about["metadata"]
        # Retrieval may have happened before this run, in sight of a callback around it.
        trail = self.trail if self.trail.hops else next((t for t in self._outer if t.hops), None)
        about["pipeline"] = (trail or self.trail).pipeline(self.origin.root_id)
        about["history"] = shapes.find_history(self.given, output, self.trail.variables)
        return about

    @contained
    def _question(self, output: Any) -> str | None:
        selector, trail = self.setup.question, self.trail
        if callable(selector):
            return shapes.find_question(selector(self.given))
        if selector is not None:
            if (found := self._keyed(selector, self.given, output)) is None:
                warn_once(f"The input has no key {selector!r}; correct question=")
            return shapes.find_question(found)
        texts = [value for value in shapes.fields(self.given).values() if isinstance(value, str)]
        queries = (hop.query for hop in trail.hops)
        only = texts[0] if len(texts) == 1 else None
        return shapes.find_question(self.given, output, trail.variables, only, *queries)

    def _contexts(self, output: Any) -> Any:
        selector = self.setup.contexts
        if callable(selector):
            return to_passages(selector(output))
        if selector is not None:
            if (found := self._keyed(selector, output, self.given, self.trail.variables)) is None:
                raise UnknownShape(f"the run has no key {selector!r}; correct contexts=")
            return to_passages(found)
        for trail in (self.trail, *self._outer):
            if (passages := find_passages(trail, output, self.given)) is not None:
                return passages
        return None

    @staticmethod
    def _keyed(key: str, *sources: Any) -> Any:
        values = (shapes.state_of(source).get(key) for source in sources)
        return next((value for value in values if value is not None), None)
