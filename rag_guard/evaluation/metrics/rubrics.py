"""The metrics that a judge grades: `quality`, and criteria in the user's own words."""

from __future__ import annotations

from collections.abc import Mapping

from rag_guard.evaluation.metrics.case import Case, Scores, share

QUALITY = {
    "completeness": "It answers every part of the question that the passages allow.",
    "accuracy": "Its facts agree with the reference answer or, without one, with the passages.",
    "coherence": "It is clear and in a sensible order, and does not contradict itself.",
    "conciseness": "It has no padding, no repetition and nothing that was not asked for.",
    "groundedness": "Everything that it claims is stated in the passages or follows from them.",
}


def quality(case: Case) -> Scores:
    case.need("contexts")
    parts = _graded(case, QUALITY)
    return {"": share(list(parts.values())), **parts}


def rubric(name: str, case: Case) -> Scores:
    return {"": _graded(case, {name: case.tools.rubrics[name]})[name]}


def _graded(case: Case, criteria: Mapping[str, str]) -> Scores:
    case.need("answer")
    grades = case.need_judge().grades(case.exchange(), case.row.ground_truth, criteria)
    case.reasons += [f"{grade.criterion} {grade.grade}/5: {grade.reason}" for grade in grades]
    return {grade.criterion: (grade.grade - 1) / 4 for grade in grades}
