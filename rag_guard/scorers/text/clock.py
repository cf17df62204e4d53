"""Reading times of day."""

from __future__ import annotations

import re

from rag_guard.scorers.text.lexicon import WORD_END, Lexicon, any_of, common, entries
from rag_guard.scorers.text.values import Value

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
