"""Whether a place in the passages is about the same thing as a place in a claim."""

from __future__ import annotations

from enum import IntEnum

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.places import ClaimPlace, stretch
from rag_guard.scorers.quick.rows import named_rows
from rag_guard.scorers.quick.signals import SourcePlace
from rag_guard.scorers.text.tokens import (
    MINOR,
    telling,
)

_HALF = 0.5
_NEARLY_ALL = 0.75
_LEAST_ANCHORS = 2


class Subject(IntEnum):
    OTHER = 0
    LIKELY = 1
    """Enough to show the place to a reader."""
    SAME = 2
    """Enough to call another value there a conflict."""


def subject_of(claim: Alignment, first: int, last: int, alternative: SourcePlace) -> Subject:
    """Compares what is said around the tokens `first` to `last` with what is around `alternative`."""
    unit, statement, tokens = alternative.unit, claim.statement, claim.tokens
    ours = telling(stretch(tokens, first, last))
    if not ours or statement.label:
        ours |= telling(claim.without(first, last))
    if not ours and statement.form != "sentence":
        ours = {t for t, w in claim.context.lexicon.terms(statement.lead).items() if w > MINOR}
    if not ours and statement.short:
        ours = telling(claim.context.question)
    context = claim.terms.keys() | claim.understood.keys()
    key = telling(unit.tokens[: unit.key]) or set(unit.key_terms)
    theirs = key | telling(
        stretch(unit.tokens, alternative.first, alternative.last) if alternative.last >= 0 else ()
    )

    held = (
        unit.holds(ours)
        | {t for t in ours if unit.understood(t)}
        | (ours & alternative.source.about)
    )
    rarity = claim.context.lexicon.rarity
    share = sum(map(rarity, held)) / sum(map(rarity, ours)) if ours else 0
    known = len(theirs & context) / len(theirs) if theirs else 1
    left, right = (
        ClaimPlace(claim, first, last).anchors(alternative) if alternative.last >= 0 else (0, 0)
    )
    if not ours and left + right >= _LEAST_ANCHORS:
        share = 1
    if unit.column:
        cells = named_rows(claim, first, last, alternative).cells
        if not any(cell.unit is unit for cell in cells):
            return Subject.OTHER
        spoken = ours | (telling(claim.context.question) if statement.short else set())
        if statement.form != "sentence":
            spoken |= claim.context.lexicon.terms(statement.lead).keys()
        names_key = bool(key) and len(key & spoken) >= _HALF * len(key)
        if len(cells) == 1 and names_key and share >= _HALF:
            return Subject.SAME
        is_named_row = len(cells) == 1 < len(alternative.source.columns[unit.column])
        return (
            Subject.LIKELY
            if names_key or (is_named_row and (share >= _HALF or not key))
            else Subject.OTHER
        )
    if share >= _NEARLY_ALL and known >= _HALF and (ours & unit.terms or not ours):
        return Subject.SAME
    return (
        Subject.LIKELY
        if share >= _HALF and (known or left + right >= _LEAST_ANCHORS)
        else Subject.OTHER
    )
