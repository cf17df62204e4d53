"""Telling a text's language, by its script and its function words."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

from rag_guard.scorers.text.decoding import Decoded
from rag_guard.scorers.text.lexicon import entries, languages, lexicon, lower, table
from rag_guard.scorers.text.non_claims import has_set_phrase

_SAMPLE = 400
_WORD = re.compile(r"[^\W\d_]+")
_WHOLE_WORD = re.compile(r"(?<![^\W_])[^\W\d_]++(?!\d)")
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
_LEAST_SHARE = 0.15
_FEW_WORDS = 10
_SAME_WORDS = 0.5
_ENGLISH_KEYS = 0.6
_TWINS = {"da", "no"}
"""Too alike for a few sentences to tell apart."""
_ONLY_ENGLISH = (" the ", " and ", " with ", " that ", " you")
_KEY = re.compile(r"""([^"'\n]{1,60})["'] ?:""")
_KEY_WORD = re.compile(r"[^\W\d_][^\W\d_A-Z]{2,}")
# Code, links, keys, abbreviations and quoted names are alike in every language.
_NO_PROSE = re.compile(
    r"""(?s:```(?!markdown|md|te?xt|\n).*?(?:```|\Z))|`[^`\n]{1,200}`|(?<=\w)\([^()\n]{0,80}\)"""
    r"""|["'](?:[\w -]{1,60}["'] ?:|(?:[A-ZÀ-Þ][a-zß-ž]+ ?){1,4}["'])"""
    r"|(?<![\w/.-])(?:https?://[!#-~]+|[A-Za-z\d]+(?:[_./][A-Za-z\d]+)+|[A-Z]{2}\b(?! [A-Z]{3}))"
)
_STRUCTURED = re.compile(r"""[`{]|\(['"]|[a-z]\(|[,|] ?[A-Z]{2}\b""")
_LOWER_CASE_WORD = re.compile(r"(?<!\w)[^\W\d_A-Z]{4,}")


KnownLanguages = dict[str, tuple[str, str | None]]
"""The passages that an earlier answer had: each as it reads, and its own language."""


class Languages(NamedTuple):
    """The languages in which an answer and its passages are read. `None` is an unknown one."""

    answer: str | None
    passages: tuple[str | None, ...]


def detect_language(text: str, expected: str | None = None) -> str | None:
    """The ISO 639-1 code of the language, or `expected` where the text does not show another.

    A script other than Latin stands for its most widely used language.
    """
    sample = lower(text[:_SAMPLE])
    if not sample.isascii() and (language := _by_script(sample)):
        # Japanese may be written in Chinese characters alone for a few words.
        return "ja" if (language, expected) == ("zh", "ja") and len(sample) < 20 else language
    if sample.isascii() and sum(map(sample.count, _ONLY_ENGLISH)) > 3:
        return "en"
    words = _WHOLE_WORD.findall(sample)
    index = _function_words()
    found = {word: index[word] for word in words if word in index}
    if not sample.isascii():
        letters = _letters()
        for word in words:
            if marked := [letters[letter] for letter in word if letter in letters]:
                found.setdefault(word, (marked[0],))
    votes = Counter(chain.from_iterable(found.values()))
    if not votes:
        return expected
    best, count = max(votes.items(), key=lambda vote: (vote[1], vote[0] == "en", vote[0]))
    share = sum([best in found[word] for word in words if word in found]) / len(words)
    if share < _LEAST_SHARE or (count < 3 and len(words) >= _FEW_WORDS):
        return expected
    if expected is None:
        return best if best == "en" or count > max(votes["en"], 1) else None
    return best if count - votes[expected or ""] >= 2 else expected


def languages_of(
    answer: str, question: str, passages: Sequence[str], known: KnownLanguages | None = None
) -> Languages:
    """Passages get another language than the answer only where both clearly differ."""
    known = {} if known is None else known
    for passage in passages:
        if passage not in known:
            known[passage] = (text := Decoded(passage).text), language_of_passage(text)
    found = [known[passage][1] for passage in passages]
    passages, answer = [known[passage][0] for passage in passages], _prose(answer)
    if "zh" in found and _SCRIPTS["ja"].search(answer + question):
        # A Japanese table may hold no kana.
        pairs = zip(passages, found, strict=True)
        found = ["ja" if code == "zh" and _is_terse(text) else code for text, code in pairs]
    usual = Counter(found).most_common(1)[0][0] if found else "en"
    if len(set(found)) > 1 and _is_slight(answer):
        # Among mixed passages, a few words are in the language of the one that holds them.
        words = [word for word in _WORD.findall(answer[:_SAMPLE]) if len(word) > 3]
        held = [sum(word in passage for word in words) for passage in passages]
        usual = found[held.index(max(held))] if max(held) > 1 else usual
    asked = detect_language(question, usual if _fits(question, usual) else None)
    if _is_slight(answer):
        asked = _of_set_phrase(question, asked) or asked
        expected = asked or (usual if _fits(answer, usual) else "en")
        if (phrase := _of_set_phrase(answer, expected)) not in (None, expected):
            return Languages(phrase, tuple(found))
        own = detect_language(answer, expected)
        if own and own != "en" and own not in found and _is_small_talk(answer, own):
            return Languages(own, tuple(found))
    else:
        own = detect_language(answer) or ("en" if _looks_english(answer) else None)
        if own is None and asked in found and _is_terse(answer) and _fits(answer, asked):
            own = asked
        if own is None and answer.isascii() and _is_terse(answer) and asked in (None, "en"):
            own = "en" if "en" in found else None
    if own is None and answer.isascii() and _is_slight(answer) and all(map(_is_slight, passages)):
        own = "en"
    alike = {own}
    for language in set(found) - alike:
        texts = [text for text, theirs in zip(passages, found, strict=True) if theirs == language]
        # Close languages share function words, and a terse text has too few to go by.
        near = own not in found and language and _could_be(answer, language, own)
        near = near or {own, language} == _TWINS
        if not language and asked == own and _LOWER_CASE_WORD.search(question):
            near = near or _shares_words(question, texts)
        if near or _shares_words(answer, texts) or (not language and all(map(_is_terse, texts))):
            alike.add(language)
    if own not in found and usual and usual in alike and (own not in _SCRIPTS or usual in _SCRIPTS):
        own = usual
    return Languages(own, tuple(own if theirs in alike else theirs for theirs in found))


def _could_be(text: str, language: str, found: str | None) -> bool:
    if found is not None:
        return detect_language(text, language) == language
    words, index = _WORD.findall(lower(text[:_SAMPLE])), _function_words()
    return sum(language in index.get(word, ()) for word in words) >= _LEAST_SHARE / 2 * len(words)


def _is_small_talk(text: str, language: str) -> bool:
    """Small talk shows its language by its phrases, where it has too few function words."""
    sentences = re.split(r"[.!?] ", text[:_SAMPLE])
    return any(has_set_phrase(sentence, lexicon(language)) for sentence in sentences)


def _is_terse(text: str) -> bool:
    sample = text[:_SAMPLE]
    if _is_slight(text) or 3 * sample.count(",") > len(sample.split()):
        return True
    return len(re.findall(r"[:|=\n]|\d+", sample)) > len(sample) / 25


def _of_set_phrase(text: str, expected: str | None) -> str | None:
    """The language of a greeting or refusal that is too short to show it otherwise."""
    low = lower(text[:_SAMPLE])
    words = _WORD.findall(low)
    if expected and words[:1] and words[0] in lexicon(expected).listed("yes"):
        return expected
    fitting = [
        language
        for language in (_set_phrases().get(words[0], ()) if 0 < len(words) < 6 else ())
        if words[0] in entries(table(language)["courtesy"])
        or any(re.search(pattern, low) for pattern in table(language).get("denied_knowledge", ()))
    ]
    if expected in fitting:
        return expected
    # Neighbours share a greeting; the larger table reads more of what follows it.
    return max(fitting, key=lambda code: (code == "en", len(table(code))), default=None)


@cache
def _set_phrases() -> dict[str, list[str]]:
    index: dict[str, list[str]] = {}
    for language in languages():
        for word in entries(f"{table(language)['courtesy']} {table(language)['negation']}"):
            index.setdefault(word, []).append(language)
    return index


def language_of_passage(text: str) -> str | None:
    return detect_language(_prose(text)) or ("en" if _looks_english(text) else None)


def _prose(text: str) -> str:
    """What shows the language of a text, which in a record or in code is a small part."""
    if not _STRUCTURED.search(text, 0, _SAMPLE):
        return text
    return re.sub(r"[ {}\[\]]{2,}", " ", _NO_PROSE.sub(" ", text[: 3 * _SAMPLE]))


def _fits(text: str, language: str | None) -> bool:
    """Whether text in the Latin script could be in `language`."""
    return language not in _SCRIPTS or not re.search("[a-z]{2} [a-z]{2}", text[:_SAMPLE])


def _is_slight(text: str) -> bool:
    return len(_WORD.findall(text[:_SAMPLE])) < _FEW_WORDS


def _looks_english(text: str) -> bool:
    """For records and lists, which have no function words to go by."""
    sample = text[:_SAMPLE]
    words = [word for word in _WORD.findall(sample.lower()) if len(word) > 2]
    known, shared = lexicon("en").vocabulary, _function_words()
    english = sum(word in known and "en" in shared.get(word, ("en",)) for word in words)
    if sample.lstrip().startswith(("{", "[{", "[\n")):
        return _has_english_keys(sample)
    return sample.lstrip().startswith("```") or english > 0.08 * len(words)


def _has_english_keys(record: str) -> bool:
    english = lexicon("en")
    keys = set(_KEY_WORD.findall(" ".join(_KEY.findall(record))))
    known = (
        key in english.vocabulary or english.word(key).term in english.ordinary
        for key in map(str.lower, keys)
    )
    return sum(known) >= _ENGLISH_KEYS * len(keys)


def _shares_words(answer: str, passages: Sequence[str]) -> bool:
    """Names and values are the same in any language, so only words in lower case count."""
    words = set(_LOWER_CASE_WORD.findall(answer[:_SAMPLE]))
    if not words:
        return answer.isascii()
    text = " ".join(passages).lower()
    return sum(word in text for word in words) > _SAME_WORDS * len(words)


def _by_script(sample: str) -> str | None:
    counts = {language: len(script.findall(sample)) for language, script in _SCRIPTS.items()}
    if counts["ja"] * 10 > counts["zh"]:
        counts["ja"] += counts.pop("zh")
    best = max(counts, key=counts.__getitem__)
    latin = sum("a" <= character <= "z" for character in sample)
    if counts[best] * (6 if best in _DENSE else 2) <= latin:
        return None
    return "uk" if best == "ru" and re.search("[іїєґ]", sample) else best


@cache
def _letters() -> dict[str, str]:
    """The letters that mark a word as one language's."""
    return {letter: code for code in languages() for letter in table(code).get("letters", "")}


@cache
def _function_words() -> dict[str, tuple[str, ...]]:
    index: dict[str, tuple[str, ...]] = {}
    for language in languages():
        known = table(language)
        lists = [known.get(name, "") for name in ("stop", "negation", "elisions", "contrast")]
        lists += [
            line for name in ("link", "duty") for line in known.get("scales", {}).get(name, ())
        ]
        lists += [known["units"][unit] for unit in ("hour", "day", "week", "month", "year")]
        for word in set(entries(" ".join(lists))):
            index[word] = (*index.get(word, ()), language)
    return index
