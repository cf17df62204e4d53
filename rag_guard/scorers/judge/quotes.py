"""Finds the judge's quotes in the passages. What is not found there is no evidence."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache

from rag_guard.assessment import Evidence
from rag_guard.text import relevance

# Shorter quotes, such as "the", occur in any passage. In bytes, since Chinese says more per sign.
_TELLING_BYTES = 12
_GAP = re.compile(r"\[?(?:\.{3,}|…)\]?")
_EDGES = " \t\r\n\"'“”„‘’«».,;:!?。，"
_TYPOGRAPHY = str.maketrans("‐‑‒–—−", "------", "\"'“”„‘’‚«»*_`\\")
# Two signs that belong to one word or number, in the scripts that put spaces between words.
_JOINED = re.compile(r"[^\W_\u0e00-\U0010ffff]{2}")
_IN_NUMBER = re.compile(r"(?<=\d)[.,]\d|(?<=\d[.,])\d")


class Shown:
    """The parts of the passages that one call showed to the judge."""

    def __init__(self, passages: Sequence[str], parts: Sequence[Evidence]) -> None:
        self._parts = [(part, passages[part.passage][part.start : part.end]) for part in parts]
        self._folded: dict[Evidence, tuple[str, list[int]]] = {}

    def blocks(self) -> dict[str, str]:
        """The texts by label. Passages count from 1, as in reasons."""
        texts: dict[str, list[str]] = {}
        for part, text in self._parts:
            texts.setdefault(f"passage {part.passage + 1}", []).append(text)
        return {label: "\n[...]\n".join(pieces) for label, pieces in texts.items()}

    def evidence(self, quotes: Sequence[str], claim: str) -> tuple[Evidence, ...]:
        """Where the quotes stand. Empty unless all are there, and one of them says something."""
        found: list[Evidence] = []
        telling = False
        for quote in filter(None, (quote.strip(_EDGES) for quote in quotes)):
            if whole := self._find(quote):
                found.append(whole)
                telling = telling or self._is_telling(quote, claim)
                continue
            pieces = [piece for each in _GAP.split(quote) if (piece := each.strip(_EDGES))]
            places = [self._find(piece) for piece in pieces if self._is_telling(piece, claim)]
            if len(places) < len(pieces) or None in places:
                return ()
            found.extend(filter(None, places))
            telling = telling or bool(places)
        return tuple(dict.fromkeys(found)) if telling else ()

    def _is_telling(self, quote: str, claim: str) -> bool:
        return (
            len(quote.encode()) >= _TELLING_BYTES
            or relevance(quote, claim) > 0
            or any(quote == text.strip(_EDGES) for _, text in self._parts)
        )

    def _find(self, quote: str) -> Evidence | None:
        for part, text, start, end in self._matches(quote):
            if not _splits_a_word(text, start) and not _splits_a_word(text, end):
                offset = part.start
                return Evidence(passage=part.passage, start=offset + start, end=offset + end)
        return None

    def _matches(self, quote: str) -> Iterator[tuple[Evidence, str, int, int]]:
        """Exact matches, then those that differ in case, spacing, markup or typography."""
        for part, text in self._parts:
            for start in _occurrences(quote, text):
                yield part, text, start, start + len(quote)
        if not (wanted := "".join(map(_fold, quote))):
            return
        for part, text in self._parts:
            if part not in self._folded:
                signs = [_fold(sign) for sign in text]
                origins = [n for n, folded in enumerate(signs) for _ in folded]
                self._folded[part] = "".join(signs), origins
            folded, origins = self._folded[part]
            for start in _occurrences(wanted, folded):
                yield part, text, origins[start], origins[start + len(wanted) - 1] + 1


def _occurrences(wanted: str, text: str) -> Iterator[int]:
    start = -1
    while (start := text.find(wanted, start + 1)) >= 0:
        yield start


def _splits_a_word(text: str, at: int) -> bool:
    """So that "30 days" is not found in "130 days", nor "5 mg" in "2.5 mg"."""
    return at > 0 and bool(_JOINED.match(text, at - 1) or _IN_NUMBER.match(text, at))


@lru_cache(maxsize=8192)
def _fold(sign: str) -> str:
    signs = unicodedata.normalize("NFKD", sign).casefold().translate(_TYPOGRAPHY)
    return "".join(s for s in signs if not s.isspace() and unicodedata.category(s) != "Cf")
