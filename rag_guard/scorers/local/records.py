"""Reads a passage as short pieces of prose, which is all that the model has seen."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rag_guard.scorers.text import markup, segmentation

_LONGEST = 360
"""Characters. A longer sentence is read in overlapping windows."""
_OVERLAP = 60
_SMALL_RECORD = 200
_RECORD = re.compile(r"""\s*(?:```\w*\s*)?(?:\[\s*)?\{\s*["']""")
_TOKEN = re.compile(
    r"""(?P<open>[{\[])|(?P<close>[}\]])"""
    r"""|(?P<text>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[^\s,:{}\[\]"'`]+)(?P<key>\s*:)?"""
)
_KEY_BREAK = re.compile(r"_|(?<=[a-z]{2})(?=[A-Z][a-z]{2})")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)")
_CONSTANTS = {"true": "yes", "false": "no", "null": "unknown", "none": "unknown"}


class PremisePiece(NamedTuple):
    """A sentence, table row or group of fields: its offsets, and its text for the model."""

    start: int
    end: int
    text: str


def pieces(passage: str) -> list[PremisePiece]:
    """All of `passage`, in order."""
    found = _fields(passage) if _RECORD.match(passage) else _prose(passage)
    return [p._replace(text=text) for p in found if p.text for text in windows(p.text)]


def _prose(passage: str) -> Iterator[PremisePiece]:
    header: list[str] = []
    for block in segmentation.blocks(passage):
        line = passage[block.start : block.end]
        if block.kind != "row":
            header = []
            for start, end in segmentation.split_block(passage, block):
                yield PremisePiece(start, end, markup.plain(passage[start:end]))
        elif not markup.is_rule(line):
            cells = [markup.plain(line[start:end]) for start, end in markup.cells(line)]
            if len(header) == len(cells):
                cells = [f"{name}: {cell}" for name, cell in zip(header, cells, strict=True)]
            header = header or cells
            yield PremisePiece(block.start, block.end, ", ".join(cells) + ".")


@dataclass
class _OpenRecord:
    """An object or array that is still open, with its pieces so far."""

    name: str
    key: str = ""
    found: list[PremisePiece] = field(default_factory=list)


def _fields(passage: str) -> Iterator[PremisePiece]:
    """The fields of JSON, or of a printed Python dictionary, even if it is cut short."""
    levels = [_OpenRecord("")]
    for token in _TOKEN.finditer(passage):
        level = levels[-1]
        if token["open"]:
            levels.append(_OpenRecord(level.key or level.name))
        elif token["close"]:
            if len(levels) > 1:
                levels.pop()
                levels[-1].found += _closed(level, named=bool(levels[-1].key))
        elif token["key"]:
            level.key = _KEY_BREAK.sub(" ", _unquoted(token["text"])).lower()
        else:
            level.found += _value(level.key, token["text"], token.start())
    for level in levels:
        yield from level.found


def _value(key: str, text: str, at: int) -> Iterator[PremisePiece]:
    label = f"{key}: " if key else ""
    if len(text) < _SMALL_RECORD:
        value = _CONSTANTS.get(text.lower()) or _unquoted(text)
        yield PremisePiece(at, at + len(text), f"{label}{value}.")
        return
    inner = text[1:-1]
    for start, end in segmentation.sentences(inner.replace("\\n", " \n")):
        yield PremisePiece(at + 1 + start, at + 1 + end, label + _unescaped(inner[start:end]))
        label = ""


def _closed(level: _OpenRecord, *, named: bool) -> list[PremisePiece]:
    """A small record is one piece, so that each value stays with what it belongs to."""
    found, label = level.found, f"{level.name}: " if named else ""
    if found and sum(len(piece.text) for piece in found) < _SMALL_RECORD:
        text = ", ".join(piece.text.removesuffix(".") for piece in found)
        return [PremisePiece(found[0].start, found[-1].end, f"{label}{text}.")]
    return [found[0]._replace(text=label + found[0].text), *found[1:]] if found else []


def _unquoted(text: str) -> str:
    return _unescaped(text[1:-1]) if text[0] in "\"'" else text


def _unescaped(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        code = int(match[1][1:], 16) if len(match[1]) > 1 else ord(match[1])
        return " " if match[1] in "nrt" or 0xD800 <= code <= 0xDFFF else chr(code)

    return " ".join(_ESCAPE.sub(character, text).split())


def windows(text: str) -> Iterator[str]:
    """All of `text`, in overlapping parts if it is long."""
    start = 0
    while len(text) - start > _LONGEST:
        end = text.rfind(" ", start + _LONGEST // 2, start + _LONGEST - _OVERLAP)
        end = end if end > 0 else start + _LONGEST - _OVERLAP
        yield text[start:end]
        start = text.find(" ", end - _OVERLAP, end) + 1 or end
    yield text[start:]
