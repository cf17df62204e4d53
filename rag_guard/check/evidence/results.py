"""Tells which calls of a tool failed, and which results a later call replaced."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rag_guard.types.exchange import Passage, ToolCall

_TRACEBACK = "Traceback (most recent call last)"
_REPORT = re.compile(
    r"(?i:(?:tool )?error (?:invoking|executing|calling|running|while|in tool)\b"
    r"|encountered (?:an )?error\b|<tool_use_error>)|\([\w.]+(?:Error|errors\.\w+)\) "
)
_SHORT_REPORT = re.compile(
    r"(?i:(?:(?:tool|api|mcp|http|server|client|database|sql|network|connection|validation"
    r"|internal|unexpected|fatal) ){0,2}"
    r"(?:error|exception|fehler|erreur|erro|errore|ошибка)(?: code)?:"
    r"|\W{0,3}error(?:\W*\Z|\]| -| [45]\d\d\b| (?!handling|reporting|logging)\w+ing\b| occurred)"
    r"|an? (?:\w+ )?error (?:has )?occurred|(?:failed|unable) to \w|(?:\w+ )?failed(?::|\W*\Z)"
    r"|http(?:/[\d.]+| error| status)?:? [45]\d\d\b)|错误|エラー[:：]"
    r"|[\w.]*[A-Za-z](?:Error|Exception|Timeout|Denied|Exceeded|NotFound)(?:: |\(|\Z)"
    r"|(?i:(?:permission|access) denied\b)|[45]\d\d [A-Za-z]+(?:_[A-Za-z]|[a-z][A-Z])\w*: "
    r"|[45]\d\d (?:Bad|Unauth|Forbid|Not|Conflict|Too Many|Internal|Service Un|Gateway|\w+ Error)"
)
_EXPLAINS = re.compile(
    r"(?i)\b(?:means|indicates|(?:occurs|happens|appears|raised|thrown|shown|returned) (?:when|if)"
    r"|to (?:fix|resolve) (?:it|this))\b|^\W*(?:cause|solution|resolution|fix)\b"
    r"|\A(?:no|0) ",
    re.MULTILINE,
)
_LOG_LINE = re.compile(r"^\W?(?:ERROR|WARN|INFO|DEBUG)|\d\d:\d\d:\d\d", re.MULTILINE)
_LONGEST_REPORT = 600
_LONGEST_REPR = 20_000
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_READS = frozenset({"get", "list", "check", "read", "fetch", "view", "show", "lookup", "search"})
# Each call of these does or draws something new, so what an earlier one returned stays true.
_DRAWS = frozenset({"next", "more", "random", "roll", "draw", "sample", "pop", "scroll"})
_ACTS = re.compile(
    "add|append|book|buy|cancel|charge|create|delete|generate|insert|issue|make|new|open|pay"
    "|place|post|refund|remove|reserve|save|schedule|send|submit|transfer"
)
_STATES = frozenset({"status", "balance", "info", "details", "history", "count", "total"})


@dataclass
class ToolResult:
    """What one call returned."""

    call: ToolCall
    passages: list[Passage]

    @property
    def text(self) -> str:
        return "\n".join(passage.text for passage in self.passages)


def reports_failure(tool: str, text: str) -> bool:
    """Whether a result is plainly a failure, and not a document or a log about one."""
    text = text.strip()
    if text.startswith("{"):
        return _is_failure(_record(text))
    if _REPORT.match(text):
        return True
    logs = not {"log", "logs"}.isdisjoint(_words(tool))
    if text.startswith(_TRACEBACK):
        return not logs
    if len(text) > _LONGEST_REPORT or len(_LOG_LINE.findall(text)) > (0 if logs else 1):
        return False
    return bool(_SHORT_REPORT.match(text)) and not _EXPLAINS.search(text)


def _record(text: str) -> dict[str, Any]:
    """The fields of JSON or of a printed dictionary, under keys without case or underscores."""
    try:
        try:
            record = json.loads(text, strict=False)
        except ValueError:
            record = ast.literal_eval(text) if len(text) <= _LONGEST_REPR else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return {}
    fields = record.items() if isinstance(record, dict) else ()
    return {str(key).lower().replace("_", ""): value for key, value in fields}


def _is_failure(record: dict[str, Any]) -> bool:
    for key in ("ok", "success", "succeeded"):
        if isinstance(record.get(key), bool):
            return not record[key]
    error = record.get("error")
    if record.get("iserror") is True or error is True:
        return True
    # A number under this name may be a measurement.
    if (
        error
        and isinstance(error, str | dict | list)
        and str(error).lower() not in ("none", "null")
    ):
        return True
    bare = {"code", "status", "message", "detail", "details", "errors", "data"}.issuperset(
        key for key, value in record.items() if value
    ) and not record.get("data")
    if bare and isinstance(record.get("errors"), list) and record["errors"]:
        return True
    # An order or a job whose status is "failed" was looked up with success.
    if bare and record.get("status") in ("failed", "failure", "fail"):
        return True
    statuses = ("status", "statuscode", "httpstatus", *["code"] * bare)
    return any(re.fullmatch(r"(?i)[45]\d\d|error", str(record.get(key))) for key in statuses)


def mark_replaced(results: Sequence[ToolResult]) -> None:
    latest: dict[tuple[str, str], ToolResult] = {}
    for result in reversed(results):
        call = result.call
        key = call.name, _canonical(call.arguments)
        if later := latest.get(key):
            if call.failed or _supersedes(later, result):
                result.call = call.model_copy(update={"replaced": True})
        elif call.name and call.arguments and not call.failed:  # Or the call is not known.
            latest[key] = result


def _canonical(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


def _supersedes(later: ToolResult, earlier: ToolResult) -> bool:
    words = _words(earlier.call.name)
    reads = _READS.intersection(words) or _STATES.intersection(words[-1:])
    if _DRAWS.intersection(words) or (not reads and any(map(_ACTS.fullmatch, words))):
        return False
    if later.text == earlier.text or not all(p.readable for p in later.passages):
        return False
    # Results with different ids are about different things.
    ids = {str(_record(result.text).get("id")) for result in (later, earlier)}
    return len(ids) == 1 or "None" in ids


def _words(name: str) -> list[str]:
    return [word.lower() for word in _NAME_WORD.findall(name)]
