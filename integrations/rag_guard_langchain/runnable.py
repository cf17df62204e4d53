"""The wrapper: a chain or a graph that serves only what has been checked."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any, Literal

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.base import coerce_to_runnable
from langchain_core.runnables.config import (
    ensure_config,
    get_async_callback_manager_for_config,
    get_callback_manager_for_config,
)
from langchain_core.runnables.utils import ConfigurableFieldSpec, Input, Output

from rag_guard import Guard
from rag_guard_langchain.call import WrappedCall
from rag_guard_langchain.reading import CheckSetup, OnVerdict
from rag_guard_langchain.shapes import Selector
from rag_guard_langchain.streams import WrappedStream

# Other methods of the inner runnable could give an answer that was not checked.
_OF_GRAPHS = {
    *("get_state", "get_state_history", "update_state"),
    *("aget_state", "aget_state_history", "aupdate_state"),
}


class GuardedRunnable(Runnable[Input, Output]):
    """Wraps a chain or a graph. It takes and returns the same types, and withholds what is blocked.

    `question` is a key or a function of the input; `answer` and `contexts`, of the output. Known
    shapes need none of them. `on_block` overrides the guard's setting.

    The question is looked for in a string input, under the keys `question`, `input` and `query`,
    and in the last human message. The answer is looked for in a string or AI message, and under
    `answer`, `structured_response`, `parsed`, `result`, `output`, `response`, `generation`,
    `messages`, `output_text` and `text`. If no LangChain model wrote it, the evidence is the run's
    tool results and documents.

    A replaced message has a new id, and keeps only its name, token usage, model and finish reason.
    If the answer was one field of a structured reply, the other fields are emptied.

    In `astream_events`, the inner chains, prompts and models emit nothing, and the checked text
    arrives as `on_chat_model_stream` events named `rag_guard`. After a block, a wrapped graph's
    `custom` and `tools` chunks are dropped and its latest state is repaired, unless the run fails,
    is cancelled or pauses after the model wrote.
    """

    def __init__(
        self,
        runnable: Runnable[Input, Output],
        guard: Guard,
        *,
        question: Selector = None,
        answer: Selector = None,
        contexts: Selector = None,
        on_verdict: OnVerdict = None,
        on_block: Literal["fallback", "trim", "retry", "raise"] | None = None,
    ) -> None:
        self._setup = CheckSetup(guard, question, answer, contexts, on_verdict, on_block)
        self.runnable: Runnable[Input, Output] = coerce_to_runnable(runnable)
        self.guard = guard
        self.name = "GuardedRunnable"

    def __getattr__(self, name: str) -> Any:
        if name in _OF_GRAPHS:
            return getattr(self.runnable, name)
        raise AttributeError(f"'GuardedRunnable' object has no attribute {name!r}")

    @property
    def InputType(self) -> type[Input]:
        return self.runnable.InputType

    @property
    def OutputType(self) -> type[Output]:
        return self.runnable.OutputType

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        return self.runnable.config_specs

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.runnable.get_input_schema(config)

    def get_output_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.runnable.get_output_schema(config)

    def invoke(self, input: Input, config: RunnableConfig | None = None, **kwargs: Any) -> Output:
        # Not `_call_with_config`, whose introspection costs as much as all our own work.
        config = ensure_config(config)
        manager = get_callback_manager_for_config(config)
        run = manager.on_chain_start(None, input, **self._naming(config))
        try:
            call = self._start(input, {**config, "callbacks": run.get_child()}, kwargs)
            output: Output = call.invoke()
        except BaseException as error:
            run.on_chain_error(error)
            raise
        run.on_chain_end(output)
        return output

    async def ainvoke(
        self, input: Input, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Output:
        config = ensure_config(config)
        manager = get_async_callback_manager_for_config(config)
        run = await manager.on_chain_start(None, input, **self._naming(config))
        try:
            call = self._start(input, {**config, "callbacks": run.get_child()}, kwargs)
            output: Output = await call.ainvoke()
        except BaseException as error:
            await run.on_chain_error(error)
            raise
        await run.on_chain_end(output)
        return output

    def stream(
        self, input: Input, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Output]:
        def chunks(_: object, run_manager: object, config: RunnableConfig) -> Iterator[Output]:
            yield from WrappedStream(self._start(input, config, kwargs, streaming=True)).stream()

        return self._transform_stream_with_config(iter([input]), chunks, config)

    def astream(
        self, input: Input, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Output]:
        async def inputs() -> AsyncIterator[Input]:
            yield input

        async def chunks(
            _: object, run_manager: object, config: RunnableConfig
        ) -> AsyncIterator[Output]:
            stream = WrappedStream(self._start(input, config, kwargs, streaming=True))
            async with aclosing(stream.astream()) as served:
                async for chunk in served:
                    yield chunk

        return self._atransform_stream_with_config(inputs(), chunks, config)

    def _naming(self, config: RunnableConfig) -> dict[str, Any]:
        return {"name": config.pop("run_name", self.name), "run_id": config.pop("run_id", None)}

    def _start(
        self, input: Input, config: RunnableConfig, kwargs: dict[str, Any], streaming: bool = False
    ) -> WrappedCall:
        only_observed = streaming and self.guard.settings.stream == "after"
        enforce = self._setup.enforcing and not only_observed
        return WrappedCall(self.runnable, self._setup, input, config, kwargs, enforce=enforce)
