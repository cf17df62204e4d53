"""The one way from a check's result to a committed record.

A thread commits for the caller, who waits for it only briefly. So a store that hangs cannot hold
a request, nor can the user's `redact` or `always_score` beyond the deadline. The record is then
written later.

`save` builds the entry, on a thread of its own if it calls those hooks, and puts it in a buffer.
The writing thread, in `_run`, commits batches from there.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TypeVar

from rag_guard._util.logs import Warnings, describe, log
from rag_guard._util.threads import IDLE_SECONDS, FairSemaphore, ForkSafe, Pool, spawn
from rag_guard.errors import StoreError
from rag_guard.store.database import RejectedError, Store
from rag_guard.store.entry import EntryBuilder, RecordEntry, commit, commit_once
from rag_guard.types.record import Result
from rag_guard.types.verdict import Action, Verdict

T = TypeVar("T")

WAIT_SECONDS = 0.25
HOOK_SECONDS = 30.0
"""After this, a record does without the hook that has not returned."""
BUFFER_BYTES = 64_000_000

_BATCH = 100
_TURN_SECONDS = 0.04
_RETRY_SECONDS = 0.5
_EXIT_SECONDS = 2.0
_HUNG_SECONDS = 20.0


@dataclass(eq=False)
class _Waiting:
    """A result on its way to the store."""

    result: Result
    since: float = field(default_factory=time.monotonic)
    entry: RecordEntry = field(init=False)
    size: int = 0
    tried: threading.Event = field(default_factory=threading.Event)
    stored_as: str | None = None


class RecordWriter(ForkSafe):
    """A bounded buffer in front of the store. Entries that wait together commit together."""

    def __init__(
        self,
        store: Store,
        builder: EntryBuilder,
        semaphore: FairSemaphore,
        on_commit: Callable[[RecordEntry], None] = lambda entry: None,
    ) -> None:
        self._store, self._builder, self._settings = store, builder, builder.settings
        self._semaphore, self._on_commit = semaphore, on_commit
        self._hooks = Pool("record", 256)
        self._warn = Warnings()
        super().__init__()

    def _reset(self) -> None:
        # A forked child starts empty: the parent writes what it had buffered.
        self._changed = threading.Condition()
        self._with_hooks: dict[_Waiting, Future[None]] = {}
        self._doubtful: deque[_Waiting] = deque()
        self._passed: deque[_Waiting] = deque()
        self._bytes = self._unwritten = self._lost = 0
        self._settled = 0
        """How many entries have ever been written or lost, which shows `finish` any progress."""
        self._batch = _BATCH
        self._running = self._failing = False
        self._news = False
        """Whether an entry or a `drain` has come since the last failure, so it is worth a retry."""
        self._linger = IDLE_SECONDS
        """How long the idle thread stays."""
        self._writing_since: float | None = None

    def save(self, result: Result, timeout: float | None = None) -> Verdict:
        """The result's verdict, which says whether the record was committed in time.

        `timeout` is for commands, which would rather wait than leave the record in memory.
        """
        if not self._settings.store:
            return result.verdict
        waiting = _Waiting(result)
        try:
            self._add_and_wait(waiting, self._timeout() if timeout is None else timeout)
        except Exception as error:
            self._warn(f"An answer was checked but could not be recorded ({describe(error)}).")
        if waiting.stored_as is None:
            return result.verdict
        return result.verdict.model_copy(update={"id": waiting.stored_as, "stored": True})

    def drain(self, timeout: float) -> bool:
        """Wait until nothing is left to write."""
        with self._changed:
            self._news = bool(self._unwritten)
            self._changed.notify_all()
            return self._changed.wait_for(lambda: not self._unwritten, timeout)

    def finish(self, grace: float) -> bool:
        """Wait for what waits now, as long as the store works. One that fails gets `grace`."""
        with self._changed:
            self._changed.wait_for(lambda: not self._with_hooks, grace)
            self._give_up_on_hooks(started_before=math.inf)
            goal = self._settled + self._unwritten
            while (before := self._settled) < goal:
                self.drain(grace)
                since = None if self._failing else self._writing_since
                under_way = since is not None and time.monotonic() - since < _HUNG_SECONDS
                if self._settled == before and not under_way:
                    return False
            return True

    def close(self) -> None:
        """Let the thread end as soon as all is written."""
        self._hooks.close()
        with self._changed:
            self._linger = 0
            self._changed.notify_all()

    def _at_exit(self) -> None:
        if not self.finish(_EXIT_SECONDS):
            log.error("%d records were lost: the store failed until the exit.", self._unwritten)

    def _timeout(self) -> float:
        """How long to wait for a commit. Once the store is stuck, that would only slow callers."""
        since = self._writing_since
        return WAIT_SECONDS if since is None or time.monotonic() - since < WAIT_SECONDS else 0

    def _add_and_wait(self, waiting: _Waiting, timeout: float) -> None:
        settings, ends_at = self._settings, waiting.since + timeout
        if settings.redact or settings.always_score:
            # They get what the check left of its deadline, and then go on unawaited.
            left = max(settings.deadline - (waiting.result.record.check_ms or 0) / 1000, 0)
            with self._changed:
                oldest = next(iter(self._with_hooks), waiting)
                stuck = waiting.since - oldest.since > settings.deadline
                ends_at += 0 if stuck else left
                self._with_hooks[waiting] = built = self._hooks.submit(self._run_hooks, waiting)
                self._count_in()
            if not wait([built], ends_at - time.monotonic()).done:
                self._warn("redact or always_score missed the deadline; records are stored later.")
                return
            ends_at = min(ends_at, time.monotonic() + timeout)
        else:
            entry = self._builder.build(waiting.result)
            with self._changed:
                self._count_in()
                self._enqueue(waiting, entry)
        # Holding a place among the checks leaves the interpreter to the writing thread. Only for
        # the start of the wait, or a slow store would keep other checks from their turns.
        with self._semaphore.held():
            tried = waiting.tried.wait(min(_TURN_SECONDS, ends_at - time.monotonic()))
        if not (tried or waiting.tried.wait(ends_at - time.monotonic())):
            self._warn("The store is slow; records wait in memory. Answers are still checked.")

    def _count_in(self) -> None:
        if not self._running:
            spawn("writer", self._run)
            self._running = True
        self._unwritten += 1
        self._changed.notify_all()

    def _enqueue(self, waiting: _Waiting, entry: RecordEntry) -> None:
        waiting.entry, waiting.size = entry, entry.size
        self._line_of(waiting).append(waiting)
        self._bytes += waiting.size
        self._shed()
        self._news = True
        self._changed.notify_all()

    def _run_hooks(self, waiting: _Waiting, *, hooks_hang: bool = False) -> None:
        try:
            entry: RecordEntry | BaseException = self._builder.build(
                waiting.result, hooks_hang=hooks_hang
            )
        except BaseException as error:
            entry = error
        with self._changed:
            if call := self._with_hooks.pop(waiting, None):  # Or it went on without them.
                call.cancel()
                if isinstance(entry, RecordEntry):
                    self._enqueue(waiting, entry)
                else:
                    self._lose(waiting, describe(entry))
                    self._changed.notify_all()

    def _give_up_on_hooks(self, started_before: float) -> None:
        for waiting in [*takewhile(lambda each: each.since < started_before, self._with_hooks)]:
            self._run_hooks(waiting, hooks_hang=True)

    def _line_of(self, waiting: _Waiting) -> deque[_Waiting]:
        return self._passed if waiting.entry.record.action == Action.PASS else self._doubtful

    def _shed(self) -> None:
        """Keep to the bound, giving up passed answers before any that need a review."""
        while self._bytes > BUFFER_BYTES and (line := self._passed or self._doubtful):
            self._lose(line.popleft(), "the buffer in front of the store is full")

    def _lose(self, waiting: _Waiting, cause: str) -> None:
        with self._changed:
            self._lost += 1
            self._done(waiting)
        self._warn(f"Records are being lost: {cause}. `rag-guard status` counts them.")

    def _done(self, waiting: _Waiting) -> None:
        self._bytes -= waiting.size
        self._unwritten -= 1
        self._settled += 1
        waiting.tried.set()

    def _run(self) -> None:
        while batch := self._next_batch():
            try:
                self._commit(batch)
                self._batch, self._failing = min(2 * self._batch, _BATCH), False
            except StoreError as error:
                # The same batch might fail for ever, as on a nearly full disk or at a time limit.
                self._batch, self._failing = 1, True
                self._warn(f"Records wait in memory, because {error}. Answers are still checked.")
                self._put_back(batch)

    def _next_batch(self) -> deque[_Waiting]:
        batch: deque[_Waiting] = deque()
        with self._changed:
            self._writing_since = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._unwritten or not self._linger, self._linger)
            while self._with_hooks:
                self._give_up_on_hooks(started_before=time.monotonic() - HOOK_SECONDS)
                if self._doubtful or self._passed:
                    break
                self._changed.wait(_RETRY_SECONDS)
            while len(batch) < self._batch and (line := self._doubtful or self._passed):
                batch.append(line.popleft())
            self._running, self._news = bool(batch), False
            self._writing_since = time.monotonic() if batch else None
        return batch

    def _put_back(self, batch: deque[_Waiting]) -> None:
        with self._changed:
            self._writing_since = None
            for waiting in reversed(batch):
                self._line_of(waiting).appendleft(waiting)
            for line in (self._doubtful, self._passed):
                for waiting in reversed(line):
                    if waiting.tried.is_set():
                        break
                    waiting.tried.set()
            # A new entry tries again at once, so that it is stored if the store is back.
            self._news = False
            self._changed.wait_for(lambda: self._news, _RETRY_SECONDS)

    def _commit(self, batch: deque[_Waiting]) -> None:
        """Write `batch`. If the store fails, what remains in `batch` was not written."""
        # An audit needs the store to itself, so it does not hold that for a whole batch.
        lost, together = self._lost, [waiting for waiting in batch if not waiting.entry.audit]
        entries = [waiting.entry for waiting in together]
        if (entries or lost) and not isinstance(self._try(commit, entries, lost), Exception):
            with self._changed:
                self._lost -= lost
            for waiting in together:
                batch.remove(waiting)
                self._stored(waiting, waiting.entry.record.id)
        # A taken id or a value that the database rejects must not take the others with it.
        while batch:
            result = self._try(commit_once, batch[0].entry)
            if isinstance(result, Exception):
                self._lose(batch.popleft(), describe(result))
            else:
                self._stored(batch.popleft(), result)

    def _try(self, write: Callable[..., T], *args: object) -> T | Exception:
        """The result, or why the data was rejected. Raises if the store is at fault."""
        try:
            return write(self._store, *args)
        except Exception as error:
            if isinstance(error, StoreError) and not isinstance(error, RejectedError):
                raise
            return error

    def _stored(self, waiting: _Waiting, id: str) -> None:
        self._on_commit(waiting.entry)
        with self._changed:
            waiting.stored_as = id
            self._done(waiting)
