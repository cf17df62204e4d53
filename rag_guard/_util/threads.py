"""Threads that neither hold up an exit nor break in a forked child."""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

from rag_guard.errors import InputError

T = TypeVar("T")
Item = TypeVar("Item")

IDLE_SECONDS = 10.0
REMOTE_WORKERS = 8
"""The rows of a file that wait for a remote scorer at once."""


class ForkSafe:
    """An object whose threads and locks, made by `_reset`, are made anew in a forked child."""

    def __init__(self) -> None:
        self._reset()
        _FORK_SAFE[self] = None

    def _reset(self) -> None:
        raise NotImplementedError

    def _before_fork(self) -> None:
        """Let go of what must not be inherited."""

    def _after_fork(self) -> None:
        """In the parent, undo `_before_fork`."""

    def _at_exit(self) -> None:
        """Save what can be saved, promptly."""


_FORK_SAFE: weakref.WeakKeyDictionary[ForkSafe, None] = weakref.WeakKeyDictionary()


def _tell_all(method: str) -> None:
    # The newest first: they use the older ones, as a check uses the writer, and that the store.
    for reference in reversed(_FORK_SAFE.keyrefs()):
        if (each := reference()) is not None:
            getattr(each, method)()


def _unlock_properties() -> None:
    """Before Python 3.12, each `cached_property` has one lock for all instances and threads."""
    ours = [module for name, module in sys.modules.items() if name.startswith("rag_guard")]
    members = (member for module in filter(None, ours) for member in vars(module).values())
    for kind in (member for member in members if issubclass(type(member), type)):
        for attribute in vars(kind).values():
            if type(attribute) is cached_property:
                vars(attribute)["lock"] = threading.RLock()


atexit.register(_tell_all, "_at_exit")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=partial(_tell_all, "_before_fork"),
        after_in_parent=partial(_tell_all, "_after_fork"),
        after_in_child=partial(_tell_all, "_reset"),
    )
    if sys.version_info < (3, 12):
        os.register_at_fork(after_in_child=_unlock_properties)


class Lock(ForkSafe):
    """A lock that is free in a forked child, where no thread would ever release it."""

    def _reset(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def spawn(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"rag-guard-{name}", daemon=True)
    thread.start()
    return thread


class FairSemaphore(ForkSafe):
    """Lets `size` threads in at a time, in order. `Semaphore` lets newcomers jump the line.

    If the line stands still for `stall_seconds`, the first in it goes in regardless, and the line
    moves on behind that one. All at once, they would all be late.
    """

    def __init__(self, size: float, stall_seconds: float) -> None:
        self._size, self._stall_seconds = size, stall_seconds
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._line: deque[threading.Event] = deque()
        self._inside, self._moved_at = 0, 0.0
        self._extra = 0
        """The places that stalls have added, until the line is empty."""

    @contextmanager
    def turn(self, timeout: float) -> Iterator[None]:
        """Wait in line, or raise `TimeoutError`."""
        called = None
        with self._lock:
            if self._inside < self._size:
                self._inside, self._moved_at = self._inside + 1, time.monotonic()
            else:
                self._line.append(called := threading.Event())
        try:
            if called:
                self._wait(called, time.monotonic() + timeout)
            yield
        finally:
            self._leave(called)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Take up a place at once, even if none is free."""
        with self._lock:
            self._inside += 1
        try:
            yield
        finally:
            self._leave(None)

    def _wait(self, called: threading.Event, give_up: float) -> None:
        while not called.wait(
            min(self._moved_at + self._stall_seconds, give_up) - time.monotonic()
        ):
            with self._lock:
                if self._line and time.monotonic() >= self._moved_at + self._stall_seconds:
                    self._inside, self._extra = self._inside + 1, self._extra + 1
                    self._call_next()
            if not called.is_set() and time.monotonic() >= give_up:
                raise TimeoutError("too many checks wait for their turn")

    def _leave(self, called: threading.Event | None) -> None:
        with self._lock:
            if called and not called.is_set():
                self._line.remove(called)
            elif self._line and self._inside <= self._size + self._extra:
                self._call_next()
            else:
                self._inside -= 1
                self._extra = self._extra if self._line else 0

    def _call_next(self) -> None:
        self._moved_at = time.monotonic()
        self._line.popleft().set()


_serving = threading.local()


class Pool(ForkSafe):
    """Runs calls on up to `size` threads, which start on demand and end when idle.

    `ThreadPoolExecutor` would make the interpreter wait at exit for a scorer that hangs.
    """

    def __init__(self, name: str, size: int, grace: float = 0) -> None:
        """`grace` is how long an exit waits for unfinished calls."""
        self._name, self._size, self._grace = name, size, grace
        super().__init__()

    def _reset(self) -> None:
        lock = threading.Lock()
        self._work, self._done = threading.Condition(lock), threading.Condition(lock)
        self._calls: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads = self._unfinished = self._lent = 0
        self._linger = IDLE_SECONDS

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """Call `function` on a thread of the pool, with the caller's context variables."""
        future: Future[T] = Future()
        with self._work:
            # If every thread hangs, nobody else clears away the calls that were given up.
            while self._calls and self._calls[0][0].cancelled():
                self._calls.popleft()
                self._unfinished -= 1
            self._grow(self._unfinished + 1)
            self._calls.append((future, partial(contextvars.copy_context().run, function, *args)))
            self._unfinished += 1
            self._work.notify()
        return future

    def run(self, timeout: float, function: Callable[..., T], *args: Any) -> T:
        """Wait for `function`, or raise `TimeoutError`, after which it no longer starts."""
        future = self.submit(function, *args)
        try:
            return future.result(timeout)
        finally:
            future.cancel()

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Await `function`, which runs to its end even if the awaiting task is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self.submit(function, *args)))

    def drain(self, timeout: float) -> bool:
        with self._done:
            return self._done.wait_for(lambda: not self._unfinished, timeout)

    def close(self) -> None:
        """Let each thread end as soon as it has nothing to do."""
        with self._work:
            self._linger = 0
            self._work.notify_all()

    def _at_exit(self) -> None:
        self.drain(self._grace)

    @staticmethod
    @contextmanager
    def lending() -> Iterator[None]:
        """For a wait without a limit. If this thread is a pool's, that pool may start another."""
        pool: Pool | None = getattr(_serving, "pool", None)
        if pool:
            pool._lend(1)
        try:
            yield
        finally:
            if pool:
                pool._lend(-1)

    def _lend(self, count: int) -> None:
        with self._work:
            self._lent += count
            self._grow(self._unfinished)

    def _grow(self, calls: int) -> None:
        if self._threads < min(calls, self._size + self._lent):
            spawn(self._name, self._serve)
            self._threads += 1

    def _serve(self) -> None:
        _serving.pool = self
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self._work:
            self._work.wait_for(lambda: self._calls or not self._linger, self._linger)
            if not self._calls:
                self._threads -= 1
                return False
            future, call = self._calls.popleft()
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
        with self._done:
            self._unfinished -= 1
            self._done.notify_all()
        return True


def in_order(function: Callable[[Item], T], items: Iterable[Item], workers: int) -> Iterator[T]:
    """`map` on threads, reading only a little ahead. What was started is yielded before a fault."""
    if workers == 1:
        yield from map(function, items)
        return
    pool, running = Pool("rows", workers), deque[Future[T]]()
    try:
        try:
            for item in items:
                running.append(pool.submit(function, item))
                if len(running) >= 2 * workers:
                    yield running.popleft().result()
        except InputError:
            while running:
                yield running.popleft().result()
            raise
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()
        pool.close()
