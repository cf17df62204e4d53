"""Checks the final result of a workflow agent against what its tools returned."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterable
from typing import Any, Unpack

from llama_index.core.agent.workflow import AgentOutput, ToolCallResult
from llama_index.core.async_utils import asyncio_run
from llama_index.core.llms import LLM, ChatMessage, MessageRole
from llama_index.core.memory import BaseMemory, Memory
from llama_index.core.schema import BaseNode, NodeWithScore
from llama_index.core.storage.chat_store.base_db import MessageStatus

from rag_guard import (
    AnswerBlocked,
    CheckOptions,
    Guard,
    Hop,
    Passage,
    Pipeline,
    Retrieved,
    Served,
    Verdict,
    to_passages,
)
from rag_guard_llamaindex import responses
from rag_guard_llamaindex.memory import is_answer
from rag_guard_llamaindex.options import Setup
from rag_guard_llamaindex.sources import RESPONSES, Sources


def check_agent_result(
    result: AgentOutput,
    guard: Guard,
    *,
    question: str | None = None,
    memory: BaseMemory | None = None,
    contexts: Iterable[Any] = (),
    llm: LLM | None = None,
    **options: Unpack[CheckOptions],
) -> Verdict:
    """Check what `agent.run` returned. A withheld answer is replaced in `result` and `memory`.

    `memory` also gives the question, the history and the tool results of earlier turns.
    `contexts` adds passages, such as facts in the system prompt. Under `on_block="retry"`, `llm`
    writes the second answer from the same results, with no tools.
    """
    messages = memory.get_all() if memory else []
    check = _Check(result, guard, question, messages, contexts, options)

    def regenerate(note: str) -> str | None:
        return llm.chat(check.prompt(note)).message.content if llm else None

    try:
        check.verdict = guard.check(**check.arguments(regenerate if llm else None))
    except AnswerBlocked as blocked:
        check.verdict = blocked.verdict
        raise
    finally:
        if check.mend_result() and memory:
            asyncio_run(check.mend_memory(memory))
    return check.outcome(check.verdict)


async def acheck_agent_result(
    result: AgentOutput,
    guard: Guard,
    *,
    question: str | None = None,
    memory: BaseMemory | None = None,
    contexts: Iterable[Any] = (),
    llm: LLM | None = None,
    **options: Unpack[CheckOptions],
) -> Verdict:
    """`check_agent_result`, off the event loop."""
    messages = await memory.aget_all() if memory else []
    check = _Check(result, guard, question, messages, contexts, options)

    async def regenerate(note: str) -> str | None:
        return (await llm.achat(check.prompt(note))).message.content if llm else None

    async def finish() -> Verdict:
        try:
            check.verdict = await guard.acheck(**check.arguments(regenerate if llm else None))
        except AnswerBlocked as blocked:
            check.verdict = blocked.verdict
            raise
        finally:
            if check.mend_result() and memory:
                await check.mend_memory(memory)
        return check.outcome(check.verdict)

    # The answer is in the memory already, so a client that leaves must not stop the repair.
    return await asyncio.shield(finish())


class _Check:
    def __init__(
        self,
        result: AgentOutput,
        guard: Guard,
        question: str | None,
        messages: list[ChatMessage],
        contexts: Iterable[Any],
        options: CheckOptions,
    ) -> None:
        if not isinstance(result, AgentOutput):
            raise TypeError(
                f"result must be what `await agent.run(...)` returns, not a {type(result).__name__}"
            )
        self.verdict: Verdict | None = None
        self._result, self._guard = result, guard
        self._options = Setup(guard, None, options).options()
        start = _turn_start(messages)
        self._earlier = messages[: max(start - 1, 0)]
        self._question = question or (messages[start - 1].content if start else None) or ""
        # A handoff returns the model's own reason for it.
        calls: list[Any] = list(result.tool_calls)
        self._calls = [
            c for c in calls if isinstance(c, ToolCallResult) and c.tool_name != "handoff"
        ]
        self._direct = len(calls) > 0 and not any(isinstance(c, ToolCallResult) for c in calls)
        self._passages = list(to_passages(contexts) or ())

    def arguments(self, regenerate: Any) -> dict[str, Any]:
        result = self._result
        found: dict[str, Any] = {
            "question": self._question,
            "answer": str(result),
            "contexts": None,
            "history": [each for each in self._earlier if each.content],
            "regenerate": regenerate,
        }
        try:
            found.update(self._evidence())
        except Exception as error:
            found["unchecked"] = f"reading the tool results raised {type(error).__name__}"
        arguments = {**found, **self._options}
        if result.structured_response is not None:
            # It comes from a model call of its own, so it can be wrong where the text is right.
            data = json.dumps(result.structured_response, ensure_ascii=False, default=str)
            arguments["answer"] += f"\n\n{data}"
            if (arguments.get("on_block") or self._guard.settings.on_block) == "trim":
                arguments["on_block"] = "fallback"
        return arguments

    def outcome(self, verdict: Verdict) -> Verdict:
        """The verdict, without the structured response that was checked along with its text."""
        if self._result.structured_response is None:
            return verdict
        return verdict.model_copy(update={"text": str(self._result)})

    def prompt(self, note: str) -> list[ChatMessage]:
        sources = "\n\n".join(passage.text for passage in self._passages)
        talk = [m for m in self._earlier if m.role == MessageRole.USER or is_answer(m)]
        asked = f"Sources:\n{sources}\n\nQuestion: {self._question}\n\n{note}"
        return [*talk, ChatMessage(role=MessageRole.USER, content=asked)]

    def mend_result(self) -> bool:
        """Put the served text in place of a withheld answer. False if there is no need."""
        result, verdict = self._result, self.verdict
        if verdict is None or verdict.served == Served.ORIGINAL:
            return False
        result.response = ChatMessage(role=MessageRole.ASSISTANT, content=verdict.text)
        result.raw = result.structured_response = None
        for call in self._calls:
            if isinstance(raw := call.tool_output.raw_output, RESPONSES):
                [call.tool_output] = responses.safe_outputs([call.tool_output], "", Sources())
                call.tool_output.content = _as_text(raw)
        return True

    async def mend_memory(self, memory: BaseMemory) -> None:
        """Leave the question and the served text: each step between may hold the fault."""
        assert self.verdict
        text = self.verdict.text
        served = [ChatMessage(role=MessageRole.ASSISTANT, content=text)] if text else []
        if isinstance(memory, Memory):
            # `set` would delete the archived messages too.
            store, key, active = memory.sql_store, memory.session_id, MessageStatus.ACTIVE
            messages = await store.get_messages(key, status=active)
            await store.delete_messages(key, status=active)
            if kept := [*messages[: _turn_start(messages)], *served]:
                await store.add_messages(key, kept, status=active)
        else:
            messages = await memory.aget_all()
            await memory.aset([*messages[: _turn_start(messages)], *served])

    def _evidence(self) -> dict[str, Any]:
        outputs = [(c.tool_output.raw_output, c.tool_output.content) for c in self._calls]
        asked = [call.tool_kwargs for call in self._calls]
        if self._direct:  # With `return_direct`, the calls come without their results.
            outputs = [(self._result.raw, str(self._result))]
            asked = [self._result.tool_calls[-1].tool_kwargs]
        hops = []
        for (raw, text), kwargs in zip(outputs, asked, strict=True):
            if (passages := _passages(raw, text)) is None:
                return {"unchecked": "a query engine that the agent called shows no sources"}
            self._passages += passages
            query = kwargs.get("input") or json.dumps(kwargs, ensure_ascii=False, default=str)
            found = tuple(Retrieved(id=p.id, score=p.score) for p in passages if p.id)
            hops.append(Hop(query=str(query), documents=found))
        earlier = (m.content for m in self._earlier if m.role == MessageRole.TOOL)
        self._passages += [Passage(text=text) for text in earlier if text]
        self._passages = list(dict.fromkeys(self._passages))
        return {"contexts": self._passages, "pipeline": Pipeline(hops=tuple(hops))}


def _passages(raw: Any, text: str) -> tuple[Passage, ...] | None:
    """What one tool call found. A query engine's text is a model's, so its sources count."""
    if isinstance(raw, RESPONSES):
        if not raw.source_nodes and text == "Empty Response":
            return ()
        return to_passages(Sources().evidence(raw.source_nodes))
    if isinstance(raw, list) and all(isinstance(n, NodeWithScore | BaseNode) for n in raw):
        return to_passages(raw)
    return (Passage(text=text),)


def _as_text(response: Any) -> str:
    return "\n\n".join(passage.text for passage in _passages(response, "") or ())


def _turn_start(messages: list[ChatMessage]) -> int:
    """The index after the user's last message."""
    return max((i + 1 for i, m in enumerate(messages) if m.role == MessageRole.USER), default=0)
