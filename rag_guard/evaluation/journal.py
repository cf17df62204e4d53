"""Where runs are kept, and how one is written so that it can be resumed."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Set
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from rag_guard._util import locations
from rag_guard.errors import InputError
from rag_guard.evaluation.results import VERSION, Header, RowResult
from rag_guard.files.writer import private, reporting
from rag_guard.store.sqlite import FOLDER

RUNS = Path(FOLDER, "runs")
_START = b'{"format":"rag-guard run"'


def folder() -> Path:
    """Where runs are saved: beside the settings file, like the default store."""
    return locations.resolve(RUNS, locations.settings_file())


def path_of(run: str | os.PathLike[str]) -> Path:
    """A plain name such as "main" or "gpt-4.1" stands for a file in the runs folder."""
    named = isinstance(run, str) and re.fullmatch(r"[\w-]+(\.\d[\w-]*)*", run)
    return folder() / f"{run}.jsonl" if named else Path(run).expanduser()


def is_run(path: Path) -> bool:
    if not path.is_file():
        return False
    with reporting(path, "read"), path.open("rb") as file:
        return file.read(len(_START)) == _START


def read_header(path: Path) -> Header:
    if not path.exists():
        names = ", ".join(sorted(each.stem for each in folder().glob("*.jsonl"))[-10:])
        raise InputError(f"there is no run at {path}" + f"; saved runs: {names}" * bool(names))
    if not is_run(path):
        raise InputError(f"{path} is not a saved run; make one with rag-guard eval --save")
    with path.open("rb") as file:
        line = file.readline()
    if (version := re.search(rb'"version":(\d+)', line)) and int(version[1]) > VERSION:
        raise InputError(f"{path} was saved by a newer release of rag-guard; upgrade to read it")
    try:
        return Header.model_validate_json(line)
    except ValidationError:
        raise InputError(f"{path}: line 1 is damaged") from None


def read_results(path: Path, metrics: Set[str]) -> Iterator[RowResult]:
    """Raises `InputError` at the end if the file was cut short."""
    with reporting(path, "read"), path.open("rb") as file:
        file.readline()
        for count, line in enumerate(file):
            if line.strip() == _end(count):
                return
            try:
                result = RowResult.model_validate_json(line)
            except ValidationError:
                result = None
            # Each row accounts for every metric, so that none can slip past a gate.
            if result is None or result.metrics != metrics:
                raise InputError(f"{path}: line {count + 2} is damaged")
            yield result
    raise InputError(f"{path} is not a finished run; run the same rag-guard eval again")


def _end(rows: int) -> bytes:
    return b'{"rows":%d}' % rows


def refuse_to_replace(path: Path) -> None:
    if path.exists() and not is_run(path):
        raise InputError(f"{path} exists and is not a saved run; choose another name")


def make_folder(path: Path) -> None:
    """Runs quote users' texts, so the default folder is private and git ignores it."""
    if path.parent == folder() and not (ours := path.parent.parent).exists():
        ours.mkdir(mode=0o700, exist_ok=True)
        (ours / ".gitignore").write_text("*\n")
    path.parent.mkdir(parents=True, exist_ok=True)


def lock(file: BinaryIO, path: Path) -> None:
    """Keep other writers from the run until `file` is closed."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise InputError(f"another process is writing the run {path}") from None


class Journal:
    """An unfinished run. It keeps earlier results for as long as the rows are the same."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.rows = path, 0
        with reporting(path, "written"):
            make_folder(path)
            self._file = open(path, "r+b", opener=private)  # noqa: SIM115
        lock(self._file, path)
        try:
            earlier = Header.model_validate_json(self._file.readline())
            same = earlier.model_copy(update={"created_at": header.created_at}) == header
        except ValidationError:
            same = False
        if not same:
            self._file.seek(0)
            self._write(header.model_dump_json().encode())
            self._file.truncate()

    def skip(self, digest: str) -> bool:
        """Whether the next result is already there. After one that is not, none is."""
        start, line = self._file.tell(), self._file.readline()
        try:
            result = RowResult.model_validate_json(line)
            there = line.endswith(b"\n") and result.digest == digest and not result.retryable
        except ValidationError:
            there = False
        if there:
            self.rows += 1
        else:
            self._file.seek(start)
            self._file.truncate()
        return there

    def add(self, result: RowResult) -> None:
        self._write(result.model_dump_json(exclude_defaults=True).encode())
        self.rows += 1

    def finish(self, path: Path) -> None:
        self._write(_end(self.rows))
        with reporting(path, "written"):
            self._file.truncate()
            if sys.platform == "win32":
                self._file.close()
            self.path.replace(path)

    def close(self) -> None:
        if sys.platform == "win32":  # It removes no file that is open.
            self._file.close()
        if not self.rows:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def _write(self, line: bytes) -> None:
        with reporting(self.path, "written"):
            self._file.write(line + b"\n")
            self._file.flush()
