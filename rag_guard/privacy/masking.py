"""The `redact` hook that ships: keyed masks for e-mail addresses, phone and card numbers."""

from __future__ import annotations

import hashlib
import hmac
import html
import re
import string
from itertools import islice
from urllib.parse import unquote

from rag_guard.errors import ConfigError

_SHORTEST_KEY = 16
_SUBSCRIBER_DIGITS = 7
_LONGEST_NUMBER = 19

# These scripts put no spaces between words, so an address ends where they begin.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\ud7ff\uf900-\ufaff\uff66-\uff9f"
_LETTER = rf"[^\W_{_UNSPACED}]"
_AT = r"[@\uff20]| ?[(\[{]at[)\]}] ?"
_DOT = r"[.\uff0e]| ?[(\[{]dot[)\]}] ?"
_EMAIL = re.compile(
    rf"(?:(?<!{_LETTER}){_LETTER}(?:{_LETTER}|[_%+'-]|\\_|{_DOT}){{0,63}}|[{_UNSPACED}]{{1,8}})(?:{_AT})"
    rf"(?:(?:(?:{_LETTER}|-){{1,63}}|[{_UNSPACED}]{{1,8}})(?:{_DOT})){{1,8}}"
    rf"(?:(?!\d){_LETTER}(?:-{{0,2}}{_LETTER}){{1,23}}|(?<=[{_UNSPACED}].)[{_UNSPACED}]{{2}})",
    re.IGNORECASE,
)
_HAS_AT = re.compile(r"[@\uff20]|[(\[{][aA][tT][)\]}]")
_JOINT = re.compile(rf"({_AT}|{_DOT}|\\)", re.IGNORECASE)

_SPACE = r"[ \u00a0\u2007-\u200a\u202f\u3000]"
_DASH = r"[\u2010-\u2014\u2212\u30fc\uff0d/-]"
_GAP = rf"(?:{_SPACE}?{_DASH}{_SPACE}?|{_SPACE}{{1,2}}|[.\u00b7])"
_DATE = (
    r"(?:19|20)\d\d(?P<a>[-/.])[01]?\d(?P=a)[0-3]?\d"
    r"|[0-3]?\d(?P<b>[-/.])[0-3]?\d(?P=b)(?:19|20)\d\d"
    r"|[0-3]?\d/[0-3]?\d/\d\d"
)
_NUMBER = re.compile(
    # What is complete ends there, and takes no number that follows it along.
    rf"(?<!\d)(?:(?P<date>{_DATE})(?![-/.]?\d)"
    r"|(?:\+?1[ .-]?)?(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4}(?![-/.]?\d)"
    r"|[3-6]\d{3}(?:[ \t\r\n_-]{1,2}\d{4}){3}(?![ -]?\d{3}(?![ -]?\d)|\d)"
    rf"|[+(]{{0,2}}\d+(?:(?:\){_GAP}?|{_GAP}?\(|{_GAP})\d+)*)"
)
# Most text holds no such stretch, and this pattern skips it many times faster.
_FIGURES = re.compile(r"[\d+(][\d\W_\u30fc]{6,}")
# Reviewers and scorers need years, times, amounts and short lists as they are.
_PUBLIC = re.compile(
    r"(?:1[5-9]|20)\d\d(?:(?: ?[-–—/] ?| )(?:19|20)\d\d)+"
    r"|[1-9]\d?(?:[ .\u00a0\u202f]\d{3}){2}"
    # Whole millions only: "612 345 000" is a phone number in Spain, Poland and elsewhere.
    r"|[1-9]\d{0,2}(?:[ .\u00a0\u202f]\d{3})*(?:[ .\u00a0\u202f]000){2}"
    r"|[1-9]\d{0,7}|(?:0|[1-9]\d{0,6})\.\d{1,7}|\d\.\d+"
    r"|\d{1,4}[.]\d\d? ?[-–—/] ?\d{1,4}[.]\d\d?"
    r"|[1-9]\d{0,2}0 ?[-–—] ?[1-9]\d{0,3}00"
    r"|[1-9]\d{1,4}00 ?[-–—/] ?[1-9]\d{1,4}00"
)

# One character as JSON (also nested), Python, HTML or a URL spells it.
_ESCAPE = re.compile(
    r"(\\{1,8}(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[nrt/])"
    r"|&(?:#[0-9]{2,5}|#[xX][0-9a-fA-F]{2,4}|[a-zA-Z]{2,8});"
    r"|%(?:40|2[0789bdefBDEF]|[cdCD][0-9a-fA-F]%[89abAB][0-9a-fA-F]))"
)


def _unescaped(escape: str) -> str:
    if escape[0] != "\\":
        return html.unescape(escape) if escape[0] == "&" else unquote(escape)
    code = escape.lstrip("\\")
    return chr(int(code[1:], 16)) if code[1:] else {"n": "\n", "r": "\r", "t": "\t", "/": "/"}[code]


def _escaped_like(escape: str, mask: str) -> str:
    """As long as `escape`. JSON stays JSON, and reads as the mask of the unescaped text."""
    if escape[0] != "\\":
        return mask * len(escape)
    digits = len(escape.lstrip("\\")) - 1
    return f"{escape[:-digits]}{ord(mask):0{digits}x}"


def _is_card(digits: str) -> bool:
    """Luhn's check, which tells a card number that wraps from a column of figures."""
    weighted = (int(digit) * (1 + i % 2) for i, digit in enumerate(reversed(digits)))
    return sum(value // 10 + value % 10 for value in weighted) % 10 == 0


class Masker:
    """Replaces each private value with another of the same length and shape.

    With the same key, a value gets the same mask however it is spaced or capitalised. So offsets
    hold, and a judge or a reviewer still sees whether two values agree.

    It masks e-mail addresses, phone numbers and card numbers, also inside the escapes of JSON, HTML
    and URLs. For names or street addresses, call it from a function of your own. Two values share a
    mask with a chance of one in ten million.

    Dates, amounts such as `1,200,000` and plain numbers of up to eight digits stay, so a phone
    number written as `21234567` does too. Longer order numbers and rows such as `10 20 30 40` are
    masked.
    """

    def __init__(self, key: str | bytes) -> None:
        self._key = key.encode() if isinstance(key, str) else key
        if len(self._key) < _SHORTEST_KEY:
            raise ConfigError(f"a mask's key needs at least {_SHORTEST_KEY} random characters")

    def __call__(self, text: str) -> str:
        """Masks the text as it reads without its escapes, and then puts those back."""
        parts = _ESCAPE.split(text)
        read = [_unescaped(part) if i % 2 else part for i, part in enumerate(parts)]
        masked, at = self._mask("".join(read)), 0
        for i, piece in enumerate(read):
            new, at = masked[at : at + len(piece)], at + len(piece)
            if new != piece:
                is_escape = i % 2 and len(piece) == 1
                parts[i] = _escaped_like(parts[i], new) if is_escape else new.ljust(len(parts[i]))
        return "".join(parts)

    def _mask(self, text: str) -> str:
        if _HAS_AT.search(text):
            text = _EMAIL.sub(self._mask_email, text)
        return _FIGURES.sub(lambda figures: _NUMBER.sub(self._mask_number, figures[0]), text)

    def __repr__(self) -> str:
        return "Masker(<key>)"

    def _mask_email(self, match: re.Match[str]) -> str:
        parts = _JOINT.split(match[0])
        noise = self._noise(" ".join(parts[::2]).lower(), len(match[0]))
        letters = (string.ascii_lowercase[byte % 26] for byte in noise)
        parts[::2] = ("".join(islice(letters, len(part))) for part in parts[::2])
        return "".join(parts)

    def _mask_number(self, match: re.Match[str]) -> str:
        number = match[0]
        if len(number) < _SUBSCRIBER_DIGITS or match["date"]:
            return number
        digits = "".join(str(int(c)) for c in number if c.isdecimal())
        if "\n" in number and not _is_card(digits):
            return "\n".join(map(self._mask, number.split("\n")))
        if len(digits) < _SUBSCRIBER_DIGITS or _PUBLIC.fullmatch(number.lstrip("(")):
            return number
        masked = iter(self._masked_digits(digits))
        return "".join(str(next(masked)) if c.isdecimal() else c for c in number)

    def _masked_digits(self, digits: str) -> list[int]:
        if len(digits) > _LONGEST_NUMBER:
            return [byte % 10 for byte in self._noise(digits, len(digits))]
        # Each earlier digit's mask rests only on those after it, so that a number agrees with
        # itself with and without its country code.
        cut = len(digits) - _SUBSCRIBER_DIGITS
        head = [int(digits[i]) + self._noise(digits[i + 1 :], 1)[0] for i in range(cut)]
        return [
            value % 10 for value in (*head, *self._noise(f"={digits[cut:]}", len(digits) - cut))
        ]

    def _noise(self, value: str, length: int) -> bytes:
        seed = hmac.digest(self._key, value.encode(errors="replace"), "sha256")
        return hashlib.shake_256(seed).digest(length)
