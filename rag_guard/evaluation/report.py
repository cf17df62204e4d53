"""The HTML report: one file, with no script and nothing to load."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from rag_guard.evaluation.comparison import Comparison
from rag_guard.evaluation.diagnosis import ADVICE
from rag_guard.evaluation.gates import GateResult
from rag_guard.evaluation.results import RowResult, lower_is_better
from rag_guard.evaluation.run import Run
from rag_guard.evaluation.summary import BINS
from rag_guard.files.writer import writing

_WORST = 20
_GROUPS = 30
_ANSWER = 3_000


def write(
    path: Path,
    run: Run,
    by: Sequence[str],
    comparison: Comparison | None,
    gates: Sequence[GateResult],
) -> None:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["figure"] = lambda value, sign="": (
        "–" if value is None else format(value, f"{sign}.3f")
    )
    templates.filters["count"] = "{:,}".format
    changes = comparison.differences.values() if comparison else ()
    page = templates.get_template("report.html").render(
        run=run,
        summary=run.summary,
        groups={column: list(run.by(column).items()) for column in by},
        most_groups=_GROUPS,
        comparison=comparison,
        reach=max((abs(end or 0) for c in changes for end in (c.low, c.high)), default=0) or 1,
        gates=gates,
        worst=run.worst(_WORST),
        advice=ADVICE,
        bins=BINS,
        pieces=_pieces,
        lower_is_better=lower_is_better,
    )
    with writing(path) as file:
        file.write(page)


def _pieces(result: RowResult) -> Iterator[tuple[str, bool]]:
    """The answer in pieces, each with whether it is unsupported."""
    answer, at = result.answer or "", 0
    for start, end in sorted(result.marks):
        if end > at:
            yield answer[at : max(start, at)], False
            yield answer[max(start, at) : end], True
            at = end
    yield answer[at : at + _ANSWER] + "…" * (len(answer) > at + _ANSWER), False
