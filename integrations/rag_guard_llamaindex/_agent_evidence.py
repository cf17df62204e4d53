"""Notes what a workflow agent was sent and what its tools did, since its result does not say."""

from __future__ import annotations

import ast
import json
import re
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from llama_index.core.agent.workflow import (
    AgentOutput,
    AgentSetup,
    AgentWorkflow,
    BaseWorkflowAgent,
    ReActAgent,
    ToolCall,
    ToolCallResult,
)
from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.llms import ChatMessage, MessageRole, TextBlock
from llama_index.core.memory import BaseMemory
from llama_index.core.schema import BaseNode, NodeWithScore
from llama_index.core.tools import QueryEngineTool, ToolOutput

from rag_guard import Passage
from rag_guard.integration import UNREADABLE, printed_forms, strings_in, to_passages
from rag_guard_llamaindex import _compat
from rag_guard_llamaindex._compat import MethodSpan, SpanListener
from rag_guard_llamaindex._engine_log import LONG, EngineLog
from rag_guard_llamaindex._evidence import (
    PromptParts,
    edited,
    prompt_parts,
    without,
    without_boilerplate,
)
from rag_guard_llamaindex._responses import RESPONSES

T = TypeVar("T")

_ACTION = re.compile(r"\nAction: (.+)\nAction Input: (.*)\nObservation: ")


class WeakIdMap(Generic[T]):
    """Values that last as long as their objects, which need not be hashable."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def get(self, owner: object) -> T | None:
        return self._values.get(id(owner))

    def set(self, owner: object, value: T) -> None:
        if id(owner) not in self._values:
            weakref.finalize(owner, self._values.pop, id(owner), None)
        self._values[id(owner)] = value


@dataclass
class AgentRun:
    workflow: BaseWorkflowAgent | AgentWorkflow
    question: str | None
    memory: BaseMemory | None
    first: AgentSetup | None = None
    last: AgentSetup | None = None
    """The input of the first and the last step, before an agent puts it in a format of its own."""
    opening: str = ""
    """The user's message before any call: an agent may write its state into it later."""
    calls: list[tuple[ToolCallResult, EngineLog]] = field(default_factory=list)
    """Each result, and what LlamaIndex did within that call."""
    hosted: list[Passage] = field(default_factory=list)
    """What the provider's own tools found for the agent's model."""

    def agent(self, step: AgentSetup) -> BaseWorkflowAgent:
        if isinstance(self.workflow, AgentWorkflow):
            return self.workflow.agents[step.current_agent_name]
        return self.workflow

    def saw(self, step: AgentSetup) -> None:
        if self.first is None:
            self.first, self.opening = step, step.input[-1].content or ""
        self.last = step


runs: WeakIdMap[AgentRun] = WeakIdMap()
"""By result."""

# The run and each of its steps have a task of their own, so these end with it.
_agent: ContextVar[AgentRun | None] = ContextVar("rag_guard_agent", default=None)
_step: ContextVar[tuple[str, EngineLog, ExitStack] | None] = ContextVar(
    "rag_guard_step", default=None
)


class AgentCollector(SpanListener):
    def entered(self, span: MethodSpan) -> None:
        if span.runs_agent:
            start = span.arguments["start_event"]
            memory = start.get("memory") if start is not None else None
            _agent.set(AgentRun(span.instance, _question(start), memory))
        elif agent := _agent.get():
            event = span.arguments.get("ev")
            if isinstance(event, AgentSetup):
                agent.saw(event)
            if isinstance(event, AgentSetup | ToolCall):
                hosted = agent.hosted if isinstance(event, AgentSetup) else None
                log, scope = EngineLog(hosted=hosted), ExitStack()
                scope.enter_context(log.active())
                _step.set((span.id, log, scope))

    def left(self, span: MethodSpan, result: Any) -> None:
        if (agent := _agent.get()) is None:
            return
        if (step := _step.get()) and step[0] == span.id:
            step[2].close()
            if isinstance(result, ToolCallResult):
                agent.calls.append((result, step[1]))
        elif span.runs_agent and isinstance(output := getattr(result, "result", 0), AgentOutput):
            runs.set(output, agent)


def _question(start: Any) -> str | None:
    """Read at the start, since the agent writes its state into the user's message."""
    if start is None:
        return None
    history: list[ChatMessage] = start.get("chat_history") or []
    asked = (each for each in reversed(history) if each.role == MessageRole.USER)
    message = start.get("user_msg") or next(asked, None)
    return message if message is None or isinstance(message, str) else message.content


_MOST_REMEMBERED = 100
_remembered: WeakIdMap[dict[tuple[str, str], AgentStep]] = WeakIdMap()
"""By memory: the calls of earlier turns. It keeps their text, but not sources or `is_error`."""
_noted: WeakIdMap[list[str]] = WeakIdMap()
_hosted: WeakIdMap[list[Passage]] = WeakIdMap()

SOURCES = "rag_guard_sources"
"""On a tool's result that a model wrote: the text of its sources, which a saved `Context` keeps."""


class AgentTurn:
    """A question, and the calls so far. `owner` lasts as long as the conversation."""

    def __init__(
        self,
        run: AgentRun | None,
        calls: list[ToolCallResult],
        question: str | None,
        memory: BaseMemory | None,
        stored: list[ChatMessage],
        owner: object = None,
    ) -> None:
        self._run, self.calls, self._stored = run, calls, stored[: turn_start(stored)]
        self._memory = memory or (run.memory if run else None)
        self._owner = self._memory if owner is None else owner
        last = self._stored[-1].content if self._stored else None
        self.question = question or (run and run.question) or last or ""

    @classmethod
    def of(
        cls,
        result: AgentOutput,
        question: str | None,
        memory: BaseMemory | None,
        stored: list[ChatMessage],
    ) -> AgentTurn:
        if not isinstance(result, AgentOutput):
            raise TypeError(
                f"result must be what `await agent.run(...)` returns, not a {type(result).__name__}"
            )
        run = runs.get(result)  # There is none for a result that was made in another process.
        listed: list[Any] = list(result.tool_calls)
        # With `return_direct`, the result lists its calls without what they returned.
        calls = [each for each in listed if isinstance(each, ToolCallResult)]
        calls = calls or ([call for call, _ in run.calls] if run else _direct(result))
        return cls(run, calls, question, memory, stored)

    def steps(self) -> list[AgentStep]:
        """The tool calls of this turn."""
        watched = self._run.calls if self._run else []
        within = {(call.tool_id, call.tool_output.content): log for call, log in watched}
        steps = []
        for call in self.calls:
            output = call.tool_output
            if call.tool_name != "handoff":
                log = within.get((call.tool_id, output.content))
                if log is None and (kept := call.get(SOURCES)) is not None:
                    result = ToolEvidence([TextBlock(text=kept) if kept else UNREADABLE])
                else:
                    result = read_output(output, log or EngineLog())
                steps.append(AgentStep(call.tool_name, call.tool_kwargs, output.content, result))
        return steps

    def conversation(self, steps: list[AgentStep]) -> PromptParts:
        found = self._sent()
        recalled = found.recall(self._memory, self._stored[:-1])
        known = _remembered.get(self._owner) or {}
        earlier = list(earlier_steps(found.earlier))
        before = [each for each in earlier if isinstance(each, AgentStep)]
        engines = set(self._engine_tools())
        # After a block, the memory has a result's sources in its place.
        results = {(s.name, s.result.text().strip()): s for s in known.values()} | known
        for step in before:
            if step.key in results:
                step.result = results[step.key].result
            elif step.name in engines:
                step.result = ToolEvidence([], sources=(UNREADABLE,))
        if recalled:
            shown = {step.key for step in before}
            earlier[:0] = [step for key, step in known.items() if key not in shown]
        hosted = [*(_hosted.get(self._owner) or ()), *(self._run.hosted if self._run else ())]
        found.hosted = list(dict.fromkeys(hosted))
        if self._owner is not None:
            _hosted.set(self._owner, found.hosted[-_MOST_REMEMBERED:])
            again = {step.key: step for step in steps}
            kept = [*(item for item in known.items() if item[0] not in again), *again.items()]
            _remembered.set(self._owner, dict(kept[-_MOST_REMEMBERED:]))
        notes = self._notes(earlier, steps)
        found.beside = edited(
            found.beside, lambda text: without_boilerplate(without(text, [self.question, *notes]))
        )
        for index, each in enumerate(earlier):
            if isinstance(each, ChatMessage) and each.role == MessageRole.USER:
                earlier[index] = edited(each, lambda text: _without_notes(text, notes))
        found.earlier, found.later = _messages(earlier, "earlier"), _messages(steps, "call")
        return found

    def _notes(self, earlier: list[Any], steps: list[AgentStep]) -> list[str]:
        """What the model wrote into its calls, which a tool may have put in the agent's state."""
        notes, shown = list(_noted.get(self._owner) or ()), ""
        for each in earlier:
            if isinstance(each, AgentStep):
                notes += _new_texts(each, shown)
            elif each.role == MessageRole.USER:
                shown = each.content or ""
        for step in steps:
            notes += _new_texts(step, self._run.opening if self._run else "")
        notes = list(dict.fromkeys(notes))
        if self._owner is not None:
            _noted.set(self._owner, notes[-_MOST_REMEMBERED:])
        return notes

    def _sent(self) -> PromptParts:
        """Up to the question. The steps after it are the same for every kind of agent."""
        run = self._run
        if not (run and run.first is not None and run.last is not None):
            return PromptParts.of(self.question, self._stored)
        found = PromptParts.of(self.question, run.first.input)
        found.system = PromptParts.of(self.question, run.last.input).system
        if isinstance(agent := run.agent(run.last), ReActAgent):
            formatter = agent.formatter
            header = formatter.system_header.format(tool_desc="", tool_names="", context="")
            context = without(formatter.context, [agent.system_prompt or ""])
            own = [text for text in (without_boilerplate(header), context) if text]
            found.system += [ChatMessage(role=MessageRole.SYSTEM, content=text) for text in own]
        return found

    def _engine_tools(self) -> Iterator[str]:
        workflow = self._run and self._run.workflow
        for agent in getattr(workflow, "agents", {"": workflow}).values():
            for tool in getattr(agent, "tools", None) or ():
                if isinstance(tool, QueryEngineTool):
                    yield tool.metadata.get_name()


def _direct(result: AgentOutput) -> list[ToolCallResult]:
    return [
        ToolCallResult(
            **last.model_dump(),
            tool_output=ToolOutput(last.tool_name, str(result), None, {}, result.raw),
            return_direct=True,
        )
        for last in result.tool_calls[-1:]
    ]


def _messages(items: list[Any], name: str) -> list[Any]:
    # Ids of our own, since some models give every call the same one.
    return [
        message
        for index, item in enumerate(items)
        for message in (item.messages(f"{name}-{index}") if isinstance(item, AgentStep) else [item])
    ]


def _new_texts(step: AgentStep, shown: str) -> list[str]:
    """Its arguments that were not copied from `shown`, also as they look in a printed state."""
    forms = (printed_forms(text) for text in strings_in(step.arguments) if len(text) >= LONG)
    return [text for same in forms if not any(each in shown for each in same) for text in same]


def _without_notes(text: str, notes: list[str]) -> str:
    """A memory may keep the state that the agent wrote into an earlier question."""
    state, label, asked = text.partition(_compat.BEFORE_MESSAGE)
    return f"{without(state, notes)}\n{label}{asked}" if label else text


def turn_start(messages: list[ChatMessage]) -> int:
    """The index after the user's last message."""
    return max((i + 1 for i, m in enumerate(messages) if m.role == MessageRole.USER), default=0)


@dataclass
class ToolEvidence:
    """What one tool call gives as evidence."""

    blocks: list[Any]
    failed: bool = False
    sources: tuple[Passage, ...] = ()
    """The nodes that it found, with their ids."""
    generated: bool = False
    """Whether this stands in for text that a model wrote."""

    def text(self) -> str:
        texts = [each.text for each in self.blocks if isinstance(each, TextBlock)]
        return "\n\n".join(filter(None, [*texts, *(each.text for each in self.sources)]))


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
        real = to_passages(log.sources.real(nodes)) or ()
        return ToolEvidence([], sources=real, generated=any(map(log.sources.generated, nodes)))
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
        return ToolEvidence(rest.blocks, sources=(UNREADABLE,), generated=True)
    sources = (*(to_passages(found) or ()), *log.hosted)
    return ToolEvidence(rest.blocks, sources=sources, generated=True)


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
