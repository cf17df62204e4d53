"""Finds the units of the passages that a claim rests on, and compares places within them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from rag_guard.assessment import Span
from rag_guard.scorers.quick.doubts import Place
from rag_guard.text.claims import Statement
from rag_guard.text.lexicon import Lexicon
from rag_guard.text.passages import Source
from rag_guard.text.tokens import Token, surroundings, weighted
from rag_guard.text.values import Value

_CANDIDATES = 8
_COMMON = 60
"""A term in more units of a passage than this points to none of them."""
_EVIDENCE = 4
_CHANCE = 1.6
_LONG_SENTENCE = 20
_LEAST_SHARE = 0.2
"""Of the best unit's score, which another needs to be looked at."""


class Setting(NamedTuple):
    """What all claims of an answer are read against."""

    sources: dict[int, Source]
    """The passages in the answer's language, by their index."""
    foreign: dict[int, Source]
    question: list[Token]
    asked: dict[str, float]
    said_before: list[Token]
    """The values and names of the question and the conversation, which may be echoed."""
    on_topic: frozenset[int]
    """The passages that bear on the question."""
    lexicon: Lexicon


class Alignment:
    """One claim beside the units that share most of its words."""

    def __init__(self, statement: Statement, setting: Setting) -> None:
        self.statement, self.setting, self.tokens = statement, setting, statement.tokens
        self.terms = weighted(self.tokens)
        self.weight = sum(self.terms.values())
        closeness = 0.9 if statement.short else 0.3
        self.understood = {term: closeness * weight for term, weight in setting.asked.items()}
        for term, weight in statement.understood.items():
            self.understood[term] = max(weight, self.understood.get(term, 0))
        for term, weight in (
            [*self.terms.items(), *setting.asked.items()]
            if setting.lexicon.table.get("compounds")
            else ()
        ):
            self.understood |= dict.fromkeys(
                self._parts(term), weight * (term in self.terms or closeness)
            )
        self.candidates = self._candidates()
        """The likeliest units, best first."""
        self.evidence, self.uncovered = self._cover()
        self.coverage = self.share(self.candidates[0]) if self.candidates else 0.0
        self.length = max(math.log1p(self.weight) - 2, -0.4)
        """Above zero for a long claim, in which a likeness is more often chance."""
        self.confirmed: set[int] = set()
        """The tokens that are values which the passages give, in whatever spelling."""

    def share(self, place: Place) -> float:
        """How much of the claim the unit holds."""
        held = place.unit.holds(self.terms.keys())
        return math.fsum(map(self.terms.__getitem__, held)) / (self.weight or 1)

    def span(self, first: int, last: int) -> tuple[Span]:
        return (Span(self.tokens[first].start, self.tokens[last].end),)

    def is_copied(self, first: int, last: int) -> bool:
        """Whether the best unit has these tokens too, between the same neighbours."""
        if not self.candidates or self.statement.short:
            return False
        run = [token.term for token in self.tokens[first : last + 1]]
        before = [token.term for token in self.tokens[:first] if token.weight][-2:]
        after = [token.term for token in self.tokens[last + 1 :] if token.weight][:2]
        given = self._best_terms
        return len(before + after) > 1 and f" {' '.join(before + run + after)} " in given

    @cached_property
    def _best_terms(self) -> str:
        return f" {' '.join([t.term for t in self.candidates[0].unit.tokens if t.weight])} "

    def holding(self, term: str) -> Iterator[Place]:
        """The units that hold `term`, among the first of each passage if there are many."""
        for number, source in self.setting.sources.items():
            for index in source.holding.get(term, ())[:_COMMON]:
                yield Place(number, source, source.units[index])

    def _parts(self, term: str) -> list[str]:
        """The words of the passages that a compound starts or ends with, if they lack it whole."""
        holdings = [source.holding for source in self.setting.sources.values()]
        if len(term) < 8 or any(term in holding for holding in holdings):
            return []
        parts = [part for cut in range(5, len(term) - 2) for part in (term[:cut], term[-cut:])]
        return [part for part in parts if any(part in holding for holding in holdings)]

    def _candidates(self) -> list[Place]:
        wanted = {term: 0.5 * weight for term, weight in self.understood.items()} | self.terms
        rough: list[tuple[float, int, int]] = []
        for number, source in self.setting.sources.items():
            scores: dict[int, float] = {}
            common = []
            for term in sorted(wanted.keys() & source.holding.keys()):
                units, weight = source.holding[term], wanted[term]
                if len(units) > _COMMON:
                    common.append(term)
                    units, weight = units[:_CANDIDATES], 0
                for index in units:
                    scores[index] = scores.get(index, 0) + weight
            for term in common:
                for index in scores:
                    scores[index] += wanted[term] * (term in source.units[index].terms)
            rough += [(-score, number, index) for index, score in scores.items()]
        rough.sort()
        ranked = []
        for score, number, index in rough[: 2 * _CANDIDATES]:
            if score > _LEAST_SHARE * rough[0][0]:
                break
            # A word or so in common does not draw in another passage.
            if score > -_CHANCE and number != rough[0][1] and number not in self.setting.on_topic:
                continue
            source = self.setting.sources[number]
            unit = source.units[index]
            lacking = wanted.keys() - unit.terms
            for terms, closeness in unit.scope:
                for term in lacking & terms:
                    score -= 0.7 * closeness * wanted[term]
                    lacking.remove(term)
            ranked.append((round(score + 0.01 * len(unit.terms), 6), number, index, source, unit))
        ranked.sort()
        return [Place(number, source, unit) for _, number, _, source, unit in ranked[:_CANDIDATES]]

    def _cover(self) -> tuple[list[Place], dict[str, float]]:
        """A few units that hold the claim's words between them, and the words left over."""
        left = dict(self.terms)
        chosen: list[Place] = []
        best = self.candidates[0] if self.candidates else None
        while best and len(chosen) < _EVIDENCE:
            chosen.append(best)
            held = best.unit.holds(left.keys())
            left = {term: w for term, w in left.items() if term not in held}
            best, most = None, 0.45
            for place in self.candidates if left else ():
                shared = place.unit.terms.intersection(left)
                gain = math.fsum(map(left.__getitem__, shared)) if shared else 0
                # One word in common is chance, unless the passage is in use already.
                if gain > most and (gain > 1 or any(place.source is c.source for c in chosen)):
                    best, most = place, gain
        return chosen, left


class Slot:
    """A place in a claim, to be compared with places in the passages by what stands around."""

    def __init__(self, alignment: Alignment, first: int, last: int) -> None:
        self._tokens, self._first, self._last = alignment.tokens, first, last
        self._question = alignment.setting.question if alignment.statement.short else []
        own = {token.term for token in self._tokens[first : last + 1]}
        near = dict(alignment.understood)
        for term, closeness in surroundings(self._tokens, first, last).items():
            near[term] = max(closeness * alignment.terms[term], near.get(term, 0))
        self._near = {term: weight for term, weight in near.items() if term not in own}
        self.size = sum(sorted(self._near.values())[-5:]) + 0.5

    def fit(self, place: Place) -> float:
        """How alike the surroundings are: 0 for not at all, and about 1 for the same."""
        unit = place.unit
        theirs = surroundings(unit.tokens, place.first, place.last)
        for token in unit.tokens[: unit.key]:
            theirs[token.term] = 1
        for terms, closeness in unit.scope:
            for term in self._near.keys() & terms:
                theirs[term] = max(closeness, theirs.get(term, 0))
        shared = sum(weight * theirs[t] for t, weight in self._near.items() if t in theirs)
        return min(shared / self.size, 1.5)

    def held(self, place: Place) -> float:
        """How much of the surroundings the unit holds, wherever in it."""
        held = place.unit.holds(self._near.keys())
        return math.fsum(map(self._near.__getitem__, held)) / (sum(self._near.values()) + 0.5)

    def preference(self, rival: Place, match: Place) -> float:
        """Above zero if words that tell the two places apart side with the rival; up to 1."""
        theirs, ours = _phrase(rival), _phrase(match)
        lead = sum(w * ((term in theirs) - (term in ours)) for term, w in self._near.items())
        return max(min(lead, 1), -1)

    def is_taken(self, rival: Place, match: Place) -> bool:
        """Whether the claim's subject is the rival's, while the match has one of its own."""
        theirs, ours = _phrase(rival), _phrase(match)
        close = {term for term, weight in self._near.items() if weight > 0.55}
        subject = (
            (close & theirs) - match.unit.holds(close)
            if rival.unit is not match.unit
            else (close & theirs) - ours
        )
        alike = len(theirs & ours) >= 0.4 * min(len(theirs), len(ours))
        return bool(subject) and alike and not (close & ours) - theirs

    def belongs(self, rival: Place, matches: Sequence[Place]) -> bool:
        """Whether all that the claim says here is said of the rival, and of none of the matches."""
        tokens = self._tokens
        rest = [*tokens[: self._first], *tokens[self._last + 1 :]]
        if any(token.value and not token.value.loose for token in rest):
            rest = _stretch(tokens, self._first, self._last)
        rest = [token for token in rest if token.weight] or self._question
        said = {token.term for token in rest if token.weight > 0.5}
        apart = not any(m.unit is rival.unit or said <= m.unit.terms for m in matches)

        def about(place: Place) -> set[str]:
            # In "Plus costs £22 and has an excess of £100", both values are those of Plus.
            opening = place.unit.tokens[: min(place.unit.values, default=0)]
            return _phrase(place) | {
                t.term for t in opening if apart and (t.capital or t.term in said)
            }

        theirs = about(rival)
        if not said or not said <= theirs:
            return False
        # "The price is $25" may well be about something else than "the price of Basic".
        subject = {token.term for token in _before(rival) if token.weight > 0.5} & theirs
        if not rival.unit.key and subject - self._near.keys():
            return False
        shared = {token.term for token in rest if token.weight} & theirs
        # A match without a subject of its own, as in "or $390 a year", may share the rival's.
        return all(
            shared - (ours := about(match))
            and any(t.weight > 0.5 and t.term in ours - shared for t in _before(match))
            for match in matches
        )

    def is_adrift(self, rival: Place) -> bool:
        """Whether only the question places it, in a sentence too long for nearness to tell."""
        rest = (*self._tokens[: self._first], *self._tokens[self._last + 1 :])
        is_bare = bool(self._question) and sum(token.weight for token in rest) < 1.5
        return is_bare and len(rival.unit.tokens) > _LONG_SENTENCE

    def names_other(self, rival: Place, match: Place) -> bool:
        """Whether each place goes with a name of its own, and the claim has the rival's."""
        theirs, ours = (
            {t.term for t in p.unit.tokens if t.capital and t.weight} for p in (rival, match)
        )
        close = {term for term, weight in self._near.items() if weight > 0.55}
        named = (theirs & close) - match.unit.holds(close)
        return bool(named and ours - theirs and not ours & close - theirs)

    def anchors(self, place: Place) -> tuple[int, int]:
        """How many tokens in a row are the same to the left and to the right, up to three."""
        ours, theirs = self._tokens, place.unit.tokens
        left = _alike(ours[: self._first][:-4:-1], theirs[: place.first][:-4:-1])
        return left, _alike(ours[self._last + 1 :][:3], theirs[place.last + 1 :][:3])

    def best(self, places: Sequence[Place]) -> tuple[float, Place | None]:
        """The place that fits best, with its fit."""
        most, best = 0.0, None
        for place in places:
            fit = self.fit(place) + 0.04 * sum(self.anchors(place))
            if best is None or fit > most:
                most, best = fit, place
        return most, best


def value_at(place: Place) -> Value:
    """The value of a place that is one."""
    value = place.unit.tokens[place.first].value
    assert value is not None
    return value


def _phrase(place: Place) -> set[str]:
    """The terms of its row, or those around it up to the next comma or "and"."""
    unit = place.unit
    terms = {token.term for token in unit.tokens[: unit.key]}
    terms.update(*(around for around, closeness in unit.scope if closeness > 0.65))
    terms.update(token.term for token in _stretch(unit.tokens, place.first, place.last))
    return terms


def _stretch(tokens: Sequence[Token], first: int, last: int) -> list[Token]:
    """The tokens on both sides, up to the next comma or "and"."""
    clause, found = tokens[first].clause, []
    for side in (reversed(tokens[:first]), tokens[last + 1 :]):
        for token in side:
            if token.clause != clause or token.term.startswith("link"):
                break
            found.append(token)
    return found


def _before(place: Place) -> list[Token]:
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
