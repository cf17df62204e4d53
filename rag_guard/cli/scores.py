"""Shows runs and comparisons in a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from rag_guard._util.display import DASH, counted
from rag_guard.cli.common import say, shown, stdout

if TYPE_CHECKING:
    from rag_guard.evaluation.comparison import Comparison, Difference
    from rag_guard.evaluation.run import Run

_STYLES = {"better": "green", "worse": "bold red"}
_GROUPS = 30


def unscored(run: Run) -> list[str]:
    """Why rows have no score, said once for the metrics that share their causes."""
    from rag_guard.evaluation.results import UNDECIDED

    metrics: dict[str, list[str]] = {}
    for name, causes in run.summary.causes.items():
        if causes:
            metrics.setdefault(_listed(causes.most_common()), []).append(name)
    lines = [f"Unscored on {', '.join(names)}: {causes}." for causes, names in metrics.items()]
    if any(not run[n].scored and UNDECIDED not in why for n, why in run.summary.causes.items()):
        lines.append("If a field is in a column of another name, give --column FIELD=NAME.")
    return lines


def show_run(run: Run, by: Sequence[str]) -> None:
    from rag_guard.evaluation.diagnosis import ADVICE

    summary = run.summary
    _table(
        ("metric", ">mean", "95% interval", ">scored", ">unscored", "method"),
        (
            (
                name,
                _figure(e.mean),
                _range(e.low, e.high),
                f"{e.scored:,}",
                f"{e.unscored:,}",
                run.methods.get(name, ""),
            )
            for name, e in summary.every.items()
        ),
    )
    if summary.undecided:
        say(
            f"Answers with undecided claims: {summary.undecided:,}. faithfulness and "
            "hallucination_rate count decided claims alone, and coverage is the share of those.",
            "yellow",
        )
    for line in unscored(run):
        say(line, "yellow")
    for column in by:
        groups = list(run.by(column).items())
        stdout.print()
        _table(
            (column, "metric", ">mean", "95% interval", ">scored"),
            (
                (
                    "" if n else value[:40],
                    name,
                    _figure(e.mean),
                    _range(e.low, e.high),
                    f"{e.scored:,}",
                )
                for value, group in groups[:_GROUPS]
                for n, (name, e) in enumerate(group.metrics.items())
            ),
        )
        if len(groups) > _GROUPS:
            say(f"--json has the other {counted(len(groups) - _GROUPS, 'group')}.")
    if summary.faults:
        say(f"\nUnsupported claims by kind: {_listed(summary.faults.most_common())}.")
    if summary.diagnoses:
        say("\nWhat to fix", "bold")
        for name, rows in summary.diagnoses.most_common():
            say(f"  {name}, {counted(rows, 'row')}. {ADVICE.get(name, '')}")
        say("\nThe worst rows", "bold")
        for result in run.worst(5):
            about = next(iter(result.reasons), result.question or "")
            say(f"  {result.name} ({result.diagnosis}): {_line(about)}")


def show_differences(differences: Mapping[str, Difference], unit: str) -> None:
    _table(
        ("metric", ">A", ">B", ">B - A", "95% interval", f">{unit}", "B is"),
        (
            (
                name,
                _figure(d.a),
                _figure(d.b),
                _figure(d.difference, "+"),
                _range(d.low, d.high, "+"),
                f"{d.units:,}",
                Text(d.outcome, _STYLES.get(d.outcome, "")),
            )
            for name, d in differences.items()
        ),
    )
    if any(d.outcome == "could be noise" for d in differences.values()):
        say(f"Where the interval holds 0, these {unit} do not show which is better.", "dim")


def show_comparison(comparison: Comparison) -> None:
    say(f"A is {comparison.a} and B is {comparison.b}: {counted(comparison.pairs, 'row')} in both.")
    show_differences(comparison.differences, "pairs")
    if comparison.only_in_a or comparison.only_in_b:
        alone = f"{comparison.only_in_a:,} of A and {comparison.only_in_b:,} of B"
        say(f"Left out for want of a partner: {alone}.", "yellow")
    for name, cause in comparison.left_out.items():
        say(f"{name} is not compared: it {cause}.", "yellow")
    for name, rows in comparison.lost.items():
        say(f"{name} leaves out {counted(rows, 'row')} that A scored and B did not.", "yellow")
    for caution in comparison.cautions:
        say(caution, "yellow")
    if comparison.worse:
        more = comparison.worse_rows > len(comparison.worse)
        say(f"\n{counted(comparison.worse_rows, 'row')} got worse{'; the worst' * more}:", "bold")
    for row in comparison.worse:
        say(f"  {row.result.name}: {_line(row.result.question or '')}")
        changes = (
            f"{name} {a:.2f} -> {'unscored' if b is None else format(b, '.2f')}"
            for name, (a, b) in row.changes.items()
        )
        say(f"    {', '.join(changes)}", "dim")


def _table(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """A heading that starts with ">" is for figures. A narrow terminal cuts nothing off."""
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(shown(name.lstrip(">")), justify="right" if name[0] == ">" else "left")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else shown(cell) for cell in row))
    for line in stdout.render_lines(table, stdout.options.update_width(1000), pad=False):
        text = Text.assemble(*((piece.text, piece.style or "") for piece in line))
        text.rstrip()
        stdout.print(text, soft_wrap=True)


def _figure(value: float | None, sign: str = "") -> str:
    return DASH if value is None else format(value, f"{sign}.3f")


def _range(low: float | None, high: float | None, sign: str = "") -> str:
    return "" if low is None else f"{_figure(low, sign)} to {_figure(high, sign)}"


def _listed(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts)


def _line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 150 else line[:149] + "…"
