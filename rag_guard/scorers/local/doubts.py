"""Picks the claims that the model reads, and gets its opinion on each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rag_guard._util import deadline
from rag_guard.scorers.local.model import Opinion
from rag_guard.scorers.local.premise import Passages
from rag_guard.scorers.local.records import windows
from rag_guard.scorers.quick import Analysis, Reading
from rag_guard.scorers.text import detect_language
from rag_guard.types.assessment import ClaimStatus, Evidence
from rag_guard.types.exchange import Exchange

Reader = Callable[[Iterable[tuple[str, str]]], list[Opinion]]

_SHORT = 60
"""Characters. So few words can all be in the passages and yet be said of something else."""


class SecondOpinion(NamedTuple):
    """The model's opinion on a claim, and the evidence that it read."""

    opinion: Opinion
    evidence: tuple[Evidence, ...]


def is_open(analysis: Analysis) -> list[bool]:
    """For each claim, whether it is a matter of meaning, and in English as its evidence is."""

    def can_read(reading: Reading) -> bool:
        if reading.final or detect_language(reading.text, analysis.language) not in ("en", None):
            return False
        used = [evidence.passage for evidence in reading.claim.evidence[:1]]
        return any(_is_english(analysis, n) for n in used or analysis.passages)

    return [can_read(reading) for reading in analysis.readings]


def in_doubt(analysis: Analysis, doubt_from: float) -> list[int]:
    """The open claims that are not plainly supported, by index."""

    def doubted(reading: Reading) -> bool:
        plain = reading.claim.status == ClaimStatus.SUPPORTED and reading.grade.risk < doubt_from
        return len(reading.text) <= _SHORT or not plain

    claims = enumerate(zip(analysis.readings, is_open(analysis), strict=True))
    return [index for index, (reading, opened) in claims if opened and doubted(reading)]


def second_opinions(
    exchange: Exchange, analysis: Analysis, doubts: Sequence[int], read: Reader
) -> dict[int, SecondOpinion]:
    """Have each claim read against its own evidence. A long one is as weak as its weakest part."""
    if not doubts:
        return {}
    # Other passages are emptied, so that all keep their numbers.
    texts = [
        analysis.passages[number].text if _is_english(analysis, number) else ""
        for number in range(len(exchange.contexts))
    ]
    passages = Passages(texts)
    parts = []
    for index in doubts:
        for text in windows(analysis.readings[index].text):
            deadline.stop_if_late()
            parts.append((index, text, passages.premise(text, exchange.question)))
    opinions = read((premise.text, text) for _, text, premise in parts)
    found: dict[int, SecondOpinion] = {}
    for (index, _, premise), opinion in zip(parts, opinions, strict=True):
        if index not in found or opinion > found[index].opinion:
            found[index] = SecondOpinion(opinion, premise.evidence)
    return found


def _is_english(analysis: Analysis, number: int) -> bool:
    passage = analysis.passages.get(number)
    return passage is not None and passage.language in ("en", None)
