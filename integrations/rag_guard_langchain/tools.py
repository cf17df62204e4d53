"""What an agent's models write besides its answer: text beside tool calls, and tool results."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeGuard

from langchain_core.messages import AIMessage

from rag_guard import AnswerBlocked, Exchange, Grounding, Passage, QuickScorer, without_reasoning
from rag_guard_langchain.reading import AnswerCheck
from rag_guard_langchain.tracers import warn_once

_PREAMBLE_TAG = "beside-tool-calls"
_quick = cache(QuickScorer)


def has_preamble(message: Any) -> TypeGuard[AIMessage]:
    """Whether `message` has a preamble: text beside its tool calls."""
    if not isinstance(message, AIMessage):
        return False
    return bool((message.tool_calls or message.invalid_tool_calls) and message.text.strip())


def preamble_passes(message: AIMessage, check: AnswerCheck, source: Any, *, enforce: bool) -> bool:
    """Whether the text beside a message's tool calls may go out. This blocks."""
    text = without_reasoning(message.text).strip()
    if _read(text, ()) in (Grounding.NO_CLAIMS, Grounding.ABSTAINED):
        return True
    arguments, guard = check.arguments(source, str(message.text)), check.setup.guard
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
        tags=[*arguments.get("tags", ()), _PREAMBLE_TAG],
        on_block="raise",
    )
    try:
        guard.check(**arguments, answer=text, enforce=enforce)
    except AnswerBlocked:
        return False
    return True


@warn_once.on_error
def _read(text: str, passages: tuple[Passage, ...]) -> Grounding:
    return _quick().score(Exchange(question="", answer=text, contexts=passages)).grounding
