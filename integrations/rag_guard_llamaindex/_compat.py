"""What LlamaIndex offers no public way to do. tests/llamaindex/test_compat.py watches each use."""

from __future__ import annotations

import copy
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import cache, partial, wraps
from typing import Any

from llama_index.core.agent.react import prompts as react_prompts
from llama_index.core.agent.workflow import AgentWorkflow, BaseWorkflowAgent
from llama_index.core.agent.workflow import prompts as agent_prompts
from llama_index.core.chat_engine import (
    condense_plus_context,
    context,
    multi_modal_condense_plus_context,
    multi_modal_context,
)
from llama_index.core.chat_engine.types import StreamingAgentChatResponse
from llama_index.core.instrumentation.span_handlers import NullSpanHandler
from llama_index.core.llms import ChatMessage
from llama_index.core.memory import BaseMemory
from llama_index.core.prompts import BasePromptTemplate, chat_prompts, default_prompts
from llama_index.core.query_engine import citation_query_engine
from llama_index.core.workflow import Context, Event

BEFORE_MESSAGE = "\nCurrent message:\n"
"""What an agent puts between its state and the user's message."""
# How the sub-question and multi-step engines start the node that they make of a sub-answer.
SUB_ANSWER = re.compile(r"Sub question: .*\nResponse: |\nQuestion: .*\nAnswer: ", re.DOTALL)

_VARIABLE = re.compile(r"\{+ ?\w+ ?\}+")
_TEMPLATE_MODULES = (
    agent_prompts,
    chat_prompts,
    citation_query_engine,
    condense_plus_context,
    context,
    default_prompts,
    multi_modal_condense_plus_context,
    multi_modal_context,
    react_prompts,
)


class SpanListener(NullSpanHandler):
    """A span handler that keeps no spans. The dispatcher names each argument that it passes."""

    def span_enter(self, *_: Any, **span: Any) -> None:
        self.entered(MethodSpan(span))

    def span_exit(self, *_: Any, **span: Any) -> None:
        self.left(MethodSpan(span), span.get("result"))

    def span_drop(self, *_: Any, **span: Any) -> None:
        self.left(MethodSpan(span), None)

    def entered(self, span: MethodSpan) -> None:
        raise NotImplementedError

    def left(self, span: MethodSpan, result: Any) -> None:
        """`result` is `None` after a failure."""
        raise NotImplementedError


class MethodSpan:
    """One call of an instrumented method."""

    def __init__(self, span: Mapping[str, Any]) -> None:
        self.id: str = span["id_"]
        self.parent_id: str = span.get("parent_id") or ""
        self.instance: Any = span.get("instance")
        self.arguments: Mapping[str, Any] = span["bound_args"].arguments
        self.method = self.id.partition("-")[0].rpartition(".")[2]

    def calls(self, kind: type, *methods: str) -> bool:
        return self.method in methods and isinstance(self.instance, kind)

    @property
    def query(self) -> str:
        first = next(iter(self.arguments.values()))
        return str(getattr(first, "query_str", first))

    @property
    def reads_chat_stream(self) -> bool:
        """Whether this is a chat engine's thread or task, which copies a stream to the memory."""
        methods = ("write_response_to_history", "awrite_response_to_history")
        return self.calls(StreamingAgentChatResponse, *methods)

    @property
    def runs_agent(self) -> bool:
        """Whether this is the task that runs a workflow agent from its start to its result."""
        is_agent = isinstance(self.instance, BaseWorkflowAgent | AgentWorkflow)
        return is_agent and self.method == "run" and "start_event" in self.arguments


Around = Callable[..., Awaitable[Any]]
"""Takes our name for an agent's method, the bound method, and its arguments."""

_AGENT_METHODS = {
    "run_agent_step": "model_step",
    "_get_llm_response": "early_stop",
    "call_tool": "tool_step",
    "parse_agent_output": "closing_step",
    "aggregate_tool_results": "closing_step",
}


def intercepted(workflow: Any, around: Around) -> Any:
    """The same agent, with the same attributes, whose steps are called through `around`."""
    twin = copy.copy(workflow)
    object.__setattr__(twin, "__class__", _intercepting(workflow.__class__, around))
    object.__setattr__(twin, "__dict__", vars(workflow))
    return twin


@cache
def _intercepting(kind: Any, around: Around) -> Any:
    def override(method: Any, name: str) -> Any:
        @wraps(method)  # This also copies the mark that makes it a step.
        async def call(self: Any, *arguments: Any, **named: Any) -> Any:
            return await around(name, partial(method, self), *arguments, **named)

        return call

    methods = {key: override(getattr(kind, key), name) for key, name in _AGENT_METHODS.items()}
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    made = type(kind)(kind.__name__, (kind,), methods | names)
    made._step_functions = kind._step_functions
    return made


def tapped(ctx: Context, write: Callable[[Event], None]) -> Context:
    """The same context, whose events go to `write` and not to the client."""
    twin = copy.copy(ctx)
    vars(twin)["write_event_to_stream"] = write
    return twin


async def agent_state(ctx: Context) -> dict[str, Any]:
    """What an agent keeps in its context about the turn."""
    keys = {
        "memory": "memory",
        "question": "user_msg_str",
        "calls": "current_tool_calls",
        "agent": "current_agent_name",
    }
    return {name: await ctx.store.get(key, default=None) for name, key in keys.items()}


def prefix_messages(chat_engine: object) -> Sequence[ChatMessage]:
    """The application's own messages, which a chat engine puts before the conversation."""
    return getattr(chat_engine, "__dict__", {}).get("_prefix_messages") or ()


def memories_of(chat_engine: object) -> dict[str, BaseMemory]:
    """By the name of the attribute, which differs from engine to engine."""
    parts = getattr(chat_engine, "__dict__", {})
    return {name: part for name, part in parts.items() if isinstance(part, BaseMemory)}


def take_stream(response: StreamingAgentChatResponse) -> Any:
    """The model's stream. The engine's thread or task, which has not read it yet, gets none."""
    stream: Any = response.chat_stream
    if stream is not None:
        response.chat_stream = _nothing()
    else:
        stream, response.achat_stream = response.achat_stream, _anothing()
    return stream


def _nothing() -> Any:
    yield from ()


async def _anothing() -> Any:
    return
    yield


def duplicate(response: Any) -> Any:
    """A copy to change, since the engine may keep the original in a cache."""
    # `copy.copy` recurses without end on a `PydanticResponse`.
    twin = object.__new__(type(response))
    vars(twin).update(vars(response), metadata=dict(response.metadata or {}))
    twin.source_nodes = list(response.source_nodes or ())
    return twin


def renew_lock(response: Any) -> None:
    """Give an async stream a lock of its own, since reading it reads the one that it wraps."""
    response.__post_init__()


@cache
def default_lines() -> frozenset[str]:
    """The lines of the framework's own prompt templates."""
    text = "\n".join(_default_templates())
    # A variable's value is either cut from its line, or left empty.
    lines = "\n".join(_VARIABLE.sub(gap, text) for gap in ("\n", ""))
    lines = lines.replace("{{", "{").replace("}}", "}")
    return frozenset(line.strip() for line in lines.split("\n")) - {""}


def _default_templates() -> Iterator[str]:
    for module in _TEMPLATE_MODULES:
        for name, value in vars(module).items():
            if isinstance(value, str) and name.isupper():
                yield value
            elif isinstance(value, BasePromptTemplate):
                messages = getattr(value, "message_templates", None)
                yield from (
                    [m.content or "" for m in messages] if messages else [value.get_template()]
                )
