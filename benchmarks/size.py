"""Print what big contexts, crowds and streams cost, as ratios of CPU time within one run."""

from __future__ import annotations

import gzip
import json
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import report
from benchmarks.cases import BUILD, BenchmarkError
from benchmarks.report import Target
from benchmarks.runners import isolate
from rag_guard import Guard
from rag_guard.scorers.text import sentences
from training.datasets import Case, load_fit

_PASSES = Target(8, at_most=True)
_STREAM = Target(2, at_most=True)
_NONE = Target(0, at_most=True)
_CROWD = 16
_LENGTH = 4_000
_WORD = re.compile(r"\w+")
_TOKEN = re.compile(r"\s*(?:\w+|\S)|\s+")
_SHORT_SENTENCE = re.compile(r"[A-Z].{50,200}\.")
_FIRST = ("Anna", "Bruno", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jana")
_LAST = ("Berg", "Costa", "Dietz", "Eze", "Fontaine", "Gill", "Haas", "Ito", "Juric", "Kaya")
_CITIES = ("Lisbon", "Oslo", "Graz", "Leeds", "Turin", "Ghent", "Brno", "Malmo")

Arguments = dict[str, Any]


class Inputs:
    """Makes the arguments of checks. No passage repeats, since a cache would know it."""

    def __init__(self, data_dir: Path) -> None:
        try:
            self.cases = [case for case in load_fit(data_dir, "ragtruth") if case.task == "qa"]
            with gzip.open(
                data_dir / "corpus/ragtruth-sources.jsonl.gz", "rt", encoding="utf-8"
            ) as lines:
                rows = [json.loads(line) for line in lines]
        except OSError as error:
            raise BenchmarkError(f"cannot read the data: {error}") from None
        self._news = [text for row in rows if row["task"] == "summary" for text in row["contexts"]]
        self._snippets = [text for row in rows if row["task"] == "qa" for text in row["contexts"]]
        self.random = random.Random(0)

    def usual(self) -> Arguments:
        case: Case = self.random.choice(self.cases)
        asked = case.exchange
        return {
            "question": asked.question,
            "answer": asked.answer,
            "contexts": list(asked.passages),
        }

    def snippets(self, count: int) -> Arguments:
        given = self.usual()
        given["contexts"] += self.random.sample(self._snippets, count - len(given["contexts"]))
        return given

    def articles(self, count: int = 100) -> Arguments:
        """A real answer, whose passages each open one of `count` articles."""
        given = self.usual()
        openings = given["contexts"] + [""] * (count - len(given["contexts"]))
        texts = ["\n".join([text, *self.random.sample(self._news, 8)]) for text in openings]
        return given | {"contexts": [text.strip()[:_LENGTH] for text in texts]}

    def extract(self, count: int = 20) -> Arguments:
        """A long answer that copies short sentences, so that a stream checks and releases each."""
        texts = self.random.sample(self._news, count)
        found = (text[start:end] for text in texts for start, end in sentences(text))
        short = [each for each in found if _SHORT_SENTENCE.fullmatch(each)]
        return {"question": "What happened?", "answer": " ".join(short[:30]), "contexts": texts}

    def result(self, size: int = 200_000) -> Arguments:
        """An agent's answer about two rows of a tool's result."""
        orders = [self._order(number) for number in range(size // 160)]
        text = json.dumps({"count": len(orders), "orders": orders})
        one, two = self.random.sample(orders, 2)
        call = {"name": "list_orders", "arguments": '{"shop": "north", "year": 2025}'}
        return {
            "messages": [
                {"role": "user", "content": f"What about {one['id']} and {two['id']}?"},
                {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]},
                {"role": "tool", "tool_call_id": "1", "content": text},
            ],
            "answer": f"Order {one['id']} of {one['customer']} is {one['status']}. "
            f"Its total is ${one['total_usd']:.2f}. "
            f"Order {two['id']} goes to {two['city']} and has {two['items']} items.",
        }

    def _order(self, number: int) -> dict[str, Any]:
        choice, between = self.random.choice, self.random.randrange
        return {
            "id": f"ORD-{10_000 + number}",
            "customer": f"{choice(_FIRST)} {choice(_LAST)}",
            "city": choice(_CITIES),
            "status": choice(("shipped", "pending", "delivered", "cancelled")),
            "placed_on": f"2025-{between(1, 13):02}-{between(1, 29):02}",
            "items": between(2, 9),
            "total_usd": between(500, 90_000) / 100,
        }


def _cpu(run: Callable[..., object], *args: Any) -> float:
    started = time.process_time()
    run(*args)
    return time.process_time() - started


def _fresh(given: Arguments, mark: int) -> Arguments:
    """With passages that the guard has not seen, by the spaces at their end."""
    if "messages" in given:
        *rest, result = given["messages"]
        return given | {"messages": [*rest, result | {"content": result["content"] + " " * mark}]}
    return given | {"contexts": [text + " " * mark for text in given["contexts"]]}


def _check(guard: Guard, given: Arguments) -> None:
    verdict = guard.check(**given)
    if verdict.cause or not verdict.stored:
        raise BenchmarkError(f"a timed check was incomplete: {verdict.cause or 'not stored'}")


def _stream(guard: Guard, given: Arguments, tokens: Sequence[str]) -> None:
    stream = guard.stream(tokens, **{key: each for key, each in given.items() if key != "answer"})
    list(stream)


def _against_a_pass(
    guard: Guard, title: str, make: Callable[[], Arguments], rounds: int
) -> list[str]:
    passes, checks = [], []
    for mark in range(rounds):
        given = _fresh(make(), mark)
        texts = given.get("contexts") or [given["messages"][-1]["content"]]
        passes.append(_cpu(lambda texts: [len(_WORD.findall(text)) for text in texts], texts))
        checks.append(_cpu(_check, guard, given))
    return _row(title, checks, passes, _PASSES)


def _against_a_check(
    guard: Guard, title: str, make: Callable[[], Arguments], rounds: int
) -> list[str]:
    checks: list[float] = []
    streams: list[float] = []
    for mark in range(0, 20 * rounds, 2):
        given = make()
        # This also teaches the lexicon its words, which would else count against the first.
        if guard.check(**_fresh(given, 100 * rounds + mark)).action == "block":
            continue  # Its stream would stop early.
        checks.append(_cpu(_check, guard, _fresh(given, mark + 1)))
        tokens = _TOKEN.findall(given["answer"])
        streams.append(_cpu(_stream, guard, _fresh(given, mark + 2), tokens))
        if len(streams) == rounds:
            break
    return _row(title, streams, checks, _STREAM)


def _row(title: str, above: list[float], below: list[float], target: Target) -> list[str]:
    ratio = median(a / b for a, b in zip(above, below, strict=True))
    times = [f"{1000 * median(each):,.1f} ms" for each in (above, below)]
    return [title, *times, f"{ratio:.1f}", target.judge(ratio, "g")]


def _crowd(title: str, make: Callable[[], Arguments]) -> list[str]:
    crowd = [make() for _ in range(_CROWD)]
    with Guard() as guard, ThreadPoolExecutor(_CROWD) as threads:
        started = time.perf_counter()
        verdicts = list(threads.map(lambda given: guard.check(**given), crowd))
        seconds = time.perf_counter() - started
    unchecked = sum(verdict.grounding == "unchecked" for verdict in verdicts)
    return [title, f"{seconds:.1f} s", str(unchecked), _NONE.judge(unchecked, "g")]


def sections(data_dir: Path, rounds: int) -> Iterator[str]:
    """Measure, and report as markdown."""
    inputs = Inputs(data_dir)
    big: dict[str, Callable[[], Arguments]] = {
        f"100 passages of {_LENGTH:,} characters": inputs.articles,
        "A JSON result of 200 KB": inputs.result,
    }
    every = {"RAGTruth QA": inputs.usual, "20 short passages": lambda: inputs.snippets(20)}
    every |= big | {"30 sentences from 20 articles": inputs.extract}
    BUILD.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILD) as folder, chdir(folder):
        isolate(folder)
        with Guard(deadline=60, mode="enforce") as guard:
            for make in every.values():
                _check(guard, make())
            rows = [_against_a_pass(guard, *each, rounds) for each in big.items()]
            note = "A whole `Guard.check`, with its SQLite store, against `re.findall(r'\\w+')`."
            yield report.section("Size", note, ["", "Check", "One pass", "Times", "Target"], rows)
            rows = [_against_a_check(guard, *each, rounds) for each in every.items()]
            note = "`Guard.stream` in enforce mode, word by word, on answers that are not blocked."
            yield report.section("Streams", note, ["", "Stream", "Check", "Times", "Target"], rows)
        rows = [_crowd(*each) for each in big.items()]
        note = f"{_CROWD} threads check at once, within the default deadline."
        yield report.section("Crowds", note, ["", "All done in", "Unchecked", "Target"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.new_parser("size", __doc__)
    parser.add_argument(
        "--rounds", type=report.positive, default=15, help="answers per median (default: 15)"
    )
    args = parser.parse_args(argv)
    report.publish(parser, lambda: sections(args.data_dir.resolve(), args.rounds))


if __name__ == "__main__":
    main()
