"""Telling what a sentence asserts from small talk, refusals and lists of sources.

The patterns of a language's table know its set phrases. The classifier in `speech_acts` knows other
wordings, and overrules a pattern that matches a plain statement.
"""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from rag_guard.scorers.text.lexicon import WORD_END, Lexicon, any_of, common, lower, table
from rag_guard.scorers.text.records import Field
from rag_guard.scorers.text.speech_acts import Segment, Sentence, as_clauses
from rag_guard.scorers.text.tokens import (
    MINOR,
    Token,
    has_denial,
    has_role,
    tokenize,
)

SOURCE_LIST = re.compile(
    r"\W*(?:sources?|references?|citations?|quellen?|fuentes?)(?:\W*:| \d\d?\W*$)", re.I
)
_ONE_REFERENCE = re.compile(r"\W*reference\W*:", re.I)
_FILE = re.compile(r"(?<!\S)[^\s:]{1,200}\.[a-z]{2,4}\b(?<!\.com)")
_DOCUMENT = re.compile(
    r"\b(?:polic(?:y|ies)|guide(?:line)?s?|handbook|manual|faqs?|pages?|sections?|articles?|docs?"
    r"|document(?:s|ation)?|terms|report|chapter|notes?|cent(?:er|re)|base|results?|how to)\b",
    re.I,
)
_SOURCE_KEY = re.compile(
    r"(?:(?:cited|used|supporting|relevant) )?(?:source|citation|reference|passage|doc|chunk)s?"
    r"(?: (?:ids?|used|cited|documents?|titles?|names?|files?|numbers|index|indices|pages?))?"
)
_CONFIDENCE_KEY = re.compile(
    r"(?:answer )?(?:confiden(?:ce|t)|certainty|relevance)(?: score| level)?"
    r"|(?:has )?answer(?:ed|able| found)|has answer"
)
_FRACTION = re.compile(r"0?\.\d+|1\.0+")
_KINDS = ("answer", "final_answer", "text", "message", "response", "result")
_BRACKETED = re.compile(r"\[\^?([^\[\]\n]{1,200})\](?!\()|[(（【]([^()（）【】\n]{1,200})[)）】]")
_LABEL = re.compile(r"^(?:see |(?:source|ref|reference|id|doc)s?: ?)")
_PLACE = re.compile(r"(?:pp?\.|pages?|section|§) ?[\d.–-]+")

SURE = 0.95
"""The chance of stating nothing from which the weights alone decide."""
_SURE_REFUSAL = 0.9
_LIKELY = 0.5
"""Enough in a sentence that also holds a refusal."""
_UNLIKELY = 0.15
"""Below this, a pleasantry's words are taken to be part of a statement."""
_PLAIN = 0.1
_CERTAIN_STATEMENT = 0.01

QUESTION = re.compile(r"[?？؟][\W_]{0,6}(?:\([^()]{1,120}\)\W{0,3})?$")
_EXAMPLE = re.compile(r"\W*(?:e\.g\.|for (?:example|instance)|such as|like |z\. ?b\.|or )")
# Such as "NOT_FOUND" or "[NO ANSWER]", which prompts prescribe in any language.
_KNOWLEDGE = (
    "found|answer|context|info|information|data|results?|match|scope|know|evidence|sources?"
)
_REFUSAL_TOKEN = re.compile(
    r"(?:(?:final )?answer )?(?:idk|unanswerable|noanswer|notfound"
    r"|(?=.*\b(?:no|not|cannot|cant|dont|unable|insufficient|out)\b)"
    rf"(?=.*\b(?:{_KNOWLEDGE})\b)(?:(?:{_KNOWLEDGE}|no|not|cannot|cant|dont|unable|insufficient|out"
    r"|i|do|in|of|to|the|enough|relevant|available|docs|documents|kb)\b ?)+)"
)
_DONE = re.compile(
    rf"\W*(?:(?:ok|okay|sure|great|perfect|alright|and)\W{{1,5}})?(?P<done>{any_of(common('done'))})"
    r"(?=[ *_]*(?:[.!,:;—–。！，：]|- |[^\w?？]*$))"
)
_RETRACTING = ("disregard", "ignore", "was wrong", "was incorrect", "was a mistake", "was out")
_TALK = frozenset({"chat", "courtesy", "conversation"})
_CUES = frozenset({"courtesy", "speaker"})
_SHORT_ITEM = 5
_ALONE = 0.7
"""Below this, a clause is not carried along by the small talk beside it."""
_CLAUSE = 2
"""The weight of words from which a segment may be a clause."""
_LONGEST_ADDRESS = 12
_LONGEST_SIGNATURE = 50


def only_names(text: str, tokens: Sequence[Token], offset: int = 0) -> bool:
    """Whether a line in a list of sources gives titles and file names, and says no more."""
    files = [(offset + m.start(), offset + m.end()) for m in _FILE.finditer(text)]
    plain = 0
    for token in tokens:
        if (value := token.value) and not value.loose:
            is_title = "-" in text[token.start - offset : token.end - offset]  # "30-day returns"
            if value.kind in ("url", "email", "phone", "time") or (
                value.unit.dimension and not is_title
            ):
                return False
            # "Reference: RF-2210" is as often that of a booking or a refund.
            if value.kind == "code" and len(tokens) == 2 and _ONE_REFERENCE.match(text):
                return False
        elif not any(start <= token.start < end for start, end in files):
            if "finite" in token.roles and "?" not in text and "how " not in text.lower():
                return False
            plain += not token.capital and (token.weight > MINOR or token.denies)
    return plain < (2 if text.rstrip("*_ ").endswith(".") else 3) or bool(_DOCUMENT.search(text))


def is_about_answer(item: Field, value: str, asked: Container[str], lexicon: Lexicon) -> bool:
    """Whether a field of a structured answer gives its sources, its confidence or its kind."""
    if not item.keys:
        return False
    key = item.keys[0]
    if key == "type":
        return value in _KINDS
    if all(term in asked for term in lexicon.terms(key) or [None]):
        return False
    if _CONFIDENCE_KEY.fullmatch(key):
        return len(value.split()) <= 2
    if key == "score" and _FRACTION.fullmatch(value):
        return True
    if not any(map(_SOURCE_KEY.fullmatch, item.keys)):
        return False
    line = f"{key}: {value[:400]}"
    return only_names(line, tokenize(line, lexicon))


def without_names(text: str, names: Container[str]) -> str:
    """`text` at the same length, without brackets that hold only `names`, given in lower case."""

    def hide(match: re.Match[str]) -> str:
        inside = _LABEL.sub("", (match[1] or match[2]).lower().strip('*_`"“” '))
        parts = [part for part in re.split("[,;] ?", inside) if not _PLACE.fullmatch(part)]
        # In round brackets, a number or a plain word is more often part of the sentence.
        is_plain = match[0][0] in "(（" and (inside.isalpha() or inside.isdecimal())
        is_link = text.endswith("]", 0, match.start()) and match[0][0] == "("
        named = inside in names or (parts and all(part in names for part in parts))
        return " " * len(match[0]) if named and not (is_plain or is_link) else match[0]

    return _BRACKETED.sub(hide, text)


class _Phrases:
    """The patterns of a language's table; the English one says what each is for."""

    def __init__(self, lexicon: Lexicon) -> None:
        def either(name: str) -> str:
            return "|".join(lexicon.table.get(name, ["(?!)"]))

        self.abstention = re.compile(either("abstention"))
        self.denied_knowledge = re.compile(either("denied_knowledge"))
        self.pleasantry = re.compile(either("pleasantry"))
        self.referral = re.compile(either("referral"))
        self.report = re.compile(either("reports").replace("ACTION", any_of(common("actions"))))
        self.retraction = re.compile(either("retractions"))
        self.resumes = re.compile(either("resumes"))
        fillers = rf"(?:{any_of(lexicon.listed('fillers'))} ?){{0,3}}"
        self.aside = re.compile(
            rf"(?:^|[,，、;；:：—–]| - )\W{{0,4}}{fillers}(?:{either('asides')})"
        )
        self.dependent = re.compile(any_of(lexicon.listed("dependent")) + WORD_END)
        self.embedded = re.compile(table("common")["embedded"].get(lexicon.language, "(?!)"))
        self.asks = re.compile(table("common")["asks"].get(lexicon.language, "(?!)"))
        self.interrogative = re.compile(rf"\W*{any_of(lexicon.listed('interrogatives'))}\b")
        self.honorifics = tuple(lexicon.listed("honorifics"))
        self.closings = frozenset(lexicon.listed("closings"))


_phrases = cache(_Phrases)


class Part(NamedTuple):
    """A stretch of a sentence that seems to state something."""

    tokens: list[Token]
    non_claim: float
    """The chance that it does not."""


class Said(NamedTuple):
    """What is left of a sentence to check."""

    parts: list[Part]
    abstains: bool = False


def asserted(
    text: str,
    tokens: list[Token],
    offset: int,
    lexicon: Lexicon,
    asked: Container[str],
    *,
    after_refusal: bool,
    listed: bool,
) -> Said:
    """The stretches of a sentence that state something. `asked` holds the question's terms.

    `listed` marks an item or a cell, where "Great views" is no compliment.
    """
    if not tokens:
        return Said([])
    if is_refusal_token(text):
        return Said([], abstains=True)
    sentence, phrases = Sentence(text, tokens, offset, lexicon), _phrases(lexicon)
    whole = sentence.whole
    is_question = bool(QUESTION.search(whole.text))
    cued = any(not _CUES.isdisjoint(token.roles) for token in tokens)
    retracts = cued and any(words in whole.text for words in _RETRACTING)
    # Most sentences end here or just below, spared the patterns of small talk.
    if whole.below(_CERTAIN_STATEMENT) and not (is_question or cued or has_denial(whole.tokens)):
        return Said([Part(tokens, whole.non_claim)])
    matches = _matches_refusal(whole, phrases)
    suspect = is_question or cued or matches or after_refusal or phrases.aside.match(whole.text)
    if whole.below(_PLAIN) and not suspect:
        return Said([Part(tokens, whole.non_claim)])
    polite = cued or _is_set_phrase(whole, phrases)
    segments = sentence.segments()
    if polite and not matches:
        segments = [part for segment in segments for part in _resumed(segment, sentence, phrases)]
    clauses = as_clauses(segments)
    refusing = _refusing(sentence, clauses, phrases, matches=matches)
    abstains = any(refusing)
    refers = (abstains or after_refusal) and (polite or phrases.referral.search(whole.text))

    def states_value(segment: Segment) -> bool:
        new = [t.value for t in segment.tokens if t.value and t.term not in asked]
        kinds = {value.kind for value in new if not value.loose}
        # In narration, code is the name of a tool, and a value by itself is "one minute".
        idiom = kinds == {"code"} or len(segment.tokens) == 1
        return bool(kinds) and not (idiom and phrases.aside.match(segment.text))

    def sounds_idle(segment: Segment, chance: float = SURE) -> bool:
        if listed or segment.non_claim < chance:
            return False
        answers = len(segment.tokens) == 1 and _is_verdict(segment.tokens[0])
        return not answers and not _names(segment, lexicon, asked)

    only_asks = is_question and phrases.interrogative.match(sentence.low)
    kept: list[list[Segment]] = []
    joins = False
    for index, clause in enumerate(clauses):
        valued = [states_value(segment) for segment in clause]
        if refusing[index]:
            idle = _refusal(clause, valued, phrases)
        elif only_asks or (is_question and clause[-1] is segments[-1]):
            # Values are choices or examples, unless a clause asserts them on the way.
            choices = only_asks or listed or _EXAMPLE.match(segments[-1].text)
            idle = [
                not v or s is segments[-1] or bool(choices and not _asserts(s, phrases))
                for s, v in zip(clause, valued, strict=True)
            ]
        else:
            sure = [sounds_idle(segment) for segment in clause]
            # What leads up to a refusal mostly says what the sources do cover.
            leads_up = any(refusing[index:])
            if sounds_idle(sentence.joined(clause), _LIKELY if leads_up else SURE):
                sure = [len(clause) == 1 or not _stands_alone(s, phrases) for s in clause]
            may_refer = refers and not sentence.joined(clause).below(_CERTAIN_STATEMENT)
            if may_refer and any(_offers_more(segment, phrases) for segment in clause):
                sure = [a or not _names(s, lexicon) for a, s in zip(sure, clause, strict=True)]
            spoken = polite or abstains or is_question or any(sure)
            idle = _small_talk(clause, valued, sure, phrases) if spoken else sure
        for segment, seems_idle in zip(clause, idle, strict=True):
            if seems_idle:
                is_idle = bool(only_asks) or not phrases.report.search(segment.text)
            else:
                is_idle = retracts and phrases.retraction.match(segment.text) is not None
            if not is_idle and joins:
                kept[-1].append(segment)
            elif not is_idle:
                kept.append([segment])
            joins = not is_idle
    parts = [Part(run.tokens, run.non_claim) for run in map(sentence.joined, kept)]
    if abstains or polite:
        parts = [
            part
            for part in parts
            if any(map(_says_something, part.tokens))
            or phrases.report.search(sentence.segment(part.tokens).text)
        ]
    return Said(parts, abstains)


def is_refusal_token(text: str) -> bool:
    """Whether `text` is a bare marker for "no answer"."""
    if len(text) > _LONGEST_SIGNATURE or not text.isascii():
        return False
    words = re.findall(r"[a-z\d]+", text.lower().replace("'", ""))
    return _REFUSAL_TOKEN.fullmatch(" ".join(words)) is not None


def completion(text: str) -> tuple[int, int] | None:
    """Where a sentence opens with a bare "Done" or "All set"."""
    match = _DONE.match(lower(text[: _LONGEST_SIGNATURE * 2]))
    return match.span("done") if match and not QUESTION.match(text, match.end()) else None


def reports_action(text: str, lexicon: Lexicon) -> bool:
    """Whether a clause says that something was carried out, in however plain words."""
    return _phrases(lexicon).report.search(lower(text)) is not None


def asks(lead: str, lexicon: Lexicon) -> bool:
    """Whether a lead-in asks the user for details, or offers choices."""
    return _phrases(lexicon).asks.search(lower(lead)) is not None


def has_set_phrase(text: str, lexicon: Lexicon) -> bool:
    """Whether `text` holds any of a language's small talk or refusals."""
    phrases = _phrases(lexicon)
    patterns = (phrases.aside, phrases.pleasantry, phrases.abstention, phrases.denied_knowledge)
    return any(pattern.search(lower(text)) for pattern in patterns)


def is_closing(line: str, lexicon: Lexicon) -> bool:
    """Whether a line ends a letter, as "Kind regards," does."""
    short = len(line) <= _LONGEST_SIGNATURE
    return short and lower(line).strip(" ,*_>") in _phrases(lexicon).closings


def is_signature(line: str) -> bool:
    """Whether a line after a closing only names the writer."""
    if len(line) > _LONGEST_SIGNATURE or re.search(r"[\d@:.]", line):
        return False
    words = line.split()
    return 2 * sum(word[0].islower() for word in words) <= len(words)


def _small_talk(
    clause: list[Segment], valued: list[bool], sure: list[bool], phrases: _Phrases
) -> list[bool]:
    """Which segments of a clause are only small talk. One with a new value never is."""
    idle: list[bool] = []
    is_list = _is_list(clause)
    lists = False
    for segment, has_value, is_sure in zip(clause, valued, sure, strict=True):
        small_talk = is_sure or _is_small_talk(segment, phrases)
        lists &= len(segment.tokens) <= _SHORT_ITEM and not _has_verb(segment)
        idle.append(not has_value and (small_talk or lists))
        if small_talk and len(segment.tokens) > 3:
            offers = has_role(segment.tokens[1:], "conditions")
            lists = offers or (is_list and _is_set_phrase(segment, phrases))
    # A name or a condition says nothing without a main clause: "If it persists, let us know, Jo."
    leans = (
        is_idle or (not has_value and _is_dependent(segment, phrases))
        for segment, is_idle, has_value in zip(clause, idle, valued, strict=True)
    )
    return [True] * len(idle) if any(idle) and all(leans) else idle


def _refusing(
    sentence: Sentence, clauses: list[list[Segment]], phrases: _Phrases, *, matches: bool
) -> list[bool]:
    """Which clauses decline to answer. `matches` says that a pattern found a refusal."""
    joined = [sentence.joined(clause) for clause in clauses]
    found = [_sounds_refusing(segment) for segment in joined]
    if matches:
        within = [any(_matches_refusal(s, phrases) for s in clause) for clause in clauses]
        # A refusal may run across its commas.
        found = [a or b or not any(within) for a, b in zip(found, within, strict=True)]
    if any(found):
        return [a or _sounds_refusing(s, _LIKELY) for a, s in zip(found, joined, strict=True)]
    # "The sources cover A and B, but not C": only the start shows what the denial is of.
    denials = [has_denial(segment.tokens) for segment in joined]
    return denials if sum(denials) == 1 and _sounds_refusing(sentence.whole) else found


def _refusal(clause: list[Segment], valued: list[bool], phrases: _Phrases) -> list[bool]:
    """Which segments of a refusing clause belong to the refusal."""
    own = [_sounds_refusing(s) or _matches_refusal(s, phrases) for s in clause]
    first = own.index(True) if any(own) else len(own)
    is_list = _is_list(clause)
    idle = []
    for index, (segment, has_value) in enumerate(zip(clause, valued, strict=True)):
        # "I can't find the fee, it is probably waived."
        goes_on = index > first and (not is_list or _has_verb(segment))
        goes_on &= not phrases.embedded.match(segment.text)
        idle.append(own[index] or not (has_value or (goes_on and _stands_alone(segment, phrases))))
    return idle


def _stands_alone(segment: Segment, phrases: _Phrases) -> bool:
    """Whether it may be a statement by itself, and is no topic or condition."""
    says = _has_verb(segment) or sum(token.weight for token in segment.tokens) >= _CLAUSE
    return says and segment.below(_ALONE) and not _is_dependent(segment, phrases)


def _asserts(segment: Segment, phrases: _Phrases) -> bool:
    """Whether a part of a question is a statement, as in "Shall I book it, as it costs $5?"."""
    is_relative = segment.tokens[0].clause and "breaks" in segment.tokens[0].roles
    return _has_verb(segment) and bool(is_relative or not phrases.interrogative.match(segment.text))


def _has_verb(segment: Segment) -> bool:
    return has_role(segment.tokens, "finite")


def _is_list(clause: list[Segment]) -> bool:
    """Whether it ends as "I can help with sizes, fits, or colours" does."""
    last = clause[-1].tokens
    return any(token.term.startswith("link") for token in (last[0], *last[1:-1]))


def _sounds_refusing(segment: Segment, chance: float = _SURE_REFUSAL) -> bool:
    chances = segment.chances
    return (
        chances is not None and chances.non_claim >= chance and chances.refusal > chances.small_talk
    )


def _matches_refusal(segment: Segment, phrases: _Phrases) -> bool:
    if phrases.abstention.search(segment.text):
        return True
    return has_denial(segment.tokens) and phrases.denied_knowledge.search(segment.text) is not None


def _offers_more(segment: Segment, phrases: _Phrases) -> bool:
    """Whether it sends the reader elsewhere, or offers other help, as is usual after a refusal."""
    roles = [token.roles for token in segment.tokens if token.weight]
    offers = any("courtesy" in r for r in roles) and 2 * sum(map(bool, roles)) >= len(roles)
    return offers or phrases.referral.search(segment.text) is not None


def _names(segment: Segment, lexicon: Lexicon, known: Container[str] = ()) -> bool:
    """Whether it names someone in particular, which "HR" and "IT" do not."""
    named = [
        t.capital and t.weight > MINOR and t.end - t.start > 2 and t.term not in known
        for t in segment.tokens[1:]
    ]
    if lexicon.table.get("capital_nouns"):
        return any(map(all, pairwise(named)))
    return any(named)


def _is_dependent(segment: Segment, phrases: _Phrases) -> bool:
    tokens = segment.tokens
    if len(tokens) <= 3 and all(token.capital and not _is_verdict(token) for token in tokens):
        return True
    if len(segment.text) <= _LONGEST_ADDRESS and segment.text.endswith(phrases.honorifics):
        return True
    return "conditions" in tokens[0].roles or phrases.dependent.match(segment.text) is not None


def _says_something(token: Token) -> bool:
    return (token.weight >= MINOR and "chat" not in token.roles) or _is_verdict(token)


def _is_verdict(token: Token) -> bool:
    return "yes" in token.roles or "no" in token.roles


def _is_set_phrase(segment: Segment, phrases: _Phrases) -> bool:
    return bool(phrases.aside.search(segment.text) or phrases.pleasantry.search(segment.text))


def _is_small_talk(segment: Segment, phrases: _Phrases) -> bool:
    if phrases.aside.search(segment.text):
        return True
    # "Enjoy free drinks at the bar."
    if segment.below(_UNLIKELY):
        return False
    if phrases.pleasantry.search(segment.text):
        return True
    rest = [t for t in segment.tokens if t.roles.isdisjoint(_TALK)]
    if not has_role(segment.tokens, "courtesy"):
        speaks = has_role(segment.tokens, "speaker")
        return speaks and not any(token.weight or _is_verdict(token) for token in rest)
    # "Dogs are welcome."
    pairs = pairwise(segment.tokens)
    if any(a.weight and a.roles.isdisjoint(_TALK) and "finite" in b.roles for a, b in pairs):
        return False
    # The others may be a name, or one word for what the thanks are for.
    named = len(rest) <= 3 and all(t.capital and t is not segment.tokens[0] for t in rest)
    return named or sum(token.weight for token in rest) <= 1.3


def _resumed(segment: Segment, sentence: Sentence, phrases: _Phrases) -> list[Segment]:
    """Cuts the small talk off a segment that goes on to a fact: "I checked and it has shipped"."""
    tokens = segment.tokens
    if opening := phrases.resumes.match(segment.text):
        cut = sum(token.start < tokens[0].start + opening.end() for token in tokens)
        if 0 < cut < len(tokens):
            start = sentence.segment(tokens[:cut], segment.fresh)
            if _is_set_phrase(start, phrases):
                return [start, sentence.segment(tokens[cut:])]
    return [segment]
