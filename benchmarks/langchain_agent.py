"""Play a recorded conversation through a real LangChain agent that has the guard's middleware."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage, convert_to_messages
from langchain_core.tools import BaseTool, ToolException

from rag_guard import Guard, Verdict
from rag_guard_langchain import GuardMiddleware


class _ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools: Any, **_: Any) -> _ScriptedModel:
        return self


class _RecordedTool(BaseTool):
    """Returns, or raises, what was recorded for each call."""

    description: str = "Gives the recorded result."
    handle_tool_error: bool = True
    results: dict[str, ToolMessage]

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        # Parallel calls end in any order, so only the id tells which result is meant.
        return (tool_call_id,), {}

    def _run(self, call_id: str) -> Any:
        result = self.results[call_id]
        if result.status == "error":
            raise ToolException(result.content)
        return result.content


def replay(guard: Guard, messages: Sequence[Mapping[str, Any]], answer: str) -> Verdict:
    """The verdict on `answer`, given after `messages` in OpenAI's chat format.

    Earlier turns are the agent's input. The last turn's tool calls are made by a scripted model,
    and run by tools that give the recorded results, or fail where `status` is `"error"`.
    """
    conversation = convert_to_messages(messages)
    system = conversation.pop(0).text if conversation[0].type == "system" else None
    start = 1 + max(i for i, message in enumerate(conversation) if message.type == "human")
    calling = [m for m in conversation[start:] if isinstance(m, AIMessage)]
    results = {m.tool_call_id: m for m in conversation[start:] if isinstance(m, ToolMessage)}
    names = {call["name"] for message in calling for call in message.tool_calls}

    verdicts: list[Verdict] = []
    agent = create_agent(
        _ScriptedModel(messages=iter([*calling, AIMessage(answer)])),
        [_RecordedTool(name=name, results=results) for name in sorted(names)],
        system_prompt=system,
        middleware=[GuardMiddleware(guard, on_verdict=verdicts.append)],
    )
    agent.invoke({"messages": conversation[:start]})
    [verdict] = verdicts
    return verdict
