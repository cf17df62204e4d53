"""Checks the words of a claim for invented content."""

from __future__ import annotations

import math
import re
from itertools import pairwise

from rag_guard.scorers.quick.alignment import BY_CHANCE, NEARBY, PREFIX, SMOOTHING, Alignment
from rag_guard.scorers.quick.features import Check, Features, saturated
from rag_guard.scorers.quick.signals import Signal
from rag_guard.scorers.text.tokens import (
    MINOR,
    Token,
    has_denial,
    has_role,
)
from rag_guard.types.assessment import Span

_BARE = 2.5
_BRIEF = 3.5
_LONG = 6.5
_ECHOED = 0.25
_MANY_UNITS = 18
_OPENING = 5
_QUOTED = re.compile(r"""(?:["“]|(?<!\S)(?=#[a-z]))((?<=["“])[^"”\n]{4,40}(?=["”])|#[\w-]+)""")
"""A button's or a channel's name, which a writer takes from a source."""
_RELATED = 0.4
"""The absence of a word that shares a part with one of the passages."""
_IN_LABEL = 0.5
_MARKED = 0.25
"""The unseen weight from which a reason names a word."""
_GROUNDED = 0.45
_MOSTLY_UNSEEN = 0.4
_MOSTLY_NEW_PAIRS = 0.7
_SCATTERED = 0.5
_JUMBLED = 0.6
"""The coverages under which a claim of known words seems pieced together."""
_SEVERAL = 3
_TERSE_FROM = 2
_TERSE_TO = 6
_RARE = 0.8
_WHOLLY_UNSEEN = 0.6
"""From this share, a reason lists no single words."""


class Wording:
    """Which words of a claim the passages bear out."""

    def __init__(self, claim: Alignment) -> None:
        self._claim, context = claim, claim.context
        # A word in a passage about something else is no support.
        used = {place.passage for place in claim.evidence} | context.on_topic
        self._sources = [context.sources[number] for number in used & context.sources.keys()]
        self._echoed = context.mentioned
        self._words = [
            token
            for index, token in enumerate(claim.tokens)
            if token.weight and index not in claim.confirmed
        ]
        self.unseen = {term: self._absence(term) for term in claim.uncovered}
        self.new_pairs = self._new_pairs()
        self.novelty = 0.0
        """Once the signals are read: the weight of its unseen words, times their share."""
        self.reworded = sum(w * self.unseen[t] for t, w in claim.uncovered.items()) / (
            claim.weight + SMOOTHING
        )

    def signals(self) -> list[Signal]:
        return [self._invention()] if self._words else []

    def _absence(self, term: str) -> float:
        """1 if the passages lack the term, less if they have a word like it, else 0."""
        if any(term in source.holding for source in self._sources):
            return 0
        if term in self._echoed and not self._claim.restates:
            return _ECHOED
        if len(term) >= PREFIX and term[0] != "#":
            parts = (f" {term[:PREFIX]}", term, f"{term[-PREFIX - 1 :]} ")
            if any(part in source.vocabulary for source in self._sources for part in parts):
                return _RELATED
        return 1

    def rarity(self, token: Token) -> float:
        return token.weight * self._claim.context.lexicon.rarity(token.term)

    def _invention(self) -> Signal:
        claim, statement, lexicon = self._claim, self._claim.statement, self._claim.context.lexicon
        label = {token.term for token in claim.tokens[: statement.label]}
        total = len(claim.confirmed) + SMOOTHING
        unseen = scattered = run = longest = 0.0
        by_clause: dict[int, float] = {}
        marks: list[Span] = []
        for token in {token.term: token for token in self._words}.values():
            weight = self.rarity(token) * (_IN_LABEL if token.term in label else 1)
            absent = weight * self.unseen.get(token.term, 0)
            total += weight
            unseen += absent
            scattered += (weight - absent) * (token.term in claim.uncovered)
            run = run + absent if absent or weight < MINOR else 0
            longest = max(longest, run)
            by_clause[token.clause] = by_clause.get(token.clause, 0) + absent
            if absent > _MARKED:
                marks.append(Span(token.start, token.end))
        share, strangers = unseen / total, self.new_pairs
        self.novelty = unseen * share
        echoed = sum(self.rarity(t) for t in self._words if self.unseen.get(t.term) == _ECHOED)
        # A sentence that shares one word with the claim is about something else.
        groundless = claim.coverage * claim.weight < BY_CHANCE and claim.coverage < _GROUNDED
        denies, is_brief = has_denial(claim.tokens), total < _BRIEF
        english = lexicon.language == "en"
        written = claim.context.answer[statement.start : statement.end].lower()
        new = [token for token in self._words if token.term in claim.uncovered]
        replaces = any(claim.replaces(t, best) for best in claim.candidates[:1] for t in new)
        lacking = [token for token in self._words if self.unseen.get(token.term) == 1]
        left_over = claim.candidates[0].unit.terms - claim.terms.keys() if claim.candidates else ()
        causes = {t.clause for t in claim.tokens if t.term in lexicon.group("causes")}
        features: Features = {
            "unseen_share": share,
            "mostly_unseen": max(share - _MOSTLY_UNSEEN, 0),
            "unseen_run": math.log1p(longest),
            "unseen_in_clause": math.log1p(max(by_clause.values())),
            "scattered": math.log1p(scattered),
            "scattered_share": scattered / total,
            "outside_best_unit": 1 - claim.coverage,
            "new_pairs": strangers,
            "no_evidence": groundless,
            "only_scattered": strangers > _MOSTLY_NEW_PAIRS
            and claim.coverage <= _SCATTERED
            and self._has_known_words(),
            "jumbled": (strangers > _MOSTLY_NEW_PAIRS and claim.coverage < _JUMBLED)
            * (1 - share)
            * (total < _LONG),
            "groundless_and_unseen": groundless * min(unseen + echoed, _SEVERAL) / _SEVERAL,
            "only_echoed": echoed / total,
            "many_new_pairs": math.log1p(strangers * total) - 1,
            "stitched": (1 - claim.coverage) * min(scattered, _SEVERAL) / (total + 1) * _SEVERAL,
            "length": math.log1p(total),
            "vague": has_role(claim.tokens, "vague"),
            "confirmed_values": bool(claim.confirmed),
            "chatty": statement.chatty,
            "lead_in": statement.form == "lead-in",
            "fragment": statement.form in ("cell", "field") or bool(statement.label),
            "short_and_unseen": share * statement.short * (claim.weight <= _BARE),
            "after_refusal": share * statement.after_refusal,
            "not_english": not english,
            "terse_and_unseen": share * (_TERSE_FROM < total < _TERSE_TO),
            "concludes": has_role(claim.tokens[:NEARBY], "concludes"),
            "replaces": replaces,
            "replaces_field": replaces and claim.candidates[0].unit.key > 0,
            "advice": any(token.term in lexicon.group("advice") for token in claim.tokens),
            "has_code": "`" in written,
            "unseen_quote": any(self._is_new(quote) for quote in _QUOTED.findall(written)),
            "unseen_cause": saturated(sum(by_clause.get(clause, 0) for clause in causes), _SEVERAL),
            "conditional": has_role(claim.tokens, "conditions"),
            "of_speaker": has_role(claim.tokens, "speaker"),
            "on_records": any(place.unit.column for place in claim.evidence),
            "inferred_values": bool(claim.inferred),
            "item": statement.form == "item",
            "rare_words": saturated(sum(self.rarity(t) > _RARE for t in lacking), 4),
            "opens_answer": statement.start < _OPENING,
            "unknown_words": min(sum(self.rarity(t) == 1 for t in lacking), _SEVERAL),
            "denies": denies,
            "denies_the_unknown": denies and is_brief and bool(marks) and not claim.confirmed,
            "brief_on_records": is_brief and bool(marks) and self._rests_on_records(),
            "explains_verdict": statement.verdict is not None,
            "has_unseen_value": any(t.value for t in lacking),
            "left_over": saturated(len(left_over), 10),
            "unspaced": strangers * lexicon.table.get("unspaced", False),
        }
        # The terse sentences of a help desk go wrong in other ways than essays and lists do.
        is_terse = total < _LONG and statement.form == "sentence" and not statement.label
        check: Check = "invention" if is_terse else "invention_at_length"
        shown = tuple(sorted(marks)) * (share < _WHOLLY_UNSEEN)
        return Signal(check, features, "invented", shown)

    def _is_new(self, quote: str) -> bool:
        sources = self._claim.context.sources.values()
        terms = self._claim.context.lexicon.terms(quote)
        is_asked = bool(terms) and terms.keys() <= self._echoed
        return not (is_asked or any(source.has(quote.strip(".,")) for source in sources))

    def _rests_on_records(self) -> bool:
        """Fields say a thing in one word, which leaves little to paraphrase."""
        sources = self._sources or self._claim.context.sources.values()
        return all(source.units and source.units[0].key for source in sources)

    def _has_known_words(self) -> bool:
        """Whether it has several words, and each occurs somewhere in the passages."""
        claim = self._claim
        # Words that explain a value, or that a long passage happens to hold, are no patchwork.
        if claim.confirmed or any(len(p.source.units) > _MANY_UNITS for p in claim.candidates[:1]):
            return False
        terms = {token.term for token in self._words if token.weight == 1}
        return len(terms) > _SEVERAL and all(map(claim.context.holds, terms))

    def _new_pairs(self) -> float:
        """The share of neighbouring words that are no neighbours in the likeliest units."""
        ours = set(pairwise(token.term for token in self._claim.tokens if token.weight))
        count = len(ours)
        for place in self._claim.evidence:
            terms = [token.term for token in place.unit.tokens if token.weight]
            ours.difference_update(pairwise(terms), pairwise(reversed(terms)))
        return len(ours) / (count + 1)
