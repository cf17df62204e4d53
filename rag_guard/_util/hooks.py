"""Calls the functions that users give us, which may be plain or async."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

from rag_guard._util.threads import Pool

T = TypeVar("T")


def call(function: Callable[..., Any], *args: Any) -> Any:
    result = function(*args)
    if not inspect.isawaitable(result):
        return result
    # This thread may be running an event loop already.
    thread = Pool("hook", 1)
    outcome = thread.submit(asyncio.run, settled(result))
    thread.close()
    with Pool.lending():
        return outcome.result()


async def settled(result: Awaitable[Any] | Any) -> Any:
    try:
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        # Nobody cancelled this task, so the function failed.
        raise RuntimeError("the function was cancelled") from error


class Caller:
    """Whoever waits for a check, and gave it functions to call."""

    left = False

    def __init__(self) -> None:
        self.asked_at = time.monotonic()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return call(function, *args)


class AsyncCaller(Caller):
    """A task. The check runs on a thread, and the task's async functions on its own loop."""

    def __init__(self) -> None:
        super().__init__()
        self._loop, self._leaving = asyncio.get_running_loop(), Future[Any]()

    async def wait_for(self, check: Future[T]) -> T:
        """If the task is cancelled, the check goes on to its record, and its functions do not."""
        try:
            return await asyncio.shield(asyncio.wrap_future(check))
        except asyncio.CancelledError:
            self.left = True
            self._leaving.set_result(None)
            raise

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.left:
            raise RuntimeError("the caller has left")
        with Pool.lending():  # Or a model that stalls would keep other checks from their threads.
            result = function(*args)
            if not inspect.isawaitable(result):
                return result
            task = asyncio.run_coroutine_threadsafe(settled(result), self._loop)
            wait([task, self._leaving], return_when=FIRST_COMPLETED)
        task.cancel()
        return task.result()
