"""Score and flag the answers of a LangChain chain, without changing the chain."""

from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.language_models import FakeListChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore

from rag_guard import Guard
from rag_guard_langchain import GuardCallbackHandler

documents = [Document("The refund window is 30 days."), Document("Shipping is free over $50.")]
store = InMemoryVectorStore.from_documents(documents, DeterministicFakeEmbedding(size=8))
# Scripted, since `make floors` installs no provider.
model = FakeListChatModel(
    responses=["The refund window is 30 days.", "The refund window is 60 days."]
)
chain = (
    {"context": store.as_retriever(), "question": RunnablePassthrough()}
    | ChatPromptTemplate.from_template("Answer from these sources: {context}\n\n{question}")
    | model
    | StrOutputParser()
)

with Guard() as guard:
    handler = GuardCallbackHandler(guard, on_verdict=lambda v: print(v.action, *v.reasons))
    for _ in range(2):
        print(chain.invoke("How long is the refund window?", {"callbacks": [handler]}))
    print(len(guard.queue.pending()), "waiting for review")
