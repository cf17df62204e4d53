"""Runs the soak, prints what happened as JSON, and fails if anything was lost.

The seed fixes what each process does and the order of the faults, but not their timing.

Four processes check, two label, undo and archive, two work and deliver, and one purges a user.
Meanwhile processes are killed, and PostgreSQL is stopped without a shutdown or SQLite's write lock
is held. Leases and retries are shortened, and the scorers are trivial.
"""

import argparse
import json
import logging
import math
import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rag_guard.store import Store, bulk
from tests import postgres
from tests.soak import audit, roles

ROLES = [roles.check] * 4 + [roles.review] * 2 + [roles.work] * 2 + [roles.purge]
FAULTS = ["outage", "outage", "restart", "check", "check", "review", "work", "purge"]
"""An outage of the store, a clean restart of a checking process, or the role that is killed."""
_STUCK_SECONDS = 240

# Forked, since importing everything anew after each kill would take most of the time.
_processes = multiprocessing.get_context("fork")


class Crowd:
    """One process for each of `ROLES`. They check as many answers as they are allowed."""

    def __init__(self, options):
        self._options = options
        self._running, self._starts = {}, Counter()
        # Without locks, which a killed process would keep.
        self._asked = _processes.RawArray("q", len(ROLES))
        self._allowed = _processes.RawValue("q", 0)

    @property
    def asked(self):
        return sum(self._asked)

    def allow(self, checks):
        self._allowed.value = max(self._allowed.value, math.ceil(checks))

    def start(self, slot):
        self._starts[slot] += 1
        self._running[slot] = _processes.Process(target=self._live, args=[slot], daemon=True)
        # Blocked in the child from its first moment, so that only its listener takes it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        self._running[slot].start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def kill(self, slot):
        self.see_that_all_live()
        self._running[slot].kill()
        self._running.pop(slot).join()

    def stop(self, *slots):
        leaving = [self._running.pop(slot) for slot in slots]
        for process in leaving:
            process.terminate()
        for process in leaving:
            process.join(_STUCK_SECONDS)
            process.kill()
            assert process.exitcode == 0, "a process failed, or would not end"

    def wait_for(self, checks):
        give_up = time.monotonic() + _STUCK_SECONDS
        while self.asked < checks:
            self.see_that_all_live()
            assert time.monotonic() < give_up, "the checks are stuck"
            time.sleep(0.02)

    def see_that_all_live(self):
        assert all(process.is_alive() for process in self._running.values()), "a process died"

    def abandon(self):
        for process in self._running.values():
            process.kill()

    def _live(self, slot):
        name, stop = f"{slot}.{self._starts[slot]}", threading.Event()
        threading.Thread(
            target=lambda: (signal.sigwait([signal.SIGTERM]), stop.set()), daemon=True
        ).start()

        def take_turn():
            if self.asked >= self._allowed.value:
                return None
            self._asked[slot] += 1
            return self.asked

        chance = random.Random(f"{self._options.seed} {name}")
        ROLES[slot](self._options, name, chance, stop, take_turn)


@contextmanager
def locked(path):
    """SQLite has no server to stop, so a process takes its write lock and dies with it."""

    def hold():
        connection = sqlite3.connect(path, timeout=_STUCK_SECONDS)
        connection.execute("BEGIN IMMEDIATE")
        held.set()
        time.sleep(_STUCK_SECONDS)

    held = _processes.Event()
    (holder := _processes.Process(target=hold)).start()
    try:
        assert held.wait(_STUCK_SECONDS)
        yield
    finally:
        holder.kill()
        holder.join()


@contextmanager
def down(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


def disturb(crowd, outage, options):
    """Spreads the faults evenly over the checks. Returns how many there were of each kind."""
    chance, step = random.Random(options.seed), options.checks / (options.faults + 1)
    rounds = (chance.sample(FAULTS, len(FAULTS)) for _ in range(options.faults))
    plan = [fault for each in rounds for fault in each][: options.faults]
    for number, fault in enumerate(plan, 1):
        crowd.allow(step * (number + 1))
        crowd.wait_for(step * number)
        if fault == "outage":
            first = number == plan.index("outage") + 1
            with outage():
                time.sleep(options.outage * (1 if first else chance.random() / 5))
                # So that records wait, however slow the machine is.
                crowd.allow(goal := crowd.asked + 20)
                crowd.wait_for(goal)
        else:
            name = "check" if fault == "restart" else fault
            slot = chance.choice([n for n, role in enumerate(ROLES) if role.__name__ == name])
            (crowd.stop if fault == "restart" else crowd.kill)(slot)
            crowd.start(slot)
        print(f"{crowd.asked:,} checks, fault {number}: {fault}", file=sys.stderr)
    crowd.allow(options.checks)
    crowd.wait_for(options.checks)
    return Counter(plan)


def soak(options, stack):
    server = stack.enter_context(postgres.Server()) if options.database == "postgres" else None
    options.url = server.new_database() if server else f"sqlite:///{Path.cwd()}/store.db"
    store, crowd, began = Store(options.url), Crowd(options), time.monotonic()
    store.open()
    store.close()
    stack.callback(crowd.abandon)
    for slot in range(len(ROLES)):
        crowd.start(slot)
    faults = disturb(crowd, lambda: down(server) if server else locked("store.db"), options)

    workers = [slot for slot, role in enumerate(ROLES) if role is roles.work]
    crowd.stop(*(slot for slot in range(len(ROLES)) if slot not in workers))
    with roles.guard(options) as guard:
        left = None
        while not guard.flush(_STUCK_SECONDS) and left != (left := len(roles.noted("delivered"))):
            crowd.see_that_all_live()
    crowd.stop(*workers)
    bulk.purge(store, bulk.of_user(store, roles.LEAVES))

    found = audit.faults(store)
    if server and server.deadlocks():
        found["deadlocks in the server's log"] = [server.deadlocks()]
    counted = ("acknowledged", "waited", "written", "labels", "undone", "feedback", "errors")
    return {
        "database": options.database,
        "seed": options.seed,
        "seconds": round(time.monotonic() - began),
        "checks": crowd.asked,
        "faults": faults,
        **{journal: len(roles.noted(journal)) for journal in counted},
        **{journal: sum(roles.noted(journal)) for journal in ("archived", "purged")},
        "wrong": {kind: {"count": len(cases), "some": cases[:5]} for kind, cases in found.items()},
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("database", choices=["postgres", "sqlite"])
    parser.add_argument("--checks", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=100, help="kills, restarts and outages")
    parser.add_argument("--outage", type=float, default=15, help="seconds, of the longest")
    parser.add_argument(
        "--doubtful",
        type=float,
        default=0.04,
        help="the share of answers that do not pass, which sets the pace of all other work",
    )
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    folder = tempfile.mkdtemp(prefix="rag-guard-soak-")
    print(f"The journals and the log are in {folder}, and stay if it fails.", file=sys.stderr)
    os.chdir(folder)
    logging.basicConfig(filename="log", format="%(asctime)s %(process)d %(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Leave no process behind.
    with ExitStack() as stack:
        report = soak(options, stack)
    print(json.dumps(report, indent=2))
    if report["wrong"]:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
