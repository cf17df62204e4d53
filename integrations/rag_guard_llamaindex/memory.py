"""Keeps an unchecked answer out of a memory, and a model's recollections out of the evidence."""

from __future__ import annotations

import re

from llama_index.core.memory.simple_composable_memory import (
    DEFAULT_INTRO_HISTORY_MESSAGE,
    DEFAULT_OUTRO_HISTORY_MESSAGE,
)

_BLOCKS = re.compile(r"<memory>.*</memory>", re.DOTALL)
# Facts that a model extracted, and earlier turns that a vector store found.
_RECOLLECTION = re.compile(r"<(fact|message)\b.*?(?:</\1>|\Z)", re.DOTALL)
_EMPTY_TAGS = re.compile(r"<([^<>\n]+)>\s*</\1>")


def without_recollections(text: str) -> str:
    """`text` less what a memory put there about earlier turns. Static blocks stay."""
    before, found, rest = text.partition(DEFAULT_INTRO_HISTORY_MESSAGE)
    if found:
        text = before + rest.rpartition(DEFAULT_OUTRO_HISTORY_MESSAGE)[2]
    if "</memory>" not in text:
        return text
    return _BLOCKS.sub(_without_recollections, text)


def _without_recollections(blocks: re.Match[str]) -> str:
    kept, count = _RECOLLECTION.subn("", blocks[0])
    return _EMPTY_TAGS.sub("", _EMPTY_TAGS.sub("", kept)) if count else kept
