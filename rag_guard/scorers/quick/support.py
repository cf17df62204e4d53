"""Whether the evidence says what a claim says, about the same subject and with its conditions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.conditions import keeps_conditions
from rag_guard.scorers.quick.denials import clauses_of, content, is_denied
from rag_guard.scorers.quick.doubts import Place
from rag_guard.scorers.quick.matching import with_rows
from rag_guard.text.tokens import Token

_SPARE = 0.4
"""The share of a clause that may be in other words, if those are ordinary ones."""
_ORDINARY = 0.96


def is_borne_out(claim: Alignment, *, turned: bool = False) -> bool:
    """Whether each clause is in one sentence or row. With `turned`, whether that denies it."""
    setting = claim.setting
    values = {at for at, token in enumerate(claim.tokens) if token.value and not token.value.loose}
    if claim.inferred or not values <= claim.confirmed:
        return False
    places = [*claim.placed.values(), *with_rows(claim.candidates)]
    places = [p for p in dict.fromkeys(places) if p.passage not in setting.pasted]
    parts = list(_parts(claim))
    return bool(parts) and all(
        any(_says(claim, part, place, turned) for place in places) for part in parts
    )


def _parts(claim: Alignment) -> Iterator[list[int]]:
    """The indexes of each clause. A label or a word or two goes with what follows."""
    run: list[int] = []
    tokens = claim.tokens
    for index, token in enumerate(tokens):
        starts = index and (token.clause != tokens[index - 1].clause or token.term == "link0/0")
        follows = starts and index > claim.statement.label and _size(tokens, run) > 1
        if follows and _size(tokens, range(index, len(tokens))) > 1:
            yield run
            run = []
        run.append(index)
    if _size(tokens, run):
        yield run


def _size(tokens: Sequence[Token], indexes: Sequence[int]) -> int:
    return sum(tokens[index].weight >= 0.5 for index in indexes)


def _says(claim: Alignment, part: list[int], place: Place, turned: bool) -> bool:
    unit, lexicon = place.unit, claim.setting.lexicon
    if unit.blank or unit.echo:
        return False
    words = []
    for index in part:
        token, given = claim.tokens[index], claim.placed.get(index)
        if given and not (given.unit is unit or given.unit in unit.siblings):
            if not unit.holds({token.term}) and not any(token.term in s for s in unit.subject):
                return False
        elif index not in claim.confirmed and token.weight >= 0.5 and not token.denies:
            words.append(token)
    terms = {token.term for token in words}
    held = unit.holds(terms) | {t for t in terms if unit.understood(t) or t in place.source.about}
    held |= terms & set().union(
        *unit.subject,
        *(cell.terms for cell in unit.siblings if cell.truth is None and not cell.blank),
    )
    spare = [token for token in words if token.term not in held]
    if any(t.sides or (t.capital and t is not claim.tokens[0]) for t in spare):
        return False
    # Of a record, "was delivered" states a field.
    written = (claim.setting.answer[token.start : token.end].lower() for token in spare)
    if unit.column and any(map(lexicon.is_participle, written)):
        return False
    if any(claim.replaces(token, place) for token in spare):
        return False
    rarities = [lexicon.rarity(token.term) for token in spare]
    size = _size(claim.tokens, part)
    # Where a word is a character or two, and has no capital, any of them may be a name.
    most = 0 if lexicon.table.get("unspaced") else _SPARE * size
    if max(rarities, default=0) > _ORDINARY or sum(rarities) > most:
        return False
    own = {claim.tokens[index].term for index in part} & unit.terms
    if not own and not any(claim.placed[i].unit is unit for i in part if i in claim.placed):
        return False
    tokens = [claim.tokens[index] for index in part]
    fitting = max(
        clauses_of([place]), key=lambda c: len(c.terms.keys() & content(tokens)), default=None
    )
    denied = is_denied(tokens) or any(token.denies for token in claim.lead_in)
    if fitting is None or (fitting.denied != denied) != turned:
        return False
    return keeps_conditions(claim, place)
