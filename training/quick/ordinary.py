"""Finds the English words that say little: common ones, and those that good answers often add."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from rag_guard.scorers.text.lexicon import lexicon
from training.datasets import Case

_SAMPLE = 1_500
_LEAST_SOURCES = 8
_RARE = 0.002
"""A word in a smaller share of the sources counts in full."""
_KNOWN = 0.95
"""The weight of a rare word that is written in lower case, and so is no name."""
_LEAST_KNOWN = 2
_NAME = 0.1
"""A word that a smaller share of its sources write in lower case is a name."""
_LINE = 40


def ordinary_words(cases: Iterable[Case]) -> str:
    """The text of `en-ordinary.txt`: on each line a weight and its terms."""
    english = lexicon("en")
    given, said, added, plain = (defaultdict[str, set[str]](set) for _ in range(4))
    read: dict[tuple[str, ...], set[str]] = {}
    for case in cases:
        exchange = case.exchange
        if exchange.passages not in read:
            text = " ".join(exchange.passages)
            read[exchange.passages] = set(english.terms(text))
            given[case.group].update(english.terms(text[:_SAMPLE]))
            plain[case.group].update(english.terms(" ".join(re.findall(r" ([a-z]+)\b", text))))
        known = read[exchange.passages] | english.terms(exchange.question).keys()
        answer = english.terms(exchange.answer).keys()
        faulty = english.terms(" ".join(exchange.answer[start:end] for start, end in case.spans))
        said[case.group].update(answer)
        added[case.group].update(answer - known - faulty.keys())
    in_sources, in_answers, as_new, in_lower_case = (
        Counter(term for terms in groups.values() for term in terms)
        for groups in (given, said, added, plain)
    )
    usual = as_new.total() / in_answers.total()
    lines: dict[float, list[str]] = defaultdict(list)
    for term in sorted(in_sources | in_answers | in_lower_case):
        count, weight = in_sources[term] + in_answers[term], 1.0
        if count >= _LEAST_SOURCES:
            rarity = min(math.log(count / (2 * len(given))) / math.log(_RARE), 1)
            newness = (as_new[term] + 4 * usual) / (in_answers[term] + 4)
            weight = round((0.4 + 0.6 * rarity) * min(1 - 0.9 * (newness - usual), 1), 1)
        if in_lower_case[term] >= _LEAST_KNOWN:
            weight = min(weight, _KNOWN)
        is_name = in_lower_case[term] < _NAME * in_sources[term]
        if weight < 1 and not is_name and term.replace(" ", "").isalpha():
            lines[weight].append(term.replace(" ", "_"))
    return "".join(
        f"{weight} {' '.join(terms[start : start + _LINE])}\n"
        for weight, terms in sorted(lines.items())
        for start in range(0, len(terms), _LINE)
    )
