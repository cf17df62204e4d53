"""Turns the doubts about an answer's claims into an assessment."""

from __future__ import annotations

import math
from typing import NamedTuple

from rag_guard.assessment import (
    Assessment,
    Claim,
    ClaimStatus,
    Evidence,
    Grounding,
    Span,
    Thresholds,
)
from rag_guard.exchange import Exchange, Passage
from rag_guard.scorers.quick.checks import Checked, Examination
from rag_guard.scorers.quick.citations import citation_findings
from rag_guard.scorers.quick.doubts import Doubt, Weights, combined, fitted
from rag_guard.text import markup
from rag_guard.text.passages import Sources

OTHER_LANGUAGE = "the answer and its passages are in different languages"
_NO_PASSAGES = 0.99
_LONGEST_QUOTE = 120
_MOST_WORDS = 5
_passages = Sources()


class Reading(NamedTuple):
    """One claim as `quick` read it, for scorers that look deeper."""

    claim: Claim
    text: str
    """The claim without markup, after the lead-in or question that it needs."""
    certain: bool
    """Whether its fault is beyond doubt."""


class Analysis(NamedTuple):
    """An assessment, with what led to it."""

    assessment: Assessment
    readings: tuple[Reading, ...]
    language: str | None
    passage_languages: tuple[str | None, ...]
    unseen: float
    """How much the answer as a whole says in words that no passage has."""


class QuickScorer:
    """Compares an answer's words and values with those of its passages."""

    name = "quick"

    def __init__(self) -> None:
        self._weights = fitted()
        self.thresholds: Thresholds = self._weights.thresholds

    def load(self) -> None:
        """Read the language tables, which would otherwise delay the first answer."""
        text = "The fee is not more than $5 on Monday."
        self.score(Exchange(answer=text, contexts=(Passage(text=text),)))

    def score(self, exchange: Exchange) -> Assessment:
        return self._grade(exchange)[0]

    def analyse(self, exchange: Exchange) -> Analysis:
        """The assessment, and each claim in a form that another scorer can check."""
        assessment, examination, graded = self._grade(exchange)
        readings = tuple(
            Reading(claim, _standalone(item, examination, exchange), item.certain)
            for claim, item in zip(assessment.claims, graded, strict=True)
        )
        return Analysis(assessment, readings, *examination.languages, examination.unseen)

    def _grade(self, exchange: Exchange) -> tuple[Assessment, Examination, list[_Graded]]:
        examination = Examination(exchange, _passages)
        if not examination.statements:
            grounding = Grounding.ABSTAINED if examination.abstains else Grounding.NO_CLAIMS
            return Assessment(grounding=grounding, model=self._weights.version), examination, []
        graded = [_Graded(checked, self._weights) for checked in examination.claims()]
        flag_at, block_at = self.thresholds
        risk = combined((item.risk for item in graded if item.checked.complete), examination.unseen)
        risk = max(risk, *(item.risk for item in graded))
        if examination.setting.foreign and not any(item.stands(block_at) for item in graded):
            # A passage in another language may hold what seems to be missing.
            risk = min(risk, (flag_at + block_at) / 2)
        # Where only the claims together reach the threshold, the worst of them stand for it.
        worst = max(item.risk for item in graded)
        faulty_from = 0.9 * worst if worst < flag_at else flag_at
        claims = [
            _claim(item, risk >= flag_at and item.risk >= faulty_from, examination, exchange)
            for item in graded
        ]
        supported = [
            g.checked.alignment for g, c in zip(graded, claims, strict=True) if not c.faulty
        ]
        unchecked = [claim.status == ClaimStatus.UNCHECKED for claim in claims]
        relevancy = examination.relevancy()
        assessment = Assessment.of(
            claims,
            risk=None if all(unchecked) else risk,
            findings=tuple(citation_findings(exchange, supported)),
            relevancy=relevancy,
            relevancy_method=None if relevancy is None else "words",
            model=self._weights.version,
            cause=OTHER_LANGUAGE if any(unchecked) else None,
        )
        return assessment, examination, graded


class _Graded:
    """A claim with the risk of each doubt about it."""

    def __init__(self, checked: Checked, weights: Weights) -> None:
        self.checked = checked
        setting = checked.alignment.setting
        self.sourceless = not (setting.sources or setting.foreign)
        rated = [(weights.risk(doubt), doubt) for doubt in checked.doubts]
        self.doubts = sorted(rated, key=lambda pair: -pair[0])
        self.risk = 1 - math.prod(1 - risk for risk, _ in rated)
        self.certain = self.sourceless or any(doubt.certain for doubt in checked.doubts)
        if self.sourceless:
            self.risk = _NO_PASSAGES

    def stands(self, block_at: float) -> bool:
        """Whether it is to be blocked, whatever passages in other languages say."""
        claim = self.checked.alignment
        contradicted = any(
            doubt.rival and doubt.rival.passage in claim.setting.sources and risk > 0.5
            for risk, doubt in self.doubts
        )
        return self.certain or (contradicted and self.risk >= block_at)


def _claim(item: _Graded, faulty: bool, examination: Examination, exchange: Exchange) -> Claim:
    alignment, answer = item.checked.alignment, examination.answer
    start, end = answer.original(alignment.statement.start, alignment.statement.end)
    status, reason, kind = ClaimStatus.SUPPORTED, "", None
    marks: tuple[Span, ...] = ()
    places = alignment.evidence
    if item.sourceless:
        status, reason, kind = ClaimStatus.UNSUPPORTED, "there are no passages", "invented"
    elif faulty:
        doubt = _clearest(item.doubts)
        conflicts = doubt.rival is not None and not doubt.rival.unit.blank
        status = ClaimStatus.CONTRADICTED if conflicts else ClaimStatus.UNSUPPORTED
        reason, kind = _reason(doubt, answer.text), doubt.kind
        marks = tuple(Span(*answer.original(*mark)) for mark in doubt.marks)
        places = [doubt.rival, *places] if doubt.rival else places
    elif not item.checked.complete:
        status, reason, places = ClaimStatus.UNCHECKED, OTHER_LANGUAGE, []
    spans = dict.fromkeys((p.passage, *p.source.original(p.unit.start, p.unit.end)) for p in places)
    return Claim(
        text=exchange.answer[start:end],
        start=start,
        end=end,
        status=status,
        risk=None if status == ClaimStatus.UNCHECKED else item.risk,
        reason=reason,
        kind=kind,
        marks=marks,
        evidence=tuple(Evidence(passage=n, start=a, end=b) for n, a, b in spans),
    )


def _clearest(doubts: list[tuple[float, Doubt]]) -> Doubt:
    """The likeliest doubt; one that names the words at fault goes before a general one."""
    return max(doubts, key=lambda pair: pair[0] * (0.6 if pair[1].kind == "invented" else 1))[1]


def _reason(doubt: Doubt, answer: str) -> str:
    words = [_quote(answer[start:end]) for start, end in doubt.marks[:_MOST_WORDS]]
    if doubt.kind == "invented":
        lacking = f"; they do not mention {', '.join(words)}" if words else ""
        return f"the passages do not say this{lacking}"
    if doubt.check == "verdict":
        words[0] = f'"{words[0]}"'
    if doubt.rival is None:
        if doubt.check == "verdict":
            return f"the passages do not bear out the answer {words[0]}"
        known = doubt.check in ("misplaced_value", "schedule")
        return (
            f"says {words[0]}, which {'no passage says of this' if known else 'is in no passage'}"
        )
    passage, given = f"passage {doubt.rival.passage + 1}", _quote(doubt.rival.text)
    if doubt.check == "negation":
        return f"{passage} says the opposite: {given}"
    if doubt.rival.unit.blank:
        return f"speaks of {words[0]}; {passage} leaves it open: {given}"
    return f"says {words[0]}; {passage} says {given}"


def _quote(text: str) -> str:
    text = markup.plain(text)
    return text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 1] + "…"


def _standalone(item: _Graded, examination: Examination, exchange: Exchange) -> str:
    statement = item.checked.alignment.statement
    text = markup.plain(examination.answer.text[statement.start : statement.end])
    if statement.form in ("item", "cell", "field") and statement.lead:
        text = f"{markup.plain(statement.lead).rstrip(':：. ')}: {text}"
    needs_question = statement.short and not item.checked.alignment.restates
    return f"{exchange.question.strip()} {text}".strip() if needs_question else text
