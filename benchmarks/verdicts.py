"""Gets a guard's verdict on each case, and keeps it on disk for the next run."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import pkgutil
import re
import sqlite3
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import rag_guard
from benchmarks.cases import BUILD, ROOT, Conversation
from rag_guard import Guard
from rag_guard.settings import Settings
from rag_guard.types.exchange import Exchange
from rag_guard.types.verdict import Verdict

DEADLINE = 600.0
"""Generous, so that a busy machine changes no verdict."""
_PACKAGE = Path(rag_guard.__file__).parent
_PINNED = re.compile(r"hf:.+@[0-9a-f]{40}")

Input = Exchange | Conversation


def check(guard: Guard, exchange: Input) -> Verdict:
    if isinstance(exchange, Conversation):
        replay = pkgutil.resolve_name(f"benchmarks.{exchange.agent}:replay")
        verdict: Verdict = replay(guard, exchange.messages, exchange.answer)
        return verdict
    return guard.check(
        question=exchange.question,
        answer=exchange.answer,
        contexts=exchange.contexts,
        history=exchange.history,
    )


def ambient_settings() -> dict[str, Any]:
    """What the environment or `rag_guard.toml` changes, which a report has to own up to."""
    return Settings.load().model_dump(exclude={"settings_file"}, exclude_defaults=True)


def fingerprint(scorer: str) -> str:
    """A hash of all that decides a verdict: code, weights, thresholds and settings."""
    settings = ambient_settings()
    folders = [_PACKAGE, ROOT / "integrations", *filter(None, [settings.get("local_model")])]
    files = [path for folder in folders for path in folder.rglob("*")]
    digest = hashlib.sha256(repr((scorer, settings, os.getenv("OPENAI_BASE_URL"))).encode())
    for path in sorted(files):
        if path.is_file() and path.suffix != ".pyc":
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def collect(scorer: str, exchanges: Sequence[Input], workers: int = 1) -> list[Verdict]:
    """The verdicts of `Guard(inline=scorer)`. An interrupted run goes on where it stopped."""
    keys = [hashlib.sha256(e.model_dump_json().encode()).hexdigest() for e in exchanges]
    with closing(_open_cache(scorer)) as db:
        kept = dict(db.execute("SELECT key, verdict FROM verdicts"))
        known = {key: Verdict.model_validate_json(kept[key]) for key in keys if key in kept}
        due = {key: e for key, e in zip(keys, exchanges, strict=True) if key not in known}
        print(f"{scorer}: {len(due):,} to check, {len(known):,} cached", file=sys.stderr)
        with _checking(scorer, list(due.values()), workers) as fresh:
            for key, verdict in zip(_progress(scorer, list(due)), fresh, strict=True):
                known[key] = verdict
                # What kept an answer from being checked, such as an outage, may pass.
                if verdict.cause is None:
                    db.execute(
                        "REPLACE INTO verdicts VALUES (?, ?)", (key, verdict.model_dump_json())
                    )
    return [known[key] for key in keys]


def _is_object(scorer: str) -> bool:
    return ":" in scorer and not (scorer.startswith("openai:") or _PINNED.fullmatch(scorer))


def _open_cache(scorer: str) -> sqlite3.Connection:
    BUILD.mkdir(parents=True, exist_ok=True)
    # Nothing tells us when the weights of a user's own scorer change, so its verdicts are not kept.
    path = ":memory:" if _is_object(scorer) else BUILD / f"{fingerprint(scorer)}.sqlite"
    db = sqlite3.connect(path, isolation_level=None)
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA synchronous = NORMAL")
    db.execute("CREATE TABLE IF NOT EXISTS verdicts (key TEXT PRIMARY KEY, verdict TEXT)")
    return db


@contextmanager
def _checking(scorer: str, exchanges: list[Input], workers: int) -> Iterator[Iterator[Verdict]]:
    if not exchanges:
        yield iter(())
    elif workers == 1:
        with _guard(scorer) as guard:
            yield map(partial(check, guard), exchanges)
    else:
        # Here first, so that a model is downloaded once and a wrong name fails once.
        _guard(scorer).close()
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        try:
            yield pool.map(partial(_check_in_worker, scorer), exchanges)
        finally:
            pool.shutdown(cancel_futures=True)


def _check_in_worker(scorer: str, exchange: Input) -> Verdict:
    return check(_worker_guard(scorer), exchange)


def _guard(scorer: str) -> Guard:
    return Guard(inline=scorer, store=False, deadline=DEADLINE)


_worker_guard = cache(_guard)


def _progress(scorer: str, keys: list[str]) -> Iterator[str]:
    # Whole lines, since a long run usually goes to a log.
    started = shown = time.monotonic()
    for done, key in enumerate(keys, 1):
        yield key
        if (now := time.monotonic()) - shown >= 10:
            shown, left = now, (now - started) / done * (len(keys) - done) / 60
            print(f"{scorer}: {done:,} of {len(keys):,}, {left:.1f} min left", file=sys.stderr)
