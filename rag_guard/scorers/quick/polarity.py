"""Checks whether a claim turns its evidence round.

It may add or drop a "not", go against a field of true or false, or open with the wrong
"yes" or "no".
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rag_guard.scorers.quick.alignment import (
    LIKELIEST,
    PREFIX,
    SMOOTHING,
    TELLING,
    Alignment,
)
from rag_guard.scorers.quick.features import Feature, Features, saturated
from rag_guard.scorers.quick.places import CLOSE
from rag_guard.scorers.quick.signals import Signal, SourcePlace
from rag_guard.scorers.text.tokens import (
    AND,
    MINOR,
    Token,
    clauses,
    has_denial,
    has_role,
    surroundings,
    weight_in,
)
from rag_guard.types.assessment import Span

_ENDS_DENIAL = frozenset({"contrast", "breaks", "conditions"})
_REACH = 14
_LIMITS = ("bound", "extent", "order", "condition")
_DENIAL_AFTER_AND = 5
_OF_BEST_COVERAGE = 0.4
_LEAST_SHARED = 0.75
"""The weight of words from which two clauses are compared."""
_CLAUSE_FIT = 1.5
_UNIT_FIT = 0.3
"""What the clause's own words, and those of its whole unit, count in a fit."""
_MOST_MARGIN = 0.6
_DENIAL_COVERED = 0.5
_PLAIN_COVERED = 0.4
"""The shares of both clauses that must agree for a reason to quote the source."""
_NEARLY_SPLICED = 0.5
_TARGET_WORDS = 3
_DENIAL_AFTER_VERB = 3
_DENIAL_AFTER_WORD = 6
"""How many tokens later a denial still reaches back."""
_LIST_END = 4

_MOST_FIELDS = 200
_STEEPNESS = 4
_NEAREST_BONUS = 3
"""In choosing a record, the very next words count several times as much as others."""
_NEAR_DENIAL = 4

_YES: tuple[Feature, ...] = (
    "yes",
    "yes_against",
    "yes_margin",
    "yes_for",
    "yes_to_a_denial",
    "yes_to_unknown",
)
_NO: tuple[Feature, ...] = (
    "no",
    "no_against",
    "no_margin",
    "no_for",
    "no_to_a_denial",
    "no_to_unknown",
)
_IN_OTHER_CLAUSE = 0.6
_MIRRORING_FIT = 0.75
_CLEAR_MARGIN = 0.3
_QUOTABLE_FIT = 0.6
_CARRIED_OVER = 0.4
_QUESTION_SMOOTHING = 0.3


class Clause(NamedTuple):
    place: SourcePlace
    tokens: list[Token]
    terms: dict[str, float]
    denied: bool


def content(tokens: Sequence[Token]) -> dict[str, float]:
    return {token.term: token.weight for token in tokens if token.weight and not token.denies}


def is_denied(tokens: Sequence[Token]) -> bool:
    denials = [token for token in tokens if token.denies]
    # "Not excluded" affirms, while "not ... nor" denies once.
    return bool(denials) and has_role(denials, "negation") != has_role(denials, "negative")


def _parts(tokens: Sequence[Token]) -> Iterator[list[Token]]:
    """Clauses, cut again where "and" starts a denial: "is free and cannot be returned"."""
    for clause in clauses(tokens):
        start = 0
        for index, token in enumerate(clause):
            if token.term == AND and index > start + 1:
                before, after = clause[start:index], clause[index + 1 :]
                turns = has_denial(after[:_DENIAL_AFTER_AND]) or is_denied(before)
                if turns and (len(after) > 2 or (len(after) == 2 and after[0].denies)):
                    yield before
                    start = index + 1
        yield clause[start:]


def clauses_of(places: Sequence[SourcePlace]) -> Iterator[Clause]:
    for place in places:
        if not (unit := place.unit).blank:
            if unit.clauses is None:
                unit.clauses = [(t, content(t), is_denied(t)) for t in _parts(unit.tokens)]
            yield from (Clause(place, *clause) for clause in unit.clauses)


def denial_signals(claim: Alignment) -> Iterator[Signal]:
    places = [
        place
        for place in claim.candidates[:LIKELIEST]
        if claim.share(place) > _OF_BEST_COVERAGE * claim.coverage
    ]
    if not has_denial(claim.tokens) and not any(p.unit.denies for p in places):
        return
    if places and claim.statement.short and _only_picks_out(claim):
        return
    if _is_requirement(claim.tokens) and not any(place.unit.denies for place in places[:1]):
        return
    if has_denial(claim.lead_in) and any(p.unit.denies for p in places[:1]):
        return
    given = list(clauses_of(places))
    for tokens in _parts(claim.tokens):
        terms, denied = content(tokens), is_denied(tokens)
        total = sum(terms.values())
        fits: list[tuple[float, Clause]] = []
        for clause in given:
            shared = weight_in(terms, clause.terms)
            if shared >= _LEAST_SHARED:
                size = total + sum(clause.terms.values()) / 2 + SMOOTHING
                fit = _CLAUSE_FIT * shared / size + _UNIT_FIT * claim.share(clause.place)
                fits.append((fit, clause))
        against = [pair for pair in fits if pair[1].denied != denied]
        if not against:
            continue
        fit, clause = max(against, key=lambda pair: pair[0])
        denying, other = (tokens, clause.terms) if denied else (clause.tokens, terms)
        plain = clause.tokens if denied else tokens
        elsewhere = clause.place.unit.tokens if denied else claim.tokens
        target = target_of(denying, claim.context.lexicon.table.get("denies_last", False))
        prefixes = claim.context.lexicon.negative_prefixes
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
        denied_terms = content(denying)
        shared_terms = terms.keys() & clause.terms.keys()
        turned = _is_with_for_without(denying, plain, target)
        bare = len(terms) == 1 < len(claim.terms) and not turned
        if denied and bare and clause.place.unit.truth is None:
            continue  # "But not with Starter" denies what came before.
        other_words = (w for term, w in content(plain).items() if term not in denied_terms)
        flatly = denied and denied_terms.keys() <= other.keys()
        features: Features = {
            "fit": fit,
            "margin": min(fit - agreeing, _MOST_MARGIN),
            "added": denied,
            "flatly": flatly,
            "mirrored": not agreeing
            and 1 < len(terms) == len(content(claim.tokens))
            and claim.terms.keys() - {t.term for t in tokens if t.denies} <= clause.terms.keys(),
            "in_best_unit": clause.place.unit is claim.candidates[0].unit,
            "shared": saturated(sum(terms[term] for term in shared_terms), 5),
            "plain_covered": _covered(content(plain), denied_terms),
            "without": any(t.denies and "breaks" in t.roles for t in denying),
            "with_for_without": turned,
            "spliced": _is_spliced(denying, plain),
            "subject_shared": _subject(denying) in other,
            "short": claim.statement.short and bool(claim.context.asked),
            "coverage": claim.share(clause.place),
            "target_shared": bool(target) and target[0] in other,
            "targets_shared": sum(term in other for term in target) / (len(target) or 1),
            "denial_covered": _covered(denied_terms, other),
            "denied_elsewhere": has_denial(elsewhere),
            "negative_word": has_role((*denying, *plain), "negative"),
            "restricted": any(
                t.term.startswith(_LIMITS) and t.term not in denied_terms for t in plain
            ),
            "conditional": has_role((*denying, *plain), "conditions"),
            "other_words": saturated(sum(other_words), 4),
        }
        if flatly:
            # What else the passage says is no reason for denying all of it.
            features["other_words"] = features["restricted"] = 0
        marked = [token for token in tokens if token.denies] or tokens
        marks = (Span(marked[0].start, marked[-1].end),)
        same_subject = (
            features["denial_covered"] >= _DENIAL_COVERED
            and features["plain_covered"] >= _PLAIN_COVERED
        )
        same_subject = same_subject or bool(features["mirrored"])
        yield Signal(
            "negation", features, "negation", marks, clause.place, same_subject=same_subject
        )


def _covered(terms: dict[str, float], others: dict[str, float]) -> float:
    return weight_in(terms, others) / (sum(terms.values()) or 1)


def _is_spliced(denying: Sequence[Token], plain: Sequence[Token]) -> float:
    """1 if the words on both sides of the denial are neighbours in the other text; less if near."""
    at = next(index for index, token in enumerate(denying) if token.denies)
    before, after = (
        next((token.term for token in side if token.weight and not token.denies), None)
        for side in (reversed(denying[:at]), denying[at:])
    )
    terms = [None, *(token.term for token in plain if token.weight), None]
    if (before, after) in pairwise(terms):
        return 1
    return _NEARLY_SPLICED * (before in terms and after in terms[terms.index(before) :])


def _is_with_for_without(
    denying: Sequence[Token], plain: Sequence[Token], target: Sequence[str]
) -> bool:
    if not (target and denying[0].denies and "breaks" in denying[0].roles):
        return False
    words = [token for token in plain if token.weight >= MINOR or "having" in token.roles]
    return any("having" in a.roles and b.term == target[0] for a, b in pairwise(words))


def _subject(denying: Sequence[Token]) -> str:
    """The first word of a clause, if it comes before the denial."""
    return next((t.term for t in denying if t.weight > MINOR or t.denies), "")


def _only_picks_out(claim: Alignment) -> bool:
    """Whether a short answer names who or what, and leaves it to the question to deny."""
    if claim.statement.verdict is not None or has_denial(claim.tokens):
        return False
    named = {token.term for token in claim.candidates[0].unit.tokens if token.capital}
    return claim.terms.keys() <= named


def _is_requirement(tokens: Sequence[Token]) -> bool:
    """Whether two denials make a demand: "you cannot enter without a ticket"."""
    denials = [token for token in tokens if token.denies]
    return len(denials) == 2 and "breaks" in denials[1].roles - denials[0].roles


def target_of(tokens: Sequence[Token], denies_last: bool) -> list[str]:
    """The words that a denial is about: the next few, or the last few before it."""
    at = next(index for index, token in enumerate(tokens) if token.denies)
    after = [t.term for t in tokens[at + 1 :] if t.weight >= MINOR and not t.denies]
    before = [t.term for t in reversed(tokens[:at]) if t.weight >= MINOR]
    return ((before or after) if denies_last else (after or before))[:_TARGET_WORDS]


def is_denied_at(tokens: Sequence[Token], index: int) -> bool:
    """Whether a denial reaches the token, also along a list: "has no bar, pool or garden"."""
    clause, has_verb = tokens[index].clause, False
    for token in reversed(tokens[max(0, index - _REACH) : index + 1]):
        # "Booking is not needed, and the shop is good for children."
        if has_verb and (token.clause != clause or token.term == AND):
            break
        if token.denies:
            return True
        if not token.roles.isdisjoint(_ENDS_DENIAL):
            break
        if "finite" in token.roles:
            clause, has_verb = token.clause, True
    # A subject may be a list too: "Gas, water and broadband are not included."
    following = tokens[index + 1 : index + _REACH]
    verb = next((at for at, token in enumerate(following) if "finite" in token.roles), None)
    is_subject = verb is not None and not has_verb and _is_list(following[:verb])
    for at, token in enumerate(
        following[: (verb or 0) + _DENIAL_AFTER_VERB if is_subject else _DENIAL_AFTER_WORD]
    ):
        if (token.clause != tokens[index].clause or token.term == AND) and not is_subject:
            break
        if token.denies:
            return not is_subject or at >= (verb or 0)
    return False


def _is_list(tokens: Sequence[Token]) -> bool:
    """Whether they only name more things, the last after an "and" or "or"."""
    plain = all(token.weight or token.term.startswith("link") for token in tokens)
    return plain and any(token.term.startswith("link") for token in tokens[-_LIST_END:-1])


def flag_signals(claim: Alignment) -> Iterator[Signal]:
    if not any(source.flags for source in claim.context.sources.values()):
        return
    positions = {token.term: index for index, token in enumerate(claim.tokens)}
    found: dict[str, Signal | None] = {}
    for number, source in claim.context.sources.items():
        for term in positions.keys() & source.flags.keys():
            index = positions[term]
            label = claim.statement.label
            denied = is_denied_at(claim.tokens, min(max(index, label), len(claim.tokens) - 1))
            denied = denied or has_denial(claim.lead_in)
            units = [source.units[n] for n in source.flags[term]]
            # Among several records, the one that the nearest words speak of.
            near = surroundings(claim.tokens, index, index)
            near = {
                other: 1 + near.get(other, 0) ** _STEEPNESS * _NEAREST_BONUS
                for other in claim.terms
            }
            unit = max(
                units[:_MOST_FIELDS],
                key=lambda u: (
                    math.fsum(map(near.__getitem__, u.holds(near.keys()))),
                    u.truth != denied,
                ),
            )
            left_open = has_role(claim.lead_in + claim.tokens, "recorded")
            if unit.truth == (not denied) or (unit.blank and denied and left_open):
                found[term] = None
            elif term not in found:
                others = len(source.holding[term]) - len(units)
                features: Features = {
                    "denied": denied,
                    # In a tool's result, null mostly means that there is none.
                    "null_of_a_tool": unit.blank and bool(source.about),
                    "said_elsewhere": bool(others) and not denied,
                    "other_key": any(
                        t.weight == 1 and t.term not in claim.terms for t in unit.tokens
                    ),
                    "says_true": unit.truth is True,
                    "denied_from_afar": denied
                    and not has_denial(
                        claim.tokens[max(0, index - _NEAR_DENIAL) : index + _NEAR_DENIAL]
                    ),
                    "in_evidence": any(place.unit is unit for place in claim.evidence),
                    "rests_on_prose": bool(claim.candidates)
                    and not claim.candidates[0].unit.siblings,
                    "one_of_many": len({u.truth for u in units}) > 1,
                }
                place = SourcePlace(number, source, unit)
                marks, same_subject = claim.span(index, index), not features["other_key"]
                found[term] = Signal(
                    "field", features, "field", marks, place, same_subject=same_subject
                )
    yield from (signal for _, signal in sorted(found.items(), key=lambda item: item[0]) if signal)


def verdict_signal(question: Alignment, verdict: bool, marks: tuple[Span], alone: bool) -> Signal:
    """Checks a "yes" or "no" by reading the question as the claim."""
    asked = content(question.tokens)
    total = sum(asked.values()) or 1
    fits = {False: 0.0, True: 0.0}
    found: dict[bool, SourcePlace] = {}
    on_target = False
    denied = any(token.denies and token.weight for token in question.tokens)
    for clause in clauses_of(question.candidates[:LIKELIEST]):
        unit = clause.place.unit
        fit = sum(
            weight * (1 if term in clause.terms else _IN_OTHER_CLAUSE if term in unit.terms else 0)
            or weight * _supplied(unit.understood(term))
            for term, weight in asked.items()
        )
        # "Are fires prohibited?" is affirmed by a denial. "Isn't it free?" asks for the fact.
        affirms = clause.denied == denied
        if fit / total > fits[affirms]:
            fits[affirms], found[affirms] = fit / total, clause.place
            if clause.denied and not denied:
                last = question.context.lexicon.table.get("denies_last", False)
                on_target = any(term in asked for term in target_of(clause.tokens, last))
    sources, words = question.context.sources.values(), question.context.lexicon
    strangers = [
        token
        for token in question.tokens[1:]
        if token.weight * words.rarity(token.term) > TELLING
        and not token.value
        and not any(f" {token.term[:PREFIX]}" in source.vocabulary for source in sources)
    ]
    margin = fits[not verdict] - fits[verdict]
    capped = max(min(margin, _CLEAR_MARGIN), -_CLEAR_MARGIN)
    values = (1, fits[not verdict], capped, fits[verdict], on_target, _unknown_share(question))
    features: Features = dict(zip(_YES if verdict else _NO, values, strict=True))
    features |= {
        "explained": not alone,
        "mirrored": alone
        and fits[not verdict] > _MIRRORING_FIT
        and margin > _CLEAR_MARGIN
        and total > 1,
        "yes_to_a_stranger": verdict and alone and bool(strangers),
        "yes_to_a_strange_name": verdict and alone and any(t.capital for t in strangers),
        "negative_question": has_denial(question.tokens),
    }
    alternative = found.get(not verdict) if margin > 0 else None
    return Signal(
        "verdict",
        features,
        "negation",
        marks,
        alternative,
        same_subject=fits[not verdict] > _QUOTABLE_FIT,
    )


def _supplied(closeness: float) -> float:
    """The name of a row or record is part of its fields; the sentence before only may be."""
    return 1 if closeness > CLOSE else _CARRIED_OVER * closeness


def _unknown_share(question: Alignment) -> float:
    """How much of the question is about things that no passage names."""
    words = question.context.lexicon
    asked = {t.term: t.weight * words.rarity(t.term) for t in question.tokens if not t.value}
    unknown = (w for term, w in asked.items() if not question.context.holds(term))
    return sum(unknown) / (sum(asked.values()) + _QUESTION_SMOOTHING)
