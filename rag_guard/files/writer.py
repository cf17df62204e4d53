"""Writes rows, so that the reader reads them back and a spreadsheet runs none of them."""

from __future__ import annotations

import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from pydantic_core import to_json

from rag_guard.errors import InputError

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""What a terminal would obey, or would reorder a line for."""


@contextmanager
def reporting(path: Path, done: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be {done} ({error.strerror or error})") from None


@contextmanager
def writing(path: Path, encoding: str = "utf-8") -> Iterator[IO[str]]:
    """A private text file, in a folder that is made if need be."""
    with reporting(path, "written"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "w", encoding=encoding, newline="", opener=private) as file:
            yield file


def private(path: str | os.PathLike[str], flags: int) -> int:
    """The `opener` of every file that may hold users' texts: only its owner can read it."""
    descriptor = os.open(path, flags | os.O_CREAT, 0o600)
    try:
        # A file that is written again would keep its mode. That of a device is not ours to change.
        mode = os.fstat(descriptor).st_mode
        if sys.platform != "win32" and stat.S_ISREG(mode) and mode & 0o077:
            with suppress(PermissionError):  # It is another's, or its file system has no modes.
                os.fchmod(descriptor, 0o600)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def as_text(value: Any) -> Any:
    """A CSV cell. Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    if isinstance(value, list | tuple | dict):
        return to_json(value, fallback=str).decode()
    if isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(tuple("=+-@＝＋－＠"))
    ):
        return f"'{value}"
    return value


def line_of(value: Any) -> bytes:
    """A line of JSON that is safe to print. JSON itself escapes only the first 32 characters."""
    text = to_json(value, fallback=str, inf_nan_mode="null").decode()
    return CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"


def write_new(path: str | os.PathLike[str], rows: Iterable[Mapping[str, Any]]) -> int:
    """Write JSON Lines, row by row, to a file that does not exist yet. Returns how many."""
    path, count = Path(path), 0
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        raise InputError(f"{path}: rows are written as JSON Lines, so the name must end in .jsonl")
    with reporting(path, "written"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            file = open(path, "xb", opener=private)  # noqa: SIM115
        except FileExistsError:
            raise InputError(f"{path} exists; remove it, or choose another name") from None
        try:
            with file:
                for row in rows:
                    file.write(line_of(row))
                    file.flush()
                    count += 1
        finally:
            if not count:
                path.unlink()
    return count
