import threading
import time
from concurrent.futures import ThreadPoolExecutor

from rag_guard.scorers.quick import QuickScorer
from rag_guard.threads import Turnstile
from tests.core.doubles import ASKED, RIGHT


class Counting(QuickScorer):
    def __init__(self):
        super().__init__()
        self.inside, self.most = [], 0

    def score(self, exchange):
        self.inside.append(exchange)
        self.most = max(self.most, len(self.inside))
        time.sleep(0.002)
        self.inside.pop()
        return super().score(exchange)


def test_a_crowd_of_threads_takes_turns_and_is_all_checked_and_stored(make_guard):
    scorer = Counting()
    guard = make_guard(inline=scorer, deadline=30)
    with ThreadPoolExecutor(200) as threads:
        verdicts = list(threads.map(lambda _: guard.check(**ASKED, answer=RIGHT), range(200)))
    assert {(verdict.action, verdict.stored) for verdict in verdicts} == {("pass", True)}
    assert scorer.most <= 4


def test_a_thread_that_hangs_inside_does_not_keep_the_others_out():
    turn, entered = Turnstile(1, patience=0.05), threading.Event()

    def enter():
        with turn():
            entered.set()

    with turn():
        threading.Thread(target=enter).start()
        assert entered.wait(30)
