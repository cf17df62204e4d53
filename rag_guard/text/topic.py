"""How far one text is about another, judged by their words."""

from __future__ import annotations

from collections.abc import Sequence

from rag_guard.text.language import detect_language
from rag_guard.text.lexicon import lexicon

RELEVANT = 0.3
"""The `relevance` from which a passage counts as relevant."""


def relevance(query: str, passage: str) -> float:
    """The share of the query's words that the passage holds, from 0 to 1."""
    words = lexicon(detect_language(passage, "en"))
    asked, given = words.terms(query), words.terms(passage)
    return sum(asked[term] for term in asked if term in given) / (sum(asked.values()) or 1)


def off_topic(
    question: str, answer: str, passages: Sequence[str] = (), history: Sequence[str] = ()
) -> bool:
    """Whether the answer is plainly about something other than the question."""
    words = lexicon(detect_language(answer, "en"))
    if len(words.terms(question)) < 3 or len(words.terms(answer)) < 6 or history:
        return False
    return not any(relevance(question, text) for text in (answer, *passages))
