"""One row while it is scored. What several metrics need is worked out once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rag_guard.check.pipeline import Checker
from rag_guard.check.rules import is_empty
from rag_guard.evaluation.grader import Grader
from rag_guard.evaluation.results import ABSTAINED, NO_CLAIMS
from rag_guard.files import Row
from rag_guard.scorers.quick import QuickScorer
from rag_guard.scorers.text import RELEVANT, relevance
from rag_guard.types.assessment import Assessment, Claim, Grounding
from rag_guard.types.exchange import Exchange, Passage

TestRunner = Callable[[str, Row], bool | float | None]
"""Given the code of an answer and its row, the share of its tests that pass."""

Scores = dict[str, float]
"""A metric's own score under "", and its parts under their names."""


class Unscored(Exception):
    """A metric has no score for this row. `cause` is a fixed phrase, free of users' text."""

    def __init__(self, cause: str, *, retryable: bool = False, parts: Scores | None = None) -> None:
        super().__init__(cause)
        self.cause, self.retryable = cause, retryable
        self.parts = parts or {}
        """Those that were measured all the same."""


@dataclass(frozen=True)
class Tools:
    """What the metrics of one run work with."""

    checker: Checker
    judge: Grader | None = None
    k: int | None = None
    rubrics: Mapping[str, str] = field(default_factory=dict)
    test_runner: TestRunner | None = None


class Case:
    def __init__(self, row: Row, tools: Tools) -> None:
        self.row, self.tools = row, tools
        self.reasons: list[str] = []
        self.hops: list[dict[str, float]] = []
        self.assessment: Assessment | None = None
        """Of the answer, if a metric asked for it."""
        self.relevant: list[bool] | None = None
        """For each passage, if a metric asked for it."""

    @property
    def faults(self) -> list[Claim]:
        return [c for c in self.assessment.claims if c.faulty] if self.assessment else []

    def need(self, name: str) -> Any:
        value = getattr(self.row, name)
        if value is None or (name == "question" and not value.strip()):
            raise Unscored(f"the row has no {name}")
        if name == "answer" and is_empty(value):
            raise Unscored("the answer is empty")
        return value

    def exchange(self) -> Exchange:
        """The row's texts, within the guard's limits."""
        request = self.row.request()
        if request.surplus:
            raise Unscored("the passages are too many or too long")
        if request.refusal or request.too_long:
            raise Unscored(request.refusal or "the answer is too long")
        return request.exchange

    def claims(self) -> Assessment:
        """The scorer's assessment of an answer that claims something."""
        self.need("answer")
        if self.assessment is None:
            self.assessment = self.assess(self.row)
        _refuse_claimless(self.assessment.grounding)
        return self.assessment

    def assess(self, row: Row) -> Assessment:
        decision = self.tools.checker.decide_claims(row.request())
        # A check that was cut short can still find a fault, but can never clear an answer, so
        # counting it would bias the mean.
        if decision.grounding == Grounding.UNCHECKED or decision.cause:
            cause = decision.cause or "a claim could not be checked"
            return Assessment.unchecked(cause, retryable=decision.retryable)
        return decision

    def quickly(self) -> Assessment:
        """`claims`, but by `quick` whatever the scorer, so at no cost."""
        read = self.assessment
        if read is None or self.tools.checker.inline.scorers or read.cause:
            read = QuickScorer().score(self.exchange())
        _refuse_claimless(read.grounding)
        return read

    def need_judge(self) -> Grader:
        assert self.tools.judge is not None  # Checked before the run starts.
        return self.tools.judge

    def which_relevant(self, query: str, passages: Sequence[Passage]) -> list[bool]:
        if self.tools.judge and passages:
            return self.tools.judge.relevant(query, self.row.history, passages)
        return [relevance(query, passage.text) >= RELEVANT for passage in passages]

    def ranking(self) -> tuple[str, ...] | None:
        """The retrieved ids: their column, or else those of the passages."""
        row = self.row
        if row.retrieved_ids is not None or row.retrieved is None:
            return row.retrieved_ids
        ids = tuple(passage.id for passage in row.retrieved if passage.id is not None)
        return ids if len(ids) == len(row.retrieved) else None


def _refuse_claimless(grounding: Grounding) -> None:
    if grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS):
        raise Unscored(ABSTAINED if grounding == Grounding.ABSTAINED else NO_CLAIMS)


def share(flags: Sequence[float]) -> float:
    """The mean, and 0 of nothing: a retriever that finds nothing has failed."""
    return sum(flags) / len(flags) if flags else 0.0
