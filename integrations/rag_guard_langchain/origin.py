"""Whose request this is, and which trace it belongs to."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, cast

from langchain_core.runnables import RunnableConfig

from rag_guard import CheckOptions
from rag_guard.integration import current_trace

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


class RequestIds:
    """The arguments of a check that come from the config and from the span around a run."""

    def __init__(self, given: Mapping[str, Any], tags: Iterable[str] | None) -> None:
        self._given, self._tags = given, tags
        self._span = current_trace()
        self._learnt = False

    @classmethod
    def of(cls, config: RunnableConfig) -> RequestIds:
        """For the run whose children get `config`."""
        given = {**config.get("configurable", {}), **config.get("metadata", {})}
        return cls(given, config.get("tags"))

    def learn(self, config: RunnableConfig | None) -> None:
        """From the config of a run inside this one, for a callback is told little at the start."""
        if config and not self._learnt:
            self._learnt = True
            self._given = {**config.get("configurable", {}), **self._given}

    def options(self, observation: CheckOptions) -> CheckOptions:
        given = self._given
        options = {name: given[key] for key, name in _KEYS.items() if given.get(key) is not None}
        if "trace_id" not in options:
            options.update(observation or self._span)
        more = given.get("langfuse_tags")
        tags = [*(self._tags or ()), *(more if isinstance(more, list) else ())]
        options["tags"] = [tag for tag in dict.fromkeys(map(str, tags)) if not _STEP_TAG.match(tag)]
        return cast(CheckOptions, options)
