"""What the user's words, and a result that was replaced, can and cannot support."""

from __future__ import annotations

from collections.abc import Iterator

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.context import ClaimContext
from rag_guard.scorers.quick.features import Features
from rag_guard.scorers.quick.matching import SMALL_NUMBER, mentions
from rag_guard.scorers.quick.signals import Signal, SourcePlace
from rag_guard.scorers.text.claims import Statement
from rag_guard.scorers.text.tokens import (
    Token,
    surroundings,
    weight_in,
    weighted,
)
from rag_guard.scorers.text.values import same

_NEAR = 0.75
_MOST = 0.7
_BEFORE = 8


def context_for(statement: Statement, context: ClaimContext) -> ClaimContext:
    """A replaced result holds for a claim about the past."""
    if not context.replaced:
        return context
    words = context.lexicon
    terms = {token.term for token in statement.tokens} | words.terms(statement.lead).keys()
    return context if terms.isdisjoint(words.group("past")) else context.admitting(context.replaced)


def stale_signal(
    claim: Alignment, index: int, kind: str, alternative: SourcePlace | None
) -> Signal | None:
    """For a value that no source gives now, if a replaced result does."""
    said, context = claim.value(index), claim.context
    old = {value for source in context.replaced.values() for value in source.values}
    if said.loose or mentions(context.said_before, said) or not any(same(said, v) for v in old):
        return None
    now = (value for source in context.sources.values() if source.about for value in source.values)
    features: Features = {
        "alternative": alternative is not None,
        "gives_update": any(v not in old and mentions(context.spoken, v) for v in now),
        "small": said.kind == "number" and not said.unit.name and said.amounts[0] <= SMALL_NUMBER,
        "current_too": any(claim.tokens[at].value for at in claim.confirmed - {index}),
    }
    return Signal(
        "stale_value", features, kind, claim.span(index, index), alternative, same_subject=True
    )


def promise_signals(claim: Alignment, index: int) -> Iterator[Signal]:
    """For an amount that only the user gave, where the claim grants it in the user's words."""
    token, words = claim.tokens[index], claim.context.lexicon
    said = token.value
    if said is None or not (said.is_money or said.unit.name == "percent"):
        return
    if not _promises(claim, token.clause):
        return
    ours = _beside(claim.tokens, index)
    for typed in claim.context.typed:
        for at, theirs in enumerate(typed):
            if theirs.value and same(said, theirs.value) and ours & _beside(typed, at):
                before = (t.term for t in typed[max(0, at - _BEFORE) : at])
                features: Features = {
                    "reported": float(not words.group("hearsay").isdisjoint(before))
                }
                yield Signal("promise", features, "number", claim.span(index, index))
                return


def is_users_own(claim: Alignment) -> bool:
    """Whether it only says back what users told of their own case, or works with their figures."""
    context, tokens = claim.context, claim.tokens
    if any(_promises(claim, clause) for clause in {token.clause for token in tokens}):
        return False
    values = [at for at, token in enumerate(tokens) if token.value and not token.value.loose]
    if not claim.confirmed.issuperset(values):
        return False
    typed = {term for message in context.typed for term in weighted(message)}
    if any(tokens[at].term not in typed for at in values):
        return True
    of_user = any(token.term in context.lexicon.group("addressee") for token in tokens[:2])
    return of_user and weight_in(claim.terms, typed) >= _MOST * claim.weight


def _promises(claim: Alignment, clause: int) -> bool:
    words, tokens = claim.context.lexicon, [t for t in claim.tokens if t.clause == clause]
    if any(t.denies or "conditions" in t.roles or t.term in words.group("hearsay") for t in tokens):
        return False
    return any(token.term in words.group("promises") for token in tokens)


def _beside(tokens: list[Token], index: int) -> set[str]:
    return {term for term, near in surroundings(tokens, index, index).items() if near > _NEAR}
