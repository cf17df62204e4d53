"""A query engine that serves only what the guard allows."""

from __future__ import annotations

from typing import Any, Unpack

from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.response.schema import RESPONSE_TYPE, AsyncStreamingResponse, Response
from llama_index.core.schema import QueryBundle

from rag_guard import CheckOptions, Guard


class GuardedQueryEngine(BaseQueryEngine):
    """Checks each answer of `engine`. The verdict is in `response.metadata["rag_guard"]`."""

    def __init__(
        self, engine: BaseQueryEngine, guard: Guard, **options: Unpack[CheckOptions]
    ) -> None:
        super().__init__(engine.callback_manager)
        self.engine, self.guard, self._options = engine, guard, options

    def _get_prompt_modules(self) -> dict[str, Any]:
        return self.engine._get_prompt_modules()

    def _query(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        response = self.engine.query(query_bundle)
        nodes, question = response.source_nodes, query_bundle.query_str
        verdict = self.guard.check(
            question=question, answer=str(response), contexts=nodes, **self._options
        )
        return Response(verdict.text, nodes, {**(response.metadata or {}), "rag_guard": verdict})

    async def _aquery(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        response = await self.engine.aquery(query_bundle)
        if isinstance(response, AsyncStreamingResponse):
            response = await response.get_response()
        nodes, question = response.source_nodes, query_bundle.query_str
        verdict = await self.guard.acheck(
            question=question, answer=str(response), contexts=nodes, **self._options
        )
        return Response(verdict.text, nodes, {**(response.metadata or {}), "rag_guard": verdict})
