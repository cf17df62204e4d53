"""`redact` and `always_score` run on the request path, but cannot hold it past the deadline."""

import subprocess
import sys
import threading

import pytest

from rag_guard.store import writer
from tests.core.doubles import ASKED, RIGHT, WRONG, ByWord


@pytest.fixture(autouse=True)
def _patient_writer():
    """Not here: these tests are about the usual wait."""


@pytest.fixture
def go():
    event = threading.Event()
    yield event
    event.set()


def test_a_late_mask_holds_up_only_the_record(make_guard, go):
    guard = make_guard(deadline=0.5, redact=lambda text: go.wait(60) and text.replace("60", "##"))
    verdict = guard.check(**ASKED, answer=WRONG)
    assert (verdict.stored, guard.get(verdict.id), guard.flush(0.05)) == (False, None, False)
    go.set()
    assert guard.flush()
    assert guard.get(verdict.id).answer == WRONG.replace("60", "##")


@pytest.mark.parametrize(("hook", "kept"), [("redact", None), ("always_score", RIGHT)])
def test_a_record_does_without_a_hook_that_hangs(make_guard, monkeypatch, go, hook, kept):
    monkeypatch.setattr(writer, "HOOK_SECONDS", 0.1)
    guard = make_guard(deadline=0.5, background=ByWord(), **{hook: lambda _: go.wait(60)})
    verdict = guard.check(**ASKED, answer=RIGHT)
    assert guard.flush()
    assert guard.get(verdict.id).answer == kept


def test_a_mask_that_hangs_holds_no_check_with_a_remote_scorer(make_guard, go):
    remote = ByWord()
    remote.remote = True
    guard = make_guard(inline=remote, deadline=0.5, redact=lambda text: go.wait(60) and text)
    verdict = guard.check(**ASKED, answer=RIGHT)
    assert (verdict.grounding, remote.seen) == ("unchecked", [])
    go.set()


def test_an_exit_stores_the_record_whose_mask_hangs(make_guard):
    program = """
import time
from rag_guard import Guard
guard = Guard(deadline=0.1, redact=lambda text: time.sleep(3600))
guard.check(answer="", contexts=[], id="a")
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=90)
    record = make_guard().get("a")
    assert (record.action, record.answer) == ("block", None)
