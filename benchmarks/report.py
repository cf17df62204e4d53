"""What the two benchmarks share: their arguments, and markdown tables with targets."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.cases import BenchmarkError
from benchmarks.stats import Estimate
from rag_guard.errors import GuardError

NOT_MEASURED = "–"


class Target(NamedTuple):
    bound: float
    at_most: bool = False

    def judge(self, value: float | None, style: str) -> str:
        """The target, and whether the unrounded `value` meets it."""
        text = f"{'≤' if self.at_most else '≥'} {self.bound:{style}}"
        if value is None:
            return text
        met = value <= self.bound if self.at_most else value >= self.bound
        return f"{text}, {'met' if met else '**missed**'}"


def show(estimate: Estimate | None, style: str) -> str:
    if estimate is None:
        return NOT_MEASURED
    value, low, high = (format(number, style) for number in estimate)
    # Resampling says nothing where all sources agree, as on 0 faults out of 96.
    return value if estimate.low == estimate.high else f"{value} ({low.rstrip('%')}–{high})"


def section(title: str, note: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"## {title}", "", note, "", *lines])


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def new_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{module}", description=description)
    parser.add_argument("data_dir", type=Path, help="the folder that holds fit/ and measure/")
    return parser


def publish(parser: argparse.ArgumentParser, measure: Callable[[], Iterable[str]]) -> None:
    """Print the sections of a report, or exit with the reason why there is none."""
    try:
        print(*measure(), sep="\n\n")
    except (BenchmarkError, GuardError) as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "interrupted\n")
