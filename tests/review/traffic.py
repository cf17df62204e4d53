"""Answers whose risk a test dictates, checked live or stored with a date of its choice."""

import time
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest import mock

from rag_guard import Assessment
from rag_guard.check import pipeline
from rag_guard.store.counters import DAY

__all__ = ["DAY", "Stated", "ask", "later", "store_at"]


class Stated:
    """The risk is the number that the answer starts with. It flags at 0.5 and blocks at 0.9."""

    name = "stated"

    def __init__(self, model="v1"):
        self.model = model

    def score(self, exchange):
        risk = float(exchange.answer.split()[0])
        grounding = "supported" if risk < 0.5 else "unsupported"
        return Assessment(grounding=grounding, risk=risk, faithfulness=1 - risk, model=self.model)


def ask(guard, risk, words="", **options):
    """Check an answer, and return its id once it is stored."""
    options = {"contexts": ["A passage."], **options}
    verdict = guard.check(answer=f"{risk} is the risk here {words}", **options)
    if not verdict.stored:
        guard.get(verdict.id)
    return verdict.id


def store_at(seconds_ago):
    """Within the block, records are dated in the past."""
    then = datetime.fromtimestamp(time.time() - seconds_ago, UTC)
    return mock.patch.object(pipeline, "datetime", SimpleNamespace(now=lambda _: then))


def later(seconds):
    """Within the block, the clock is ahead."""
    now = time.time
    return mock.patch("time.time", lambda: now() + seconds)
