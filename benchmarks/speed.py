"""Print what a check costs on RAGTruth QA, as ratios of medians against the plain way."""

from __future__ import annotations

import os
import platform
import random
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import report, stats
from benchmarks.cases import FIT, SETS, BenchmarkError, Case, load
from benchmarks.report import Target
from benchmarks.runners import SCORERS, Timing, runner
from rag_guard.types.exchange import Exchange, Passage

XSMALL = "cross-encoder/nli-deberta-v3-xsmall"
GROWTH = 10
_SPEED_UP = {"quick": Target(250), "local": Target(10)}
_MEMORY_MB = {"quick": Target(150, at_most=True), "local": Target(1500, at_most=True)}
_TAIL = Target(5, at_most=True)
_SCALING = Target(12, at_most=True)

Sources = list[list[Exchange]]
"""The answers to each context."""
Timings = dict[str, list[Timing]]


class Trial(NamedTuple):
    """One exchange as it is, with `GROWTH` times the context, and with as much more answer."""

    usual: Exchange
    context: Exchange
    answer: Exchange


def distinct_sources(cases: Iterable[Case], seen: Iterable[Exchange] = ()) -> Sources:
    """The sources in a seeded order, less any that repeats a passage, which a cache would know."""
    groups = defaultdict(list)
    for case in cases:
        groups[case.source].append(case.exchange)
    shuffler = random.Random(0)
    passages = {text for exchange in seen for text in exchange.passages}
    sources = []
    for answers in shuffler.sample(list(groups.values()), len(groups)):
        if passages.isdisjoint(answers[0].passages):
            passages.update(answers[0].passages)
            sources.append(shuffler.sample(answers, len(answers)))
    return sources


def trials(sources: Sources) -> Iterator[Trial]:
    """Grow exchanges with real text that does not repeat, until the passages run out."""
    unused = iter(sources)
    for answers in unused:
        usual = answers[0]
        others = (text for source in unused for text in source[0].passages)
        passages = _fill(chain(usual.passages, others), GROWTH * sum(map(len, usual.passages)))
        # The other answers to the same passages come first: they are what a long answer is like.
        texts = (exchange.answer for source in (answers, *sources) for exchange in source)
        lines = dict.fromkeys(f"{line}\n" for text in texts for line in text.splitlines())
        answer = _fill(lines, GROWTH * len(usual.answer))
        if passages and answer:
            yield Trial(
                usual,
                usual.model_copy(update={"contexts": tuple(Passage(text=t) for t in passages)}),
                usual.model_copy(update={"answer": "".join(answer)}),
            )


def _fill(texts: Iterable[str], size: int) -> list[str] | None:
    """The first `size` characters of `texts`, if there are that many."""
    taken = []
    for text in texts:
        taken.append(text[:size])
        size -= len(text)
        if size <= 0:
            return taken
    return None


def _race(
    models: dict[str, str], sample: Sequence[Exchange], warm_up: Sequence[Exchange]
) -> Timings:
    """Every detector takes each answer in turn, so that the machine's moods hit all alike."""
    timings: Timings = defaultdict(list)
    with ExitStack() as stack:
        runners = {
            name: stack.enter_context(runner(name, warm_up if name in SCORERS else warm_up[:1]))
            for name in dict.fromkeys([*models, *models.values()])
        }
        for done, exchange in enumerate(sample, 1):
            for name, run in runners.items():
                timings[name].append(run(exchange))
            print(f"against the plain way: {done} of {len(sample)}", file=sys.stderr)
    return timings


def _tail(sources: Sources, rounds: int, warm_up: Sequence[Exchange]) -> list[Timing]:
    """`quick` on many answers. Each round of one answer per source gets a new process."""
    timings = []
    for index in range(min(rounds, max(map(len, sources)))):
        print(f"quick on every source: round {index + 1}", file=sys.stderr)
        with runner("quick", warm_up) as run:
            timings += [run(answers[index]) for answers in sources if index < len(answers)]
    return timings


def _scaling(scorer: str, grown: Sequence[Trial], warm_up: Sequence[Exchange]) -> Timings:
    print(f"{scorer} on {GROWTH} times the text", file=sys.stderr)
    timings: Timings = defaultdict(list)
    with ExitStack() as stack:
        runners = {size: stack.enter_context(runner(scorer, warm_up)) for size in Trial._fields}
        for trial in grown:
            for size, run in runners.items():
                timings[size].append(run(getattr(trial, size)))
    return timings


def sections(data_dir: Path, scorers: Sequence[str], answers: int, rounds: int) -> Iterator[str]:
    """Measure, and report as markdown."""
    warm_up = [case.exchange for case in load(FIT._replace(task="qa"), data_dir, limit=3)]
    sources = distinct_sources(load(SETS["qa"], data_dir), warm_up)
    grown = list(islice(trials(sources), max(1, answers // 2)))
    if not grown:
        raise BenchmarkError(f"too few distinct sources to build {GROWTH} times the context")
    yield _hardware()

    models = {scorer: _model_of(scorer) for scorer in scorers}
    race = _race(models, [source[0] for source in sources[:answers]], warm_up)
    tail = _tail(sources, rounds, warm_up) if "quick" in scorers else []
    scaling = {scorer: _scaling(scorer, grown, warm_up) for scorer in scorers}

    rows = [
        _ratio_row(f"{scorer} against {model}", race[model], race[scorer], _SPEED_UP[scorer])
        for scorer, model in models.items()
    ]
    note = (
        "The plain way is a float32 transformers pipeline that reads every sentence against the"
        " whole context. A scorer's time is a whole `Guard.check`, its SQLite store included, on"
        " passages that its process has not seen. Times are medians; brackets hold 95% intervals."
    )
    header = ["", "Answers", "Plain way", "Guard", "Times faster", "Target"]
    yield report.section("Speed", note, header, rows)
    if tail:
        yield _tail_section(tail)

    rows = [
        _ratio_row(f"{scorer}, {GROWTH} times the {size}", sizes[size], sizes["usual"], _SCALING)
        for scorer, sizes in scaling.items()
        for size in ("context", "answer")
    ]
    note = "Grown, by characters, with other passages and answers of the set; no text repeats."
    header = ["", "Answers", "Grown", "As it is", "Times the cost", "Target"]
    yield report.section("Scaling", note, header, rows)

    # The race's process may have had to download and prepare the model, so it is left out.
    every = {scorer: [*chain(*sizes.values())] for scorer, sizes in scaling.items()}
    every.get("quick", []).extend(tail)
    yield _footprint(every)
    checks = [*chain(*every.values(), *(race[scorer] for scorer in scorers))]
    if incomplete := sum(not timing.complete for timing in checks):
        yield f"**{incomplete} of {len(checks):,} timed checks were incomplete or not stored.**"
    else:
        yield f"All {len(checks):,} timed checks were complete and stored."


def _model_of(scorer: str) -> str:
    if scorer == "quick":
        return XSMALL
    from rag_guard.scorers.local.hub import REPOSITORY

    return REPOSITORY


def _ratio_row(title: str, above: list[Timing], below: list[Timing], target: Target) -> list[str]:
    seconds = [[timing.seconds for timing in timings] for timings in (above, below)]
    ratio = stats.median_ratio(*seconds)
    medians = [_ms(np.median(times)) for times in seconds]
    judged = target.judge(ratio.value if ratio else None, "g")
    return [title, str(len(above)), *medians, report.show(ratio, ".1f"), judged]


def _tail_section(timings: list[Timing]) -> str:
    median, p99 = np.percentile([timing.seconds for timing in timings], [50, 99])
    row = [f"{len(timings):,}", _ms(median), _ms(p99), f"{p99 / median:.1f}"]
    header = ["Answers", "Median", "p99", "p99 / median", "Target"]
    note = "`Guard().check`, store included, each time on passages that its process has not seen."
    return report.section("Slow checks", note, header, [[*row, _TAIL.judge(p99 / median, "g")]])


def _footprint(timings: Timings) -> str:
    rows = []
    for scorer, taken in timings.items():
        peak = max((t.peak_mb for t in taken if t.peak_mb), default=None)
        threads = max((t.threads for t in taken if t.threads), default=None)
        memory, count = (f"{n:,.0f}" if n else report.NOT_MEASURED for n in (peak, threads))
        rows.append([scorer, memory, _MEMORY_MB[scorer].judge(peak, ","), count])
    note = "The most that a whole process held, grown texts included. Measured on Linux only."
    return report.section("Memory and threads", note, ["", "Peak MB", "Target", "Threads"], rows)


def _hardware() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    facts = [
        named[1] if named else platform.processor() or platform.machine(),
        f"{cores} cores",
        f"{platform.system()} {platform.machine()}",
        f"Python {platform.python_version()}",
    ]
    if threads := os.getenv("OMP_NUM_THREADS"):
        facts.append(f"OMP_NUM_THREADS={threads}")
    if sys.platform != "win32":
        facts.append(f"load average {os.getloadavg()[0]:.1f} at the start")
    return f"Hardware: {', '.join(facts)}."


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.new_parser("speed", __doc__)
    parser.add_argument("--scorer", nargs="+", action="extend", choices=SCORERS)
    parser.add_argument(
        "--answers",
        type=report.positive,
        default=14,
        help="size of the seeded sample for the plain way; half as many are grown (default: 14)",
    )
    parser.add_argument(
        "--rounds",
        type=report.positive,
        default=4,
        help="answers per source behind the p99 (default: 4)",
    )
    args = parser.parse_args(argv)
    scorers = args.scorer or SCORERS
    report.publish(parser, lambda: sections(args.data_dir, scorers, args.answers, args.rounds))


if __name__ == "__main__":
    main()
