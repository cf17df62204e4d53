"""Builds the output to serve: of the same type, and with nothing of a blocked answer in it."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any, TypeVar
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from pydantic import BaseModel

from rag_guard import AnswerBlocked, Verdict
from rag_guard_langchain._shapes import (
    CONTEXT_KEYS,
    QUESTION_KEYS,
    FoundAnswer,
    KeyPath,
    as_json,
    at,
    parts_of,
    turn_start,
)

M = TypeVar("M", bound=BaseMessage)
A = TypeVar("A", bound=AIMessage)

STRUCTURED_ECHO = "Returning structured response:"
"""How the tool message starts in which an agent repeats its structured answer."""

# Providers keep raw replies, log probabilities and ids of stored replies under other keys.
_HARMLESS = ("model_name", "model", "model_provider", "token_usage", "finish_reason")
_PLACE = ("type", "id", "index", "phase")
_WORD = re.compile(r"[^\W_]+")
_ESCAPE = re.compile(r"\\[nrt]")
_EXCERPT_WORDS = 4


def with_summary(message: M, verdict: Verdict) -> M:
    about = {**message.response_metadata, "rag_guard": verdict.summary()}
    return message.model_copy(update={"response_metadata": about})


def replacement(message: A, text: str, verdict: Verdict, id: str | None) -> A:
    """A new message with `text`, and of `message` only what is known to quote nothing."""
    about = {key: value for key, value in message.response_metadata.items() if key in _HARMLESS}
    return type(message)(
        content=text,
        id=id,
        name=message.name,
        usage_metadata=message.usage_metadata,
        response_metadata={**about, "rag_guard": verdict.summary()},
    )


def with_verdict(output: Any, answer: FoundAnswer, verdict: Verdict) -> Any:
    """`output`, whose answer carries the verdict if it is a message."""
    if answer.path is None or not isinstance(held := at(output, answer.path), BaseMessage):
        return output
    return _put(output, answer.path, with_summary(held, verdict))


def key_of(message: BaseMessage) -> str:
    """The same for a message, its copies and its chunks."""
    return message.id or str(message.text)


def without_preambles(value: Any, kept: Mapping[str, str]) -> Any:
    """`value`, in which the messages with these keys have that text, and still their calls."""
    if not kept:
        return value
    if isinstance(value, AIMessage) and key_of(value) in kept:
        return with_words(value, kept[key_of(value)])
    changes = {
        k: new for k, old in parts_of(value) if (new := without_preambles(old, kept)) is not old
    }
    return _changed(value, changes) if changes else value


def with_words(message: A, text: str) -> A:
    """With `text` for its own. Providers want the other blocks back, such as signed reasoning."""
    # OpenAI refuses a reasoning item without the item that followed it, so that one is emptied.
    chained = any(b["type"] == "reasoning" and b.get("id") for b in message.content_blocks)
    blocks = []
    for block in message.content if isinstance(message.content, list) else ():
        if isinstance(block, dict) and block.get("type") != "text":
            blocks.append(block)
        elif text or (isinstance(block, dict) and chained):
            place = {k: v for k, v in block.items() if k in _PLACE} if type(block) is dict else {}
            blocks.append({**place, "type": "text", "text": text})
            text = ""
    about = {key: each for key, each in message.response_metadata.items() if key != "logprobs"}
    return message.model_copy(update={"content": blocks or text, "response_metadata": about})


class Scrubber:
    """Puts the served text wherever a value has the blocked one."""

    def __init__(
        self, blocked: str, verdict: Verdict, served: str, generated: Mapping[str, Any]
    ) -> None:
        """`generated` is the model's structured reply, whose other fields fall with the answer."""
        self.verdict, self.served, self._generated = verdict, served, generated
        self._blocked = words_of(blocked)
        faults = (words_of(claim.text) for claim in verdict.claims if claim.faulty)
        self._faults = [fault for fault in faults if fault.strip()]
        self._ids: dict[str | None, str] = {}

    def output(self, output: Any, path: KeyPath | None) -> Any:
        """`output` with the served text. If it cannot be rebuilt, it still must not go out."""
        try:
            assert path is not None
            held = at(output, path)
            served = self.message(held) if isinstance(held, AIMessage) else self.served
            return _put(self.scrub(output, keep=path), path, served)
        except Exception:
            raise AnswerBlocked(self.verdict) from None

    def message(self, message: AIMessage) -> AIMessage:
        return replacement(message, self.served, self.verdict, self.id_for(message.id))

    def id_for(self, id: str | None) -> str:
        # A new id, because LangGraph does not stream one that it has seen.
        return self._ids.setdefault(id, str(uuid4()))

    def keep_id(self, id: str | None) -> None:
        """For a message whose start the client has got under this id."""
        if id:
            self._ids[id] = id

    def scrub(self, value: Any, keep: KeyPath = ()) -> Any:
        """A copy without the blocked text, or `value` itself if it has none."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, AIMessage) and value.tool_calls and not self._is_structured(value):
            # A provider refuses a conversation in which a result has lost its call.
            return with_words(value, "") if self._has_fault(words_of(value.text)) else value
        if isinstance(value, AIMessage):
            return self.message(value) if self._has_blocked_text(value) else value
        if isinstance(value, ToolMessage) and value.text.startswith(STRUCTURED_ECHO):
            return value.model_copy(update={"content": self.served})
        # Earlier turns have been served already.
        start = turn_start(value) + 1 if isinstance(value, list | tuple) else 0
        changes = {}
        for key, part in list(parts_of(value))[start:]:
            if keep[:1] == (key,):
                new = self.scrub(part, keep[1:])
            elif _is_given(key, part) and key not in self._generated:
                continue
            else:
                new = self.scrub(part)
                if new is part and key in self._generated:
                    new = type(part)() if type(part) in (str, list, dict) else None
            if new is not part:
                changes[key] = new
        return _changed(value, changes) if changes else value

    def _text(self, text: str) -> str:
        if text == self.served:
            return text
        words = words_of(text)
        if self._blocked.strip() and self._blocked in words:
            return self.served
        excerpt = words.count(" ") > _EXCERPT_WORDS and words in self._blocked
        return "" if excerpt or self._has_fault(words) else text

    def _has_fault(self, words: str) -> bool:
        return any(fault in words for fault in self._faults)

    def _is_structured(self, message: AIMessage) -> bool:
        return bool(self._generated) and self._generated in [c["args"] for c in message.tool_calls]

    def _has_blocked_text(self, message: AIMessage) -> bool:
        if self._is_structured(message):
            return True
        texts = (str(message.text), as_json([message.content, message.additional_kwargs]))
        return any(self._text(text) is not text for text in texts)


def _is_given(key: Any, value: Any) -> bool:
    """Whether it is a question or passages. The `input` of a graph's task is a whole state."""
    return key in CONTEXT_KEYS or (key in QUESTION_KEYS and isinstance(value, str))


def words_of(text: str) -> str:
    """A form in which copies match whatever their case, markup and escapes."""
    return f" {' '.join(_WORD.findall(_ESCAPE.sub(' ', text).casefold()))} "


def _put(value: Any, path: KeyPath, new: Any) -> Any:
    if not path:
        return new
    return _changed(value, {path[0]: _put(at(value, path[:1]), path[1:], new)})


def _changed(value: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(value, list | tuple):
        items = [changes.get(index, item) for index, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, BaseModel):
        return value.model_copy(update=changes)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, dict) else dict(value)
        changed.update(changes)
        return changed
    value = copy.copy(value)
    for name, part in changes.items():
        object.__setattr__(value, name, part)  # The dataclass may be frozen.
    return value
