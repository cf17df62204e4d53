"""What the user's words, and a result that was replaced, can and cannot support."""

from __future__ import annotations

from collections.abc import Iterator

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.doubts import Doubt, Place
from rag_guard.scorers.quick.features import Features
from rag_guard.scorers.quick.matching import SMALL_NUMBER, mentions
from rag_guard.scorers.quick.setting import Setting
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


def setting_for(statement: Statement, setting: Setting) -> Setting:
    """A replaced result holds for a claim about the past."""
    if not setting.replaced:
        return setting
    words = setting.lexicon
    terms = {token.term for token in statement.tokens} | words.terms(statement.lead).keys()
    return setting if terms.isdisjoint(words.group("past")) else setting.admitting(setting.replaced)


def stale_doubt(claim: Alignment, index: int, kind: str, rival: Place | None) -> Doubt | None:
    """For a value that no source gives now, if a replaced result does."""
    said, setting = claim.value(index), claim.setting
    old = {value for source in setting.replaced.values() for value in source.values}
    if said.loose or mentions(setting.said_before, said) or not any(same(said, v) for v in old):
        return None
    now = (value for source in setting.sources.values() if source.about for value in source.values)
    features: Features = {
        "rival": rival is not None,
        "gives_update": any(v not in old and mentions(setting.spoken, v) for v in now),
        "small": said.kind == "number" and not said.unit.name and said.amounts[0] <= SMALL_NUMBER,
        "current_too": any(claim.tokens[at].value for at in claim.confirmed - {index}),
    }
    return Doubt("stale_value", features, kind, claim.span(index, index), rival, owned=True)


def promise_doubts(claim: Alignment, index: int) -> Iterator[Doubt]:
    """For an amount that only the user gave, where the claim grants it in the user's words."""
    token, words = claim.tokens[index], claim.setting.lexicon
    said = token.value
    if said is None or not (said.is_money or said.unit.name == "percent"):
        return
    if not _promises(claim, token.clause):
        return
    ours = _beside(claim.tokens, index)
    for typed in claim.setting.typed:
        for at, theirs in enumerate(typed):
            if theirs.value and same(said, theirs.value) and ours & _beside(typed, at):
                before = (t.term for t in typed[max(0, at - _BEFORE) : at])
                features: Features = {
                    "reported": float(not words.group("hearsay").isdisjoint(before))
                }
                yield Doubt("promise", features, "number", claim.span(index, index))
                return


def is_users_own(claim: Alignment) -> bool:
    """Whether it only says back what users told of their own case, or works with their figures."""
    setting, tokens = claim.setting, claim.tokens
    if any(_promises(claim, clause) for clause in {token.clause for token in tokens}):
        return False
    values = [at for at, token in enumerate(tokens) if token.value and not token.value.loose]
    if not claim.confirmed.issuperset(values):
        return False
    typed = {term for message in setting.typed for term in weighted(message)}
    if any(tokens[at].term not in typed for at in values):
        return True
    of_user = any(token.term in setting.lexicon.group("addressee") for token in tokens[:2])
    return of_user and weight_in(claim.terms, typed) >= _MOST * claim.weight


def _promises(claim: Alignment, clause: int) -> bool:
    words, tokens = claim.setting.lexicon, [t for t in claim.tokens if t.clause == clause]
    if any(t.denies or "conditions" in t.roles or t.term in words.group("hearsay") for t in tokens):
        return False
    return any(token.term in words.group("promises") for token in tokens)


def _beside(tokens: list[Token], index: int) -> set[str]:
    return {term for term, near in surroundings(tokens, index, index).items() if near > _NEAR}
