"""Reading a sentence as words, values and states ("Off", "✓"), each with its place and clause."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from operator import attrgetter

from msgspec import Struct

from rag_guard.scorers.text.dates import date_reader
from rag_guard.scorers.text.lexicon import Lexicon, any_of, common, lower
from rag_guard.scorers.text.quantities import quantity_reader
from rag_guard.scorers.text.values import Value, identifiers

_STATES = dict.fromkeys(common("on"), True) | dict.fromkeys(common("off"), False)
_SIGNS = "".join(state for state in _STATES if not state[0].isalpha())
_WORDS = any_of(state for state in _STATES if state[0].isalpha())
_ENDS = r"(?=[\ufe0f *_]{0,6}(?:$|[.,;!(|。，（]|and ))"
# Elsewhere "off" and "on" are parts of other phrases.
_STATE = re.compile(rf"(?<![^\W_])({_WORDS}){_ENDS}|([{_SIGNS}])")
_LEADS = re.compile(
    rf"(?:^|[:：=|–—]| -|\b{any_of(common('copulas'))} (?:\w+ly |now |still )?)\W*$"
)
_ENDING = re.compile(_ENDS)
_HINT = re.compile(r"o(?:ff|n)\b(?! [^a(| *])|[:：=]|abled|[^\x00-\x7f]| ist | is uit|^\W*\w+\W*$")
_BARE_NAME = re.compile(r"\W*(?:[\w'-]+ ){0,2}[\w'-]+[ *]*")
_DENIED_LABEL = re.compile(r":[ *_]{1,6}(no|not [a-z]+)[ *_.]{0,6}$")
_LOOK_BACK = 24

MINOR = 0.5
"""The weight of a word such as "before". Only a heavier one tells one subject from another."""
AND, AT_LEAST, AT_MOST, ALL, ONLY = "link0/0", "bound0/0", "bound0/1", "extent0/0", "extent0/1"
"""The terms of these words in every language: their scale in its table, and their side."""

_DENIES = attrgetter("denies")
_ROLES = attrgetter("roles")
_NONE: frozenset[str] = frozenset()
_STARTS_CLAUSE = frozenset({"breaks", "contrast", "conditions"})


def state(text: str) -> bool | None:
    """What a cell or a field says that holds only a state."""
    return _STATES.get(text.strip(" \ufe0f*_.").lower())


def states(text: str) -> Iterator[tuple[int, int, bool]]:
    """The states in a sentence in lower case, with their offsets."""
    if ":" in text and (denied := _DENIED_LABEL.search(text)):
        yield *denied.span(1), False
    for match in _STATE.finditer(text) if _HINT.search(text) else ():
        start, end = match.span()
        if match[1]:
            counts = _LEADS.search(text, max(0, start - _LOOK_BACK), start)
        else:
            # Before a whole statement, a sign is only its bullet.
            counts = _ENDING.match(text, end) or (
                None if start else _BARE_NAME.fullmatch(text, end)
            )
        if counts:
            yield start, end, _STATES[match[0]]


class Token(Struct, gc=False):
    """A word, a known phrase or a value.

    A check makes hundreds. If the garbage collector tracked them, it would soon stop the host.
    """

    term: str
    weight: float
    roles: frozenset[str]
    sides: tuple[tuple[str, int], ...]
    denies: bool
    """Whether it turns its clause round, as "not" and "excluded" do."""
    start: int
    end: int
    clause: int
    capital: bool = False
    value: Value | None = None


def tokenize(text: str, lexicon: Lexicon, offset: int = 0) -> list[Token]:
    """The tokens of `text`, which starts at `offset` of the text that it was cut from."""
    low, known, look_up = lower(text), lexicon.remembered.get, lexicon.word
    dates, quantities = date_reader(lexicon), quantity_reader(lexicon)
    pending = list(identifiers(text, quantities.units))[::-1]
    tokens: list[Token] = []
    clause = done = 0
    wide = not text.isascii()
    end, find = 0, low.find
    for piece in lexicon.pieces.findall(low):
        # Looking a piece up again is cheaper than a match object. No piece starts in a gap.
        start = find(piece, end)
        end = start + len(piece)
        if start < done:
            continue
        if pending and end > pending[-1][0]:
            start, done, value = pending.pop()
            start = max(start, tokens[-1].end - offset) if tokens else start
            if start < done:
                span = (offset + start, offset + done)
                tokens.append(Token(value.term, 1, _NONE, (), False, *span, clause, False, value))
            continue
        term, weight, roles, sides, denies = known(piece) or look_up(piece)
        capital = text[start].isupper() or (wide and _is_in_name(piece, offset + start, tokens))
        found = None
        if roles:
            if "pause" in roles:
                clause += 1
                continue
            if "value" in roles and (weight or not quantities.mere_article.match(low, start)):
                found = dates.read(low, start) or quantities.read(low, start)
            if not roles.isdisjoint(_STARTS_CLAUSE):
                clause += 1
            if capital and "light" in roles and tokens and tokens[-1].clause == clause:
                weight = 1  # The "Basic" plan.
        token = Token(
            term, weight, roles, sides, denies, offset + start, offset + end, clause, capital
        )
        if found:
            token.value, token.capital = found[0], False
            if not found[0].loose:
                token.term, token.weight, token.sides = found[0].term, 1, ()
                if start and text[start - 1] in "~≈" and not text[start - 2 : start - 1].isalnum():
                    token.roles = roles | {"roughly"}
                if tokens and not tokens[-1].sides:
                    _as_bound(tokens[-1])
            if not found[0].loose or found[1] > end:
                done, token.end = found[1], offset + found[1]
        tokens.append(token)
    for start, end, is_on in states(low):
        _mark_state(tokens, offset + start, offset + end, is_on)
    return tokens


def _mark_state(tokens: list[Token], start: int, end: int, is_on: bool) -> None:
    """Makes a denial of "Off" or "✗", and gives "On" or "✓" the role "affirms"."""
    own = [token for token in tokens if start <= token.start < end]
    if not own:
        at = sum(token.start < start for token in tokens)
        if tokens and not at and any(t.denies or "finite" in t.roles for t in tokens):
            return
        own = [Token("", 0, _NONE, (), False, start, end, tokens[at - 1].clause if at else 0)]
        tokens.insert(at, own[0])
    if is_on:
        own[0].roles |= {"affirms"}
    elif not any(token.denies for token in own):
        own[0].term, own[0].weight, own[0].sides, own[0].denies = "not", 0, (), True
        own[0].roles, own[0].capital = frozenset({"negation"}), False
    # It is said of its label, from which a colon or a dash has parted it.
    if label := [token.clause for token in tokens if token.start < start][-1:]:
        for token in own:
            token.clause = label[0]


def _is_in_name(piece: str, start: int, before: list[Token]) -> bool:
    """Japanese marks a name by katakana, which may run on in kanji, as others use capitals."""
    if piece < "\u4e00":
        return "\u30a1" <= piece[0] <= "\u30fa"
    last = before[-1] if before else None
    return bool(last and last.end == start and last.capital and last.term >= "\u30a1")


def _as_bound(token: Token) -> None:
    """Before a value, "over" and "under" are limits like "at least" and "at most"."""
    for side, role in enumerate(("above", "below")):
        if role in token.roles:
            token.term, token.sides = f"bound0/{side}", (("bound0", side),)


def hedge(tokens: Sequence[Token], index: int) -> str:
    """How the value at `index` is hedged: "about", "above", "below" or not at all."""
    if "roughly" in tokens[index].roles:
        return "about"
    for token in (*reversed(tokens[max(0, index - 2) : index]), *tokens[index + 1 : index + 2]):
        for role in ("about", "above", "below"):
            if role in token.roles and token.clause == tokens[index].clause:
                return role
    return ""


def period_of(tokens: Sequence[Token], index: int) -> int | None:
    """Which of `PERIODS` the value at `index` is a rate of, as in "20 calls a minute"."""
    for token in tokens[index + 1 : index + 4]:
        if (period := dict(token.sides).get("period")) is not None:
            return period
        if token.value or token.clause != tokens[index].clause:
            break
    return None


def has_denial(tokens: Iterable[Token]) -> bool:
    return any(map(_DENIES, tokens))


def has_role(tokens: Iterable[Token], role: str) -> bool:
    return role in chain.from_iterable(map(_ROLES, tokens))


def firm_values(tokens: Iterable[Token]) -> list[Value]:
    """The values that are surely meant as such, unlike "a day"."""
    return [token.value for token in tokens if token.value and not token.value.loose]


def weight_in(terms: Mapping[str, float], others: Container[str]) -> float:
    """The weight of those of `terms` that are among `others`."""
    return sum(weight for term, weight in terms.items() if term in others)


def weighted(tokens: Iterable[Token]) -> dict[str, float]:
    """The terms that say something, with their weights."""
    return {token.term: token.weight for token in tokens if token.weight}


def telling(tokens: Iterable[Token]) -> set[str]:
    """The terms that say enough to tell one subject from another."""
    return {token.term for token in tokens if token.weight > MINOR}


def surroundings(tokens: Sequence[Token], first: int, last: int) -> dict[str, float]:
    """The terms around `tokens[first : last + 1]`, each with its closeness from 0 to 1."""
    near: dict[str, float] = {}
    clause = tokens[first].clause
    for side in (tokens[max(0, first - 24) : first][::-1], tokens[last + 1 : last + 25]):
        closeness = 1.0
        for token in side:
            if token.weight:
                here = closeness if token.clause == clause else 0.6 * closeness
                if here > near.get(token.term, 0):
                    near[token.term] = here
                # Words beyond another value are more likely to be about that one.
                closeness *= 0.7 if token.value else 1 - 0.1 * token.weight
            elif token.term.startswith("link"):
                closeness *= 0.75
    return near


def names(tokens: Sequence[Token]) -> list[tuple[int, int]]:
    """The runs of capitalised words, as first and last index. A first word counts too."""
    runs: list[tuple[int, int]] = []
    for index, token in enumerate(tokens):
        if token.capital and token.weight > MINOR:
            joins = runs and runs[-1][1] == index - 1 and tokens[index - 1].clause == token.clause
            if joins and token.start - tokens[index - 1].end <= 1:
                runs[-1] = (runs[-1][0], index)
            else:
                runs.append((index, index))
    return runs


def clauses(tokens: Sequence[Token]) -> list[list[Token]]:
    """The tokens, clause by clause."""
    return [list(group) for _, group in groupby(tokens, key=attrgetter("clause"))]


def denial(start: int, end: int) -> Token:
    """A "not" that is meant and not written, as by a field that is false."""
    return Token("not", 0, frozenset({"negation"}), (), True, start, end, 0)
