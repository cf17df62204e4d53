"""Applies the `redact` hook to every text of an exchange, a decision or a record."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

from rag_guard.assessment import Claim, Span
from rag_guard.exchange import Model, Passage, clean
from rag_guard.record import Decision, Retrieved

Redact = Callable[[str], str]
M = TypeVar("M", bound=Model)

# The fields of the vocabulary that hold what users or models wrote.
_TEXT_FIELDS = frozenset(
    [
        "question",
        "answer",
        "text",
        "content",
        "query",
        "reason",
        "message",
        "correction",
        "note",
        "comment",
        "metadata",
        "tags",
    ]
)


def redacted(model: M, redact: Redact | None) -> M:
    """A copy of `model`, and of the models inside it, with all texts masked."""
    if redact is None:
        return model
    changes: dict[str, Any] = {}
    for name, value in model:
        if name in _TEXT_FIELDS or (name == "id" and isinstance(model, Passage | Retrieved)):
            changes[name] = _masked(value, redact)
        elif name in ("user_id", "session_id") and value and redact(value) != value:
            changes[name] = pseudonym(value)
        elif isinstance(value, Model):
            changes[name] = redacted(value, redact)
        elif isinstance(value, tuple) and value and isinstance(value[0], Model):
            changes[name] = tuple(redacted(each, redact) for each in value)
    return model.model_copy(update=changes)


def pseudonym(id: str) -> str:
    """What stands for a private id. A hook's own mask might make all users one, or be unknown
    to the process that must find and purge them."""
    return "~" + hashlib.sha256(clean(id).encode()).hexdigest()[:32]


def _masked(value: Any, redact: Redact) -> Any:
    if isinstance(value, str):
        return clean(redact(value))
    if isinstance(value, dict):
        return {_masked(key, redact): _masked(each, redact) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_masked(each, redact) for each in value)
    if isinstance(value, int) and (masked := redact(str(value))) != str(value):
        return masked
    return value


def realigned(decision: Decision, answer: str) -> Decision:
    """Make the claims point into `answer`, after a mask that changed the length of the text."""
    claims: list[Claim] = []
    position = 0
    for claim in decision.claims:
        if answer[claim.start : claim.end] != claim.text:
            found = answer.find(claim.text, position)
            span = Span(found, found + len(claim.text)) if found >= 0 else Span(0, 0)
            claim = claim.model_copy(update={**span._asdict(), "marks": ()})
        position = max(position, claim.end)
        claims.append(claim)
    return decision.model_copy(update={"claims": tuple(claims)})
