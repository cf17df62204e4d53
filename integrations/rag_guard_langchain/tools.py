"""Text of an agent that reaches the user and is no final answer of its model."""

from __future__ import annotations

import re
from functools import cache
from typing import Any, cast

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig

from rag_guard import AnswerBlocked, Exchange, Grounding, QuickScorer, Verdict
from rag_guard_langchain.curtain import Curtain
from rag_guard_langchain.origin import handlers_of
from rag_guard_langchain.reading import Reading, Setup
from rag_guard_langchain.rewrite import stamped
from rag_guard_langchain.shapes import Answer
from rag_guard_langchain.trail import RequestWatcher

ASIDE_TAG = "beside-tool-calls"
_REASONING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_quick = cache(QuickScorer)


def has_aside(message: Any) -> bool:
    """Whether `message` calls a tool and says something too."""
    if not isinstance(message, AIMessage):
        return False
    return bool((message.tool_calls or message.invalid_tool_calls) and message.text.strip())


def checked_aside(message: AIMessage, reading: Reading, source: Any, *, enforce: bool) -> AIMessage:
    """`message`, or a copy with only its tool calls if its text may not go out. This blocks."""
    text = _REASONING.sub("", message.text)
    read = _quick().score(Exchange(question="", answer=text, contexts=()))
    if read.grounding in (Grounding.NO_CLAIMS, Grounding.ABSTAINED):
        return message
    arguments, guard = reading.arguments(source), reading.setup.guard
    # Without passages, or under a format, the block is certain. Models announce their first
    # search all the time, so recording those would bury the review queue.
    certain = guard.settings.format or (
        arguments["contexts"] is not None and not arguments["contexts"]
    )
    if certain:
        return _silenced(message) if enforce else message
    # The id and the listener are the answer's, and nobody asked a question of this text.
    asked = [("user", question)] if (question := arguments["question"]) else []
    arguments.update(
        id=None,
        on_verdict=None,
        question=None,
        history=[*arguments.get("history", ()), *asked],
        tags=[*arguments.get("tags", ()), ASIDE_TAG],
        on_block="raise",
    )
    try:
        guard.check(**arguments, answer=text, enforce=enforce)
    except AnswerBlocked:
        return _silenced(message)
    return message


def _silenced(message: AIMessage) -> AIMessage:
    # Providers want their other blocks back, such as signed reasoning and the calls themselves.
    blocks = message.content if isinstance(message.content, list) else []
    rest = [block for block in blocks if isinstance(block, dict) and block.get("type") != "text"]
    about = {key: value for key, value in message.response_metadata.items() if key != "logprobs"}
    return message.model_copy(update={"content": rest or "", "response_metadata": about})


class DirectTool:
    """Stands in for a `return_direct` tool. If a model ran in it, its result is an answer."""

    def __init__(self, tool: Any, setup: Setup, state: Any) -> None:
        self._tool, self._setup, self._state = tool, setup, state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tool, name)

    def invoke(self, call: Any, config: RunnableConfig) -> Any:
        reading, config = self._watched(config)
        result = self._tool.invoke(call, config)
        if arguments := self._arguments(reading, result):
            return _served(result, self._setup.guard.check(**arguments))
        return result

    async def ainvoke(self, call: Any, config: RunnableConfig) -> Any:
        reading, config = self._watched(config)
        result = await self._tool.ainvoke(call, config)
        if arguments := self._arguments(reading, result):
            return _served(result, await self._setup.guard.acheck(**arguments))
        return result

    def _watched(self, config: RunnableConfig) -> tuple[Reading, RunnableConfig]:
        watcher = RequestWatcher(self._setup.guard)
        hidden = Curtain(config, watcher, drawn=self._setup.enforcing).config
        # Streams still hear of the tool itself. The watcher must not: its result is no passage.
        cast(BaseCallbackManager, hidden["callbacks"]).handlers = list(handlers_of(config))
        return Reading.of(self._setup, self._state, watcher.trail, config), hidden

    def _arguments(self, reading: Reading, result: Any) -> dict[str, Any] | None:
        if not (isinstance(result, ToolMessage) and reading.trail.replies):
            return None
        answer = Answer(str(result.text), ())
        if reading.checked(answer):
            return None
        reading.claim()
        return {**reading.arguments(self._state), "answer": answer.text}


def _served(result: ToolMessage, verdict: Verdict) -> ToolMessage:
    if verdict.text != result.text:
        result = result.model_copy(update={"content": verdict.text, "artifact": None})
    return stamped(result, verdict)
