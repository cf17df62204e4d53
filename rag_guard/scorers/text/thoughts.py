"""Cutting a sentence at its pauses and turns, and weighing each stretch as small talk."""

from __future__ import annotations

import re
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from rag_guard.scorers.text.lexicon import Lexicon, lower
from rag_guard.scorers.text.speech_acts import Chances, classifier
from rag_guard.scorers.text.tokens import Token

_PAUSE = re.compile(r"[,，、،]|[;；؛:：—–]| - ")
_COMMAS = ",，、،"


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
