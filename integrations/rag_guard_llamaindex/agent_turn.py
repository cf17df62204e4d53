"""Puts together the conversation behind one result of a workflow agent."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from llama_index.core.agent.workflow import AgentOutput, ReActAgent, ToolCallResult
from llama_index.core.llms import ChatMessage, MessageRole
from llama_index.core.memory import BaseMemory
from llama_index.core.tools import QueryEngineTool, ToolOutput

from rag_guard.integration import UNREADABLE, printed_forms, strings_in
from rag_guard_llamaindex import _compat
from rag_guard_llamaindex.agent_run import WeakIdMap, runs
from rag_guard_llamaindex.conversation import PromptParts, edited
from rag_guard_llamaindex.prompts import without, without_boilerplate
from rag_guard_llamaindex.run import LONG, EngineLog
from rag_guard_llamaindex.tools import AgentStep, ToolEvidence, earlier_steps, read_output

_MOST_REMEMBERED = 100
_remembered: WeakIdMap[dict[tuple[str, str], AgentStep]] = WeakIdMap()
"""By memory: the calls of earlier turns. It keeps their text, but not sources or `is_error`."""
_noted: WeakIdMap[list[str]] = WeakIdMap()


class AgentTurn:
    def __init__(
        self,
        result: AgentOutput,
        question: str | None,
        memory: BaseMemory | None,
        stored: list[ChatMessage],
    ) -> None:
        if not isinstance(result, AgentOutput):
            raise TypeError(
                f"result must be what `await agent.run(...)` returns, not a {type(result).__name__}"
            )
        self.result, self._stored = result, stored[: turn_start(stored)]
        # There is none for a result that was made in another process.
        self._run = run = runs.get(result)
        self._memory = memory or (run.memory if run else None)
        last = self._stored[-1].content if self._stored else None
        self.question = question or (run and run.question) or last or ""
        listed: list[Any] = list(result.tool_calls)
        # With `return_direct`, the result lists its calls without what they returned.
        calls = [each for each in listed if isinstance(each, ToolCallResult)]
        self.calls = calls or ([call for call, _ in run.calls] if run else _direct(result))

    def steps(self) -> list[AgentStep]:
        """The tool calls of this turn."""
        watched = self._run.calls if self._run else []
        within = {(call.tool_id, call.tool_output.content): log for call, log in watched}
        steps = []
        for call in self.calls:
            output = call.tool_output
            if call.tool_name != "handoff":
                log = within.get((call.tool_id, output.content)) or EngineLog()
                result = read_output(output, log)
                steps.append(AgentStep(call.tool_name, call.tool_kwargs, output.content, result))
        return steps

    def conversation(self, steps: list[AgentStep]) -> PromptParts:
        found = self._sent()
        recalled = found.recall(self._memory, self._stored[:-1])
        known = _remembered.get(self._memory) or {}
        earlier = list(earlier_steps(found.earlier))
        before = [each for each in earlier if isinstance(each, AgentStep)]
        engines = set(self._engine_tools())
        for step in before:
            if step.key in known:
                step.result = known[step.key].result
            elif step.name in engines:
                step.result = ToolEvidence([], sources=(UNREADABLE,))
        if recalled:
            shown = {step.key for step in before}
            earlier[:0] = [step for key, step in known.items() if key not in shown]
        if self._memory is not None:
            again = {step.key: step for step in steps}
            kept = [*(item for item in known.items() if item[0] not in again), *again.items()]
            _remembered.set(self._memory, dict(kept[-_MOST_REMEMBERED:]))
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
        notes, shown = list(_noted.get(self._memory) or ()), ""
        for each in earlier:
            if isinstance(each, AgentStep):
                notes += _new_texts(each, shown)
            elif each.role == MessageRole.USER:
                shown = each.content or ""
        for step in steps:
            notes += _new_texts(step, self._run.opening if self._run else "")
        notes = list(dict.fromkeys(notes))
        if self._memory is not None:
            _noted.set(self._memory, notes[-_MOST_REMEMBERED:])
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
