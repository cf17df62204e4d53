"""Reads one cell. A `ValueError` says what is wrong with it, and never quotes it."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from rag_guard.types.exchange import clean

_NOTHING = {"", "nan", "none", "null", "na", "n/a", "#n/a", "<na>"}
_TRUTH = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "falsch", "faux", "falso"), False),
}
# "[1] Returns are free" is a passage, not a list.
_LIST = re.compile(r"""\s*(?:array\()?(?:\[\s*(?:['"{\]]|\(['"]|[\w.]+\(|None,|null,)|\(['"])""")
_TOKEN = re.compile(
    r"""(?P<value>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|-?[\w.+-]++|[][{}(),:])(?P<gap>\s*+)""",
    re.DOTALL,
)
_BARE_IDS = re.compile(r"""\s*\[([^][(){}'"]*)\]\s*""")
_BROKEN = "starts like a list but cannot be read as one; was the cell cut short?"


def plain(value: Any) -> Any:
    """`value` without the types of numpy and pandas; their forms of "missing" become `None`."""
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    missing = isinstance(value, float) and math.isnan(value)
    return None if missing or type(value).__name__ in ("NAType", "NaTType") else value


def is_nothing(value: Any) -> bool:
    """Whether a cell is empty, or holds a program's word for that."""
    if isinstance(value, str):
        return value.strip()[:8].lower() in _NOTHING
    return value is None


def kind(value: Any) -> str:
    names = {bool: "true or false", int: "a number", float: "a number", dict: "an object"}
    return names.get(type(value), "text" if isinstance(value, str) else f"a {type(value).__name__}")


def text(value: Any) -> str:
    if value is not None and not isinstance(value, str):
        raise ValueError(f"must be text, not {kind(value)}")
    return value or ""


def name(value: Any) -> str:
    """An id or a category. pandas turns 7 into 7.0 when its column has a gap."""
    if isinstance(value, list | dict):
        raise ValueError(f"must be text or a number, not {kind(value)}")
    return re.sub(r"^(-?\d+)\.0$", r"\1", clean(str(value)).strip())


def truth(value: Any) -> bool | None:
    if is_nothing(value):
        return None
    if (said := _TRUTH.get(str(value).strip().lower())) is None:
        raise ValueError("must be true or false, yes or no, 1 or 0")
    return said


def number(value: Any) -> float | None:
    if is_nothing(value):
        return None
    if isinstance(value, str) and re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", value):
        raise ValueError("has a comma that may mark decimals or thousands; write it with a point")
    try:
        read = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("must be a number") from None
    if not math.isfinite(read):
        raise ValueError("must be a finite number")
    return read


def items(value: Any) -> list[Any]:
    """A list, a list written into a cell, or one item."""
    if isinstance(value, str) and _LIST.match(value):
        try:
            value = literal(value)
        except ValueError:
            if not value.lstrip().startswith("("):
                raise
    return value if isinstance(value, list) else [value]


def ids(value: Any) -> dict[str, float]:
    """Ids in their order, each with its grade: 1 unless a mapping gives another."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = literal(value)
    if isinstance(value, Mapping):
        return {name(id): grade for id, given in value.items() if (grade := number(given) or 0) > 0}
    return dict.fromkeys(ranking(value), 1.0)


def ranking(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = _listed_ids(value)
    listed = value if isinstance(value, list | set | frozenset) else [value]
    if any(each is None or isinstance(each, bool | list | dict) for each in listed):
        raise ValueError("must be a list of ids, each text or a number")
    return tuple(map(name, listed))


def _listed_ids(cell: str) -> Any:
    if cell.lstrip().startswith(("[", "(", "{", "'", '"', "array(")):
        try:
            return literal(cell)
        except ValueError:
            # "[doc-1, doc-2]", as people type it. numpy marks what it left out with "...".
            if "..." in cell or not (bare := _BARE_IDS.fullmatch(cell)):
                raise
            cell = bare[1]
    return [part for part in re.split(r"[,;|\n]", cell) if part.strip()]


def literal(cell: str) -> Any:
    """A value as JSON, Python or numpy writes it. Nothing in it is run."""
    try:
        return plain(json.loads(cell, strict=False))
    except (ValueError, RecursionError):
        pass
    try:
        return _evaluated(ast.parse(_TOKEN.sub(_with_comma, cell.strip()), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError(_BROKEN) from None


def _with_comma(token: re.Match[str]) -> str:
    # numpy writes no commas, and Python would join its strings into one.
    following = token.string[token.end() : token.end() + 1]
    value = token["value"].replace("\r", "\\r").replace("\n", "\\n").replace("\0", "\\0")
    between = token["gap"] and value not in "[{(,:" and following not in ",:]})"
    return value + "," * bool(between)


def _evaluated(node: ast.expr | None) -> Any:
    match node:
        case ast.List(elts=parts) | ast.Tuple(elts=parts) | ast.Set(elts=parts):
            return [_evaluated(part) for part in parts]
        case ast.Dict(keys=keys, values=values):
            return {_evaluated(k): _evaluated(v) for k, v in zip(keys, values, strict=True)}
        case ast.Name(id="nan"):
            return None
        case ast.Call(func=ast.Attribute(value=ast.Name(id="np")) | ast.Name(id="array")) if (
            node.args
        ):
            return _evaluated(node.args[0])
        case ast.Call(func=ast.Name(id="Document"), keywords=keywords):
            given = {keyword.arg: keyword.value for keyword in keywords}
            return _evaluated(given.get("page_content"))
        case ast.Constant(value=str() | int() | float() | None) | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError(_BROKEN)
