"""Checks of an answer's form, which need no scorer."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pydantic import BaseModel, ValidationError

from rag_guard._util import deadline
from rag_guard.check.limits import LEFT_OUT
from rag_guard.check.request import Request
from rag_guard.scorers.text import off_topic
from rag_guard.settings import Settings
from rag_guard.types.assessment import Assessment, Finding, Grounding
from rag_guard.types.exchange import Exchange
from rag_guard.types.reasoning import reasoning_length

EMPTY = Finding(
    rule="empty",
    message="the answer is empty",
    advice="Look for a refusal, a token limit or a content filter in the model's reply.",
)


def is_empty(answer: str) -> bool:
    """Whether a reader would see nothing."""
    return re.search(r"[^\s\x00\u200b-\u200f\u2060\ufeff]", answer) is None


def findings(request: Request, assessment: Assessment, settings: Settings) -> Iterator[Finding]:
    """What is wrong with the form of an answer that is not empty."""
    exchange, length = request.exchange, len(request.answer)
    if settings.format and (fault := _format_fault(_reply(request), settings.format)):
        advice = "State the format in the prompt, or use the model's structured output."
        yield Finding(rule="format", message=fault, advice=advice)
    if settings.max_length is not None and length > settings.max_length:
        message = f"the answer has {length:,} characters; max_length is {settings.max_length:,}"
        yield Finding(rule="length", message=message, advice="Ask for a shorter answer.")

    # A greeting or "I don't know" is rightly short, sourceless and beside the question.
    if assessment.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS):
        return
    if settings.min_length is not None and length < settings.min_length:
        message = f"the answer has {length:,} characters; min_length is {settings.min_length:,}"
        yield Finding(rule="length", message=message, advice="Ask for a fuller answer.")
    if not request.checkable:
        return
    if request.surplus:
        yield LEFT_OUT
    sources = (passage for passage in exchange.contexts if passage.origin != "user")
    if not any(source.text.strip() or not source.readable for source in sources):
        advice = "Check the retriever, and tell the model to decline when it has no sources."
        yield Finding(rule="no_passages", message="no passages were retrieved", advice=advice)
    elif assessment.relevancy_method == "judge" and assessment.relevancy:
        return  # It read the meaning, where the rule counts words.
    elif settings.off_topic and is_off_topic(exchange):
        message = "the answer does not address the question"
        advice = "Check that the retriever found passages about the question."
        yield Finding(rule="off_topic", message=message, advice=advice)


def _reply(request: Request) -> str:
    """The answer from where its reasoning ends, so that a pattern's `^` can match."""
    reasoning = reasoning_length(request.answer)
    return request.exchange.answer.lstrip() if reasoning else request.exchange.answer


def is_off_topic(exchange: Exchange) -> bool:
    # It reads every passage, and a check that is late already is flagged without it.
    if deadline.time_left() <= 0:
        return False
    # A tool was called for this question, whatever words its result has.
    if any(passage.call for passage in exchange.contexts):
        return False
    history = tuple(turn.content for turn in exchange.history)
    return off_topic(exchange.question, exchange.answer, exchange.passages, history)


def _format_fault(answer: str, expected: type[BaseModel] | re.Pattern[str]) -> str | None:
    if isinstance(expected, re.Pattern):
        return None if expected.search(answer) else "the answer does not match the pattern"
    try:
        expected.model_validate_json(answer)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the answer"
        return f"not a valid {expected.__name__}: {where}: {fault['msg']}"
    except Exception as error:  # The model's validators are the user's code.
        return f"not a valid {expected.__name__}: a validator raised {type(error).__name__}"
    return None
