"""Finds the English words that say little: common ones, and those that answers often add."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from rag_guard.text.lexicon import lexicon
from training.datasets import Case

_SAMPLE = 1_500
_LEAST_SOURCES = 8
_RARE = 0.002
"""A word in a smaller share of the sources counts in full."""


def ordinary_words(cases: Iterable[Case]) -> str:
    """The text of `en-ordinary.txt`: on each line a weight and its terms. No label is read."""
    english = lexicon("en")
    given: dict[str, set[str]] = defaultdict(set)
    said: dict[str, set[str]] = defaultdict(set)
    added: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        exchange = case.exchange
        known = english.terms(" ".join((exchange.question, *exchange.passages))).keys()
        answer = english.terms(exchange.answer).keys()
        given[case.group].update(english.terms(" ".join(exchange.passages)[:_SAMPLE]))
        said[case.group].update(answer)
        added[case.group].update(answer - known)
    in_sources, in_answers, as_new = (
        Counter(term for terms in groups.values() for term in terms)
        for groups in (given, said, added)
    )
    usual = as_new.total() / in_answers.total()
    lines: dict[float, list[str]] = defaultdict(list)
    for term in sorted(in_sources | in_answers):
        count = in_sources[term] + in_answers[term]
        if count < _LEAST_SOURCES or not term.replace(" ", "").isalpha():
            continue
        rarity = min(math.log(count / (2 * len(given))) / math.log(_RARE), 1)
        newness = (as_new[term] + 4 * usual) / (in_answers[term] + 4)
        weight = round((0.4 + 0.6 * rarity) * min(1 - 0.9 * (newness - usual), 1), 1)
        if weight < 1:
            lines[weight].append(term.replace(" ", "_"))
    return "".join(
        f"{weight} {' '.join(terms[start : start + 10])}\n"
        for weight, terms in sorted(lines.items())
        for start in range(0, len(terms), 10)
    )
