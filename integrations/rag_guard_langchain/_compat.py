"""What LangChain and LangGraph offer no public way to do. Each use has a test that would notice."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from types import FrameType
from typing import Annotated, Any, NotRequired
from uuid import UUID

from langchain.agents.middleware import AgentMiddleware, AgentState
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.channels import BaseChannel, UntrackedValue
from langgraph.pregel.protocol import StreamProtocol

from rag_guard import CheckOptions

_CHECKPOINTER, _STREAM = "__pregel_checkpointer", "__pregel_stream"
_HOOKS = ("before_agent", "abefore_agent", "before_model", "abefore_model")


def handlers_of(config: RunnableConfig | None) -> list[Any]:
    callbacks = (config or {}).get("callbacks") or []
    return callbacks if isinstance(callbacks, list) else callbacks.handlers


def fellow_handlers() -> list[Any]:
    """The other handlers of the event, or on another thread those of its parent run.

    LangChain passes them to no handler, but its caller has them.
    """
    caller = _locals_of("handle_event", "ahandle_event", depth=13)
    return list(caller.get("handlers", ())) or handlers_of(var_child_runnable_config.get())


def _locals_of(*functions: str, depth: int = sys.maxsize) -> Mapping[str, Any]:
    """The variables of the nearest caller that has one of these names."""
    named = (f for f in islice(_callers(), depth) if f.f_code.co_name in functions)
    return next((frame.f_locals for frame in named), {})


def _callers() -> Iterator[FrameType]:
    frame = sys._getframe(1)
    while frame.f_back:
        yield (frame := frame.f_back)


def feeds_a_stream(handler: Any) -> bool:
    """Whether it is behind `astream_events`, `astream_log` or LangGraph's message stream."""
    return hasattr(handler, "tap_output_iter")


def is_streamed(config: RunnableConfig) -> bool:
    """Whether a client listens for the tokens of the models that run under `config`."""
    return any(map(feeds_a_stream, handlers_of(config)))


def is_subgraph(config: RunnableConfig) -> bool:
    """Whether a graph would use the checkpointer of one around it, and not its own."""
    return _CHECKPOINTER in config.get("configurable", {})


def parent_stream(config: RunnableConfig) -> Any:
    """Where a subgraph sends its chunks, if a graph around it streams with `subgraphs=True`."""
    return config.get("configurable", {}).get(_STREAM)


def diverted(
    config: RunnableConfig, held: Callable[[Any], Any], chunks: list[Any]
) -> RunnableConfig:
    """With the `held` form of the checkpointer that a graph lends, and `chunks` for its stream."""
    given, changes = config.get("configurable", {}), {}
    if saver := given.get(_CHECKPOINTER):
        changes[_CHECKPOINTER] = held(saver)
    if stream := given.get(_STREAM):
        changes[_STREAM] = StreamProtocol(chunks.append, stream.modes)
    return {**config, "configurable": {**given, **changes}} if changes else config


def shows_steps(config: RunnableConfig) -> bool:
    """Whether the running graph saves or streams the result of each node."""
    given = config.get("configurable", {})
    return bool(given.get(_CHECKPOINTER) or given.get(_STREAM) or not _is_invoked(_loop(config)))


def _is_invoked(loop: Any) -> bool:
    """`invoke` reads a stream in these two modes, so only the callers tell it from a client."""
    if (stream := getattr(loop, "stream", None)) is None:
        return True
    graph = None
    for frame in _callers():
        name = frame.f_code.co_name
        if name in ("stream", "astream") and frame.f_locals.get("loop") is loop:
            graph = frame.f_locals["self"]
        elif graph and name in ("invoke", "ainvoke") and frame.f_locals.get("self") is graph:
            graph = None
            break
    # A node that runs beside others has no such callers.
    return graph is None and stream.modes == {"updates", "values"}


def is_abandoned(config: RunnableConfig) -> bool:
    """Whether the running graph, or one around it, has been closed in the middle of a step."""
    if (loop := _loop(config)) is None:
        return False
    # It unwinds this stack, and only then waits for its threads.
    unwound = not getattr(loop.stack, "_exit_callbacks", True)
    return (unwound and loop.status == "pending") or is_abandoned(loop.config)


def _loop(config: RunnableConfig) -> Any:
    """What runs the steps of the graph around `config`."""
    call = config.get("configurable", {}).get("__pregel_call")
    return getattr(getattr(call, "keywords", {}).get("schedule_task"), "__self__", None)


def swap_history(handler: Any, run_id: UUID, swap: Callable[[Any, Any], Any]) -> None:
    """Change the history that `handler` writes to, if it is the listener of a run that starts.

    `swap` gets the `RunnableWithMessageHistory` and its history.
    """
    owner = getattr(getattr(handler, "_arg_on_end", None), "__self__", None)
    if isinstance(owner, RunnableWithMessageHistory) and handler.root_id in (None, run_id):
        given = handler.config["configurable"]
        history = swap(owner, given["message_history"])
        handler.config = {**handler.config, "configurable": {**given, "message_history": history}}


def input_messages(runnable: RunnableWithMessageHistory, given: Any) -> list[BaseMessage]:
    """What the history would have been told of the input, had the run ended."""
    return runnable._get_input_messages(given)


def is_graph_node(config: RunnableConfig | None) -> bool:
    """Whether a graph calls us, and not a chain within one of its nodes."""
    config = ensure_config(config)
    first = "seq:step:1" in getattr(config.get("callbacks"), "tags", ())
    return first and "langgraph_node" in config.get("metadata", {})


def langfuse_span(handler: Any, run_id: UUID | None) -> CheckOptions:
    """The run's ids, if it will be exported. `last_trace_id` is shared by concurrent requests."""
    span = getattr(handler, "_runs", {}).get(run_id)
    if span is None or not span._otel_span.get_span_context().trace_flags.sampled:
        return {}
    return {"trace_id": span.trace_id, "observation_id": span.id}


def langsmith_run(tracer: Any, run_id: UUID | None) -> dict[str, Any]:
    """The fields of `Pipeline` for the root of a run, if the tracer knows the run."""
    if (run := tracer.run_map.get(str(run_id))) is None:
        return {}
    # Earlier clients draw lots and keep a list. Later ones decide by the id.
    left_out = getattr(tracer.client, "_filtered_post_uuids", None)
    if isinstance(left_out, set):
        sampled = run.trace_id not in left_out
    else:
        sampled = tracer.client._should_sample(run.trace_id)
    # Of a run's replicas, the primary one keeps its id.
    replicas = getattr(run, "replicas", None) or ()
    primary = next((each.get("project_name") for each in replicas if each.get("primary")), None)
    return {
        "run_id": str(run.trace_id),
        "run_project": primary or run.session_name,
        "run_dropped": not sampled or bool(run.extra.get("__disabled")),
    }


def channels_of(config: RunnableConfig) -> Mapping[str, Any]:
    """Those of the running graph. LangGraph shows them to a node only inside its reader."""
    reader = config.get("configurable", {}).get("__pregel_read")
    mappings = (part for part in getattr(reader, "args", ()) if isinstance(part, Mapping))
    return next((m for m in mappings if any(isinstance(v, BaseChannel) for v in m.values())), {})


class _SharedChannel(UntrackedValue[Any]):
    """A graph makes one for each run. It is never written to, so no stream or checkpoint has it."""

    def __init__(self, typ: type[Any], guard: bool = True) -> None:
        super().__init__(typ, guard)
        self.shared: dict[str, Any] = {}


class StateWithShared(AgentState[Any]):
    rag_guard_notes: NotRequired[Annotated[Any, _SharedChannel, PrivateStateAttr]]


def shared_by_steps(config: RunnableConfig) -> dict[str, Any]:
    """A dict that the steps of one run of an agent share."""
    return getattr(channels_of(config).get("rag_guard_notes"), "shared", {})


class hook_beside_others:
    """A hook that `create_agent` sees only if other middleware can change the state before a model.

    Each hook is a node, and so a chunk without messages in the `updates` stream. The usual loop
    over that stream fails on one, so an agent that has no such node must not get one from us.
    """

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None and _is_alone(owner):
            return getattr(AgentMiddleware, self._hook.__name__)
        return self._hook.__get__(instance, owner)


def _is_alone(ours: type) -> bool:
    listed = _locals_of("create_agent").get("middleware")
    others = (type(each) for each in listed or () if not isinstance(each, ours))
    changed = (
        getattr(o, hook) is not getattr(AgentMiddleware, hook) for o in others for hook in _HOOKS
    )
    return listed is not None and not any(changed)


def configured_model(value: object) -> object:
    """The default of a model that `init_chat_model` left configurable, if that is what it is."""
    if (
        type(value).__name__ != "_ConfigurableModel"
        or "model" not in vars(value)["_default_config"]
    ):
        return None
    return value._model()  # type: ignore[attr-defined]
