"""Gets each check's record to the writer, without letting the user's hooks hold the request."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from rag_guard._util.logs import Warnings, describe
from rag_guard._util.threads import ForkSafe, Pool
from rag_guard.check.request import Request
from rag_guard.settings import Settings
from rag_guard.store.entry import Entry
from rag_guard.store.recorder import Recorder
from rag_guard.store.writer import Writer
from rag_guard.types.record import Decision
from rag_guard.types.verdict import Verdict

HOOK_SECONDS = 30.0
"""After this, a record does without the hook that has not returned."""
_CLOSE_SECONDS = 2.0


class Saver(ForkSafe):
    """`redact` and `always_score` get what is left of the deadline, and then go on unawaited."""

    def __init__(self, settings: Settings, recorder: Recorder, writer: Writer) -> None:
        self._settings, self._recorder, self._writer = settings, recorder, writer
        self._hooks, self._late = Pool("record", 256), Pool("late-record", 1)
        self._warn = Warnings()
        super().__init__()

    def _reset(self) -> None:
        self._give_up: Future[Entry] = Future()

    def save(
        self, request: Request, verdict: Verdict, decisions: list[Decision], check_ms: float
    ) -> str | None:
        """The record's id, if it was committed in time."""
        make = partial(self._recorder.entry, request, verdict, decisions, check_ms)
        if not (self._settings.redact or self._settings.always_score):
            return self._writer.write(make())
        left = max(self._settings.deadline - check_ms / 1000, 0)
        # They may also use up the wait for the store, so that a late check is still stored.
        ends_at = time.monotonic() + left + self._writer.patience
        made = self._hooks.submit(make)
        if wait([made], ends_at - time.monotonic()).done:
            return self._writer.write(made.result(), ends_at - time.monotonic())
        self._warn("redact or always_score missed the deadline; records are stored later.")
        self._late.submit(self._save_late, made, make, time.monotonic() + HOOK_SECONDS)
        return None

    def drain(self, timeout: float) -> bool:
        """Wait until every record is with the writer."""
        return self._late.drain(timeout)

    def close(self) -> None:
        """Give the hooks a moment, and then store what waits without them."""
        if not self.drain(_CLOSE_SECONDS) and not self._give_up.done():
            self._give_up.set_exception(TimeoutError())
            self.drain(_CLOSE_SECONDS)
        self._hooks.close()
        self._late.close()

    def _at_exit(self) -> None:
        self.close()

    def _save_late(self, made: Future[Entry], make: Callable[..., Entry], ends_at: float) -> None:
        wait([made, self._give_up], ends_at - time.monotonic(), FIRST_COMPLETED)
        made.cancel()
        try:
            finished = made.done() and not made.cancelled()
            self._writer.add(made.result() if finished else make(hooks_hang=True))
        except Exception as error:
            self._warn(f"An answer was checked but could not be recorded ({describe(error)}).")
