"""Calls the functions that users give us, which may be plain or async."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from rag_guard._util.threads import Pool


def call(function: Callable[..., Any], *args: Any) -> Any:
    result = function(*args)
    if not inspect.isawaitable(result):
        return result
    # This thread may be running an event loop already.
    thread = Pool("hook", 1)
    outcome = thread.submit(asyncio.run, settled(result))
    thread.close()
    try:
        return outcome.result()
    except asyncio.CancelledError as error:
        # Nobody can cancel that loop from outside, so the function failed.
        raise RuntimeError("the function was cancelled") from error


async def settled(result: Awaitable[Any] | Any) -> Any:
    return await result if inspect.isawaitable(result) else result
