"""Scores an answer claim by claim."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from rag_guard import deadline
from rag_guard.assessment import (
    Assessment,
    Claim,
    ClaimStatus,
    Evidence,
    Grounding,
    Span,
    Thresholds,
)
from rag_guard.exchange import Exchange
from rag_guard.text import detect_language, markup, sentences
from rag_guard.text.lexicon import lexicon, lower
from rag_guard.text.segmentation import BULLET
from rag_guard.text.tokens import tokenize
from rag_guard.text.values import comparable, same


class Reading(NamedTuple):
    """One claim as `quick` read it, for scorers that look deeper."""

    claim: Claim
    text: str
    features: Mapping[str, float]
    certain: bool = False


class Analysis(NamedTuple):
    """An assessment, with what led to it."""

    assessment: Assessment
    readings: tuple[Reading, ...]
    language: str | None
    passage_languages: tuple[str | None, ...]


class QuickScorer:
    """Compares an answer's words and values with those of its passages."""

    name = "quick"
    thresholds = Thresholds(flag_at=0.5, block_at=0.85)

    def score(self, exchange: Exchange) -> Assessment:
        return self.analyse(exchange).assessment

    def analyse(self, exchange: Exchange) -> Analysis:
        answer = exchange.answer
        language = detect_language(answer, "en")
        words = lexicon(language)
        units = [
            (Evidence(passage=n, start=a, end=b), tokenize(text[a:b], words, a))
            for n, text in enumerate(exchange.passages)
            for a, b in sentences(text)
        ]
        known = {t.term for _, unit in units for t in unit}
        values = [t.value for _, unit in units for t in unit if t.value]
        readings, abstained = [], False
        for start, end in sentences(answer):
            deadline.stop_if_late()
            start = bullet.end() if (bullet := BULLET.match(answer, start, end)) else start
            text = markup.blank(answer[start:end])
            tokens = [t for t in tokenize(text, words, start) if t.weight]
            if words.abstention.search(lower(text)):
                abstained = True
                continue
            if (
                text.endswith(("?", ":"))
                or words.pleasantry.search(lower(text))
                or all("chat" in t.roles for t in tokens)
            ):
                continue
            terms = {t.term for t in tokens}
            best = max(units, key=lambda u: len(terms & {t.term for t in u[1]}), default=None)
            share = len(terms - known) / len(terms)
            risk = 0.7 * share if best else 0.99
            status = ClaimStatus.UNSUPPORTED if risk >= 0.5 else ClaimStatus.SUPPORTED
            reason, marks = "not found in the passages" * (risk >= 0.5), []
            for t in tokens:
                if (
                    best
                    and t.value
                    and not t.value.loose
                    and not any(same(t.value, v) for v in values)
                ):
                    for o in best[1]:
                        if o.value and comparable(t.value, o.value):
                            n = best[0].passage
                            given = exchange.passages[n][o.start : o.end]
                            reason = f"says {answer[t.start : t.end]}; passage {n + 1} says {given}"
                            risk, status, marks = (
                                0.95,
                                ClaimStatus.CONTRADICTED,
                                [Span(t.start, t.end)],
                            )
            claim = Claim(
                text=answer[start:end],
                start=start,
                end=end,
                status=status,
                risk=risk,
                reason=reason,
                marks=tuple(marks),
                evidence=(best[0],) if best else (),
            )
            readings.append(
                Reading(claim, markup.plain(claim.text), {"unseen": share}, bool(marks))
            )
        claims = [reading.claim for reading in readings]
        assessment = Assessment.of(claims, risk=max((c.risk or 0 for c in claims), default=None))
        if abstained and not claims:
            assessment = Assessment(grounding=Grounding.ABSTAINED)
        languages = tuple(detect_language(text, language) for text in exchange.passages)
        return Analysis(assessment, tuple(readings), language, languages)
