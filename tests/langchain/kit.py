"""A scripted model, a small retriever and a scorer whose verdicts a test can predict."""

import asyncio
import json
import re
import time
from typing import Any

from langchain_core.documents import Document
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.output_parsers import StrOutputParser
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnablePassthrough
from pydantic import Field

from rag_guard import Assessment, Claim, ClaimStatus, Grounding

QUESTION = "How long is the refund window?"
REFUNDS = Document("The refund window is 30 days.", id="refunds", metadata={"score": 0.9})
SHIPPING = Document("Shipping takes 5 days.", id="shipping", metadata={"score": 0.4})
GOOD = "The refund window is 30 days."
BAD = "The refund window is 60 fortnights."
MIXED = f"{GOOD} Shipping takes 60 fortnights. " + "That is all that there is to say. " * 20
FALLBACK = "No reliable answer."
PROMPT = ChatPromptTemplate.from_template("Sources: {context}\nQuestion: {question}")
TASK = {"messages": [("user", QUESTION)]}


def leaks(*values):
    """Whether any trace of a blocked answer is in `values`."""
    return "fortnight" in repr(values).lower()


def sources(record):
    """The passages of a record, without what the user typed."""
    return [passage for passage in record.contexts if passage.origin != "user"]


def evidence(record):
    """All that could support a claim."""
    return "\n".join(passage.evidence for passage in record.contexts)


class Numbers:
    """A sentence is false if it has a number that no passage has."""

    name = "numbers"

    def __init__(self, seconds=0):
        self.seconds = seconds

    def score(self, exchange):
        time.sleep(self.seconds)
        known = set(re.findall(r"\d+", " ".join(exchange.passages)))
        claims = []
        for match in re.finditer(r"[^.\s][^.]*\.?", exchange.answer):
            if numbers := set(re.findall(r"\d+", match[0])):
                status = ClaimStatus.SUPPORTED if numbers <= known else ClaimStatus.CONTRADICTED
                place = {"start": match.start(), "end": match.end()}
                claims.append(Claim(text=match[0], status=status, reason="numbers", **place))
        if not claims:
            return Assessment(grounding=Grounding.NO_CLAIMS)
        grounding = Grounding.UNSUPPORTED if any(c.faulty for c in claims) else Grounding.SUPPORTED
        return Assessment(grounding=grounding, claims=tuple(claims))


class Model(BaseChatModel):
    """Gives `replies` in turn, and then the last one again. A function gets the prompt."""

    replies: list[Any]
    prompts: list[Any] = Field(default_factory=list)
    tokens: list[str] = Field(default_factory=list)
    delay: float = 0

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self.bind(tools=[getattr(tool, "name", "schema") for tool in tools])

    def _next(self, messages):
        reply = self.replies[min(len(self.prompts), len(self.replies) - 1)]
        self.prompts.append(messages)
        reply = reply(messages) if callable(reply) else reply
        return AIMessage(reply) if isinstance(reply, str) else reply.model_copy(deep=True)

    def _generate(self, messages, **_):
        time.sleep(self.delay)
        return ChatResult(generations=[ChatGeneration(message=self._next(messages))])

    async def _agenerate(self, messages, **_):
        await asyncio.sleep(self.delay)
        return ChatResult(generations=[ChatGeneration(message=self._next(messages))])

    def _stream(self, messages, **_):
        reply = self._next(messages)
        for token in re.findall(r"\s*\S+|\s+", reply.text):
            self.tokens.append(token)
            yield ChatGenerationChunk(message=AIMessageChunk(token))
        calls = [
            {"name": c["name"], "args": json.dumps(c["args"]), "id": c["id"], "index": i}
            for i, c in enumerate(reply.tool_calls)
        ]
        last = AIMessageChunk("", tool_call_chunks=calls, additional_kwargs=reply.additional_kwargs)
        yield ChatGenerationChunk(message=last)

    async def _astream(self, messages, **_):
        for chunk in self._stream(messages):
            await asyncio.sleep(self.delay)
            yield chunk


def model(*replies, **fields):
    return Model(replies=list(replies), **fields)


def calling(name, id="call-1", **arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": id}])


class Retriever(BaseRetriever):
    found: Any = (REFUNDS, SHIPPING)

    def _get_relevant_documents(self, query, **_):
        return list(self.found(query) if callable(self.found) else self.found)


def joined(documents):
    return "\n\n".join(document.page_content for document in documents)


def message_chain(llm, retriever=None):
    context = (retriever or Retriever()) | joined
    return {"context": context, "question": RunnablePassthrough()} | PROMPT | llm


def chain(llm, retriever=None):
    return message_chain(llm, retriever) | StrOutputParser()


def total(chunks):
    first, *rest = chunks
    return sum(rest, first) if not isinstance(first, str) else "".join([first, *rest])


async def collect(stream):
    return [chunk async for chunk in stream]


WAYS = ("invoke", "ainvoke", "stream", "astream")
ALL_WAYS = (*WAYS, "batch", "abatch")


def run(runnable, way, given, config=None, add=total):
    """The whole output, however it was asked for."""
    method = getattr(runnable, way)
    result = method([given] if "batch" in way else given, config)
    if way.startswith("a"):
        result = asyncio.run(collect(result) if way == "astream" else result)
    return result[0] if "batch" in way else add(result) if "stream" in way else result


def open_runs(handler):
    """How many runs a `GuardCallbackHandler` still holds. Only a leak would show that otherwise."""
    return len(handler._requests)
