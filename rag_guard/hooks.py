"""Calls the functions that users give us, which may be plain or async."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def call(function: Callable[..., Any], *args: Any) -> Any:
    result = function(*args)
    if not inspect.isawaitable(result):
        return result
    # This thread may be running an event loop already.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, settled(result)).result()


async def settled(result: Awaitable[Any] | Any) -> Any:
    return await result if inspect.isawaitable(result) else result
