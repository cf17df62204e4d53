"""Keeps our own faults out of the user's chain, and the user's texts out of the log."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("rag_guard.langchain")


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log.warning("%s", message)


def contained(function: Callable[P, T]) -> Callable[P, T | None]:
    """For bookkeeping that no request should fail over."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            warn_once(f"{function.__qualname__} failed ({type(error).__name__}) and was skipped.")
            return None

    return call
