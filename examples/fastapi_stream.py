"""A server that streams each sentence of an answer once it has been checked.

pip install fastapi uvicorn
uvicorn examples.fastapi_stream:app
curl -iN 'http://127.0.0.1:8000/ask?question=What+about+refunds+and+shipping'
"""

from contextlib import asynccontextmanager
from uuid import uuid4

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from langchain_core.language_models import FakeListChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough

from rag_guard import Guard
from rag_guard_langchain import GuardedRunnable


def retrieve(question: str) -> str:
    return "The refund window is 30 days. Shipping takes 5 days."


# Scripted, so that this runs without a key. Its second sentence is wrong, and is never sent.
model = FakeListChatModel(
    responses=["The refund window is 30 days. Shipping takes 12 days."], sleep=0.01
)
guard = Guard()
chain = GuardedRunnable(
    {"context": retrieve, "question": RunnablePassthrough()}
    | ChatPromptTemplate.from_template("Answer from these sources: {context}\n\n{question}")
    | model
    | StrOutputParser(),
    guard,
)


@asynccontextmanager
async def lifespan(app: FastAPI):
    with guard:
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/ask")
async def ask(question: str) -> StreamingResponse:
    # Headers leave before the verdict exists, so the id of its record is chosen here.
    id = uuid4().hex
    sentences = chain.astream(question, {"metadata": {"rag_guard_id": id}})
    return StreamingResponse(sentences, media_type="text/plain", headers={"X-Answer-Id": id})
