"""Do the false-block bound and the interval of the ungrounded rate hold as often as they claim?

Each run draws two weeks of traffic from RAGTruth, whose labels stand in for the reviewers.
Audits are drawn, capped, weighted and turned into thresholds by the product's own functions. Only
the tables are replaced by lists, for speed; tests/review checks that both give the same audits.

At 95% confidence, each should fail in at most 16 of 200 runs.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from benchmarks import cases, report, verdicts
from rag_guard.review.calibration.labels import (
    BLOCK,
    LEVELS,
    NO_RISK,
    CalibrationData,
    WeightedAnswer,
    WeightedAnswers,
)
from rag_guard.review.calibration.proposal import Goals, propose
from rag_guard.review.estimates import AuditSample, Floats
from rag_guard.settings import Settings
from rag_guard.store import sampling
from rag_guard.store.audits import Audit
from rag_guard.types.verdict import Action, Served

RUNS, NEEDED = 200, 184
GOALS = Goals(max_false_block=0.01, reviews_per_day=300)
FILE_ROWS = 1_000
RARE = 0.03

_ACTIONS = list(Action)
_SETTINGS = Settings.model_construct()  # The defaults, whatever the environment says.


class Period(NamedTuple):
    """A run's answers, and the audits that the team gets to, on each day."""

    answers: Sequence[int] = (8_000, 9_000, 24_000, 8_000, 7_000, 2_000, 2_000) * 2
    reviews: Sequence[int] = (100, 100, 60, 100, 100, 0, 0) * 2


class Population:
    """Labelled answers, and how often each occurs."""

    def __init__(self, answers: Iterable[WeightedAnswer], ungrounded: float | None = None) -> None:
        self.answers = WeightedAnswers(answers)
        bad = self.answers.bad
        share = bad.mean() if ungrounded is None else ungrounded
        self.chances: Floats = np.where(bad, share / bad.sum(), (1 - share) / (~bad).sum())

    def draw(self, rng: np.random.Generator, size: int) -> list[WeightedAnswer]:
        return [self.answers.rows[i] for i in rng.choice(len(self.answers), size, p=self.chances)]

    def false_blocks(self, block_at: float) -> float:
        good = self.chances * self.answers.good
        return float(good[self.answers.risk >= block_at].sum() / good.sum())


@dataclass
class Result:
    runs: int = 0
    false_blocks: list[float] = field(default_factory=list)
    """The true share, in each run that proposed a threshold."""
    labels: list[int] = field(default_factory=list)
    covered: int = 0
    errors: list[float] = field(default_factory=list)
    widths: list[float] = field(default_factory=list)

    @property
    def bound_held(self) -> int:
        return sum(share <= GOALS.max_false_block for share in self.false_blocks)

    def calibrate(self, evidence: CalibrationData, population: Population) -> None:
        proposal = propose(evidence, GOALS, _SETTINGS)
        self.runs += 1
        self.labels.append(proposal.labels)
        if proposal.block_at is not None:
            self.false_blocks.append(population.false_blocks(proposal.block_at))


class Lottery:
    """What `rag_guard.store.audits` keeps in its table."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.chances: dict[tuple[int, Action], float] = {}
        self.drawn: dict[tuple[int, Action], dict[int, sampling.Candidate]] = defaultdict(dict)

    def offer(self, key: int, id: str, day: int, action: Action) -> None:
        if (candidate := sampling.candidate(id, action, self._settings)) is None:
            return
        group, before = (day, action), (day - 1, action)
        chance = self.chances.get(group) or sampling.opening_chance(
            candidate, self.chances.get(before), len(self.drawn[before])
        )
        if candidate.ticket < chance:
            drawn = self.drawn[group] | {key: candidate}
            chance = sampling.capped_chance(
                [c.ticket for c in drawn.values()], chance, candidate.cap
            )
            self.drawn[group] = {k: c for k, c in drawn.items() if c.ticket < chance}
            self.chances[group] = chance


def on_audits(population: Population, runs: int, period: Period, seed: int = 0) -> Result:
    result = Result()
    for run in range(runs):
        rng = np.random.default_rng([seed, run])
        traffic, sample = _a_period(population, rng, period, f"{seed}/{run}")
        audited = {audit.record: traffic[audit.record] for audit in sample.audits}
        unlabelled = {id(row): row._replace(grounded=None) for row in population.answers.rows}
        replayed = [unlabelled[id(answer)] for answer in traffic]
        days = len(period.answers)
        result.calibrate(
            CalibrationData.of_audits("", None, sample, audited, replayed, days), population
        )

        served = [answer.grounded for answer in traffic if answer.decided != BLOCK]
        truth = served.count(False) / len(served)
        if rate := sample.ungrounded_served(
            {**sample.traffic, "served_original": len(served)}
        ).rate:
            result.covered += rate.low <= truth <= rate.high
            result.errors.append(rate.value - truth)
            result.widths.append(rate.high - rate.low)
    return result


def on_a_file(population: Population, runs: int, seed: int = 0) -> Result:
    result, heaviest = Result(), dict.fromkeys(LEVELS.values(), 1.0)
    for run in range(runs):
        rows = WeightedAnswers(population.draw(np.random.default_rng([seed, run]), FILE_ROWS))
        result.calibrate(CalibrationData("", None, rows, heaviest, WeightedAnswers(())), population)
    return result


def _a_period(
    population: Population, rng: np.random.Generator, period: Period, name: str
) -> tuple[list[WeightedAnswer], AuditSample]:
    traffic, lottery, reached = list[WeightedAnswer](), Lottery(_SETTINGS), set[int]()
    for day, (size, reviews) in enumerate(zip(*period, strict=True)):
        for key, answer in enumerate(population.draw(rng, size), len(traffic)):
            traffic.append(answer)
            lottery.offer(key, f"{name}/{key}", day, _ACTIONS[answer.decided])
        in_turn = sorted(
            (c.turn, key) for each in lottery.drawn.values() for key, c in each.items()
        )
        reached.update([key for _, key in in_turn if key not in reached][:reviews])
    audits = [
        Audit(
            record=key,
            day=day,
            action=action,
            chance=lottery.chances[day, action],
            reached=key in reached,
            # The doubtful answers are labelled early, in order of risk. That must not count.
            grounded=traffic[key].grounded if key in reached or traffic[key].risk > 0.8 else None,
            served=Served.FALLBACK if action == Action.BLOCK else Served.ORIGINAL,
        )
        for (day, action), drawn in lottery.drawn.items()
        for key in drawn
    ]
    counts = Counter(answer.decided for answer in traffic)
    return traffic, AuditSample(audits, {action: counts[level] for action, level in LEVELS.items()})


def _row(title: str, result: Result) -> list[str]:
    target = report.Target(NEEDED * result.runs / RUNS)
    rate = [report.NOT_MEASURED] * 3
    if result.errors:
        rate = [
            f"{result.covered} ({target.judge(result.covered, '.0f')})",
            f"{100 * np.mean(result.errors):+.2f}",
            f"{100 * np.median(result.widths):.1f}",
        ]
    return [
        title,
        f"{np.median(result.labels):.0f}",
        str(len(result.false_blocks)),
        f"{result.bound_held} ({target.judge(result.bound_held, '.0f')})",
        f"{np.mean(result.false_blocks):.2%}" if result.false_blocks else report.NOT_MEASURED,
        *rate,
    ]


def _rows(answers: list[WeightedAnswer], runs: int, seed: int) -> Iterator[list[str]]:
    for share in (None, RARE):
        population = Population(answers, share)
        mix = f"{population.chances[population.answers.bad].sum():.0%} ungrounded"
        yield _row(f"Audits of two weeks, {mix}", on_audits(population, runs, Period(), seed))
        yield _row(f"A file, {mix}", on_a_file(population, runs, seed))


def main() -> None:
    parser = report.new_parser("simulation", __doc__)
    parser.add_argument("--split", choices=("measure", "fit"), default="measure")
    parser.add_argument("--scorer", default="quick")
    parser.add_argument("--runs", type=report.positive, default=RUNS)
    parser.add_argument("--limit", type=report.positive, help="use only this many answers")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    def measure() -> Iterator[str]:
        dataset = cases.FIT if args.split == "fit" else cases.SETS["qa"]._replace(task=None)
        labelled = cases.load(dataset, args.data_dir, args.limit)
        checked = verdicts.collect(args.scorer, [case.exchange for case in labelled])
        answers = [
            WeightedAnswer(
                NO_RISK if v.risk is None else v.risk, 0, LEVELS[v.action], (), not case.faulty
            )
            for case, v in zip(labelled, checked, strict=True)
        ]
        note = (
            f"{args.runs} runs with {args.scorer} on {len(answers):,} answers of RAGTruth's "
            f"{args.split} split, seed {args.seed}. The bound is {GOALS.max_false_block:.0%} of "
            "grounded answers blocked; a run that proposes nothing counts against it."
        )
        header = ["Labels from", "Labels", "Proposed", "Bound held", "Mean false blocks"]
        header += ["Interval held", "Mean error, points", "Width, points"]
        yield report.section("Calibration", note, header, _rows(answers, args.runs, args.seed))

    report.publish(parser, measure)


if __name__ == "__main__":
    main()
