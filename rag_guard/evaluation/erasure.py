"""Takes the texts of purged answers out of the saved runs. Their scores stay, for baselines.

Runs of release 6830b1e keep no hashes of users' ids. There a nested id is found only in the first
200 characters of a column that is not a list of objects, and a masked one only with the same
`redact_key`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

from pydantic import ValidationError

from rag_guard.errors import GuardError
from rag_guard.evaluation import journal
from rag_guard.evaluation.results import RowResult
from rag_guard.files import cells
from rag_guard.files.writer import private, reporting
from rag_guard.privacy.redaction import Redact, spellings, users_in
from rag_guard.store import Store, bulk

_BATCH = 500
# Naming what stays keeps a field that is added later from being overlooked.
_KEPT = {"row", "digest", "case", "id", "scores", "unscored", "retryable", "faults", "hops"}
_KEPT |= {"diagnosis", "error"}


class Erasure:
    """The rows that a purge with these arguments stands for.

    A row is found by the id of a stored answer, so erase before purging. Runs belong to no guard,
    and without one, a row is also found by the users that it names and its run's age.
    """

    def __init__(
        self,
        store: Store,
        which: bulk.Which,
        guard: str | None,
        user: str | None,
        before: float | None,
        redact: Redact | None,
    ) -> None:
        self._store, self._guard, self._before = store, guard, before
        self._which = which
        self._user = None if user is None else spellings(user, redact)
        self.faults: list[str] = []
        """Why some runs were left as they are."""

    @cached_property
    def _guards(self) -> Sequence[str]:
        return bulk.guards_of(self._store, self._which)

    @cached_property
    def _matching(self) -> dict[Path, int]:
        """One run that cannot be read must not keep everything else from being purged."""
        rows = {}
        for path in _runs():
            try:
                rows[path] = sum(changed for _, changed in self._lines(path))
            except GuardError as error:
                self.faults.append(str(error))
        return {path: count for path, count in rows.items() if count}

    def count(self) -> int:
        return sum(self._matching.values())

    def apply(self) -> int:
        """Returns how many rows lost their texts."""
        erased = 0
        for path in self._matching:
            with reporting(path, "written"):
                erased += self._rewrite(path)
        return erased

    def _rewrite(self, path: Path) -> int:
        # Beside it and then renamed, so that an interruption costs no run.
        draft, erased = path.with_name(f".{path.name}.erasing"), 0
        try:
            with path.open("rb") as held, open(draft, "wb", opener=private) as file:
                journal.lock(held, path)
                for line, changed in self._lines(path):
                    file.write(line)
                    erased += changed
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        return erased

    def _lines(self, path: Path) -> Iterator[tuple[bytes, bool]]:
        """Each line as it is to be, and whether that is a change."""
        made = journal.read_header(path).created_at.timestamp()
        in_scope = self._guard is None and (self._before is None or made < self._before)
        with reporting(path, "read"), path.open("rb") as file:
            yield file.readline(), False
            while lines := list(islice(file, _BATCH)):
                results = list(map(_parsed, lines))
                ids = [each.id for each in results if each and each.id]
                purged = bulk.ids_among(self._store, self._which, self._guards, ids)
                for line, result in zip(lines, results, strict=True):
                    if result is None:
                        # An interrupted run can end in half a row, which may be anybody's.
                        torn = not line.endswith(b"\n") and line.startswith(b'{"row":')
                        yield (b"", True) if torn else (line, False)
                    elif result.id in purged or (in_scope and self._is_theirs(result)):
                        kept = result.model_dump_json(include=_KEPT, exclude_defaults=True).encode()
                        yield kept + b"\n", kept != line.strip()
                    else:
                        yield line, False

    def _is_theirs(self, result: RowResult) -> bool:
        # Earlier releases saved no `users`.
        named = [*result.users, *map(cells.name, users_in(result.columns))]
        return self._user is None or not self._user.isdisjoint(named)


def _runs() -> list[Path]:
    # Runs that were saved here before there was a settings file above are reached too.
    folders = {journal.folder().resolve(), journal.RUNS.resolve()}
    return sorted(path for each in folders for path in each.rglob("*") if journal.is_run(path))


def _parsed(line: bytes) -> RowResult | None:
    try:
        return RowResult.model_validate_json(line)
    except ValidationError:
        return None
