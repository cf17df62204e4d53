"""Print what four of the store's mechanisms gain, each against the plain way to do the same.

The two ways take turns in one run, so that other load on the machine falls on both.
"""

from __future__ import annotations

import argparse
import logging
import math
import random
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from typing import Any
from unittest import mock

import numpy as np
import sqlalchemy as sa

from benchmarks import report
from benchmarks.runners import isolate
from rag_guard import Guard, Verdict
from rag_guard.store import Store, entry, records, sqlite, tables
from rag_guard.store.prepared import Prepared
from tests import postgres

Patches = Mapping[str, object]

_CROWD = 200
_FACTS = (
    "Orders from the {} warehouse are shipped within {} days of payment.",
    "The warranty on parts made in {} lasts {} months from the date of delivery.",
    "Customers in {} pay a fee of {} euros when they return a parcel by post.",
    "The help desk in {} answers written complaints within {} hours on working days.",
)
_TOWNS = ("Leeds", "Porto", "Ghent")
_chance = random.Random(0)


def _check(guard: Guard) -> Verdict:
    """A new answer of two sentences, which passes, from three passages of about 50 words."""
    facts = [fact.format(town, _chance.randrange(2, 90)) for town in _TOWNS for fact in _FACTS]
    passages = [" ".join(facts[start : start + 4]) for start in range(0, len(facts), 4)]
    answer = " ".join(_chance.sample(facts, 2))
    return guard.check(question="What are the terms?", answer=answer, contexts=passages)


def _patched(patches: Patches) -> AbstractContextManager[object]:
    stack = ExitStack()
    for name, value in patches.items():
        stack.enter_context(mock.patch(f"rag_guard.{name}", value))
    return stack


def _through_sqlalchemy(self: Any, connection: sa.Connection, values: Any = None) -> Any:
    return connection.execute(_statement(self, connection.dialect.name), values)


@cache
def _statement(prepared: Any, dialect: str) -> Any:
    return prepared._build(dialect)


_INSERT_RECORD = Prepared(sa.insert(tables.records).returning(tables.records.c.pk))


def _three_inserts(connection: sa.Connection, rows: dict[sa.Table, dict[str, Any]]) -> int:
    ((pk,),) = _INSERT_RECORD(connection, rows.pop(tables.records))
    for table, row in rows.items():
        records._INSERTS[table](connection, row | {"record": pk})
    return int(pk)


def _cost(what: str, url: str | None, plain: Patches, rounds: int) -> list[str]:
    """The plain way's processor time and median time for a check, as multiples of ours."""
    ratios = []
    with Guard(database_url=url, audit_rate=0) as guard:
        for _ in range(rounds + 1):
            pair = []
            for patches in (plain, {}):
                with _patched(patches):
                    began = time.process_time()
                    median = statistics.median(_timed(guard) for _ in range(20))
                    pair.append((time.process_time() - began, median))
            ratios.append([pair[1][1] * 1000, *np.divide(*pair)])
    return [what, *(f"{figure:.2f}" for figure in np.median(ratios[1:], axis=0))]


def _timed(guard: Guard) -> float:
    began = time.perf_counter()
    _check(guard)
    return time.perf_counter() - began


def statements(rounds: int) -> str:
    unprepared = {"store.prepared.Prepared.__call__": _through_sqlalchemy}
    rows = [_cost("Prepared statements, SQLite", None, unprepared, rounds)]
    if postgres.programs():
        apart = {"store.records._insert": _three_inserts, "store.entry.RecordEntry.is_plain": False}
        with postgres.Server() as server:
            rows += [
                _cost("Prepared statements, PostgreSQL", server.url(), unprepared, rounds),
                _cost("A record in one statement, PostgreSQL", server.url(), apart, rounds),
            ]
    note = "The cost of a whole check without the mechanism, as a multiple of the cost with it."
    header = ["Mechanism", "A check with it, ms", "Processor time", "Median time"]
    return report.section("Statements", note, header, rows)


def crowd(rounds: int) -> str:
    ways: dict[str, Patches] = {
        "With both": {},
        "The writer holds no place": {"_util.threads.FairSemaphore.held": lambda _: nullcontext()},
        "No semaphore": {"check.tiers._QUICK_AT_ONCE": math.inf},
    }
    verdicts: dict[str, list[Verdict]] = defaultdict(list)
    for _ in range(rounds):
        for way, patches in ways.items():
            with _patched(patches), Guard(audit_rate=0) as guard:
                verdicts[way] += _at_once(guard)
    rows = [
        [
            way,
            f"{len(found):,}",
            f"{sum(verdict.grounding == 'unchecked' for verdict in found):,}",
            f"{sum(not verdict.stored for verdict in found):,}",
        ]
        for way, found in verdicts.items()
    ]
    note = f"{_CROWD} threads check three answers each, all at once, on SQLite."
    header = ["Way", "Checks", "Unchecked", "Not yet stored on return"]
    return report.section("The semaphore", note, header, rows)


def _at_once(guard: Guard) -> list[Verdict]:
    _check(guard)
    start = threading.Barrier(_CROWD)

    def three(_: int) -> list[Verdict]:
        start.wait()
        return [_check(guard) for _ in range(3)]

    with ThreadPoolExecutor(_CROWD) as pool:
        return [verdict for some in pool.map(three, range(_CROWD)) for verdict in some]


def log(rounds: int) -> str:
    automatic = {
        "store.sqlite._PRAGMAS": (*sqlite._PRAGMAS, "wal_autocheckpoint = 1000"),
        "store.sqlite.SQLite.tidy": lambda *_, **__: None,
    }
    times: dict[str, list[float]] = defaultdict(list)
    for number in range(rounds):
        for way, patches in (("Tended in the background", {}), ("Left to SQLite", automatic)):
            url = f"sqlite:///{number}-{len(patches)}.db"
            timed = {"store.writer.commit": _timing_commits(times[way])}
            with _patched(patches | timed), Guard(database_url=url, audit_rate=0) as guard:
                for _ in range(1_000):  # Enough for a tended log to start over.
                    _check(guard)
    rows = [
        [way, *(f"{ms:.1f}" for ms in np.percentile(found, [50, 99, 99.9, 100]) * 1000)]
        for way, found in times.items()
    ]
    note = f"Milliseconds for a commit, over {rounds * 1_000:,} checks in a row for each way."
    return report.section("SQLite's log", note, ["Log", "Median", "99%", "99.9%", "Longest"], rows)


def _timing_commits(times: list[float]) -> object:
    def timed(store: Store, *arguments: Any) -> None:
        began = time.perf_counter()
        entry.commit(store, *arguments)
        times.append(time.perf_counter() - began)

    return timed


def _measure(rounds: int) -> Iterator[str]:
    logging.getLogger("rag_guard").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        isolate(folder)
        yield statements(12 * rounds)
        yield crowd(rounds)
        yield log(rounds)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.mechanisms", description=__doc__)
    parser.add_argument("--rounds", type=report.positive, default=2)
    rounds = parser.parse_args().rounds
    report.publish(parser, lambda: _measure(rounds))


if __name__ == "__main__":
    main()
