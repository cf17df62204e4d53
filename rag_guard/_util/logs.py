"""Logging that never quotes users' texts and never floods."""

from __future__ import annotations

import logging
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rag_guard.errors import GuardError

log = logging.getLogger("rag_guard")

_QUIET_SECONDS = 60


def describe(error: BaseException) -> str:
    """Name an error and its place. Only our own messages are known to be free of users' text."""
    if isinstance(error, GuardError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}"


class Warnings:
    """Logs each distinct warning at most once a minute."""

    def __init__(self) -> None:
        self._last: dict[str, float] = {}

    def __call__(self, message: str) -> None:
        now = time.monotonic()
        if message not in self._last or now - self._last[message] > _QUIET_SECONDS:
            if len(self._last) > 100:
                self._last.clear()
            self._last[message] = now
            log.warning("%s", message)

    @contextmanager
    def of_failure(self, what: str) -> Iterator[None]:
        """Turn an error of the block into a warning."""
        try:
            yield
        except Exception as error:
            self(f"{what} failed ({describe(error)}).")
