"""Turns the signals about an answer's claims into an assessment."""

from __future__ import annotations

from typing import NamedTuple

from rag_guard.scorers.quick.citations import citation_findings
from rag_guard.scorers.quick.examination import Examination
from rag_guard.scorers.quick.features import Check
from rag_guard.scorers.quick.memory import Checked
from rag_guard.scorers.quick.signals import (
    REWORDED,
    UNDECIDED,
    ClaimRisk,
    Signal,
    SourcePlace,
    combined,
    faulty_from,
    fitted,
    grade,
)
from rag_guard.scorers.quick.sources import text_of
from rag_guard.scorers.text import markup
from rag_guard.scorers.text.language import languages_of
from rag_guard.types.assessment import (
    Assessment,
    Claim,
    ClaimStatus,
    Evidence,
    Grounding,
    Span,
    Thresholds,
)
from rag_guard.types.exchange import Exchange, Passage

_Graded = tuple[Checked, ClaimRisk]
_SURE = 0.2
"""The most risk of a claim that is called supported."""
_ALIKE = "the sources have its words, but may say them of something else"
_OF_ORIGIN = ("action", "failed_action", "ignored_failure", "promise", "stale_value")
_LONGEST_QUOTE = 120
_MOST_WORDS = 5
_SAMPLE = 1_000
_NOT_SAID = "the passages do not say this"
_NO_ACTION = "reports an action that no call's result shows"
_ABSENT = "says {}, which is in no passage"
_STALE = "says {}, from a result that a later call replaced"
_DIFFERS = "says {}; passage {passage} says {given}"
_LEFT_OPEN = "speaks of {}; passage {passage} leaves it open: {given}"
_REASONS: dict[Check, str] = {
    "no_sources": "there are no passages",
    "action": _NO_ACTION,
    "failed_action": _NO_ACTION,
    "ignored_failure": _NO_ACTION,
    "promise": "promises {}, which only the user has said",
    "stale_value": _STALE,
    "negation": _NOT_SAID,
    "verdict": 'the passages do not bear out the answer "{}"',
    "missing_value": _ABSENT,
    "missing_name": _ABSENT,
    "missing_identifier": _ABSENT,
}
_REASONS_WITH_ALTERNATIVE: dict[Check, str] = {
    "failed_action": "reports success, but the call in passage {passage} failed: {given}",
    "ignored_failure": "does not admit that the call in passage {passage} failed: {given}",
    "stale_value": _STALE,
    "negation": "passage {passage} says the opposite: {given}",
    "verdict": 'says "{}"; passage {passage} says {given}',
}


class Reading(NamedTuple):
    """One claim as `quick` read it, for scorers that look deeper."""

    claim: Claim
    text: str
    """The claim without markup, after the lead-in or question that it needs."""
    grade: ClaimRisk
    final: bool
    """Whether reading for meaning would add nothing: the claim is proven wrong, or what is in
    doubt is a calculation, an example, a tool's call or whose word it rests on."""


class PassageText(NamedTuple):
    """What of a passage is a source for the answer, at the passage's offsets."""

    text: str
    language: str | None


class Analysis(NamedTuple):
    """An assessment, with what led to it."""

    assessment: Assessment
    readings: tuple[Reading, ...]
    language: str | None
    passages: dict[int, PassageText]
    """By index."""
    unseen: float
    """How much the answer as a whole says in words that no passage has."""


class QuickScorer:
    """Compares an answer's words and values with those of its passages."""

    name = "quick"

    def __init__(self) -> None:
        self._weights = fitted()
        self.thresholds: Thresholds = self._weights.thresholds

    def __eq__(self, other: object) -> bool:
        """So that `quick` runs once, however it is listed. A subclass is another scorer."""
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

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
            Reading(
                claim, _standalone(checked, examination, exchange), found, _is_final(checked, found)
            )
            for claim, (checked, found) in zip(assessment.claims, graded, strict=True)
        )
        passages = _passage_texts(exchange, examination) if graded else {}
        return Analysis(assessment, readings, examination.language, passages, examination.unseen)

    def _grade(self, exchange: Exchange) -> tuple[Assessment, Examination, list[_Graded]]:
        examination = Examination(exchange)
        graded = [(each, grade(each.signals, self._weights)) for each in examination.claims()]
        if not graded:
            grounding = Grounding.ABSTAINED if examination.abstains else Grounding.NO_CLAIMS
            return Assessment(grounding=grounding, model=self._weights.version), examination, []
        graded.sort(key=lambda pair: pair[0].alignment.statement.start)
        grades = [found for _, found in graded]
        risk = combined(grades, examination.unseen)
        flag_at, _ = self.thresholds  # A subclass may give a plain pair.
        least = faulty_from(grades, risk, flag_at)
        claims = [_claim(*pair, least, examination, exchange) for pair in graded]
        sound = [g.alignment for (g, _), c in zip(graded, claims, strict=True) if not c.faulty]
        relevancy = examination.relevancy()
        assessment = Assessment.of(
            claims,
            risk=risk,
            findings=tuple(citation_findings(exchange, sound)),
            relevancy=relevancy,
            relevancy_method=None if relevancy is None else "words",
            model=self._weights.version,
        )
        return assessment, examination, graded


def _passage_texts(exchange: Exchange, examination: Examination) -> dict[int, PassageText]:
    """With those that share too few words with the answer to be read: they may share a meaning."""
    languages = {n: examination.languages[n] for n in examination.context.all_sources}
    unread = {
        number: text
        for number, passage in enumerate(exchange.contexts)
        if number not in examination.languages and (text := text_of(passage)).strip()
        if not (passage.call and passage.call.replaced)
    }
    if unread:
        samples = [text[:_SAMPLE] for text in unread.values()]
        found = languages_of(examination.answer.text, exchange.question[-_SAMPLE:], samples)
        languages |= zip(unread, found.passages, strict=True)
    return {n: PassageText(text_of(exchange.contexts[n]), languages[n]) for n in sorted(languages)}


def _claim(
    checked: Checked, found: ClaimRisk, least: float, examination: Examination, exchange: Exchange
) -> Claim:
    """`least` is the risk from which a claim is faulty."""
    alignment, answer = checked.alignment, examination.answer
    start, end = answer.original(alignment.statement.start, alignment.statement.end)
    status, reason, kind = ClaimStatus.SUPPORTED, "", None
    marks: tuple[Span, ...] = ()
    places = alignment.evidence
    if (signal := found.cause) and found.risk >= least:
        alternative = signal.alternative if signal.same_subject else None
        conflicts = alternative is not None and not alternative.unit.blank
        status = ClaimStatus.CONTRADICTED if conflicts else ClaimStatus.UNSUPPORTED
        reason, kind = _reason(signal, alternative, answer.text), signal.kind
        marks = tuple(Span(*answer.original(*mark)) for mark in signal.marks)
        places = [alternative, *places] if alternative else places
    elif checked.undecided or found.risk > _SURE:
        general = checked.undecided in ("", REWORDED)
        status, reason = (
            ClaimStatus.UNDECIDED,
            (general and found.caveat) or checked.undecided or _ALIKE,
        )
    spans = dict.fromkeys((p.passage, *p.source.original(p.unit.start, p.unit.end)) for p in places)
    return Claim(
        text=exchange.answer[start:end],
        start=start,
        end=end,
        status=status,
        risk=found.risk,
        reason=reason,
        kind=kind,
        marks=marks,
        evidence=tuple(Evidence(passage=n, start=a, end=b) for n, a, b in spans),
    )


def _is_final(checked: Checked, found: ClaimRisk) -> bool:
    if found.proven or (found.cause and found.cause.check in _OF_ORIGIN):
        return True
    beyond = found.caveat or checked.undecided not in ("", REWORDED) or checked.alignment.inferred
    return bool(beyond) and found.risk <= UNDECIDED


def _reason(signal: Signal, alternative: SourcePlace | None, answer: str) -> str:
    words = [_quote(answer[start:end]) for start, end in signal.marks[:_MOST_WORDS]]
    if alternative is not None:
        usual = _LEFT_OPEN if alternative.unit.blank else _DIFFERS
        template = _REASONS_WITH_ALTERNATIVE.get(signal.check, usual)
        return template.format(
            *words, passage=alternative.passage + 1, given=_quote(alternative.text)
        )
    if signal.check in _REASONS:
        return _REASONS[signal.check].format(*words)
    if signal.kind == "invented":
        return f"{_NOT_SAID}; they do not mention {', '.join(words)}" if words else _NOT_SAID
    return f"says {words[0]}, which no passage says of this"


def _quote(text: str) -> str:
    text = markup.plain(text)
    return text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 1] + "…"


def _standalone(checked: Checked, examination: Examination, exchange: Exchange) -> str:
    statement = checked.alignment.statement
    text = markup.plain(examination.answer.text[statement.start : statement.end])
    if statement.form in ("item", "cell", "field") and statement.lead:
        text = f"{markup.plain(statement.lead).rstrip(':：. ')}: {text}"
    needs_question = statement.short and not checked.alignment.restates
    return f"{exchange.question.strip()} {text}".strip() if needs_question else text
