"""Finding the words and signs that give a state, as in "Auto-pay: Off" or "Wi-Fi ✓"."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rag_guard.scorers.text.lexicon import any_of, common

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
