"""What happened during one request, as told by LangChain's callbacks."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.tracers import LangChainTracer
from langchain_core.utils.json import parse_json_markdown
from langsmith.run_helpers import get_tracing_context

from rag_guard import CheckOptions, Guard, Hop, Pipeline, Verdict
from rag_guard.integration import WarnOnce, printed_forms, strings_in, to_pipeline
from rag_guard_langchain import _compat
from rag_guard_langchain._shapes import text_of

logger = logging.getLogger("rag_guard.langchain")
warn_once = WarnOnce(logger)


@dataclass(eq=False)
class InnerCheck:
    """A check by another of our classes, further down in the same request."""

    guard: Guard
    verdict: Verdict | None = None
    ended: float = 0


@dataclass(eq=False)
class ToolRun:
    """One run of a tool."""

    name: str
    arguments: Any


class RunScope(NamedTuple):
    """What a run is inside of."""

    retriever: UUID | None = None
    tools: tuple[ToolRun, ...] = ()


@dataclass(eq=False)
class ModelCall:
    """What one model was sent, and what it wrote."""

    id: UUID
    messages: Sequence[BaseMessage]
    scope: RunScope
    started: float
    ended: float | None = None
    reply: BaseMessage | str | None = None
    chunks: list[Any] = field(default_factory=list)
    """Of the reply, while it streams."""

    @property
    def text(self) -> str:
        parts = list(self.chunks) if self.reply is None else [self.reply]
        return "".join(text_of(part) or "" for part in parts).strip()

    def pieces(self) -> list[str]:
        """The parts of the reply that a parser may have passed on."""
        structured = fields_of(self.reply)
        whole = [str(structured), json.dumps(structured, default=str)] if structured else []
        return pieces_of([self.text, *whole, structured])


class Tracers:
    """Finds the outermost run of a request that each knows. They know one only while it lasts."""

    def __init__(self) -> None:
        self.observation: CheckOptions = {}
        self.run: dict[str, Any] = {}
        """Fields of `Pipeline`."""
        self._switched_off = get_tracing_context().get("enabled") is False
        self._found: dict[int, tuple[Any, Sequence[UUID | None]]] = {}
        self._root: UUID | None = None

    def start(self, root: UUID | None, handlers: Iterable[Any]) -> None:
        self._root = root
        self.add(handlers)

    @warn_once.on_error
    def add(self, handlers: Iterable[Any], *runs: UUID | None) -> None:
        """Note the tracers among the handlers of `runs`, for one may be bound to a part."""
        for handler in handlers:
            if hasattr(handler, "last_trace_id") or isinstance(handler, LangChainTracer):
                self._found.setdefault(id(handler), (handler, (self._root, *runs)))
        self.refresh()

    @warn_once.on_error
    def refresh(self) -> None:
        """A tracer may hear of a run after we do, so this is repeated at later events."""
        for tracer, runs in list(self._found.values()):
            for run in runs:
                if isinstance(tracer, LangChainTracer):
                    self.run = self.run or _compat.langsmith_run(tracer, run)
                else:
                    self.observation = self.observation or _compat.langfuse_span(tracer, run)

    def pipeline_fields(self) -> dict[str, Any]:
        root = str(self._root) if self._root else None
        return self.run or {"run_id": root, "run_dropped": self._switched_off}


@dataclass
class RequestLog:
    """The retrievals, model calls and tool calls of one request."""

    started: float = field(default_factory=time.perf_counter)
    tracers: Tracers = field(default_factory=Tracers)
    hops: list[Hop] = field(default_factory=list)
    documents: list[Document] = field(default_factory=list)
    """From the outermost retrievers."""
    stored: list[Document] = field(default_factory=list)
    """From the innermost retrievers, so no model has rewritten them."""
    calls: dict[UUID, ModelCall] = field(default_factory=dict)
    replies: list[BaseMessage | str] = field(default_factory=list)
    """Those of models outside retrievers."""
    inputs: list[tuple[float, Any]] = field(default_factory=list)
    """What each step was given, and when."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """Those of the last prompt template."""
    note: str = ""
    """What a second attempt was told of the first one's faults."""
    tool_results: list[Any] = field(default_factory=list)
    tools_called: set[str] = field(default_factory=set)
    """The names of those that started outside retrievers."""
    may_call: bool = False
    """Whether the last model to start was given tools."""
    interrupted: bool = False
    output: Any = None
    """Of the chain that ended last."""
    model: str | None = None
    generation_seconds: float = 0
    replied: float = 0
    fetched: float = 0
    """When a retriever or a tool last returned."""
    nested: list[InnerCheck] = field(default_factory=list)
    scopes: dict[UUID | None, RunScope] = field(default_factory=dict)
    retrieving: dict[UUID, tuple[str, float]] = field(default_factory=dict)
    """The outermost retrievers, with their query and start."""
    composed: set[UUID] = field(default_factory=set)
    """The retrievers inside which something else ran."""

    def generated(self) -> set[str]:
        return {(text_of(reply) or "").strip() for reply in self.replies}

    def structured_reply(self) -> Mapping[str, Any]:
        """The fields of the last model's reply, unless they are the arguments of a real tool."""
        last = [call.reply for call in self.calls.values() if not call.scope.retriever][-1:]
        return {} if not last or self.ran_tools(last[0]) else fields_of(last[0])

    def ran_tools(self, reply: Any) -> bool:
        """Whether `reply` has calls, and they ran. Until then, one may be a structured answer."""
        names = {call["name"] for call in getattr(reply, "tool_calls", ())}
        return bool(names) and names <= self.tools_called

    def checked(self, guard: Guard, answer: str | None) -> InnerCheck | None:
        """The check by `guard`, further down, that covers `answer` (`None` if it is unknown)."""
        for nested in reversed(self.nested):
            if nested.guard is not guard:
                continue
            if nested.verdict is None:
                return nested  # It is still running.
            served = nested.verdict.text.strip()
            if answer is not None and served == answer.strip():
                return nested
            # Code may have dressed the answer up since, but no model may have added to it.
            if self.replied < nested.ended and (answer is None or (served and served in answer)):
                return nested
        return None

    def pipeline(self, **run: Any) -> Pipeline:
        usages = [u for reply in self.replies if (u := getattr(reply, "usage_metadata", None))]
        tokens = [(usage["input_tokens"], usage["output_tokens"]) for usage in usages]
        generation_ms = 1000 * self.generation_seconds or None
        return to_pipeline(
            self.hops, tokens, self.started, model=self.model, generation_ms=generation_ms, **run
        )


def fields_of(reply: BaseMessage | str | None) -> Mapping[str, Any]:
    """Those of a reply that is a JSON object or a tool call."""
    if isinstance(reply, AIMessage) and reply.tool_calls:
        return reply.tool_calls[-1]["args"]
    text = text_of(reply) or ""
    try:
        parsed = parse_json_markdown(text, parser=json.loads) if "{" in text else None
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def pieces_of(value: Any) -> list[str]:
    """Each text in `value` and each of its lines, escaped too, with the longest first."""
    texts = {part.strip() for text in strings_in(value) for part in (text, *text.splitlines())}
    found = {form for text in texts if any(map(str.isalnum, text)) for form in printed_forms(text)}
    return sorted(found, key=len, reverse=True)
