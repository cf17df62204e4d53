"""Telling what a sentence asserts from its small talk and its refusals."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import NamedTuple

from rag_guard.text.lexicon import Lexicon, lower
from rag_guard.text.tokens import Token

_QUESTION = re.compile(r"[?？؟][\W_]{0,6}$")
_PAUSE = re.compile(r"[,，、،]|[;；؛:：—–]| - ")
_COMMAS = ",，、،"


class Said(NamedTuple):
    """What is left of a sentence to check."""

    parts: list[list[Token]]
    abstains: bool = False


class _Segment(NamedTuple):
    tokens: list[Token]
    text: str
    fresh: bool
    """Whether it starts a new thought, as after "but" or a semicolon."""


def asserted(
    text: str,
    tokens: list[Token],
    offset: int,
    lexicon: Lexicon,
    asked: Container[str],
    *,
    after_refusal: bool,
) -> Said:
    """The stretches of a sentence that state something. `asked` holds the question's terms."""
    low = lower(text).strip()
    is_question = bool(_QUESTION.search(low))
    abstains = _abstains(_Segment(tokens, low, True), lexicon)
    polite = any("courtesy" in token.roles for token in tokens) or bool(
        lexicon.pleasantry.search(low)
    )
    refers = (abstains or after_refusal) and (polite or lexicon.referral.search(low))
    if not (is_question or abstains or polite or refers):
        return Said([tokens] if tokens else [])

    segments = _segments(text, tokens, offset)
    # A refusal may run across its commas.
    everywhere = abstains and not any(_abstains(s, lexicon) for s in segments)
    parts: list[list[Token]] = []
    joins = False
    for thought in _thoughts(segments):
        refusal = everywhere or (abstains and any(_abstains(s, lexicon) for s in thought))
        asks = is_question and thought[-1] is segments[-1]
        advises = refers and any(_offers_more(segment, lexicon) for segment in thought)
        offers = False
        for segment in thought:
            new = [t for t in segment.tokens if _is_fact(t) and t.term not in asked]
            if refusal:
                idle = not new or _abstains(segment, lexicon)
            elif asks:
                idle = not new or segment is segments[-1]
            else:
                named = any(t.capital and t.weight > 0.5 for t in segment.tokens[1:])
                idle = not new and ((advises and not named) or _is_small_talk(segment, lexicon))
                # "Let me know if you need help with sizes, fits or colours."
                idle |= offers and not new and len(segment.tokens) < 5
                offers |= idle and any("conditions" in t.roles for t in segment.tokens[1:])
            # "Thanks, Maria!"
            idle |= (
                polite
                and len(thought) == 2
                and not parts
                and segment is thought[1]
                and _is_name(segment)
            )
            if not idle and joins:
                parts[-1] += segment.tokens
            elif not idle:
                parts.append(list(segment.tokens))
            joins = not idle
    if abstains or polite:
        parts = [part for part in parts if any(map(_says_something, part))]
    return Said(parts, abstains)


def _abstains(segment: _Segment, lexicon: Lexicon) -> bool:
    if lexicon.abstention.search(segment.text):
        return True
    denies = True in [token.denies for token in segment.tokens]
    return denies and lexicon.denied_knowledge.search(segment.text) is not None


def _offers_more(segment: _Segment, lexicon: Lexicon) -> bool:
    """Whether it sends the reader elsewhere, or offers other help, as is usual after a refusal."""
    roles = [token.roles for token in segment.tokens if token.weight]
    offers = any("courtesy" in r for r in roles) and 2 * sum(map(bool, roles)) >= len(roles)
    return offers or lexicon.referral.search(segment.text) is not None


def _is_name(segment: _Segment) -> bool:
    return len(segment.tokens) <= 2 and all(token.capital for token in segment.tokens)


def _is_fact(token: Token) -> bool:
    return token.value is not None and not token.value.loose


def _says_something(token: Token) -> bool:
    return (token.weight >= 0.5 and "chat" not in token.roles) or _is_verdict(token)


def _is_verdict(token: Token) -> bool:
    return "yes" in token.roles or "no" in token.roles


def _is_small_talk(segment: _Segment, lexicon: Lexicon) -> bool:
    if lexicon.pleasantry.search(segment.text):
        return True
    if not any("courtesy" in token.roles for token in segment.tokens):
        return False
    rest = [t for t in segment.tokens if t.roles.isdisjoint(("chat", "courtesy"))]
    # One other word may be a name, or what the thanks are for.
    return sum(token.weight for token in rest) <= 1.3


def _segments(text: str, tokens: list[Token], offset: int) -> list[_Segment]:
    starts: list[tuple[int, bool]] = [(0, True)]
    for index in range(1, len(tokens)):
        before, token = tokens[index - 1], tokens[index]
        pause = _PAUSE.search(text, before.end - offset, token.start - offset)
        if "contrast" in token.roles or pause:
            fresh = "contrast" in token.roles or (pause is not None and pause[0] not in _COMMAS)
            # "Although it is not stated, the fee is low."
            conceded = "contrast" in tokens[starts[-1][0]].roles or "breaks" in tokens[0].roles
            starts.append((index, fresh or conceded))
    groups = [
        (tokens[first:last], fresh)
        for (first, fresh), (last, _) in zip(starts, [*starts[1:], (None, True)], strict=True)
    ]
    return [
        _Segment(group, lower(text[group[0].start - offset : group[-1].end - offset]), fresh)
        for group, fresh in groups
        if group
    ]


def _thoughts(segments: list[_Segment]) -> list[list[_Segment]]:
    thoughts: list[list[_Segment]] = []
    for segment in segments:
        if segment.fresh:
            thoughts.append([])
        thoughts[-1].append(segment)
    return thoughts
