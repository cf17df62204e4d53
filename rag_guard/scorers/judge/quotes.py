"""Finds the judge's quotes in the passages. What is not found there is no evidence."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property, lru_cache

from rag_guard.scorers.text import relevance, sentences
from rag_guard.types.assessment import Evidence

# Shorter quotes, such as "the", occur in any passage. In bytes, since Chinese says more per sign.
_TELLING_BYTES = 12
# In a text that repeats itself, a long quote matches almost anywhere, and each try reads all of it.
_MOST_COMPARED = 5_000_000
# What a model puts in a quote where it leaves words out, or says where they are from.
_GAP = re.compile(r"\.(?: ?\.){2,}|…|\bpassage \d+\b", re.IGNORECASE)
_EDGES = " \t\r\n\"'“”„‘’«».,;:!?。，()[]"
_TYPOGRAPHY = str.maketrans("‐‑‒–—−", "------", "\"'“”„‘’‚«»*_`\\()[]|#•;!?。、")
# Before a digit these are part of a figure, as in "2.5" and "-5". Elsewhere they do not count.
_OF_FIGURES = frozenset(".,:-")
# Two signs that belong to one word or number, in the scripts that put spaces between words.
_JOINED = re.compile(r"[^\W_\u0e00-\U0010ffff]{2}")
_IN_NUMBER = re.compile(r"(?<=\d)[.,]\d|(?<=\d[.,])\d")


class Shown:
    """What the judge was shown: parts of the passages, and `aside`, the question and tool calls."""

    def __init__(self, passages: Sequence[str], parts: Sequence[Evidence], aside: str = "") -> None:
        self._parts = [
            _Part(passages[p.passage][p.start : p.end], p.passage, p.start) for p in parts
        ]
        self._aside = _Part(aside, 0, 0)

    def texts(self) -> dict[int, str]:
        """By the index of their passage."""
        texts: dict[int, list[str]] = {}
        for part in self._parts:
            texts.setdefault(part.passage, []).append(part.text)
        return {index: "\n[...]\n".join(pieces) for index, pieces in texts.items()}

    def evidence(self, quotes: Sequence[str], claim: str) -> tuple[Evidence, ...]:
        """Where the quotes stand. Empty unless all are there, and one of them says something.

        A quote of the question or of a call is honest, but no evidence.
        """
        found: list[Evidence] = []
        telling = False
        for quote in _trimmed(quotes):
            if places := self._find([quote]) or self._find_in_pieces(quote):
                found += places
                telling = telling or self._is_telling(quote, claim)
            elif not self._aside.find([quote]):
                return ()
        return tuple(dict.fromkeys(found)) if telling else ()

    def _is_telling(self, quote: str, claim: str) -> bool:
        return (
            _is_long(quote)
            or relevance(quote, claim) > 0
            or any(quote == part.text.strip(_EDGES) for part in self._parts)
        )

    def _find(self, pieces: Sequence[str]) -> list[Evidence]:
        return next(filter(None, (part.find(pieces) for part in self._parts)), [])

    def _find_in_pieces(self, quote: str) -> list[Evidence]:
        """A quote with words left out, or one that joins sentences from several places.

        Any sentence can be pieced together from single words, so those must stand in order.
        """
        pieces = _trimmed(_GAP.split(quote))
        if any(map(_is_long, pieces)) and (places := self._find(pieces)):
            return places
        pieces = _trimmed([piece[start:end] for piece in pieces for start, end in sentences(piece)])
        apart = [self._find([piece]) for piece in pieces if _is_long(piece)]
        return [each[0] for each in apart] if len(apart) == len(pieces) and all(apart) else []


class _Part:
    """A stretch of a passage, searched without regard to case, spacing and punctuation."""

    def __init__(self, text: str, passage: int, start: int) -> None:
        self.text, self.passage, self._start = text, passage, start

    def find(self, pieces: Sequence[str]) -> list[Evidence]:
        """Where the pieces stand, one after the other. Empty unless all do."""
        folded, origins = self._folded
        places, at = [], 0
        for piece in pieces:
            wanted, _ = _folded(piece)
            tries = _MOST_COMPARED // (len(wanted) or 1) + 1
            while wanted and tries and (at := folded.find(wanted, at)) >= 0:
                start, end = origins[at], origins[at + len(wanted) - 1] + 1
                if not _splits_a_word(self.text, start) and not _splits_a_word(self.text, end):
                    break
                at, tries = at + 1, tries - 1
            else:
                return []
            offset = self._start
            places.append(Evidence(passage=self.passage, start=offset + start, end=offset + end))
            at += len(wanted)
        return places

    @cached_property
    def _folded(self) -> tuple[str, list[int]]:
        return _folded(self.text)


def _trimmed(texts: Sequence[str]) -> list[str]:
    return [trimmed for text in texts if (trimmed := text.strip(_EDGES))]


def _is_long(quote: str) -> bool:
    return len(quote.encode()) >= _TELLING_BYTES


def _splits_a_word(text: str, at: int) -> bool:
    """So that "30 days" is not found in "130 days", nor "5 mg" in "2.5 mg"."""
    return at > 0 and bool(_JOINED.match(text, at - 1) or _IN_NUMBER.match(text, at))


def _folded(text: str) -> tuple[str, list[int]]:
    """The signs of `text` that count, and the place of each."""
    kept: list[str] = []
    origins: list[int] = []
    for n, signs in enumerate(map(_fold, text)):
        if signs in _OF_FIGURES and not text[n + 1 : n + 2].isdigit():
            continue
        if signs.isdigit() and kept and kept[-1].isdigit() and origins[-1] < n - 1:
            signs = f" {signs}"  # Or "1. 5 mg" would hold "15 mg".
        kept += signs
        origins += [n] * len(signs)
    return "".join(kept), origins


@lru_cache(maxsize=8192)
def _fold(sign: str) -> str:
    signs = unicodedata.normalize("NFKD", sign).casefold().translate(_TYPOGRAPHY)
    return "".join(s for s in signs if not s.isspace() and unicodedata.category(s) != "Cf")
