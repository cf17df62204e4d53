"""A finished run, and its reports. Its rows stay in a file, so a large run costs no memory."""

from __future__ import annotations

import csv
import heapq
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rag_guard._util import display
from rag_guard.errors import InputError, needs_extra
from rag_guard.evaluation import journal
from rag_guard.evaluation.results import ADVICE, BINS, Mean, RowResult, Summary, lower_is_better
from rag_guard.files import cells
from rag_guard.files.rows import key
from rag_guard.files.writer import as_text, private, reporting, writing

if TYPE_CHECKING:
    import pandas

    from rag_guard.evaluation.comparison import Comparison
    from rag_guard.evaluation.gates import GateResult

RunPath = str | os.PathLike[str]

NO_VALUE = "(none)"
UNSAVED = "unsaved.run"
MAX_GROUPS = 1000
_WORST = 20
_GROUPS = 30
_ANSWER = 3_000


class Run:
    """The result of `evaluate`. `Run(name_or_path)` opens a saved one.

    A saved run is JSON Lines: a header with the format's `version`, one line per row, and the count
    of rows. One of a newer version, or one that is cut short or damaged, is refused. Rows stream
    from the file, so memory does not grow with its size.

    It holds questions, answers and excerpts of passages, after `redact`. `keep_texts_days` does not
    apply to it.
    """

    def __init__(self, run: RunPath) -> None:
        self.path = journal.path_of(run).absolute()
        self._header = journal.read_header(journal.path_of(run))
        self._stamp = self._stamped()
        self.resumed = 0
        """How many rows were taken over from an interrupted run."""
        self.summary = Summary(self.methods)
        self.errors: list[str] = []
        """What was wrong with the first 100 rows that could not be read."""
        self._columns: dict[str, str] = {}
        for result in self:
            self.summary.add(result)
            for name in islice(result.columns, MAX_GROUPS - len(self._columns)):
                self._columns.setdefault(key(name), name)
            if result.error and len(self.errors) < 100:
                self.errors.append(result.error)

    @property
    def name(self) -> str:
        """The name that it was saved under; for a run that was not saved, its source."""
        return (self._header.source or "rows") if self.path.name == UNSAVED else self.path.stem

    @property
    def metrics(self) -> dict[str, Mean]:
        return self.summary.metrics

    @property
    def methods(self) -> dict[str, str]:
        """How each metric was measured."""
        return self._header.methods

    @property
    def about(self) -> dict[str, Any]:
        """When it ran, on what, and with which settings."""
        return self._header.model_dump(mode="json", include={"created_at", "source", "settings"})

    def __getitem__(self, name: str) -> Mean:
        """A metric, or a part such as "quality.accuracy"."""
        if name not in self.summary.every:
            raise InputError(f"the run has no {name!r}; it has {', '.join(self.summary.every)}")
        return self.summary.estimate(name)

    def __iter__(self) -> Iterator[RowResult]:
        if self._stamped() != self._stamp:
            raise InputError(f"{self.path} was replaced after this run was opened")
        # Yielded from here, so that an unsaved run, and with it its file, outlives the loop.
        yield from journal.read_results(self.path, self.methods.keys())

    def __len__(self) -> int:
        return self.summary.rows

    def __repr__(self) -> str:
        means = (f"{n}={e.mean and round(e.mean, 3)}" for n, e in self.metrics.items())
        return f"Run({len(self)} rows, {', '.join(means)})"

    def by(self, column: str) -> dict[str, Summary]:
        """The results for each value of a column. A row with a list counts under each item."""
        if key(column) not in self._columns:
            raise no_such_column(column, list(self._columns.values()))
        groups: dict[str, Summary] = {}
        spelled: dict[str, str] = {}
        for result in self:
            value = next((v for n, v in result.columns.items() if key(n) == key(column)), None)
            for name in {spelled.setdefault(each.casefold(), each) for each in groups_of(value)}:
                if name not in groups:
                    groups[name] = Summary(self.methods)
                groups[name].add(result)
            if len(groups) > MAX_GROUPS:
                raise InputError(f"{column} has more than {MAX_GROUPS:,} values to group by")
        return dict(sorted(groups.items(), key=lambda group: (-group[1].rows, group[0])))

    def worst(self, count: int = 10) -> list[RowResult]:
        """The rows with a diagnosis, worst first."""
        merits = self.methods.keys() - {"coverage"}  # An undecided claim is no fault.

        def badness(result: RowResult) -> float:
            scores = ((n, s) for n, s in result.scores.items() if n in merits)
            return sum(score if lower_is_better(name) else 1 - score for name, score in scores)

        return heapq.nlargest(count, (result for result in self if result.diagnosis), key=badness)

    def to_dict(self, by: Sequence[str] = ()) -> dict[str, Any]:
        """What `rag-guard eval --json` prints."""
        groups = {c: {name: each.data() for name, each in self.by(c).items()} for c in by}
        return self.summary.data() | {
            "methods": self.methods,
            "advice": {name: ADVICE.get(name) for name in self.summary.diagnoses},
            "by": groups,
            "errors": self.errors,
            **self.about,
        }

    def to_pandas(self) -> pandas.DataFrame:
        """One row per row, one column per score. What was not scored is missing, never 0."""
        with needs_extra("data"):
            import pandas
        frame = pandas.DataFrame(self._table())
        return frame.astype(dict.fromkeys(self.summary.every, "float64"))

    def to_csv(self, path: RunPath) -> None:
        """The same table for a spreadsheet, in which no text can act as a formula."""
        with writing(Path(path), "utf-8-sig") as file:
            writer = csv.writer(file)
            for number, row in enumerate(self._table()):
                if not number:
                    writer.writerow(map(as_text, row))
                writer.writerow(map(as_text, row.values()))

    def to_html(
        self,
        path: RunPath,
        *,
        by: Sequence[str] = (),
        comparison: Comparison | None = None,
        gates: Sequence[GateResult] = (),
    ) -> None:
        """A report in one file, with charts and the worst rows. It loads nothing."""
        changes = comparison.differences.values() if comparison else ()
        page = (
            display.templates("rag_guard.evaluation")
            .get_template("report.html")
            .render(
                run=self,
                summary=self.summary,
                groups={
                    column: list(self.by(column).items())
                    for column in ([by] if isinstance(by, str) else by)
                },
                most_groups=_GROUPS,
                comparison=comparison,
                reach=max((abs(end or 0) for c in changes for end in (c.low, c.high)), default=0)
                or 1,
                gates=gates,
                worst=self.worst(_WORST),
                settings=dict(_flattened(self.about["settings"])),
                advice=ADVICE,
                bins=BINS,
                pieces=_pieces,
                lower_is_better=lower_is_better,
            )
        )
        with writing(Path(path)) as file:
            file.write(page)

    def save(self, run: RunPath) -> Path:
        """Keep a copy under a name or at a path."""
        path = journal.path_of(run)
        journal.refuse_to_replace(path)
        if path.resolve() != self.path.resolve():
            with reporting(path, "written"):
                journal.make_folder(path)
                with self.path.open("rb") as source, open(path, "wb", opener=private) as copy:
                    shutil.copyfileobj(source, copy)
        return path

    def _stamped(self) -> tuple[int, int]:
        with reporting(self.path, "read"):
            return self.path.stat().st_mtime_ns, self.path.stat().st_size

    def _table(self) -> Iterator[dict[str, Any]]:
        names = list(self.summary.every)
        for result in self:
            row = {name: getattr(result, name) for name in ("row", "id", "question", "answer")}
            row |= {name: result.scores.get(name) for name in names}
            unscored = "; ".join(f"{name}: {cause}" for name, cause in result.unscored.items())
            row |= {
                "diagnosis": result.diagnosis,
                "advice": ADVICE.get(result.diagnosis or ""),
                "reasons": "\n".join(result.reasons) or None,
                "unscored": result.error or unscored or None,
            }
            given = {key(name): value for name, value in result.columns.items()}
            yield row | {
                f"{name} (input)" if name in row else name: given.get(spelling)
                for spelling, name in self._columns.items()
            }


def groups_of(value: Any) -> list[str]:
    """The names of the groups that a cell puts its row in."""
    try:
        items = cells.items(value)
    except ValueError:
        items = [value]
    names = (
        cells.name(item) for item in items if item is not None and not isinstance(item, dict | list)
    )
    return [name for name in names if name] or [NO_VALUE]


def no_such_column(column: str, columns: Sequence[str]) -> InputError:
    others = f"the rows have {', '.join(columns[:30])}" if columns else "the rows have no others"
    return InputError(f"no column {column!r} to group by; {others}")


def _flattened(settings: dict[str, Any], under: str = "") -> Iterator[tuple[str, str]]:
    """Those that are set, under dotted names."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{under}{name}.")
        elif value not in (None, "", []):
            values = value if isinstance(value, list) else [value]
            yield (
                under + name,
                ", ".join(each if isinstance(each, str) else json.dumps(each) for each in values),
            )


def _pieces(result: RowResult) -> list[tuple[str, bool]]:
    """The answer in pieces, each with whether it is unsupported."""
    *pieces, (rest, _) = display.split_at(result.answer or "", result.marks)
    return [*pieces, (display.excerpt(rest, _ANSWER), False)]
