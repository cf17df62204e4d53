"""Narrows what a claim with a value is read against, since any long text has most small numbers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rag_guard.scorers.quick.arithmetic import steps
from rag_guard.scorers.quick.context import ClaimContext
from rag_guard.scorers.quick.matching import mentions
from rag_guard.scorers.text.claims import Statement
from rag_guard.scorers.text.passages import ParsedSource
from rag_guard.scorers.text.tokens import Token, firm_values, has_role, telling
from rag_guard.scorers.text.values import IDENTIFIERS, Value, comparable, same

_CHUNK = 8
"""In a passage of more units, some share a word or a value with any claim."""
_SUBJECT = 2
"""How many words make a subject."""
_MOST_UNITS = 60
_OPERANDS = 4
_BEFORE = 12
_SHORT_QUESTION = 80
"""In more tokens, some value is an operand by chance."""


def without_unrelated(statement: Statement, context: ClaimContext) -> ClaimContext:
    """Without the passages that bear neither on the question nor on the claim."""
    values, words = firm_values(statement.tokens), _words(statement.tokens)
    # An identifier is nowhere by chance, and a total may draw on any passage.
    if not (context.aside and values and words) or has_role(statement.tokens, "total"):
        return context
    if any(value.kind in IDENTIFIERS for value in values):
        return context
    words |= {t for t, w in context.lexicon.terms(statement.lead).items() if w == 1}
    sources = {
        number: source
        for number, source in context.sources.items()
        if number not in context.aside
        or (number in context.on_topic and len(source.units) <= _CHUNK)
        or _bears_on(source, words, values, _words(context.question))
    }
    return context._replace(sources=sources)


def _bears_on(source: ParsedSource, words: set[str], values: list[Value], asked: set[str]) -> bool:
    held = words & source.holding.keys()
    units = (source.units[at] for term in held for at in source.holding[term][:_MOST_UNITS])
    if any(len(unit.holds(words)) >= min(_SUBJECT, len(words)) for unit in units):
        return True
    is_chunk, words = len(source.units) <= _CHUNK, words | asked
    for given, places in source.values.items():
        for said in (value for value in values if same(value, given)):
            is_alike = said.unit.dimension == given.unit.dimension
            if is_chunk and (is_alike or held):
                return True  # It may say the same in other words.
            for unit in (source.units[at] for at, _ in places[:_MOST_UNITS]):
                if unit.column or (is_alike and unit.holds(words)):
                    return True
    return False


def without_the_user(statement: Statement, context: ClaimContext) -> ClaimContext | None:
    """Without the user's figures, if the claim is a source's sentence with one value changed.

    Such a claim states the source's rule, and not the user's case.
    """
    tokens, own = statement.tokens, context.lexicon.group("addressee")
    if not (context.pasted or context.said_before or has_role(context.question, "total")):
        return None
    if statement.form != "sentence" or any(t.term in own or "total" in t.roles for t in tokens):
        return None
    change = next(_changes(tokens, context), None)
    if change is None:
        return None
    said, given = change
    if mentions([*context.applied, *context.noted], said):
        return None  # A call may have changed it.
    asked = [value for value in _asked(context) if not same(said, value)][:_OPERANDS]
    if steps(said, [given, *asked], (), "").route and not steps(said, asked, (), "").route:
        return None  # As with a price after the user's discount.
    if _is_stipulated(said, context):
        return None
    return context._replace(
        sources={n: source for n, source in context.sources.items() if n not in context.pasted},
        question=[t for t in context.question if not (t.value or t.sides or "total" in t.roles)],
        said_before=[token for token in context.said_before if not token.value],
    )


def may_be_as_asked(statement: Statement, context: ClaimContext) -> bool:
    """Whether the user may have asked for the claim's value, in a way that we cannot see.

    A count or a percentage may call for a longer calculation than we follow. A pasted document may
    be what the question is about, and a date is moved in many words.
    """
    if any(v.kind == "number" and v.unit.name in ("", "percent") for v in _asked(context)):
        return True
    pasted = context.pasted & context.sources.keys()
    has_cues = bool(context.lexicon.group("stipulates"))
    return any(
        any(value in context.sources[number].values for number in pasted)
        or (mentions(context.said_before, value) and not (has_cues and value.kind == "number"))
        for value in firm_values(statement.tokens)
        if not any(value in s.values for n, s in context.sources.items() if n not in pasted)
    )


def _asked(context: ClaimContext) -> list[Value]:
    return firm_values(context.question) if len(context.question) <= _SHORT_QUESTION else []


def _is_stipulated(said: Value, context: ClaimContext) -> bool:
    """As in "Assume a rate of 6%"."""
    cues = context.lexicon.group("stipulates")
    return any(
        token.term in cues
        for message in (context.question, *context.typed)
        for at, typed in enumerate(message)
        if typed.value and same(said, typed.value)
        for token in message[max(0, at - _BEFORE) : at]
    )


def _changes(tokens: Sequence[Token], context: ClaimContext) -> Iterator[tuple[Value, Value]]:
    """The claim's value and the source's, for each sentence that differs in nothing else."""
    ours, words = [token for token in tokens if token.weight], _words(tokens)
    if len(words) < _SUBJECT or not firm_values(ours):
        return
    for number, source in context.sources.items():
        if number in context.pasted:
            continue
        for at in min((source.holding.get(term, []) for term in sorted(words)), key=len):
            unit = source.units[at]
            theirs = [token for token in unit.tokens[unit.key :] if token.weight]
            pairs = zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
            match [(a.value, b.value) for a, b in pairs if a.term != b.term or a.value != b.value]:
                case [(Value() as said, Value() as given)]:
                    if comparable(said, given) and not same(said, given):
                        yield said, given


def _words(tokens: Sequence[Token]) -> set[str]:
    return telling(token for token in tokens if not token.value)
