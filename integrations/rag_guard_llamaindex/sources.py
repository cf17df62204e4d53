"""Tells retrieved nodes from those that a model wrote, lest an invention support itself."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from llama_index.core.base.response.schema import (
    AsyncStreamingResponse,
    PydanticResponse,
    Response,
    StreamingResponse,
)
from llama_index.core.schema import NodeWithScore

RESPONSES = (Response, PydanticResponse, StreamingResponse, AsyncStreamingResponse)

# How the sub-question and multi-step engines start the node that they make of a sub-answer.
_SUB_ANSWER = re.compile(r"Sub question: .*\nResponse: |\nQuestion: .*\nAnswer: ", re.DOTALL)


class Sources:
    """The nodes of one request. Told nothing, it still knows the framework's own sub-answers."""

    def __init__(self) -> None:
        self.retrieved: list[NodeWithScore] | None = None
        """`None` until a retriever or a synthesizer has been seen."""
        self._answers: list[Any] = []
        self._empty: list[Any] = []
        """The responses of synthesizers that were given no nodes."""
        self._origins: dict[str, Any] = {}
        """For each node that was seen: the response that it quotes, or `None`."""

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
            if node.node_id not in self._origins:
                quoted = (each for each in self._answers if _quotes(node, each))
                self._origins[node.node_id] = next(quoted, None)

    def generated(self, node: NodeWithScore) -> bool:
        if self._origins.get(node.node_id) is not None:
            return True
        bare = node.score is None and not node.node.relationships and not node.metadata
        return bare and _SUB_ANSWER.match(node.get_content()) is not None

    def evidence(self, nodes: list[NodeWithScore]) -> list[NodeWithScore] | None:
        """The real passages behind a response's `source_nodes`, or `None` if they are unknown."""
        found = self._real(nodes)
        # A custom engine that returns a string lists no sources, though it retrieved some.
        hidden = any(
            not each.source_nodes and not any(each is empty for empty in self._empty)
            for each in self._answers
        )
        if hidden or not (found or self._empty):
            found += self._real(self.retrieved or [])
        if not found and (self.retrieved is None or (nodes and hidden)):
            return None
        return list({(node.node_id, node.get_content()): node for node in found}.values())

    def _real(self, nodes: list[NodeWithScore]) -> list[NodeWithScore]:
        found = []
        for node in nodes:
            if (origin := self._origins.get(node.node_id)) is not None:
                found += self._real(origin.source_nodes)
            elif not self.generated(node):
                found.append(node)
        return found


def _quotes(node: NodeWithScore, response: Any) -> bool:
    """Whether the node was made of this answer, as happens to an engine behind an `IndexNode`."""
    if node.node.relationships or any(n.node_id == node.node_id for n in response.source_nodes):
        return False
    streamed = isinstance(response, StreamingResponse | AsyncStreamingResponse)
    answer, text = response.response_txt if streamed else str(response), node.get_content()
    return bool(answer) and (text == answer or text.endswith(f"\nResponse: {answer}"))
