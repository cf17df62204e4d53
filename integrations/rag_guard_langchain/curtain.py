"""Keeps unchecked text out of `astream_events`, `astream_log` and LangGraph's message stream.

Those streams are fed by callback handlers, past whatever wraps the model. So their handlers are
taken off the guarded run, and are told of the text once it has been checked.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from langchain_core.callbacks import (
    AsyncCallbackHandler,
    AsyncCallbackManager,
    BaseCallbackHandler,
    BaseCallbackManager,
    CallbackManager,
)
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk, LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

from rag_guard_langchain import _compat

_NAME = "rag_guard"
_RELAYED = (
    *("on_retriever_start", "on_retriever_end", "on_retriever_error"),
    *("on_tool_start", "on_tool_end", "on_tool_error", "on_custom_event"),
)


class EventFilter:
    """Keeps unchecked text out of `astream_events`, `astream_log` and LangGraph's message stream.

    Those streams are fed by callback handlers, past whatever wraps the model. So with `hide` their
    handlers are taken off `config`, which is for the guarded run and has `collector` added. `show`
    tells them of the text once it has been checked.
    """

    def __init__(self, config: RunnableConfig, collector: BaseCallbackHandler, hide: bool) -> None:
        given = config.get("callbacks") or []
        if isinstance(given, BaseCallbackManager):
            manager = given.copy()
        else:
            manager = CallbackManager(list(given), list(given))
        self._outer, self._parent = config, manager.parent_run_id
        self._hidden = [h for h in manager.handlers if hide and _compat.feeds_a_stream(h)]
        for handler in self._hidden:
            manager.remove_handler(handler)
            if isinstance(handler, AsyncCallbackHandler):
                manager.add_handler(_Relay(handler, self._parent))
        manager.add_handler(collector)
        self.config: RunnableConfig = {**config, "callbacks": manager}
        self._run: Any = None
        self._shown: list[AIMessageChunk] = []

    def skip_graph_stream(self) -> None:
        """Leave out LangGraph's stream, which shows a node's finished message by itself."""
        self._hidden = [h for h in self._hidden if isinstance(h, AsyncCallbackHandler)]

    def show(self, text: str, id: str | None = None) -> None:
        """Pass on checked text as the tokens of a chat model, which is what clients listen for."""
        if self._hidden and text:
            self._run = self._run or self._start(CallbackManager)[0]
            self._run.on_llm_new_token(text, chunk=self._chunk(text, id))

    async def ashow(self, text: str, id: str | None = None) -> None:
        if self._hidden and text:
            self._run = self._run or (await self._start(AsyncCallbackManager))[0]
            await self._run.on_llm_new_token(text, chunk=self._chunk(text, id))

    def end(self) -> None:
        if self._run:
            self._run.on_llm_end(self._result())

    async def aend(self) -> None:
        if self._run:
            await self._run.on_llm_end(self._result())

    def _start(self, kind: type[CallbackManager | AsyncCallbackManager]) -> Any:
        manager = kind(
            self._hidden,
            parent_run_id=self._parent,
            tags=list(self._outer.get("tags", ())),
            metadata=dict(self._outer.get("metadata", {})),
        )
        return manager.on_chat_model_start({"name": _NAME}, [[]], name=_NAME)

    def _chunk(self, text: str, id: str | None) -> ChatGenerationChunk:
        id = self._shown[0].id if self._shown else id or f"lc_run--{self._run.run_id}"
        self._shown.append(AIMessageChunk(content=text, id=id))
        return ChatGenerationChunk(message=self._shown[-1])

    def _result(self) -> LLMResult:
        message = self._shown[0] + self._shown[1:]
        return LLMResult(generations=[[ChatGenerationChunk(message=message)]])


class _Relay(AsyncCallbackHandler):
    """Lets an event stream keep its retriever, tool and custom events."""

    run_inline = True
    ignore_chain = ignore_llm = ignore_chat_model = True

    def __init__(self, handler: AsyncCallbackHandler, parent: UUID | None) -> None:
        for name in _RELAYED:
            setattr(self, name, _reparented(getattr(handler, name), parent))


def _reparented(event: Any, parent: UUID | None) -> Any:
    async def relay(*args: Any, **kwargs: Any) -> None:
        if "parent_run_id" in kwargs:
            kwargs["parent_run_id"] = parent
        await event(*args, **kwargs)

    return relay


@contextmanager
def child_config(config: RunnableConfig | None) -> Iterator[None]:
    """Set the config that runnables inherit when they are given none, or merge into their own."""
    before = var_child_runnable_config.get()
    var_child_runnable_config.set(config)
    try:
        yield
    finally:
        var_child_runnable_config.set(before)
