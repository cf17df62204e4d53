"""Whether a place in the sources is about the same thing as a place in a claim.

Prose is compared by the words around both places, and a table or record by the row that is named.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from rag_guard.scorers.quick.alignment import BARE_CLAIM, SMOOTHING, Alignment
from rag_guard.scorers.quick.features import Feature, Features
from rag_guard.scorers.quick.signals import SourcePlace
from rag_guard.scorers.text.passages import Unit
from rag_guard.scorers.text.tokens import (
    MINOR,
    Token,
    firm_values,
    surroundings,
    telling,
)
from rag_guard.scorers.text.values import Value

_LONG_SENTENCE = 20
_MOST_MATCHES = 4
_ANCHORS = 3
FAIR_FIT = 0.3
"""The fit from which an alternative stands in the claim's place."""
SOME_ANCHORS = 0.3
"""Two of the six tokens around a place."""
MOST_FIT = 0.7
MOST_MARGIN = 0.5
"""As features, a fit and its lead say no more beyond these."""
_NEAREST_WORDS = 5
_BEST_FIT = 1.5
CLOSE = 0.65
"""The closeness from which a word belongs to a place, as the name of its row does."""
_SUBJECT_WEIGHT = 0.55
"""A word of the claim that weighs more, with its closeness, may be its subject."""
_ALIKE = 0.4
"""The share of words that makes two phrases parallel."""
_PER_ANCHOR = 0.04

_MOST_ROWS = 2_000
_MOST_TEXTS = 6
_NOT_NAMED = 4

_HALF = 0.5
_NEARLY_ALL = 0.75
_LEAST_ANCHORS = 2


class ClaimPlace:
    """A place in a claim, to be compared with places in the passages by what stands around."""

    def __init__(self, alignment: Alignment, first: int, last: int) -> None:
        self._tokens, self._first, self._last = alignment.tokens, first, last
        self._question = alignment.context.question if alignment.statement.short else []
        own = {token.term for token in self._tokens[first : last + 1]}
        near = dict(alignment.understood)
        for term, closeness in surroundings(self._tokens, first, last).items():
            near[term] = max(closeness * alignment.terms[term], near.get(term, 0))
        self._near = {term: weight for term, weight in near.items() if term not in own}
        self.size = sum(sorted(self._near.values())[-_NEAREST_WORDS:]) + SMOOTHING
        self._asked = alignment.context.asked
        self._seen: dict[SourcePlace, dict[str, float]] = {}

    def _around(self, place: SourcePlace) -> dict[str, float]:
        """The closeness of each term to the place."""
        if (theirs := self._seen.get(place)) is None:
            unit = place.unit
            theirs = self._seen[place] = surroundings(unit.tokens, place.first, place.last)
            for token in unit.tokens[: unit.key]:
                theirs[token.term] = 1
            for terms, closeness in unit.scope:
                for term in self._near.keys() & terms:
                    theirs[term] = max(closeness, theirs.get(term, 0))
        return theirs

    def fit(self, place: SourcePlace) -> float:
        """How alike the surroundings are: 0 for not at all, and about 1 for the same."""
        theirs = self._around(place)
        shared = sum(weight * theirs[t] for t, weight in self._near.items() if t in theirs)
        return min(shared / self.size, _BEST_FIT)

    def contrast(self, alternative: SourcePlace, matches: Sequence[SourcePlace]) -> Features:
        """What tells the alternative from the matches: words common to both say nothing."""
        theirs = self._around(alternative)
        ours = [self._around(match) for match in matches[:_MOST_MATCHES]]
        found: Features = {
            "for_match": 0,
            "clearest_word": 0,
            "asked_of_alternative": 0,
            "asked_of_match": 0,
        }
        for term, weight in self._near.items():
            lead = theirs.get(term, 0) - max([near.get(term, 0) for near in ours], default=0)
            found["for_match"] += max(-lead, 0) * weight
            found["clearest_word"] = max(found["clearest_word"], lead * weight)
            side: Feature = "asked_of_alternative" if lead > 0 else "asked_of_match"
            found[side] += abs(lead) * self._asked.get(term, 0)
        found["alternative_unclaimed"] = self._unclaimed(theirs)
        found["match_unclaimed"] = min(map(self._unclaimed, ours), default=0)
        return found

    def _unclaimed(self, around: dict[str, float]) -> float:
        """The share of a place's closest words that the claim lacks."""
        close = [term in self._near for term, closeness in around.items() if closeness > CLOSE]
        return close.count(False) / (len(close) + SMOOTHING)

    def held(self, place: SourcePlace) -> float:
        """How much of the surroundings the unit holds, wherever in it."""
        held = place.unit.holds(self._near.keys())
        return math.fsum(map(self._near.__getitem__, held)) / (sum(self._near.values()) + SMOOTHING)

    def is_taken(self, alternative: SourcePlace, match: SourcePlace) -> bool:
        """Whether the claim's subject is the alternative's, while the match has one of its own."""
        theirs, ours = _phrase(alternative), _phrase(match)
        close = {term for term, weight in self._near.items() if weight > _SUBJECT_WEIGHT}
        subject = (
            (close & theirs) - match.unit.holds(close)
            if alternative.unit is not match.unit
            else (close & theirs) - ours
        )
        alike = len(theirs & ours) >= _ALIKE * min(len(theirs), len(ours))
        return bool(subject) and alike and not (close & ours) - theirs

    def belongs(self, alternative: SourcePlace, matches: Sequence[SourcePlace]) -> bool:
        """Whether all that the claim says here is said of the alternative, and of no match."""
        tokens = self._tokens
        rest = [*tokens[: self._first], *tokens[self._last + 1 :]]
        if firm_values(rest):
            rest = stretch(tokens, self._first, self._last)
        rest = [token for token in rest if token.weight] or self._question
        said = telling(rest)
        apart = not any(m.unit is alternative.unit or said <= m.unit.terms for m in matches)

        def about(place: SourcePlace) -> set[str]:
            # In "Plus costs £22 and has an excess of £100", both values are those of Plus.
            opening = place.unit.tokens[: min(place.unit.values, default=0)]
            return _phrase(place) | {
                t.term for t in opening if apart and (t.capital or t.term in said)
            }

        theirs = about(alternative)
        if not said or not said <= theirs:
            return False
        # "The price is $25" may well be about something else than "the price of Basic".
        subject = telling(_before(alternative)) & theirs
        if not alternative.unit.key and subject - self._near.keys():
            return False
        shared = {token.term for token in rest if token.weight} & theirs
        # A match without a subject of its own, as in "or $390 a year", may share the alternative's.
        return all(
            shared - (ours := about(match))
            and any(t.weight > MINOR and t.term in ours - shared for t in _before(match))
            for match in matches
        )

    def is_adrift(self, alternative: SourcePlace) -> bool:
        """Whether only the question places it, in a sentence too long for nearness to tell."""
        rest = (*self._tokens[: self._first], *self._tokens[self._last + 1 :])
        is_bare = bool(self._question) and sum(token.weight for token in rest) < BARE_CLAIM
        return is_bare and len(alternative.unit.tokens) > _LONG_SENTENCE

    def names_other(self, alternative: SourcePlace, match: SourcePlace) -> bool:
        """Whether each place goes with a name of its own, and the claim has the alternative's."""
        theirs, ours = (
            {t.term for t in p.unit.tokens if t.capital and t.weight} for p in (alternative, match)
        )
        close = {term for term, weight in self._near.items() if weight > _SUBJECT_WEIGHT}
        named = (theirs & close) - match.unit.holds(close)
        return bool(named and ours - theirs and not ours & close - theirs)

    def anchors(self, place: SourcePlace) -> tuple[int, int]:
        """How many tokens in a row are the same to the left and to the right, up to three."""
        ours, theirs = self._tokens, place.unit.tokens
        left = _alike(
            ours[: self._first][: -_ANCHORS - 1 : -1], theirs[: place.first][: -_ANCHORS - 1 : -1]
        )
        return left, _alike(ours[self._last + 1 :][:_ANCHORS], theirs[place.last + 1 :][:_ANCHORS])

    def anchored(self, place: SourcePlace) -> float:
        """The share of the tokens on both sides that are the same."""
        return sum(self.anchors(place)) / (2 * _ANCHORS)

    def is_filled_by(self, place: SourcePlace) -> bool:
        """Whether the place has the same neighbours, or is a field, which its key introduces."""
        left, right = self.anchors(place)
        opens = not (self._first or place.first)
        ends = self._last + 1 == len(self._tokens) and not _goes_on(place)
        return bool(place.unit.column or ((left or opens) and (right or ends) and left + right))

    def best(self, places: Sequence[SourcePlace]) -> tuple[float, SourcePlace | None]:
        """The place that fits best, with its fit."""
        most, best = 0.0, None
        for place in places:
            fit = self.fit(place) + _PER_ANCHOR * sum(self.anchors(place))
            if best is None or fit > most:
                most, best = fit, place
        return most, best


def _goes_on(place: SourcePlace) -> bool:
    """Whether the next word belongs with it, as in "the Acme console"."""
    tokens = place.unit.tokens[place.last : place.last + 2]
    return len(tokens) == 2 and tokens[1].weight > MINOR and tokens[1].start - tokens[0].end == 1


def value_at(place: SourcePlace) -> Value:
    """The value of a place that is one."""
    value = place.unit.tokens[place.first].value
    assert value is not None
    return value


def _phrase(place: SourcePlace) -> set[str]:
    """The terms of its row, or those around it up to the next comma or "and"."""
    unit = place.unit
    terms = set(unit.key_terms)
    terms.update(*(around for around, closeness in unit.scope if closeness > CLOSE))
    terms.update(token.term for token in stretch(unit.tokens, place.first, place.last))
    return terms


def stretch(tokens: Sequence[Token], first: int, last: int) -> list[Token]:
    """The tokens on both sides, up to the next comma or "and"."""
    clause, found = tokens[first].clause, []
    for side in (reversed(tokens[:first]), tokens[last + 1 :]):
        for token in side:
            if token.clause != clause or token.term.startswith("link"):
                break
            found.append(token)
    return found


def _before(place: SourcePlace) -> list[Token]:
    """What leads up to it: its sentence so far, or the first cell of its row."""
    unit = place.unit
    return unit.siblings[0].tokens if unit.siblings else unit.tokens[: place.first]


def _alike(ours: Sequence[Token], theirs: Sequence[Token]) -> int:
    count = 0
    for a, b in zip(ours, theirs, strict=False):
        if a.term != b.term:
            break
        count += 1
    return count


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


class Subject(IntEnum):
    OTHER = 0
    LIKELY = 1
    """Enough to show the place to a reader."""
    SAME = 2
    """Enough to call another value there a conflict."""


def subject_of(claim: Alignment, first: int, last: int, alternative: SourcePlace) -> Subject:
    """Compares the words around the tokens `first` to `last` with those around `alternative`."""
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
