"""Whose request this is, and which trace it belongs to."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast
from uuid import UUID

from langchain_core.runnables import RunnableConfig

from rag_guard import CheckOptions, current_trace
from rag_guard_langchain.faults import contained

# From the config's keys to the arguments of a check. Later ones win.
_KEYS = {
    "langfuse_user_id": "user_id",
    "user_id": "user_id",
    "thread_id": "session_id",
    "langfuse_session_id": "session_id",
    "session_id": "session_id",
    "rag_guard_id": "id",
    "rag_guard_variant": "variant",
    "rag_guard_trace_id": "trace_id",
    "rag_guard_observation_id": "observation_id",
    "rag_guard_metadata": "metadata",
}
_STEP_TAG = re.compile(r"(?:seq:step|map:key|graph:step|langsmith):")


def handlers_of(config: RunnableConfig | None) -> list[Any]:
    callbacks = (config or {}).get("callbacks") or []
    return callbacks if isinstance(callbacks, list) else callbacks.handlers


class Origin:
    """The arguments of a check that come from the config and from the tracers around a run."""

    def __init__(
        self,
        run_id: UUID | None,
        given: Mapping[str, Any],
        tags: Iterable[str] | None,
        handlers: Sequence[Any],
    ) -> None:
        self.root_id = str(run_id) if run_id else None
        self._run_id, self._given, self._tags = run_id, given, tags
        self._span = current_trace()
        self._observation: CheckOptions = {}
        self._tracers: list[Any] = []
        self._learnt = False
        self.look(handlers)

    @classmethod
    def of(cls, config: RunnableConfig) -> Origin:
        """For the run whose children get `config`."""
        run_id = getattr(config.get("callbacks"), "parent_run_id", None)
        given = {**config.get("configurable", {}), **config.get("metadata", {})}
        return cls(run_id, given, config.get("tags"), handlers_of(config))

    def learn(self, config: RunnableConfig | None) -> None:
        """From the config of a run inside this one, for a callback is told little at the start."""
        if config and not self._learnt:
            self._learnt = True
            self._given = {**config.get("configurable", {}), **self._given}
            self.look(handlers_of(config))
        elif self._tracers and not self._observation:
            self.look()

    @contained
    def look(self, handlers: Sequence[Any] = ()) -> None:
        """Ask the tracers about the run. They know it only while it lasts."""
        self._tracers = self._tracers or [h for h in handlers if hasattr(h, "last_trace_id")]
        for tracer in self._tracers:
            # Langfuse's public `last_trace_id` is shared by concurrent requests.
            if not self._observation and (span := getattr(tracer, "_runs", {}).get(self._run_id)):
                self._observation = {"trace_id": span.trace_id, "observation_id": span.id}
        for handler in handlers:
            if place := getattr(handler, "order_map", {}).get(self._run_id):
                self.root_id = str(place[0])

    def options(self) -> CheckOptions:
        given = self._given
        options = {name: given[key] for key, name in _KEYS.items() if given.get(key) is not None}
        if "trace_id" not in options:
            options.update(self._observation or self._span)
        more = given.get("langfuse_tags")
        tags = [*(self._tags or ()), *(more if isinstance(more, list) else ())]
        options["tags"] = [tag for tag in dict.fromkeys(map(str, tags)) if not _STEP_TAG.match(tag)]
        return cast(CheckOptions, options)
