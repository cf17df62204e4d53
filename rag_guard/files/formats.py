"""Turns lines of text into cells by column. Each yields a place, and the row or its fault.

JSON is an array of objects, also under a path of keys; an object of columns; or any `orient` of
pandas except `values`. Only a top-level array streams. CSV has commas, semicolons, tabs or bars; a
byte-order mark, Excel's `sep=` line, title rows and empty rows are skipped.
"""

from __future__ import annotations

import csv
import json
import re
from collections import deque
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from rag_guard.check.evidence import role_of
from rag_guard.errors import InputError
from rag_guard.files.rows import Columns, RowError

Raw = Iterator[tuple[str, Any]]

MAX_ROW = 64_000_000
NOT_UTF8 = 'is not UTF-8 (but UTF-16 or a Windows code page, say); save it as UTF-8 ("CSV UTF-8")'
# What the decoder leaves for a byte that is not UTF-8.
_UNDECODED = re.compile("[\udc80-\udcff]")
_BETWEEN = re.compile(r"[\s,]*")
_TITLE_LINES = 30
_BLOCK = 1 << 16
_decoder = json.JSONDecoder(strict=False)
_CASES, _CONVERSATIONS = "testCases", "conversationalTestCases"


def from_text(file: TextIO, suffix: str, columns: Columns, require: Collection[str]) -> Raw:
    """The content decides between JSON and JSON Lines, which often have each other's suffix."""
    number, first = 1, file.readline(_BLOCK)
    while first.isspace():
        number, first = number + 1, file.readline(_BLOCK)
    if not first:
        return
    if first.startswith(("\udcff\udcfe", "\udcfe\udcff", "\0")) or first[1:2] == "\0":
        raise InputError(NOT_UTF8)
    start = first.lstrip()[:1]
    if start == "[" and suffix not in (".csv", ".tsv"):
        yield from _values(first.replace("[", " ", 1), file, number, in_array=True)
        return
    if suffix == ".json" and start != "{":
        raise InputError(f"line {number}: is not valid JSON (it must start with [ or {{)")
    if not first.endswith(("\n", "\r")):
        first += file.readline(MAX_ROW)
    lines = enumerate(chain([first], iter(lambda: file.readline(MAX_ROW), "")), number)
    if suffix in (".csv", ".tsv") or (start != "{" and "json" not in suffix):
        yield from _table(lines, columns, require)
    elif first.rstrip().endswith(("{", "[")) or (suffix == ".json" and first.rstrip()[-1] == ","):
        yield from _unwrapped(_values(first, file, number, in_array=False), columns)
    else:
        yield from _unwrapped(_json_lines(lines), columns)


def _json_lines(lines: Iterator[tuple[int, str]]) -> Raw:
    for number, line in lines:
        place = f"line {number}"
        if not (line := line.lstrip("\ufeff").strip().removesuffix(",")):
            continue
        if _UNDECODED.search(line):
            yield place, RowError(place, None, NOT_UTF8)
            continue
        try:
            yield place, _decoder.decode(line)
        except (ValueError, RecursionError) as error:
            yield place, RowError(place, None, _not_json(error))


def _not_json(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "is not valid JSON (a value is too large, or nested too deeply)"
    return f"is not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno})"


def _values(buffer: str, file: TextIO, line: int, *, in_array: bool) -> Raw:
    """JSON values one after another, without holding the whole array."""
    at = count = 0
    while True:
        start = gap.end() if (gap := _BETWEEN.match(buffer, at)) else at
        line, at = line + buffer.count("\n", at, start), start
        if in_array and buffer.startswith("]", at):
            if (buffer[at + 1 :] + file.read(_BLOCK)).strip():
                raise InputError(f"line {line}: more follows the end of the JSON array")
            return
        try:
            value, end = _decoder.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            held = len(buffer) - at
            if held < MAX_ROW and (more := file.read(max(_BLOCK, held))):
                buffer, at = buffer[at:] + more, 0
                continue
            if not held and not in_array:
                return
            line += buffer.count("\n", at, getattr(error, "pos", at))
            raise InputError(f"line {line}: {_not_json(error)}; nothing after it is read") from None
        count += 1
        place = f"line {line}, item {count}"
        undecoded = _UNDECODED.search(buffer, at, end)
        yield place, RowError(place, None, NOT_UTF8) if undecoded else value
        line, at = line + buffer.count("\n", at, end), end


def _unwrapped(values: Raw, columns: Columns) -> Raw:
    """A file that is one object may hold a whole table."""
    head = list(islice(values, 2))
    if len(head) == 1 and isinstance(whole := head[0][1], dict):
        yield from from_mapping(whole, columns, head[0][0])
    else:
        yield from chain(head, values)


def from_mapping(whole: dict[Any, Any], columns: Columns, place: str = "row 1") -> Raw:
    """A table by column, in one of the forms that pandas writes, or under a key; or one row."""
    names, values = [str(name) for name in whole], list(whole.values())
    if not columns.known(names) and (run := _deepeval_run(whole)):
        yield from run
        return
    tables = _tables(whole, columns)
    rows: Any
    if isinstance(whole.get("columns"), list) and isinstance(data := whole.get("data"), list):
        header = list(map(str, whole["columns"]))
        rows = (dict(zip(header, r, strict=False)) if isinstance(r, list) else r for r in data)
    elif len(tables) > 1:
        keys = ", ".join(repr(name[:40]) for name in islice(tables, 5))
        raise InputError(f"holds several lists of rows ({keys}); save the one to read by itself")
    elif tables:
        (rows,) = tables.values()
    elif values and all(isinstance(value, dict) for value in values):
        by_column = ({n: v.get(i) for n, v in zip(names, values, strict=True)} for i in values[0])
        rows = by_column if columns.known(names) else values
    elif values and all(isinstance(v, list) for v in values) and _by_column(whole):
        if len(set(map(len, values))) > 1:
            raise InputError("its columns are not all of the same length")
        rows = (dict(zip(names, row, strict=True)) for row in zip(*values, strict=True))
    else:
        yield place, whole
        return
    yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _tables(whole: dict[Any, Any], columns: Columns, depth: int = 5) -> dict[str, list[Any]]:
    """The lists of rows under an object that is no row itself, by their paths."""
    found: dict[str, list[Any]] = {}
    if depth and not _is_row(whole, columns):
        for name, value in whole.items():
            if isinstance(value, dict):
                inner = _tables(value, columns, depth - 1)
                found |= {f"{name}.{path}": table for path, table in inner.items()}
            elif isinstance(value, list) and value and _is_row(value[0], columns):
                found[str(name)] = value
    return found


def _is_row(value: Any, columns: Columns) -> bool:
    """Anything may have an id, so that alone makes no row."""
    return isinstance(value, dict) and columns.known(map(str, value)) > ("id" in value)


def _by_column(whole: dict[Any, Any]) -> bool:
    # One row with nothing but `retrieved_ids` and `relevant_ids` is all lists too.
    flat = not any(isinstance(item, list) for column in whole.values() for item in column)
    return not (flat and all(str(name).endswith("_ids") for name in whole))


def _table(lines: Iterator[tuple[int, str]], columns: Columns, require: Collection[str]) -> Raw:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    waiting = deque(islice(lines, _TITLE_LINES))
    separator, header = _header(waiting, columns, require)
    width = max(n for n, name in enumerate(header, 1) if name)
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while following := waiting.popleft() if waiting else next(lines, None):
            taken.append(following)
            yield following[1]

    while True:
        taken.clear()
        problem = None
        try:
            row = next(csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True))
        except StopIteration:
            return
        except csv.Error:
            # An open quote swallows the lines after it, which may be good rows.
            waiting.extendleft(reversed(taken[1:]))
            del taken[1:]
            row = _loosely(taken[0][1], separator)
            if len(row) < width:
                problem = 'has a quote (") that is not closed, or not doubled inside its cell'
        place = f"line {taken[0][0]}"
        if problem:
            yield place, RowError(place, None, problem)
        elif not "".join(row).strip() or [cell.strip(" \ufeff") for cell in row] == header:
            continue
        elif any(_UNDECODED.search(line) for _, line in taken):
            yield place, RowError(place, None, NOT_UTF8)
        elif len(row) < width or "".join(row[len(header) :]).strip():
            problem = f"the header has {width} cells, but this row has {len(row)}"
            advice = f"; put quotes around text that holds {separator!r}" * (len(row) > width)
            yield place, RowError(place, None, problem + advice)
        else:
            yield place, {name: cell for name, cell in zip(header, row, strict=False) if name}


def _loosely(line: str, separator: str) -> list[str]:
    """A line that is not strict CSV, where it still has one reading; otherwise nothing."""
    if separator == "\t":  # Many programs write TSV with no quoting at all.
        return line.rstrip("\r\n").split("\t")
    try:
        return next(csv.reader([line.rstrip()], delimiter=separator, strict=True))
    except csv.Error:
        return []


def _header(
    lines: deque[tuple[int, str]], columns: Columns, require: Collection[str]
) -> tuple[str, list[str]]:
    """Take the lines up to the one that names the most fields. Returns its separator too."""
    best: tuple[int, int, str, list[str]] = (0, 0, ",", [])
    for index, (_, line) in enumerate(lines):
        for separator in ",;\t|":
            split = csv.reader([line[:_BLOCK]], delimiter=separator, skipinitialspace=True)
            names = [name.strip() for name in next(split, [])]
            if columns.known(names) > best[0]:
                best = columns.known(names), index, separator, names
    known, index, separator, names = best
    if not known:
        if any(_UNDECODED.search(line) for _, line in lines):
            raise InputError(NOT_UTF8)
        advice = columns.advice(next(iter(require), "answer"))
        raise InputError(f"has no header in its first {_TITLE_LINES} lines: {advice}")
    for _ in range(index + 1):
        lines.popleft()
    check_header(names, columns, require)
    return separator, names


def check_header(names: list[str], columns: Columns, require: Collection[str]) -> None:
    """Say once what would be wrong with every row."""
    try:
        matched = columns.match(names)
    except ValueError as error:
        raise InputError(str(error)) from None
    if field := columns.missing((*require, *columns.chosen), matched):
        found = ", ".join(name[:40] for name in names[:30] if name)
        raise InputError(f"has no {field}: {columns.advice(field)}. Its columns: {found}")


def _deepeval_run(whole: dict[Any, Any]) -> Iterator[tuple[str, Any]] | None:
    """The cases of a run that DeepEval saved, then its conversations' replies. None for others."""
    run = whole.get("testRunData", whole)
    if not isinstance(run, dict) or not run.keys() & {_CASES, _CONVERSATIONS}:
        return None
    cases, conversations = (run.get(name) or [] for name in (_CASES, _CONVERSATIONS))
    if not (isinstance(cases, list) and isinstance(conversations, list)):
        return None
    return _deepeval_rows(cases, conversations)


def _deepeval_rows(cases: list[Any], conversations: list[Any]) -> Iterator[tuple[str, Any]]:
    yield from ((f"row {number}", case) for number, case in enumerate(cases, 1))
    for number, case in enumerate(conversations, 1):
        place = f"conversation {number}"
        turns = case.get("turns") if isinstance(case, dict) else None
        if not isinstance(turns, list) or not all(map(_is_turn, turns)):
            problem = 'must be a list of objects, each with the role "user" or "assistant"'
            yield place, RowError(place, "turns", problem)
            continue
        shared = {name: case[name] for name in ("name", "context", "tags") if name in case}
        said = [{"role": role_of(turn), "content": turn.get("content")} for turn in turns]
        asked = None
        for index, turn in enumerate(turns):
            if role_of(turn) == "user":
                asked = index
                continue
            yield (
                f"{place}, turn {index + 1}",
                shared
                | {
                    "input": None if asked is None else said[asked]["content"],
                    "actualOutput": turn.get("content"),
                    "retrievalContext": turn.get("retrievalContext"),
                    "history": said[: asked or 0],
                },
            )


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and role_of(turn) in ("user", "assistant")
