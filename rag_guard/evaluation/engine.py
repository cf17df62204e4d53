"""`evaluate`: rows in, a run out."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import chain, dropwhile, islice
from pathlib import Path

from rag_guard import files
from rag_guard._util.display import counted
from rag_guard._util.logs import log
from rag_guard._util.threads import REMOTE_WORKERS, in_order
from rag_guard.check.pipeline import Checker
from rag_guard.check.registry import find_judge, is_judge
from rag_guard.errors import BatchPending, GuardError, InputError
from rag_guard.evaluation import journal
from rag_guard.evaluation.grader import Grader
from rag_guard.evaluation.metrics import choose, defaults, method
from rag_guard.evaluation.metrics.case import TestRunner, Tools
from rag_guard.evaluation.results import VERSION, Header
from rag_guard.evaluation.run import UNSAVED, Run, RunPath
from rag_guard.evaluation.scoring import Scoring, digest
from rag_guard.files import Row, RowError, Source
from rag_guard.files.writer import write_new
from rag_guard.guard import Guard
from rag_guard.scorers.judge import BaseJudge, Batch
from rag_guard.settings import Settings
from rag_guard.store import Store
from rag_guard.store.ledger import StoreLedger
from rag_guard.types.assessment import Scorer

AUTOMATIC = ""
"""As `save`: in the runs folder, under the date and time."""

FIRST_ROWS = 100


def evaluate(
    records: Source,
    metrics: Iterable[str] | str | None = None,
    *,
    k: int | None = None,
    scorer: str | Scorer | None = None,
    judge: str | BaseJudge | None = None,
    rubrics: Mapping[str, str] | None = None,
    test_runner: TestRunner | None = None,
    guard: Guard | None = None,
    columns: Mapping[str, str] | None = None,
    save: RunPath | None = None,
    progress: Callable[[int], object] | None = None,
    before: Callable[[Sequence[str], Sequence[Row]], object] | None = None,
    write_batch: str | os.PathLike[str] | None = None,
    read_batch: Sequence[str | os.PathLike[str]] = (),
) -> Run:
    """Score the rows of a file, a data frame or a list of dicts. See docs/evaluation.md.

    Without `metrics`, those that the first rows have the columns for. The scorer, judge, cache and
    budget are those of `guard`, or else of the settings. With `save`, a name or a path, the run is
    kept, and resumes if it was interrupted. `progress` is told how many rows are done. `before` is
    given the metrics and the first rows, and may refuse them before anything is spent.

    With `write_batch` or `read_batch`, the judge's calls go through OpenAI's batch files. Those
    that have no reply in `read_batch` are written to `write_batch`, and `BatchPending` is raised.
    """
    if k is not None and (not isinstance(k, int) or k < 1):
        raise InputError("k must be a whole number from 1")
    names = metrics.split(",") if isinstance(metrics, str) else list(metrics or ())
    names = [name for name in names if name.strip()]
    rows = files.read(records, require=(), columns=columns)
    first = list(islice(rows, FIRST_ROWS))
    readable = [row for row in first if isinstance(row, Row)]
    unasked = not names and not rubrics
    if unasked and not (names := defaults(readable)):
        cause = "they need answer and contexts, or relevant_ids" if readable else first[0]
        raise InputError(f"no metric fits these rows: {cause}")

    batch = Batch(map(Path, read_batch)) if write_batch or read_batch else None
    with _opened(guard, scorer, judge, batch) as (checker, grader):
        tools = Tools(checker, grader, k, dict(rubrics or {}), test_runner)
        if unasked and grader and not grader.embedding_model:
            names = [name for name in names if name != "answer_relevancy"]
        chosen = choose(names, tools)
        if before:
            before(list(chosen), readable)
        is_file = isinstance(records, str | os.PathLike)
        header = Header(
            format="rag-guard run",
            version=VERSION,
            created_at=datetime.now(UTC),
            source=str(records) if is_file else None,
            methods={name: method(name, metric, tools) for name, metric in chosen.items()},
            settings=_recorded(checker.settings, tools),
        )
        scoring = Scoring(chosen, tools, checker.settings.redact)
        judged = grader and any(metric.by in ("judge", "either") for metric in chosen.values())
        workers = REMOTE_WORKERS if judged or checker.inline.remote else 1

        def write(unfinished: Path, path: Path) -> Run:
            with closing(journal.Journal(unfinished, header)) as kept:
                numbered: Iterator[tuple[int, Row | RowError]] = enumerate(chain(first, rows), 1)
                added = 0
                for result in in_order(
                    scoring, dropwhile(lambda each: kept.skip(digest(each[1])), numbered), workers
                ):
                    kept.add(result)
                    added += 1
                    if progress:
                        progress(kept.rows)
                if batch and batch.requests:
                    raise _pending(batch, write_batch)
                kept.finish(path)
            run = Run(path)
            run.resumed = kept.rows - added
            return run

        run = _temporary(write) if save is None else write(*_paths(save, header))
    for error in run.errors:
        log.warning("%s: %s", header.source or "the data", error)
    return run


@contextmanager
def _opened(
    guard: Guard | None,
    scorer: str | Scorer | None,
    judge: str | BaseJudge | None,
    batch: Batch | None = None,
) -> Iterator[tuple[Checker, Grader | None]]:
    """The scorer and the judge. Naming a scorer sets aside the guard's own judge too."""
    settings = guard.settings if guard else Settings.load()
    offline = settings.offline(scorer)
    with closing(Store.of(settings)) as store:
        ledger = StoreLedger(store, settings)
        with closing(Checker(offline, ledger)) as checker:
            found = find_judge(offline if scorer else settings, ledger, judge)
            judges = [each for each in (*checker.inline.scorers, found) if is_judge(each)]
            if batch and not judges:
                raise InputError("a batch needs a judge: give one, as in --scorer openai:MODEL")
            for each in judges:
                each.client.use_batch(batch)
            yield checker, Grader(found, settings.redact) if found else None


@contextmanager
def grading(purpose: str, guard: Guard | None, judge: str | BaseJudge | None) -> Iterator[Grader]:
    """The judge, for work that cannot do without one."""
    with _opened(guard, None, judge) as (_, grader):
        if grader is None:
            raise InputError(f"{purpose} needs a judge: give one, as in --judge openai:MODEL")
        yield grader


def _pending(batch: Batch, path: str | os.PathLike[str] | None) -> GuardError:
    count = counted(len(batch.requests), "call")
    if batch.failed:
        count += f" ({len(batch.failed):,} of them again, since {min(batch.failed.values())})"
    if path is None:
        return InputError(f"the batches have no reply to {count}; add --write-batch FILE")
    write_new(path, (batch.requests[id] for id in sorted(batch.requests)))
    return BatchPending(
        f"{count} written to {path}. Run that batch, then repeat this with its output added as "
        "--read-batch FILE."
    )


def _recorded(settings: Settings, tools: Tools) -> dict[str, object]:
    scorer = tools.checker.inline.last
    return {
        "rag_guard": version("rag-guard"),
        "scorer": scorer.name,
        "thresholds": tools.checker.policy.thresholds(scorer)._asdict(),
        "local_model": settings.local_model and str(settings.local_model),
        **({"learned": learned.model} if (learned := tools.checker.learned) else {}),
        "judge": tools.judge and tools.judge.name,
        "judge_repeats": tools.judge and settings.judge_repeats,
        "embedding_model": tools.judge and tools.judge.embedding_model,
        "k": tools.k,
        "rubrics": tools.rubrics,
        "test_runner": getattr(tools.test_runner, "__qualname__", None),
        "redacted": settings.redact is not None,
    }


def _paths(save: RunPath, header: Header) -> tuple[Path, Path]:
    """Where the run is written, and where it goes once it is whole."""
    if save == AUTOMATIC:
        same = hashlib.sha256(header.model_dump_json(exclude={"created_at"}).encode()).hexdigest()
        name = f"{header.created_at:%Y%m%d-%H%M%S}-{os.urandom(2).hex()}"
        return journal.folder() / f"{same[:16]}.partial", journal.path_of(name)
    path = journal.path_of(save)
    journal.refuse_to_replace(path)
    return path.with_name(f"{path.name}.partial"), path


def _temporary(write: Callable[[Path, Path], Run]) -> Run:
    folder = Path(tempfile.mkdtemp(prefix="rag-guard-"))
    try:
        run = write(folder / "run.partial", folder / UNSAVED)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(run, _remove, folder, os.getpid())
    return run


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not when a forked child exits.
        shutil.rmtree(folder, ignore_errors=True)
