"""Measure what a guarded stream lets out, and how long its reader waits. It needs no key."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean, median

from openai import OpenAI

from benchmarks import report
from benchmarks.cases import SETS, Case, load
from rag_guard import Action, Guard, GuardedStream, Judge, QuickScorer
from rag_guard.scorers.text import sentences
from tests.judge.openai_server import KEY, OpenAIServer, completion, ruling, verdicts

TOKENS_PER_SECOND, TOKEN_CHARS, CALL_SECONDS = 50, 4, 0.6
_JUDGED, _AT_ONCE = 30, 3
_SETS = {"Assistants": SETS["langchain"], "RAGTruth QA": SETS["qa"]}


class Model:
    """The tokens of an answer, at the pace of a model if `paced`."""

    def __init__(self, answer: str, *, paced: bool = False) -> None:
        self._answer, self._paced = answer, paced
        self.written = 0
        self.started = self.ended = time.monotonic()

    def __iter__(self) -> Iterator[str]:
        for count, token in enumerate(re.findall(f".{{1,{TOKEN_CHARS}}}", self._answer, re.S), 1):
            if self._paced:
                time.sleep(max(self.started + count / TOKENS_PER_SECOND - time.monotonic(), 0))
            self.written, self.ended = self.written + len(token), time.monotonic()
            yield token


def seconds_of(characters: float) -> float:
    return characters / TOKEN_CHARS / TOKENS_PER_SECOND


def stream(guard: Guard, case: Case, model: Model) -> GuardedStream:
    texts = case.exchange
    return guard.stream(
        model, question=texts.question, contexts=texts.contexts, history=texts.history
    )


def held(title: str, cases: Sequence[Case]) -> list[str]:
    """By `quick`. Waits are counted in characters, so that the machine does not matter."""
    waits, blocked, leaked = [], 0, 0
    with Guard(store=False, deadline=600) as guard:
        for case in cases:
            answer = case.exchange.answer
            pieces = stream(guard, case, model := Model(answer))
            # How much the model had written when each piece came out.
            seen = [(piece, model.written) for piece in pieces]
            verdict = pieces.verdict
            if verdict.action == Action.BLOCK:
                blocked += 1
                leaked += any(
                    c.faulty and verdict.text.startswith(answer[: c.end]) for c in verdict.claims
                )
                continue
            last = len(answer) - len(seen[-1][0])
            first_held = next((end for _, end in sentences(answer) if end > last), len(answer))
            waits.append(seconds_of(len(answer.rstrip()) - first_held))
    paused = [wait for wait in waits if wait > seconds_of(40)]
    pause = f"{median(paused):.1f} s, {max(paused):.1f} s" if paused else report.NOT_MEASURED
    return [
        title,
        f"{len(cases)}",
        f"{leaked} of {blocked}",
        f"{len(paused) / len(waits):.1%}",
        pause,
    ]


def judged(title: str, cases: Sequence[Case]) -> list[str]:
    """By a judge on loopback that supports every sentence, in real time."""

    def supporting(call):
        reply = verdicts(*(ruling(n + 1, quotes=[1]) for n in range(len(call.claims))))(call)
        replies.append(text := json.dumps(reply, separators=(",", ":")))
        return completion(text, delay=CALL_SECONDS)

    def waits(guard: Guard, case: Case) -> tuple[float, float]:
        model = Model(case.exchange.answer, paced=True)
        times = [time.monotonic() for _ in stream(guard, case, model)]
        first_sentence = seconds_of(sentences(case.exchange.answer)[0].end)
        return times[0] - model.started - first_sentence, times[-1] - model.ended

    replies: list[str] = []
    with OpenAIServer(supporting) as server, ThreadPoolExecutor(_AT_ONCE) as threads:
        judge = Judge("judge", client=OpenAI(base_url=server.url, api_key=KEY))
        # Language tables and the SDK are loaded first, as in a server that has been running.
        for case in cases:
            QuickScorer().score(case.exchange)
        judge.score(cases[0].exchange)
        del server.calls[:], replies[:]
        with Guard(inline=judge, store=False) as guard:
            firsts, lasts = zip(*threads.map(partial(waits, guard), cases), strict=True)
    sent = sum(len(m["content"]) for call in server.calls for m in call.body["messages"])
    in_calls = [
        f"{median(each) / CALL_SECONDS:.2f}, {max(each) / CALL_SECONDS:.2f}"
        for each in (firsts, lasts)
    ]
    totals = (len(server.calls), sent, sum(map(len, replies)))
    length = fmean(len(case.exchange.answer) for case in cases)
    return [title, f"{length:,.0f}", *in_calls, *(f"{n / len(cases):,.1f}" for n in totals)]


def main() -> None:
    parser = report.new_parser("streams", __doc__)
    parser.add_argument("--limit", type=report.positive, help="a fixed sample of this many answers")
    args = parser.parse_args()

    def publish() -> Iterator[str]:
        pace = f"The model writes {TOKENS_PER_SECOND} tokens of {TOKEN_CHARS} characters a second."
        yield report.section(
            "Streams under quick",
            f"{pace} A stream is held from its first doubtful sentence to its end.",
            ["Set", "Answers", "Blocked, but sent a fault", "Served, but held", "Median, longest"],
            [held(title, load(each, args.data_dir, args.limit)) for title, each in _SETS.items()],
        )
        size = min(args.limit or _JUDGED, _JUDGED)
        waits = ["First words, after the first sentence", "Last words, after the model's end"]
        yield report.section(
            "Streams under a judge",
            f"{pace} Waits are in calls of {CALL_SECONDS} s: the median and the longest.",
            ["Set", "Characters", *waits, "Calls", "Characters sent", "Characters received"],
            [judged(title, load(each, args.data_dir, size)) for title, each in _SETS.items()],
        )

    report.publish(parser, publish)


if __name__ == "__main__":
    main()
