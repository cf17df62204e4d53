"""The time left for the current check, which scorers read to stop work that nobody awaits."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ends_at: ContextVar[float] = ContextVar("rag_guard_deadline", default=math.inf)


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Give the block this long."""
    token = _ends_at.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _ends_at.reset(token)


def time_left() -> float:
    """Seconds until the deadline; infinite when there is none."""
    return _ends_at.get() - time.monotonic()


def stop_if_late() -> None:
    """Raise `TimeoutError` once the deadline has passed."""
    if time_left() <= 0:
        raise TimeoutError("the check ran past its deadline")
