"""The loop for all durable work: take due rows, run a handler, then finish, retry or give up."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from rag_guard._util.logs import Warnings, describe
from rag_guard._util.threads import ForkSafe, Pool, spawn
from rag_guard.errors import StoreError
from rag_guard.store import Connection
from rag_guard.store.work import DIED, WorkQueue, WorkRow

POLL_SECONDS = 2.0
FIRST_PAUSE = 5.0
_LONGEST_RETRY_AFTER = 3_600.0


def backoff(failures: int, longest: float, retry_after: float | None = None) -> float:
    """The pause after so many failures in a row: 5 s, 30 s, 3 min, and so on up to `longest`.

    It is longer if the receiver asked for that.
    """
    ours = min(FIRST_PAUSE * 6.0 ** min(failures - 1, 10), longest) if failures else 0
    return max(ours, min(retry_after or 0, _LONGEST_RETRY_AFTER))


class Attempt(NamedTuple):
    """What came of one row."""

    status: Literal["done", "retry", "dead"] = "done"
    error: str = ""
    retry_after: float | None = None
    save: Callable[[Connection, int], object] | None = None
    """Writes the result of so many rows, in the transaction that ends them, so never twice."""

    @classmethod
    def of_error(cls, error: BaseException) -> Attempt:
        asked = getattr(error, "retry_after", None)
        return cls("retry", describe(error), asked if isinstance(asked, int | float) else None)


class Handler:
    """What is particular to one kind of work."""

    queue: WorkQueue
    title: str
    """Its name in the log."""
    timeout: float
    batch = 1
    threads = 1
    rest = POLL_SECONDS
    """Between batches that are not full."""
    attempts: int | None = None
    """Before a row becomes a dead letter. `None` never gives up."""
    keep_seconds = 0.0
    """A younger row is not given up, whatever its attempts."""
    longest_pause = 900.0
    one_receiver = False
    """All rows go to one service. It gets one call at a time, and is left alone while it fails."""

    def prepare(self) -> bool:
        """Whether rows are due. Set-up belongs here, where a failure costs no row an attempt."""
        return self.queue.any_due()

    def run(self, rows: Sequence[WorkRow]) -> Sequence[Attempt]:
        """One attempt for each row. If it raises or is late, all are retried."""
        raise NotImplementedError


class LeaseLoop:
    """Works on one handler's queue, on threads of its own, so that no kind holds up another."""

    def __init__(
        self,
        handler: Handler,
        on_duty: Callable[[], bool] = lambda: True,
        after_batch: Callable[[], None] = lambda: None,
    ) -> None:
        self.handler, self.queue = handler, handler.queue
        self._on_duty, self._after_batch = on_duty, after_batch
        self.repeater = Repeater(self.queue.name, self._step, handler.threads)
        self.calls = Pool(f"{self.queue.name}-call", 1 if handler.one_receiver else 64)
        self._batch = handler.batch
        self._failures = 0
        self._paused_until = self._asked_until = 0.0
        self._warn = Warnings()

    def hurry(self) -> None:
        """For a flush. It ends our own pause, but not one that the receiver asked for."""
        self._paused_until = 0
        self.repeater.wake()

    def run(self, only: int | None = None) -> bool:
        """Work on one batch, or on the row `only`. True if the next batch may follow at once."""
        size = self._batch
        with self.queue.take(size, only) as rows:
            if not rows:
                return False
            attempts = self._attempt(rows)
            self._settle(rows, attempts)
        self._after_batch()
        failed = [attempt for attempt in attempts if attempt.status == "retry"]
        if not (self.handler.one_receiver and failed):
            self._failures = 0
            return len(rows) == size
        self._failures = self._failures + 1 if len(failed) == len(rows) else 0
        if self._batch < len(
            rows
        ):  # Until the batch is as small as it gets, one row may be to blame.
            self._failures = 1
        self._pause(max(attempt.retry_after or 0 for attempt in failed))
        return False

    def _step(self) -> float:
        """Returns the seconds to rest."""
        if not self._on_duty():
            return POLL_SECONDS
        if not self._pause_left() and self._prepare() and not self.repeater.stopped and self.run():
            return 0
        return self._pause_left() or self.handler.rest

    def _prepare(self) -> bool:
        try:
            due = self.handler.prepare()
        except StoreError:
            raise
        except BaseException as error:  # Users' code may even call `sys.exit`.
            attempt = Attempt.of_error(error)
            self._warn(f"{self.handler.title} failed, and will be tried again: {attempt.error}")
            self._failures += 1
            self._pause(attempt.retry_after)
            return False
        if not due:
            self._failures = 0
        return due

    def _attempt(self, rows: Sequence[WorkRow]) -> Sequence[Attempt]:
        # Or a row that kills its worker would do so for ever.
        if all(row.error == DIED and self._is_spent(row, row.attempts - 1) for row in rows):
            return [Attempt("dead", DIED)] * len(rows)
        try:
            attempts = self.calls.run(self.handler.timeout, self.handler.run, rows)
        except BaseException as error:
            # Smaller batches let the others past a row that the handler chokes on.
            self._batch = max(len(rows) // 2, 1)
            return [Attempt.of_error(error)] * len(rows)
        self._batch = min(2 * self._batch, self.handler.batch)
        return attempts

    def _settle(self, rows: Sequence[WorkRow], attempts: Sequence[Attempt]) -> None:
        handler, queue = self.handler, self.queue
        # A row that was only skipped has nothing to save, and says nothing about the receiver.
        works = any(attempt.status == "done" and attempt.save for attempt in attempts)
        alike = defaultdict(list)
        for row, attempt in zip(rows, attempts, strict=True):
            failures = row.attempts
            if handler.one_receiver:
                # While it is down, the loop pauses. Once it works, a row that still fails does.
                failures = row.attempts - 1 if works else 0
            pause = None
            if attempt.status == "retry" and not self._is_spent(row, row.attempts):
                pause = backoff(failures, handler.longest_pause, attempt.retry_after)
            alike[attempt, pause].append(row)
        with queue.settling(rows) as connection:
            for (attempt, pause), group in alike.items():
                if pause is not None:
                    self._warn(f"{handler.title} failed, and will be tried again: {attempt.error}")
                    queue.retry(connection, group, attempt.error, pause)
                    continue
                if attempt.status == "done":
                    ended = queue.finish(connection, group)
                else:
                    self._warn(f"{handler.title} failed, and was given up: {attempt.error}")
                    ended = queue.give_up(connection, group, attempt.error)
                if ended and attempt.save:
                    attempt.save(connection, ended)

    def _is_spent(self, row: WorkRow, failures: int) -> bool:
        allowed, keep = self.handler.attempts, self.handler.keep_seconds
        young = keep and time.time() - row.created_at < keep
        return allowed is not None and failures >= allowed and not young

    def _pause(self, retry_after: float | None) -> None:
        now, longest = time.monotonic(), self.handler.longest_pause
        self._paused_until = now + backoff(self._failures, longest)
        self._asked_until = now + backoff(0, longest, retry_after)

    def _pause_left(self) -> float:
        return max(max(self._paused_until, self._asked_until) - time.monotonic(), 0)


class Repeater(ForkSafe):
    """Threads that call `step` until stopped. It returns the seconds to rest, unless woken."""

    def __init__(self, name: str, step: Callable[[], float], threads: int = 1) -> None:
        self._name, self._step, self._size = name, step, threads
        self.stopped = False
        self._warn = Warnings()
        super().__init__()

    def _reset(self) -> None:
        self._woken = threading.Condition()
        self._calls = 0
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        with self._woken:
            while len(self._threads) < self._size and not self.stopped:
                self._threads.append(spawn(self._name, self._run))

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
        except Exception as error:
            self._warn(f"Background work ({self._name}) waits: {describe(error)}")
            # Deaf to `wake`, or every request would repeat the failure.
            with self._woken:
                self._woken.wait_for(lambda: self.stopped, POLL_SECONDS)
        else:
            with self._woken:
                self._woken.wait_for(lambda: self.stopped or self._calls != calls, rest)
