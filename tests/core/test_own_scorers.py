"""A scorer of the application's own gets no shortcut, and disturbs no other."""

import subprocess
import sys

import pytest

from rag_guard import Assessment, ConfigError, QuickScorer
from tests.core.doubles import ASKED, RIGHT, WRONG, Calls, Collect, Held, scoring

COLD = f"""
import sys, types
from rag_guard import Guard
from rag_guard.scorers.text import lexicon

def late(exchange):
    raise TimeoutError

guard = Guard(inline=types.SimpleNamespace(name="late", score=late), store=False, deadline=60)
read = lexicon.table.cache_info().misses
verdict = guard.check(**{ASKED!r}, answer={WRONG!r})
print(verdict.action, read > 0, lexicon.table.cache_info().misses - read)
"""


def test_quick_is_ready_before_another_scorer_first_fails():
    done = subprocess.run([sys.executable, "-c", COLD], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["block", "True", "0"]


def test_a_subclass_of_quick_is_held_to_the_deadline(make_guard):
    held = Held()

    class Slow(QuickScorer):
        def load(self):
            pass

        score = staticmethod(held.score)

    verdict = make_guard(inline=Slow(), deadline=0.2, store=False).check(**ASKED, answer=RIGHT)
    held.go.set()
    assert verdict.cause == "the check missed its deadline"


def test_a_remote_subclass_of_quick_gets_masked_texts(make_guard):
    seen = []

    class Remote(QuickScorer):
        remote = True

        def score(self, exchange):
            seen.append(exchange.answer)
            return super().score(exchange)

    guard = make_guard(inline=Remote(), redact=lambda text: text.replace("30", "##"))
    guard.check(**ASKED, answer=RIGHT)
    assert seen[-1] == "The return window is ## days."


def test_a_subclass_of_quick_keeps_its_own_thresholds(make_guard):
    class Lenient(QuickScorer):
        def __init__(self):
            super().__init__()
            self.thresholds = (0.1, 1.0)

    assert make_guard(inline=Lenient()).check(**ASKED, answer=WRONG).action == "flag"


@pytest.mark.parametrize(("settings", "action"), [({}, "flag"), ({"block_at": 0.5}, "block")])
def test_scorers_of_one_name_keep_their_own_thresholds(make_guard, settings, action):
    inline, later = scoring(0.6), scoring(0.6)
    later.thresholds = (0.7, 0.8)
    guard = make_guard(inline=inline, background=later, **settings)
    verdict = guard.check(**ASKED, answer=RIGHT)
    assert guard.flush()
    assert (verdict.action, guard.get(verdict.id).background.action) == (action, "pass")


async def awaited(*_):
    return Assessment(grounding="supported")


@pytest.mark.parametrize("setting", ["inline", "background"])
@pytest.mark.parametrize("scorer", [Calls(awaited), Calls(print, load=awaited)])
def test_an_async_scorer_is_refused(make_guard, setting, scorer):
    with pytest.raises(ConfigError, match=f"{setting}: (score|load) must be a plain method"):
        make_guard(**{setting: scorer})


def test_an_async_sink_is_refused(make_guard):
    sink = Collect()
    sink.send = awaited
    with pytest.raises(ConfigError, match="sinks: send must be a plain method"):
        make_guard(sinks=[sink])
