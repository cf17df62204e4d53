"""Notes what a workflow agent was sent and what its tools did, since its result does not say."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from llama_index.core.agent.workflow import (
    AgentOutput,
    AgentSetup,
    AgentWorkflow,
    BaseWorkflowAgent,
    ToolCall,
    ToolCallResult,
)
from llama_index.core.llms import ChatMessage, MessageRole
from llama_index.core.memory import BaseMemory

from rag_guard_llamaindex._compat import MethodSpan, SpanListener
from rag_guard_llamaindex.run import EngineLog

T = TypeVar("T")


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

    def agent(self, step: AgentSetup) -> BaseWorkflowAgent:
        if isinstance(self.workflow, AgentWorkflow):
            return self.workflow.agents[step.current_agent_name]
        return self.workflow


runs: WeakIdMap[AgentRun] = WeakIdMap()
"""By result."""

# The run and each of its steps have a task of their own, so these end with it.
_agent: ContextVar[AgentRun | None] = ContextVar("rag_guard_agent", default=None)
_tool: ContextVar[tuple[str, EngineLog, ExitStack] | None] = ContextVar(
    "rag_guard_tool", default=None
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
                if agent.first is None:
                    agent.first, agent.opening = event, event.input[-1].content or ""
                agent.last = event
            elif isinstance(event, ToolCall):
                log, scope = EngineLog(), ExitStack()
                scope.enter_context(log.active())
                _tool.set((span.id, log, scope))

    def left(self, span: MethodSpan, result: Any) -> None:
        if (agent := _agent.get()) is None:
            return
        if (tool := _tool.get()) and tool[0] == span.id:
            tool[2].close()
            if isinstance(result, ToolCallResult):
                agent.calls.append((result, tool[1]))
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
