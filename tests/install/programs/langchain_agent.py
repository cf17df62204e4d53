"""Check an agent's answers against its prompt and its tools, and ask again after a block."""

from langchain.agents import create_agent
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from rag_guard import Guard
from rag_guard_langchain import GuardMiddleware


@tool
def search(query: str) -> str:
    """Look up the shop's policies."""
    return "The refund window is 30 days. Shipping is free over $50."


class ScriptedModel(FakeMessagesListChatModel):
    """`make floors` installs no provider."""

    def bind_tools(self, tools, **options):
        return self


model = ScriptedModel(
    responses=[
        AIMessage("", tool_calls=[{"name": "search", "args": {"query": "refunds"}, "id": "1"}]),
        AIMessage("The refund window is 60 days."),
        AIMessage("The refund window is 30 days. Write to help@shop.example."),
    ]
)

with Guard(on_block="retry") as guard:
    prompt = "You answer for a shop. For a refund, customers write to help@shop.example."
    agent = create_agent(model, [search], system_prompt=prompt, middleware=[GuardMiddleware(guard)])
    state = agent.invoke({"messages": [("user", "How long is the refund window?")]})
    answer = state["messages"][-1]
    verdict = answer.response_metadata["rag_guard"]
    print(answer.text)
    print("first attempt:", verdict["action"], "- served:", verdict["served"])
