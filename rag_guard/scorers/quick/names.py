"""Checks the names, contacts, links and code of a claim: invented, misplaced or an example."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator

from rag_guard.scorers.quick.alignment import BARE_CLAIM, CLOSEST, PREFIX, Alignment
from rag_guard.scorers.quick.features import Features, saturated
from rag_guard.scorers.quick.places import (
    FAIR_FIT,
    MOST_FIT,
    MOST_MARGIN,
    SOME_ANCHORS,
    ClaimPlace,
    subject_of,
    value_at,
)
from rag_guard.scorers.quick.signals import EXAMPLE, Signal, SourcePlace
from rag_guard.scorers.quick.wording import Wording
from rag_guard.scorers.text.passages import ParsedSource
from rag_guard.scorers.text.tokens import (
    MINOR,
    Token,
    names,
)
from rag_guard.scorers.text.values import Value

_RESERVED = re.compile(r"(?:^|[@.])example\.(?:com|org|net)\b")
_PLACEHOLDER = re.compile(
    r"(?<![a-z])(?:your|my|foo|bar|xxx+|example|sample|localhost)(?![a-z])"
    r"|your[a-z]|my(?:app|company|domain|site)|[<{$]|^0*1?234567|^127\.0|\.\.\.|…"
)
_OPEN_CALL = re.compile(r"\b(\w+)\([^()]*$")
_WITH_LITERALS = re.compile(r"""(?:\w+\.)*(\w+)\((?:[\d., ]+|["'][^"']*["'])\)""")
_MASK = re.compile(r"\w[*•…]+$")
_MEMBER = re.compile(r"\w\.$")
_KEY_END = re.compile(r"[\"']?(?:=(?!=)|: )")
_LONGEST_CALL = 200
_BEFORE = 6
_LONGEST_MASK = 9

_LONGEST_ACRONYM = 4
_COMMON_WORD = 0.92
"""The rarity under which a capital at the start of a sentence marks no name."""
_ABSENT = 0.3
"""The absence from which a word counts as new, which one that the user said does not reach."""
_REPLACING_FIT = 0.35
_LONGEST_ABBREVIATION = 3
_MOST_OCCURRENCES = 8


def is_example(claim: Alignment, index: int) -> bool:
    """Whether the value stands where a writer makes one up to show how a thing is used."""
    words, statement = claim.context.lexicon, claim.statement
    before = {token.term for token in claim.tokens[max(0, index - _BEFORE) : index]}
    before |= words.terms(statement.lead).keys()
    return statement.form == "code" or not before.isdisjoint(words.group("examples"))


def follows_example(claim: Alignment, index: int) -> bool:
    """Whether an earlier part of the answer chose the value in a piece of code."""
    token, answer = claim.tokens[index], claim.context.answer
    written = re.escape(answer[token.start : token.end])
    code = answer[: claim.statement.start].replace("```", "`").split("`")[1::2]
    return any(re.search(rf"[ =(]{written}\b", piece) for piece in code)


def is_masked(claim: Alignment, index: int) -> bool:
    """Whether it is what is left of a contact that a source has, as in "j***g@post.example"."""
    token, context = claim.tokens[index], claim.context
    if not token.value or not _MASK.search(
        context.answer[max(0, token.start - _LONGEST_MASK) : token.start]
    ):
        return False
    sources = context.all_sources.values()
    return bool(token.value.key) and any(source.has(token.value.key) for source in sources)


def identifier_signal(
    claim: Alignment, index: int, kind: str, alternative: SourcePlace | None
) -> Signal:
    """`alternative` is what a source has for the same thing."""
    token, context = claim.tokens[index], claim.context
    said = claim.value(index)
    sources = context.all_sources.values()
    written = context.answer[token.start : token.end]
    parts = re.findall(r"[^\W_]{2,}", written if said.kind == "phone" else said.key)
    known = [part for part in parts if any(source.has(part) for source in sources)]
    options = re.findall(r"(?<!\S)--[\w-]+", said.key)
    is_option = any(not any(source.spells(option) for source in sources) for option in options)
    is_parameter = said.kind == "code" and _is_parameter(claim, index)
    # "Example.com" is as much a company's name as a link.
    bare_name = (
        said.kind == "url" and "/" not in said.key and token.end - token.start == len(said.key)
    )
    features: Features = {
        "contact": kind == "contact",
        "alternative": alternative is not None,
        "option": is_option,
        "parameter": is_parameter,
        "used_again": context.answer.count(written) > 1,
        "parts_of_a_phone": said.kind == "phone" and known == parts,
        "file_name": bool(re.search(r"\.[a-z]{2,4}$|/$", said.key)) and kind != "contact",
        "measure": bool(re.fullmatch(r"v?\d+[a-z]{0,2}", said.key)),
        "code_block": claim.statement.form == "code",
        "known_parts": len(known) / (len(parts) or 1),
        "several_parts": " " in said.key,
        "asked": bool(parts)
        and all(context.lexicon.word(p).term in context.mentioned for p in parts),
        "bare_name": bare_name,
        "is_id": kind != "contact" and bool(re.fullmatch(r"[a-z-]*\d[\w.-]*", said.key)),
    }
    reserved = _RESERVED.search(said.key)
    made_up = reserved and not any(source.has(reserved[0].lstrip("@.")) for source in sources)
    # A link whose host and parts are all given may follow a pattern that the sources show.
    built = said.kind == "url" and not alternative and known == parts and "/" in said.key
    if said.kind == "url":
        # So may the start of a longer link, and the home page of a body that the sources name.
        host = said.key.split(".")[-2:-1] if "/" not in said.key else []
        built |= any(s.has(said.key) or any(map(s.spells, host)) for s in sources)
    # "(800) 345-VOTE (8683)" has all the parts of a number.
    built |= said.kind == "phone" and any(all(map(source.has, parts)) for source in sources)
    placeholder = made_up or (
        _PLACEHOLDER.search(said.key.removesuffix(".example").replace(".example/", "/"))
        and not (alternative and kind == "contact")
    )
    callee = _WITH_LITERALS.fullmatch(said.key)
    placeholder = placeholder or (callee and any(s.spells(callee[1]) for s in sources))
    waived = placeholder or (is_example(claim, index) and not (is_option or is_parameter))
    caveat = EXAMPLE if waived or _extends_a_link(said, sources) else ""
    # With `history` alone, we lack the sources that earlier answers had.
    repeated = not context.instructed and written.lower() in context.answered
    proof = kind == "contact" and not (caveat or built or bare_name or repeated)
    marks = claim.span(index, index)
    same_subject = alternative is not None and value_at(alternative).kind == said.kind
    return Signal(
        "missing_identifier", features, kind, marks, alternative, proof, caveat, same_subject
    )


def _extends_a_link(said: Value, sources: Collection[ParsedSource]) -> bool:
    """Whether it is a link of the sources, followed by their words and any numbers."""
    links = (value.key for source in sources for value in source.values if value.kind == "url")
    base = max((link for link in links if said.key.startswith(link + "/")), key=len, default="")
    words = re.findall(r"(?<![\w-])[a-z]{2,}(?![\w-])", said.key[len(base) :])
    return (
        bool(base and words)
        and all(any(s.has(w) for s in sources) for w in words)
        and (any(source.has("/" + words[0]) for source in sources))
    )


def _is_parameter(claim: Alignment, index: int) -> bool:
    """Whether it names a member, or an argument of a function that a source describes."""
    token, context = claim.tokens[index], claim.context
    before = context.answer[max(0, token.start - _LONGEST_CALL) : token.start]
    if _MEMBER.search(before):
        return True
    call = _KEY_END.match(context.answer, token.end) and _OPEN_CALL.search(before)
    return bool(call and any(s.spells(call[1].lower()) for s in context.sources.values()))


def name_signals(claim: Alignment, wording: Wording) -> Iterator[Signal]:
    seen = set()
    for first, last in names(claim.tokens):
        terms = tuple(token.term for token in claim.tokens[first : last + 1])
        if terms not in seen and not (first == last and first in claim.confirmed):
            seen.add(terms)
            if signal := _Name(claim, wording, first, last).signal():
                yield signal


class _Name:
    """A run of capitalised words."""

    def __init__(self, claim: Alignment, wording: Wording, first: int, last: int) -> None:
        self._claim, self._wording, self._first, self._last = claim, wording, first, last
        self._lexicon, statement = claim.context.lexicon, claim.statement
        self._run = claim.tokens[first : last + 1]
        self._terms = tuple(token.term for token in self._run)
        self._absent = [t for t in self._run if wording.unseen.get(t.term, 0) > _ABSENT]
        is_all = statement.short and claim.weight < BARE_CLAIM
        self._opens = first == last and first in (0, statement.label) and not is_all

    def signal(self) -> Signal | None:
        claim, first, last = self._claim, self._first, self._last
        if self._is_plain_word() or (not self._absent and claim.is_copied(first, last)):
            return None
        if self._absent and all(map(self._is_in_foreign_passage, self._absent)):
            return None
        alternatives = list(self._others())
        if not self._absent and not alternatives:
            return None
        here = ClaimPlace(claim, first, last)
        alternative_fit, alternative = here.best(alternatives)
        features: Features = {
            "anchors": here.anchored(alternative) if alternative else 0,
            "several_words": last > first,
            "short": claim.statement.short,
            "capital_nouns": self._lexicon.table.get("capital_nouns", False),
            "opens": self._opens,
            "in_label": last < claim.statement.label,
            "alternative_opens": alternative is not None
            and alternative.first == alternative.last == 0,
            "alternative_rarity": self._rarity_of(alternative) if alternative else 0,
            "same_shape": alternative is not None
            and alternative.last - alternative.first == last - first,
        }
        if self._absent:
            return self._missing(features, alternative, alternative_fit)
        return (
            self._misplaced(features, here, alternative, alternative_fit) if alternative else None
        )

    def _missing(
        self, features: Features, alternative: SourcePlace | None, alternative_fit: float
    ) -> Signal:
        claim, absent, wording = self._claim, self._absent, self._wording
        features |= {
            "alternative_fit": min(alternative_fit, MOST_FIT),
            "rarity": max(wording.rarity(token) * wording.unseen[token.term] for token in absent),
            "unknown_word": any(wording.rarity(t) * wording.unseen[t.term] == 1 for t in absent),
            "replaces": alternative_fit > _REPLACING_FIT
            and len(absent) == len(self._run)
            and not (self._opens or features["alternative_opens"])
            and (len(absent) > 1 or not features["capital_nouns"]),
            "only_change": alternative_fit > FAIR_FIT
            and features["anchors"] > SOME_ANCHORS
            and claim.uncovered.keys() <= set(self._terms),
            "wholly_unseen": len(absent) == len(self._run),
            "absent_words": saturated(len(absent), 3),
            "abbreviation": all(t.end - t.start <= _LONGEST_ABBREVIATION for t in absent),
            "partly_in_evidence": any(t not in claim.uncovered for t in self._terms),
            "abbreviated": self._is_abbreviated(),
            "heading": claim.statement.form == "lead-in",
        }
        marks, same_subject = claim.span(self._first, self._last), self._stands_for(alternative)
        return Signal(
            "missing_name", features, "name", marks, alternative, same_subject=same_subject
        )

    def _misplaced(
        self, features: Features, here: ClaimPlace, alternative: SourcePlace, alternative_fit: float
    ) -> Signal | None:
        claim, terms = self._claim, self._terms
        own = list(self._occurrences())
        fit, match = here.best(own)
        if alternative_fit <= fit:
            return None
        outside = not claim.candidates[0].unit.terms.issuperset(terms)
        echoed = all(term in claim.context.mentioned for term in terms)
        features |= here.contrast(alternative, own) | {
            "margin": min(alternative_fit - fit, MOST_MARGIN),
            "fit": fit,
            "held_margin": here.held(alternative) - max(map(here.held, own), default=0),
            "frequent": len(own) > 2,
            "belongs": not (self._opens or echoed) and here.belongs(alternative, own),
            "adrift": here.is_adrift(alternative),
            "common_noun": features["capital_nouns"] and len(terms) == 1,
            "bare_in_best_unit": not outside
            and claim.weight < len(terms) + 1
            and alternative.last == alternative.first
            and len(terms) > 1,
            "named_in_best_unit": not claim.candidates[0].unit.terms.isdisjoint(
                set(terms)
                - {
                    t.term
                    for t in alternative.unit.tokens[alternative.first : alternative.last + 1]
                }
            ),
            "same_unit": match is not None and match.unit is alternative.unit,
            "opens_passage": any(p.unit is p.source.units[0] and p.first < 2 for p in own),
            "echoed": echoed,
        }
        marks = claim.span(self._first, self._last)
        return Signal(
            "misplaced_name",
            features,
            "name",
            marks,
            alternative,
            same_subject=self._stands_for(alternative),
        )

    def _stands_for(self, alternative: SourcePlace | None) -> bool:
        claim, first, last = self._claim, self._first, self._last
        if alternative is None or not subject_of(claim, first, last, alternative):
            return False
        others = claim.without(first, last)
        is_bare = claim.statement.short and all(token.weight <= MINOR for token in others)
        return is_bare or ClaimPlace(claim, first, last).is_filled_by(alternative)

    def _is_plain_word(self) -> bool:
        """Whether it has its capital only as a first word, or as part of a label."""
        if self._absent and self._last < self._claim.statement.label:
            return all(self._wording.rarity(token) < 1 for token in self._absent)
        if not self._opens:
            return False
        if self._lexicon.ordinary.get(self._terms[0], 1) < _COMMON_WORD:
            return True
        return not (
            self._absent or all(p.unit.tokens[p.first].capital for p in self._occurrences())
        )

    def _is_abbreviated(self) -> bool:
        """Whether the passages have its initials, its postal code, or it spelled out."""
        word = self._terms[0].upper()
        if len(word) < 2 or not all(term.isalpha() for term in self._terms):
            return False
        if len(self._terms) > 1:
            pattern = "".join(term[0] for term in self._terms).upper()
        elif self._run[0].end - self._run[0].start <= _LONGEST_ACRONYM:
            pattern = r"[a-z]+ (?:[a-z]{2,3} )?".join(word) + "[a-z]+"
        else:
            pattern = rf'(?:, |": "|\': \'){word[0]}[{word[1:]}]'
        texts = (source.text for source in self._claim.context.sources.values())
        return any(re.search(rf"{pattern}\b", text) for text in texts)

    def _is_in_foreign_passage(self, token: Token) -> bool:
        others = self._claim.context.foreign.values()
        return any(f" {token.term[:PREFIX]}" in source.vocabulary for source in others)

    def _rarity_of(self, place: SourcePlace) -> float:
        return max(map(self._wording.rarity, place.unit.tokens[place.first : place.last + 1]))

    def _occurrences(self) -> Iterator[SourcePlace]:
        """Where the passages have the rarest word of the name."""
        claim, terms = self._claim, self._terms
        sources = claim.context.sources.values()
        counts = {term: sum(len(s.holding.get(term, ())) for s in sources) for term in terms}
        rarest = min(terms, key=lambda term: counts[term] or math.inf)
        likely = [place for place in claim.candidates if rarest in place.unit.terms]
        for place in dict.fromkeys([*likely, *list(claim.holding(rarest))[:_MOST_OCCURRENCES]]):
            own = [token.term for token in place.unit.tokens]
            if rarest in own:
                first = last = own.index(rarest)
                while first and own[first - 1] in terms:
                    first -= 1
                while last + 1 < len(own) and own[last + 1] in terms:
                    last += 1
                yield place.at(first, last)

    def _others(self) -> Iterator[SourcePlace]:
        """The names of the likeliest units that the claim does not use."""
        claim, own, ordinary = self._claim, set(self._terms), self._lexicon.ordinary
        known = claim.terms.keys() - own
        if claim.statement.short:
            # What the question names is not what it asks for.
            known |= claim.context.asked.keys() - own
        places = claim.candidates[:CLOSEST]
        places += [cell for place in places for cell in place.siblings()]
        for place in dict.fromkeys(places):
            tokens = place.unit.tokens
            for first, last in names(tokens):
                terms = {token.term for token in tokens[first : last + 1]}
                plain = last == 0 and ordinary.get(tokens[0].term, 1) < _COMMON_WORD
                # "Lantern Lite" and "Lantern Plus" are two names; "Lantern" is part of either.
                if not (plain or terms <= own or own <= terms or terms & known):
                    yield place.at(first, last)
