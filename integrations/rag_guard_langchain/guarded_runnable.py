"""The wrapper: a chain or a graph that serves only what has been checked."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import aclosing, suppress
from typing import Any, Literal

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.base import coerce_to_runnable
from langchain_core.runnables.config import (
    ensure_config,
    get_async_callback_manager_for_config,
    get_callback_manager_for_config,
    var_child_runnable_config,
)
from langchain_core.runnables.utils import ConfigurableFieldSpec, Input, Output

from rag_guard import Guard
from rag_guard_langchain._check import CheckSetup, OnVerdict
from rag_guard_langchain._chunks import ChunkBuffer
from rag_guard_langchain._shapes import FoundAnswer, Selector
from rag_guard_langchain._wrapped_call import WrappedCall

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
            yield from _WrappedStream(self._start(input, config, kwargs, streaming=True)).stream()

        return self._transform_stream_with_config(iter([input]), chunks, config)

    def astream(
        self, input: Input, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Output]:
        async def inputs() -> AsyncIterator[Input]:
            yield input

        async def chunks(
            _: object, run_manager: object, config: RunnableConfig
        ) -> AsyncIterator[Output]:
            stream = _WrappedStream(self._start(input, config, kwargs, streaming=True))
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


class _WrappedStream:
    """One streamed request. `stream` and `astream` are the same steps.

    Chunks are held until the answer starts to come piece by piece, and from then on it goes
    through `Guard.stream`. An output that never does is checked as a whole.
    """

    def __init__(self, call: WrappedCall) -> None:
        self._call, self._check = call, call.check
        self._chunks = ChunkBuffer(call.check.setup.answer, call.given, holding=call.enforce)
        self._sent = 0
        call.check.claim()
        # As in `invoke`. LangChain runs a stream in a context of its own, so nothing is restored.
        var_child_runnable_config.set(call.config)

    def stream(self) -> Generator[Any]:
        call, chunks = self._call, self._chunks
        source = call.runnable.stream(call.given, call.config, **call.kwargs)
        try:
            for chunk in source:
                yield from self._open(chunk)
                if chunks.flowing:
                    break
            else:
                output = self._output()
                served = self._whole(output, call.serve(output))
                call.events.skip_graph_stream()
                call.events.show(call.text)
                yield from served
                return

            def tokens() -> Iterator[str]:
                yield chunks.text
                yield from map(chunks.add, source)
                call.memory.finished = True

            call.memory.finished = False
            try:
                with call.guard.stream(tokens(), **self._options(call.regenerate)) as pieces:
                    for piece in pieces:
                        call.events.show(piece, chunks.id)
                        if pieces.verdict is None:
                            yield self._release(piece)
            finally:
                self._close(source)
                call.answer = FoundAnswer(chunks.text, ())
                call.remember()
            yield from self._rest()
        finally:
            self._close(source)
            self._check.unclaim()
            call.events.end()

    async def astream(self) -> AsyncGenerator[Any]:
        call, chunks = self._call, self._chunks
        source = call.runnable.astream(call.given, call.config, **call.kwargs)
        try:
            async for chunk in source:
                for safe in self._open(chunk):
                    yield safe
                if chunks.flowing:
                    break
            else:
                output = self._output()
                served = self._whole(output, await call.aserve(output))
                call.events.skip_graph_stream()
                await call.events.ashow(call.text)
                for chunk in served:
                    yield chunk
                return

            async def tokens() -> AsyncIterator[str]:
                yield chunks.text
                async for chunk in source:
                    yield chunks.add(chunk)
                call.memory.finished = True

            call.memory.finished = False
            try:
                options = self._options(call.aregenerate)
                async with call.guard.astream(tokens(), **options) as pieces:
                    async for piece in pieces:
                        await call.events.ashow(piece, chunks.id)
                        if pieces.verdict is None:
                            yield self._release(piece)
            finally:
                await self._aclose(source)
                call.answer = FoundAnswer(chunks.text, ())
                await call.aremember()
            for chunk in self._rest():
                yield chunk
        finally:
            await self._aclose(source)
            self._check.unclaim()
            await call.events.aend()

    def _open(self, chunk: Any) -> Iterator[Any]:
        # A guard further down may be checking this very text, which shows only at the end.
        nested = self._call.nested
        # A model with tools may yet call one, and a block must not cost it that call.
        undecided = self._check.log.may_call and isinstance(chunk, AIMessage)
        flows = not (self._call.memory.graph or ((nested or undecided) and self._call.enforce))
        return self._chunks.open(chunk, may_flow=flows)

    def _output(self) -> Any:
        return self._check.log.output if self._call.memory.graph else self._chunks.total()

    def _whole(self, output: Any, served: Any) -> list[Any]:
        """The chunks to send of an answer that was checked as a whole."""
        held = self._chunks.held
        if self._call.memory.graph:
            return self._call.graph_chunks(held, output)
        if served is output or not self._call.enforce:
            return held
        return [self._chunks.unsent(served)]

    def _options(self, regenerate: Any) -> dict[str, Any]:
        def refresh() -> dict[str, Any]:
            arguments = self._check.arguments(self._chunks.output, self._chunks.text)
            return {**arguments, **self._call.options(regenerate)}

        return {**refresh(), "refresh": refresh}

    def _release(self, piece: str) -> Any:
        self._sent += len(piece)
        return self._chunks.release(piece)

    def _rest(self) -> Iterator[Any]:
        assert self._check.verdict
        return self._chunks.rest(self._check.verdict, self._call.scrubber, self._sent)

    def _close(self, source: Any) -> None:
        self._call.collector.closed = True
        with suppress(Exception):
            source.close()

    async def _aclose(self, source: Any) -> None:
        with suppress(Exception):
            await source.aclose()
