"""Adds up the results of a run, or of one group of its rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from rag_guard.evaluation import stats
from rag_guard.evaluation.results import RowResult

BINS = 10


class Mean(NamedTuple):
    """A mean over the scored rows, with its 95% interval. `None` where no row was scored."""

    mean: float | None
    low: float | None
    high: float | None
    scored: int
    unscored: int


class Summary:
    def __init__(self, metrics: Iterable[str]) -> None:
        self.rows = 0
        self.causes: dict[str, Counter[str]] = {name: Counter() for name in metrics}
        """Why rows are unscored, by metric."""
        self.diagnoses: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        """Unsupported claims by kind."""
        self.faulty_answers: Counter[str] = Counter()
        """Answers with at least one claim of a kind."""
        self.histograms: dict[str, Counter[int]] = defaultdict(Counter)
        self.faulty = 0
        """Answers with at least one unsupported claim."""
        self.undecided = 0
        """Answers with at least one undecided claim."""
        self.at_worst: dict[str, stats.Moments] = defaultdict(stats.Moments)
        """By metric, the scores if every undecided claim were a fault."""
        self._tallies: dict[str, stats.Moments] = defaultdict(stats.Moments)

    def add(self, result: RowResult) -> None:
        self.rows += 1
        for name, score in result.scores.items():
            self._tallies[name].add(score)
            self.histograms[name][min(int(score * BINS + 1e-9), BINS - 1)] += 1
        self.undecided += result.scores.get("coverage", 1) < 1
        for name, extremes in result.extremes().items():
            self.at_worst[name].add(extremes.worst)
        for name, cause in result.unscored.items():
            self.causes[name][cause] += 1
        if result.diagnosis:
            self.diagnoses[result.diagnosis] += 1
        if result.faults:
            self.faulty += 1
            self.faults.update(result.faults)
            self.faulty_answers.update(set(result.faults))

    @property
    def metrics(self) -> dict[str, Mean]:
        return {name: self.estimate(name) for name in self.causes}

    @property
    def parts(self) -> dict[str, Mean]:
        return {name: self.estimate(name) for name in self._tallies if name not in self.causes}

    @property
    def every(self) -> dict[str, Mean]:
        """Each metric, followed by its parts."""
        order, both = list(self.causes), self.metrics | self.parts
        return {n: both[n] for n in sorted(both, key=lambda n: order.index(n.partition(".")[0]))}

    def estimate(self, name: str) -> Mean:
        if not (tally := self._tallies.get(name)):
            return Mean(None, None, None, 0, self.rows)
        return Mean(*stats.mean(tally), int(tally.count), self.rows - int(tally.count))

    def data(self) -> dict[str, Any]:
        return {
            "metrics": {name: each._asdict() for name, each in self.metrics.items()},
            "parts": {name: each._asdict() for name, each in self.parts.items()},
            "rows": self.rows,
            "undecided": self.undecided,
            "unscored": {name: dict(causes) for name, causes in self.causes.items() if causes},
            "faults": {
                kind: {"claims": claims, "answers": self.faulty_answers[kind]}
                for kind, claims in self.faults.most_common()
            },
            "diagnoses": dict(self.diagnoses.most_common()),
        }
