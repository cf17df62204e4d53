"""Whether the evidence says what a claim says, about the same subject and with its conditions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rag_guard.scorers.quick.alignment import NEARBY, Alignment
from rag_guard.scorers.quick.matching import with_rows
from rag_guard.scorers.quick.places import stretch, value_at
from rag_guard.scorers.quick.polarity import clauses_of, content, is_denied
from rag_guard.scorers.quick.signals import SourcePlace
from rag_guard.scorers.quick.wording import keeps_conditions
from rag_guard.scorers.text.passages import Unit
from rag_guard.scorers.text.tokens import (
    AND,
    MINOR,
    Token,
    firm_values,
    has_denial,
    telling,
)

_SPARE = 0.4
"""The share of a clause that may be in other words, if those are ordinary ones."""
_ORDINARY = 0.96
_FLAT_SUBJECT = 3
"""A field of a flat record has its record, its outer keys and its call as its subject."""


def is_borne_out(claim: Alignment, *, turned: bool = False) -> bool:
    """Whether each clause is in one sentence or row. With `turned`, whether that denies it."""
    values = {at for at, token in enumerate(claim.tokens) if token.value and not token.value.loose}
    if claim.inferred or not values <= claim.confirmed:
        return False
    if not all(_is_in_its_cell(claim, at, place) for at, place in claim.placed.items()):
        return False
    if any(_lacks_its_unit(claim, at, place) for at, place in claim.placed.items()):
        return False
    said = [token for token in claim.tokens if token.weight]
    is_code = bool(said) and all(t.value and t.value.kind == "code" for t in said)
    if is_code and claim.statement.form == "code":
        return True  # The sources spell each name in it.
    places = [*claim.placed.values(), *with_rows(claim.candidates)]
    places = [p for p in dict.fromkeys(places) if p.passage not in claim.context.pasted]
    parts = list(_parts(claim))
    return bool(parts) and all(
        not _qualifies(claim, part) and _is_said(claim, part, places, turned) for part in parts
    )


def _parts(claim: Alignment) -> Iterator[list[int]]:
    """The indexes of each clause. A label or a word or two goes with what follows."""
    run: list[int] = []
    tokens = claim.tokens
    for index, token in enumerate(tokens):
        starts = index and (token.clause != tokens[index - 1].clause or token.term == AND)
        follows = starts and index > claim.statement.label and _size(tokens, run) > 1
        if follows and _size(tokens, range(index, len(tokens))) > 1:
            yield run
            run = []
        run.append(index)
    if _size(tokens, run):
        yield run


def _size(tokens: Sequence[Token], indexes: Sequence[int]) -> int:
    return sum(tokens[index].weight >= MINOR for index in indexes)


def _is_said(claim: Alignment, part: list[int], places: list[SourcePlace], turned: bool) -> bool:
    terms = {claim.tokens[index].term for index in part}
    placed = {claim.placed[index].unit for index in claim.placed.keys() & part}
    sharing = (p for p in places if p.unit in placed or not p.unit.terms.isdisjoint(terms))
    return any(_says(claim, part, place, turned) for place in sharing)


def _says(claim: Alignment, part: list[int], place: SourcePlace, turned: bool) -> bool:
    unit, tokens = place.unit, [claim.tokens[index] for index in part]
    if unit.blank or unit.echo:
        return False
    words = []
    for index, token in zip(part, tokens, strict=True):
        given = claim.placed.get(index)
        if given and not (given.unit is unit or given.unit in unit.siblings):
            if not unit.holds({token.term}) and not any(token.term in s for s in unit.subject):
                return False
        elif index not in claim.confirmed and token.weight >= MINOR and not token.denies:
            words.append(token)
    held = _held({token.term for token in words}, place)
    spare = [token for token in words if token.term not in held]
    if spare and not _are_fillers(claim, spare, part, place):
        return False
    said = content(tokens)
    fitting = max(clauses_of([place]), key=lambda c: len(c.terms.keys() & said), default=None)
    denied = is_denied(tokens) or has_denial(claim.lead_in)
    if fitting is None or (fitting.denied != denied) != turned:
        return False
    return keeps_conditions(claim, place)


def _held(terms: set[str], place: SourcePlace) -> set[str]:
    """Those of `terms` that the unit has, with its row, its heading and the call it answers."""
    unit = place.unit
    if not unit.column:
        groups = (unit.terms, place.source.about, *(near for near, _ in unit.scope))
        return terms - terms.difference(*groups)
    cells = [unit, *(cell for cell in unit.siblings if cell.truth is None and not cell.blank)]
    # A record says "late delivery" as LATE_DELIVERY.
    codes = (t.value.key for cell in cells for t in cell.tokens if t.value and "_" in t.value.key)
    spelled = place.source.lexicon.terms(" ".join(codes).replace("_", " "))
    around = place.source.about.union(spelled, *unit.subject, *(cell.terms for cell in cells))
    return {term for term in terms if term in around or unit.understood(term)}


def _are_fillers(claim: Alignment, spare: list[Token], part: list[int], place: SourcePlace) -> bool:
    """Whether the words that the evidence lacks are few, ordinary, and change nothing."""
    lexicon = claim.context.lexicon
    rarities = [lexicon.rarity(token.term) for token in spare]
    # Where a word is a character or two, and has no capital, any of them may be a name.
    most = 0 if lexicon.table.get("unspaced") else _SPARE * _size(claim.tokens, part)
    if max(rarities) > _ORDINARY or sum(rarities) > most:
        return False
    for token in spare:
        written = claim.context.answer[token.start : token.end].lower()
        is_name = token.capital and token is not claim.tokens[0]
        # Of a record, "was delivered" states a field.
        is_state = place.unit.column and lexicon.is_participle(written)
        ranks = token.sides or written in lexicon.listed("superlatives")
        if is_name or is_state or ranks or _alters(claim, token, place):
            return False
    return True


def _alters(claim: Alignment, token: Token, place: SourcePlace) -> bool:
    """Even an ordinary word matters in another's place, beside a value or if the source has it."""
    words = [t for t in claim.tokens if t.weight]
    at = next(i for i, word in enumerate(words) if word is token)
    pointed = token.term in place.source.holding or any(t.value for t in words[at - 1 : at])
    return claim.replaces(token, place, 0) if pointed else claim.replaces(token, place)


def _qualifies(claim: Alignment, part: list[int]) -> bool:
    """Whether a value has "per seat" or "business" with it, which its sentence or cell lacks."""
    answer, words = claim.context.answer, claim.context.lexicon
    for index in claim.placed.keys() & part:
        token, given = claim.tokens[index], claim.placed[index].unit
        texts = (
            answer[token.start : token.end],
            claim.placed[index].source.text[given.start : given.end],
        )
        ours, theirs = (any(w in text.lower() for w in words.listed("workdays")) for text in texts)
        if ours and not theirs:
            return True
        per, what, *_ = [*claim.tokens[index + 1 : index + NEARBY], token, token]
        is_rate = "per" in per.roles and what.weight == 1 and not (what.sides or what.value)
        if is_rate and what.term not in given.terms:
            return True
    return False


def _lacks_its_unit(claim: Alignment, index: int, place: SourcePlace) -> bool:
    """Whether "15%" rests on a bare 15, in a passage that is not about the question."""
    said, unit = claim.value(index), place.unit
    if place.passage not in claim.context.aside or unit.column:
        return False
    if not said.unit.dimension or value_at(place).unit.name:
        return False
    return all(value.unit.dimension != said.unit.dimension for value in firm_values(unit.tokens))


def _is_in_its_cell(claim: Alignment, index: int, place: SourcePlace) -> bool:
    """Whether the claim names neither another row nor another field than the value's."""
    unit = place.unit
    if not unit.column:
        return True
    beside = telling(stretch(claim.tokens, index, index))
    own, *others = (
        set(cell.key_terms)
        for cell in (unit, *(cell for cell in unit.siblings if _is_alike(cell, unit)))
    )
    if not beside & own and any(beside & key for key in others):
        return False
    # A field under "tomorrow" says nothing of today.
    outer = unit.subject[1] if len(unit.subject) > _FLAT_SUBJECT else set()
    is_said = not outer or not outer.isdisjoint(claim.terms.keys() | claim.understood.keys())
    column = place.source.columns[unit.column]
    return is_said or all(cell.subject[1] == outer for cell in column)


def _is_alike(cell: Unit, unit: Unit) -> bool:
    """Whether it is another cell with a value of the same kind."""
    ours, theirs = ({t.value.kind for t in each.tokens if t.value} for each in (unit, cell))
    return cell is not unit and bool(ours & theirs)
