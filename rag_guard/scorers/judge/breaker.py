"""Stops calling an endpoint that keeps failing, and finds out when it is back."""

from __future__ import annotations

import threading
import time

from rag_guard._util.threads import ForkSafe

FAILURES = 5
PAUSE_SECONDS = 20.0
_LONGEST_PAUSE = 300.0


class Breaker(ForkSafe):
    """Opens after `FAILURES` failures in a row. Then one call per pause is let through."""

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._failures = 0
        self._open_until: float | None = None

    def allows(self) -> bool:
        with self._lock:
            if self._open_until is None:
                return True
            if time.monotonic() < self._open_until:
                return False
            self._open_until = time.monotonic() + PAUSE_SECONDS
            return True

    def answered(self) -> None:
        with self._lock:
            self._failures, self._open_until = 0, None

    def failed(self, retry_after: float | None = None) -> None:
        """Count a failure. An endpoint that names a pause gets it at once."""
        with self._lock:
            self._failures += 1
            if retry_after:
                self._open_until = time.monotonic() + min(retry_after, _LONGEST_PAUSE)
            elif self._failures >= FAILURES:
                self._open_until = time.monotonic() + PAUSE_SECONDS
