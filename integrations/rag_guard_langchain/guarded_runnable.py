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
from rag_guard.integration import off_loop
from rag_guard_langchain._check import CheckSetup, OnVerdict
from rag_guard_langchain._replies import StreamedReply
from rag_guard_langchain._sentences import joined
from rag_guard_langchain._shapes import Selector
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

    A replaced message keeps only its name, token usage, model and finish reason. It has a new id,
    unless its start was streamed. If the answer was one field of a structured reply, the other
    fields are emptied.

    In `astream_events`, the inner chains, prompts and models emit nothing, and the checked text
    arrives as `on_chat_model_stream` events named `rag_guard`. After a block, a wrapped graph's
    `custom` and `tools` chunks are dropped.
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
        return WrappedCall(self.runnable, self._setup, input, config, kwargs, streaming=streaming)


class _WrappedStream:
    """One streamed request. `stream` and `astream` are the same steps.

    A chain's chunks are held until the answer starts to come piece by piece, and from then on they
    are a reply like any model's. An output that never does is checked as a whole.
    """

    def __init__(self, call: WrappedCall) -> None:
        self._call, self._check, self._chunks = call, call.check, call.chunks
        self._graph = call.graph if call.enforce else None
        self._reply: StreamedReply | None = None
        self._ready = False
        call.check.claim()
        # As in `invoke`. LangChain runs a stream in a context of its own, so nothing is restored.
        var_child_runnable_config.set(call.config)

    def stream(self) -> Generator[Any]:
        call = self._call
        source = call.runnable.stream(call.given, call.config, **call.kwargs)
        try:
            try:
                for chunk in source:
                    call.events.raise_if_left()
                    yield from self._take(chunk)
                    if self._reply and self._ready:
                        self._reply.release()
                        yield from self._released()
                        if self._is_over():
                            break
            except BaseException:
                call.memory.finished = False
                raise
            finally:
                self._close(source)
            output = self._output()
            yield from self._rest(output, call.serve(output))
        except BaseException:
            call.break_off()
            raise
        finally:
            self._check.unclaim()

    async def astream(self) -> AsyncGenerator[Any]:
        call = self._call
        source = call.runnable.astream(call.given, call.config, **call.kwargs)
        try:
            try:
                async for chunk in source:
                    for safe in self._take(chunk):
                        yield safe
                    if self._reply and self._ready:
                        release = self._reply.release
                        await off_loop(call.guard, release) if call.enforce else release()
                        for safe in self._released():
                            yield safe
                        if self._is_over():
                            break
            except BaseException:
                call.memory.finished = False
                raise
            finally:
                await self._aclose(source)
            output = self._output()
            for chunk in self._rest(output, await call.aserve(output)):
                yield chunk
        except BaseException:
            await call.abreak_off()
            raise
        finally:
            self._check.unclaim()

    def _take(self, chunk: Any) -> Iterator[Any]:
        """Yields what may go out with no check."""
        call, chunks = self._call, self._chunks
        if call.graph:
            yield from self._graph.add(chunk, call.replies) if self._graph else [chunk]
            return
        if self._reply is None:
            # A guard further down may be checking this very text, which shows only at the end.
            if not chunks.has_text(chunk) or (call.nested and call.enforce):
                yield from chunks.hold(chunk)
                return
            self._reply = call.replies.start()
            for earlier in chunks.begin():
                self._reply.buffer.add(earlier)
        part = chunks.add(chunk)
        self._ready = part is not None and self._reply.buffer.add(part)

    def _released(self) -> Iterator[Any]:
        while self._reply and self._reply.out:
            yield self._chunks.chunk(self._reply.out.popleft())

    def _is_over(self) -> bool:
        """Whether to stop the model. One with tools goes on, or a block would cost it its call."""
        assert self._reply
        buffer = self._reply.buffer
        may_call = self._check.log.may_call and isinstance(buffer.parts[-1], AIMessage)
        self._call.memory.finished = may_call or not buffer.stopped
        return not self._call.memory.finished

    def _output(self) -> Any:
        if self._call.graph:
            return self._check.log.output
        if self._reply:
            self._reply.whole = joined(self._reply.buffer.parts)
        return self._chunks.total(self._reply.whole if self._reply else None)

    def _rest(self, output: Any, served: Any) -> list[Any]:
        """The chunks that end the stream."""
        call, chunks = self._call, self._chunks
        if self._graph:
            return [*self._graph.released(), *call.graph_chunks(self._graph.held, output)]
        if self._reply:
            return [*self._released(), *chunks.rest(call.scrubber)]
        return chunks.held if served is output or not call.enforce else [chunks.unsent(served)]

    def _close(self, source: Any) -> None:
        self._call.collector.closed = not self._call.memory.finished
        with suppress(Exception):
            source.close()

    async def _aclose(self, source: Any) -> None:
        with suppress(Exception):
            await source.aclose()
