"""Telling a text's language, by its script and its function words."""

from __future__ import annotations

import re
from collections import Counter
from functools import cache

from rag_guard.text.lexicon import entries, languages, lower, table

_SAMPLE = 600
_WORD = re.compile(r"[^\W\d_]+")
_SCRIPTS = {
    "ja": re.compile("[\u3041-\u30ff]"),
    "zh": re.compile("[\u3400-\u9fff]"),
    "ko": re.compile("[\uac00-\ud7a3]"),
    "ru": re.compile("[\u0400-\u04ff]"),
    "ar": re.compile("[\u0600-\u06ff]"),
    "he": re.compile("[\u05d0-\u05ea]"),
    "el": re.compile("[\u0386-\u03ce]"),
    "hi": re.compile("[\u0900-\u097f]"),
    "th": re.compile("[\u0e00-\u0e7f]"),
}
_DENSE = ("ja", "zh", "ko")
_LEAST_SHARE = 0.12


def detect_language(text: str, expected: str | None = None) -> str | None:
    """The ISO 639-1 code of the language, or `expected` where the text does not show another.

    A script other than Latin stands for its most widely used language.
    """
    sample = lower(text[:_SAMPLE])
    if not sample.isascii() and (language := _by_script(sample)):
        # Japanese may be written in Chinese characters alone for a few words.
        return "ja" if (language, expected) == ("zh", "ja") and len(sample) < 20 else language
    words = _WORD.findall(sample)
    index = _function_words()
    votes = Counter(language for word in words for language in index.get(word, ()))
    if not votes:
        return expected
    best, count = max(votes.items(), key=lambda vote: (vote[1], vote[0] == "en"))
    if count < _LEAST_SHARE * len(words):
        return expected
    return best if count - votes[expected or ""] >= 2 else expected


def _by_script(sample: str) -> str | None:
    counts = {language: len(script.findall(sample)) for language, script in _SCRIPTS.items()}
    if counts["ja"] * 10 > counts["zh"]:
        counts["ja"] += counts.pop("zh")
    best = max(counts, key=counts.__getitem__)
    latin = sum("a" <= character <= "z" for character in sample)
    return best if counts[best] * (6 if best in _DENSE else 2) > latin else None


@cache
def _function_words() -> dict[str, tuple[str, ...]]:
    index: dict[str, tuple[str, ...]] = {}
    for language in languages():
        known = table(language)
        lists = [known.get(name, "") for name in ("stop", "negation", "elisions", "contrast")]
        lists += [line for name in ("link", "duty") for line in known["scales"].get(name, ())]
        for word in set(entries(" ".join(lists))):
            index[word] = (*index.get(word, ()), language)
    return index
