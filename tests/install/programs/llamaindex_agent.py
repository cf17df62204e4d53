"""A LlamaIndex agent whose answers the guard checks. It needs no key: the model is scripted."""

import asyncio

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.llms import ChatMessage
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.memory import Memory

from rag_guard import Guard
from rag_guard_llamaindex import acheck_agent_result

SCRIPT = {
    "How long is the refund window?": "The refund window is 30 days.",
    "What does shipping cost?": "Shipping costs 2 euros.",  # An invention.
    "Who can help me further?": "Please write to help@shop.example.",  # From the system prompt.
}


def search(query: str) -> str:
    """Search the shop's policies."""
    return "The refund window is 30 days. Shipping costs 5 euros."


def reply(messages, **_):
    question = next(each.content for each in reversed(messages) if each.role == "user")
    if messages[-1].role == "tool":
        return ChatMessage(role="assistant", content=SCRIPT[question])
    call = ToolCallBlock(tool_call_id="1", tool_name="search", tool_kwargs={"query": question})
    return ChatMessage(role="assistant", blocks=[call])


async def main(guard):
    agent = FunctionAgent(
        tools=[search],
        llm=MockFunctionCallingLLM(response_generator=reply),
        system_prompt="For further help, customers can write to help@shop.example.",
    )
    memory = Memory.from_defaults(session_id="customer-7")
    for question in SCRIPT:
        result = await agent.run(question, memory=memory)
        verdict = await acheck_agent_result(result, guard, memory=memory)
        print(f"{question}\n  {verdict.action}: {verdict.text}")


with Guard() as guard:
    asyncio.run(main(guard))
