"""Print how long each page of the console takes on a large store, beside a small one."""

from __future__ import annotations

import math
import os
import random
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import sqlalchemy as sa

from benchmarks import report
from benchmarks.cases import BUILD, SETS, load
from benchmarks.load import grow
from benchmarks.report import Target
from benchmarks.runners import isolate
from benchmarks.speed import distinct_sources
from rag_guard import Assessment, Exchange, Guard, QuickScorer
from rag_guard.store import Store, bulk, causes, rollups
from rag_guard.store.counters import DAY
from rag_guard.store.queue_stats import queue_status
from tests import postgres
from tests.review.traffic import store_at
from tests.web import serving

_FAST = Target(200, at_most=True)
_ROUNDS = 15
_DAYS = 30
_TAGS = ([f"topic-{n}" for n in range(12)], ["free", "team", "enterprise"])
_PAGES = {
    "Review": "",
    "One answer": "answer?id=0",
    "List": "answers",
    "List, two weeks back": "answers?until={fortnight}",
    "List, by action and tag": "answers?action=flag&tag=topic-3",
    "List, labelled ungrounded": "answers?review=ungrounded",
    "List, waiting, with a search": "answers?review=pending&search=the",
    "List, by cause": "answers?behind={cause}",
    "Search that finds nothing": "answers?search=zzyzx",
    "Dashboard": "dashboard",
    "Dashboard, one tag": "dashboard?tag=topic-3",
    "Dashboard, a year": "dashboard?days=365",
    "Dashboard, 24 hours": "dashboard?days=1",
    "Causes": "causes",
    "Causes, one tag": "causes?days=30&tag=topic-3",
    "Metrics": "metrics",
}


class _Remembering(QuickScorer):
    """Scores each answer once. Scoring them again would take most of this benchmark's time."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[tuple[str, ...], Assessment] = {}

    def score(self, exchange: Exchange) -> Assessment:
        key = (exchange.answer, *exchange.passages)
        if key not in self._seen:
            self._seen[key] = super().score(exchange)
        return self._seen[key]


def _check(url: str, exchanges: Sequence[Exchange], ids: range, **settings: Any) -> None:
    """Spread over days and tags."""
    chance = random.Random(ids.start)
    with Guard(database_url=url, worker=False, keep_texts_days=99, **settings) as guard:
        for id, each in zip(ids, islice(cycle(exchanges), ids.start, None), strict=False):
            with store_at(chance.uniform(0, _DAYS * DAY)):
                guard.check(
                    id=str(id),
                    question=f"{each.question} ({id})",
                    answer=each.answer,
                    contexts=each.contexts,
                    tags=[chance.choice(tags) for tags in _TAGS],
                )


def _settle(url: str) -> None:
    rollups.catch_up(Store(url))
    causes.catch_up(Store(url), math.inf)
    Store(url).tidy(thorough=True)


def _build(
    folder: str,
    exchanges: Sequence[Exchange],
    seeds: int,
    size: int,
    server: postgres.Server | None,
) -> list[str]:
    """A small store, and the same with its unaudited records multiplied.

    The copies are left out of the rollups, where they would change sums but add no row.
    """
    small, large = (f"sqlite:///{folder}/{name}.db" for name in ("small", "large"))
    scorer = _Remembering()
    _check(small, exchanges, range(seeds), inline=scorer, audit_rate=0)
    _settle(small)
    if server:
        seeded, small, large = Store(small), server.new_database(), server.new_database()
        for url in (small, large):
            bulk.move(seeded, Store(url))
    else:
        shutil.copy(f"{folder}/small.db", f"{folder}/large.db")
    grow(large, size - seeds)
    for url in (small, large):
        print("drawing audits", file=sys.stderr)
        # A daily cap bounds the audits, so both stores get as many.
        _check(url, exchanges, range(seeds, 2 * seeds), inline=scorer, audit_rate=1)
        _settle(url)
        if server:
            server.sql("VACUUM ANALYZE", url)  # As autovacuum would have, in a store that grew.
    return [small, large]


class _Timing(NamedTuple):
    """In milliseconds. The server's processor time holds even while others use the machine."""

    whole: float
    processor: float


def _time(client: httpx.Client, pid: int, method: str, path: str, body: object = None) -> _Timing:
    clock = ~pid << 3 | 2  # How Linux names the processor clock of another process.
    started, used = time.perf_counter(), time.clock_gettime(clock)
    client.request(method, path, json=body).raise_for_status()
    return _Timing(
        1_000 * (time.perf_counter() - started), 1_000 * (time.clock_gettime(clock) - used)
    )


def _round(client: httpx.Client, pid: int, number: int) -> dict[str, _Timing]:
    fortnight = time.strftime("%Y-%m-%d", time.gmtime(time.time() - 14 * DAY))
    cause = re.search(r"behind=(\w+)", client.get("causes").text)
    fields = {"fortnight": fortnight, "cause": cause[1] if cause else ""}
    times = {
        name: _time(client, pid, "GET", path.format(**fields)) for name, path in _PAGES.items()
    }
    label = {"id": str(number), "grounded": bool(number % 2), "seen": 0}
    return times | {"Saving a label": _time(client, pid, "POST", "label", label)}


def measure(urls: Sequence[str]) -> str:
    with ExitStack() as stack:
        clients = []
        for url in urls:
            env = os.environ | {"RAG_GUARD_DATABASE_URL": url}
            console = stack.enter_context(serving.command("--reviewer", "benchmark", env=env))
            client = stack.enter_context(httpx.Client(base_url=console.root, timeout=120))
            client.post("sign-in", json={"token": console.token}).raise_for_status()
            clients.append((client, console.pid))
        rounds = [[_round(*each, number) for each in clients] for number in range(_ROUNDS)]
    rows = []
    for name in rounds[0][0]:
        few, many = ([each[store][name].whole for each in rounds] for store in (0, 1))
        small, large = statistics.median(few), statistics.median(many)
        used = statistics.median(each[1][name].processor for each in rounds)
        times = [f"{value:.0f} ms" for value in (small, large, max(many), used)]
        rows.append([name, *times, f"{large / small:.1f}", _FAST.judge(large, "g")])
    sizes = [f"{bulk.count(Store(url), sa.true()):,} records" for url in urls]
    database = "PostgreSQL" if Store(urls[0]).on_postgres else "SQLite"
    note = (
        f"Whole requests to `rag-guard review` on {database}, the median of {_ROUNDS} interleaved"
        f" rounds. The records span {_DAYS} days and {sum(map(len, _TAGS))} tags. In the large"
        f" store, {queue_status(Store(urls[1])).items:,} items wait for review."
    )
    return report.section(
        "Console",
        note,
        ["Page", *sizes, "Slowest", "Console's processor time", "Ratio", "Target"],
        rows,
    )


def sections(data_dir: Path, seeds: int, size: int, on_postgres: bool) -> Iterator[str]:
    exchanges = [each for source in distinct_sources(load(SETS["qa"], data_dir)) for each in source]
    BUILD.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILD) as folder, ExitStack() as stack:
        isolate(folder)
        server = stack.enter_context(postgres.Server()) if on_postgres else None
        yield measure(_build(folder, exchanges, max(seeds, _ROUNDS), size, server))


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.new_parser("console", __doc__)
    parser.add_argument("--records", type=report.positive, default=1_000_000)
    parser.add_argument(
        "--seeds", type=report.positive, default=3_000, help="half the records of the small store"
    )
    parser.add_argument("--postgres", action="store_true", help="instead of SQLite")
    args = parser.parse_args(argv)
    data_dir = args.data_dir.resolve()
    report.publish(parser, lambda: sections(data_dir, args.seeds, args.records, args.postgres))


if __name__ == "__main__":
    main()
