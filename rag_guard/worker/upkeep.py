"""The chores that every process does now and then, one after another on one thread."""

from __future__ import annotations

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence

from rag_guard._util.logs import Warnings
from rag_guard._util.threads import ForkSafe
from rag_guard.store import Store, audits, causes, ledger, records, rollups, work
from rag_guard.worker.loop import POLL_SECONDS, Repeater

Chore = Callable[[], float]
"""Does one short piece of work, and returns the seconds until the next."""

_SHED_BATCH = 1_000
_NEGLECTED_SECONDS = 600.0
_BETWEEN_BATCHES = 0.2
"""So that requests get their turn at the store."""


class Upkeep(ForkSafe):
    def __init__(self, chores: Mapping[str, Chore]) -> None:
        self._chores = chores
        self.repeater = Repeater("upkeep", self._step)
        self._warn = Warnings()
        super().__init__()

    def _reset(self) -> None:
        self._due = dict.fromkeys(self._chores, 0.0)
        self._asked: deque[tuple[str, threading.Event]] = deque()
        self._awaited: dict[str, list[threading.Event]] = defaultdict(list)

    def ask(self, name: str) -> threading.Event:
        """Make a chore due now. The event is set once it has run."""
        self._asked.append((name, done := threading.Event()))
        self.repeater.wake()
        return done

    def _step(self) -> float:
        while self._asked:
            name, done = self._asked.popleft()
            self._due[name] = min(self._due[name], time.monotonic())
            self._awaited[name].append(done)
        name = min(self._due, key=self._due.__getitem__)
        if (rest := self._due[name] - time.monotonic()) > 0:
            return rest
        rest = POLL_SECONDS
        with self._warn.of_failure(f"Upkeep ({name})"):
            rest = self._chores[name]()
        self._due[name] = time.monotonic() + rest
        for done in self._awaited.pop(name, ()):
            done.set()
        return 0


def tidy(store: Store) -> float:
    store.tidy()
    return POLL_SECONDS


def expire(store: Store) -> float:
    with store.write(shared=True) as connection:
        if records.expire_texts(connection):
            return _BETWEEN_BATCHES
        ledger.expire_cache(connection)
    with store.write() as connection:
        audits.lapse(connection, store.guard)
        rollups.forget_minutes(connection, store.guard)
    return 600


def count(store: Store) -> float:
    """Add new records to the rollups, and work out what stands behind the faulty ones."""
    return 0.02 if rollups.count_batch(store) | causes.derive_batch(store) else 5


def shed(store: Store, limit: int, warn: Warnings) -> float:
    """Keep the answers that wait to be scored within `limit`. Flagged ones always stay."""
    if deleted := work.shed(store, limit, _SHED_BATCH):
        warn(
            "Background scoring is behind, so random samples are being dropped. "
            "Lower sample_rate or add workers; `rag-guard status` counts them."
        )
    return _BETWEEN_BATCHES if deleted == _SHED_BATCH else 30


def watch(
    store: Store, queues: Sequence[work.WorkQueue], takes: work.Takes, *, resident: bool
) -> float:
    """Warn of work that has waited long, and that this process will not do either."""
    warn = Warnings()
    for table, name, ours in work.overdue(store, _NEGLECTED_SECONDS, takes):
        if not ours:
            warn(
                f"Background work ({name}) waits for another application, or for this "
                "one under an earlier name. `rag-guard status` says which."
            )
        elif not any(queue.table is table and queue.name == name for queue in queues):
            warn(
                f"Background work ({name}) waits for a scorer, hook or sink that this "
                "guard lacks. `rag-guard worker --app` loads the application's own."
            )
        elif not resident:
            warn(
                "Background work has waited over ten minutes. "
                "Start `rag-guard worker`, or set worker=True."
            )
    return _NEGLECTED_SECONDS
