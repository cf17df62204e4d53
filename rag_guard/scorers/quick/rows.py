"""Finds the row or record that a claim speaks of."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.places import stretch
from rag_guard.scorers.quick.signals import SourcePlace
from rag_guard.scorers.text.passages import Unit
from rag_guard.scorers.text.tokens import (
    telling,
)

_MOST_ROWS = 2_000
_MOST_TEXTS = 6
_NOT_NAMED = 4


class NamedRows(NamedTuple):
    """The cells of a column whose rows a claim names best."""

    cells: list[SourcePlace]
    distance: int
    """Where it names them: 0 beside the value, 1 in its sentence, 2 before, 3 in the question."""


def named_rows(claim: Alignment, first: int, last: int, cell: SourcePlace) -> NamedRows:
    """Of the column of `cell`, those that the tokens from `first` to `last` are said of."""
    column = cell.unit.column
    cells = [
        SourcePlace(number, source, unit)
        for number, source in claim.context.sources.items()
        for unit in (source.columns.get(column, ()) if column else ())
    ][:_MOST_ROWS]
    own = {token.term for token in claim.tokens[first : last + 1]}
    nearest = _NOT_NAMED
    for distance, terms in enumerate(_contexts(claim, first, last)):
        if len(cells) < 2:
            break
        terms -= own
        hits = [_names(place.unit, terms) for place in cells]
        kinds = set(hits)
        best = {hit for hit in kinds if not any(hit < other for other in kinds)}
        if len(best) < len(kinds):
            cells = [place for place, hit in zip(cells, hits, strict=True) if hit in best]
            nearest = min(nearest, distance)
        if len(best) > 1:
            break  # It speaks of several rows, and what stands further off cannot choose.
    return NamedRows(cells, nearest)


def owning_rows(
    claim: Alignment, first: int, last: int, matches: Sequence[SourcePlace]
) -> NamedRows | None:
    """The cells that the claim speaks of, if its value is only in those of other rows."""
    found = None
    for match in {place.unit.column: place for place in matches}.values():
        if match.unit.column is None:
            return None
        rows = named_rows(claim, first, last, match)
        said = _said(match.unit)
        if not rows.cells or any(_said(place.unit) == said for place in rows.cells):
            return None
        if not {place.unit for place in rows.cells}.isdisjoint(m.unit for m in matches):
            return None
        found = found or rows
    return found


def _said(unit: Unit) -> list[str]:
    return [token.term for token in unit.tokens[unit.key :] if token.weight][:_MOST_TEXTS]


def _names(unit: Unit, terms: set[str]) -> frozenset[str]:
    return frozenset().union(*(terms & group for group in unit.subject))


def _contexts(claim: Alignment, first: int, last: int) -> Iterator[set[str]]:
    statement = claim.statement
    beside = telling([*stretch(claim.tokens, first, last), *claim.tokens[: statement.label]])
    yield beside | (set(statement.understood) if statement.form == "cell" else set())
    yield telling(claim.tokens)
    yield set(statement.understood)
    yield telling(claim.context.question)
