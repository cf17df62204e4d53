"""What a saved run holds, a header and then one result per row, and what those add up to."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict

from rag_guard._util import stats
from rag_guard.types.assessment import Share, Span
from rag_guard.types.exchange import Model, Text

VERSION = 1
"""Of the format. Raise it when an older release would misread a new run."""

ABSTAINED = "the answer abstains"
NO_CLAIMS = "the answer makes no claim"
DECLINED = (ABSTAINED, NO_CLAIMS)
UNDECIDED = "the scorer decided no claim"
"""Gates find these causes in saved runs, so their words are part of the format."""
UNREADABLE = "the row could not be read"

ANSWERED = "answered"
"""In a comparison: the share of answers that claim something."""

COVERAGE = {
    "faithfulness": "coverage",
    "hallucination_rate": "coverage",
    "context_recall": "context_recall.coverage",
}
"""The metrics that count decided claims alone, each with the score that says how many those are."""

ADVICE = {
    "retrieval_missed": (
        "Retrieval missed it. Check that the document is indexed; then try other chunk sizes, "
        "hybrid search or query rewriting."
    ),
    "ranked_low": "Retrieval found it but ranked it low. Add a reranker, or pass more passages on.",
    "generator_ignored": (
        "The generator had relevant passages, and ignored them or went beyond them. Tell it to "
        "answer from the passages alone, give it fewer of them, or try a stronger model."
    ),
    "off_topic": "The answer is beside the question. Put the question last in the prompt.",
    "wasted_hops": "A hop added nothing. Stop earlier, or show the planner what it already has.",
    "poor_answer": "The answer fell short of its criteria. The row's reasons say how.",
}
"""What to do about each diagnosis."""
_LOWER_IS_BETTER = ("hallucination_rate", "multi_hop.wasted_hops", "blocked")
BINS = 10


def lower_is_better(name: str) -> bool:
    return name in _LOWER_IS_BETTER


class Extremes(NamedTuple):
    """A row's score if all its undecided claims were faults, and if none were."""

    worst: float
    best: float


class _Stored(Model):
    # A later release may add fields without raising the version.
    model_config = ConfigDict(extra="ignore")


class Header(_Stored):
    format: Literal["rag-guard run"]
    version: int
    created_at: datetime
    source: Text | None
    methods: dict[str, Text]
    """How each metric was measured. Scores compare only where this is the same."""
    settings: dict[str, Any]


class RowResult(_Stored):
    """The scores of one row, and enough of its text to see why."""

    row: int
    digest: str
    """Of all that the row holds, to tell on resuming whether it has changed."""
    case: str = ""
    """The same for rows that ask the same, to pair runs without ids."""
    id: Text | None = None
    question: Text | None = None
    answer: Text | None = None
    scores: dict[str, Share] = {}  # noqa: RUF012 - pydantic copies defaults
    """By metric, and by part of a metric, as in "quality.accuracy"."""
    unscored: dict[str, Text] = {}  # noqa: RUF012
    """The cause, for each metric that has no score."""
    retryable: bool = False
    """Whether another try could score more."""
    reasons: tuple[Text, ...] = ()
    faults: tuple[str, ...] = ()
    """The kind of each unsupported claim."""
    marks: tuple[Span, ...] = ()
    """The unsupported words of the answer."""
    hops: tuple[dict[str, float], ...] = ()
    diagnosis: str | None = None
    passages: tuple[Text, ...] = ()
    """The start of the first passages, for rows with a diagnosis."""
    evidence: tuple[Text, ...] = ()
    """For those rows, what each unsupported claim was compared with."""
    ground_truth: Text | None = None
    """For those rows too."""
    columns: dict[str, Any] = {}  # noqa: RUF012
    """The row's short extra columns, to break results down by."""
    users: tuple[str, ...] = ()
    """A hash of each user's id in the row, for `purge`: `columns` are cut short and masked."""
    error: Text | None = None
    """Why the row could not be read."""

    @property
    def name(self) -> str:
        return self.id or f"row {self.row}"

    @property
    def metrics(self) -> set[str]:
        """Those with a score, or a cause for having none."""
        return {name.partition(".")[0] for name in self.scores} | self.unscored.keys()

    def extremes(self) -> dict[str, Extremes]:
        """For each metric of `COVERAGE` for which the scorer read the row's claims."""
        found = {}
        for name, beside in COVERAGE.items():
            if name in self.scores or self.unscored.get(name) == UNDECIDED:
                score, decided = self.scores.get(name, 0), self.scores.get(beside, 1)
                if lower_is_better(name):
                    found[name] = Extremes(score if decided == 1 else 1, score)
                else:
                    found[name] = Extremes(score * decided, score * decided + (1 - decided))
        return found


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
