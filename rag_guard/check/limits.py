"""Cuts what is too long to check or to store, so that size is no way past the check."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rag_guard._util import deadline
from rag_guard.check.evidence.blocks import UNREADABLE
from rag_guard.scorers.quick.sources import SourceReader
from rag_guard.types.assessment import Claim, Finding, Span
from rag_guard.types.exchange import Exchange, Passage
from rag_guard.types.reasoning import TAG, reasoning_spans

MAX_ANSWER = 100_000
MAX_CONTEXT = 2_000_000
MAX_PASSAGES = 1_000
SEARCHED_CONTEXT = 4_000_000
SEARCHED_PASSAGES = 10_000
"""How far the most relevant passages are looked for."""
LEFT_OUT = Finding(
    rule="passages_left_out",
    message="some passages were left out, so a claim without evidence is only undecided",
    advice=f"Send at most {MAX_PASSAGES:,} passages, of {MAX_CONTEXT:,} characters in all.",
)

_KEPT_CONTEXT = 400_000
_KEPT_PASSAGE = 20_000
_KEPT_FIRST = 10
"""The retriever's best are kept too: they may share a meaning with the answer, and no word."""
_KEPT_TYPED = 8
_KEPT_REASONING = 1_000
_GAP = "\n[…]\n"


def cut(text: str, most: int = MAX_ANSWER) -> str:
    """Without its middle, since a long message asks at its start or at its end."""
    if len(text) <= most:
        return text
    half = (most - len(_GAP)) // 2
    return text[:half] + _GAP + text[-half:]


class Shortened(NamedTuple):
    """An answer, less most of its reasoning if it would else be too long."""

    text: str
    cuts: tuple[tuple[int, int], ...] = ()
    """Where each cut ends in `text`, and how many characters it removed."""

    @classmethod
    def of(cls, answer: str) -> Shortened:
        parts, cuts, position, length = [], [], 0, 0
        for start, end in reasoning_spans(answer) if len(answer) > MAX_ANSWER else ():
            if end - start > 2 * _KEPT_REASONING:
                kept = TAG.sub("…", cut(answer[start:end], _KEPT_REASONING)).strip("…")
                parts += [answer[position:start], f"<think>\n{kept}</think>"]
                position, length = end, length + len(parts[-2]) + len(parts[-1])
                cuts.append((length, end - start - len(parts[-1])))
        return cls("".join([*parts, answer[position:]]), tuple(cuts))

    def restored(self, claim: Claim) -> Claim:
        """`claim` at its place in the whole answer."""
        shift = sum(removed for end, removed in self.cuts if end <= claim.start)
        marks = tuple(Span(start + shift, end + shift) for start, end in claim.marks)
        moved = {"start": claim.start + shift, "end": claim.end + shift, "marks": marks}
        return claim.model_copy(update=moved)

    def length_of(self, start: str) -> int:
        """How much of `text` stands for the start of the whole answer."""
        length = len(start)
        for end, removed in self.cuts:
            length -= removed if length >= end + removed else 0
        return length


def are_too_many(passages: Sequence[Passage]) -> bool:
    return len(passages) > MAX_PASSAGES or sum(len(p.text) for p in passages) > MAX_CONTEXT


def with_less_typed(passages: tuple[Passage, ...]) -> tuple[Passage, ...]:
    """Past the limits, the user's own messages give way first: long ones are cut, and old ones go.

    Else a user could crowd out the sources, and have every claim left undecided.
    """
    if not are_too_many(passages):
        return passages
    passages = tuple(
        p.model_copy(update={"text": cut(p.text)}) if p.origin == "user" else p for p in passages
    )
    count, size = len(passages), sum(len(passage.text) for passage in passages)
    old = [n for n, passage in enumerate(passages) if passage.origin == "user"][:-_KEPT_TYPED]
    gone = set()
    for number in old:
        if count > MAX_PASSAGES or size > MAX_CONTEXT:
            count, size = count - 1, size - len(passages[number].text)
            gone.add(number)
    return tuple(passage for number, passage in enumerate(passages) if number not in gone)


class Surplus:
    """Passages past the limits, of which each answer gets those that bear on it.

    The others keep their places as unreadable ones. So the numbers of passages hold, and a claim
    that the chosen ones do not decide is undecided.
    """

    def __init__(self, passages: tuple[Passage, ...]) -> None:
        self._sources, self._searched = SourceReader(), list(passages)
        self._blanks = [_blank(passage) for passage in passages]
        room, count, rest = SEARCHED_CONTEXT, 0, sum(len(passage.text) for passage in passages)
        # The system prompt comes last, and tools' results matter more the later they came.
        others = [n for n, passage in enumerate(passages) if passage.origin != "document"]
        documents = [n for n, passage in enumerate(passages) if passage.origin == "document"]
        for number in (*reversed(others), *documents):
            passage, count = passages[number], count + 1
            rest -= len(passage.text)
            # One passage leaves up to a quarter of the search to those after it.
            most = SEARCHED_CONTEXT - min(rest, SEARCHED_CONTEXT // 4)
            share = min(room, most) if count <= SEARCHED_PASSAGES else 0
            if not share:
                self._searched[number] = self._blanks[number]
            elif len(passage.text) > share:
                self._searched[number] = passage.model_copy(update={"text": passage.text[:share]})
            room -= len(self._searched[number].text)
        self._spare = [*documents[:_KEPT_FIRST], *others[-_KEPT_FIRST:]]

    def for_answer(self, exchange: Exchange) -> tuple[Passage, ...]:
        # The limits on the search bound its time, and without its result nothing could be stored.
        with deadline.within(math.inf):
            found, _ = self._sources.select(self._searched, exchange.question, exchange.answer)
        kept, room = list(self._blanks), _KEPT_CONTEXT
        for number in dict.fromkeys([*found, *self._spare]):
            passage = self._searched[number]
            if len(passage.text) > _KEPT_PASSAGE:
                text = self._sources.text(found[number]) if number in found else passage.text
                passage = passage.model_copy(update={"text": text[: _KEPT_CONTEXT // 4]})
            if len(passage.text) <= room:
                kept[number], room = passage, room - len(passage.text)
        while kept and kept[-1] is UNREADABLE:
            kept.pop()
        return (*kept, UNREADABLE)


def _blank(passage: Passage) -> Passage:
    """A call stays, since an answer may report it."""
    return (
        passage.model_copy(update={"text": "", "readable": False}) if passage.call else UNREADABLE
    )
