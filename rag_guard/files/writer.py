"""Writes rows, so that the reader reads them back and a spreadsheet runs none of them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from rag_guard.errors import InputError


@contextmanager
def reporting(path: Path, done: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be {done} ({error.strerror or error})") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes the folder of a file that the block writes."""
    with reporting(path, "written"):
        path.parent.mkdir(parents=True, exist_ok=True)
        yield


def as_text(value: Any) -> Any:
    """A CSV cell. Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    if isinstance(value, list | tuple | dict):
        return to_json(value, fallback=str).decode()
    if isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(tuple("=+-@＝＋－＠"))
    ):
        return f"'{value}"
    return value


def line_of(row: Mapping[str, Any]) -> bytes:
    return to_json(row, fallback=str, inf_nan_mode="null") + b"\n"


def write_new(path: str | os.PathLike[str], rows: Iterable[Mapping[str, Any]]) -> int:
    """Write JSON Lines, row by row, to a file that does not exist yet. Returns how many."""
    path, count = Path(path), 0
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        raise InputError(f"{path}: rows are written as JSON Lines, so the name must end in .jsonl")
    with writing(path):
        try:
            path.touch(mode=0o600, exist_ok=False)
        except FileExistsError:
            raise InputError(f"{path} exists; remove it, or choose another name") from None
        try:
            with path.open("wb") as file:
                for row in rows:
                    file.write(line_of(row))
                    file.flush()
                    count += 1
        finally:
            if not count:
                path.unlink()
    return count
