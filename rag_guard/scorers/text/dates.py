"""Reading dates, days of the week and times of day."""

from __future__ import annotations

import re
from functools import cache

from rag_guard.scorers.text.lexicon import WORD_END, Lexicon, any_of, common, entries
from rag_guard.scorers.text.quantities import quantity_reader
from rag_guard.scorers.text.values import Date, Value

_NOON = 720
_DAY = 1440
_RANGE_MARKS = ("-", "–", "~", "〜", "～", "至", "到")
_ISO = re.compile(
    r"(?:(?<=\d\dt)|(?<=-\d\d )(?=\d\d:\d\d(?::|z))|(?=[\d:.]{5,18}z\b))([01]\d|2[0-3]):([0-5]\d)"
    r"(?::\d\d(?:\.\d{1,9})?)?(?:z\b|[+-][01]\d(?::?(?:00|30|45))?(?![\d:]))?"
    r"(?! ?[ap]\.?m\b)(?![\d:])"
)
_DAWN = 4 * 60
_REGIONS = "Africa|America|Asia|Atlantic|Australia|Etc|Europe|Pacific|US"
_AFTER_TIME = r"(?:(?<=[\d ][AaPp][Mm] )|(?<=\.[Mm]\. )|(?<=:\d\d )|(?<=noon ))\(?"
ZONE = re.compile(
    rf"\b(?:{any_of(common('time_zones'))}|(?:{_REGIONS})/[A-Z][\w/]{{2,40}}"
    r"|(?:Eastern|Pacific|Central|Mountain|Western|Atlantic|Greenwich|British|Universal)"
    r"(?: (?:European|Standard|Daylight|Summer|Mean)){0,2} [Tt]ime)\b"
    rf"|{_AFTER_TIME}(?:(?:[A-Z][A-Za-z]{{1,20}} ){{1,3}}[Tt]ime"
    rf"|{any_of(common('zones_after_time'))}(?! [A-Z]))\b"
)
"""The name of a time zone, which has too many spellings to be looked for as a name."""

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


class ClockReader:
    """Reads the times of one language."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._numerals = lexicon.numerals
        self._before_hour: dict[str, int] = lexicon.table.get("before_hour", {})
        self._times: dict[str, int] = lexicon.table.get("times", {})
        self._unspaced = lexicon.table.get("unspaced", False)
        self._night = frozenset(lexicon.listed("night"))
        self._evening = frozenset(lexicon.listed("evening")) | {"pm", "p.m.", "p.m", "p. m."}
        halves = [*self._evening, *self._night, *lexicon.listed("morning"), "a.m.", "a.m", "a. m."]
        if lexicon.language != "de":  # A preposition there.
            halves.append("am")
        self._halves_before = tuple(lexicon.listed("morning") + lexicon.listed("evening"))
        self._halves_before += tuple(self._night)
        # "3 nights" and "2 ways" may be spelled like three at night and two in the afternoon.
        self._other_words = frozenset(lexicon.listed("ambiguous")).union(
            entries(lexicon.table.get("units", {}).get("day", ""))
        )
        if not (self._unspaced or lexicon.table.get("denies_last")):
            self._halves_before = ()
        ends = "" if lexicon.table.get("suffixing") else WORD_END
        half, clock = any_of(halves), any_of(lexicon.listed("clock"))
        after = any_of(set(halves) - set(self._halves_before))
        # The word for an hour tells a time only beside minutes or a part of the day.
        units = ["h", "hs", *entries(lexicon.table.get("units", {}).get("hour", ""))]
        unit = any_of(units)
        self.cues = [*halves, *units, *self._times, *lexicon.listed("clock")]
        """The words that may follow the number of an hour."""
        self.cues += lexicon.listed("and_a_half")
        and_a_half = any_of([*lexicon.listed("and_a_half"), "半", "반"])
        tail = (
            rf"(?: ?(?P<clock>{clock}){ends}(?![間간])(?: ?(?P<late>\d\d?)[分분])?"
            rf"| ?(?P<unit>{unit}){WORD_END})?(?: ?(?P<half>{and_a_half}))?"
            rf"(?: ?(?P<after>{after}){WORD_END})?"
        )
        spaced = any_of(f" {word} " for word in ["h", *lexicon.listed("before_minutes")])
        self._time = re.compile(
            rf"(?:(?P<before>{half}) ?)?(?P<hour>[012]?\d)"
            rf"(?:(?P<mark>[:：.h]|{spaced})(?P<minute>[0-5]\d|(?<=:)0)(?::\d\d)?)?(?![\d]|[.,]\d)"
            r"(?!(?:(?<=h\d\d)|(?<=[^\W\d] \d\d)) ?(?:m|mins?|minutes?|phút)\b)" + tail
        )
        hours = any_of(word for word, amount in self._numerals.items() if amount in range(1, 13))
        self._spoken_time = re.compile(
            rf"(?:(?P<before>{half}) ?)?(?:(?P<shift>{any_of(self._before_hour)}) )?"
            rf"(?P<hour>十[一二]|{hours}|1?\d(?![.,:]?\d)){WORD_END}{tail}"
        )
        self._named_time = re.compile(rf"(?:12 )?({any_of(self._times)}){WORD_END}")

    def read(self, text: str, start: int) -> tuple[Value, int] | None:
        """The time at `start` of a text in lower case, and where it ends."""
        if match := _ISO.match(text, start):
            return Value("time", (int(match[1]) * 60 + int(match[2]),)), match.end()
        if match := self._named_time.match(text, start):
            return Value("time", (self._times[match[1]],), loose=True), match.end()
        if match := self._time.match(text, start):
            return self._in_digits(match)
        match = self._spoken_time.match(text, start)
        return self._in_words(match) if match else None

    def _in_digits(self, match: re.Match[str]) -> tuple[Value, int] | None:
        half, hour = self._half(match), int(match["hour"])
        # "22.00 uur" is a time, where decimals follow a comma; "1.25 hours" is none.
        is_marked = match["mark"] not in (None, ".") or (match["unit"] and match["minute"] == "00")
        if hour > 24 or not (half or match["clock"] or is_marked):
            return None
        minutes = hour * 60 + int(match["minute"] or match["late"] or 0) + 30 * bool(match["half"])
        if half and hour <= 12:
            times: tuple[int, ...] = (self._in_half(minutes, half),)
        elif 0 < hour < 12 and match["hour"][0] != "0" and match["minute"] != "0":
            times = (minutes, minutes + _NOON)
        else:
            times = (minutes % _DAY,)
        return Value("time", times), match.end()

    def _in_words(self, match: re.Match[str]) -> tuple[Value, int] | None:
        """Reads "five o'clock" and "half past five"."""
        half = self._half(match)
        # In Chinese, "one o'clock" is also "a little".
        is_clock = match["clock"] and not (self._unspaced and match["hour"] == "一")
        if not (half or is_clock or (match["shift"] and not match["unit"])):
            return None
        written = match["hour"]
        hour = self._numerals.get(written) or (
            int(written) if written.isdecimal() else sum(map(self._numerals.__getitem__, written))
        )
        late = self._before_hour.get(match["shift"], 0) + int(match["late"] or 0)
        minutes = int(hour * 60 + late + 30 * bool(match["half"])) % _NOON
        times = (self._in_half(minutes, half),) if half else (minutes, minutes + _NOON)
        return Value("time", times), match.end()

    def _half(self, match: re.Match[str]) -> str:
        """The part of the day that is named with the hour, if that may be a time at all."""
        text, start = match.string, match.start()
        if match["after"] and (match["unit"] or match["after"] not in self._other_words):
            return match["after"]
        is_range = text.startswith(_RANGE_MARKS, match.end())
        if not (match["clock"] or ":" in match[0] or (is_range and match["before"])):
            return ""
        if match["before"]:
            return match["before"]
        end = start - text.endswith(" ", 0, start)
        if text.endswith(self._halves_before, 0, end):
            return max((h for h in self._halves_before if text.endswith(h, 0, end)), key=len)
        return ""

    def _in_half(self, minutes: int, half: str) -> int:
        minutes %= _NOON
        is_late = half in self._evening or (half in self._night and minutes > _DAWN)
        return minutes + _NOON * is_late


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
