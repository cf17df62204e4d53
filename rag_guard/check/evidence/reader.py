"""Walks through the messages, and sorts what they hold by who wrote it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rag_guard.check.evidence import mcp, prompts
from rag_guard.check.evidence.blocks import (
    SEPARATOR,
    UNREADABLE,
    blocks_of,
    get,
    kind_of,
    parts_of,
    text_of,
)
from rag_guard.check.evidence.documents import as_json, is_document, to_passage
from rag_guard.check.evidence.notes import without_notes
from rag_guard.check.evidence.results import ToolResult, mark_replaced, reports_failure
from rag_guard.errors import InputError
from rag_guard.types.exchange import Passage, ToolCall, Turn, clean

ROLES = ("system", "user", "assistant", "tool")
_ROLES = {
    **dict.fromkeys(("user", "human", "humanmessagechunk"), "user"),
    **dict.fromkeys(("assistant", "ai", "aimessagechunk", "model", "chatbot"), "assistant"),
    **dict.fromkeys(("agent", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer", "systemmessagechunk"), "system"),
    **dict.fromkeys(("tool", "function", "toolmessagechunk", "ipython"), "tool"),
}
_CALL_IDS = ("tool_call_id", "tool_use_id", "call_id", "id")
_ARGUMENTS = ("arguments", "args", "input", "tool_kwargs", "queries", "action", "code")
_CALLS = ("_call", "tool_use")
_RESULTS = ("_result", "_output")
# The provider runs these itself, and one item holds both the call and its result.
_HOSTED = ("file_search", "web_search", "code_interpreter", "mcp", "image_generation")
_BOOKKEEPING = ("reasoning", "mcp_list_tools", "mcp_approval", "additional_tools", "tool_search")
_LONGEST_PROMPT = 3_000_000
"""More than any model takes. What is left is still past the limit on passages."""
_HIDDEN = ("compaction", "item_reference")


class Conversation(NamedTuple):
    """What a list of messages holds."""

    question: str
    history: tuple[Turn, ...]
    passages: tuple[Passage, ...] | None
    """`None` if none of the items was a message."""


def listed(messages: Any) -> list[Any]:
    # A framework's message is a pydantic model, which iterates over its fields.
    single = isinstance(messages, str | bytes | Mapping) or hasattr(messages, "model_dump")
    if single or not isinstance(messages, Iterable):
        raise InputError(f"messages must be a list of messages, not a {type(messages).__name__}")
    return list(messages)


def role_of(message: Any) -> str:
    role = get(message, "role", "type")
    role = str(getattr(role, "value", role) or "")
    return _ROLES.get(role.strip().lower(), role)


def read(messages: Sequence[Any], question: str, contexts: Sequence[Passage]) -> Conversation:
    """`contexts` come first among the passages, and are not repeated in the others."""
    reader = _MessageReader(contexts)
    for message in messages:
        try:
            reader.add(message)
        except Exception:  # An odd item must not cost the answer its check.
            reader.sources.append(UNREADABLE)
    if messages and not reader.understood:
        return Conversation(question, (), None)
    return reader.finish(question)


class _Utterance(NamedTuple):
    role: str
    text: str


class _MessageReader:
    def __init__(self, contexts: Sequence[Passage]) -> None:
        self.sources: list[Passage | ToolCall | ToolResult | _Utterance] = []
        """In the order of the conversation. A user's message is split once the last is known."""
        self.understood = False
        self._contexts = prompts.KnownPassages(contexts)
        self._system: list[str] = []
        self._calls: dict[str, ToolCall] = {}
        self._answer_from = 0
        """Where the assistant's last turn starts. If it ends the list, it is the answer."""

    def add(self, message: Any) -> None:
        message = _unwrapped(message)
        role, kind = role_of(message), kind_of(message)
        content, extra = (
            get(message, "blocks", "content", "parts"),
            get(message, "additional_kwargs"),
        )
        if kind.startswith(_BOOKKEEPING):
            return
        if get(extra, "lc_source") == "summarization":
            # A model wrote it, from sources that are no longer here.
            self.sources += [_Utterance("assistant", text_of(content)), UNREADABLE]
        elif role == "assistant":
            self._assistant(message, content, extra)
        elif role == "tool":
            self._result(message, content, extra)
        elif role == "user" and get(extra, "lc_source"):  # A notice that nobody typed.
            self.sources.append(Passage(text=text_of(content)))
        elif role in ("user", "system"):
            self._prompt(role, content)
        elif not self._tool_item(message):
            self.sources.append(UNREADABLE)
            return
        self.understood = True
        if role != "assistant" and not kind.endswith(_CALLS):
            self._answer_from = len(self.sources)

    def _prompt(self, role: str, content: Any) -> None:
        texts = []
        for block in blocks_of(content):
            if kind_of(block).endswith("tool_result"):
                self._tool_item(block)
                continue
            for part in parts_of([block]):
                if isinstance(part, Passage):
                    self.sources.append(part)
                elif kind_of(block) == "json":
                    self.sources.append(Passage(text=part))
                else:
                    texts.append(part)
        if text := SEPARATOR.join(text for text in texts if text.strip()):
            if len(text) > _LONGEST_PROMPT:
                text = text[: _LONGEST_PROMPT // 2] + SEPARATOR + text[-_LONGEST_PROMPT // 2 :]
                self.sources += [UNREADABLE] * (role == "system")
            if role == "system":
                self._system.append(text)
            else:
                self.sources.append(_Utterance(role, text))

    def _assistant(self, message: Any, content: Any, extra: Any) -> None:
        calls = [get(message, "function_call"), get(extra, "function_call")]
        for holder, name in ((extra, "tool_calls"), (message, "invalid_tool_calls")):
            calls += get(holder, name) or ()
        for block in (*blocks_of(content), *blocks_of(get(extra, "tool_outputs"))):
            if kind_of(block) in _HIDDEN:
                self.sources.append(UNREADABLE)
            elif not self._tool_item(block):
                self.sources += _cited(block)
        for call in filter(None, (*calls, *(get(message, "tool_calls") or ()))):
            self._call(call)
        self.sources += _cited(message)
        if text := text_of(content) or text_of(get(message, "refusal") or get(extra, "refusal")):
            self.sources.append(_Utterance("assistant", text))

    def _tool_item(self, item: Any) -> bool:
        """Take in a block or a Responses item, if it is a call or a result."""
        kind = kind_of(item)
        if kind.startswith(_BOOKKEEPING):
            return True
        if kind.endswith(_CALLS):
            self._call(item)
        hosted = kind.removesuffix("_call") in _HOSTED
        if hosted or kind.endswith(_RESULTS):
            content = get(item, "content", "output", "outputs", "results", "error")
            self._result(item, content, None, hosted=hosted or kind == "server_tool_result")
        return kind.endswith(_CALLS + _RESULTS)

    def _call(self, item: Any) -> None:
        inner = get(item, "function", "custom") or item
        name = str(get(inner, "name", "tool_name") or kind_of(item).removesuffix("_call"))
        arguments = get(inner, *_ARGUMENTS)
        if get(inner, "queries"):
            arguments = {"queries": arguments}
        elif get(arguments, "sources") and kind_of(item) == "web_search_call":
            arguments = {"query": get(arguments, "queries", "query")}
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        written = as_json({} if arguments in (None, "") else arguments)
        call = ToolCall(name=name, arguments=written)
        self._calls[str(get(item, *_CALL_IDS) or name)] = call
        self.sources.append(call)

    def _result(self, item: Any, content: Any, extra: Any, *, hosted: bool = False) -> None:
        name = str(get(item, "name") or get(extra, "name") or "")
        id = get(extra, "tool_call_id") or get(item, *_CALL_IDS)
        call = self._calls.get(str(id)) or (not id and self._calls.get(name)) or ToolCall(name=name)
        content, failed = mcp.opened(content)
        failed |= bool(
            get(item, "status") in ("error", "failed")
            or get(item, "is_error", "error")
            or get(extra, "is_error")
            or kind_of(content).endswith("_error")
            or get(content, "return_code")
        )
        parts = list(parts_of(content, data=True))
        text = SEPARATOR.join(part for part in parts if isinstance(part, str))
        failed = failed or reports_failure(call.name, text)
        passages = [part for part in parts if isinstance(part, Passage)]
        documents = [to_passage(d) for d in blocks_of(get(item, "artifact")) if is_document(d)]
        # The model is not sent an artifact, so its documents count only if the text holds them.
        for known, whole in ((prompts.KnownPassages(documents), False), (self._contexts, True)):
            rest, held = known.cut(text)
            if held and not (whole and prompts.remainder(rest)):
                text, passages = prompts.remainder(rest), passages + held
        # A provider's search gives back at most the addresses of the pages that it read.
        if hosted and not failed and (content is None or call.name == "web_search"):
            passages.append(UNREADABLE)
        if text or not passages:
            passages.insert(0, Passage(text=text))
        self.sources.append(ToolResult(call.model_copy(update={"failed": failed}), passages))

    def finish(self, question: str) -> Conversation:
        mark_replaced([source for source in self.sources if isinstance(source, ToolResult)])
        asked = [
            at
            for at, s in enumerate(self.sources)
            if isinstance(s, _Utterance) and s.role == "user"
        ]
        documents: list[Passage | ToolCall] = []
        typed: list[Passage] = []
        history: list[Turn] = []
        for at, source in enumerate(self.sources):
            if isinstance(source, Passage | ToolCall):
                documents.append(source)
            elif isinstance(source, ToolResult):
                about = {"origin": "tool", "call": source.call}
                documents += (passage.model_copy(update=about) for passage in source.passages)
            elif source.role == "user":
                last = at == asked[-1]
                hint = question if last or source.text == question else ""
                text, rest = prompts.split(clean(source.text), hint, self._contexts)
                documents += [Passage(text=rest)] * bool(rest)
                typed += [Passage(text=text, origin="user")] * bool(text)
                if last:
                    question = question or text
                elif text:
                    history.append(Turn(role="user", content=text))
            elif at < self._answer_from:
                history.append(Turn(role=source.role, content=source.text))
        rests = (prompts.remainder(self._contexts.cut(clean(t))[0]) for t in self._system)
        system = [Passage(text=text, origin="system") for text in rests if text]
        found = without_notes(documents, [*self._contexts.passages, *system])
        passages = _merged(self._contexts.passages, [*found, *system])
        return Conversation(question, tuple(history), (*passages, *dict.fromkeys(typed)))


def _unwrapped(message: Any) -> Any:
    """LangChain's short and saved forms of a message, as a mapping."""
    if isinstance(message, str):
        return {"role": "user", "content": message}
    if isinstance(message, tuple | list) and len(message) == 2:
        return {"role": message[0], "content": message[1]}
    saved = get(message, "kwargs", "data") if isinstance(message, Mapping) else None
    if isinstance(saved, Mapping) and saved.get("content") is not None:
        return {"type": message.get("type"), **saved}
    return message


def _cited(block: Any) -> Iterator[Passage]:
    """Citations of the web or of stored files show that the provider read something itself."""
    for citation in blocks_of(get(block, "citations", "annotations")):
        url, quote = get(citation, "url"), get(citation, "cited_text")
        if url and quote:
            yield Passage(text=quote, id=url)
        elif kind_of(citation) in ("url_citation", "file_citation"):
            yield UNREADABLE


def _merged(contexts: Sequence[Passage], found: Sequence[Passage]) -> list[Passage]:
    """A context that a tool returned keeps its place, id and score, and gains the call."""
    passages = list(contexts)
    places = {p.text.strip(): at for at, p in enumerate(passages) if p.text.strip()}
    for passage in dict.fromkeys(found):
        at = places.get(passage.text.strip())
        if at is None:
            passages.append(passage)
        elif passage.call and passages[at].origin in ("document", "tool"):
            # Of several calls that returned it, one that stands outranks the others.
            standing = passages[at].call and passages[at].evidence
            if not standing:
                about = {"origin": "tool", "call": passage.call}
                passages[at] = passages[at].model_copy(update=about)
    return passages
