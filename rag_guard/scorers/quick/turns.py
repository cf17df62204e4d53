"""Checks whether a claim turns its evidence round: a "not", an opposite, a wrong yes or no."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rag_guard.assessment import Span
from rag_guard.scorers.quick.alignment import Alignment, Slot
from rag_guard.scorers.quick.doubts import Doubt, Place
from rag_guard.text.tokens import Token, clauses, weighted

_ENDS_DENIAL = frozenset({"contrast", "breaks", "conditions"})
_REACH = 14
_LEAST_NEIGHBOURS = {"link": 1, "duty": 1, "particle": 2}
_LIMITS = ("bound", "extent", "order", "condition")


class _Clause(NamedTuple):
    place: Place
    tokens: list[Token]
    terms: dict[str, float]
    denied: bool


def turn_doubts(claim: Alignment) -> Iterator[Doubt]:
    yield from _negations(claim)
    yield from _opposites(claim)
    yield from _prefixed(claim)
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
        "negative_question": any(token.denies for token in question.tokens),
        "no_evidence": max(fits.values()) < 0.15,
    }
    return Doubt("verdict", features, "negation", marks, found.get(not verdict) if margin > 0 else None)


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
    return any("negation" in t.roles for t in denials) != any("negative" in t.roles for t in denials)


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
        # A clause that agrees counts only if it speaks of what is denied.
        point = set(target[:1]) & other.keys()
        agreeing = max((f for f, c in fits if c.denied == denied and point <= c.terms.keys()), default=0)
        if fit <= agreeing:
            continue
        denied_terms = _content(denying)
        features: dict[str, float] = {
            "fit": fit,
            "margin": min(fit - agreeing, 0.6),
            "added": denied,
            "flatly": denied and denied_terms.keys() <= other.keys(),
            "length": claim.length,
            "coverage": claim.share(clause.place),
            "target_shared": bool(target) and target[0] in other,
            "targets_shared": sum(term in other for term in target) / (len(target) or 1),
            "denial_covered": sum(w for t, w in denied_terms.items() if t in other)
            / (sum(denied_terms.values()) or 1),
            "denied_elsewhere": any(token.denies for token in elsewhere),
            "negative_word": any("negative" in token.roles for token in (*denying, *plain)),
            "restricted": any(t.term.startswith(_LIMITS) and t.term not in denied_terms for t in plain),
            "conditional": any("conditions" in token.roles for token in (*denying, *plain)),
            "other_words": min(sum(w for t, w in _content(plain).items() if t not in denied_terms), 4) / 4,
            "field": clause.place.unit.truth is not None,
        }
        marked = [token for token in tokens if token.denies] or tokens
        marks = (Span(marked[0].start, marked[-1].end),)
        yield Doubt("negation", features, "negation", marks, clause.place)


def _target(tokens: Sequence[Token], denies_last: bool) -> list[str]:
    """The words that a denial is about: the next few, or the last few before it."""
    at = next(index for index, token in enumerate(tokens) if token.denies)
    after = [t.term for t in tokens[at + 1 :] if t.weight >= 0.5 and not t.denies]
    before = [t.term for t in reversed(tokens[:at]) if t.weight >= 0.5]
    return ((before or after) if denies_last else (after or before))[:3]


def _opposites(claim: Alignment) -> Iterator[Doubt]:
    sided = [(index, token) for index, token in enumerate(claim.tokens) if token.sides]
    scales = {scale for _, token in sided for scale, _ in token.sides}
    given: dict[str, list[tuple[int, Place]]] = {}
    places = claim.candidates[:4]
    places += [p._replace(unit=unit) for p in places[:1] for unit in p.unit.siblings[:12]]
    for passage, source, unit, _, _ in dict.fromkeys(places) if sided else ():
        for index in unit.sided:
            for scale, side in unit.tokens[index].sides:
                if scale in scales:
                    given.setdefault(scale, []).append((side, Place(passage, source, unit, index, index)))
    for index, token in sided:
        for scale, side in token.sides:
            rivals = [place for other, place in given.get(scale, ()) if other != side]
            kind = scale.rstrip("0123456789")
            if least := _LEAST_NEIGHBOURS.get(kind):
                rivals = [p for p in rivals if _neighbours(claim.tokens, index, p) >= least]
            if not rivals or (token.weight and claim.is_copied(index, index)):
                continue
            slot = Slot(claim, index, index)
            rival_fit, rival = slot.best(rivals)
            alike = [place for other, place in given[scale] if other == side]
            fit, _ = slot.best(alike + list(_elsewhere(claim, token)))
            limited = _limited(claim.tokens, index) if scale.startswith("bound") else None
            on_value = [p for p in rivals if limited and _limited(p.unit.tokens, p.first) == limited]
            if on_value and not any(_limited(p.unit.tokens, p.first) == limited for p in alike):
                (rival_fit, rival), fit = slot.best(on_value), 0
            elif rival_fit <= max(fit, 0.2):
                continue
            assert rival is not None
            other = rival.unit.tokens[rival.first]
            features: dict[str, float] = {
                kind: 1,
                "rival_fit": min(rival_fit, 1),
                "margin": min(rival_fit - fit, 0.5),
                "anchors": sum(slot.anchors(rival)) / 6,
                "neighbours": _neighbours(claim.tokens, index, rival) / 2,
                "coverage": claim.share(rival),
                "denied": _is_denied_at(claim.tokens, index) != _is_denied_at(rival.unit.tokens, rival.first),
                "both_denied": _is_denied_at(claim.tokens, index) and kind == "link",
                "length": claim.length,
                "same_value": rival in on_value,
                "timing": kind == "bound" and any(t.term.startswith("order") for t in claim.tokens[index : index + 5]),
                "both_said": any(token.term == other.term for token in claim.tokens),
                "advice": kind == "duty" and 2 in (side, dict(other.sides)[scale]),
                "weakened": kind == "duty" and side > 0,
                "either_made_both": kind == "link" and side == 0,
            }
            yield Doubt("opposite", features, "condition", claim.span(index, index), rival)


def _prefixed(claim: Alignment) -> Iterator[Doubt]:
    """A word that its evidence has with or without a prefix such as "un"."""
    prefixes = claim.setting.lexicon.negative_prefixes
    for place in claim.candidates[:1] if claim.uncovered else ():
        theirs = place.unit.terms - claim.terms.keys()
        for term in sorted(claim.uncovered):
            for other in sorted(theirs) if term.startswith(prefixes) else [t for t in sorted(theirs) if t.startswith(prefixes)]:
                at = [i for i, token in enumerate(place.unit.tokens) if token.term == other]
                if at and any(_negates(term, other, p) or _negates(other, term, p) for p in prefixes):
                    index = next(i for i, token in enumerate(claim.tokens) if token.term == term)
                    if _is_denied_at(claim.tokens, index) == _is_denied_at(place.unit.tokens, at[0]):
                        rival = place._replace(first=at[0], last=at[0])
                        features = {"rival_fit": Slot(claim, index, index).fit(rival)}
                        yield Doubt("prefix", features, "negation", claim.span(index, index), rival)


def _negates(term: str, plain: str, prefix: str) -> bool:
    # "In" also starts many short words that deny nothing. A stem may have lost an "e".
    least = 5 if prefix[0] == "i" else 3
    return len(plain) >= least and term in (prefix + plain, prefix + plain.removesuffix("e"))


def _elsewhere(claim: Alignment, token: Token) -> Iterator[Place]:
    """The same word in the other likely units."""
    for place in claim.candidates[4:]:
        for index in place.unit.sided:
            if place.unit.tokens[index].term == token.term:
                yield place._replace(first=index, last=index)


def _limited(tokens: Sequence[Token], index: int) -> str | None:
    """The term of the value that a limit such as "at least" stands beside."""
    for at in (index + 1, index - 1, index + 2, index + 3, index - 2):
        if 0 <= at < len(tokens) and (value := tokens[at].value) and not value.loose:
            return tokens[at].term
    return None


def _neighbours(tokens: Sequence[Token], index: int, place: Place) -> int:
    """On how many sides the nearest word is the same."""
    pairs = zip(_beside(tokens, index), _beside(place.unit.tokens, place.first), strict=True)
    return sum(ours == theirs for ours, theirs in pairs if ours)


def _beside(tokens: Sequence[Token], index: int) -> tuple[str, str]:
    """The nearest word that says something, on each side."""
    before = (token.term for token in reversed(tokens[:index]) if token.weight)
    return next(before, ""), next((token.term for token in tokens[index + 1 :] if token.weight), "")


def _is_denied_at(tokens: Sequence[Token], index: int) -> bool:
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
            denied = _is_denied_at(claim.tokens, min(max(index, label), len(claim.tokens) - 1))
            units = [source.units[n] for n in source.flags[term]]
            unit = max(units, key=lambda u: sum(claim.terms.get(t, 0) + u.understood(t) for t in claim.terms if t in u.terms or u.understood(t)))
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
