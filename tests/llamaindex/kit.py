"""A scripted model and a small corpus for real LlamaIndex engines. Nothing here downloads."""

import asyncio
import json
import re
from dataclasses import fields, is_dataclass
from typing import Any

from llama_index.core import (
    Document,
    MockEmbedding,
    Settings,
    VectorStoreIndex,
    get_response_synthesizer,
)
from llama_index.core.agent.workflow import AgentStream
from llama_index.core.llms import CompletionResponse, CustomLLM, LLMMetadata
from llama_index.core.llms.callbacks import llm_completion_callback
from llama_index.core.query_engine import (
    RetrieverQueryEngine,
    RouterQueryEngine,
    SubQuestionQueryEngine,
)
from llama_index.core.question_gen import LLMQuestionGenerator
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.selectors import LLMMultiSelector
from llama_index.core.tools import QueryEngineTool
from pydantic import BaseModel

from rag_guard import Verdict

QUESTION = "How long is the refund window?"
GOOD = "The refund window is 30 days."
BAD = "The refund window is 60 days."
SHIPPING = "Shipping is free on orders above 50 euros."
PASSAGES = {"refunds": f"{GOOD} Items must be unused.", "shipping": SHIPPING}


class Scripted(CustomLLM):
    """Gives `replies` in turn, then the last again. A reply may be a function of the prompt."""

    replies: list[Any]
    prompts: list[str] = []  # noqa: RUF012 - pydantic copies defaults
    chats: bool = False
    sent: int = 0
    hung_up: bool = False

    @property
    def metadata(self):
        return LLMMetadata(model_name="scripted-1", is_chat_model=self.chats)

    def _reply(self, prompt):
        reply = self.replies[min(len(self.prompts), len(self.replies) - 1)]
        self.prompts.append(prompt)
        return reply(prompt) if callable(reply) else reply

    @llm_completion_callback()
    def complete(self, prompt, formatted=False, **kwargs):
        reply = self._reply(prompt)
        if isinstance(reply, Exception):
            raise reply
        return CompletionResponse(text=reply, raw=_usage())

    @llm_completion_callback()
    async def acomplete(self, prompt, formatted=False, **kwargs):
        await asyncio.sleep(0)
        return self.complete(prompt)

    @llm_completion_callback()
    def stream_complete(self, prompt, formatted=False, **kwargs):
        reply = self._reply(prompt)
        parts = reply if isinstance(reply, list) else re.findall(r"\S+\s*", reply)

        def tokens():
            text = ""
            try:
                for token in parts:
                    if isinstance(token, Exception):
                        raise token
                    text += token
                    self.sent += 1
                    yield CompletionResponse(text=text, delta=token, raw=_usage())
            except GeneratorExit:
                self.hung_up = True
                raise

        return tokens()


def _usage():
    return {"usage": {"prompt_tokens": 100, "completion_tokens": 7}}


class Shelf(BaseRetriever):
    """Returns fixed nodes, or what a function of the query gives."""

    def __init__(self, found=None):
        super().__init__()
        self.found, self.calls = nodes() if found is None else found, 0

    def _retrieve(self, query_bundle):
        self.calls += 1
        return self.found(query_bundle.query_str) if callable(self.found) else list(self.found)

    async def _aretrieve(self, query_bundle):
        await asyncio.sleep(0)
        return self._retrieve(query_bundle)


def nodes(passages=PASSAGES):
    return [
        NodeWithScore(node=TextNode(id_=id, text=text), score=0.75 - rank / 4)
        for rank, (id, text) in enumerate(passages.items())
    ]


def model(*replies):
    """A scripted model, which also becomes LlamaIndex's default."""
    Settings.llm = Scripted(replies=list(replies))
    return Settings.llm


def engine(*replies, found=None, **options):
    return RetrieverQueryEngine.from_args(Shelf(found), llm=model(*replies), **options)


def index():
    documents = [Document(text=text) for text in PASSAGES.values()]
    return VectorStoreIndex(documents, embed_model=MockEmbedding(embed_dim=2))


def tool(inner, name="shop"):
    return QueryEngineTool.from_defaults(inner, name=name, description=f"About {name}")


def sub_questions(inner, *final, streaming=False):
    asked = [{"sub_question": q, "tool_name": "shop"} for q in ("Refunds?", "Shipping?")]
    llm = model(f"```json\n{json.dumps(asked)}\n```", *final)
    return SubQuestionQueryEngine.from_defaults(
        [tool(inner)],
        question_gen=LLMQuestionGenerator.from_defaults(llm=llm),
        response_synthesizer=get_response_synthesizer(llm=llm, streaming=streaming),
        verbose=False,
    )


def router(engines, final=""):
    chosen = [{"choice": n + 1, "reason": "It fits."} for n in range(len(engines))]
    llm = model(json.dumps(chosen), final)
    tools = [tool(each, f"part{n}") for n, each in enumerate(engines)]
    return RouterQueryEngine(LLMMultiSelector.from_defaults(llm=llm), tools, llm=llm)


def everything_in(value, seen=None):
    """Every string that can be reached from a response, but for its verdict."""
    seen = {} if seen is None else seen
    if isinstance(value, str):
        return value
    if id(value) in seen or isinstance(value, Verdict):
        return ""
    seen[id(value)] = value
    if isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    elif is_dataclass(value):
        parts = [getattr(value, field.name) for field in fields(value)]
    elif isinstance(value, BaseModel):
        parts = [*vars(value).values(), value.__pydantic_private__, value.__pydantic_extra__]
    else:
        parts = ()
    return " ".join(everything_in(part, seen) for part in parts)


def record_of(guard, response):
    return guard.get(response.metadata["rag_guard"].id)


def sources(record):
    """Its passages, but for what the user typed."""
    return tuple(passage for passage in record.contexts if passage.origin != "user")


def texts(record, origin):
    return [passage.text for passage in record.contexts if passage.origin == origin]


def evidence(record):
    """All that can support a claim."""
    return "\n".join(passage.evidence for passage in record.contexts)


async def watch(handler):
    """All events of an agent's run, and its result."""
    return [event async for event in handler.stream_events()], await handler


def deltas(events):
    return [event.delta for event in events if isinstance(event, AgentStream) and event.delta]
