"""Reading dates, times of day and days of the week."""

from __future__ import annotations

import re
from functools import cache

from rag_guard.text.lexicon import WORD_END, Lexicon, any_of
from rag_guard.text.values import Date, Value

_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)(?!\d)(?:t(?=\d))?")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)(?![.,/-]?\d)")
_MONTH_AND_YEAR = re.compile(r"(0\d|1[012])/((?:19|20)\d\d)(?![\d/])")
_COUNTED = re.compile(
    r"(?:(?P<year>\d{4}) ?[年년] ?)?(?P<month>\d\d?) ?[月월](?: ?(?P<day>\d\d?) ?[日号號일])?"
    r"|(?P<alone>\d{4}) ?[年년]"
)
_NOON = 720
_DAY = 1440


class DateReader:
    """Reads the dates and times of one language."""

    def __init__(self, lexicon: Lexicon) -> None:
        def listed(name: str) -> str:
            return any_of(lexicon.listed(name))

        self._months, self._weekdays = lexicon.months, lexicon.weekdays
        self._ordinals, self._numerals = lexicon.ordinals, lexicon.numerals
        self._before_hour: dict[str, int] = lexicon.table.get("before_hour", {})
        self._times: dict[str, int] = lexicon.table.get("times", {})
        self._month_first = lexicon.language in ("en", None)
        self._ambiguous = frozenset(lexicon.listed("ambiguous"))
        self._evening = frozenset(lexicon.listed("evening")) | {"pm", "p.m.", "p.m"}
        ends = "" if lexicon.table.get("suffixing") else WORD_END
        month = rf"(?P<month>{any_of(self._months)}){ends}"
        link = rf"(?:{listed('date_links')} )?"
        ordinal = any_of(self._ordinals) + WORD_END
        day = rf"(?P<day>\d\d?|{ordinal})(?!\d)(?:{listed('ordinal_endings')}|[.º°])?"
        year = rf"(?:\.?,?[ -]{link}(?P<year>\d{{4}})(?!\d))?"
        self._day_first = re.compile(rf"{day}[ -]{link}{month}{year}")
        self._day_last = re.compile(rf"{month}(?:\.? {link}{day}(?<!\.)(?![:.,]?\d|\w| ?%))?{year}")
        self._year_first = re.compile(
            rf"(?P<year>(?:19|20)\d\d),?[ -](?!{listed('ambiguous')} [a-z]){month}"
            r"(?![ .,\d]{1,6}\d{4})(?:[ -](?P<day>\d\d?)(?![.,:]?\d))?"
        )
        halves = [*self._evening, *lexicon.listed("morning"), "am", "a.m.", "a.m"]
        if not self._month_first:
            halves.remove("am")  # A preposition in German.
        half, clock = any_of(halves), listed("clock")
        self._time = re.compile(
            rf"(?:(?P<before>{half}) ?)?(?P<hour>[012]?\d)"
            rf"(?:(?P<mark>[:：.h]| h )(?P<minute>[0-5]\d|(?<=:)0)(?::\d\d)?)?(?![\d]|[.,]\d)"
            r"(?!(?:(?<=h\d\d)|(?<=h \d\d)) ?m(?:ins?)?\b)"
            rf"(?: ?(?P<clock>{clock}){ends}(?!間)(?: ?(?P<late>\d\d?)[分분]|(?P<half>[半반]))?)?"
            rf"(?: ?(?P<after>{half}){WORD_END})?"
        )
        hours = any_of(word for word, amount in self._numerals.items() if 1 <= amount <= 12)
        self._spoken_time = re.compile(
            rf"(?:(?P<shift>{any_of(self._before_hour)}) )?(?P<hour>{hours}|1?\d){WORD_END}"
            rf"(?: (?P<clock>{clock}){WORD_END})?(?: ?(?P<after>{half}){WORD_END})?"
        )
        self._named_time = re.compile(rf"(?:12 )?({any_of(self._times)}){WORD_END}")
        weekday = any_of(self._weekdays)
        self._weekday = re.compile(
            rf"({weekday}){ends}(?:\.? ?(?:[-–~〜]|{listed('through')}) ?({weekday}){ends})?"
        )

    def read(self, text: str, start: int) -> tuple[Value, int] | None:
        """The date or time at `start` of a text in lower case, and where it ends."""
        if text[start].isdecimal():
            return self._numeric(text, start) or self._clock(text, start)
        if match := self._weekday.match(text, start):
            first = self._weekdays[match[1]]
            count = (self._weekdays[match[2]] - first) % 7 if match[2] else 0
            days = tuple((first + offset) % 7 for offset in range(count + 1))
            return Value("weekday", days, loose=match[0] in self._ambiguous), match.end()
        if match := self._day_last.match(text, start):
            if match[0] in self._ambiguous:
                return None
            return self._named(match)
        # "The second may be ..." is no date.
        if (match := self._day_first.match(text, start)) and match[0].count(" ") > 1:
            return self._named(match)
        return self._clock(text, start) or self._spoken_clock(text, start)

    def _numeric(self, text: str, start: int) -> tuple[Value, int] | None:
        if match := _YEAR_FIRST.match(text, start):
            return _dated([(int(match[1]), int(match[3]), int(match[4]))], match.end())
        if match := _YEAR_LAST.match(text, start):
            year = int(match[4]) + (2000 if len(match[4]) == 2 else 0)
            day, month = int(match[1]), int(match[3])
            readings: list[Date] = [(year, month, day)]
            if self._month_first or month > 12:
                readings.append((year, day, month))
            return _dated(readings, match.end())
        if match := _MONTH_AND_YEAR.match(text, start):
            return _dated([(int(match[2]), int(match[1]), None)], match.end())
        if match := _COUNTED.match(text, start):
            parts = (match["year"] or match["alone"], match["month"], match["day"])
            return _dated([(_int(parts[0]), _int(parts[1]), _int(parts[2]))], match.end())
        match = self._day_first.match(text, start) or self._year_first.match(text, start)
        return self._named(match) if match else None

    def _named(self, match: re.Match[str]) -> tuple[Value, int] | None:
        day = self._ordinals.get(match["day"]) or _int(match["day"])
        date = (_int(match["year"]), self._months[match["month"]], day)
        return _dated([date], match.end())

    def _clock(self, text: str, start: int) -> tuple[Value, int] | None:
        if match := self._named_time.match(text, start):
            return Value("time", (self._times[match[1]],), loose=True), match.end()
        match = self._time.match(text, start)
        if not match:
            return None
        half, hour = match["before"] or match["after"], int(match["hour"])
        if hour > 24 or not (half or match["clock"] or match["mark"] not in (None, ".")):
            return None
        minutes = hour * 60 + int(match["minute"] or match["late"] or 0) + 30 * bool(match["half"])
        if half and hour <= 12:
            times: tuple[int, ...] = (minutes % _NOON + _NOON * (half in self._evening),)
        elif 0 < hour < 12 and match["hour"][0] != "0" and match["minute"] != "0":
            times = (minutes, minutes + _NOON)
        else:
            times = (minutes % _DAY,)
        return Value("time", times), match.end()

    def _spoken_clock(self, text: str, start: int) -> tuple[Value, int] | None:
        """Reads "five o'clock" and "half past five"."""
        match = self._spoken_time.match(text, start) if self._before_hour else None
        if not match or not (match["shift"] or match["clock"] or match["after"]):
            return None
        hour = self._numerals.get(match["hour"]) or int(match["hour"])
        minutes = (hour * 60 + self._before_hour.get(match["shift"], 0)) % _NOON
        if match["after"]:
            return Value(
                "time", (minutes + _NOON * (match["after"] in self._evening),)
            ), match.end()
        return Value("time", (minutes, minutes + _NOON)), match.end()


def _int(digits: str | None) -> int | None:
    return int(digits) if digits else None


def _dated(readings: list[Date], end: int) -> tuple[Value, int] | None:
    valid = tuple(d for d in readings if any(d) and (d[1] or 1) <= 12 and (d[2] or 1) <= 31)
    return (Value("date", dates=valid), end) if valid else None


@cache
def date_reader(lexicon: Lexicon) -> DateReader:
    """The reader for a language, built once."""
    return DateReader(lexicon)
