"""The metrics by name. Each takes a `Case`, and returns its scores or raises `Unscored`."""

from __future__ import annotations

import difflib
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from rag_guard.errors import InputError
from rag_guard.evaluation.metrics import code, measures
from rag_guard.evaluation.metrics.case import Case, Scores, Tools
from rag_guard.evaluation.results import ANSWERED, COVERAGE
from rag_guard.files import Row

KEYLESS = "keyless estimate"
# A rubric of such a name would be taken for a column of the results, or for another measure.
_TAKEN = {"row", "id", "question", "answer", "diagnosis", "advice", "reasons", "unscored"}
_TAKEN |= {ANSWERED, "blocked"}


class MetricSpec(NamedTuple):
    measure: Callable[[Case], Scores]
    by: str
    """What measures it: "scorer", "ids", "code", "judge", or "either" a judge or the words."""
    default_with: tuple[str, ...] = ()
    """The fields with which it is measured unasked."""
    parts: tuple[str, ...] = ()


_IDS = ("relevant_ids",)
METRICS = {
    "faithfulness": MetricSpec(measures.faithfulness, "scorer", ("answer", "contexts")),
    "hallucination_rate": MetricSpec(measures.hallucination_rate, "scorer", ("answer", "contexts")),
    "coverage": MetricSpec(measures.coverage, "scorer", ("answer", "contexts")),
    "answer_relevancy": MetricSpec(measures.answer_relevancy, "either", ("question", "answer")),
    "context_precision": MetricSpec(
        measures.context_precision, "either", ("question", "contexts"), ("weighted",)
    ),
    "context_recall": MetricSpec(
        measures.context_recall, "scorer", ("ground_truth", "contexts"), ("coverage",)
    ),
    "precision": MetricSpec(measures.precision, "ids", _IDS),
    "recall": MetricSpec(measures.recall, "ids", _IDS),
    "mrr": MetricSpec(measures.mrr, "ids", _IDS),
    "hit_rate": MetricSpec(measures.hit_rate, "ids", _IDS),
    "ndcg": MetricSpec(measures.ndcg, "ids", _IDS),
    "quality": MetricSpec(measures.quality, "judge", (), tuple(measures.QUALITY)),
    "multi_hop": MetricSpec(
        measures.multi_hop,
        "either",
        ("hops",),
        ("precision", "relevance", "novelty", "coherence", "wasted_hops"),
    ),
    "code": MetricSpec(code.code, "code", (), ("parses", "apis", "lint", "security", "tests")),
}


def defaults(rows: Sequence[Row]) -> list[str]:
    """The metrics for which some row has the fields."""
    return [
        name
        for name, metric in METRICS.items()
        if metric.default_with
        and any(all(getattr(r, f) not in (None, "") for f in metric.default_with) for r in rows)
    ]


def choose(names: Iterable[str], tools: Tools) -> dict[str, MetricSpec]:
    """The metrics with these names, and the rubrics. Raises `InputError` if one cannot work."""
    known = dict(METRICS)
    for name, criterion in tools.rubrics.items():
        taken = name in known or name in _TAKEN
        if taken or not re.fullmatch(r"[^\W\d]\w*", name) or not criterion.strip():
            raise InputError(f"the rubric {name!r} needs a one-word name of its own, and a text")
        known[name] = MetricSpec(partial(measures.rubric, name), "judge")
    chosen = {}
    for given in (*names, *tools.rubrics):
        name, _, part = given.strip().partition(".")
        name = name if name in known else name.lower().replace("-", "_")
        if name not in known or (part and part not in known[name].parts):
            every = [*known, *(f"{n}.{part}" for n in known for part in known[n].parts)]
            close = difflib.get_close_matches(given, every, n=1)
            advice = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
            raise InputError(f"no metric {given!r}; {advice}")
        chosen[name] = known[name]
        if known[name].by == "judge" and tools.judge is None:
            raise InputError(f"{name} needs a judge: give one, as in --judge openai:MODEL")
    if any(COVERAGE.get(name) == "coverage" for name in chosen):
        chosen.setdefault("coverage", known["coverage"])
    if "answer_relevancy" in chosen and tools.judge and not tools.judge.embedding_model:
        raise InputError(
            "answer_relevancy with a judge needs the setting embedding_model, as in "
            "RAG_GUARD_EMBEDDING_MODEL=text-embedding-3-small"
        )
    if "code" in chosen:
        code.ruff()
    if tools.test_runner and "code" not in chosen:
        raise InputError("a test runner is for the metric code; ask for that too")
    return chosen


def method(name: str, metric: MetricSpec, tools: Tools) -> str:
    """How a metric is measured. A change of method makes two runs incomparable."""
    judge = tools.judge
    if metric.by == "scorer":
        return f"decided claims, by {tools.checker.inline.last.name}"
    if metric.by == "code":
        return "static checks" + " and tests" * (tools.test_runner is not None)
    said = "ids" if metric.by == "ids" else f"judged by {judge.name}" if judge else KEYLESS
    if name == "answer_relevancy" and judge:
        said += f", embedded by {judge.embedding_model}"
    if name in tools.rubrics:
        said += f", rubric {hashlib.sha256(tools.rubrics[name].encode()).hexdigest()[:8]}"
    if metric.by == "ids" or name == "context_precision":
        said += f", top {tools.k}" if tools.k else ", all retrieved"
    return said
