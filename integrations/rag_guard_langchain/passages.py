"""Works out which passages the model saw."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage, ToolMessage

from rag_guard import InputError, Passage, to_passages
from rag_guard_langchain.rewrite import STRUCTURED_ECHO
from rag_guard_langchain.shapes import CONTEXT_KEYS, as_json, messages_of, state_of, text_of
from rag_guard_langchain.trail import Trail

TOOL_SOURCES = "rag_guard_sources"
"""The key in a tool message's `response_metadata` for what the model inside that tool read."""

# These tool messages only repeat what the model sent.
_ECHOES = (STRUCTURED_ECHO, "Error invoking tool ")
_NOT_PLAIN = re.compile(r"\\u\w{4}|\\x\w\w|\\.|&#?\w+;|[^A-Za-z0-9\\&]+|[\\&]")
_OPENING = 80
_SHORTEST_REPLY = 20


def find_passages(trail: Trail, *sources: Any) -> list[Passage] | None:
    """`[]` if nothing was retrieved, and `None` if it is not known what was.

    `sources` are the run's output and input. The documents come from there or from the
    retrievers. Whatever else the prompt's context and the tools' results held is added to them.
    """
    named = next((found for s in sources if (found := _named(s)) is not None), None)
    prompted = _named(trail.variables)
    results = _tool_results(trail, sources)
    if named is None and prompted is None and not (results or trail.hops or trail.agent):
        return None

    candidates = [*(named or ()), *(prompted or ())]
    texts = [item for item in candidates if isinstance(item, str)]
    documents = [item for item in candidates if not isinstance(item, str)]
    if not documents and (texts or named is None):
        documents = list(trail.documents)
    for result in results:
        if sources_read := getattr(result, "response_metadata", {}).get(TOOL_SOURCES):
            documents.extend(sources_read)
            continue
        content = result.text if isinstance(result, ToolMessage) else result
        if _are_documents(artifact := getattr(result, "artifact", content)):
            documents.extend(artifact)
        if not _are_documents(content):
            texts.append(str(content) if isinstance(content, str) else as_json(content))

    passages = _distinct(to_passages(documents) or ())
    if trail.prompts:
        # A step after the retriever may have dropped some.
        seen = _seen(passages, trail.prompts)
        passages = seen if seen or prompted is not None else passages
    # What a model wrote on the way, such as a summary, must not vouch for the answer.
    written = [t for t in trail.generated() if passages and len(t) >= _SHORTEST_REPLY]
    known = sorted((passage.text for passage in passages), key=len, reverse=True)
    rests = (_without(text, known, written) for text in texts)
    return _distinct([*passages, *(Passage(text=rest) for rest in rests if rest)])


def behind(result: str, trail: Trail) -> list[Passage] | None:
    """The evidence in a tool's `result`, if that quotes a model whose passages are known."""
    quoted = (text for text in trail.generated() if text in result)
    written = [text for text in quoted if len(text) >= _SHORTEST_REPLY or text == result.strip()]
    if not (written and (passages := find_passages(trail))):
        return None
    rest = _without(result, (), written)
    return [*passages, Passage(text=rest)] if rest else passages


def _named(source: Any) -> list[Any] | None:
    state = state_of(source)
    found = [_items(state[key]) for key in CONTEXT_KEYS if state.get(key) is not None]
    usable = [items for items in found if items is not None]
    return [item for items in usable for item in items] if usable else None


def _items(value: Any) -> list[Any] | None:
    items = list(value) if isinstance(value, list | tuple) else [value]
    try:
        to_passages([item for item in items if not isinstance(item, (str, Document))])
    except InputError:
        return None  # The key means something else in this application.
    return items


def _tool_results(trail: Trail, sources: Sequence[Any]) -> list[Any]:
    """Those of earlier turns too: a follow-up question is often answered from them."""
    conversations = [*map(messages_of, sources), *trail.prompts[-1:]]
    messages = {m.tool_call_id: m for c in conversations for m in c if isinstance(m, ToolMessage)}
    results = [m for m in messages.values() if not m.text.startswith(_ECHOES)]
    return results if messages else trail.tool_results


def _are_documents(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, Document) for v in value)


def _distinct(passages: Sequence[Passage]) -> list[Passage]:
    first: dict[str, Passage] = {}
    for passage in passages:
        first.setdefault(passage.text, passage)
    return list(first.values())


def _seen(passages: list[Passage], prompts: Sequence[Sequence[BaseMessage | str]]) -> list[Passage]:
    shown = "\n".join(text_of(part) or "" for prompt in prompts for part in prompt)
    if all(passage.text in shown for passage in passages):
        return passages
    # A document may be in the prompt escaped, rewrapped or cut short.
    shown = _NOT_PLAIN.sub("", shown)
    return [p for p in passages if any(part in shown for part in _probes(p.text))]


def _probes(text: str) -> Iterator[str]:
    plain = _NOT_PLAIN.sub("", text)
    yield plain[:_OPENING]
    yield from (plain[i : i + _OPENING] for i in range(0, len(plain) - _OPENING, _OPENING))


def _without(text: str, known: Sequence[str], written: Sequence[str]) -> str:
    for part in (*known, *written):
        text = text.replace(part, "\n") if part.strip() else text
    return text.strip() if any(map(str.isalnum, text)) else ""
