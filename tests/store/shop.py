"""An application for the tests that start real processes. It journals to files."""

import json
import os
import time
from pathlib import Path

from rag_guard import Assessment, Delivery, Guard
from rag_guard.store import work, writer
from rag_guard.worker import jobs, loop, tickets

# Only so that the tests need not wait long for a dead process's work.
work.LEASE_SECONDS, loop.FIRST_PAUSE = 3, 0
jobs.JobHandler.attempts = 1 + int(os.environ.get("RETRIES", 20))
tickets.HEARTBEAT_SECONDS, tickets.STALLED_SECONDS = 0.5, 3
# On a busy machine a commit can miss the usual wait.
writer.WAIT_SECONDS = 20


def journal(name, *lines):
    with Path(name).open("a") as file:
        file.write("".join(f"{line}\n" for line in lines))


class Slow:
    name = "slow"

    def score(self, exchange):
        if exchange.question == "poison":
            journal("poisoned", os.getpid())
            os.kill(os.getpid(), 9)
        time.sleep(3600 if exchange.question == "hang" else 0.02)
        return Assessment(grounding="supported", risk=0.0)


class ToFile:
    name = "file"

    def send(self, scores):
        journal("delivered", *(f"{s.record_id} {s.name} {s.id}" for s in scores))
        return [Delivery(status="accepted")] * len(scores)


guard = Guard(
    background=Slow(),
    sample_rate=1,
    sinks=[ToFile()],
    on_flag=lambda record: journal("flagged", record.id),
)


def answer(days=30, question="How long is the return window?"):
    passage = "The return window is 30 days."
    return guard.check(question=question, answer=passage.replace("30", str(days)), contexts=passage)


def answer_forever():
    while True:
        for days in (30, 60):
            verdict = answer(days)
            if verdict.stored:
                journal("acknowledged", verdict.id)
                guard.queue.resolve(verdict.id, grounded=days == 30, reviewer="reviewer")
                journal("labelled", verdict.id)
            time.sleep(0.02)


def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [json.dumps([answer(60).id, os.getpid()]).encode()]


if os.environ.get("WARM_UP"):
    answer()
