"""The judge's cache and daily budget, shared by every process on the store."""

from __future__ import annotations

import hashlib
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa

from rag_guard._util import deadline
from rag_guard._util.logs import Warnings, describe
from rag_guard._util.threads import ForkSafe, Pool
from rag_guard.scorers.judge.ledger import Settle, Usage
from rag_guard.settings import Settings
from rag_guard.store import counters, tables
from rag_guard.store.database import Store, in_order, upsert
from rag_guard.store.tables import cache

T = TypeVar("T")
Amounts = Mapping[str, float]

TOKENS, USD, CALLS, SKIPPED = "judge_tokens", "judge_usd", "judge_calls", "judge_skipped"

_SHARE_OF_DEADLINE = 0.1
_LONGEST_WAIT = 5.0
_ROWS_IN_MEMORY = 5_000


def clear_cache(connection: sa.Connection, guard: str | None) -> int:
    """Delete the cached replies of one guard or all, which quote users' texts. Returns how many."""
    theirs = sa.true() if guard is None else cache.c.key.startswith(_scope(guard))
    return connection.execute(sa.delete(cache).where(in_order(cache, theirs))).rowcount


def expire_cache(connection: sa.Connection) -> None:
    connection.execute(sa.delete(cache).where(in_order(cache, cache.c.expires_at <= time.time())))


def memory_ledger(settings: Settings) -> StoreLedger:
    """A cache and a budget that last as long as the caller keeps them, and leave no file."""
    return StoreLedger(Store("sqlite://", settings.name), settings)


class StoreLedger(ForkSafe):
    """The judge's `Ledger`, over the tables `cache` and `counters`.

    The store is used from other threads, and awaited only briefly. While it fails, this process
    holds the budget by the totals that it last saw and what it has spent since.
    """

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._prices = store, settings.judge_prices
        self._keep_seconds = settings.keep_texts_days * counters.DAY
        limits = {TOKENS: settings.judge_budget_tokens, USD: settings.judge_budget_usd}
        self._limits = {name: limit for name, limit in limits.items() if limit is not None}
        self._readers, self._writer = _BriefCalls(4), _BriefCalls(1, self._flush)
        self._remembered = itertools.count(1)
        self._seen: dict[tuple[int, str], float] = {}
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._unwritten: dict[tuple[int, str], float] = defaultdict(float)

    def _at_exit(self) -> None:
        self._writer.threads.drain(1)

    def recall(self, key: str) -> str | None:
        return self._readers.briefly(self._read, _scope(self._store.guard) + key)

    def remember(self, key: str, value: str) -> None:
        if self._keep_seconds:
            self._writer.briefly(self._write, _scope(self._store.guard) + key, value)

    def reserve(self, estimate: Usage) -> Settle | None:
        day = counters.today()
        if not self._limits:
            return partial(self._settle, day, {})
        cost = self._cost(estimate)

        def undo(granted: bool) -> None:
            if granted:
                self._count(day, {name: -amount for name, amount in cost.items()})

        granted = self._writer.briefly(self._reserve, day, cost, too_late=undo)
        if granted is None:
            with self._lock:
                if granted := self._fits(day, cost):
                    self._count(day, cost)
        if granted:
            return partial(self._settle, day, cost)
        self._count(day, {SKIPPED: 1})
        self._writer.briefly(self._flush)
        return None

    def _settle(self, day: int, reserved: Amounts, used: Usage) -> None:
        rest = {name: cost - reserved.get(name, 0) for name, cost in self._cost(used).items()}
        self._count(day, {**rest, CALLS: 1})
        self._writer.briefly(self._flush)

    def _cost(self, usage: Usage) -> Amounts:
        if self._prices is None:
            return {TOKENS: sum(usage)}
        prices = self._prices.input, self._prices.output, self._prices.embedding or 0
        usd = sum(tokens * price for tokens, price in zip(usage, prices, strict=True)) / 1e6
        return {TOKENS: sum(usage), USD: usd}

    def _count(self, day: int, amounts: Amounts) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._unwritten[day, name] += amount

    def _fits(self, day: int, cost: Amounts) -> bool:
        with self._lock:
            return all(
                self._seen.get((day, name), 0) + self._unwritten.get((day, name), 0) + cost[name]
                <= limit
                for name, limit in self._limits.items()
            )

    def _look(self, connection: sa.Connection, day: int) -> dict[tuple[int, str], float]:
        table = tables.counters
        query = sa.select(table.c.name, table.c.value).where(
            table.c.guard == self._store.guard, table.c.day == day, table.c.name.in_(self._limits)
        )
        return {(day, name): value for name, value in connection.execute(query)}

    def _read(self, key: str) -> str | None:
        now = time.time()
        # A shorter `keep_texts_days` holds for what was cached before, too.
        fresh = cache.c.expires_at > now, cache.c.created_at > now - self._keep_seconds
        with self._store.read() as connection:
            # Reads still work while writes are locked out, when these totals are all we have.
            if self._limits and not self._seen:
                self._seen = self._look(connection, counters.today())
            query = sa.select(cache.c.value).where(cache.c.key == key, *fresh)
            value: str | None = connection.scalar(query)
            return value

    def _write(self, key: str, value: str) -> None:
        now = time.time()
        row = {"value": value, "created_at": now, "expires_at": now + self._keep_seconds}
        with self._store.write(shared=True) as connection:
            insert = upsert(connection, cache).values(key=key, **row)
            connection.execute(insert.on_conflict_do_update(index_elements=[cache.c.key], set_=row))
            # No worker tidies a store in memory.
            if self._store.backend.in_memory and not next(self._remembered) % 100:
                oldest = sa.select(cache.c.key).order_by(cache.c.expires_at.desc())
                too_many = cache.c.key.in_(oldest.offset(_ROWS_IN_MEMORY))
                connection.execute(sa.delete(cache).where(too_many))

    def _reserve(self, day: int, cost: Amounts) -> bool:
        self._flush()
        with self._store.write(shared=True) as connection:
            # Adding first locks the rows, so that no other process decides on the same totals.
            self._add(connection, {(day, name): amount for name, amount in cost.items()})
            totals = self._look(connection, day)
            granted = all(totals.get((day, name), 0) <= most for name, most in self._limits.items())
            if not granted:
                connection.rollback()
                totals = {row: total - cost[row[1]] for row, total in totals.items()}
        self._seen = totals
        return granted

    def _flush(self) -> None:
        with self._lock:
            due = dict(self._unwritten)
        if not due:
            return
        with self._store.write(shared=True) as connection:
            self._add(connection, due)
            seen = self._look(connection, counters.today()) if self._limits else {}
        with self._lock:
            self._seen = seen
            for row, amount in due.items():
                self._unwritten[row] -= amount
                if not self._unwritten[row]:
                    del self._unwritten[row]

    def _add(self, connection: sa.Connection, amounts: Mapping[tuple[int, str], float]) -> None:
        for (day, name), amount in sorted(amounts.items()):
            counters.add(connection, self._store.guard, name, amount, day)


class _BriefCalls(ForkSafe):
    """Threads that use the store, for callers who cannot wait long.

    While the store is stuck on one call, others are dropped. `catch_up` runs afterwards.
    """

    def __init__(self, size: int, catch_up: Callable[[], None] = lambda: None) -> None:
        self.threads = Pool("ledger", size)
        self._catch_up = catch_up
        self._warn = Warnings()
        super().__init__()

    def _reset(self) -> None:
        self._overdue: dict[Future[Any], float] = {}

    def briefly(
        self, function: Callable[..., T], *args: Any, too_late: Callable[[T], None] | None = None
    ) -> T | None:
        """The result, or `None` if the store fails or is slow. A late one goes to `too_late`."""
        now = time.monotonic()
        wait = min(deadline.time_left() * _SHARE_OF_DEADLINE, _LONGEST_WAIT)
        if any(now - since > wait for since in self._overdue.copy().values()):
            return None
        future = self.threads.submit(function, *args)
        try:
            return future.result(wait)
        except TimeoutError:
            self._overdue[future] = now
            future.add_done_callback(partial(self._ended_late, too_late))
        except Exception as error:
            self._warn(f"The judge works without its cache and shared budget: {describe(error)}")
        return None

    def _ended_late(self, too_late: Callable[[T], None] | None, future: Future[T]) -> None:
        if too_late and not future.exception():
            too_late(future.result())
        self._overdue.pop(future, None)
        if not self._overdue:
            self.threads.submit(self._catch_up)


def _scope(guard: str) -> str:
    return hashlib.sha256(guard.encode()).hexdigest()[:12] + "/"
