"""Scorers and sinks whose results a test can dictate, and one small exchange."""

import threading
import time

from rag_guard import Assessment, Claim, Delivery
from rag_guard.scorers.text import sentences

PASSAGE = "The return window is 30 days. Refunds are paid to the original card."
ASKED = {"question": "How long is the return window?", "contexts": [PASSAGE]}
RIGHT = "The return window is 30 days."
WRONG = "The return window is 60 days."


class ByWord:
    """Blocks a sentence with "FALSE", flags one with "DOUBTFUL", and cannot decide "PERHAPS"."""

    name = "by_word"

    def __init__(self):
        self.seen = []

    def score(self, exchange):
        self.seen.append(exchange)
        claims = []
        for start, end in sentences(exchange.answer):
            text = exchange.answer[start:end]
            risk = 0.99 if "FALSE" in text else 0.6 if "DOUBTFUL" in text else 0.01
            status = "supported" if risk < 0.5 else "unsupported"
            reason = "so marked"
            if "PERHAPS" in text:
                status, risk, reason = "undecided", 0.2, "it is reworded"
            claims.append(
                Claim(text=text, start=start, end=end, status=status, risk=risk, reason=reason)
            )
        return Assessment.of(claims, risk=max((claim.risk for claim in claims), default=None))


class Calls:
    """A scorer that is one function."""

    name = "calls"

    def __init__(self, function, **attributes):
        self.score = function
        vars(self).update(attributes)


def scoring(risk):
    grounding = "supported" if risk < 0.5 else "unsupported"
    return Calls(lambda _: Assessment(grounding=grounding, risk=risk, faithfulness=1 - risk))


class Held:
    """A scorer that waits until it is let go."""

    name = "held"

    def __init__(self):
        self.entered, self.go = threading.Event(), threading.Event()

    def score(self, exchange):
        self.entered.set()
        self.go.wait(60)
        return Assessment(grounding="supported", risk=0.0)


class Collect:
    name = "collect"

    def __init__(self):
        self.scores = []

    def send(self, scores):
        self.scores += scores
        return [Delivery(status="accepted")] * len(scores)


def fail(*_):
    raise RuntimeError("private words")


def eventually(condition, seconds=30):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)
    return result
