"""How far one text is about another, judged by their words."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise

from rag_guard.scorers.text.language import detect_language, languages_of
from rag_guard.scorers.text.lexicon import UNSPACED, Lexicon, lexicon, lower
from rag_guard.scorers.text.selection import WHOLE, Index, IndexedPassage
from rag_guard.scorers.text.tokens import tokenize

RELEVANT = 0.27
"""The `relevance` from which a passage counts as relevant; see `training/quick/relevance.py`."""

_UNSPACED_RUN = re.compile(f"[{UNSPACED}]{{2,}}")
_LONG_WORD = re.compile(r"[^\W\d_]{4,}")
_PART = 5
_LEAST_ASKED = 1.4
_LEAST_SAID = 2.5
_RECENT_TURNS = 4
_LONGEST = 4_000


def relevance(query: str, passage: str) -> float:
    """The share of the query's words that the passage holds, from 0 to 1.

    Rare words count more. It sees no meaning, so a passage in another language, or in wholly
    other words, scores low.
    """
    query = query[-_LONGEST:]
    words = lexicon(detect_language(passage) or detect_language(query, "en"))
    return _share(_topic(query, words), _Words(passage, words))


def off_topic(
    question: str, answer: str, passages: Sequence[str] = (), history: Sequence[str] = ()
) -> bool:
    """Whether neither the answer nor the passage behind it has a word of what was asked."""
    question, answer = question[-_LONGEST:], answer[:_LONGEST]
    if _repeats_a_word(question, answer):  # As nearly every answer does.
        return False
    words = lexicon(detect_language(answer) or detect_language(question, "en"))
    asked, said = _topic(question, words), _topic(answer, words)
    if sum(asked.values()) < _LEAST_ASKED or sum(said.values()) < _LEAST_SAID:
        return False
    answered = _Words(answer, words)
    for turn in history[-_RECENT_TURNS:]:
        asked |= _topic(turn[:_LONGEST], words)
    if _share(asked, answered):
        return False
    # "Can I bring my dog?" is well answered by "Pets stay outside", with no word in common.
    opening = tokenize(answer[:40], words)[:1] + tokenize(question[:40], words)[:1]
    if any(token.roles & {"yes", "no", "polar"} for token in opening):
        return False
    if sum(map(len, passages)) > WHOLE:
        index = Index({number: IndexedPassage(text) for number, text in enumerate(passages)})
        found = index.select(question, answer).sections.items()
        passages = [index.passages[number].excerpt(sections) for number, sections in found]
    languages = languages_of(answer, question, passages)
    if {detect_language(question, languages.answer), *languages.passages} != {languages.answer}:
        return False
    given = [_Words(passage, words) for passage in passages]
    held = [_share(said, passage) for passage in given]
    behind = (passage for passage, share in zip(given, held, strict=True) if share > max(held) / 2)
    return not any(_share(asked, passage) for passage in behind)


def _repeats_a_word(question: str, answer: str) -> bool:
    words, said = lexicon(detect_language(question, "en")), lower(answer)
    asked = (word for word in _LONG_WORD.findall(lower(question)) if f" {word}" in said)
    return any(words.word(word).weight == 1 for word in asked)


class _Words:
    def __init__(self, text: str, words: Lexicon) -> None:
        self.terms = words.terms(text)
        self.text = lower(text)
        self.beginnings = {term[:_PART] for term in self.terms}


def _topic(text: str, words: Lexicon) -> dict[str, float]:
    """The weight of each term; in a script without spaces, pairs of characters count too."""
    terms = words.terms(text)
    topic = {term: w * words.rarity(term) for term, w in terms.items() if w >= 0.5}
    for run in _UNSPACED_RUN.findall(text):
        pairs = [a + b for a, b in pairwise(run) if a in terms and b in terms]
        topic |= dict.fromkeys(pairs, 1) | {c: 0.15 for c in run if c in topic}
    return topic


def _share(topic: dict[str, float], given: _Words) -> float:
    held = 0.0
    for term, weight in topic.items():
        if term in given.terms or (len(term) == 2 and term > "\u0e00" and term in given.text):
            held += weight
        elif len(term) >= _PART and term[:_PART] in given.beginnings:
            held += 0.6 * weight
    return min(held / sum(topic.values()), 1) if held else 0.0
