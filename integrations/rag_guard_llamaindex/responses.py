"""Reads LlamaIndex's responses, and makes copies of them that hold only what may be served."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterable, Iterable
from dataclasses import dataclass
from typing import Any

from llama_index.core.base.response.schema import (
    AsyncStreamingResponse,
    PydanticResponse,
    Response,
    StreamingResponse,
)
from llama_index.core.chat_engine.types import AgentChatResponse
from llama_index.core.schema import NodeWithScore
from llama_index.core.tools import ToolOutput

from rag_guard import Served, Verdict
from rag_guard.integration import printed_forms
from rag_guard_llamaindex._compat import duplicate
from rag_guard_llamaindex.sources import RESPONSES, NodeTracker

KEY = "rag_guard"


@dataclass
class WithheldPydanticResponse(PydanticResponse):
    """Holds no object, since the fallback text fits no schema, and prints as that text."""

    text: str = ""

    def __str__(self) -> str:
        return self.text

    def get_response(self) -> Response:
        return Response(self.text, self.source_nodes, self.metadata)


def text_of(response: object) -> str | None:
    """The answer in a response that is not a stream, or `None` for an unknown type."""
    # Never by attribute: a `PydanticResponse` claims to have them all.
    if isinstance(response, PydanticResponse):
        return "" if response.response is None else str(response)
    if isinstance(response, Response | AgentChatResponse):
        return str(response.response or "")
    return response if isinstance(response, str) else None


def tokens_of(response: StreamingResponse) -> Iterable[str]:
    return response.response_gen if response.response_txt is None else [response.response_txt]


def atokens_of(response: AsyncStreamingResponse) -> AsyncIterable[str]:
    return response.response_gen if response.response_txt is None else response.async_response_gen()


def served(response: Any, verdict: Verdict, sources: NodeTracker) -> Any:
    """The response of the same type that the user gets."""
    if not isinstance(response, (*RESPONSES, AgentChatResponse)):
        if verdict.served == Served.ORIGINAL:
            return response
        if isinstance(response, str):
            return verdict.text
        return Response(verdict.text, metadata={KEY: verdict})
    result = duplicate(response)
    if verdict.served != Served.ORIGINAL:
        result = _replaced(result, verdict, sources)
    result.metadata[KEY] = verdict
    return result


def real_nodes(response: Any, sources: NodeTracker) -> list[NodeWithScore]:
    """`source_nodes` with the passages in place of any sub-answers."""
    nodes: list[NodeWithScore] = list(response.source_nodes or ())
    return (sources.evidence(nodes) or []) if any(map(sources.generated, nodes)) else nodes


def safe_metadata(response: Any, sources: NodeTracker, verdict: Verdict | None) -> dict[str, Any]:
    """`metadata` without sub-answers and without what quotes a fault."""
    generated = {n.node_id: sources.generated(n) for n in response.source_nodes or ()}
    faults = [claim.text for claim in verdict.claims if claim.faulty] if verdict else []
    faults += [text] if verdict and (text := text_of(response)) else []
    safe: dict[str, Any] = {}
    for key, value in (response.metadata or {}).items():
        if key == "sub_qa":
            safe[key] = []
        elif not generated.get(key, _quotes(value, faults)):
            safe[key] = value
    return safe


def safe_outputs(outputs: list[ToolOutput], text: str, sources: NodeTracker) -> list[ToolOutput]:
    """A chat response's `sources`, with `text` in place of what an engine answered."""
    safe = []
    for output in map(copy.copy, outputs):
        raw = output.raw_output
        if isinstance(raw, RESPONSES):
            output.raw_output = Response(text, real_nodes(raw, sources))
            output.content = text
        elif isinstance(raw, list) and all(isinstance(n, NodeWithScore) for n in raw):
            output.raw_output = real_nodes(Response(None, raw), sources)
            output.content = str(output.raw_output)
        safe.append(output)
    return safe


def _replaced(response: Any, verdict: Verdict, sources: NodeTracker) -> Any:
    nodes, metadata = real_nodes(response, sources), safe_metadata(response, sources, verdict)
    if isinstance(response, AgentChatResponse):
        outputs = safe_outputs(response.sources, verdict.text, sources)
        return AgentChatResponse(verdict.text, outputs, nodes, response.is_dummy_stream, metadata)
    if isinstance(response, PydanticResponse):
        return WithheldPydanticResponse(None, nodes, metadata, verdict.text)
    return Response(verdict.text, nodes, metadata)


def _quotes(value: object, texts: list[str]) -> bool:
    # A stream's `str` would drain it, and a `repr` escapes line breaks and quotation marks.
    shown = value if isinstance(value, str) else repr(value) if texts else ""
    return any(form in shown for text in texts for form in printed_forms(text))
