"""Reads responses and their nodes, and makes copies that hold only what may be served.

A node that a model wrote is told from one that was retrieved, lest an invention support itself.
"""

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
from llama_index.core.schema import MetadataMode, NodeWithScore
from llama_index.core.tools import ToolOutput
from pydantic import Field

from rag_guard import Claim, Finding, Served, Verdict
from rag_guard.integration import printed_forms
from rag_guard_llamaindex import _compat
from rag_guard_llamaindex._compat import duplicate

RESPONSES = (Response, PydanticResponse, StreamingResponse, AsyncStreamingResponse)

KEY = "rag_guard"


class NodeTracker:
    """The nodes of one request. Told nothing, it still knows the framework's own sub-answers."""

    def __init__(self) -> None:
        self.retrieved: list[NodeWithScore] | None = None
        """`None` until a retriever or a synthesizer has been seen."""
        self._answers: list[Any] = []
        self._empty: list[Any] = []
        """The responses of synthesizers that were given no nodes."""
        self._origins: dict[str, Any] = {}
        """For each node that was seen: the response that it quotes, or `None`."""
        self._found: dict[str, tuple[NodeWithScore, str]] = {}
        """Each retrieved node with its text, which a postprocessor may overwrite."""
        self._rewritten: set[str] = set()
        self._prompted: list[NodeWithScore] = []

    def answered(self, response: object) -> None:
        if isinstance(response, RESPONSES):
            self._answers.append(response)

    def synthesized(self, response: Any) -> None:
        if not response.source_nodes:
            self._empty.append(response)

    def saw(self, nodes: Iterable[NodeWithScore], *, retrieved: bool) -> None:
        """Note nodes as they first appear, when a quoted answer can only be an earlier one."""
        self.retrieved = self.retrieved or []
        for node in nodes:
            if retrieved:
                self.retrieved.append(node)
                self._found.setdefault(node.node_id, (node, node.get_content()))
            if node.node_id not in self._origins:
                quoted = (each for each in self._answers if _is_made_of(node, each))
                self._origins[node.node_id] = next(quoted, None)

    def prompted(self, nodes: list[NodeWithScore], generated: list[str]) -> None:
        """Note the nodes of a synthesizer. A postprocessor may have had a model rewrite them."""
        self.saw(nodes, retrieved=False)
        self._prompted += nodes
        for node in nodes if generated else ():
            text = node.get_content()
            new = (each for each in generated if each in text)
            if any(not any(each in old for _, old in self._found.values()) for each in new):
                self._rewritten.add(node.node_id)

    def texts(self) -> list[str]:
        """Of the nodes that may be in a prompt."""
        nodes = self._prompted or self.retrieved or []
        return [node.node.get_content(MetadataMode.LLM) for node in nodes]

    def answers_in(self, text: str) -> list[Any]:
        """The responses of engines that `text` repeats."""
        return [each for each in self._answers if (said := _text(each)) and said in text]

    def generated(self, node: NodeWithScore) -> bool:
        if self._origins.get(node.node_id) is not None or node.node_id in self._rewritten:
            return True
        return _is_sub_answer(node)

    def evidence(self, nodes: list[NodeWithScore]) -> list[NodeWithScore] | None:
        """The real passages behind a response's `source_nodes`, or `None` if they are unknown."""
        found = self.real(nodes)
        # A custom engine that returns a string lists no sources, though it retrieved some.
        hidden = any(
            not each.source_nodes and not any(each is empty for empty in self._empty)
            for each in self._answers
        )
        if hidden or not (found or self._empty):
            found += self.real(self.retrieved or [])
        if not found and (self.retrieved is None or (nodes and hidden)):
            return None
        return list({(node.node_id, node.get_content()): node for node in found}.values())

    def real(self, nodes: list[NodeWithScore]) -> list[NodeWithScore]:
        """`nodes`, with its sources in place of each that a model wrote."""
        found = []
        for node in nodes:
            if (origin := self._origins.get(node.node_id)) is not None:
                found += self.real(origin.source_nodes)
            elif not self.generated(node):
                found.append(node)
            elif node.node_id in self._rewritten and not _is_sub_answer(node):
                ids = [node.node_id] if node.node_id in self._found else list(self._found)
                found += [_restored(*self._found[id]) for id in ids if not self._origins.get(id)]
        return found


def _is_sub_answer(node: NodeWithScore) -> bool:
    bare = node.score is None and not node.node.relationships and not node.metadata
    return bare and _compat.SUB_ANSWER.match(node.get_content()) is not None


def _restored(node: NodeWithScore, text: str) -> NodeWithScore:
    original = node.node.model_copy()
    original.set_content(text)
    return NodeWithScore(node=original, score=node.score)


def _text(response: Any) -> str | None:
    # A stream's `str` would drain it.
    streamed = isinstance(response, StreamingResponse | AsyncStreamingResponse)
    return response.response_txt if streamed else str(response)


def _is_made_of(node: NodeWithScore, response: Any) -> bool:
    """Whether the node was made of this answer, as happens to an engine behind an `IndexNode`."""
    if node.node.relationships or any(n.node_id == node.node_id for n in response.source_nodes):
        return False
    answer, text = _text(response), node.get_content()
    return bool(answer) and (text == answer or text.endswith(f"\nResponse: {answer}"))


@dataclass
class WithheldPydanticResponse(PydanticResponse):
    """Holds no object, since the fallback text fits no schema, and prints as that text."""

    text: str = ""

    def __str__(self) -> str:
        return self.text

    def get_response(self) -> Response:
        return Response(self.text, self.source_nodes, self.metadata)


class WithheldVerdict(Verdict):
    """Leaves out of dumps and `repr` what quotes the answer, since responses are sent whole."""

    claims: tuple[Claim, ...] = Field(default=(), exclude=True, repr=False)
    findings: tuple[Finding, ...] = Field(default=(), exclude=True, repr=False)


def for_metadata(verdict: Verdict) -> Verdict:
    return verdict if verdict.served == Served.ORIGINAL else WithheldVerdict(**dict(verdict))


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
        return Response(verdict.text, metadata={KEY: for_metadata(verdict)})
    result = duplicate(response)
    if verdict.served != Served.ORIGINAL:
        result = _replaced(result, verdict, sources)
    result.metadata[KEY] = for_metadata(verdict)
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
