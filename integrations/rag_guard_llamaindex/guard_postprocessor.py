"""Scores retrieved nodes against the query."""

from __future__ import annotations

from typing import Any

from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle
from pydantic import ConfigDict, Field, PrivateAttr

from rag_guard import RELEVANT, Guard, relevance
from rag_guard.integration import WarnOnce, to_hop
from rag_guard_llamaindex._check import logger
from rag_guard_llamaindex._engine_log import EngineLog


class GuardPostprocessor(BaseNodePostprocessor):
    """Adds each node's relevance to the record of the guarded query around it.

    It runs before an answer exists, so it checks none. Given a guard, it reports to that one alone.

    `drop_irrelevant=True` removes the nodes below `rag_guard.RELEVANT`, and `min_relevance` those
    below your own threshold. Relevance is judged by shared words, so a filter can drop a passage
    that answers in other words.
    """

    model_config = ConfigDict(extra="forbid")

    drop_irrelevant: bool = False
    """Whether to remove the nodes below `min_relevance`. Giving that turns this on."""
    min_relevance: float = Field(RELEVANT, ge=0, le=1)

    _guard: Guard | None = PrivateAttr(None)
    _warn_once: WarnOnce = PrivateAttr(default_factory=lambda: WarnOnce(logger))

    def __init__(self, guard: Guard | None = None, **fields: Any) -> None:
        super().__init__(**{"drop_irrelevant": "min_relevance" in fields, **fields})
        self._guard = guard

    @classmethod
    def class_name(cls) -> str:
        return "GuardPostprocessor"

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        logs = [log for log in EngineLog.enclosing() if log.guards]
        if not logs:
            self._warn_once(
                "GuardPostprocessor runs before an answer exists, so alone it checks no answer. "
                "Wrap the engine in GuardedQueryEngine or GuardedChatEngine."
            )
        query = query_bundle.query_str if query_bundle else ""
        try:
            # A query without a telling word, such as "and that?", measures nothing.
            if not relevance(query, query):
                return nodes
            scores = [relevance(query, node.get_content(MetadataMode.LLM)) for node in nodes]
        except Exception as error:
            self._warn_once(f"GuardPostprocessor scored no nodes ({type(error).__name__}).")
            return nodes
        for log in logs:
            if self._guard is None or self._guard in log.guards:
                _report(log, query, nodes, scores)
        if not self.drop_irrelevant:
            return nodes
        return [n for n, score in zip(nodes, scores, strict=True) if score >= self.min_relevance]


def _report(log: EngineLog, query: str, nodes: list[NodeWithScore], scores: list[float]) -> None:
    hop = to_hop(query, nodes)
    by_id = dict(zip((node.id for node in hop.documents), scores, strict=True))
    log.relevance.setdefault(hop.query, {}).update(by_id)
    known = {node.id for each in log.hops if each.query == hop.query for node in each.documents}
    if others := [node for node in nodes if node.node_id not in known]:
        log.hops.append(to_hop(query, others))
