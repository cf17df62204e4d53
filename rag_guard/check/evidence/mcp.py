"""Opens the result of an MCP tool, which applications often pass on whole, or as its `str`."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from rag_guard.check.evidence.blocks import blocks_of, get, text_of
from rag_guard.check.evidence.documents import as_json

_PRINTED = re.compile(r"meta=.{0,500}? content=\[(?:\w+\(type=|\w+\(name=|\])")
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<!,) (?=\w+=)""")
_FAILED = ("isError", "is_error")
_DATA = ("structuredContent", "structured_content")
_FIELDS = frozenset({"meta", "_meta", "content", "result_type", "resultType", *_FAILED, *_DATA})


def opened(content: Any) -> tuple[Any, bool]:
    """The blocks of a result, and whether it is an error. Other content comes back as it is."""
    blocks = blocks_of(content)
    if len(blocks) != 1:
        return content, False
    text = text_of(blocks)
    result = _parsed(text) if _PRINTED.match(text) else blocks[0]
    inner, failed = get(result, "content"), get(result, *_FAILED)
    other = isinstance(result, Mapping) and not _FIELDS.issuperset(result)
    if other or not isinstance(inner, list) or not isinstance(failed, bool):
        return content, False
    data = get(result, *_DATA)
    if data and not any(_repeats(data, text_of([block])) for block in inner):
        inner = [*inner, as_json(data)]
    return inner, failed


def _repeats(data: Any, text: str) -> bool:
    """A server usually sends the same result as text and as data."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    return data in (value, {"result": value}, {"result": text})


def _parsed(text: str) -> Any:
    """The fields that pydantic printed. They are parsed, never evaluated."""
    arguments = _STRING_OR_GAP.sub(lambda match: match[1] or ",", text)
    try:
        return _value(ast.parse(f"Result({arguments})", mode="eval").body)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.List):
        return [_value(each) for each in node.elts]
    if not isinstance(node, ast.Call):
        return ast.literal_eval(node)
    if node.args:  # As in `AnyUrl("…")`.
        return _value(node.args[0])
    return {keyword.arg: _value(keyword.value) for keyword in node.keywords}
