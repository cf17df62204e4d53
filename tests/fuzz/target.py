"""What must hold for any text. In an input, `APART` separates answer, question and passages."""

import json
import time
import zlib
from itertools import pairwise
from pathlib import Path

from rag_guard import Masker, QuickScorer
from rag_guard.check.limits import MAX_ANSWER
from rag_guard.check.repair import trim
from rag_guard.check.request import Request
from rag_guard.check.streams.splitter import Splitter, Surroundings
from rag_guard.scorers.judge.sources import Sources
from rag_guard.scorers.text import off_topic, sentences

APART = "\x1e"
HUGE_LINES = ("word ", "1,", "a.", "x", "\x00", "\udc80", "三十", "*_`[(")

# One input in so many is also tried with a piece of it repeated, at two sizes.
_STRETCHED = 200
_LONG = 16_000
_SECONDS = 1.0

quick, mask = QuickScorer(), Masker("a key for the fuzzer")


def seeds():
    cases = (Path(__file__).parents[1] / "data/everyday.jsonl").read_text("utf-8").splitlines()
    for case in map(json.loads, cases):
        yield APART.join([case["answer"], case["question"], *case["contexts"]]).encode()
    yield b"It is\x00 30 \x80days.\x1e\x00?\x1eIt is 3\x000 \xffdays."
    yield b"# Fees\n1. **a@b.co**: +44 20 7946 0958\n\n| a | b |\n|---|---|\n|1|`x`|\x1e\x1e{}"


def run(data):
    # A byte that is not UTF-8 becomes a lone surrogate.
    text, draw = data.decode(errors="surrogateescape"), zlib.crc32(data)
    seconds = _timed(text)
    assert max(seconds.values()) < _SECONDS * (1 + len(text) / 1_000), f"too slow: {seconds}"
    if text and not draw % _STRETCHED:
        at = draw // _STRETCHED % len(text)
        stretch(text[:at], text[at : at + 1 + draw % 13].replace(APART, " "), text[at:], _LONG)


def huge_line(piece, size=MAX_ANSWER - 100):
    stretch("It is ", piece, f"{APART}How long?{APART}It is 30 days.", size)
    stretch(f"It is 30 days.{APART}How long?{APART}It is ", piece, "", size)


def stretch(before, piece, after, size):
    """Four times the text may take four times as long. A runaway pattern takes sixteen."""
    short, long = (_timed(before + piece * (n // len(piece)) + after) for n in (size // 4, size))
    slow = {
        step: f"{short[step]:.2f} s, then {seconds:.2f} s"
        for step, seconds in long.items()
        if seconds > max(_SECONDS, 10 * short[step])
    }
    assert not slow, f"{slow} on {piece!r} repeated to {size} characters after {before[-40:]!r}"


def _timed(text):
    """Takes the text through every step, and returns the processor time of each."""
    answer, question, *passages = [*text.split(APART), "", ""][: max(text.count(APART) + 1, 3)]
    exchange = Request.parse(question, answer, passages, {}).exchange
    seconds = {}

    def step(function, *arguments):
        began = time.thread_time()
        result = function(*arguments)
        seconds[function.__name__] = time.thread_time() - began
        return result

    claims = step(scoring, exchange)
    step(repairing, exchange.answer, claims)
    step(numbering, exchange)
    step(splitting, answer)
    step(masking, text)
    return seconds


def scoring(exchange):
    answer, claims = exchange.answer, quick.score(exchange).claims
    off_topic(exchange.question, answer, exchange.passages, [])
    for claim in claims:
        assert 0 <= claim.start < claim.end <= len(answer)
        assert claim.text == answer[claim.start : claim.end]
        assert all(0 <= start < end <= len(answer) for start, end in claim.marks)
        _within(claim.evidence, exchange.passages)
    return claims


def repairing(answer, claims):
    spans = sentences(answer)
    assert all(a <= b for a, b in pairwise([0, *(n for span in spans for n in span), len(answer)]))
    for keep in {0, spans[len(spans) // 2].start if spans else 0}:
        trimmed = trim(answer, claims, keep)
        assert trimmed.startswith(answer[:keep])
        assert set(trimmed) <= {*answer, *"0123456789"}


def numbering(exchange):
    sources = Sources(exchange, None, 4_000)
    shown = sources.take([exchange.answer], set(range(len(sources.pieces))))
    _within([place for place in shown.places if place], exchange.passages)


def splitting(answer):
    splitter, surroundings, released = Splitter(), Surroundings(), []
    size = 3 + len(answer) % 8
    for start in range(0, len(answer), size):
        for sentence in splitter.complete() if splitter.add(answer[start : start + size]) else ():
            assert sentence
            splitter.take(len(sentence))
            surroundings.add(sentence)
            released.append(sentence)
    assert "".join(released) + splitter.text == answer


def masking(text):
    assert len(mask(text)) == len(text)


def _within(evidence, passages):
    for each in evidence:
        assert 0 <= each.passage < len(passages)
        assert 0 <= each.start < each.end <= len(passages[each.passage])


if __name__ == "__main__":
    # Here and not under the fuzzer, whose instrumented code is several times slower.
    quick.load()
    for piece in HUGE_LINES:
        print(f"one huge line of {piece!r}", flush=True)
        huge_line(piece)
