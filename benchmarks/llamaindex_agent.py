"""Play a recorded conversation through a real LlamaIndex agent whose results the guard checks."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.llms import ChatMessage, TextBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.memory import Memory
from llama_index.core.tools import FunctionTool, ToolMetadata

from rag_guard import Guard, Verdict
from rag_guard_llamaindex import acheck_agent_result

Message = Mapping[str, Any]


def replay(guard: Guard, messages: Sequence[Message], answer: str) -> Verdict:
    """The verdict on `answer`, given after `messages` in OpenAI's chat format.

    Each turn is one run of the agent, with one memory. A scripted model makes the calls, and the
    tools give the recorded results, or raise where `status` is `"error"`. Earlier answers are
    checked too, but never withheld, since the recorded conversation went on from them.
    """
    return asyncio.run(_replay(guard, [*messages, {"role": "assistant", "content": answer}]))


async def _replay(guard: Guard, messages: list[Message]) -> Verdict:
    system = "\n\n".join(each["content"] for each in messages if each["role"] == "system")
    said = [each for each in messages if each["role"] != "system"]
    starts = [index for index, each in enumerate(said) if each["role"] == "user"]
    memory = Memory.from_defaults()
    for greeting in said[: starts[0]]:
        await memory.aput(_message(greeting))
    for start, end in pairwise(starts):
        question, *steps = said[start:end]
        if steps:
            result = await _agent(system, steps).run(question["content"], memory=memory)
            await acheck_agent_result(result, guard, memory=memory, enforce=False)
        else:
            await memory.aput(_message(question))
    question, *steps = said[starts[-1] :]
    result = await _agent(system, steps).run(question["content"], memory=memory)
    return await acheck_agent_result(result, guard, memory=memory)


def _agent(system: str, steps: list[Message]) -> FunctionAgent:
    replies = [_message(each) for each in steps if each["role"] == "assistant"]
    results = {each["tool_call_id"]: each for each in steps if each["role"] == "tool"}
    calls = [b for reply in replies for b in reply.blocks if isinstance(b, ToolCallBlock)]

    def tool(name: str) -> FunctionTool:
        async def run(**arguments: Any) -> str:
            # Parallel calls start in any order, and a tool is not told its call's id.
            call = next(c for c in calls if (c.tool_name, c.tool_kwargs) == (name, arguments))
            calls.remove(call)
            result = results[call.tool_call_id]
            if result.get("status") == "error":
                raise RuntimeError(result["content"])
            return str(result["content"])

        return FunctionTool(async_fn=run, metadata=ToolMetadata("Gives a recorded result.", name))

    return FunctionAgent(
        llm=MockFunctionCallingLLM(response_generator=lambda *_, **__: replies.pop(0)),
        tools=[tool(name) for name in sorted({call.tool_name for call in calls})],
        system_prompt=system or None,
    )


def _message(message: Message) -> ChatMessage:
    text = [TextBlock(text=message["content"])] if message.get("content") else []
    calls = [
        ToolCallBlock(
            tool_call_id=call["id"],
            tool_name=call["function"]["name"],
            tool_kwargs=json.loads(call["function"]["arguments"] or "{}"),
        )
        for call in message.get("tool_calls") or ()
    ]
    return ChatMessage(role=message["role"], blocks=[*text, *calls])
