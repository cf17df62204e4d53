"""What each process does. It notes in a journal what the store has acknowledged."""

import itertools
import json
import os
from contextlib import contextmanager, suppress
from pathlib import Path

from rag_guard import Assessment, Delivery, Guard, InputError, StoreError
from rag_guard.store import Store, bulk, writer
from rag_guard.store import work as queues
from rag_guard.worker import jobs, loop, tickets
from tests.stores import all_written

# Only so that a dead process's work is taken up sooner, and none is given up for bad luck.
queues.LEASE_SECONDS, loop.FIRST_PAUSE, jobs.JobHandler.attempts = 3, 0, 50
tickets.HEARTBEAT_SECONDS, tickets.STALLED_SECONDS = 1, 4
# On a busy machine a commit can miss the usual wait.
writer.WAIT_SECONDS = 1

LEAVES, STAYS = "leaves", "stays"
"""The users, which also begin the ids of their answers. The first is purged again and again."""


def note(journal, *entries):
    """In one write, so that neither a kill nor another process tears a line."""
    file = os.open(f"{journal}.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(file, "".join(f"{json.dumps(entry)}\n" for entry in entries).encode())
    os.close(file)


def noted(journal):
    path = Path(f"{journal}.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class Scorer:
    """Reads the risk from the answer: its first word inline, and its second later."""

    def __init__(self, name, word):
        self.name, self._word = name, word

    def score(self, exchange):
        risk = {"fine": 0.01, "doubtful": 0.6, "false": 0.99}[exchange.answer.split()[self._word]]
        return Assessment(grounding="supported" if risk < 0.5 else "unsupported", risk=risk)


class Sink:
    name = "journal"

    def send(self, scores):
        note("delivered", *([score.record_id, score.name] for score in scores))
        return [Delivery(status="accepted")] * len(scores)


def guard(options, **more):
    return Guard(
        database_url=options.url,
        inline=Scorer("first", 0),
        background=Scorer("second", 1),
        sample_rate=options.doubtful / 4,
        audit_rate=options.doubtful / 4,
        # So that texts expire while others want to keep them.
        keep_texts_days=2 / 86_400,
        on_flag=lambda record: note("notified", record.id),
        **{"worker": False, "sinks": [Sink()]} | more,
    )


@contextmanager
def attempt():
    """A call that may meet an outage, or an answer that has just been purged."""
    try:
        yield
    except StoreError as error:
        note("errors", str(error))
    except InputError as error:
        if f"no answer with the id '{LEAVES}" not in str(error):
            raise


def check(options, name, chance, stop, take_turn):
    waiting = []
    # Only in one, so that the others also write the records that take a single statement.
    with guard(options, sinks=[Sink()] if name.startswith("0.") else []) as ours:
        for number in itertools.count():
            while not (stop.is_set() or (turn := take_turn())):
                stop.wait(0.02)
            if stop.is_set():
                break
            user = LEAVES if chance.random() < 0.05 else STAYS
            id, more = f"{user} {name}.{number}", {}
            kind = chance.randrange(10) if chance.random() < options.doubtful else None
            if kind is None:
                answer = f"fine {chance.choice(['fine', 'false'])} {chance.randrange(50)}"
            elif kind < 6:
                answer = f"false false {kind}"
            elif kind < 8:
                answer = f"doubtful fine {id}"
            elif kind < 9:
                answer, more = f"fine fine {id}", {"unchecked": f"cause {chance.randrange(2)}"}
            else:  # A request that is retried, in this process or another.
                user, id, answer = STAYS, f"{STAYS} again.{turn // 500}", "false false 0"
            verdict = ours.check(
                answer=answer, contexts=[answer], id=id, user_id=user, tags=[user], **more
            )
            note("acknowledged" if verdict.stored else "waited", id)
            waiting += [] if verdict.stored else [id]
            if waiting and all_written(ours, 0.1):
                note("written", *waiting)
                waiting.clear()
            if verdict.stored and chance.random() < options.doubtful / 10:
                with attempt():
                    ours.feedback(id, helpful=False, comment=(mark := f"{name}.{number}"))
                    note("feedback", [id, mark])
    # Only a kill excuses a process from writing what waits.
    note("written", *waiting)


def review(options, name, chance, stop, _):
    with guard(options) as ours:
        queue, reviewer = ours.queue, name.partition(".")[0]
        for number in itertools.count():
            if stop.wait(chance.random() / 10 / options.doubtful):
                return
            with attempt():
                if chance.random() < 0.05:
                    reason = chance.choice(["blocked", "unchecked", "audit", None])
                    note("archived", queue.archive(older_than_days=1e-4, reason=reason).items)
                elif item := queue.take(reviewer):
                    if chance.random() < 0.1:
                        queue.skip(item.id, reviewer=reviewer)
                        continue
                    mark = f"{name}.{number}"
                    queue.resolve(item.id, grounded=number % 2 == 0, reviewer=reviewer, note=mark)
                    note("labels", [item.id, mark])
                    if chance.random() < 0.4:
                        note("undoing", mark)
                        queue.undo(reviewer, item.id)
                        note("undone", mark)


def work(options, name, chance, stop, _):
    with guard(options) as ours:
        while not stop.is_set():
            with suppress(StoreError):  # It does not start during an outage.
                ours.work(stop)
            stop.wait(0.2)


def purge(options, name, chance, stop, _):
    store = Store(options.url)
    while not stop.wait(chance.random() / 2 / options.doubtful):
        with attempt():
            note("purged", bulk.purge(store, bulk.of_user(store, LEAVES), own_tags=True))
