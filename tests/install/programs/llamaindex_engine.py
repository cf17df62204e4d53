"""A LlamaIndex query engine behind the guard. It needs no key: the model is scripted."""

from llama_index.core import Document, MockEmbedding, VectorStoreIndex
from llama_index.core.llms import ChatMessage
from llama_index.core.llms.mock import MockFunctionCallingLLM

from rag_guard import Guard
from rag_guard_llamaindex import GuardedQueryEngine, check_options

SCRIPT = {
    "How long is the refund window?": "The refund window is 30 days.",
    "What does shipping cost?": "Shipping costs 2 euros.",  # An invention.
    "Do you repair lamps?": "I don't know.",
}


def reply(messages, **_):
    answer = next(text for question, text in SCRIPT.items() if question in messages[-1].content)
    return ChatMessage(role="assistant", content=answer)


documents = [
    Document(text="The refund window is 30 days. Items must be unused."),
    Document(text="Shipping costs 5 euros."),
]
index = VectorStoreIndex(documents, embed_model=MockEmbedding(embed_dim=8))
llm = MockFunctionCallingLLM(response_generator=reply, is_chat_model=True)

with Guard() as guard:
    engine = GuardedQueryEngine(index.as_query_engine(llm=llm), guard)
    for question in SCRIPT:
        with check_options(user_id="customer-7"):
            response = engine.query(question)
        verdict = response.metadata["rag_guard"]
        print(f"{question}\n  {verdict.action}: {response}")
        for reason in verdict.reasons:
            print(f"  because: {reason}")
