"""Picks the claims that the model reads, and gets its opinion on each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rag_guard import deadline
from rag_guard.assessment import ClaimStatus, Evidence
from rag_guard.exchange import Exchange, Passage
from rag_guard.scorers.local.model import Opinion
from rag_guard.scorers.local.premise import Passages
from rag_guard.scorers.local.records import windows
from rag_guard.scorers.quick import Analysis, Reading
from rag_guard.text import detect_language

Reader = Callable[[Iterable[tuple[str, str]]], list[Opinion]]

_SHORT = 60
"""Characters. So few words can all be in the passages and yet be said of something else."""


class Second(NamedTuple):
    """The model's opinion on a claim, and the evidence that it read."""

    opinion: Opinion
    evidence: tuple[Evidence, ...]


def readable(analysis: Analysis) -> list[bool]:
    """For each claim, whether both it and its evidence are in English."""
    english = _english_passages(analysis)

    def can_read(reading: Reading) -> bool:
        claim = reading.claim
        if claim.status == ClaimStatus.UNCHECKED:
            return False
        if detect_language(reading.text, analysis.language) not in ("en", None):
            return False
        return english[claim.evidence[0].passage] if claim.evidence else any(english or [True])

    return [can_read(reading) for reading in analysis.readings]


def in_doubt(analysis: Analysis, doubt_from: float) -> list[int]:
    """The claims that are neither plainly supported nor certainly wrong, by index."""

    def doubted(reading: Reading) -> bool:
        return len(reading.text) <= _SHORT or (reading.claim.risk or 0) >= doubt_from

    claims = enumerate(zip(analysis.readings, readable(analysis), strict=True))
    return [
        index
        for index, (reading, can_read) in claims
        if can_read and not reading.certain and doubted(reading)
    ]


def second_opinions(
    exchange: Exchange, analysis: Analysis, doubts: Sequence[int], read: Reader
) -> dict[int, Second]:
    """Have each claim read against its own evidence. A long one is as weak as its weakest part."""
    if not doubts:
        return {}
    passages = Passages(english_only(exchange, analysis).passages)
    parts = []
    for index in doubts:
        for text in windows(analysis.readings[index].text):
            deadline.stop_if_late()
            parts.append((index, text, passages.premise(text, exchange.question)))
    opinions = read((premise.text, text) for _, text, premise in parts)
    found: dict[int, Second] = {}
    for (index, _, premise), opinion in zip(parts, opinions, strict=True):
        if index not in found or opinion > found[index].opinion:
            found[index] = Second(opinion, premise.evidence)
    return found


def english_only(exchange: Exchange, analysis: Analysis) -> Exchange:
    """`exchange` with its other passages emptied, so that all keep their numbers."""
    passages = zip(exchange.contexts, _english_passages(analysis), strict=True)
    kept = tuple(passage if english else Passage(text="") for passage, english in passages)
    return exchange.model_copy(update={"contexts": kept})


def _english_passages(analysis: Analysis) -> list[bool]:
    return [language in ("en", None) for language in analysis.passage_languages]
