"""What the combiner reads. Each feature grows with doubt, so no weight is ever negative.

Length is no feature of an answer, since it tells writers apart more than it tells faults.
A change to this code changes `version`, and so retires the files that users have fitted.
"""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from rag_guard.scorers import versions
from rag_guard.scorers.quick import Analysis
from rag_guard.scorers.text import markup
from rag_guard.types.assessment import Assessment, Claim, ClaimStatus, Span
from rag_guard.types.exchange import Exchange

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_STEM = 5


class Observed(NamedTuple):
    """One answer, as numbers."""

    risk: float
    """That of the tier before."""
    answer: dict[str, float]
    claims: list[dict[str, float]]


class _Counts(NamedTuple):
    words: int
    weight: float
    unseen: set[str]
    """The words that no source has."""
    outside: float
    """The weight of the words that the claim's own evidence lacks."""
    pairs: int
    triples: int


@cache
def version() -> str:
    return versions.digest(Path(__file__), versions.of_quick())


def claims_of(exchange: Exchange, analysis: Analysis, earlier: Assessment) -> tuple[Claim, ...]:
    """A flag must name a claim, even after a scorer that gives none."""
    text = exchange.answer
    whole = Claim(text=text, start=0, end=len(text), status=ClaimStatus.UNDECIDED)
    return earlier.claims or analysis.assessment.claims or (whole,)


def observe(exchange: Exchange, analysis: Analysis, earlier: Assessment) -> Observed:
    claims, risk = claims_of(exchange, analysis, earlier), earlier.risk or 0
    counts = _counted(claims, exchange, analysis)
    unseen = [sum(map(_weight, sorted(each.unseen))) for each in counts]
    rows = [
        {
            "risk": _log_odds(risk if claim.risk is None else claim.risk),
            "open": float(claim.status != ClaimStatus.SUPPORTED),
            "unseen": math.log1p(amount),
            "unseen_share": amount / each.weight,
            "new_pair_share": each.pairs / each.words,
            "new_triple_share": each.triples / each.words,
            "outside_share": each.outside / each.weight,
            "length": math.log1p(each.words),
        }
        for claim, each, amount in zip(claims, counts, unseen, strict=True)
    ]
    words, weight = sum(each.words for each in counts), sum(each.weight for each in counts)
    distinct = sorted({word for each in counts for word in each.unseen})
    answer = {
        "risk": _log_odds(risk),
        "quick_risk": _log_odds(analysis.assessment.risk or 0),
        "worst_risk": max(row["risk"] for row in rows),
        "open_share": sum(row["open"] for row in rows) / len(rows),
        "novelty": math.log1p(analysis.unseen),
        "unseen": math.log1p(sum(map(_weight, distinct))),
        "unseen_share": sum(unseen) / weight,
        "worst_unseen_share": max(a / (c.weight + 1) for a, c in zip(unseen, counts, strict=True)),
        "new_pairs": math.log1p(sum(each.pairs for each in counts)),
        "new_pair_share": sum(each.pairs for each in counts) / words,
        "new_triple_share": sum(each.triples for each in counts) / words,
        "outside_share": sum(each.outside for each in counts) / weight,
        "worst_outside": math.log1p(max(each.outside for each in counts)),
    }
    return Observed(risk, answer, rows)


def unseen_words(claim: Claim, exchange: Exchange, analysis: Analysis) -> tuple[Span, ...]:
    """The places of the claim's longer words that no source has."""
    unseen = _counted([claim], exchange, analysis)[0].unseen
    return tuple(
        Span(claim.start + word.start(), claim.start + word.end())
        for word in _WORD.finditer(claim.text)
        if len(word[0]) > 3 and word[0].casefold() in unseen
    )


def _counted(claims: Sequence[Claim], exchange: Exchange, analysis: Analysis) -> list[_Counts]:
    said = [_WORD.findall(markup.plain(claim.text).casefold()) or [""] for claim in claims]
    wanted = {phrase for words in said for phrase in _phrases([word[:_STEM] for word in words])}
    sources = _stems(*(passage.text for passage in analysis.passages.values()), exchange.question)
    seen = wanted.intersection(_phrases(sources))
    return [_count(claim, words, exchange, seen) for claim, words in zip(claims, said, strict=True)]


@lru_cache(maxsize=8)  # A stream asks again for each sentence.
def _stems(*texts: str) -> list[str]:
    return [sys.intern(word[:_STEM]) for text in texts for word in _WORD.findall(text.casefold())]


def _phrases(stems: list[str]) -> Iterator[object]:
    return chain(stems, pairwise(stems), zip(stems, stems[1:], stems[2:], strict=False))


def _count(claim: Claim, words: list[str], exchange: Exchange, seen: set[object]) -> _Counts:
    stems = [word[:_STEM] for word in words]
    quoted = " ".join(exchange.contexts[e.passage].text[e.start : e.end] for e in claim.evidence)
    evidence = {word[:_STEM] for word in _WORD.findall(quoted.casefold())}
    return _Counts(
        words=len(words),
        weight=sum(map(_weight, words)),
        unseen={word for word in words if word[:_STEM] not in seen},
        outside=sum(_weight(word) for word in words if word[:_STEM] not in evidence),
        pairs=sum(pair not in seen for pair in pairwise(stems)),
        triples=sum(each not in seen for each in zip(stems, stems[1:], stems[2:], strict=False)),
    )


def _weight(word: str) -> float:
    """In any language, longer words tend to be rarer."""
    return min(len(word), 8) / 8 if len(word) > 3 or word.isdigit() else 0.1


def _log_odds(risk: float) -> float:
    risk = max(0.01, min(risk, 0.99))
    return math.log(risk / (1 - risk))
