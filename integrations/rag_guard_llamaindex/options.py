"""What the application tells the guard: once for all requests, or for one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Unpack

from rag_guard import CheckOptions, Guard
from rag_guard.integration import WarnOnce, current_trace

logger = logging.getLogger("rag_guard.llamaindex")

FindContexts = Callable[[Any], Any]
"""Takes the engine's response, and returns `contexts` as `Guard.check` takes them."""

_requested: ContextVar[Mapping[str, Any] | None] = ContextVar("rag_guard_options", default=None)


@contextmanager
def check_options(**options: Unpack[CheckOptions]) -> Iterator[None]:
    """Give `id`, `user_id`, `tags` or any option of `Guard.check` to the requests in the block.

    It holds for this thread or task, and reaches an engine that another engine or an agent calls.
    """
    token = _requested.set(_merged(_requested.get() or {}, _known(options)))
    try:
        yield
    finally:
        _requested.reset(token)


class EngineSetup:
    """A guard, and how one wrapper or handler is to call it."""

    def __init__(
        self, guard: Guard, contexts: FindContexts | None, options: Mapping[str, Any]
    ) -> None:
        if not isinstance(guard, Guard):
            raise TypeError(f"guard must be a Guard, not a {type(guard).__name__}")
        if contexts is not None and not callable(contexts):
            raise TypeError("contexts must be a function that takes the response")
        self.guard, self.contexts, self._options = guard, contexts, _known(options)
        self.warn_once = WarnOnce(logger)

    def options(self) -> dict[str, Any]:
        """Those of the request that is being made here and now."""
        options = _merged(self._options, _requested.get() or {})
        return options if options.get("trace_id") else {**options, **current_trace()}


def _known(options: Mapping[str, Any]) -> Mapping[str, Any]:
    if unknown := options.keys() - CheckOptions.__optional_keys__:
        raise TypeError(f"unexpected argument: {', '.join(sorted(unknown))}")
    return options


def _merged(general: Mapping[str, Any], particular: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**general, **{name: v for name, v in particular.items() if v is not None}}
    both = [options.get("tags") or () for options in (general, particular)]
    tags = (tag for tags in both for tag in ([tags] if isinstance(tags, str) else tags))
    merged["tags"] = tuple(dict.fromkeys(tags))
    merged["metadata"] = {**(general.get("metadata") or {}), **(particular.get("metadata") or {})}
    return merged
