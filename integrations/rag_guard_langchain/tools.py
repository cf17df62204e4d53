"""What an agent's models write besides its answer: text beside tool calls, and tool results."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeGuard

from langchain_core.messages import AIMessage, ToolMessage

from rag_guard import (
    AnswerBlocked,
    Exchange,
    Grounding,
    Passage,
    QuickScorer,
    Served,
    Verdict,
    without_reasoning,
)
from rag_guard_langchain.curtain import Curtain
from rag_guard_langchain.evidence import answering
from rag_guard_langchain.faults import contained
from rag_guard_langchain.origin import handlers_of
from rag_guard_langchain.reading import Reading, Setup
from rag_guard_langchain.rewrite import stamped
from rag_guard_langchain.shapes import SOURCES, Answer
from rag_guard_langchain.watcher import RequestWatcher

ASIDE_TAG = "beside-tool-calls"
_quick = cache(QuickScorer)


def has_aside(message: Any) -> TypeGuard[AIMessage]:
    """Whether `message` calls a tool and says something too."""
    if not isinstance(message, AIMessage):
        return False
    return bool((message.tool_calls or message.invalid_tool_calls) and message.text.strip())


def aside_passes(message: AIMessage, reading: Reading, source: Any, *, enforce: bool) -> bool:
    """Whether the text beside a message's tool calls may go out. This blocks."""
    text = without_reasoning(message.text).strip()
    if _read(text, ()) in (Grounding.NO_CLAIMS, Grounding.ABSTAINED):
        return True
    arguments, guard = reading.arguments(source, str(message.text)), reading.setup.guard
    if guard.settings.format:
        return not enforce  # The block is certain.
    # Models announce their first search all the time, and recording that would bury the review
    # queue. So until something has been found, `quick` decides alone.
    passages = arguments["contexts"]
    if passages is not None and all(p.origin in ("system", "user") for p in passages):
        grounding = _read(text, tuple(passages))
        undecided = grounding == Grounding.UNDECIDED and guard.settings.on_undecided != "block"
        return not enforce or undecided or grounding == Grounding.SUPPORTED
    # The id and the listener are the answer's, and nobody asked a question of this text.
    asked = [("user", question)] if (question := arguments["question"]) else []
    arguments.update(
        id=None,
        on_verdict=None,
        question=None,
        history=[*(arguments.get("history") or ()), *asked],
        tags=[*arguments.get("tags", ()), ASIDE_TAG],
        on_block="raise",
    )
    try:
        guard.check(**arguments, answer=text, enforce=enforce)
    except AnswerBlocked:
        return False
    return True


@contained
def _read(text: str, passages: tuple[Passage, ...]) -> Grounding:
    return _quick().score(Exchange(question="", answer=text, contexts=passages)).grounding


class ToolCall:
    """One call of an agent's tool, in which a model may write the result."""

    def __init__(self, setup: Setup, request: Any) -> None:
        self._config, self._state = request.runtime.config, request.state
        self._direct: bool = getattr(request.tool, "return_direct", False)
        self._watcher = RequestWatcher(setup.guard)
        self._reading = Reading.of(setup, self._state, self._watcher.trail, self._config)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """The tool is run with this very config, and a handler takes no other."""
        before, drawn = (
            self._config.get("callbacks"),
            self._direct and self._reading.setup.enforcing,
        )
        manager: Any = Curtain(self._config, self._watcher, drawn=drawn).config["callbacks"]
        # Streams still hear of the tool itself.
        manager.handlers = [*handlers_of(self._config), self._watcher]
        self._config["callbacks"] = manager
        try:
            yield
        finally:
            self._config["callbacks"] = before

    def arguments(self, result: Any) -> dict[str, Any] | None:
        """Those of the check, if the result goes straight to the user and a model had a part."""
        reading = self._reading
        if not (self._direct and isinstance(result, ToolMessage)):
            return None
        answer = Answer(str(result.text), ())
        written = SOURCES in result.response_metadata or answering(reading.trail, answer.text)
        if not written or reading.checked(answer):
            return None
        reading.claim()
        return {**reading.arguments(self._state, answer.text), "answer": answer.text}

    def served(self, result: ToolMessage, verdict: Verdict) -> ToolMessage:
        if verdict.served != Served.ORIGINAL:
            about: dict[str, Any] = {SOURCES: []}  # Those that were noted may quote the result.
            changes = {"content": verdict.text, "artifact": None, "response_metadata": about}
            result = result.model_copy(update=changes)
        return stamped(result, verdict)
