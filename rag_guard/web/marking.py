"""Cuts an answer and its passages into pieces, so that templates can mark them as plain text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

from rag_guard.types.assessment import Claim, ClaimStatus
from rag_guard.types.exchange import Passage
from rag_guard.types.reasoning import reasoning_spans
from rag_guard.types.record import Decision, Record
from rag_guard.types.verdict import Action

# In characters. A longer passage is folded, but for its start and the text around its evidence.
_WHOLE = 2_000
_AROUND = 350
_LEAD = 50
_LONGEST_QUOTE = 600


class Mark(NamedTuple):
    start: int
    end: int
    kind: str
    doubt: int = 0


class Piece(NamedTuple):
    text: str
    kinds: tuple[str, ...] = ()
    doubts: tuple[int, ...] = ()
    """The numbers of the doubts that it belongs to."""
    ends: tuple[int, ...] = ()
    """Of those that end with it."""


class Quote(NamedTuple):
    passage: int
    before: str
    text: str
    after: str


@dataclass
class Doubt:
    """A claim that at least one check doubts."""

    number: int
    claim: Claim
    pieces: list[Piece]
    reasons: list[tuple[Decision, Claim]] = field(default_factory=list)
    quote: Quote | None = None


class MarkedPassage(NamedTuple):
    number: int
    passage: Passage
    doubts: list[int]
    stretches: list[tuple[bool, list[Piece]]]
    """Each with whether it is folded away."""


class Marked(NamedTuple):
    answer: list[Piece]
    doubts: list[Doubt]
    sources: list[MarkedPassage]
    """Those with evidence for a doubt come first."""
    undecided: list[tuple[Claim, Quote | None]]
    """The other claims that no check decided, each with the nearest evidence."""


def marked(record: Record) -> Marked:
    """The answer as generated, with what every check of that text found."""
    decisions = [each for each in record.assessments if each.answer is None]
    return _marked(record.answer or "", record.contexts or (), decisions)


def marked_apart(record: Record, decision: Decision) -> Marked:
    """The other text that `decision` assessed, such as a repaired answer."""
    contexts = (record.contexts or ()) if decision.contexts is None else decision.contexts
    return _marked(decision.answer or "", contexts, [decision])


def pieces(text: str, marks: Iterable[Mark]) -> list[Piece]:
    """Marks may overlap, and a scorer's offsets may lie outside the text."""
    opening: dict[int, list[Mark]] = defaultdict(list)
    cuts = {0, len(text)}
    for mark in marks:
        start, end = max(mark.start, 0), min(mark.end, len(text))
        if start < end:
            opening[start].append(mark._replace(end=end))
            cuts |= {start, end}
    found, over = [], list[Mark]()
    for start, end in pairwise(sorted(cuts)):
        over = [mark for mark in over if mark.end > start] + opening[start]
        found.append(
            Piece(
                text[start:end],
                tuple(sorted({mark.kind for mark in over})),
                tuple(sorted({mark.doubt for mark in over if mark.doubt})),
                tuple(sorted({mark.doubt for mark in over if mark.doubt and mark.end == end})),
            )
        )
    return found


def _marked(answer: str, contexts: Sequence[Passage], decisions: Sequence[Decision]) -> Marked:
    in_answer = [Mark(*span, "reasoning") for span in reasoning_spans(answer)]
    in_passages: dict[int, list[Mark]] = defaultdict(list)
    doubts: dict[tuple[int, int], Doubt] = {}
    doubted = [(decision, claim) for decision in decisions for claim in _doubted(decision)]
    for decision, claim in sorted(doubted, key=lambda each: (each[1].start, not each[1].faulty)):
        span = (claim.start, claim.end)
        if span not in doubts:
            words = (Mark(a - claim.start, b - claim.start, "fault") for a, b in claim.marks)
            doubts[span] = Doubt(len(doubts) + 1, claim, pieces(claim.text, words))
        doubt = doubts[span]
        doubt.reasons.append((decision, claim))
        in_answer.append(Mark(*span, "doubt", doubt.number))
        in_answer += [Mark(*words, "fault") for words in claim.marks]
        read = contexts if decision.contexts is None else decision.contexts
        for index, start, end in _evidence(claim, read):
            doubt.quote = doubt.quote or _quote(index, read[index].text, start, end)
            if read == contexts:
                in_passages[index].append(Mark(start, end, "evidence", doubt.number))

    claims = [(decision, claim) for decision in decisions for claim in decision.claims]
    checked = {(c.start, c.end) for _, c in claims if c.status != ClaimStatus.UNCHECKED}
    settled = {(c.start, c.end) for _, c in claims if c.status == ClaimStatus.SUPPORTED} | {*doubts}
    undecided: dict[tuple[int, int], tuple[Claim, Quote | None]] = {}
    for decision, claim in claims:
        span = (claim.start, claim.end)
        if span not in checked:
            in_answer.append(Mark(*span, "unchecked"))
        elif claim.undecided and span not in settled:
            in_answer.append(Mark(*span, "undecided"))
            read = contexts if decision.contexts is None else decision.contexts
            quotes = (_quote(n, read[n].text, a, b) for n, a, b in _evidence(claim, read))
            undecided[span] = claim, next(quotes, None)
        elif claim.status == ClaimStatus.SUPPORTED and decision.contexts in (None, contexts):
            for index, start, end in _evidence(claim, contexts):
                in_passages[index].append(Mark(start, end, "support"))

    sources = [_source(n, passage, in_passages[n]) for n, passage in enumerate(contexts)]
    sources.sort(key=lambda each: (not each.doubts, not in_passages[each.number - 1]))
    unsettled = [undecided[span] for span in sorted(undecided)]
    return Marked(pieces(answer, in_answer), list(doubts.values()), sources, unsettled)


def _doubted(decision: Decision) -> list[Claim]:
    """The faulty claims. Where the risk alone stopped the answer, the least certain one."""
    faulty = [claim for claim in decision.claims if claim.faulty]
    if faulty or decision.action == Action.PASS or decision.findings or decision.cause:
        return faulty
    return sorted((c for c in decision.claims if c.risk), key=lambda c: -(c.risk or 0))[:1]


def _evidence(claim: Claim, contexts: Sequence[Passage]) -> Iterator[tuple[int, int, int]]:
    for each in claim.evidence:
        if 0 <= each.passage < len(contexts):
            end = min(each.end, len(contexts[each.passage].text))
            if 0 <= each.start < end:
                yield each.passage, each.start, end


def _quote(index: int, text: str, start: int, end: int) -> Quote:
    before, after = text[max(start - _LEAD, 0) : start], text[end : end + _LEAD]
    if start > _LEAD:
        before = "… " + before.split(" ", 1)[-1]
    if end - start > _LONGEST_QUOTE:
        end, after = start + _LONGEST_QUOTE, "…"
    elif end + _LEAD < len(text):
        after = after.rsplit(" ", 1)[0] + " …"
    return Quote(index + 1, before.lstrip(), text[start:end], after.rstrip())


def _source(index: int, passage: Passage, marks: list[Mark]) -> MarkedPassage:
    text, folds, position = passage.text, [], 0
    if len(text) > _WHOLE:
        cited = [mark for mark in marks if mark.doubt] or marks
        kept = [(m.start - _AROUND, min(m.end, m.start + _WHOLE) + _AROUND) for m in cited]
        for start, end in sorted([(0, _AROUND), *kept, (len(text), len(text))]):
            if start - position > _AROUND:
                folds.append(Mark(_break(text, position), _break(text, start), "folded"))
            position = max(position, end)
    runs = groupby(pieces(text, [*marks, *folds]), lambda piece: "folded" in piece.kinds)
    doubts = sorted({mark.doubt for mark in marks if mark.doubt})
    return MarkedPassage(index + 1, passage, doubts, [(folded, list(run)) for folded, run in runs])


def _break(text: str, position: int) -> int:
    """The start of the next word, if it is near."""
    return text.find(" ", position, position + 30) + 1 or position
