"""Telling where an answer names its sources or rates itself, which is no claim."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence

from rag_guard.scorers.text.lexicon import Lexicon
from rag_guard.scorers.text.records import Field
from rag_guard.scorers.text.tokens import (
    MINOR,
    Token,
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
