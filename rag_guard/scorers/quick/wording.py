"""Checks the words of a claim: invented content, and words put in another's place."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import groupby, pairwise

from rag_guard.assessment import Span
from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.doubts import UNSURE, Doubt, Place
from rag_guard.scorers.quick.slots import Slot
from rag_guard.text.tokens import Token

_PART = 5
_BARE = 2.5
_BRIEF = 3.5
_LONG = 6.5
_ECHOED = 0.25
_LONGEST_SWAP = 5
_MANY_UNITS = 18
_OPENING = 5


class Wording:
    """Which words of a claim the passages bear out."""

    def __init__(self, claim: Alignment) -> None:
        self._claim, setting = claim, claim.setting
        # A word in a passage about something else is no support.
        used = {place.passage for place in claim.evidence} | setting.on_topic
        self._sources = [setting.sources[number] for number in used]
        self._echoed = setting.mentioned
        self._words = [
            token
            for index, token in enumerate(claim.tokens)
            if token.weight and index not in claim.confirmed
        ]
        self.unseen = {term: self._absence(term) for term in claim.uncovered}
        self.new_pairs = self._new_pairs()
        self.novelty = 0.0
        """Once the doubts are read: the weight of its unseen words, times their share."""
        self.reworded = sum(w * self.unseen[t] for t, w in claim.uncovered.items()) / (
            claim.weight + 0.5
        )

    def doubts(self) -> Iterator[Doubt]:
        if self._words:
            yield self._invention()
            yield from self._swaps()
            yield from self._other_subject()
        yield from self._bare_answer()

    def _absence(self, term: str) -> float:
        """1 if the passages lack the term, less if they have a word like it, else 0."""
        if any(term in source.holding for source in self._sources):
            return 0
        if term in self._echoed and not self._claim.restates:
            return _ECHOED
        if len(term) >= _PART and term[0] != "#":
            parts = (f" {term[:_PART]}", term, f"{term[-_PART - 1 :]} ")
            if any(part in source.vocabulary for source in self._sources for part in parts):
                return 0.4
        return 1

    def rarity(self, token: Token) -> float:
        return token.weight * self._claim.setting.lexicon.rarity(token.term)

    def _invention(self) -> Doubt:
        claim, statement, lexicon = self._claim, self._claim.statement, self._claim.setting.lexicon
        label = {token.term for token in claim.tokens[: statement.label]}
        total = len(claim.confirmed) + 0.5
        unseen = scattered = run = longest = 0.0
        by_clause: dict[int, float] = {}
        marks: list[Span] = []
        for token in {token.term: token for token in self._words}.values():
            weight = self.rarity(token) * (0.5 if token.term in label else 1)
            absent = weight * self.unseen.get(token.term, 0)
            total += weight
            unseen += absent
            scattered += (weight - absent) * (token.term in claim.uncovered)
            run = run + absent if absent or weight < 0.5 else 0
            longest = max(longest, run)
            by_clause[token.clause] = by_clause.get(token.clause, 0) + absent
            if absent > 0.25:
                marks.append(Span(token.start, token.end))
        share, strangers = unseen / total, self.new_pairs
        self.novelty = unseen * share
        echoed = sum(self.rarity(t) for t in self._words if self.unseen.get(t.term) == _ECHOED)
        # A sentence that shares one word with the claim is about something else.
        groundless = claim.coverage * claim.weight < 1.6 and claim.coverage < 0.45
        denies, is_brief = any(token.denies for token in claim.tokens), total < _BRIEF
        english = lexicon.language == "en"
        features: dict[str, float] = {
            "unseen_share": share,
            "mostly_unseen": max(share - 0.4, 0),
            "unseen_run": math.log1p(longest),
            "unseen_in_clause": math.log1p(max(by_clause.values())),
            "scattered": math.log1p(scattered),
            "scattered_share": scattered / total,
            "outside_best_unit": 1 - claim.coverage,
            "new_pairs": strangers,
            "no_evidence": groundless,
            "only_scattered": strangers > 0.7 and claim.coverage <= 0.5 and self._has_known_words(),
            "jumbled": (strangers > 0.7 and claim.coverage < 0.6) * (1 - share) * (total < _LONG),
            "groundless_and_unseen": groundless * min(unseen + echoed, 3) / 3,
            "only_echoed": echoed / total,
            "many_new_pairs": math.log1p(strangers * total) - 1,
            "stitched": (1 - claim.coverage) * min(scattered, 3) / (total + 1) * 3,
            "length": math.log1p(total),
            "vague": any("vague" in token.roles for token in claim.tokens),
            "confirmed_values": bool(claim.confirmed),
            "chatty": statement.chatty,
            "lead_in": statement.form == "lead-in",
            "fragment": statement.form in ("cell", "field") or bool(statement.label),
            "short_and_unseen": share * statement.short * (claim.weight <= _BARE),
            "after_refusal": share * statement.after_refusal,
            "not_english": not english,
            "terse_and_unseen": share * (2 < total < 6),
            "concludes": any("concludes" in token.roles for token in claim.tokens[:3]),
            "item": statement.form == "item",
            "rare_words": min(
                sum(self.unseen.get(t.term, 0) == 1 and self.rarity(t) > 0.8 for t in self._words),
                4,
            )
            / 4,
            "opens_answer": statement.start < _OPENING,
            "unknown_words": min(
                sum(self.unseen.get(t.term) == 1 and self.rarity(t) == 1 for t in self._words), 3
            ),
            "denies": denies,
            "denies_the_unknown": denies and is_brief and bool(marks) and not claim.confirmed,
            "brief_on_records": is_brief and bool(marks) and self._rests_on_records(),
            "explains_verdict": statement.verdict is not None,
            "has_unseen_value": any(t.value and self.unseen.get(t.term) == 1 for t in self._words),
            "left_over": min(len(claim.candidates[0].unit.terms - claim.terms.keys()), 10) / 10
            if claim.candidates
            else 0,
            "unspaced": strangers * lexicon.table.get("unspaced", False),
        }
        # The terse sentences of a help desk go wrong in other ways than essays and lists do.
        is_terse = total < _LONG and statement.form == "sentence" and not statement.label
        check = "invention" if is_terse else "invention_at_length"
        # Without a list of its ordinary words, a language's paraphrases look like inventions.
        shown = tuple(sorted(marks)) * (share < 0.6)
        return Doubt(check, features, "invented", shown, ceiling=1 if english else UNSURE)

    def _rests_on_records(self) -> bool:
        """Fields say a thing in one word, which leaves little to paraphrase."""
        sources = self._sources or self._claim.setting.sources.values()
        return all(source.units and source.units[0].key for source in sources)

    def _has_known_words(self) -> bool:
        """Whether it has several words, and each occurs somewhere in the passages."""
        claim = self._claim
        # Words that explain a value, or that a long passage happens to hold, are no patchwork.
        if claim.confirmed or any(len(p.source.units) > _MANY_UNITS for p in claim.candidates[:1]):
            return False
        sources = claim.setting.sources.values()
        terms = {token.term for token in self._words if token.weight == 1}
        return len(terms) > 3 and all(any(t in s.holding for s in sources) for t in terms)

    def _new_pairs(self) -> float:
        """The share of neighbouring words that are no neighbours in the likeliest units."""
        ours = set(pairwise(token.term for token in self._claim.tokens if token.weight))
        count = len(ours)
        for place in self._claim.evidence:
            terms = [token.term for token in place.unit.tokens if token.weight]
            ours.difference_update(pairwise(terms), pairwise(reversed(terms)))
        return len(ours) / (count + 1)

    def _bare_answer(self) -> Iterator[Doubt]:
        """An answer of a word or two that no passage about the question holds."""
        claim, setting = self._claim, self._claim.setting
        new = {term: w for term, w in claim.terms.items() if term not in setting.asked}
        if not claim.statement.short or claim.statement.verdict is not None:
            return
        if not 0 < sum(new.values()) <= _BARE:
            return
        words = {token.term for token in self._words}
        unseen = sum(w * self.unseen.get(term, 0) for term, w in new.items() if term in words)
        sources = setting.sources.values()
        features = {
            "unseen": unseen / sum(new.values()),
            "chatty": claim.statement.chatty,
            "rare_word": max(self.rarity(t) * self.unseen.get(t.term, 0) for t in claim.tokens),
            "no_sentence": len(claim.tokens) <= len(new) + 1,
            "no_passage_on_topic": sum(setting.asked.values()) > 1.5
            and not any(len(s.holding.keys() & setting.asked.keys()) > 1 for s in sources)
            and not setting.on_topic,
        }
        yield Doubt("bare_answer", features, "invented")

    def _other_subject(self) -> Iterator[Doubt]:
        """A short answer that the passages give, but not where they speak of what was asked."""
        claim, asked = self._claim, self._claim.setting.asked
        new = [token for token in self._words if token.term not in asked and token.weight > 0.5]
        if not (claim.statement.short and asked and new) or claim.statement.verdict is not None:
            return

        def bearing(place: Place) -> float:
            unit = place.unit
            held = (w * (term in unit.terms or unit.understood(term)) for term, w in asked.items())
            return sum(held) / (sum(asked.values()) + 0.5)

        own = [place for token in new for place in claim.holding(token.term)]
        rivals = [place for term in asked for place in claim.holding(term)]
        if own and rivals:
            fit, rival = max(map(bearing, own)), max(rivals, key=bearing)
            if bearing(rival) > fit:
                features = {
                    "margin": bearing(rival) - fit,
                    "fit": fit,
                    "alone": len(self._words) == len(new),
                }
                yield Doubt(
                    "other_subject", features, "name", (Span(new[0].start, new[-1].end),), rival
                )

    def _swaps(self) -> Iterator[Doubt]:
        """Words that stand where a near copy in the passages has others."""
        claim = self._claim
        if claim.coverage < 0.4:
            return
        place = claim.candidates[0]
        ours = [(i, token) for i, token in enumerate(claim.tokens) if token.weight]
        theirs = [(i, token) for i, token in enumerate(place.unit.tokens) if token.weight]
        unspaced = claim.setting.lexicon.table.get("unspaced", False)
        if unspaced and claim.coverage > 0.95:
            # No capitals mark a name here, so one from the next clause shows only this way.
            parts = [list(part) for _, part in groupby(theirs, key=lambda pair: pair[1].clause)]
            theirs = max(parts, key=lambda p: sum(t.term in claim.terms for _, t in p), default=[])
        for (a, b), (c, d) in _gaps([t.term for _, t in ours], [t.term for _, t in theirs]):
            said, given = [t for _, t in ours[a:b]], [t for _, t in theirs[c:d]]
            if any(token.value or token.sides for token in said):
                continue
            rarity = max(map(self.rarity, said))
            rival = place.at(theirs[c][0], theirs[d - 1][0])
            first, last = ours[a][0], ours[b - 1][0]
            left, right = Slot(claim, first, last).anchors(rival)
            features: dict[str, float] = {
                "anchors": (left + right) / 6,
                "both_sides": min(left, right) / 3,
                "rarity": min(rarity, max(map(self.rarity, given))),
                "from_elsewhere": rarity * self._is_given(said),
                "otherwise_a_copy": sum(t.weight for t in said)
                >= claim.weight * (1 - claim.coverage) - 0.3,
                "names": said[0].capital and given[0].capital and first > 0,
                "unspaced": unspaced,
                "echoed": all(token.term in self._echoed for token in said),
                "unseen": max(self.unseen.get(token.term, 0) for token in said),
                "weight": min(sum(t.weight for t in said), sum(t.weight for t in given), 3) / 3,
                "replaces_name": given[0].capital and theirs[c][0] > 0,
                "replaces_value": any(token.value or token.sides for token in given),
                "last": b == len(ours),
                "new_ending": b == len(ours)
                and sum(self.unseen.get(t.term, 0) * self.rarity(t) for t in said) > 1.3,
            }
            # "The status is cancelled" names a field, and gives it another text.
            is_field = 0 < place.unit.key == rival.first and claim.weight < _BRIEF
            check = "field_text" if is_field and not features["replaces_value"] else "swap"
            yield Doubt(check, features, "wording", claim.span(first, last), rival)

    def _is_given(self, said: list[Token]) -> bool:
        terms = {token.term for token in said}
        places = self._claim.holding(said[0].term)
        return any(terms <= p.unit.terms for p in places)


def _gaps(ours: list[str], theirs: list[str]) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Short runs that each side alone has, between the same neighbours."""
    our_runs, their_runs = _runs(ours, set(theirs)), _runs(theirs, set(ours))
    ours, theirs = [*ours, ""], [*theirs, ""]  # Index -1 is then the edge too.
    for a, b in our_runs:
        for c, d in their_runs:
            # The claim may stop where the passage goes on.
            if ours[a - 1] == theirs[c - 1] and (ours[b] == theirs[d] or (a > 1 and not ours[b])):
                yield (a, b), (c, d)
                break


def _runs(terms: list[str], shared: set[str]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for index, term in enumerate(terms):
        if term not in shared:
            start = runs.pop()[0] if runs and runs[-1][1] == index else index
            runs.append((start, index + 1))
    return [
        (start, min(end, start + _LONGEST_SWAP))
        for start, end in runs
        if end - start <= _LONGEST_SWAP or end == len(terms)
    ]
