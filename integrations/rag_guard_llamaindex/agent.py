"""Checks the final result of a workflow agent against what the agent was shown."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from llama_index.core.agent.workflow import AgentOutput
from llama_index.core.async_utils import asyncio_run
from llama_index.core.llms import LLM, ChatMessage, MessageRole
from llama_index.core.memory import (
    BaseMemory,
    ChatSummaryMemoryBuffer,
    Memory,
    SimpleComposableMemory,
)
from llama_index.core.memory.types import BaseChatStoreMemory

from rag_guard import (
    AnswerBlocked,
    CheckOptions,
    Guard,
    Hop,
    Passage,
    Pipeline,
    Served,
    Verdict,
    read_messages,
)
from rag_guard.integration import to_hop, to_passages
from rag_guard_llamaindex._agent_evidence import AgentCollector, AgentStep, AgentTurn, turn_start
from rag_guard_llamaindex._check import EngineSetup, logger
from rag_guard_llamaindex._engine_log import install
from rag_guard_llamaindex._responses import RESPONSES, NodeTracker, safe_outputs

_STORED = (BaseChatStoreMemory, ChatSummaryMemoryBuffer)

# Now, because an agent has run by the time that its result is checked.
install(AgentCollector)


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

    The run's events have left by then, and a memory that embeds messages has taken the answer. So
    use `GuardedAgent` to stream, or with such a memory.

    `contexts` adds passages. Under `on_block="retry"`, `llm` writes the second answer from the
    same evidence, with no tools.

    After a block, the turn in `memory` is cut down to the question and the served text. If the
    memory's store fails then, an error is logged and the withheld answer may remain. With a
    `Context`, the memory is `await ctx.store.get("memory")`.

    A copy of a result, or one from another process, is checked against its tool calls and `memory`
    alone, so give it `contexts=[system_prompt]`. A memory stores a tool's result without its
    sources. The guard remembers those of the last 100 calls while the memory object lives, so give
    each run the same one.
    """
    stored = list(memory.get_all()) if memory else []
    turn = AgentTurn.of(result, question, memory, stored)
    check = _ResultCheck(result, turn, guard, contexts, options)

    def regenerate(note: str) -> str | None:
        return llm.chat(check.prompt(note)).message.content if llm else None

    check.arguments.setdefault("regenerate", regenerate if llm else None)
    try:
        check.verdict = guard.check(**check.arguments)
    except AnswerBlocked as blocked:
        check.verdict = blocked.verdict
        raise
    finally:
        if check.repair_result() and memory:
            asyncio_run(check.repair_memory(memory))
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
    stored = list(await memory.aget_all()) if memory else []
    turn = AgentTurn.of(result, question, memory, stored)
    check = _ResultCheck(result, turn, guard, contexts, options)

    async def regenerate(note: str) -> str | None:
        return (await llm.achat(check.prompt(note))).message.content if llm else None

    check.arguments.setdefault("regenerate", regenerate if llm else None)

    async def finish() -> Verdict:
        try:
            check.verdict = await guard.acheck(**check.arguments)
        except AnswerBlocked as blocked:
            check.verdict = blocked.verdict
            raise
        finally:
            if check.repair_result() and memory:
                await check.repair_memory(memory)
        return check.outcome(check.verdict)

    # The answer is in the memory already, so a client that leaves must not stop the repair.
    return await asyncio.shield(finish())


class AgentCheck:
    """The arguments of a check of what an agent says in `turn`, less the answer."""

    def __init__(
        self, turn: AgentTurn, options: Mapping[str, Any], contexts: Iterable[Any] = ()
    ) -> None:
        self._evidence: dict[str, Any] = {}
        found: dict[str, Any]
        passages = to_passages(contexts) or ()
        try:
            steps = turn.steps()
            self._evidence = turn.conversation(steps).arguments(passages)
            found = {**self._evidence, "pipeline": Pipeline(hops=tuple(map(_hop, steps)))}
        except Exception as error:
            cause = f"reading the agent's run raised {type(error).__name__}"
            found = {"question": turn.question, "unchecked": cause}
        self.arguments = {**found, **options}

    def prompt(self, note: str) -> list[ChatMessage]:
        read = read_messages(**self._evidence)
        passages = [each for each in read.passages or () if each.text]
        rules = [
            ChatMessage(role="system", content=p.text) for p in passages if p.origin == "system"
        ]
        turns = [ChatMessage(role=turn.role, content=turn.content) for turn in read.history]
        sources = "\n\n".join(_shown(p) for p in passages if p.origin in ("document", "tool"))
        asked = f"Sources:\n{sources}\n\nQuestion: {read.question}\n\n{note}"
        return [*rules, *turns, ChatMessage(role=MessageRole.USER, content=asked)]


class _ResultCheck(AgentCheck):
    def __init__(
        self,
        result: AgentOutput,
        turn: AgentTurn,
        guard: Guard,
        contexts: Iterable[Any],
        options: CheckOptions,
    ) -> None:
        super().__init__(turn, EngineSetup(guard, None, options).options(), contexts)
        self.verdict: Verdict | None = None
        self._turn, self._result = turn, result
        self.arguments["answer"] = str(result)
        if result.structured_response is not None:
            # It comes from a model call of its own, so it can be wrong where the text is right.
            self.arguments["answer"] += f"\n\n{as_json(result.structured_response)}"
            if (self.arguments.get("on_block") or guard.settings.on_block) == "trim":
                self.arguments["on_block"] = "fallback"

    def outcome(self, verdict: Verdict) -> Verdict:
        """The verdict, without the structured response that was checked along with its text."""
        if self._result.structured_response is None:
            return verdict
        return verdict.model_copy(update={"text": str(self._result)})

    def repair_result(self) -> bool:
        """Put the served text in place of a withheld answer. False if there is no need."""
        result, verdict = self._result, self.verdict
        if verdict is None or verdict.served == Served.ORIGINAL:
            return False
        result.response = ChatMessage(role=MessageRole.ASSISTANT, content=verdict.text)
        result.raw = result.structured_response = None
        for call in self._turn.calls:
            if isinstance(raw := call.tool_output.raw_output, RESPONSES):
                [call.tool_output] = safe_outputs([call.tool_output], "", NodeTracker())
                call.tool_output.content = _as_text(raw)
        return True

    async def repair_memory(self, memory: BaseMemory) -> None:
        """Leave the question and the served text: each step between may hold the fault."""
        assert self.verdict
        text = self.verdict.text
        served = [ChatMessage(role=MessageRole.ASSISTANT, content=text)] if text else []
        await repair_turn(memory, served)


async def repair_turn(memory: BaseMemory, served: list[ChatMessage]) -> None:
    try:
        await _replace_turn(memory, served)
    except Exception as error:  # The user can still be given the verdict's text.
        logger.error("A withheld answer may remain in the memory (%s).", type(error).__name__)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _hop(step: AgentStep) -> Hop:
    arguments = step.arguments
    query = arguments.get("input") if isinstance(arguments, dict) else arguments
    query = query or as_json(arguments)
    return to_hop(str(query), [passage for passage in step.result.sources if passage.id])


def _shown(passage: Passage) -> str:
    if (call := passage.call) is None:
        return passage.text
    state = "failed" if call.failed else "earlier returned" if call.replaced else "returned"
    return f"{call.name}({call.arguments}) {state}:\n{passage.text}"


def _as_text(response: Any) -> str:
    passages = to_passages(NodeTracker().evidence(response.source_nodes))
    return "\n\n".join(passage.text for passage in passages or ())


async def _replace_turn(memory: BaseMemory, served: list[ChatMessage]) -> None:
    """Put `served` in place of all that follows the user's last message.

    `set` is a last resort: stores clear the history and then write it, and may fail in between.
    """
    if isinstance(memory, SimpleComposableMemory):
        # Each part took the turn. One that is a vector store cannot give it back.
        others = (m for m in memory.secondary_memory_sources if isinstance(m, (Memory, *_STORED)))
        for part in (memory.primary_memory, *others):
            await _replace_turn(part, served)
        return
    if isinstance(memory, Memory):
        # This store can delete only from the start, so the copy is written first.
        store, key = memory.sql_store, memory.session_id
        messages = await store.get_messages(key)
        if kept := [*messages[: turn_start(messages)], *served]:
            await store.add_messages(key, kept)
        await store.delete_oldest_messages(key, len(messages))
        return
    messages = list(await memory.aget_all())
    if isinstance(memory, _STORED):
        for _ in messages[turn_start(messages) :]:
            await memory.chat_store.adelete_last_message(memory.chat_store_key)
        await memory.aput_messages(served)
    else:
        await memory.aset([*messages[: turn_start(messages)], *served])
