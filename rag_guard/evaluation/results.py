"""What a saved run holds: a header, then one result per row."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict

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

_LOWER_IS_BETTER = ("hallucination_rate", "multi_hop.wasted_hops", "blocked")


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
