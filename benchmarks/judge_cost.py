"""Print what the judge sends per answer, counted at a server on loopback. It needs no key."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from statistics import fmean

from openai import OpenAI

from benchmarks import report
from benchmarks.cases import FIT, SETS, BenchmarkError, Case, load
from benchmarks.report import Target
from rag_guard import Judge
from tests.judge.openai_server import KEY, OpenAIServer

SPLITS = {"measure": SETS["qa"], "fit": FIT._replace(task="qa")}
CALLS, CHARACTERS = Target(1, at_most=True), Target(4_500, at_most=True)


def measure(cases: Sequence[Case]) -> dict[str, list[int]]:
    """Per answer, without a cache. One with no claims makes no call, and has no characters."""
    figures: dict[str, list[int]] = {"calls": [], "input": [], "messages": [], "with schema": []}
    with OpenAIServer() as server:
        judge = Judge("judge", client=OpenAI(base_url=server.url, api_key=KEY))
        for case in cases:
            server.calls.clear()
            judge.score(exchange := case.exchange)
            figures["calls"].append(len(bodies := [call.body for call in server.calls]))
            if bodies:
                messages = sum(len(m["content"]) for body in bodies for m in body["messages"])
                schemas = (json.dumps(b["response_format"], separators=(",", ":")) for b in bodies)
                texts = (exchange.question, exchange.answer, *exchange.passages)
                figures["input"].append(sum(map(len, texts)))
                figures["messages"].append(messages)
                figures["with schema"].append(messages + sum(map(len, schemas)))
    if not figures["messages"]:
        raise BenchmarkError("no answer reached the judge")
    return figures


def sections(figures: dict[str, list[int]], split: str) -> Iterator[str]:
    def row(title: str, values: list[int], style: str, target: Target | None = None) -> list[str]:
        mean = fmean(values)
        judged = target.judge(mean, ",") if target else ""
        return [title, f"{mean:{style}}", f"{max(values):,}", judged]

    calls = [count for count in figures["calls"] if count]
    yield report.section(
        "What the judge sends",
        f"RAGTruth QA, {split} split: means over the {len(calls):,} of {len(figures['calls']):,} "
        "answers that needed a call. The others have no claims.",
        ["Per answer", "Mean", "Most", "Target"],
        [
            row("calls", calls, ".3f", CALLS),
            row("characters of question, passages and answer", figures["input"], ",.0f"),
            row("characters of messages", figures["messages"], ",.0f"),
            row("characters of messages and schema", figures["with schema"], ",.0f", CHARACTERS),
        ],
    )


def main() -> None:
    parser = report.new_parser("judge_cost", __doc__)
    parser.add_argument("--split", choices=SPLITS, default="measure")
    parser.add_argument("--limit", type=report.positive, help="a fixed sample of this many answers")
    args = parser.parse_args()

    def publish() -> Iterator[str]:
        return sections(measure(load(SPLITS[args.split], args.data_dir, args.limit)), args.split)

    report.publish(parser, publish)


if __name__ == "__main__":
    main()
