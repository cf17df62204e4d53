"""What happened during one request, as told by LangChain's callbacks."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.utils.json import parse_json_markdown
from langgraph.errors import GraphInterrupt

from rag_guard import Guard, Hop, Passage, Pipeline, Retrieved, Verdict, to_passages
from rag_guard_langchain.faults import contained
from rag_guard_langchain.shapes import CONTEXT_KEYS, text_of


@dataclass(eq=False)
class Nested:
    """A check by another of our classes, further down in the same request."""

    guard: Guard
    verdict: Verdict | None = None
    ended: float = 0


@dataclass
class Trail:
    """The retrievals, model calls and tool calls of one request."""

    started: float = field(default_factory=time.perf_counter)
    hops: list[Hop] = field(default_factory=list)
    documents: list[Passage] = field(default_factory=list)
    prompts: list[Sequence[BaseMessage | str]] = field(default_factory=list)
    replies: list[BaseMessage | str] = field(default_factory=list)
    variables: Mapping[str, Any] = field(default_factory=dict)
    """Those of the last prompt template that was given passages."""
    tool_results: list[Any] = field(default_factory=list)
    tools_called: bool = False
    agent: bool = False
    """Whether a model could have called tools, so that no result means no passages."""
    may_call: bool = False
    """Whether the last model to start was given tools."""
    interrupted: bool = False
    output: Any = None
    """Of the chain that ended last."""
    model: str | None = None
    generation_seconds: float = 0
    replied: float = 0
    nested: list[Nested] = field(default_factory=list)
    retrieving: dict[UUID, tuple[str, float] | None] = field(default_factory=dict)
    """Outermost retrievers, with their query and start, and the runs inside them."""
    generating: dict[UUID, float] = field(default_factory=dict)

    def generated(self) -> set[str]:
        return {(text_of(reply) or "").strip() for reply in self.replies}

    def structured_reply(self) -> Mapping[str, Any]:
        """The last reply's fields, if it was a JSON object or a tool call."""
        reply = self.replies[-1] if self.replies else ""
        if isinstance(reply, AIMessage) and reply.tool_calls:
            return reply.tool_calls[-1]["args"]
        try:
            parsed = parse_json_markdown(text_of(reply) or "", parser=json.loads)
        except ValueError:
            return {}
        return parsed if isinstance(parsed, dict) else {}

    def checked(self, guard: Guard, answer: str | None) -> Nested | None:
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

    def pipeline(self, run_id: str | None) -> Pipeline:
        usages = [u for reply in self.replies if (u := getattr(reply, "usage_metadata", None))]
        latencies = [hop.latency_ms for hop in self.hops if hop.latency_ms is not None]
        return Pipeline(
            hops=tuple(self.hops),
            model=self.model,
            input_tokens=sum(usage["input_tokens"] for usage in usages) if usages else None,
            output_tokens=sum(usage["output_tokens"] for usage in usages) if usages else None,
            retrieval_ms=sum(latencies) if latencies else None,
            generation_ms=1000 * self.generation_seconds or None,
            total_ms=1000 * (time.perf_counter() - self.started),
            run_id=run_id,
        )


def hop(query: Any, documents: Sequence[Any], latency_ms: float | None = None) -> Hop:
    found = (Retrieved(id=p.id, score=p.score) for p in to_passages(documents) or ())
    query = query if isinstance(query, str) else None
    return Hop(query=query, documents=tuple(found), latency_ms=latency_ms)


def model_name(reply: Any) -> str | None:
    about = getattr(reply, "response_metadata", {})
    name = about.get("model_name") or about.get("model")
    return name if isinstance(name, str) else None


class Watcher(BaseCallbackHandler):
    """Writes events to the trail of their request. Subclasses say which that is."""

    # Note-taking is far cheaper than the hand-over to a thread would be.
    run_inline = True

    def __init__(self, guard: Guard) -> None:
        self.guard = guard

    def trail_of(self, run_id: UUID | None) -> Trail | None:
        raise NotImplementedError

    def _join(self, run_id: UUID, given: Any, event: Mapping[str, Any]) -> Trail | None:
        """The trail of a run that is starting."""
        return self.trail_of(run_id)

    def _start(self, run_id: UUID, given: Any, event: Mapping[str, Any]) -> Trail | None:
        """The trail to write to. What a retriever does inside is no part of the answer."""
        trail = self._join(run_id, given, event)
        if trail and event.get("parent_run_id") in trail.retrieving:
            trail.retrieving[run_id] = None
            return None
        return trail

    @contained
    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **event: Any) -> None:
        trail = self._start(run_id, inputs, event)
        if not (trail and event.get("run_type") == "prompt" and isinstance(inputs, Mapping)):
            return
        if any(key in inputs for key in CONTEXT_KEYS):
            trail.variables = inputs
            return
        # Under another name, the documents may still come with their titles and page numbers.
        texts = (value for value in inputs.values() if isinstance(value, str))
        if found := [t for t in texts if any(d.text and d.text in t for d in trail.documents)]:
            trail.variables = {**inputs, "context": found}

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if isinstance(error, GraphInterrupt) and (trail := self.trail_of(run_id)):
            trail.interrupted = True

    @contained
    def on_retriever_start(
        self, serialized: Any, query: str, *, run_id: UUID, **event: Any
    ) -> None:
        if trail := self._start(run_id, query, event):
            trail.retrieving[run_id] = (query, time.perf_counter())

    @contained
    def on_retriever_end(self, documents: Sequence[Document], *, run_id: UUID, **_: Any) -> None:
        if (trail := self.trail_of(run_id)) and (outermost := trail.retrieving.get(run_id)):
            query, started = outermost
            latency_ms, passages = 1000 * (time.perf_counter() - started), to_passages(documents)
            trail.documents.extend(passages or ())
            trail.hops.append(hop(query, passages or (), latency_ms))

    @contained
    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **event: Any
    ) -> None:
        self._model_start(run_id, messages[0], event)

    @contained
    def on_llm_start(
        self, serialized: Any, prompts: list[str], *, run_id: UUID, **event: Any
    ) -> None:
        self._model_start(run_id, prompts, event)

    def _model_start(self, run_id: UUID, prompt: Sequence[Any], event: Mapping[str, Any]) -> None:
        if trail := self._start(run_id, prompt, event):
            about = event.get("metadata") or {}
            trail.prompts.append(prompt)
            trail.generating[run_id] = time.perf_counter()
            trail.model = str(about.get("ls_model_name") or "") or None
            tools = (event.get("invocation_params") or {}).get("tools")
            structured = (event.get("options") or {}).get("ls_structured_output_format")
            trail.may_call = bool(tools and not structured)
            trail.agent |= trail.may_call or about.get("langgraph_node") == "model"

    @contained
    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if (trail := self.trail_of(run_id)) and (started := trail.generating.pop(run_id, None)):
            trail.replied = time.perf_counter()
            trail.generation_seconds += trail.replied - started
            generation = response.generations[0][0]
            trail.replies.append(getattr(generation, "message", generation.text))
            trail.model = model_name(trail.replies[-1]) or trail.model

    @contained
    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **event: Any) -> None:
        if trail := self._start(run_id, input_str, event):
            trail.tools_called = True

    @contained
    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if (trail := self.trail_of(run_id)) and run_id not in trail.retrieving:
            trail.tool_results.append(output)


class RequestWatcher(Watcher):
    """Watches the one request that it was made for."""

    def __init__(self, guard: Guard) -> None:
        super().__init__(guard)
        self.trail = Trail()
        self.hung_up = False

    def trail_of(self, run_id: UUID | None) -> Trail:
        return self.trail

    def on_chain_end(self, outputs: Any, **_: Any) -> None:
        self.trail.output = outputs

    def on_llm_new_token(self, *_: Any, **__: Any) -> None:
        # A chain that is closed early reads its model to the end, for the sake of its trace.
        if self.hung_up:
            raise GeneratorExit
