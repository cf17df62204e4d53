import os
import subprocess
import sys
import textwrap
import time
import uuid
from datetime import UTC, datetime

import sqlalchemy as sa

from rag_guard import Score
from rag_guard.store import Store, tables
from rag_guard.store.database import DEFAULT_URL
from tests.core.doubles import ByWord

PASSAGE = "The return window is 30 days."
TRACE, SPAN = "ab" * 16, "cd" * 8


def check(guard, days=30, **options):
    """An answer that passes, or with other `days` one that is blocked."""
    answer = f"The return window is {days} days."
    question = "How long is the return window?"
    return guard.check(question=question, answer=answer, contexts=[PASSAGE], **options)


def score(name="risk", value=0.25, **fields):
    now = datetime.now(UTC)
    usual = {"id": str(uuid.uuid4()), "timestamp": now, "record_id": "a1", "trace_id": TRACE}
    return Score(name=name, value=value, **usual | fields)


def statuses(deliveries):
    return [delivery.status for delivery in deliveries]


def named(server, name):
    return [each for each in server.scores if each["name"] == name]


def rows(table):
    store = Store(DEFAULT_URL)
    with store.read() as connection:
        found = connection.execute(sa.select(table)).all()
    store.close()
    return found


def change(statement):
    store = Store(DEFAULT_URL)
    with store.write() as connection:
        connection.execute(statement)
    store.close()


def after_a_kill(process):
    """Skip the seconds for which a dead process still holds its work."""
    assert process.wait(120) != 0
    for table in (tables.outbox, tables.mirrored):
        change(sa.update(table).where(table.c.lease.is_not(None)).values(due_at=0))


def until(condition, seconds=30):
    ends_at = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < ends_at, "the condition never came true"
        time.sleep(0.02)


def start(code, *arguments, **options):
    """Another process of the application, in the same folder."""
    preamble = "import sys; from rag_guard import Guard; from tests.sinks.helpers import check"
    root = __file__.rpartition("tests")[0]
    command = [sys.executable, "-c", f"{preamble}\n{textwrap.dedent(code)}", *map(str, arguments)]
    return subprocess.Popen(command, env={**os.environ, "PYTHONPATH": root}, text=True, **options)


def send_half_decided(make_guard, sink, **options):
    """Faithfulness 1 at a coverage of 0.5."""
    guard = make_guard(inline=ByWord(), off_topic=False, sinks=[sink])
    guard.check(answer="One is so. Two is PERHAPS so.", contexts=[PASSAGE], **options)
    assert guard.flush()
