"""Has the judge choose between two answers to each question, in both orders."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rag_guard import files
from rag_guard._util.threads import REMOTE_WORKERS, in_order
from rag_guard.errors import InputError
from rag_guard.evaluation import stats
from rag_guard.evaluation.comparison import NOT_MEASURED, Difference, numbered
from rag_guard.evaluation.engine import grading
from rag_guard.evaluation.metrics.rubrics import QUALITY
from rag_guard.evaluation.scoring import case_of
from rag_guard.files import Row, Source
from rag_guard.guard import Guard
from rag_guard.scorers.judge import Judge, JudgeError

_FOR_B = {"first": -1, "neither": 0, "second": 1}


@dataclass
class Preferences:
    difference: Difference = NOT_MEASURED
    """`a` and `b` are the shares of the pairs that each won."""
    counts: Counter[str] = field(default_factory=Counter)
    """Pairs won by "a" and by "b", each "tie", and those that hung on the "order"."""
    unscored: Counter[str] = field(default_factory=Counter)
    unpaired: int = 0
    worse: list[dict[str, str]] = field(default_factory=list)
    """The first rows that B lost, with the judge's reason."""

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"difference": self.difference._asdict()}


def pairwise(
    a: Source,
    b: Source,
    *,
    judge: str | Judge | None = None,
    rubrics: Mapping[str, str] | None = None,
    guard: Guard | None = None,
    columns: Mapping[str, str] | None = None,
    worst: int = 20,
    progress: Callable[[int], object] | None = None,
) -> Preferences:
    """An answer wins only if it wins in both orders, since judges favour a position."""
    read = [
        list(files.read_all(s, require=("question", "answer"), columns=columns)) for s in (a, b)
    ]
    by_id = bool({row.id for row in read[0]} & {row.id for row in read[1]} - {None})
    in_a, in_b = (dict(numbered(rows, lambda r: (by_id and r.id) or case_of(r))) for rows in read)
    pairs = [(in_a[key], row) for key, row in in_b.items() if key in in_a]
    if not pairs:
        raise InputError("the files have no row in common: rows pair up by id, or else by question")
    found, wins = Preferences(unpaired=len(in_a) + len(in_b) - 2 * len(pairs)), stats.Moments()

    with grading("pairwise judging", guard, judge) as grader:

        def judged(pair: tuple[Row, Row]) -> tuple[str, str]:
            old, new = (row.request().exchange for row in pair)
            if old == new:
                return "tie", ""
            about = pair[1].ground_truth or pair[0].ground_truth, rubrics or QUALITY
            try:
                one, other = (
                    grader.preference(old, new, *about),
                    grader.preference(new, old, *about),
                )
            except JudgeError as error:
                return "unscored", error.cause
            if _FOR_B[one.better] != -_FOR_B[other.better]:
                return "order", ""
            return ("tie", "b", "a")[_FOR_B[one.better]], one.reason

        results = zip(pairs, in_order(judged, pairs, REMOTE_WORKERS), strict=True)
        for done, ((_, row), (winner, reason)) in enumerate(results, 1):
            if winner == "unscored":
                found.unscored[reason] += 1
            else:
                found.counts[winner] += 1
                wins.add((winner == "b") - (winner == "a"))
            if winner == "a" and len(found.worse) < worst:
                found.worse.append({"row": row.id or row.place, "reason": reason})
            if progress:
                progress(done)
    if wins.count:
        won_a, won_b = (found.counts[side] / wins.count for side in "ab")
        found.difference = Difference.of("wins", won_a, won_b, stats.paired(wins), wins.count)
    return found
