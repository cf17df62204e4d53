"""Checks the words of a claim for invented content, dropped conditions and opposites."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import get_args

from msgspec.structs import replace

from rag_guard.scorers.quick.alignment import (
    BY_CHANCE,
    LIKELIEST,
    NEARBY,
    PREFIX,
    SMOOTHING,
    Alignment,
)
from rag_guard.scorers.quick.features import Check, Feature, Features, Scale, saturated
from rag_guard.scorers.quick.places import MOST_MARGIN, ClaimPlace, subject_of
from rag_guard.scorers.quick.polarity import content, is_denied_at
from rag_guard.scorers.quick.signals import Signal, SourcePlace
from rag_guard.scorers.text.tokens import (
    ALL,
    MINOR,
    ONLY,
    Token,
    clauses,
    has_denial,
    has_role,
    weight_in,
    weighted,
)
from rag_guard.types.assessment import Span

_KEPT = 0.6
"""The share of a condition's words that must be in the claim or its question."""

_BARE = 2.5
_BRIEF = 3.5
_LONG = 6.5
_ECHOED = 0.25
_MANY_UNITS = 18
OPENING = 5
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

_SCALES: dict[str, Feature] = {scale: scale for scale in get_args(Scale)}
_LEAST_NEIGHBOURS = {"link": 1, "duty": 1, "particle": 2}
"""Such words are everywhere, so they are compared only between the same neighbours."""
_LEAST_FIT = 0.2
_ORDER_AFTER_BOUND = 5
"""As in "at least 3 days before"."""
_ADVICE = 2
"""The side of "should", on the scale that has "must" and "may"."""


def keeps_conditions(claim: Alignment, place: SourcePlace) -> bool:
    known = claim.terms.keys() | claim.understood.keys()
    for clause in clauses(place.unit.tokens):
        if any("conditions" in token.roles or token.term == ONLY for token in clause):
            terms = content(clause)
            if weight_in(terms, known) < _KEPT * sum(terms.values()):
                return False
    return True


def overreach_signals(claim: Alignment) -> Iterator[Signal]:
    """A word such as "any" or "whatever", which the evidence lacks."""
    words, places = claim.context.lexicon, claim.evidence
    sweeping = words.group("sweeping")
    universal = sweeping | words.group("universal") | {ALL}
    if not places or any(t.term in universal for t in places[0].unit.tokens):
        return
    found = [at for at, token in enumerate(claim.tokens) if token.term in universal]
    if not found:
        return
    index = max(found, key=lambda at: claim.tokens[at].term in sweeping)
    token = claim.tokens[index]
    clause = [other for other in claim.tokens if other.clause == token.clause]
    limited = next((p for p in places if not keeps_conditions(claim, p)), None)
    features: Features = {
        "sweeping": token.term in sweeping,
        "dropped": limited is not None,
        "evidence_denies": any(place.unit.denies for place in places),
        "denied": has_denial(clause),
        "conditional": has_role(claim.tokens, "conditions"),
        "before_value": any(other.value for other in claim.tokens[index + 1 : index + 2]),
        "elsewhere": any(t.term in universal for p in claim.candidates for t in p.unit.tokens),
        "on_records": places[0].unit.column is not None,
    }
    marks = claim.span(index, index)
    yield Signal(
        "overreach", features, "wording", marks, limited, same_subject=limited is places[0]
    )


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
        because, advising = lexicon.group("causes"), lexicon.group("advice")
        causes = {t.clause for t in claim.tokens if t.term in because}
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
            "advice": not advising.isdisjoint([token.term for token in claim.tokens]),
            "has_code": "`" in written,
            "unseen_quote": any(self._is_new(quote) for quote in _QUOTED.findall(written)),
            "unseen_cause": saturated(sum(by_clause.get(clause, 0) for clause in causes), _SEVERAL),
            "conditional": has_role(claim.tokens, "conditions"),
            "of_speaker": has_role(claim.tokens, "speaker"),
            "on_records": any(place.unit.column for place in claim.evidence),
            "inferred_values": bool(claim.inferred),
            "item": statement.form == "item",
            "rare_words": saturated(sum(self.rarity(t) > _RARE for t in lacking), 4),
            "opens_answer": statement.start < OPENING,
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
        ours = set(pairwise([token.term for token in self._claim.tokens if token.weight]))
        count = len(ours)
        for place in self._claim.evidence:
            terms = [token.term for token in place.unit.tokens if token.weight]
            ours.difference_update(pairwise(terms), pairwise(reversed(terms)))
        return len(ours) / (count + 1)


def opposite_signals(claim: Alignment) -> Iterator[Signal]:
    sided = [(index, token) for index, token in enumerate(claim.tokens) if token.sides]
    if not sided:
        return
    scales = {scale for _, token in sided for scale, _ in token.sides}
    given: dict[str, list[tuple[int, SourcePlace]]] = {}
    places = claim.candidates[:LIKELIEST]
    places += [cell for place in places[:1] for cell in place.siblings()]
    for place in dict.fromkeys(places):
        for index in place.unit.sided:
            for scale, side in place.unit.tokens[index].sides:
                if scale in scales:
                    given.setdefault(scale, []).append((side, place.at(index, index)))
    for index, token in sided:
        for scale, side in token.sides:
            alternatives = [place for other, place in given.get(scale, ()) if other != side]
            kind = scale.rstrip("0123456789")
            if least := _LEAST_NEIGHBOURS.get(kind):
                alternatives = [
                    p for p in alternatives if _neighbours(claim.tokens, index, p) >= least
                ]
            if not alternatives or (token.weight and claim.is_copied(index, index)):
                continue
            here = ClaimPlace(claim, index, index)
            alternative_fit, alternative = here.best(alternatives)
            alike = [place for other, place in given[scale] if other == side]
            fit, _ = here.best(alike + list(_elsewhere(claim, token)))
            limited = _limited(claim.tokens, index) if scale.startswith("bound") else None
            on_value = [
                p for p in alternatives if limited and _limited(p.unit.tokens, p.first) == limited
            ]
            if on_value and not any(_limited(p.unit.tokens, p.first) == limited for p in alike):
                (alternative_fit, alternative), fit = here.best(on_value), 0
            elif alternative_fit <= max(fit, _LEAST_FIT):
                continue
            assert alternative is not None
            turned = _is_negated(claim.tokens, index) != _is_negated(
                alternative.unit.tokens, alternative.first
            )
            denied = _follows_denial(claim.tokens, index)
            denied = denied or _follows_denial(alternative.unit.tokens, alternative.first)
            if kind == "bound" and turned and denied:
                continue  # "Not more than" is "up to".
            if kind == "period" and _is_other_amount(claim, index, alternative):
                continue
            other = alternative.unit.tokens[alternative.first]
            features: Features = {
                _SCALES[kind]: 1,
                "alternative_fit": min(alternative_fit, 1),
                "margin": min(alternative_fit - fit, MOST_MARGIN),
                "anchors": here.anchored(alternative),
                "neighbours": _neighbours(claim.tokens, index, alternative) / 2,
                "coverage": claim.share(alternative),
                "denied": turned,
                "both_denied": is_denied_at(claim.tokens, index) and kind == "link",
                "in_best_unit": alternative.unit is claim.candidates[0].unit,
                "also_given": any(place.unit is alternative.unit for place in alike),
                "sides_swapped": kind == "order" and _are_swapped(claim.tokens, index, alternative),
                "only_change": claim.uncovered.keys() == {token.term} and not turned,
                "never_given": not alike,
                "same_value": alternative in on_value,
                "timing": kind == "bound"
                and any(
                    t.term.startswith("order")
                    for t in claim.tokens[index : index + _ORDER_AFTER_BOUND]
                ),
                "both_said": any(token.term == other.term for token in claim.tokens),
                "advice": kind == "duty" and _ADVICE in (side, dict(other.sides)[scale]),
                "weakened": kind == "duty" and side > 0,
                "choices": kind == "link" and any(("duty0", 1) in t.sides for t in claim.tokens),
            }
            features |= here.contrast(alternative, alike)
            marks, same_subject = (
                claim.span(index, index),
                bool(subject_of(claim, index, index, alternative)),
            )
            yield Signal(
                "opposite", features, "condition", marks, alternative, same_subject=same_subject
            )


def _is_negated(tokens: list[Token], index: int) -> bool:
    """Whether another word denies it: "prohibited" is not negated, and "not allowed" is."""
    if tokens[index].denies:
        tokens = [*tokens[:index], replace(tokens[index], denies=False), *tokens[index + 1 :]]
    return is_denied_at(tokens, index)


def _are_swapped(tokens: Sequence[Token], index: int, alternative: SourcePlace) -> bool:
    """Whether the things on either side change places too: "A before B" is "B after A"."""
    theirs = alternative.unit.tokens
    left, right = weighted(tokens[:index]).keys(), weighted(tokens[index + 1 :]).keys()
    before, after = weighted(theirs[: alternative.first]), weighted(theirs[alternative.first + 1 :])
    return len(left & after) + len(right & before) > len(left & before) + len(right & after)


def _follows_denial(tokens: Sequence[Token], index: int) -> bool:
    return any(token.denies and token.clause == tokens[index].clause for token in tokens[:index])


def _is_other_amount(claim: Alignment, index: int, alternative: SourcePlace) -> bool:
    """Whether the period follows a value that was worked out for it, and not the alternative's."""
    amounts = [claim.tokens[at].term for at in claim.confirmed if 0 < index - at <= NEARBY]
    amounts = amounts or [claim.tokens[at].term for at in claim.confirmed]
    theirs = alternative.unit.tokens[max(0, alternative.first - NEARBY) : alternative.first]
    given = [token.term for token in theirs if token.value]
    return bool(amounts and given) and set(amounts).isdisjoint(given)


def _elsewhere(claim: Alignment, token: Token) -> Iterator[SourcePlace]:
    """The same word in the other likely units."""
    for place in claim.candidates[LIKELIEST:]:
        for index in place.unit.sided:
            if place.unit.tokens[index].term == token.term:
                yield place.at(index, index)


def _limited(tokens: Sequence[Token], index: int) -> str | None:
    """The term of the value that a limit such as "at least" stands beside."""
    for at in (index + 1, index - 1, index + 2, index + 3, index - 2):
        if 0 <= at < len(tokens) and (value := tokens[at].value) and not value.loose:
            return tokens[at].term
    return None


def _neighbours(tokens: Sequence[Token], index: int, place: SourcePlace) -> int:
    """On how many sides the nearest word is the same."""
    pairs = zip(_beside(tokens, index), _beside(place.unit.tokens, place.first), strict=True)
    return sum(ours == theirs for ours, theirs in pairs if ours)


def _beside(tokens: Sequence[Token], index: int) -> tuple[str, str]:
    """The nearest word that says something, on each side."""
    before = (token.term for token in reversed(tokens[:index]) if token.weight)
    return next(before, ""), next((token.term for token in tokens[index + 1 :] if token.weight), "")
