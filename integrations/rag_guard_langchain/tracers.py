"""Where Langfuse's and LangSmith's tracers put a request."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from typing import Any
from uuid import UUID

from langchain_core.tracers import LangChainTracer
from langsmith.run_helpers import get_tracing_context

from rag_guard import CheckOptions
from rag_guard.integration import WarnOnce
from rag_guard_langchain import _compat

logger = logging.getLogger("rag_guard.langchain")
warn_once = WarnOnce(logger)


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
