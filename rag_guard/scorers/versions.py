"""Tells the risks of one fit from those of another, so that calibration never mixes them."""

from __future__ import annotations

import ast
import hashlib
import json
import tomllib
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_DATA = (".json", ".toml", ".txt")


@cache
def of_quick() -> str:
    """Of all that `quick` reads: its weights, and the tables and fitted files of the languages."""
    files = [
        path
        for folder in ("scorers/quick", "scorers/text")
        for path in (_PACKAGE / folder).rglob("*")
        if path.suffix in _DATA
    ]
    return digest(*sorted(files, key=Path.as_posix))


def digest(*parts: Path | str) -> str:
    """Changes with what the files say, and not with their comments or layout."""
    total = hashlib.sha256()
    for part in parts:
        total.update(_content(part) if isinstance(part, Path) else part.encode())
        total.update(b"\0")
    return total.hexdigest()[:12]


def of_bytes(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _content(path: Path) -> bytes:
    match path.suffix:
        case ".json":
            return json.dumps(json.loads(path.read_bytes()), sort_keys=True).encode()
        case ".toml":
            return json.dumps(tomllib.loads(path.read_text("utf-8"))).encode()
        case ".txt":
            return path.read_text("utf-8").encode()  # With either kind of line end.
        case ".py":
            return repr(_code(ast.parse(path.read_bytes()))).encode()
    return of_bytes(path).encode()


def _code(node: object) -> object:
    """A syntax tree without docstrings. Unlike `ast.dump`, it is alike in each Python version."""
    if isinstance(node, list):
        return [_code(each) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, _code(value)) for name, value in ast.iter_fields(node))
    return type(node).__name__, [field for field in fields if field[1] not in (None, [])]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
