"""What is known about a language's words, read on first use from `languages/*.toml`."""

from __future__ import annotations

import re
import tomllib
import unicodedata
from collections.abc import Iterable
from functools import cache, cached_property
from importlib.resources import files
from itertools import groupby
from typing import Any, NamedTuple

import Stemmer

from rag_guard._util.threads import Lock

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff"
"""The scripts that put no space between words, for use in a character class."""
_MARK = "[\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0981-\u0dff]"
_LETTER = rf"[^\W\d_{UNSPACED}]"
WORD_END = rf"(?:(?<=[{UNSPACED}\W])(?<!{_MARK})|(?!{_LETTER}|{_MARK}))"
"""Like `\\b`, but true anywhere in a script without spaces."""
LIGHT = 0.25
PAUSES = frozenset(",;:()—–|，；：（）،؛")
_CURRENCIES = "$€£¥￥₹₽₺₩%"
_PIECE = (
    rf"{_LETTER}+(?:{_MARK}+{_LETTER}*|'{_LETTER}+)*|\d+|[\u30a1-\u30fa\u30fc]+|[{UNSPACED}]"
    rf"|[{''.join(sorted(PAUSES))}{_CURRENCIES}]"
)
_PLAIN_WORD = r"[a-z]++(?![^\x00-&(-\x7f])"
"""A faster way to what `_PIECE` finds in most words."""
_NUMBER_SIGNS = ("no.", " no")
"""The pieces for "number". The stop or space that each takes in tells it from the denial."""
_ROLES = (
    *("negation", "breaks", "contrast", "conditions", "pronouns", "chat", "yes", "no"),
    *("about", "above", "below", "vague", "daily", "courtesy", "parts", "within", "polar"),
    *("concludes", "finite", "speaker", "conversation", "per", "recorded", "having"),
)
_STEMMED_ROLES = ("negative", "total", "light")
_WEIGHTLESS = {"negation", "breaks", "contrast", "conditions", "about"}
PERIODS = ("second", "minute", "hour", "day", "week", "month", "quarter", "year")
_REMEMBERED_WORDS = 20_000
_LONGEST_WORD = 60
_USUAL_RARITY = 0.85
_ACCENTS = re.compile("[\u0300-\u036f\u064b-\u065f]")
_IS_UNSPACED = re.compile(f"[{UNSPACED}]")
_PLAIN = str.maketrans(
    {"İ": "i", "’": "'", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "\u2011": "-", "ё": "е"}
    | {"٫": ".", "٬": ",", "\n": " ", "\u2212": "-", "\u2010": "-"}
    | {chr(zero + n): str(n) for zero in (0x660, 0x6F0, 0x966, 0xE50, 0xFF10) for n in range(10)}
)


class Word(NamedTuple):
    """A word as it is compared."""

    term: str
    """Shared by the forms and synonyms of the word."""
    weight: float
    """How much it says: 0 for a function word, 1 for an ordinary one."""
    roles: frozenset[str] = frozenset()
    """The lists of the language's table that hold it; "value" if it may start a value."""
    sides: tuple[tuple[str, int], ...] = ()
    """The scales that it lies on, such as before/after, with its side of each."""
    denies: bool = False


@cache
def table(name: str) -> dict[str, Any]:
    """The contents of one table of `languages/`, with its file of small talk if it has one."""
    folder = files(__package__) / "languages"
    phrases = folder / f"{name}-small-talk.toml"
    more = tomllib.loads(phrases.read_text("utf-8")) if phrases.is_file() else {}
    return tomllib.loads((folder / f"{name}.toml").read_text("utf-8")) | more


@cache
def languages() -> tuple[str, ...]:
    """The codes of the languages that have a table."""
    names = (path.name for path in (files(__package__) / "languages").iterdir())
    return tuple(sorted(name[:2] for name in names if re.fullmatch(r"\w\w\.toml", name)))


@cache
def common(name: str) -> frozenset[str]:
    """One of the lists that all languages share."""
    return frozenset(entries(table("common")[name]))


def entries(listed: str) -> list[str]:
    """The words and phrases of one of a table's lists."""
    return [entry.replace("_", " ") for entry in listed.split()]


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of `words`; it never matches if there are none."""
    ordered = sorted(set(words), key=lambda word: (word[0], -len(word), word))
    # Grouping by first letter makes a long list several times faster to try.
    branches = (
        f"{re.escape(first)}(?:{'|'.join(re.escape(word[1:]) for word in group)})"
        for first, group in groupby(ordered, key=lambda word: word[0])
    )
    return f"(?:{'|'.join(branches) or '(?!)'})"


def lower(text: str) -> str:
    """`text` in lower case with plain apostrophes, spaces and digits, at the same length."""
    return (text.replace("\n", " ") if text.isascii() else text.translate(_PLAIN)).lower()


class Lexicon:
    """The words of one language. Without a table, words are compared by their beginnings."""

    def __init__(self, language: str | None) -> None:
        self.language = language
        self.table = table(language) if language in languages() else {}
        self._lists: dict[str, list[str]] = {}
        algorithm = self.table.get("stemmer")
        self._stemmer = Stemmer.Stemmer(algorithm, 0) if algorithm else None
        self._stemmer_lock = Lock()
        self.negative_prefixes = tuple(self.listed("negative_prefixes"))
        self._elision = re.compile(rf"^{any_of(self.listed('elisions'))}'|'s$")
        self._denies = re.compile(self.table.get("negative_forms", "(?!)"))
        self._participle = re.compile(self.table.get("participles", "(?!)"))
        self._groups: dict[str, frozenset[str]] = {}
        self._stop = frozenset(self.listed("stop") + self.listed("idioms"))
        self._roles = {role: frozenset(self.listed(role)) for role in _ROLES}
        self._roles_of: dict[str, list[str]] = {}
        for role, words in self._roles.items():
            for word in words:
                self._roles_of.setdefault(word, []).append(role)
        self._stem_roles = {
            role: frozenset(map(self.stem, self.listed(role))) for role in _STEMMED_ROLES
        }
        groups = [entries(line) for line in self.table.get("synonyms", "").splitlines()]
        self._synonyms = {self.stem(word): self.stem(g[0]) for g in groups for word in g}
        self._stems: dict[str, list[str]] = {}
        for stem, term in self._synonyms.items():
            self._stems.setdefault(term, []).append(stem)
        self._sides: dict[str, list[tuple[str, int]]] = {}
        known = [word for group in groups for word in group] + self._read_scales()
        for name in (*_ROLES, *_STEMMED_ROLES, "stop", "idioms", "failure"):
            known += self.listed(name)

        self.months, self.weekdays = self._numbered("months", 1), self._numbered("weekdays", 0)
        self.ordinals = self._numbered("ordinals", 1)
        self.numerals: dict[str, float] = {
            **self._numbered("counting", 0),
            **{word: 10 * n for word, n in self._numbered("tens", 2).items()},
            **self.table.get("numbers", {}),
        }
        starters = [*self.months, *self.weekdays, *self.table.get("times", {})]
        starters += [*self.table.get("amounts", {}), *self.listed("leading"), *common("leading")]
        starters += [*self.listed("percent_before"), *self.ordinals, "q"]
        starters += self.table.get("before_hour", {})
        if self.table.get("unspaced"):
            starters += self.listed("morning") + self.listed("evening") + self.listed("night")
            known += starters
        self._starters = frozenset(starters) | {
            re.split("(?<=.)[ $-]", word)[0] for word in starters
        }
        # Where endings attach, "on Monday" is one word that starts with "Monday".
        long = (word for word in starters if len(word) > (4 if word.isascii() else 1))
        self._starts = tuple(long) if self.table.get("suffixing") else ()
        self._articles = frozenset(self.listed("articles"))
        numeral, link = any_of(self.numerals), any_of(self.listed("number_links"))
        self._numeral = re.compile(rf"{numeral}(?:{link}?{numeral}){{0,5}}")

        phrases = [word for word in known if len(re.findall(_PIECE, word)) > 1]
        self.pieces = re.compile(
            f"{self._number_sign()}|(?! )(?:{any_of(phrases)}{WORD_END}|{_PLAIN_WORD}|{_PIECE})"
        )
        """Finds the words, known phrases, digits and pauses of a text in lower case."""
        self.remembered: dict[str, Word] = {}
        """The words that were looked up lately."""
        self.vocabulary = frozenset(known)
        """The words and phrases that the table lists."""

    def listed(self, name: str) -> list[str]:
        """One list of the table; empty if the table lacks it."""
        if name not in self._lists:
            self._lists[name] = entries(self.table.get(name, ""))
        return self._lists[name]

    def word(self, text: str) -> Word:
        """The entry for a word or phrase in lower case."""
        word = self.remembered.get(text)
        if word is None:
            word = self._look_up(text[:_LONGEST_WORD])
            if not word.roles.isdisjoint(("negation", "negative")):
                word = word._replace(denies=True)
            if len(self.remembered) > _REMEMBERED_WORDS:
                self.remembered.clear()
            if len(text) <= _LONGEST_WORD:
                self.remembered[text] = word
        return word

    def terms(self, text: str) -> dict[str, float]:
        """The terms of `text` that say something, with their weights."""
        known = self.remembered.get
        words = [known(piece) or self.word(piece) for piece in self.pieces.findall(lower(text))]
        return {word[0]: word[1] for word in words if word[1]}

    def group(self, name: str) -> frozenset[str]:
        """The terms of one list of the table."""
        if name not in self._groups:
            self._groups[name] = frozenset(self.word(word).term for word in self.listed(name))
        return self._groups[name]

    def stems_of(self, term: str) -> list[str]:
        """The stems of the words that share `term`."""
        return self._stems.get(term, [term])

    def is_participle(self, word: str) -> bool:
        """Whether a word in lower case has the form of "cancelled" or "sent"."""
        return self._participle.fullmatch(word) is not None

    def rarity(self, term: str) -> float:
        """How much a term tells, up to 1: less if it is common, or answers often add it."""
        return self.ordinary.get(term, 1) if self.ordinary else _USUAL_RARITY

    @cached_property
    def ordinary(self) -> dict[str, float]:
        """The terms with a `rarity` under 1, if the language has a fitted list of them."""
        path = files(__package__) / "languages" / f"{self.language}-ordinary.txt"
        rows = map(entries, path.read_text("utf-8").splitlines()) if path.is_file() else ()
        return {term: float(weight) for weight, *terms in rows for term in terms}

    def stem(self, text: str) -> str:
        """`text` without its ending and accents."""
        if " " in text or _IS_UNSPACED.match(text):
            return text
        if self._stemmer:
            with self._stemmer_lock:
                text = self._stemmer.stemWord(text)
        text = text[: self.table.get("prefix", _LONGEST_WORD if self._stemmer else 5)]
        return text if text.isascii() else _ACCENTS.sub("", unicodedata.normalize("NFKD", text))

    def _number_sign(self) -> str:
        """A pattern for the "no" of "No. 12", "order no 12" and the key `claim_no`."""
        if "no" not in self._roles["negation"]:
            return "(?!)"
        numbered = "|".join(f"(?<={noun} no)" for noun in sorted(common("numbered")))
        # "No. 12 days is the limit" answers a question, unlike "No. 12 is free".
        opening = r"(?= ?\d++(?! ?%|[.,]\d|[ -](?!(?:is|was|has)\b)[a-z]))"
        return (
            rf"no\.(?:(?<=\w no\.)(?<! is no\.)(?=:? ?#?[a-z-]{{0,6}}\d|\*{{0,2}}:)|{opening})"
            rf"| no\b(?=[ *.]{{0,3}}(?:$|[:|#=]|is\b|[a-z-]{{0,6}}\d++(?!-[a-z])))(?:{numbered})"
        )

    def _look_up(self, text: str) -> Word:
        if text in _NUMBER_SIGNS:
            return Word(self.word("number").term, LIGHT)
        if text in PAUSES:
            return Word(text, 0, frozenset({"pause"}))
        if text.isdecimal() or text in _CURRENCIES:
            return Word(text.lstrip("0") or "0", 0.5 * text.isdecimal(), frozenset({"value"}))
        roles = set(self._roles_of.get(text, ()))
        is_stop = text in self._stop
        if "'" in text and not roles and not is_stop:
            bare = self._elision.sub("", text)
            if bare and bare != text:
                return self._look_up(bare)
        stem = self.stem(text)
        if not is_stop:
            roles |= {role for role, stems in self._stem_roles.items() if stem in stems}
            if self._denies.search(text):
                roles.add("negative")
        first = text.partition(" ")[0]
        counts = text in self._articles or (first != text and first in self._articles)
        starts = text in self._starters or text.startswith(self._starts)
        if counts or starts or self._numeral.fullmatch(text):
            roles.add("value")
        sides = tuple(self._sides.get(text if is_stop else stem, ()))
        term = self._synonyms.get(stem, stem)
        if grammatical := [side for side in sides if not side[0].startswith(("opposite", "price"))]:
            scale, side = grammatical[0]
            weight = 0 if scale.startswith(("link", "duty", "condition", "particle")) else 2 * LIGHT
            return Word(f"{scale}/{side}", weight, frozenset(roles), sides)
        if is_stop or roles & _WEIGHTLESS:
            return Word(term, 0, frozenset(roles), sides)
        weight = LIGHT if "light" in roles else self._weight(text)
        return Word(term, weight, frozenset(roles), sides)

    def _weight(self, text: str) -> float:
        if len(text) == 1:
            is_kana = "\u3041" <= text <= "\u309f"
            return 0.6 if text >= "\u0e00" and not is_kana else 0
        return LIGHT if len(text) <= 3 and not self.table and text.isascii() else 1

    def _numbered(self, name: str, first: int) -> dict[str, int]:
        listed = enumerate(self.listed(name), first)
        return {word: number for number, forms in listed for word in forms.split("/")}

    def _read_scales(self) -> list[str]:
        scales = {
            f"{name}{number}": [entries(side) for side in line.split("|")]
            for name, lines in self.table.get("scales", {}).items()
            for number, line in enumerate(lines)
        }
        space = "" if self.table.get("unspaced") else " "
        scales["period"] = [
            entries(self.table.get("periods", {}).get(period, ""))
            + [
                f"{per}{space}{unit}"
                for per in self.listed("per")
                for unit in entries(self.table.get("units", {}).get(period, ""))
            ]
            for period in PERIODS
        ]
        for scale, sides in scales.items():
            for side, words in enumerate(sides):
                for key in {word if word in self._stop else self.stem(word) for word in words}:
                    self._sides.setdefault(key, []).append((scale, side))
        return [word for sides in scales.values() for words in sides for word in words]


@cache
def lexicon(language: str | None) -> Lexicon:
    """The lexicon of a language, built once."""
    return Lexicon(language)
