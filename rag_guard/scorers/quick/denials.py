"""Checks whether a claim turns its evidence round: a "not", a false field, a wrong yes or no."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rag_guard.assessment import Span
from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.doubts import UNSURE, Doubt, Place
from rag_guard.text.tokens import Token, clauses, surroundings, weighted

_ENDS_DENIAL = frozenset({"contrast", "breaks", "conditions"})
_REACH = 14
_MOST_FIELDS = 200
_LIMITS = ("bound", "extent", "order", "condition")


class _Clause(NamedTuple):
    place: Place
    tokens: list[Token]
    terms: dict[str, float]
    denied: bool


def denial_doubts(claim: Alignment) -> Iterator[Doubt]:
    yield from _negations(claim)
    yield from _flags(claim)


def verdict_doubt(question: Alignment, verdict: bool, marks: tuple[Span], alone: bool) -> Doubt:
    """Checks a "yes" or "no" by reading the question as the claim."""
    asked = _content(question.tokens)
    total = sum(asked.values()) or 1
    fits = {False: 0.0, True: 0.0}
    found: dict[bool, Place] = {}
    on_target = False
    for clause in _clauses_of(question.candidates[:4]):
        unit = clause.place.unit
        fit = sum(
            weight * (1 if term in clause.terms else 0.6 if term in unit.terms else 0)
            or 0.4 * weight * unit.understood(term)
            for term, weight in asked.items()
        )
        affirms = not clause.denied
        if fit / total > fits[affirms]:
            fits[affirms], found[affirms] = fit / total, clause.place
            if clause.denied:
                last = question.setting.lexicon.table.get("denies_last", False)
                on_target = any(term in asked for term in _target(clause.tokens, last))
    sources, words = question.setting.sources.values(), question.setting.lexicon
    strangers = [
        token
        for token in question.tokens[1:]
        if token.weight * words.rarity(token.term) > 0.7
        and not token.value
        and not any(f" {token.term[:5]}" in source.vocabulary for source in sources)
    ]
    side = "yes" if verdict else "no"
    margin = fits[not verdict] - fits[verdict]
    features: dict[str, float] = {
        side: 1,
        f"{side}_against": fits[not verdict],
        f"{side}_margin": max(min(margin, 0.3), -0.3),
        f"{side}_for": fits[verdict],
        f"{side}_to_a_denial": on_target,
        f"{side}_to_unknown": _unknown_share(question),
        "explained": not alone,
        "yes_to_a_stranger": verdict and alone and bool(strangers),
        "yes_to_a_strange_name": verdict and alone and any(t.capital for t in strangers),
        "negative_question": any(token.denies for token in question.tokens),
        "no_evidence": max(fits.values()) < 0.15,
    }
    rival = found.get(not verdict) if margin > 0 else None
    # The passages may answer the question in other words.
    return Doubt("verdict", features, "negation", marks, rival, ceiling=1 if rival else UNSURE)


def _unknown_share(question: Alignment) -> float:
    """How much of the question is about things that no passage names."""
    words, sources = question.setting.lexicon, question.setting.sources.values()
    asked = {t.term: t.weight * words.rarity(t.term) for t in question.tokens if not t.value}
    unknown = (w for term, w in asked.items() if not any(term in s.holding for s in sources))
    return sum(unknown) / (sum(asked.values()) + 0.3)


def _content(tokens: Sequence[Token]) -> dict[str, float]:
    return weighted(token for token in tokens if not token.denies)


def _is_denied(tokens: Sequence[Token]) -> bool:
    denials = [token for token in tokens if token.denies]
    # "Not excluded" affirms, while "not ... nor" denies once.
    return any("negation" in t.roles for t in denials) != any(
        "negative" in t.roles for t in denials
    )


def _parts(tokens: Sequence[Token]) -> Iterator[list[Token]]:
    """Clauses, cut again where "and" starts a denial: "is free and cannot be returned"."""
    for clause in clauses(tokens):
        start = 0
        for index, token in enumerate(clause):
            if token.term == "link0/0" and index > start + 1:
                before, after = clause[start:index], clause[index + 1 :]
                if len(after) > 2 and (any(t.denies for t in after[:5]) or _is_denied(before)):
                    yield before
                    start = index + 1
        yield clause[start:]


def _clauses_of(places: Sequence[Place]) -> Iterator[_Clause]:
    for place in places:
        if not place.unit.blank:
            for tokens in _parts(place.unit.tokens):
                yield _Clause(place, tokens, _content(tokens), _is_denied(tokens))


def _negations(claim: Alignment) -> Iterator[Doubt]:
    places = [place for place in claim.candidates[:4] if claim.share(place) > 0.4 * claim.coverage]
    if not any(token.denies for token in claim.tokens) and not any(p.unit.denies for p in places):
        return
    if places and claim.statement.short and _only_picks_out(claim):
        return
    if _is_requirement(claim.tokens) and not any(place.unit.denies for place in places[:1]):
        return
    given = list(_clauses_of(places))
    for tokens in _parts(claim.tokens):
        terms, denied = _content(tokens), _is_denied(tokens)
        total = sum(terms.values())
        fits: list[tuple[float, _Clause]] = []
        for clause in given:
            shared = sum(weight for term, weight in terms.items() if term in clause.terms)
            if shared >= 0.75:
                size = total + sum(clause.terms.values()) / 2 + 0.5
                fit = 1.5 * shared / size + 0.3 * claim.share(clause.place)
                fits.append((fit, clause))
        against = [pair for pair in fits if pair[1].denied != denied]
        if not against:
            continue
        fit, clause = max(against, key=lambda pair: pair[0])
        denying, other = (tokens, clause.terms) if denied else (clause.tokens, terms)
        plain = clause.tokens if denied else tokens
        elsewhere = clause.place.unit.tokens if denied else claim.tokens
        target = _target(denying, claim.setting.lexicon.table.get("denies_last", False))
        prefixes = claim.setting.lexicon.negative_prefixes
        if any(
            prefix + t in other or prefix + t[:-1] in other for t in target for prefix in prefixes
        ):
            continue  # "Not safe" is "unsafe".
        # A clause that agrees counts only if it speaks of what is denied.
        point = set(target[:1]) & other.keys()
        agreeing = max(
            (f for f, c in fits if c.denied == denied and point <= c.terms.keys()), default=0
        )
        if fit <= agreeing:
            continue
        denied_terms = _content(denying)
        shared_terms = terms.keys() & clause.terms.keys()
        if denied and len(terms) == 1 < len(claim.terms) and clause.place.unit.truth is None:
            continue  # "But not with Starter" denies what came before.
        flatly = denied and denied_terms.keys() <= other.keys()
        features: dict[str, float] = {
            "fit": fit,
            "margin": min(fit - agreeing, 0.6),
            "added": denied,
            "flatly": flatly,
            "mirrored": not agreeing
            and 1 < len(terms) == len(_content(claim.tokens))
            and claim.terms.keys() - {t.term for t in tokens if t.denies} <= clause.terms.keys(),
            "one_word": len(shared_terms) == 1 and len(terms) > 2,
            "length": claim.length,
            "coverage": claim.share(clause.place),
            "target_shared": bool(target) and target[0] in other,
            "targets_shared": sum(term in other for term in target) / (len(target) or 1),
            "denial_covered": sum(w for t, w in denied_terms.items() if t in other)
            / (sum(denied_terms.values()) or 1),
            "denied_elsewhere": any(token.denies for token in elsewhere),
            "negative_word": any("negative" in token.roles for token in (*denying, *plain)),
            "restricted": any(
                t.term.startswith(_LIMITS) and t.term not in denied_terms for t in plain
            ),
            "conditional": any("conditions" in token.roles for token in (*denying, *plain)),
            "other_words": min(
                sum(w for t, w in _content(plain).items() if t not in denied_terms), 4
            )
            / 4,
            "field": clause.place.unit.truth is not None,
        }
        if flatly:
            # What else the passage says is no excuse for denying all of it.
            features["other_words"] = features["restricted"] = 0
        marked = [token for token in tokens if token.denies] or tokens
        marks = (Span(marked[0].start, marked[-1].end),)
        yield Doubt("negation", features, "negation", marks, clause.place)


def _only_picks_out(claim: Alignment) -> bool:
    """Whether a short answer names who or what, and leaves it to the question to deny."""
    if claim.statement.verdict is not None or any(token.denies for token in claim.tokens):
        return False
    named = {token.term for token in claim.candidates[0].unit.tokens if token.capital}
    return claim.terms.keys() <= named


def _is_requirement(tokens: Sequence[Token]) -> bool:
    """Whether two denials make a demand: "you cannot enter without a ticket"."""
    denials = [token for token in tokens if token.denies]
    return len(denials) == 2 and "breaks" in denials[1].roles - denials[0].roles


def _target(tokens: Sequence[Token], denies_last: bool) -> list[str]:
    """The words that a denial is about: the next few, or the last few before it."""
    at = next(index for index, token in enumerate(tokens) if token.denies)
    after = [t.term for t in tokens[at + 1 :] if t.weight >= 0.5 and not t.denies]
    before = [t.term for t in reversed(tokens[:at]) if t.weight >= 0.5]
    return ((before or after) if denies_last else (after or before))[:3]


def is_denied_at(tokens: Sequence[Token], index: int) -> bool:
    """Whether a denial reaches the token, also along a list: "has no bar, pool or garden"."""
    for token in reversed(tokens[max(0, index - _REACH) : index + 1]):
        if token.denies:
            return True
        if not token.roles.isdisjoint(_ENDS_DENIAL):
            break
    for token in tokens[index + 1 : index + 7]:
        if token.clause != tokens[index].clause or token.term == "link0/0":
            break
        if token.denies:
            return True
    return False


def _flags(claim: Alignment) -> Iterator[Doubt]:
    """Fields of true, false or null that the claim speaks of."""
    positions = {token.term: index for index, token in enumerate(claim.tokens)}
    found: dict[str, Doubt | None] = {}
    for number, source in claim.setting.sources.items():
        for term in positions.keys() & source.flags.keys():
            index = positions[term]
            label = claim.statement.label
            denied = is_denied_at(claim.tokens, min(max(index, label), len(claim.tokens) - 1))
            units = [source.units[n] for n in source.flags[term]]
            # Among several records, the one that the nearest words speak of.
            near = surroundings(claim.tokens, index, index)
            near = {other: 1 + near.get(other, 0) ** 4 * 3 for other in claim.terms}
            unit = max(
                units[:_MOST_FIELDS],
                key=lambda u: (
                    math.fsum(map(near.__getitem__, u.holds(near.keys()))),
                    u.truth != denied,
                ),
            )
            if unit.truth == (not denied):
                found[term] = None
            elif term not in found:
                others = len(source.holding[term]) - len(units)
                features: dict[str, float] = {
                    "blank": unit.blank,
                    "denied": denied,
                    "said_elsewhere": bool(others) and not denied,
                    "key_shared": len(unit.terms & claim.terms.keys()) / len(unit.terms),
                    "one_of_many": len({u.truth for u in units}) > 1,
                }
                place = Place(number, source, unit)
                found[term] = Doubt("field", features, "field", claim.span(index, index), place)
    yield from (doubt for _, doubt in sorted(found.items(), key=lambda item: item[0]) if doubt)
