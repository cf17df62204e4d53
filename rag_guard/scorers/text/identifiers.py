"""Finding URLs, e-mail addresses, phone numbers and code identifiers."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from itertools import pairwise

from rag_guard.scorers.text.lexicon import any_of, common
from rag_guard.scorers.text.values import Value

_HINT = re.compile(r"[\d@_`/.A-Z-](?:(?<=[\d@_`/])|(?<=--)|(?<=\.)[A-Za-z]|(?<=[a-z][A-Z]))")
_PATH = r"[\w\-./?#=&%~+:@]{0,500}"
_LABEL = r"[A-Za-z\d-]{1,63}\."
_WORDLIKE = any_of(common("wordlike_domains"))
_DOMAIN = (
    rf"(?=[A-Za-z\d-]{{1,63}}+\.[A-Za-z\d])(?:(?:{_LABEL}){{1,5}}"
    rf"(?:(?:com?|org|gov|ac|net|edu)\.[a-z]{{2}}|{any_of(common('domains'))}|{_WORDLIKE}(?=/))"
    rf"|[a-z\d]{{1,30}}-(?:{_LABEL}){{1,4}}{_WORDLIKE})(?![\w(\[=]|\.[a-z])"
)
_BRAND = re.compile(r"[A-Z]\w*\.(?:com|net|io|ai|co|dev|app|tv|fm)|[A-Za-z]\.\w+|[\d.]+\.\w\w")
"""Such as "Socket.io", and a column of a table that goes by one letter."""
# Scraped pages lose the space beside a contact. Each match ends at such a place.
_GLUED = re.compile(
    r"[a-z\d](?:(?=https?://)|(?<!w)(?=www\.\w)|(?<=\d{3}[-. ]\d{4})(?=[A-Za-z][a-z]{2})"
    r"|(?<=[a-z]{3})(?=\(\d{3}\) ?\d|\+\d\d? ?[\d(]|\d{3}[-.]\d{3}[-.]\d{4}))"
    r"|\.(?:com|org|net|gov|edu|example)(?=[A-Z][a-z]|\(?\d{3}\b)"
)
_MAY_BE_GLUED = re.compile(r"[@:.\d](?:(?<=@)|//|(?<=www\.)|(?<=\d)\d\d\)?[-. ]\d{3})")
_TIMESTAMP = r"\d{4}-\d\d-\d\dT[\d:.]{5,18}(?:Z|[+-][\d:]{2,5})?|\d\d:\d\d[\d:.]{0,13}Z"
_IDENTIFIER = re.compile(
    r"`(?P<quoted>[^`\n]{1,200})`"
    r"|(?<![\w@./°-])(?=[a-z]{0,40}+[\d@_/.A-Z(+:-])(?:"
    rf"(?P<time>{_TIMESTAMP}|\d{{4}}Q[1-4]\b|[1-4]Q(?:\d\d){{0,2}}\b)"
    r"|(?P<email>[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,5})"
    rf"|(?P<url>(?:https?://|www\.){_PATH}"
    rf"|{_DOMAIN}(?:/{_PATH})?)"
    r"|(?P<phone>(?:\+\d{1,3}[ .-]?(?:\(\d{1,4}\)[ .-]?)?|\(\d{2,5}\)[ .-]?|(?=0\d))"
    r"\d{1,10}(?:[ ./-]\d{2,10}){0,5}|(?:1[-.])?\d{3,4}[-. ]\d{3,4}[-. ]\d{4}|\d{3}-\d{4})"
    r"(?!\w|:\d)"
    r"|(?P<code>--[a-z][\w-]{1,60}|\d{1,4}(?:\.\d{1,4}){2,3}(?!\d)"
    r"|/[a-z][\w-]{0,60}(?:/[\w.{}-]{1,60}){1,10}"
    r"|[A-Za-z][A-Za-z\d]{0,40}(?:_[A-Za-z\d]{1,40}){1,10}"
    r"|[a-z]{2,20}(?:[A-Z][a-z]{1,20}){1,8}(?!\w)"
    r"|(?:[A-Z]{1,10}-){1,3}\d[A-Z\d]{0,30}(?:-[A-Z\d]{1,20}){0,6}(?!\w)"
    r"|(?=[\w]{0,30}\d)(?=\d{0,30}[A-Za-z])[A-Za-z\d]{2,40}(?:[-.](?=[A-Z\d])[A-Z\d]{1,20}\b){0,6}))",
    re.ASCII,
)
_MEASURE = re.compile(
    r"\d+([A-Za-z]+)(?:\d\d)?(?:[-.]\w+)*|(?:USD|EUR|GBP|CHF|R[sp]|FY|[xTQ])\d+[-.\w]*"
)
_PLAIN_NUMBER = re.compile(r"[\d.,:%$ -]+")
_NOT_A_PHONE = re.compile(r"\d\d?[./-]\d\d?[./-]\d{2,4}\b.*|\d{1,3}(?:\.\d{3})+|\d\d\.\d\d-[\d.]+")
_LEAST_PHONE_DIGITS = 7
_PLAIN_GAPS = str.maketrans("\u2010\u2011\u00a0\u202f", "--  ")
_SEVERAL_MEASURES = re.compile(
    r"\d+h\d\d?m(?:in)?|\d+m\d\d?s|\d+k?m[23]|\d+(?:x\d+){1,2}(?:[cm]?m|in|ft|px)?"
)
_VERSION = re.compile(r"[vV]\d+(?:\.\d+)+")


def identifiers(text: str, units: Container[str]) -> Iterator[tuple[int, int, Value]]:
    """The identifiers of `text`, in order and with offsets. `units` tells "5GB" from "4F7A"."""
    if not _HINT.search(text):
        return
    if not text.isascii():
        text = text.translate(_PLAIN_GAPS)
    cuts = [m.end() for m in _GLUED.finditer(text)] if _MAY_BE_GLUED.search(text) else []
    # What is quoted as code stays whole.
    for first, last in pairwise([0, *([] if "`" in text else cuts), len(text)]):
        for start, end, value in _identifiers(text[first:last], units):
            yield first + start, first + end, value


def _identifiers(text: str, units: Container[str]) -> Iterator[tuple[int, int, Value]]:
    for match in _IDENTIFIER.finditer(text):
        kind = match.lastgroup or ""
        start, written = match.start(kind), match[kind].rstrip(".,:?")
        if kind == "quoted":
            inner = _IDENTIFIER.fullmatch(written)
            if not written.strip() or _PLAIN_NUMBER.fullmatch(written):
                continue
            kind = inner.lastgroup or "" if inner and not _BRAND.fullmatch(written) else "code"
        if kind == "code" and _VERSION.fullmatch(written):
            start, written = start + 1, written[1:]
            if written.count(".") == 1:
                continue  # Read as a number, as it is without its "v".
        if value := _value(kind, written, units):
            yield start, start + len(written), value


def _value(kind: str, written: str, units: Container[str]) -> Value | None:
    if kind == "time" or (kind == "url" and _BRAND.fullmatch(written)):
        return None
    if kind == "email":
        return Value("email", key=written.lower())
    if kind == "url":
        key = re.sub(r"^(?:https?://)?(?:www\.)?", "", written.lower()).rstrip("/")
        return Value("url", key=key) if key else None
    if kind == "phone":
        digits = re.sub(r"\(0\)|\D", "", written)
        is_range = re.fullmatch(r"\d\d0-\d{3}0", written)
        if len(digits) < _LEAST_PHONE_DIGITS or is_range or _NOT_A_PHONE.fullmatch(written):
            return None
        return Value("phone", key=digits)
    if _SEVERAL_MEASURES.fullmatch(written):
        return None
    if measure := _MEASURE.fullmatch(written):
        ending = (measure[1] or "").lower()
        if not ending or ending in units or ending in common("number_endings") or len(ending) > 3:
            return None
    if re.fullmatch(
        r"\d{1,3}(?:\.\d{3})+|\d\d?\.\d\d?\.\d{4}|\d{4}\.\d\d?\.\d\d?|\d\d\.\d\d\.\d\d", written
    ):
        return None
    return Value("code", key=written.lower())
