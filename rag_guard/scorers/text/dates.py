"""Reading dates and days of the week."""

from __future__ import annotations

import re
from functools import cache

from rag_guard.scorers.text.clock import ClockReader
from rag_guard.scorers.text.lexicon import WORD_END, Lexicon, any_of, common
from rag_guard.scorers.text.quantities import quantity_reader
from rag_guard.scorers.text.values import Date, Value

_YEAR_FIRST = re.compile(r"(\d{4})([-/]|\. ?)(\d\d?)\2(\d\d?)(?!\d)(?:t(?=\d))?")
_YEAR_LAST = re.compile(r"(\d\d?)([-/]|\. ?)(\d\d?)\2(\d{4}|(?<! )\d\d)(?![.,/-]?\d)")
_MONTH_AND_YEAR = re.compile(r"(0?[1-9]|1[012])/((?:19|20)\d\d)(?![\d/])")
_YEAR_AND_MONTH = re.compile(r"(19\d\d|20\d\d)-(0[1-9]|1[012])(?![\w%]|[-.,/:]\d)")
_NO_YEAR = re.compile(r"(\d\d?)([/.])(\d\d?)(?![.,/:]?\d)")
_COUNTED = re.compile(
    r"(?:(?P<year>\d{1,4}) ?[年년] ?)?(?P<month>\d\d?) ?[月월](?: ?(?P<day>\d\d?) ?[日号號일])?"
    r"|(?P<alone>\d{1,4}) ?[年년]"
)
_DASHES = ("-", "–", "—", "~", "〜", "～")
_TIME_NEXT = re.compile(r"[.:]? \d\d?[:.–-]")
_DAY_GROUPS = {7: (0, 1, 2, 3, 4), 8: (5, 6)}
"""A table may list the words for working days and for the weekend after the seven days."""
_LOOK_BACK = 40
_QUARTERS = 32
"""ISO 8601-2 numbers the quarters as the months 33 to 36."""


class DateReader:
    """Reads the dates and times of one language."""

    def __init__(self, lexicon: Lexicon) -> None:
        def listed(name: str) -> str:
            return any_of(lexicon.listed(name))

        self._clock, self._quantities = ClockReader(lexicon), quantity_reader(lexicon)
        self._months, self._weekdays = lexicon.months, lexicon.weekdays
        self._ordinals = lexicon.ordinals
        self._eras: dict[str, int] = lexicon.table.get("eras", {})
        self._buddhist = lexicon.table.get("buddhist_years", False)
        self._month_first = lexicon.language in ("en", None)
        self._dotted = lexicon.table.get("decimal") == ","
        self._ambiguous = frozenset(lexicon.listed("ambiguous"))
        articles = set(lexicon.listed("articles")) - lexicon.numerals.keys()
        # The commonest starts of other values, so that they skip all that follows.
        self._no_date = re.compile(rf"{any_of(articles)} |\W|\d{{3}}(?![\d年])|\d\d?(?:%|,\d)")
        self._leader = re.compile(rf"\b{listed('date_leaders')} $")
        ends = "" if lexicon.table.get("suffixing") else WORD_END
        gap = " ?" if lexicon.table.get("unspaced") else "[ -]"
        months = any_of(self._months) + ends
        month = rf"(?P<month>{months})(?!(?<=\d)[.,]?\d)"
        link = rf"(?:{listed('date_links')} )?"
        ordinal, ending = any_of(self._ordinals) + WORD_END, listed("ordinal_endings")
        day = rf"(?P<day>\d\d?|{ordinal})(?!\d)(?:{ending}|[.º°])?"
        year = rf"(?:\.?,?{gap}{link}(?P<year>\d{{4}})(?!\d))?"
        self._day_first = re.compile(rf"{day}{gap}{link}{month}{year}")
        self._day_last = re.compile(rf"{month}(?:\.? {link}{day}(?<!\.)(?![:.,]?\d|\w| ?%))?{year}")
        self._year_first = re.compile(
            rf"(?P<year>(?:19|20)\d\d)[,.]?[ -](?!{listed('ambiguous')} [a-z]){month}"
            r"(?![ .,\d]{1,6}\d{4})(?:[ -](?P<day>\d\d?)(?![.,:]?\d))?"
        )
        words = lexicon.listed("range") + lexicon.listed("through")
        self._link_ends = (*_DASHES, *words, *lexicon.listed("date_leaders"), "the")
        to = rf" ?(?:{any_of(_DASHES)}|{any_of(words)}) ?(?:(?:{listed('date_leaders')}|the) )?"
        self._first_day = re.compile(rf"(\d\d?)(?:[./-](\d\d?))?((?:{ending}|[.º°])?){to}(?=\d)")
        self._last_day = re.compile(
            rf"(\d\d?)(?![.,:/]?\d)(?:{ending}|[日号號일])?(?:, (\d{{4}})(?!\d))?"
        )
        self._opening = re.compile(
            rf"(?:(?<!\w){months}\.? \d\d?{ending}?"
            rf"|(?:\d{{4}}[年년] ?)?\d\d?[月월] ?\d\d?[日号號일])(?={to}$)"
        )
        self._century = re.compile(rf"([12]?\d|{ordinal})(?:{ending}|\.)?[ -]{listed('century')}")
        # A number that is followed by none of these words starts no date and no time.
        cues = [*self._months, *words, *lexicon.listed("date_links"), *lexicon.listed("century")]
        cue, numeral = any_of([*cues, *self._clock.cues]), any_of(lexicon.numerals)
        self._counts = re.compile(rf"(?:\d\d?|{numeral}) (?=[a-z])(?!{cue}{ends})")
        self._counted = {**self._ordinals, **{n: i for i, n in enumerate("一二三四", 1)}}
        first_four = any_of(word for word, number in self._counted.items() if number <= 4)
        self._quarter = re.compile(
            r"(?:(?P<before>(?:19|20)\d\d)[ /-]?(?=q\d(?! \d{4})))?"
            r"(?:q(?P<digit>[1-4])(?![^\W_]|[.,]\d)|(?P<first>[1-4])q(?![a-z])(?P<short>\d\d\b)?"
            rf"|(?P<word>{first_four}|[1-4](?:{ending}|[.º°]|(?! )))[ -]?"
            rf"{any_of(common('quarter'))}{ends})"
            rf"(?(before)|(?:[ /-]?{link}(?:fy ?)?(?P<year>(?:19|20)\d\d)(?![\d%]|[.,]\d)"
            r"|(?: ?'| fy)(?P<cut>\d\d)\b)?)"
        )
        weekday = any_of(self._weekdays)
        self._weekday = re.compile(
            rf"({weekday}){ends}(?:\.? ?(?:[-–~〜～]|{listed('through')}) ?({weekday}){ends})?"
        )

    def read(self, text: str, start: int) -> tuple[Value, int] | None:
        """The date or time at `start` of a text in lower case, and where it ends."""
        if self._no_date.match(text, start):
            return None
        if match := self._quarter.match(text, start):
            return self._of_quarter(match), match.end()
        if self._counts.match(text, start):
            return self._end_of_range(text, start) if text[start].isdecimal() else None
        if match := self._century.match(text, start):
            year = 100 * ((self._ordinals.get(match[1]) or int(match[1])) - 1)
            return Value("date", step=100, dates=((year, None, None),), loose=not year), match.end()
        if text[start].isdecimal():
            return (
                self._in_digits(text, start)
                or self._clock.read(text, start)
                or self._start_of_range(text, start)
                or self._without_year(text, start)
                or self._end_of_range(text, start)
            )
        if match := self._weekday.match(text, start):
            return self._days(match)
        if match := self._day_last.match(text, start):
            if match[0] in self._ambiguous:
                return None
            # Where months are numbered, "month 2 million" is none.
            numbered = match[0][-1].isdecimal() and match[0] == match["month"]
            if numbered and self._is_measure(text, start + match[0].rindex(" ") + 1):
                return None
            return self._named(match)
        # "The second may be ..." is no date.
        if (match := self._day_first.match(text, start)) and match[0].count(" ") > 1:
            return self._named(match)
        return self._clock.read(text, start)

    def _of_quarter(self, match: re.Match[str]) -> Value:
        """A quarter, with its months as further readings."""
        written = match["digit"] or match["first"] or match["word"]
        number, short = (
            self._counted.get(written) or int(written[0]),
            match["short"] or match["cut"],
        )
        year = 2000 + int(short) if short else _int(match["before"] or match["year"])
        months = (_QUARTERS + number, *range(3 * number - 2, 3 * number + 1))
        return Value("date", dates=tuple((year, month, None) for month in months))

    def _days(self, match: re.Match[str]) -> tuple[Value, int] | None:
        first = self._weekdays[match[1]]
        if first in _DAY_GROUPS:
            return Value("weekday", _DAY_GROUPS[first], loose=True), match.end(1)
        # "So" and "we" are days only in a timetable.
        is_short = len(match[0]) <= 2 and match[0] < "\u0900"
        if is_short and not _TIME_NEXT.match(match.string, match.end()):
            return None
        count = (self._weekdays[match[2]] - first) % 7 if match[2] else 0
        days = tuple((first + offset) % 7 for offset in range(count + 1))
        return Value("weekday", days, loose=match[0] in self._ambiguous), match.end()

    def _in_digits(self, text: str, start: int) -> tuple[Value, int] | None:
        if match := _YEAR_FIRST.match(text, start):
            return self._dated([(int(match[1]), int(match[3]), int(match[4]))], match.end())
        if match := _YEAR_LAST.match(text, start):
            year = int(match[4]) + (2000 if len(match[4]) == 2 else 0)
            return self._dated(self._orders(year, int(match[1]), int(match[3])), match.end())
        if match := _MONTH_AND_YEAR.match(text, start):
            return self._dated([(int(match[2]), int(match[1]), None)], match.end())
        # "2011-12" and "2008-10" are more often spans of years.
        if (match := _YEAR_AND_MONTH.match(text, start)) and int(match[2]) <= int(match[1]) - 2000:
            return self._dated([(int(match[1]), int(match[2]), None)], match.end())
        if match := _COUNTED.match(text, start):
            counted = _int(match["year"] or match["alone"])
            if counted and counted < 1000:
                eras = (n for era, n in self._eras.items() if text.endswith(era, 0, start))
                if not (before := next(eras, 0)):
                    return None  # A number of years.
                counted += before
            return self._dated([(counted, _int(match["month"]), _int(match["day"]))], match.end())
        match = self._day_first.match(text, start) or self._year_first.match(text, start)
        return self._named(match) if match else None

    def _without_year(self, text: str, start: int) -> tuple[Value, int] | None:
        """Reads "3/15" and "30.09.", where they can be no fraction, score or decimal."""
        match = _NO_YEAR.match(text, start)
        if not match or self._is_measure(text, match.start(3)):
            return None
        first, second = int(match[1]), int(match[3])
        led = self._leader.search(text, max(0, start - _LOOK_BACK), start)
        if match[2] == ".":
            goes_on = re.match(r"\.(?:,| [a-z])", text[match.end() : match.end() + 3])
            is_date = self._dotted and (goes_on or (led and first > 24))
        else:
            padded = "0" in (match[1][0], match[3][0])
            is_day = max(first, second) > 12 and second not in (7, 16, 20)
            is_date = padded or is_day or (led and not (first < second <= 4 or match[0] == "24/7"))
        if not (is_date and first and second):
            return None
        return self._dated(self._orders(None, first, second), match.end())

    def _start_of_range(self, text: str, start: int) -> tuple[Value, int] | None:
        """The "3" of "3 to 7 June" shares the month and year of the "7"."""
        match = self._first_day.match(text, start)
        last = self._in_digits(text, match.end()) if match else None
        if not match or not last:
            return None
        year, month, day = last[0].dates[0]
        if match[2]:
            return self._dated([(None, int(match[2]), int(match[1]))], match.end(3))
        leads = text.startswith((f"{day}", f"0{day}"), match.end())
        is_earlier = day and leads and 0 < int(match[1]) < day
        return self._dated([(year, month, int(match[1]))], match.end(3)) if is_earlier else None

    def _end_of_range(self, text: str, start: int) -> tuple[Value, int] | None:
        """The "18" of "June 16-18" shares the month of the "16"."""
        if not text.endswith(self._link_ends, 0, start - text.endswith(" ", 0, start)):
            return None
        opening = self._opening.search(text, max(0, start - _LOOK_BACK), start)
        match = self._last_day.match(text, start) if opening else None
        first = self.read(text, opening.start()) if opening and match else None
        if not match or not first or not first[0].dates:
            return None
        year, month, day = first[0].dates[0]
        counts = match.end() == match.end(1) and self._is_measure(text, start)
        if counts or int(match[1]) <= (day or 31):
            return None
        return self._dated([(_int(match[2]) or year, month, int(match[1]))], match.end())

    def _is_measure(self, text: str, start: int) -> bool:
        found = self._quantities.read(text, start, ranges=False)
        return bool(found and (found[0].unit.name or found[0].step != 1))

    def _orders(self, year: int | None, first: int, second: int) -> list[Date]:
        readings: list[Date] = [(year, second, first)]
        if self._month_first or second > 12 or (year is None and not self._dotted):
            readings.append((year, first, second))
        return readings

    def _named(self, match: re.Match[str]) -> tuple[Value, int] | None:
        day = self._ordinals.get(match["day"]) or _int(match["day"])
        date = (_int(match["year"]), self._months[match["month"]], day)
        return self._dated([date], match.end())

    def _dated(self, readings: list[Date], end: int) -> tuple[Value, int] | None:
        if self._buddhist:
            readings = [(y - 543 if y and y > 2400 else y, m, d) for y, m, d in readings]
        valid = tuple(d for d in readings if any(d) and (d[1] or 1) <= 12 and (d[2] or 1) <= 31)
        return (Value("date", dates=valid), end) if valid else None


def _int(digits: str | None) -> int | None:
    return int(digits) if digits else None


@cache
def date_reader(lexicon: Lexicon) -> DateReader:
    """The reader for a language, built once."""
    return DateReader(lexicon)
