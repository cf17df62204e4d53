"""Print what the store costs under load: with every core busy, when it is large, and over time."""

from __future__ import annotations

import multiprocessing
import os
import re
import statistics
import string
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice, product
from operator import truediv
from pathlib import Path

import sqlalchemy as sa

from benchmarks import report
from benchmarks.cases import BUILD, SETS, Case, load
from benchmarks.report import Target
from benchmarks.runners import isolate
from benchmarks.speed import distinct_sources
from benchmarks.verdicts import check
from rag_guard import Exchange, Guard
from rag_guard.store import Store, bulk, tables
from tests import postgres

_THROUGHPUT = Target(0.7)
_SAME_COST = Target(1.1, at_most=True)
_FLAT = Target(0.03, at_most=True)
_ROUNDS = 5
# Without the pages of files, which the system takes and returns as it likes.
_IN_USE = re.compile(r"(?:RssAnon|VmSwap):\s*(\d+)")


def _busy(url: str | None, exchanges: Sequence[Exchange], start: float, seconds: float) -> int:
    """The answers that one process checks, and commits, in a window that all share."""
    with Guard(database_url=url, store=url is not None) as guard:
        done, stream = 0, cycle(exchanges)
        while (now := time.time()) < start + seconds:
            verdict = check(guard, next(stream))
            done += now >= start and (verdict.stored or url is None)
    return done


def _sync_ms() -> float:
    """The median time to get one page onto the disk that PostgreSQL uses."""
    times = []
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(200):
            os.pwrite(file.fileno(), bytes(8192), 0)
            started = time.perf_counter()
            os.fdatasync(file.fileno())
            times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


def throughput(urls: dict[str, str], exchanges: Sequence[Exchange], seconds: float) -> str:
    cores = len(os.sched_getaffinity(0))
    rates: dict[str, list[float]] = {name: [] for name in ("no store", *urls)}
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        for _ in range(_ROUNDS):
            for name, measured in rates.items():
                start = time.time() + 3
                shares = (exchanges[n::cores] for n in range(cores))
                runs = [pool.submit(_busy, urls.get(name), s, start, seconds) for s in shares]
                measured.append(sum(run.result() for run in runs) / seconds)
    rows = []
    for name, measured in rates.items():
        # Within each round, since the machine's speed drifts.
        kept = statistics.median(map(truediv, measured, rates["no store"]))
        judged = _THROUGHPUT.judge(kept, ".0%") if name in urls else ""
        rows.append([name, f"{statistics.median(measured):,.0f}", f"{kept:.0%}", judged])
    note = (
        f"{cores} processes on {cores} cores check RAGTruth QA answers without pause; the median of"
        f" {_ROUNDS} interleaved rounds. PostgreSQL runs on the same cores, with its defaults,"
        f" so each of its commits waits for the disk, which took {_sync_ms():.2f} ms."
    )
    return report.section("Throughput", note, ["Store", "Checks a second", "Kept", "Target"], rows)


def grow(url: str, size: int) -> None:
    """Double the stored records, with their assessments, causes and items, until there are enough.

    Only the first ones keep their texts, as in a store that is older than `keep_texts_days`.
    """
    store, records = Store(url), tables.records
    while (count := bulk.count(store, sa.true())) < size:
        print(f"growing the store: {count:,}", file=sys.stderr)
        with store.write() as connection:
            top = connection.scalar(sa.select(sa.func.max(records.c.pk)))
            top_item = connection.scalar(sa.select(sa.func.max(tables.review_items.c.pk))) or 0
            top_cause = connection.scalar(sa.select(sa.func.max(tables.causes.c.pk))) or 0
            last = min(top, size - count)
            changed = {
                records: {
                    "pk": records.c.pk + top,
                    "id": "0-" + sa.cast(records.c.pk + top, sa.Text),
                    "item": records.c.item + top_item,
                    "fingerprint": sa.func.substr(records.c.fingerprint, 1, 24).concat(
                        sa.cast(records.c.pk + top, sa.Text)
                    ),
                    "counted": sa.true(),
                },
                tables.assessments: {
                    "record": tables.assessments.c.record + top,
                    "detail": sa.null(),
                },
                tables.causes: {
                    "pk": tables.causes.c.pk + top_cause,
                    "record": tables.causes.c.record + top,
                },
                tables.review_items: {
                    "pk": tables.review_items.c.pk + top_item,
                    "record": tables.review_items.c.record + top,
                    "fold": sa.cast(tables.review_items.c.pk + top_item, sa.Text),
                },
            }
            for table, change in changed.items():
                copies = sa.select(*(change.get(c.name, c) for c in table.c))
                copies = copies.where(table.c.get("record", records.c.pk) <= last)
                connection.execute(sa.insert(table).from_select(list(table.c), copies))
                if store.on_postgres and "pk" in table.c:
                    sequence = sa.func.pg_get_serial_sequence(table.name, "pk")
                    connection.execute(sa.select(sa.func.setval(sequence, sa.func.max(table.c.pk))))
    store.tidy(thorough=True)


def large_store(
    name: str, empty: str, large: str, exchanges: Sequence[Exchange], size: int
) -> list[str]:
    with Guard(database_url=large) as guard:
        for exchange in exchanges:
            check(guard, exchange)
    grow(large, size)
    times: dict[str, list[float]] = {empty: [], large: []}
    with Guard(database_url=empty) as small, Guard(database_url=large) as big:
        # Far enough apart that neither finds the other's passages in the scorer's cache.
        for start in range(0, 2 * len(exchanges), 300):
            for url, guard in ((empty, small), (large, big)):
                for exchange in islice(cycle(exchanges), start, start + 300):
                    started = time.perf_counter()
                    check(guard, exchange)
                    times[url].append(time.perf_counter() - started)
    none, many = (statistics.median(times[url]) * 1000 for url in (empty, large))
    ratio = many / none
    return [name, f"{none:.2f} ms", f"{many:.2f} ms", f"{ratio:.2f}", _SAME_COST.judge(ratio, "g")]


def _resident(url: str, exchanges: Sequence[Exchange], checks: int) -> list[float]:
    """Megabytes after each fifth of the checks."""
    sizes, words = [], map("".join, product(string.ascii_lowercase, repeat=7))
    with Guard(database_url=url, background="quick", sample_rate=0.01) as guard:
        for n, exchange in enumerate(islice(cycle(exchanges), checks)):
            # Twice, since a passage is remembered only once it has come again.
            if n % 2 == 0:
                novel = f"This is also in the {' '.join(islice(words, 4))}."
            contexts = [*exchange.passages, novel]
            guard.check(question=exchange.question, answer=exchange.answer, contexts=contexts)
            if (n + 1) % (checks // 5) == 0:
                status = Path("/proc/self/status").read_text()
                sizes.append(sum(map(int, _IN_USE.findall(status))) * 1024 / 1e6)
                print(f"memory: {sizes[-1]:.1f} MB after {n + 1:,} checks", file=sys.stderr)
    return sizes


def memory(folder: str, cases: Sequence[Case], checks: int) -> str:
    # Short ones only to save time. In one language, since each has a cache of its own to fill.
    short = sorted((c for c in cases if c.language == "en"), key=lambda c: len(repr(c.exchange)))
    good, faulty = ([c.exchange for c in short if c.faulty == kind] for kind in (False, True))
    exchanges = good[:19] + faulty[:1]
    url = f"sqlite:///{folder}/long.db"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        sizes = process.submit(_resident, url, exchanges, checks).result()
    header = [f"{checks // 5 * fifth:,} checks" for fifth in range(1, 6)]
    growth = max(sizes) / sizes[0] - 1
    row = [*(f"{size:.1f} MB" for size in sizes), f"{growth:.1%}", _FLAT.judge(growth, ".0%")]
    on_disk = Path(folder, "long.db").stat().st_size / checks / 1000
    note = (
        "The private memory of one process that checks short English answers, 5% faulty, on"
        " SQLite, with `quick` also scoring the doubtful ones in the background. New passages and"
        " words keep coming, so every cache fills during the first fifth and must then let go."
        f" The store took {on_disk:.1f} kB per answer."
    )
    return report.section("Memory", note, [*header, "Growth", "Target"], [row])


def sections(data_dir: Path, parts: Sequence[str], records: int, checks: int) -> Iterator[str]:
    sources = distinct_sources(load(SETS["qa"], data_dir))
    # Source by source, so that passages come round again only after the cache has let them go.
    exchanges = [each for round_ in zip(*sources, strict=False) for each in round_]
    BUILD.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=BUILD))
        isolate(folder)
        new = {"SQLite": lambda: f"sqlite:///{tempfile.mkdtemp(dir=folder)}/store.db"}
        if postgres.programs():
            new["PostgreSQL"] = stack.enter_context(postgres.Server(durable=True)).new_database
        if "throughput" in parts:
            yield throughput({name: url() for name, url in new.items()}, exchanges, 5)
        if "large" in parts:
            rows = [
                large_store(name, url(), url(), exchanges, records) for name, url in new.items()
            ]
            header = ["Store", "Empty", f"{records:,} records", "Ratio", "Target"]
            yield report.section("A large store", "The median time of a check.", header, rows)
        if "memory" in parts:
            yield memory(folder, load(SETS["everyday"], data_dir), checks)


def main(argv: Sequence[str] | None = None) -> None:
    parts = ["throughput", "large", "memory"]
    parser = report.new_parser("load", __doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--records", type=report.positive, default=1_000_000)
    parser.add_argument("--checks", type=report.positive, default=200_000)
    args = parser.parse_args(argv)
    data_dir = args.data_dir.resolve()
    report.publish(parser, lambda: sections(data_dir, args.parts, args.records, args.checks))


if __name__ == "__main__":
    main()
