"""What a reviewer reads: an answer, its claims and its sources, each marked for the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from markupsafe import Markup

from rag_guard.scorers.text import sentences
from rag_guard.scorers.text.records import selected
from rag_guard.types.assessment import Claim, ClaimStatus, Evidence, Finding, Span
from rag_guard.types.exchange import Passage
from rag_guard.types.reasoning import reasoning_spans, without_reasoning
from rag_guard.types.record import Decision, Record
from rag_guard.types.verdict import Action
from rag_guard.web import layout, marks
from rag_guard.web.layout import Layout
from rag_guard.web.marks import Mark

_MOST_QUOTES, _GAP = 3, 4
# Beyond so many, only doubts can be chosen.
_MOST_CLAIMS = 400
_EVIDENCE = {"doubt": "evidence", "supported": "support"}


class EvidenceQuote(NamedTuple):
    number: int
    passage: Passage
    html: Markup


@dataclass
class ShownClaim:
    """A part of the answer that a reviewer can choose and judge."""

    span: Span
    kind: str
    """One of doubt, undecided, supported, unchecked, or sentence where no check saw a claim."""
    reasons: list[tuple[Decision, Claim]]
    number: int = 0
    """Among the doubts."""
    html: Markup = field(default_factory=Markup)
    quotes: list[EvidenceQuote] = field(default_factory=list)


class ShownSource(NamedTuple):
    number: int
    passage: Passage
    html: Markup
    arguments: Markup
    doubts: list[int]
    call_claims: list[int]
    """The claims whose evidence is the call itself."""


class ShownAnswer(NamedTuple):
    answer: Markup
    said: str
    """The answer's own text, without its reasoning."""
    reasoning: list[str]
    claims: list[ShownClaim]
    sources: list[ShownSource]
    findings: list[Finding]

    def of_kind(self, kind: str) -> list[ShownClaim]:
        return [claim for claim in self.claims if claim.kind == kind]


def reading(record: Record) -> ShownAnswer:
    """The answer as generated, with what every check of that text found."""
    decisions = [each for each in record.assessments if each.answer is None]
    ever = (*record.labels, *record.undone_labels)
    labelled = [Span(c.start, c.end) for label in ever for c in label.claims]
    return _reading(record.answer or "", record.contexts or (), decisions, labelled)


def reading_apart(record: Record, decision: Decision) -> ShownAnswer:
    """The other text that `decision` assessed, such as a repaired answer."""
    contexts = (record.contexts or ()) if decision.contexts is None else decision.contexts
    return _reading(decision.answer or "", contexts, [decision], ())


def _reading(
    answer: str,
    contexts: Sequence[Passage],
    decisions: Sequence[Decision],
    labelled: Sequence[Span],
) -> ShownAnswer:
    laid_out = layout.markdown(without_reasoning(answer))
    claims = _claims(laid_out, decisions, labelled)
    in_answer: list[Mark] = []
    in_sources: dict[int, list[Mark]] = defaultdict(list)
    for index, shown in enumerate(claims):
        doubted = shown.kind == "doubt"
        words = [Mark(*each, "fault") for _, c in shown.reasons for each in c.marks if doubted]
        in_answer += [Mark(*shown.span, shown.kind, index, shown.number), *words]
        shown.html = marks.quote(laid_out, *shown.span, words)
        for each in _evidence(shown, contexts):
            kind = _EVIDENCE.get(shown.kind, "near")
            in_sources[each.passage].append(Mark(each.start, each.end, kind, index))

    layouts = [_laid_out(passage, in_sources[n]) for n, passage in enumerate(contexts)]
    for shown in claims:
        kind = _EVIDENCE.get(shown.kind, "evidence")
        shown.quotes = [
            _quote(e, kind, contexts[e.passage], layouts[e.passage])
            for e in _quoted(shown, contexts)
        ]
    return ShownAnswer(
        marks.html(laid_out, in_answer),
        laid_out.text.strip(),
        [answer[start:end].strip() for start, end in reasoning_spans(answer)],
        claims,
        [_source(n, each, layouts[n], in_sources[n], claims) for n, each in enumerate(contexts)],
        list(dict.fromkeys(finding for each in decisions for finding in each.findings)),
    )


def _claims(
    answer: Layout, decisions: Sequence[Decision], labelled: Sequence[Span]
) -> list[ShownClaim]:
    """One for each span that a check read, and for each sentence or cell that none did."""
    doubts: dict[Span, list[tuple[Decision, Claim]]] = defaultdict(list)
    read: dict[Span, list[tuple[Decision, Claim]]] = defaultdict(list)
    for decision in decisions:
        doubted = set(_doubted(decision))
        for claim in decision.claims:
            span = Span(max(claim.start, 0), min(claim.end, len(answer.text)))
            (doubts if claim in doubted else read)[span].append((decision, claim))
    found = [
        # A later check that disagrees is shown too.
        ShownClaim(
            span,
            "doubt",
            sorted(doubts[span], key=lambda r: not r[1].faulty) + read.pop(span, []),
            n,
        )
        for n, span in enumerate(sorted(doubts), 1)
    ]
    order = [ClaimStatus.SUPPORTED, ClaimStatus.UNDECIDED, ClaimStatus.UNCHECKED]
    for span, reasons in read.items():
        best = min(reversed(reasons), key=lambda reason: order.index(reason[1].status))
        found.append(ShownClaim(span, best[1].status.value, [best]))
    # What a later check supported as part of a longer claim is no longer undecided.
    sure = [each.span for each in found if each.kind == ClaimStatus.SUPPORTED]
    found = [
        each
        for each in found[: max(_MOST_CLAIMS, len(doubts))]
        if each.kind in ("doubt", ClaimStatus.SUPPORTED)
        or not any(start <= each.span.start and each.span.end <= end for start, end in sure)
    ]
    found += [ShownClaim(span, "sentence", []) for span in {*labelled} - {c.span for c in found}]
    taken = bytearray(len(answer.text))
    for start, end in (each.span for each in found):
        taken[start:end] = b"\1" * (end - start)
    for start, end, *_ in (*sentences(answer.text), *answer.cells):
        free = len(found) < _MOST_CLAIMS and 1 not in taken[start:end]
        if free and any(map(str.isalnum, answer.text[start:end])):
            taken[start:end] = b"\1" * (end - start)
            found.append(ShownClaim(Span(start, end), "sentence", []))
    return sorted(found, key=lambda each: each.span)


def _doubted(decision: Decision) -> list[Claim]:
    """The faulty claims. Where the risk alone stopped the answer, the least certain one."""
    faulty = [claim for claim in decision.claims if claim.faulty]
    if faulty or decision.action == Action.PASS or decision.findings or decision.cause:
        return faulty
    return sorted((c for c in decision.claims if c.risk), key=lambda c: -(c.risk or 0))[:1]


def _evidence(shown: ShownClaim, contexts: Sequence[Passage]) -> list[Evidence]:
    """What lies within the sources. Evidence without an extent is a tool's call."""

    def within() -> Iterator[Evidence]:
        for decision, claim in shown.reasons:
            for each in claim.evidence if decision.contexts in (None, contexts) else ():
                if 0 <= each.passage < len(contexts):
                    end = min(each.end, len(contexts[each.passage].text))
                    if 0 <= each.start < end or (not each.end and contexts[each.passage].call):
                        yield each.model_copy(update={"end": end})

    return list(dict.fromkeys(within()))


def _quoted(shown: ShownClaim, contexts: Sequence[Passage]) -> list[Evidence]:
    """Its first evidence, with neighbours joined, and calls after results."""
    joined: list[Evidence] = []
    for each in sorted(_evidence(shown, contexts), key=lambda each: not each.end):
        last = joined[-1] if joined else each
        near = each.start <= last.end + _GAP and last.start <= each.end + _GAP
        if joined and each.end and each.passage == last.passage and near:
            both = {"start": min(last.start, each.start), "end": max(last.end, each.end)}
            joined[-1] = last.model_copy(update=both)
        else:
            joined.append(each)
    return joined[:_MOST_QUOTES]


def _laid_out(passage: Passage, cited: Sequence[Mark]) -> Layout:
    columns = selected(passage.call.arguments.replace("\\n", " ")) if passage.call else ()
    return layout.source(passage.text, [(mark.start, mark.end) for mark in cited], columns)


def _quote(evidence: Evidence, kind: str, passage: Passage, laid_out: Layout) -> EvidenceQuote:
    start, end = evidence.start, evidence.end
    if end:
        found = marks.quote(laid_out, start, end, [Mark(start, end, kind)], lead=True)
    else:
        found = Markup("<p>The call itself.</p>") + _arguments(passage)
    return EvidenceQuote(evidence.passage + 1, passage, found)


def _arguments(passage: Passage) -> Markup:
    given = passage.call.arguments if passage.call else ""
    return marks.html(layout.source(given)) if given.strip("{} ") else Markup()


def _source(
    index: int,
    passage: Passage,
    laid_out: Layout,
    cited: Sequence[Mark],
    claims: Sequence[ShownClaim],
) -> ShownSource:
    chosen = [(mark.claim, mark) for mark in cited if mark.claim is not None]
    return ShownSource(
        index + 1,
        passage,
        marks.html(laid_out, cited),
        _arguments(passage),
        sorted({claims[n].number for n, _ in chosen} - {0}),
        [n for n, mark in chosen if not mark.end],
    )
