"""Finds an application's `rag_guard.toml`, and the paths that are relative to it."""

# ruff: noqa: PTH110, PTH113 - pathlib raises in a folder that we may not read

from __future__ import annotations

import inspect
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rag_guard._util.logs import Warnings
from rag_guard.errors import ConfigError

FILE = "rag_guard.toml"
_VARIABLE = "RAG_GUARD_SETTINGS_FILE"

_warn = Warnings()


def caller() -> Mapping[str, Any]:
    """The globals of the application's module that called us. Empty for one of our commands."""
    frame = inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("rag_guard.cli"):
            break
        if (top := module.partition(".")[0]) != "rag_guard" and top not in sys.stdlib_module_names:
            return frame.f_globals
        frame = frame.f_back
    return {}


def settings_file(named: str | os.PathLike[str] | None = None) -> Path | None:
    """The one that is named, else the nearest above the calling code, else above the process."""
    if named := named or os.environ.get(_VARIABLE):
        if not os.path.isfile(path := Path(named).expanduser()):
            raise ConfigError(f"settings_file: there is no file at {path}")
        return path.absolute()
    code = caller().get("__file__")
    files = (folder / FILE for folder in _folders(code))
    found = next(filter(os.path.isfile, files), None)
    if found and os.path.isfile(FILE) and not found.samefile(FILE):
        _warn(f"Settings come from {found}, not from {Path(FILE).absolute()}.")
    return found


def resolve(path: str | os.PathLike[str], settings_file: Path | None) -> Path:
    """A relative path starts beside the settings file.

    What exists only from the working directory is used there, so that no store is left behind.
    """
    here = Path(path).expanduser()
    if settings_file is None:
        return here
    beside = settings_file.parent / here
    if not os.path.exists(here) or os.path.realpath(here) == os.path.realpath(beside):
        return beside
    # A folder with settings of its own is another application's.
    if os.path.exists(beside) or os.path.isfile(FILE):
        _warn(f"{beside} is in use. There is also {here.absolute()}, which is not.")
        return beside
    _warn(f"{here.absolute()} is in use. Move it to {beside}, to find it from any folder.")
    return here


def _folders(code: str | None) -> Iterator[Path]:
    if code:
        yield from _upwards(Path(os.path.realpath(code)).parent)
    with suppress(FileNotFoundError):  # A deployment may have deleted it.
        yield from _upwards(Path.cwd())


def _upwards(start: Path) -> Iterator[Path]:
    yield start
    for folder in start.parents:
        # In a folder such as /tmp, anybody could leave settings that send our records elsewhere.
        with suppress(OSError):
            if folder.stat().st_mode & stat.S_ISVTX:
                return
        yield folder
