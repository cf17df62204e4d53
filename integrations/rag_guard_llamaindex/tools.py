"""An agent's tool calls as the messages that the guard reads."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.llms import ChatMessage, MessageRole, TextBlock
from llama_index.core.schema import BaseNode, NodeWithScore
from llama_index.core.tools import ToolOutput

from rag_guard import Passage
from rag_guard.integration import UNREADABLE, to_passages
from rag_guard_llamaindex.conversation import edited, prompt_parts
from rag_guard_llamaindex.prompts import without
from rag_guard_llamaindex.run import EngineLog
from rag_guard_llamaindex.sources import RESPONSES

_ACTION = re.compile(r"\nAction: (.+)\nAction Input: (.*)\nObservation: ")


@dataclass
class ToolEvidence:
    """What one tool call gives as evidence."""

    blocks: list[Any]
    failed: bool = False
    sources: tuple[Passage, ...] = ()
    """The nodes that it found, with their ids."""


@dataclass
class AgentStep:
    """One tool call."""

    name: str
    arguments: Mapping[str, Any] | str
    text: str
    """The result as the model read it."""
    result: ToolEvidence

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.text.strip()

    def messages(self, id: str) -> list[dict[str, Any]]:
        call = {"id": id, "name": self.name, "arguments": self.arguments}
        asked = {"role": "assistant", "tool_calls": [call]}
        if self.name == "handoff":  # It returns the model's own reason for it.
            return [asked]
        content, failed = [*self.result.blocks, *self.result.sources], self.result.failed
        return [asked, {"role": "tool", "tool_call_id": id, "is_error": failed, "content": content}]


def read_output(output: ToolOutput, log: EngineLog) -> ToolEvidence:
    """The result of a call of this turn. `log` is what LlamaIndex did within it."""
    raw, text = output.raw_output, output.content
    if output.is_error:
        return ToolEvidence(output.blocks, failed=True)
    if raw and isinstance(raw, list) and all(isinstance(n, NodeWithScore | BaseNode) for n in raw):
        nodes = [n if isinstance(n, NodeWithScore) else NodeWithScore(node=n) for n in raw]
        return ToolEvidence([], sources=to_passages(log.sources.real(nodes)) or ())
    answers = [raw] if isinstance(raw, RESPONSES) else log.sources.answers_in(text)
    prompt = log.answering(text)
    if not answers and prompt is None:
        return ToolEvidence(output.blocks)
    generated = [*log.generated, *(str(each) for each in answers)]
    rest = edited(ChatMessage(blocks=output.blocks), lambda text: without(text, generated))
    if prompt is not None:
        # That model's own sources stand in for what it wrote.
        told = prompt_parts(log, "", prompt)
        shown = (*told.system, told.beside, *(m for m in told.later if m.role == MessageRole.TOOL))
        rest.blocks += [block for message in shown for block in message.blocks]
    found = log.sources.evidence([node for each in answers for node in each.source_nodes])
    if found is None and prompt is None and text != "Empty Response":
        return ToolEvidence(rest.blocks, sources=(UNREADABLE,))
    return ToolEvidence(rest.blocks, sources=to_passages(found) or ())


def earlier_steps(messages: list[ChatMessage]) -> Iterator[ChatMessage | AgentStep]:
    """The messages of a memory, with each tool call and its result as one `AgentStep`."""
    calls: dict[Any, tuple[str, Any]] = {}
    for message in messages:
        if message.role == MessageRole.TOOL:
            name, arguments = calls.get(message.additional_kwargs.get("tool_call_id"), ("", ""))
            result = ToolEvidence(message.blocks, bool(message.additional_kwargs.get("is_error")))
            yield AgentStep(name, arguments, message.content or "", result)
        elif message.role != MessageRole.ASSISTANT:
            yield message
        elif (text := message.content or "").startswith("Thought: "):
            yield from _reasoning(text)
        else:
            calls.update(_calls(message))
            if text:
                yield ChatMessage(role=MessageRole.ASSISTANT, content=text)


def _calls(message: ChatMessage) -> Iterator[tuple[Any, tuple[str, Any]]]:
    for call in message.additional_kwargs.get("tool_calls") or ():
        call = call if isinstance(call, Mapping) else call.model_dump()
        function = call.get("function") or {}
        name = function.get("name") or call.get("tool_name") or ""
        arguments = _json(function.get("arguments") or call.get("tool_kwargs") or {})
        yield call.get("id") or call.get("tool_id"), (name, arguments)
    for block in message.blocks:
        if isinstance(block, ToolCallBlock):
            yield block.tool_call_id, (block.tool_name, _json(block.tool_kwargs))


def _reasoning(text: str) -> Iterator[ChatMessage | AgentStep]:
    """A ReAct agent remembers a whole turn as one message of its own."""
    parts = text.split("\nThought: ")
    for index, part in enumerate(parts):
        action = _ACTION.search(part)
        # An observation that follows the answer is the model's invention.
        if "\nAnswer: " in part[: action.start() if action else None]:
            answer = "\nThought: ".join(parts[index:]).partition("\nAnswer: ")[2]
            yield ChatMessage(role=MessageRole.ASSISTANT, content=answer)
            return
        if action:
            seen, arguments = part[action.end() :], _literal(action[2])
            arguments = arguments if isinstance(arguments, dict) else action[2]
            yield AgentStep(action[1], arguments, seen, ToolEvidence([TextBlock(text=seen)]))


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _json(text: Any) -> Any:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return text
