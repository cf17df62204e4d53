"""The chances that a sentence, or a clause of it, is small talk, a refusal or a statement.

They come from the logistic weights in `speech_act_weights/`, which `training/speech_acts` fits.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from itertools import pairwise, repeat
from operator import attrgetter
from typing import NamedTuple

from rag_guard.scorers.text.lexicon import UNSPACED, Lexicon, lower
from rag_guard.scorers.text.tokens import (
    Token,
    has_denial,
)

SCALE = 5
"""The files hold each weight as a whole number, this many times its size."""
BIAS = "#bias"

_WORD = re.compile(rf"[{UNSPACED}]|(?:[^\W_{UNSPACED}]|['\u064b-\u065f\u0900-\u0963])+")
_ASCII_WORD = re.compile(r"[a-z0-9']+")
_ROLES, _WEIGHT = attrgetter("roles"), attrgetter("weight")
_HANGUL = "\uac00"
_LONGEST_WORD = 24
_MOST_LOG_ODDS = 30
_REMEMBERED_WORDS = 10_000

_PAUSE = re.compile(r"[,，、،]|[;；؛:：—–]| - ")
_COMMAS = ",，、،"


class Chances(NamedTuple):
    """What is left of 1 is the chance of a statement."""

    small_talk: float = 0.0
    refusal: float = 0.0

    @property
    def non_claim(self) -> float:
        """The chance that nothing is stated."""
        return self.small_talk + self.refusal


def word_features(word: str, denies: bool) -> list[str]:
    """A word and its parts. They also count apart in a denial, where "sources" tells more."""
    marked = f"<{word[:_LONGEST_WORD]}>"
    if word[0].isdigit():
        return ["<0>"]
    sizes = (2, 3) if word >= _HANGUL else (4,)
    parts = [marked[at : at + size] for size in sizes for at in range(len(marked) - size + 1)]
    return [*dict.fromkeys([marked, *parts]), *([f"-{marked[:6]}"] if denies else [])]


def role_features(roles: frozenset[str], weight: float) -> list[str]:
    """What the language's table knows of a token."""
    return [f"#{role}" for role in sorted(roles)] or ["#content"] * (weight > 0.5)


def words_of(text: str) -> list[str]:
    """The words of a text in lower case; in a script without spaces, its characters."""
    return (_ASCII_WORD if text.isascii() else _WORD).findall(text)


def pairs(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Neighbours, with the start and the end. As features they are joined by "_"."""
    return pairwise(["^", *words, "$"])


def whole_features(text: str, tokens: Sequence[Token], denies: bool) -> list[str]:
    weight = min(int(sum(map(_WEIGHT, tokens))), 9)
    found = ["#denies" if denies else "#affirms", f"#weight{weight}"]
    return [*found, "#exclaims"] if text.endswith(("!", "！")) else found


def damping(words: Sequence[str]) -> float:
    """Keeps a long sentence from being sure through its length alone."""
    return float((len(words) + 2) ** -0.5)


class SpeechActClassifier:
    """One language's weights. Small talk and refusal are the two parts of a complex number."""

    def __init__(self, weights: Mapping[str, complex]) -> None:
        self._weight = {name: w for name, w in weights.items() if "_" not in name}.get
        self._of_pair = {
            tuple(name.split("_")): w for name, w in weights.items() if "_" in name
        }.get
        self._of_word = lru_cache(_REMEMBERED_WORDS)(self._weigh_word)
        self._of_roles = lru_cache(_REMEMBERED_WORDS)(self._weigh_roles)

    def chances(self, text: str, tokens: Sequence[Token]) -> Chances:
        """`text` is in lower case."""
        words, denies = words_of(text), has_denial(tokens)
        total = sum(map(self._of_word, words, repeat(denies)), 0j)
        total += sum(filter(None, map(self._of_pair, pairs(words))))
        total += sum(map(self._of_roles, map(_ROLES, tokens), map(_WEIGHT, tokens)))
        total += sum(map(self._weight, whole_features(text, tokens, denies), repeat(0j)))
        total = total * damping(words) + self._weight(BIAS, 0j)
        small_talk = math.exp(min(total.real / SCALE, _MOST_LOG_ODDS))
        refusal = math.exp(min(total.imag / SCALE, _MOST_LOG_ODDS))
        return Chances(
            small_talk / (1 + small_talk + refusal), refusal / (1 + small_talk + refusal)
        )

    def _weigh_word(self, word: str, denies: bool) -> complex:
        return sum(map(self._weight, word_features(word, denies), repeat(0j)), 0j)

    def _weigh_roles(self, roles: frozenset[str], weight: float) -> complex:
        return sum(map(self._weight, role_features(roles, weight), repeat(0j)), 0j)


@cache
def classifier(language: str | None) -> SpeechActClassifier | None:
    """The weights of a language, if it has any."""
    path = files(__package__) / "speech_act_weights" / f"{language}.txt"
    if not path.is_file():
        return None
    weights: dict[str, complex] = {}
    for entry in path.read_text("utf-8").split():
        small_talk, refusal, *features = entry.split(",")
        weights |= dict.fromkeys(features, complex(int(small_talk), int(refusal)))
    return SpeechActClassifier(weights)


class Segment(NamedTuple):
    """A stretch of a sentence, with its text in lower case."""

    tokens: list[Token]
    text: str
    fresh: bool
    """Whether it starts a new clause, as after "but" or a semicolon."""
    chances: Chances | None
    """`None` in a language without weights."""

    def below(self, chance: float) -> bool:
        """Whether `non_claim` is known to be less than `chance`."""
        return self.chances is not None and self.chances.non_claim < chance

    @property
    def non_claim(self) -> float:
        """The chance that it states nothing; 0 in a language without weights."""
        return self.chances.non_claim if self.chances else 0.0


class Sentence:
    """A sentence, which has at least one token, and its stretches."""

    def __init__(self, text: str, tokens: list[Token], offset: int, lexicon: Lexicon) -> None:
        self.low, self.offset, self._classifier = lower(text), offset, classifier(lexicon.language)
        self._concessive = _concessive_endings(lexicon)
        self._known: dict[tuple[int, int], Segment] = {}
        self.whole = self._weighed(tokens, self.low.strip(), True)

    def segments(self) -> list[Segment]:
        low, tokens, offset = self.low, self.whole.tokens, self.offset
        starts: list[tuple[int, bool]] = [(0, True)]
        for index in range(1, len(tokens)):
            before, token = tokens[index - 1], tokens[index]
            pause = _PAUSE.search(low, before.end - offset, token.start - offset)
            turns = "contrast" in token.roles or (
                before.end < token.start and low.endswith(self._concessive, 0, before.end - offset)
            )
            if turns or pause:
                fresh = turns or (pause is not None and pause[0] not in _COMMAS)
                # "Although it is not stated, the fee is low."
                conceded = "contrast" in tokens[starts[-1][0]].roles or "breaks" in tokens[0].roles
                starts.append((index, fresh or conceded))
        spans = pairwise([*starts, (len(tokens), True)])
        return [self.segment(tokens[first:last], fresh) for (first, fresh), (last, _) in spans]

    def segment(self, tokens: list[Token], fresh: bool = True) -> Segment:
        text = self.low[tokens[0].start - self.offset : tokens[-1].end - self.offset]
        if len(tokens) == len(self.whole.tokens):
            return self.whole._replace(text=text)
        span = tokens[0].start, tokens[-1].end
        if span not in self._known:
            self._known[span] = self._weighed(tokens, text, fresh)
        return self._known[span]

    def joined(self, segments: list[Segment]) -> Segment:
        if len(segments) == 1:
            return segments[0]
        return self.segment([token for segment in segments for token in segment.tokens])

    def _weighed(self, tokens: list[Token], text: str, fresh: bool) -> Segment:
        chances = self._classifier.chances(text, tokens) if self._classifier else None
        return Segment(tokens, text, fresh, chances)


def as_clauses(segments: list[Segment]) -> list[list[Segment]]:
    """The segments, in runs that only commas part."""
    clauses: list[list[Segment]] = []
    for segment in segments:
        if segment.fresh:
            clauses.append([])
        clauses[-1].append(segment)
    return clauses


@cache
def _concessive_endings(lexicon: Lexicon) -> tuple[str, ...]:
    return tuple(lexicon.listed("concessive_endings"))
