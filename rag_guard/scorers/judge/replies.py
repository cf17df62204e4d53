"""Reads what an OpenAI-compatible endpoint sends back, trusting none of it."""

from __future__ import annotations

import re
from typing import TypeVar

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, ValidationError

from rag_guard.scorers.judge.failure import FILTERED, GARBLED, JudgeError
from rag_guard.types.reasoning import reasoning_length

T = TypeVar("T", bound=BaseModel)

_CODE_BLOCK = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class _Tokens(BaseModel):
    prompt_tokens: NonNegativeInt
    completion_tokens: NonNegativeInt = 0
    total_tokens: NonNegativeInt = 0


class _Billed(BaseModel):
    usage: _Tokens


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: list[_Choice]


class _Vector(BaseModel):
    index: int = 0
    embedding: list[FiniteFloat]


class _Vectors(BaseModel):
    data: list[_Vector]


def parsed(shape: type[T], text: str | bytes) -> T:
    try:
        return shape.model_validate_json(text)
    except ValidationError:
        pass  # Its message quotes the reply, so it must not become the next error's context.
    raise JudgeError(GARBLED, retryable=True)


def tokens(reply: bytes) -> tuple[int, int] | None:
    """The tokens read and written, if the endpoint counted them."""
    try:
        usage = parsed(_Billed, reply).usage
    except JudgeError:
        return None
    # Some endpoints count reasoning only in the total.
    written = max(usage.completion_tokens, usage.total_tokens - usage.prompt_tokens)
    return (usage.prompt_tokens, written) if usage.prompt_tokens else None


def content(reply: bytes) -> str:
    """The JSON that a chat model wrote, without the reasoning or code block that some add."""
    choices = parsed(_Completion, reply).choices
    if not choices:
        raise JudgeError(GARBLED, retryable=True)
    message, finish = choices[0].message, choices[0].finish_reason
    if message.refusal:
        raise JudgeError("the judge refused")
    if finish == "length":
        raise JudgeError("the judge's reply was cut off at its token limit")
    if finish == "content_filter":
        raise JudgeError(FILTERED)
    text = message.content or ""
    text = text[reasoning_length(text) :].strip()
    return block[1] if (block := _CODE_BLOCK.fullmatch(text)) else text


def vectors(reply: bytes, count: int) -> list[list[float]]:
    rows = [row.embedding for row in sorted(parsed(_Vectors, reply).data, key=lambda r: r.index)]
    if len(rows) != count or len({len(row) for row in rows}) != 1 or not all(map(any, rows)):
        raise JudgeError(GARBLED, retryable=True)
    return rows
