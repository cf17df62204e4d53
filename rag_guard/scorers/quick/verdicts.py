"""Checks the "yes" or "no" that opens an answer."""

from __future__ import annotations

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.denials import clauses_of, content, target_of
from rag_guard.scorers.quick.doubts import Doubt, Place
from rag_guard.types.assessment import Span


def verdict_doubt(question: Alignment, verdict: bool, marks: tuple[Span], alone: bool) -> Doubt:
    """Checks a "yes" or "no" by reading the question as the claim."""
    asked = content(question.tokens)
    total = sum(asked.values()) or 1
    fits = {False: 0.0, True: 0.0}
    found: dict[bool, Place] = {}
    on_target = False
    denied = any(token.denies and token.weight for token in question.tokens)
    for clause in clauses_of(question.candidates[:4]):
        unit = clause.place.unit
        fit = sum(
            weight * (1 if term in clause.terms else 0.6 if term in unit.terms else 0)
            or weight * _supplied(unit.understood(term))
            for term, weight in asked.items()
        )
        # "Are fires prohibited?" is affirmed by a denial. "Isn't it free?" asks for the fact.
        affirms = clause.denied == denied
        if fit / total > fits[affirms]:
            fits[affirms], found[affirms] = fit / total, clause.place
            if clause.denied and not denied:
                last = question.setting.lexicon.table.get("denies_last", False)
                on_target = any(term in asked for term in target_of(clause.tokens, last))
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
        "mirrored": alone and fits[not verdict] > 0.75 and margin > 0.3 and total > 1,
        "yes_to_a_stranger": verdict and alone and bool(strangers),
        "yes_to_a_strange_name": verdict and alone and any(t.capital for t in strangers),
        "negative_question": any(token.denies for token in question.tokens),
    }
    rival = found.get(not verdict) if margin > 0 else None
    return Doubt("verdict", features, "negation", marks, rival, owned=fits[not verdict] > 0.6)


def _supplied(closeness: float) -> float:
    """The name of a row or record is part of its fields; the sentence before only may be."""
    return 1 if closeness > 0.65 else 0.4 * closeness


def _unknown_share(question: Alignment) -> float:
    """How much of the question is about things that no passage names."""
    words, sources = question.setting.lexicon, question.setting.sources.values()
    asked = {t.term: t.weight * words.rarity(t.term) for t in question.tokens if not t.value}
    unknown = (w for term, w in asked.items() if not any(term in s.holding for s in sources))
    return sum(unknown) / (sum(asked.values()) + 0.3)
