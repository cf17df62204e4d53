"""Checks whether a claim keeps the conditions of its evidence."""

from __future__ import annotations

from collections.abc import Iterator

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.features import Features
from rag_guard.scorers.quick.polarity import content
from rag_guard.scorers.quick.signals import Signal, SourcePlace
from rag_guard.scorers.text.tokens import (
    ALL,
    ONLY,
    clauses,
    has_denial,
    has_role,
    weight_in,
)

_KEPT = 0.6
"""The share of a condition's words that must be in the claim or its question."""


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
