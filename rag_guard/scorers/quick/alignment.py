"""Finds the units of the passages that a claim rests on."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

from rag_guard.scorers.quick.context import ClaimContext
from rag_guard.scorers.quick.signals import SourcePlace
from rag_guard.scorers.text.claims import Statement
from rag_guard.scorers.text.tokens import (
    Token,
    clauses,
    has_role,
    tokenize,
    weighted,
)
from rag_guard.scorers.text.values import Value
from rag_guard.types.assessment import Span

_CANDIDATES = 8
_COMMON = 60
"""A term in more units of a passage than this points to none of them."""
_EVIDENCE = 4
_LEAST_SHARE = 0.2
"""Of the best unit's score, which another needs to be looked at."""
LIKELIEST = 4
CLOSEST = 3
"""How many candidates the checks compare a claim with, and take rows and operands from."""
NEARBY = 3
"""Tokens: the reach of a word that qualifies a value."""
SMOOTHING = 0.5
"""Added to the weight that a share is of, so that a word or two never makes it certain."""
TELLING = 0.7
"""The weight times rarity from which a word that differs changes the meaning."""
BY_CHANCE = 1.6
"""The weight of words that two unrelated sentences may share."""
_QUESTION_AS_SUBJECT = 0.9
_QUESTION_AS_BACKGROUND = 0.3
"""How much the question's words count: for a short answer, and for any other."""
_USUAL_LOG_WEIGHT = 2
_SHORTEST = -0.4
BARE_CLAIM = 1.5
"""The weight of a claim that is little more than one name or value."""
_SHORTEST_COMPOUND = 8
PREFIX = 5
"""Words that share this many letters are taken to be related."""
_IMPLIED = 0.5
"""What a word counts that the claim only implies, beside one that it says."""
_IN_SCOPE = 0.7
"""What a word counts that is only in the unit's row, heading or neighbour."""
_PER_TERM = 0.01
"""Of units that hold as much, the shorter one goes first."""
_LEAST_GAIN = 0.45
"""The weight of words that a further unit of evidence must add."""


class Alignment:
    """One claim beside the units that share most of its words."""

    def __init__(self, statement: Statement, context: ClaimContext) -> None:
        self.statement, self.context, self.tokens = statement, context, statement.tokens
        for token in self.tokens:
            if "total" in token.roles and self._is_a_key(token.term):
                token.weight = 1
        self.terms = weighted(self.tokens)
        self.weight = sum(self.terms.values())
        # The question supplies the subject of a short answer, unless that brings its own.
        closeness = (
            _QUESTION_AS_SUBJECT
            if statement.short and not self._has_subject()
            else _QUESTION_AS_BACKGROUND
        )
        self.understood = {term: closeness * weight for term, weight in context.asked.items()}
        for term, weight in statement.understood.items():
            self.understood[term] = max(weight, self.understood.get(term, 0))
        if context.lexicon.table.get("compounds"):
            for term, weight in (*self.terms.items(), *context.asked.items()):
                share = 1 if term in self.terms else closeness
                self.understood |= dict.fromkeys(self._parts(term), weight * share)
        self.candidates = self._candidates()
        """The likeliest units, best first."""
        self.evidence, self.uncovered = self._cover()
        self.coverage = self.share(self.candidates[0]) if self.candidates else 0.0
        self.length = max(math.log1p(self.weight) - _USUAL_LOG_WEIGHT, _SHORTEST)
        """Above zero for a long claim, in which a likeness is more often chance."""
        self.confirmed: set[int] = set()
        """The tokens that are values which the passages give, in whatever spelling."""
        self.inferred: set[int] = set()
        """Those of them that were worked out, or that only the conversation gives."""
        self.placed: dict[int, SourcePlace] = {}
        """Where the passages give the others."""

    def _is_a_key(self, term: str) -> bool:
        """A word such as "total" says little, unless it is the name of a field."""
        return any(place.unit.key_terms == [term] for place in self.holding(term))

    def _has_subject(self) -> bool:
        """Whether a value follows a word of the passages that is not the question's."""
        first = next((at for at, token in enumerate(self.tokens) if token.value), 0)
        own = {t.term for t in self.tokens[:first] if t.weight == 1} - self.context.asked.keys()
        return any(map(self.context.holds, own))

    def share(self, place: SourcePlace) -> float:
        """How much of the claim the unit holds."""
        held = place.unit.holds(self.terms.keys())
        return math.fsum(map(self.terms.__getitem__, held)) / (self.weight or 1)

    def value(self, index: int) -> Value:
        """The value of a token that is one."""
        value = self.tokens[index].value
        assert value is not None
        return value

    def without(self, first: int, last: int) -> list[Token]:
        """Its other tokens."""
        return [*self.tokens[:first], *self.tokens[last + 1 :]]

    def span(self, first: int, last: int) -> tuple[Span]:
        return (Span(self.tokens[first].start, self.tokens[last].end),)

    def is_copied(self, first: int, last: int) -> bool:
        """Whether the best unit has these tokens too, between the same neighbours."""
        if not self.candidates or self.statement.short or self.candidates[0].unit.key:
            return False
        run = [token.term for token in self.tokens[first : last + 1]]
        before = [token.term for token in self.tokens[:first] if token.weight][-2:]
        after = [token.term for token in self.tokens[last + 1 :] if token.weight][:2]
        given = self._best_terms
        return len(before + after) > 1 and f" {' '.join(before + run + after)} " in given

    def replaces(self, token: Token, place: SourcePlace, least: float = TELLING) -> bool:
        """Whether a telling word stands where the unit has another, after the same neighbour."""
        rarity = self.context.lexicon.rarity
        if token.weight * rarity(token.term) <= least:
            return False
        ours, theirs = (
            ["", *(t.term for t in tokens if t.weight), ""]
            for tokens in (self.tokens, place.unit.tokens)
        )
        at = ours.index(token.term)
        return any(
            term not in self.terms
            and rarity(term) > least
            and before == ours[at - 1]
            # The claim may stop where the unit goes on.
            and ours[at + 1] in (after, "")
            for before, term, after in zip(theirs, theirs[1:], theirs[2:], strict=False)
        )

    @cached_property
    def _best_terms(self) -> str:
        return f" {' '.join([t.term for t in self.candidates[0].unit.tokens if t.weight])} "

    @cached_property
    def lead_in(self) -> list[Token]:
        """The end of what a list item without a verb stands under, as in "Not included:"."""
        if self.statement.form != "item" or has_role(self.tokens, "finite"):
            return []
        return next(reversed(clauses(tokenize(self.statement.lead, self.context.lexicon))), [])

    @cached_property
    def restates(self) -> bool:
        """Whether it only asserts what was asked or taken for granted, and not of the user."""
        if self.statement.form != "sentence" or self.statement.verdict is not None:
            return False
        of_user = any(token.term == "you" for token in self.tokens[:1])
        return (
            self.weight > BARE_CLAIM
            and not of_user
            and self.terms.keys() <= self.context.asked.keys()
        )

    def holding(self, term: str) -> Iterator[SourcePlace]:
        """The units that hold `term`, among the first of each passage if there are many."""
        for number, source in self.context.sources.items():
            for index in source.holding.get(term, ())[:_COMMON]:
                yield SourcePlace(number, source, source.units[index])

    def _parts(self, term: str) -> list[str]:
        """The words of the passages that a compound starts or ends with, if they lack it whole."""
        if len(term) < _SHORTEST_COMPOUND or self.context.holds(term):
            return []
        parts = [part for cut in range(PREFIX, len(term) - 2) for part in (term[:cut], term[-cut:])]
        return [part for part in parts if self.context.holds(part)]

    def _candidates(self) -> list[SourcePlace]:
        wanted = {term: _IMPLIED * weight for term, weight in self.understood.items()} | self.terms
        rough: list[tuple[float, int, int]] = []
        for number, source in self.context.sources.items():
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
            if score > -BY_CHANCE and number != rough[0][1] and number not in self.context.on_topic:
                continue
            source = self.context.sources[number]
            unit = source.units[index]
            lacking = wanted.keys() - unit.terms
            for terms, closeness in unit.scope:
                for term in lacking & terms:
                    score -= _IN_SCOPE * closeness * wanted[term]
                    lacking.remove(term)
            ranked.append(
                (round(score + _PER_TERM * len(unit.terms), 6), number, index, source, unit)
            )
        ranked.sort()
        return [
            SourcePlace(number, source, unit) for _, number, _, source, unit in ranked[:_CANDIDATES]
        ]

    def _cover(self) -> tuple[list[SourcePlace], dict[str, float]]:
        """A few units that hold the claim's words between them, and the words left over."""
        left = dict(self.terms)
        chosen: list[SourcePlace] = []
        best = self.candidates[0] if self.candidates else None
        while best and len(chosen) < _EVIDENCE:
            chosen.append(best)
            held = best.unit.holds(left.keys())
            left = {term: w for term, w in left.items() if term not in held}
            best, most = None, _LEAST_GAIN
            for place in self.candidates if left else ():
                shared = place.unit.terms.intersection(left)
                gain = math.fsum(map(left.__getitem__, shared)) if shared else 0
                # One word in common is chance, unless the passage is in use already.
                if gain > most and (gain > 1 or any(place.source is c.source for c in chosen)):
                    best, most = place, gain
        return chosen, left
