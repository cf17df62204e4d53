"""The `redact` hook that ships: keyed masks for e-mail addresses, phone and card numbers."""

from __future__ import annotations

import hashlib
import hmac
import re
import string

from rag_guard.errors import ConfigError

_SHORTEST_KEY = 16
_SUBSCRIBER_DIGITS = 7

_EMAIL = re.compile(r"[\w.%+'-]{0,63}\w@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}")
_GAP = r"[ \u00a0\u202f.\u2010-\u2013/-]"
_NUMBER = re.compile(rf"(?<!\d)[+(]{{0,2}}\d+(?:(?:\){_GAP}?|{_GAP}?\(|{_GAP}| - )\d+)*")
# Reviewers and scorers need dates, spans of years, times and amounts as they are.
_PUBLIC = re.compile(
    r"(?:19|20)\d\d([-/.])[01]?\d\1[0-3]?\d(?: [0-2]?\d)?"
    r"|[0-3]?\d([-/.])[0-3]?\d\2(?:19|20)\d\d(?: [0-2]?\d)?"
    r"|(?:1[5-9]|20)\d\d ?[-–/] ?(?:19|20)\d\d"
    r"|[1-9]\d?(?:[ .\u00a0\u202f]\d{3}){2}"
    r"|[1-9]\d{0,2}(?:[ .\u00a0\u202f]\d{3})*[ .\u00a0\u202f]000"
    r"|[1-9]\d{0,7}|\d{1,7}\.\d{1,7}"
    r"|\d{1,4}[.]\d\d ?[-–/] ?\d{1,4}[.]\d\d"
    r"|[1-9]\d{0,2}0 ?[-–] ?[1-9]\d{0,3}00"
)


class Masker:
    """Replaces each private value with another of the same length and shape.

    With the same key, a value gets the same mask however it is spaced or capitalised. So offsets
    hold, and a judge or a reviewer still sees whether two values agree.
    """

    def __init__(self, key: str | bytes) -> None:
        self._key = key.encode() if isinstance(key, str) else key
        if len(self._key) < _SHORTEST_KEY:
            raise ConfigError(f"a mask's key needs at least {_SHORTEST_KEY} random characters")

    def __call__(self, text: str) -> str:
        if "@" in text:
            text = _EMAIL.sub(self._mask_email, text)
        return _NUMBER.sub(self._mask_number, text)

    def __repr__(self) -> str:
        return "Masker(<key>)"

    def _mask_email(self, match: re.Match[str]) -> str:
        noise = self._noise(match[0].lower(), len(match[0]))
        letters = (string.ascii_lowercase[byte % 26] for byte in noise)
        return "".join(c if c in "@." else next(letters) for c in match[0])

    def _mask_number(self, match: re.Match[str]) -> str:
        number = match[0]
        digits = "".join(str(int(c)) for c in number if c.isdecimal())
        if len(digits) < _SUBSCRIBER_DIGITS or _PUBLIC.fullmatch(number.lstrip("(")):
            return number
        masked = iter(self._masked_digits(digits))
        return "".join(str(next(masked)) if c.isdecimal() else c for c in number)

    def _masked_digits(self, digits: str) -> list[int]:
        # Each earlier digit's mask rests only on those after it, so that a number agrees with
        # itself with and without its country code.
        cut = len(digits) - _SUBSCRIBER_DIGITS
        head = [int(digits[i]) + self._noise(digits[i + 1 : i + 20], 1)[0] for i in range(cut)]
        return [
            value % 10 for value in (*head, *self._noise(f"={digits[cut:]}", len(digits) - cut))
        ]

    def _noise(self, value: str, length: int) -> bytes:
        seed = hmac.digest(self._key, value.encode(errors="replace"), "sha256")
        return hashlib.shake_256(seed).digest(length)
