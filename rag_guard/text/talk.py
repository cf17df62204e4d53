"""Telling what a sentence asserts from its small talk and its refusals."""

from __future__ import annotations

import re
from collections.abc import Container
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from rag_guard.text.lexicon import WORD_END, Lexicon, any_of, lower
from rag_guard.text.tokens import Token

_QUESTION = re.compile(r"[?？؟][\W_]{0,6}$")
_PAUSE = re.compile(r"[,，、،]|[;；؛:：—–]| - ")
_COMMAS = ",，、،"
_TALK = frozenset({"chat", "courtesy", "conversation"})
_CUES = frozenset({"courtesy", "speaker"})
_SHORT_ITEM = 5
_LONGEST_ADDRESS = 12
_LONGEST_SIGNATURE = 50


class _Phrases:
    """The patterns of a language's table; the English one says what each is for."""

    def __init__(self, lexicon: Lexicon) -> None:
        def either(name: str) -> str:
            return "|".join(lexicon.table.get(name, ["(?!)"]))

        self.abstention = re.compile(either("abstention"))
        self.denied_knowledge = re.compile(either("denied_knowledge"))
        self.pleasantry = re.compile(either("pleasantry"))
        self.referral = re.compile(either("referral"))
        self.resumes = re.compile(either("resumes"))
        fillers = rf"(?:{any_of(lexicon.listed('fillers'))} ?){{0,3}}"
        self.aside = re.compile(
            rf"(?:^|[,，、;；:：—–]| - )\W{{0,4}}{fillers}(?:{either('asides')})"
        )
        self.dependent = re.compile(any_of(lexicon.listed("dependent")) + WORD_END)
        self.interrogative = re.compile(rf"\W*{any_of(lexicon.listed('interrogatives'))}\b")
        self.concessive = tuple(lexicon.listed("concessive_endings"))
        self.honorifics = tuple(lexicon.listed("honorifics"))
        self.closings = frozenset(lexicon.listed("closings"))


_phrases = cache(_Phrases)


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
    low, phrases = lower(text), _phrases(lexicon)
    whole = _Segment(tokens, low.strip(), True)
    is_question = bool(_QUESTION.search(whole.text))
    abstains = _abstains(whole, phrases)
    cued = any(not _CUES.isdisjoint(token.roles) for token in tokens)
    polite = cued or _is_set_phrase(whole, phrases)
    refers = (abstains or after_refusal) and (polite or phrases.referral.search(whole.text))
    if not (is_question or abstains or polite or refers):
        return Said([tokens] if tokens else [])

    def states_value(segment: _Segment) -> bool:
        new = [t.value for t in segment.tokens if t.value and t.term not in asked]
        kinds = {value.kind for value in new if not value.loose}
        # In narration, code is the name of a tool, and a value by itself is "one minute".
        idiom = kinds == {"code"} or len(segment.tokens) == 1
        return bool(kinds) and not (idiom and phrases.aside.match(segment.text))

    segments = _segments(low, tokens, offset, phrases, resumes=polite and not abstains)
    # A refusal may run across its commas, and a question across its colon.
    everywhere = abstains and not any(_abstains(s, phrases) for s in segments)
    only_asks = is_question and phrases.interrogative.match(low)
    parts: list[list[Token]] = []
    joins = False
    for thought in _thoughts(segments):
        valued = [states_value(segment) for segment in thought]
        if everywhere or (abstains and any(_abstains(s, phrases) for s in thought)):
            idle = [not v or _abstains(s, phrases) for s, v in zip(thought, valued, strict=True)]
        elif only_asks or (is_question and thought[-1] is segments[-1]):
            idle = [not v or s is segments[-1] for s, v in zip(thought, valued, strict=True)]
        else:
            advises = bool(refers) and any(_offers_more(s, phrases) for s in thought)
            idle = _small_talk(thought, valued, lexicon, advises=advises)
        for segment, is_idle in zip(thought, idle, strict=True):
            if not is_idle and joins:
                parts[-1] += segment.tokens
            elif not is_idle:
                parts.append(list(segment.tokens))
            joins = not is_idle
    if abstains or polite:
        parts = [part for part in parts if any(map(_says_something, part))]
    return Said(parts, abstains)


def has_set_phrase(text: str, lexicon: Lexicon) -> bool:
    """Whether `text` holds any of a language's small talk or refusals."""
    phrases = _phrases(lexicon)
    patterns = (phrases.aside, phrases.pleasantry, phrases.abstention, phrases.denied_knowledge)
    return any(pattern.search(lower(text)) for pattern in patterns)


def is_closing(line: str, lexicon: Lexicon) -> bool:
    """Whether a line ends a letter, as "Kind regards," does."""
    short = len(line) <= _LONGEST_SIGNATURE
    return short and lower(line).strip(" ,*_") in _phrases(lexicon).closings


def is_signature(line: str) -> bool:
    """Whether a line after a closing only names the writer."""
    if len(line) > _LONGEST_SIGNATURE or re.search(r"[\d@:.]", line):
        return False
    words = line.split()
    return 2 * sum(word[0].islower() for word in words) <= len(words)


def _small_talk(
    thought: list[_Segment], valued: list[bool], lexicon: Lexicon, *, advises: bool
) -> list[bool]:
    """Which segments of a thought are only talk. One with a new value never is."""
    phrases = _phrases(lexicon)
    idle: list[bool] = []
    # "I can help with sizes, fits, or colours."
    is_list = thought[-1].tokens[0].term.startswith("link") or any(
        token.term.startswith("link") for token in thought[-1].tokens[1:-1]
    )
    lists = False
    for segment, has_value in zip(thought, valued, strict=True):
        talk = _is_small_talk(segment, phrases) or (advises and not _names(segment, lexicon))
        lists &= len(segment.tokens) <= _SHORT_ITEM
        lists &= not any("finite" in token.roles for token in segment.tokens)
        idle.append(not has_value and (talk or lists))
        if talk and len(segment.tokens) > 3:
            offers = any("conditions" in token.roles for token in segment.tokens[1:])
            lists = offers or (is_list and _is_set_phrase(segment, phrases))
    # A name or a condition says nothing without a main clause: "If it persists, let us know, Jo."
    leans = (
        is_idle or (not has_value and _is_dependent(segment, phrases))
        for segment, is_idle, has_value in zip(thought, idle, valued, strict=True)
    )
    return [True] * len(idle) if any(idle) and all(leans) else idle


def _abstains(segment: _Segment, phrases: _Phrases) -> bool:
    if phrases.abstention.search(segment.text):
        return True
    denies = True in [token.denies for token in segment.tokens]
    return denies and phrases.denied_knowledge.search(segment.text) is not None


def _offers_more(segment: _Segment, phrases: _Phrases) -> bool:
    """Whether it sends the reader elsewhere, or offers other help, as is usual after a refusal."""
    roles = [token.roles for token in segment.tokens if token.weight]
    offers = any("courtesy" in r for r in roles) and 2 * sum(map(bool, roles)) >= len(roles)
    return offers or phrases.referral.search(segment.text) is not None


def _names(segment: _Segment, lexicon: Lexicon) -> bool:
    """Whether it names someone in particular, which "HR" and "IT" do not."""
    named = [t.capital and t.weight > 0.5 and t.end - t.start > 2 for t in segment.tokens[1:]]
    if lexicon.table.get("capital_nouns"):
        return any(map(all, pairwise(named)))
    return any(named)


def _is_dependent(segment: _Segment, phrases: _Phrases) -> bool:
    tokens = segment.tokens
    if len(tokens) <= 3 and all(token.capital and not _is_verdict(token) for token in tokens):
        return True
    if len(segment.text) <= _LONGEST_ADDRESS and segment.text.endswith(phrases.honorifics):
        return True
    return "conditions" in tokens[0].roles or phrases.dependent.match(segment.text) is not None


def _says_something(token: Token) -> bool:
    return (token.weight >= 0.5 and "chat" not in token.roles) or _is_verdict(token)


def _is_verdict(token: Token) -> bool:
    return "yes" in token.roles or "no" in token.roles


def _is_set_phrase(segment: _Segment, phrases: _Phrases) -> bool:
    return bool(phrases.aside.search(segment.text) or phrases.pleasantry.search(segment.text))


def _is_small_talk(segment: _Segment, phrases: _Phrases) -> bool:
    if _is_set_phrase(segment, phrases):
        return True
    rest = [t for t in segment.tokens if t.roles.isdisjoint(_TALK)]
    if not any("courtesy" in token.roles for token in segment.tokens):
        speaks = any("speaker" in token.roles for token in segment.tokens)
        return speaks and not any(token.weight or _is_verdict(token) for token in rest)
    # "Dogs are welcome."
    pairs = pairwise(segment.tokens)
    if any(a.weight and a.roles.isdisjoint(_TALK) and "finite" in b.roles for a, b in pairs):
        return False
    # The others may be a name, or one word for what the thanks are for.
    named = len(rest) <= 3 and all(t.capital and t is not segment.tokens[0] for t in rest)
    return named or sum(token.weight for token in rest) <= 1.3


def _segments(
    low: str, tokens: list[Token], offset: int, phrases: _Phrases, *, resumes: bool
) -> list[_Segment]:
    def segment(group: list[Token], fresh: bool) -> _Segment:
        return _Segment(group, low[group[0].start - offset : group[-1].end - offset], fresh)

    starts: list[tuple[int, bool]] = [(0, True)]
    for index in range(1, len(tokens)):
        before, token = tokens[index - 1], tokens[index]
        pause = _PAUSE.search(low, before.end - offset, token.start - offset)
        turns = "contrast" in token.roles or (
            before.end < token.start and low.endswith(phrases.concessive, 0, before.end - offset)
        )
        if turns or pause:
            fresh = turns or (pause is not None and pause[0] not in _COMMAS)
            # "Although it is not stated, the fee is low."
            conceded = "contrast" in tokens[starts[-1][0]].roles or "breaks" in tokens[0].roles
            starts.append((index, fresh or conceded))
    segments: list[_Segment] = []
    for (first, fresh), (last, _) in zip(starts, [*starts[1:], (None, True)], strict=True):
        if not (group := tokens[first:last]):
            continue
        found = segment(group, fresh)
        # "I checked and it has shipped."
        if resumes and (talk := phrases.resumes.match(found.text)):
            cut = sum(token.start < group[0].start + talk.end() for token in group)
            if 0 < cut < len(group) and _is_set_phrase(segment(group[:cut], fresh), phrases):
                segments += [segment(group[:cut], fresh), segment(group[cut:], True)]
                continue
        segments.append(found)
    return segments


def _thoughts(segments: list[_Segment]) -> list[list[_Segment]]:
    thoughts: list[list[_Segment]] = []
    for segment in segments:
        if segment.fresh:
            thoughts.append([])
        thoughts[-1].append(segment)
    return thoughts
