"""Finds the question and the answer in what a chain takes and returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue
from langgraph.types import Send
from pydantic import BaseModel
from pydantic_core import to_json

Selector = str | Callable[[Any], Any] | None
"""A key, or a function, that picks one part."""
KeyPath = tuple[Any, ...]

QUESTION_KEYS = ("question", "input", "query")
HISTORY_KEYS = ("chat_history", "history")
CONTEXT_KEYS = ("context", "contexts", "source_documents", "documents", "docs", "passages")
ANSWER_KEYS = (
    *("answer", "structured_response", "parsed", "result", "output", "response", "generation"),
    *("messages", "output_text", "text"),
)
SOURCES = "rag_guard_sources"
"""The key in a tool message's `response_metadata` for what the model inside that tool read."""
_DEPTH = 6
_ROLES = ("human", "user", "ai", "assistant", "system")


class FoundAnswer(NamedTuple):
    text: str
    path: KeyPath | None
    """Leads to the string or message that holds it. `None` if no other text fits there."""


class UnknownShape(Exception):
    """Its message names the fix and quotes nothing."""


def fields(value: Any) -> Mapping[Any, Any]:
    """The named parts of a mapping, a model or a dataclass; none of anything else."""
    if value is None or isinstance(value, str):
        return {}
    if isinstance(value, (dict, Mapping)):
        return value
    if isinstance(value, (BaseMessage, Document, PromptValue, type)):
        return {}
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def parts_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """The items of a list by index, what a `Send` carries, or the `fields` of anything else."""
    if isinstance(value, Send):
        return [("arg", value.arg)]
    return enumerate(value) if isinstance(value, list | tuple) else fields(value).items()


def state_of(value: Any) -> Mapping[Any, Any]:
    """`fields`, looking through LangGraph's `GraphOutput`."""
    return fields(value.value if hasattr(value, "interrupts") else value)


def messages_of(value: Any) -> list[BaseMessage]:
    """The conversation in a state, a prompt or a list; empty if there is none."""
    if value is None or isinstance(value, str) or (type(value) is dict and "messages" not in value):
        return []
    if isinstance(value, PromptValue):
        return value.to_messages()
    value = state_of(value).get("messages", value if isinstance(value, list | BaseMessage) else [])
    try:
        return convert_to_messages(value if isinstance(value, list) else [value])
    except Exception:  # Any list may be tried here.
        return []


def conversation_in(value: Any) -> list[BaseMessage]:
    """The messages of a list whose items name their speakers, as texts and rows do not."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    paired = isinstance(first, list | tuple) and len(first) == 2 and isinstance(first[0], str)
    named = isinstance(first, dict) and "content" in first
    if isinstance(first, BaseMessage) or named or (paired and first and first[0] in _ROLES):
        return messages_of(list(value))
    return []


def is_summary(message: BaseMessage) -> bool:
    return message.additional_kwargs.get("lc_source") == "summarization"


def are_documents(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Document) for item in value)


def refusal_in(reply: Any) -> str | None:
    """What a model said in place of an answer, if its provider marked that as a refusal."""
    if not isinstance(reply, AIMessage) or reply.text.strip():
        return None
    said = [b.get("refusal") or "" for b in reply.content_blocks if b["type"] == "refusal"]
    text = reply.additional_kwargs.get("refusal") or "".join(map(str, said))
    # A stream of chat completions keeps only the reason.
    stopped = reply.response_metadata.get("normalized_finish_reason") == "refusal"
    return str(text) if text or said or stopped else None


def turn_start(messages: Sequence[Any]) -> int:
    """The index of the user's last message, or -1."""
    indexes = reversed(range(len(messages)))
    return next((i for i in indexes if isinstance(messages[i], HumanMessage)), -1)


def text_of(value: Any) -> str | None:
    if isinstance(value, str):
        return str(value)
    return str(value.text) if isinstance(value, BaseMessage) else None


def as_json(value: Any) -> str:
    return to_json(value, fallback=str).decode()


def at(value: Any, path: KeyPath) -> Any:
    for step in path:
        value = value[step] if isinstance(value, list | tuple) else fields(value)[step]
    return value


def find_question(*sources: Any) -> str | None:
    for source in sources:
        named = state_of(source)
        for candidate in (source, *(named.get(key) for key in QUESTION_KEYS)):
            if text := text_of(candidate):
                return text
        messages = messages_of(source)
        if (start := turn_start(messages)) >= 0:
            return None if is_summary(messages[start]) else text_of(messages[start])
    return None


def find_history(*sources: Any) -> list[tuple[str, str]]:
    """The earlier turns, from the source that has most of them."""
    found: list[tuple[str, str]] = []
    for source in sources:
        named, messages = state_of(source), messages_of(source)
        given = next((named[key] for key in HISTORY_KEYS if named.get(key)), None)
        if earlier := given or messages[: max(turn_start(messages), 0)]:
            found = max(found, list(_turns(earlier)), key=len)
    return found


def _turns(history: Any) -> Iterator[tuple[str, str]]:
    for item in history if isinstance(history, list | tuple) else ():
        # ConversationalRetrievalChain takes pairs of a question and its answer.
        pair = isinstance(item, tuple | list) and len(item) == 2
        if pair and item[0] not in _ROLES:
            yield from zip(("user", "assistant"), map(str, item), strict=True)
            continue
        for message in messages_of([item]):
            if isinstance(message, HumanMessage | AIMessage) and message.text:
                role = "user" if isinstance(message, HumanMessage) else "assistant"
                yield role, str(message.text)


def find_answer(
    output: Any, selector: Selector, generated: Collection[str] = (), given: Any = None
) -> FoundAnswer | None:
    """The answer, or `None` if there is none yet, as with a tool call.

    Among several likely keys, one whose text a model `generated` wins, and one that merely
    repeats the input (`given`) loses.
    """
    if callable(selector):
        return _selected(output, selector(output))
    path: KeyPath = ("value",) if hasattr(output, "interrupts") else ()
    state = state_of(output)
    if selector is None:
        return _known(at(output, path), path, generated, fields(given))
    if state.get(selector) is None:
        raise UnknownShape(f"the output has no key {selector!r}; correct answer=")
    return _within(state[selector], (*path, selector))


def _known(
    value: Any, path: KeyPath, generated: Collection[str], given: Mapping[Any, Any]
) -> FoundAnswer | None:
    if isinstance(value, str):
        return FoundAnswer(str(value), path)
    if isinstance(value, AIMessage):
        calling = value.tool_calls or value.invalid_tool_calls
        return None if calling else FoundAnswer(str(value.text), path)
    if isinstance(value, list | tuple) and value and isinstance(value[-1], AIMessage):
        return _known(value[-1], (*path, len(value) - 1), generated, {})

    named, found = fields(value), []
    keys = [key for key in ANSWER_KEYS if key in named and named[key] is not given.get(key)]
    if not keys and len(named) == 1 and fields(*named.values()):
        keys = list(named)  # An update of a graph, under the name of its node.
    for key in keys:
        try:
            if key == "structured_response":
                return _within(named[key], (*path, key))
            answer = _known(named[key], (*path, key), generated, {})
        except UnknownShape:
            continue
        if answer and answer.text and (key == "answer" or answer.text.strip() in generated):
            return answer
        found.append(answer)
    if found:
        return next((answer for answer in found if answer and answer.text), found[0])
    raise UnknownShape(
        f"no answer was found in an output of type {type(value).__name__}; "
        "pass answer= with its key or a function"
    )


def _within(value: Any, path: KeyPath) -> FoundAnswer | None:
    """The answer in a value that is known to be one. Failing a text field, that is its JSON."""
    try:
        return _known(value, path, (), {})
    except UnknownShape:
        if value is None or (isinstance(value, list) and messages_of(value)):
            raise
        return FoundAnswer(as_json(value), None)


def _selected(output: Any, value: Any) -> FoundAnswer | None:
    if value is None:
        raise UnknownShape("the answer= function returned None")
    answer = _known(value, (), (), {}) if isinstance(value, AIMessage) else None
    if isinstance(value, AIMessage) and answer is None:
        return None
    text = text_of(value)
    if text is None:
        return FoundAnswer(as_json(value), None)
    return FoundAnswer(text, _locate(output, text, ()))


def _locate(value: Any, text: str, path: KeyPath) -> KeyPath | None:
    if isinstance(value, str | AIMessage):
        return path if (text_of(value) or "").strip() == text.strip() else None
    if len(path) >= _DEPTH:
        return None
    for step, part in reversed(list(parts_of(value))):
        if (found := _locate(part, text, (*path, step))) is not None:
            return found
    return None


def with_text(message: BaseMessage, change: Callable[[str], str]) -> BaseMessage:
    def block(each: Any) -> Any:
        if isinstance(each, str):
            return change(each)
        return {**each, "text": change(each["text"])} if isinstance(each.get("text"), str) else each

    old = message.content
    new = change(old) if isinstance(old, str) else [block(each) for each in old]
    return message if new == old else message.model_copy(update={"content": new})
