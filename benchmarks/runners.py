"""Times a detector in a process of its own, so that none warms another's caches or heap."""

from __future__ import annotations

import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks.cases import BUILD, BenchmarkError
from benchmarks.verdicts import DEADLINE, check
from rag_guard import Guard
from rag_guard.types.exchange import Exchange

SCORERS = ("quick", "local")


class Timing(NamedTuple):
    seconds: float
    complete: bool
    """Whether the answer was checked in full and stored. A check that gives up is fast."""
    peak_mb: float | None
    threads: int | None


Runner = Callable[[Exchange], Timing]


@contextmanager
def runner(detector: str, warm_up: Sequence[Exchange]) -> Iterator[Runner]:
    """Start a guard with one of `SCORERS`, or the plain way with a model of the hub."""
    BUILD.mkdir(parents=True, exist_ok=True)
    spawn = multiprocessing.get_context("spawn")
    # The default store lands in this folder. The system's temporary one may be in memory.
    with (
        tempfile.TemporaryDirectory(dir=BUILD) as folder,
        ProcessPoolExecutor(1, spawn, isolate, (folder,)) as process,
    ):

        def run(exchange: Exchange) -> Timing:
            return process.submit(_time, detector, exchange).result()

        for exchange in warm_up:
            run(exchange)
        yield run


def isolate(folder: str) -> None:
    """Shed the user's settings, which could send the records to a real store or sink."""
    os.chdir(folder)
    for name in list(os.environ):
        if name.upper().startswith("RAG_GUARD_"):
            del os.environ[name]


def _time(detector: str, exchange: Exchange) -> Timing:
    detect = _guarded(detector) if detector in SCORERS else _plain_way(detector)
    started = time.perf_counter()
    complete = detect(exchange)
    seconds = time.perf_counter() - started
    # Unlike getrusage, this peak does not include the parent's.
    peak_kib = _status("VmHWM")
    return Timing(seconds, complete, peak_kib and peak_kib * 1024 / 1e6, _status("Threads"))


@cache
def _guarded(scorer: str) -> Callable[[Exchange], bool]:
    guard = Guard(inline=scorer, deadline=DEADLINE)

    def detect(exchange: Exchange) -> bool:
        verdict = check(guard, exchange)
        return verdict.stored and verdict.cause is None

    return detect


@cache
def _plain_way(model: str) -> Callable[[Exchange], bool]:
    try:
        import torch
        from sentencex import segment
        from transformers import pipeline
    except ImportError:
        raise BenchmarkError(
            "the plain way needs: pip install sentencex torch transformers"
        ) from None
    classify = pipeline("text-classification", model=model, dtype=torch.float32, device="cpu")

    def detect(exchange: Exchange) -> bool:
        context = "\n".join(exchange.passages)
        sentences = [text.strip() for text in segment("en", exchange.answer)]
        classify([{"text": context, "text_pair": text} for text in sentences if text])
        return True

    return detect


def _status(field: str) -> int | None:
    """A figure of this process, where the system is Linux."""
    path = Path("/proc/self/status")
    found = re.search(rf"^{field}:\s*(\d+)", path.read_text(), re.M) if path.exists() else None
    return int(found[1]) if found else None
