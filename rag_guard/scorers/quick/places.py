"""Compares a place in a claim with places in the passages, by the words around them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rag_guard.scorers.quick.alignment import BARE_CLAIM, SMOOTHING, Alignment
from rag_guard.scorers.quick.features import Feature, Features
from rag_guard.scorers.quick.signals import SourcePlace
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
        """Whether all that the claim says here is said of the alternative, and of none of the matches."""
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
