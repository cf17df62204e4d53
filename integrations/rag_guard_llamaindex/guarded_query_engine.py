"""A query engine that serves only what the guard allows."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Unpack, cast

from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.response.schema import RESPONSE_TYPE
from llama_index.core.instrumentation import get_dispatcher  # type: ignore[attr-defined]
from llama_index.core.instrumentation.events.query import QueryEndEvent, QueryStartEvent
from llama_index.core.prompts.mixin import PromptDictType, PromptMixinType
from llama_index.core.schema import NodeWithScore, QueryBundle, QueryType

from rag_guard import CheckOptions, Guard
from rag_guard_llamaindex._check import EngineCheck, EngineSetup, FindContexts
from rag_guard_llamaindex._engine_log import install
from rag_guard_llamaindex._responses import RESPONSES


class GuardedQueryEngine(BaseQueryEngine):
    """Checks each answer of `engine`. The verdict is in `response.metadata["rag_guard"]`.

    `contexts` finds the passages of an engine that shows none. The other options, such as
    `on_verdict` and `tags`, are those of `Guard.check`.

    After a block, a `PydanticResponse` has `response=None`, and its `str` is the fallback text.
    `on_block="retry"` calls the engine's synthesizer again with the same passages, and falls back
    if there is none and no `regenerate` is given.

    `simple_summarize` cuts a long context and still lists every node, so in that mode a claim may
    pass on text that the model did not see.
    """

    def __init__(
        self,
        engine: BaseQueryEngine,
        guard: Guard,
        *,
        contexts: FindContexts | None = None,
        **options: Unpack[CheckOptions],
    ) -> None:
        if not isinstance(engine, BaseQueryEngine):
            raise TypeError(
                f"engine must be a query engine, not a {type(engine).__name__}; "
                "a chat engine needs GuardedChatEngine, and an agent GuardedAgent"
            )
        self.engine, self._setup = engine, EngineSetup(guard, contexts, options)
        super().__init__(engine.callback_manager)
        install()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # LlamaIndex switches an engine to streaming only if it is a `RetrieverQueryEngine`.
        return self.engine.__class__

    def __getattr__(self, name: str) -> Any:
        if name == "engine" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.engine, name)

    def __reduce_ex__(self, protocol: object) -> Any:
        # A copy must be a wrapper too, whatever `__class__` says.
        return object.__new__, (type(self),), vars(self)

    def with_retriever(self, retriever: Any) -> GuardedQueryEngine:
        twin = copy.copy(self)
        twin.engine = self.engine.with_retriever(retriever)  # type: ignore[attr-defined]
        return twin

    def retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return self.engine.retrieve(query_bundle)

    def synthesize(
        self,
        query_bundle: QueryBundle,
        nodes: list[NodeWithScore],
        additional_source_nodes: Sequence[NodeWithScore] | None = None,
    ) -> RESPONSE_TYPE:
        return self._guarded(self.engine.synthesize, query_bundle, nodes, additional_source_nodes)

    async def asynthesize(
        self,
        query_bundle: QueryBundle,
        nodes: list[NodeWithScore],
        additional_source_nodes: Sequence[NodeWithScore] | None = None,
    ) -> RESPONSE_TYPE:
        arguments = query_bundle, nodes, additional_source_nodes
        return await self._aguarded(self.engine.asynthesize, *arguments)

    # The base class's forms raise if a custom engine returns a type of its own.
    def query(self, str_or_query_bundle: QueryType) -> RESPONSE_TYPE:
        with self._traced(str_or_query_bundle) as query:
            return _announced(query, self._query(query))

    async def aquery(self, str_or_query_bundle: QueryType) -> RESPONSE_TYPE:
        with self._traced(str_or_query_bundle) as query:
            return _announced(query, await self._aquery(query))

    @contextmanager
    def _traced(self, query: QueryType) -> Iterator[QueryBundle]:
        get_dispatcher().event(QueryStartEvent(query=query))
        with self.callback_manager.as_trace("query"):
            yield QueryBundle(query) if isinstance(query, str) else query

    def _query(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        return self._guarded(self.engine.query, query_bundle)

    async def _aquery(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        return await self._aguarded(self.engine.aquery, query_bundle)

    def _guarded(self, method: Any, query: QueryBundle, *more: Any) -> RESPONSE_TYPE:
        check = EngineCheck(self._setup, str(query))
        with check.log.active():
            response = method(query, *more)
        return cast(RESPONSE_TYPE, check.serve(response))

    async def _aguarded(self, method: Any, query: QueryBundle, *more: Any) -> RESPONSE_TYPE:
        check = EngineCheck(self._setup, str(query))
        with check.log.active():
            response = await method(query, *more)
        return cast(RESPONSE_TYPE, await check.aserve(response))

    # The engine's own keys: as a module of the wrapper, it would get a prefix that breaks updates.
    def get_prompts(self) -> PromptDictType:
        return self.engine.get_prompts()

    def update_prompts(self, prompts_dict: PromptDictType) -> None:
        self.engine.update_prompts(prompts_dict)

    def _get_prompt_modules(self) -> PromptMixinType:
        return self.engine._get_prompt_modules()


def _announced(query: QueryBundle, response: RESPONSE_TYPE) -> RESPONSE_TYPE:
    if isinstance(response, RESPONSES):
        get_dispatcher().event(QueryEndEvent(query=query, response=response))
    return response
