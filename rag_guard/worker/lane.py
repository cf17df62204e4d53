"""A thread that repeats one kind of work, so that no kind can hold up another."""

from __future__ import annotations

import threading
from collections.abc import Callable

from rag_guard._util.logs import Warnings, describe
from rag_guard._util.threads import ForkSafe, spawn

_AFTER_FAILURE_SECONDS = 5.0


class Lane(ForkSafe):
    """Calls `step` until stopped. `step` returns the seconds to rest, which `wake` cuts short."""

    def __init__(self, name: str, step: Callable[[], float], threads: int = 1) -> None:
        self.name, self._step, self._size = name, step, threads
        self.stopped = False
        self._warn = Warnings()
        super().__init__()

    def _reset(self) -> None:
        self._woken = threading.Condition()
        self._calls = 0
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        if not self._threads:
            with self._woken:
                while len(self._threads) < self._size and not self.stopped:
                    self._threads.append(spawn(self.name, self._run))

    def wake(self) -> None:
        with self._woken:
            self._calls += 1
            self._woken.notify_all()

    def join(self, timeout: float) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(timeout / self._size)

    def _run(self) -> None:
        while not self.stopped:
            self._step_and_rest()

    def _step_and_rest(self) -> None:
        calls = self._calls
        try:
            rest = self._step()
        except BaseException as error:  # Users' code may even call `sys.exit`.
            self._warn(f"Background work ({self.name}) waits: {describe(error)}")
            # Deaf to `wake`, or every request would repeat the failure.
            with self._woken:
                self._woken.wait_for(lambda: self.stopped, _AFTER_FAILURE_SECONDS)
        else:
            with self._woken:
                self._woken.wait_for(lambda: self.stopped or self._calls != calls, rest)
