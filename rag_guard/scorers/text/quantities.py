"""Reading numbers, in digits or words, with their units."""

from __future__ import annotations

import re
from functools import cache

from rag_guard.scorers.text.lexicon import WORD_END, Lexicon, any_of, common, entries, table
from rag_guard.scorers.text.values import NO_UNIT, UnitOfMeasure, Value

_DIGITS = r"\d{1,3}(?:[ ']\d{3}){1,5}(?!\d)(?:[.,]\d{1,9})?|\.?\d{1,18}(?:[.,]\d{1,18}){0,6}"
_FRACTIONS = {"½": 0.5, "¼": 0.25, "¾": 0.75, "⅓": 1 / 3, "⅔": 2 / 3}
_FRACTION = re.compile(r" ?([½¼¾⅓⅔])|(?: ([1-7]))?/([2348])(?![\d/])")
_SUFFIXES = {"k": 1e3, "m": 1e6, "mn": 1e6, "b": 1e9, "bn": 1e9}
_COMPOUNDS = {("hour", "minute"), ("minute", "second"), ("year", "month"), ("foot", "inch")}
_COMPOUNDS |= {(name, "cent") for name in ("dollar", "euro", "franc", "zloty", "rouble")}
_DIVIDED = {larger for larger, _ in _COMPOUNDS}
_NO_CENTS = re.compile(r"[.,][-–](?!\d)")
_HUNDREDS = re.compile(r" \d{3}(?![.,]?\d)")
_PENCE = re.compile(r"p\b(?!\.m)")
_SHORT_MINUTES = re.compile(r" ?([0-5]?\d)m\b")
_SHORT_SECONDS = re.compile(r"(\d{1,3}) ?m(?:in)? ?([0-5]?\d) ?s\b")
_INDIAN_SCALE = re.compile(r" ?(?:(crs?)|lacs?|l)\b")
_YEARS = range(1500, 2101)


class QuantityReader:
    """Reads the quantities of one language."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._numerals = lexicon.numerals
        self._decimal = lexicon.table.get("decimal")
        self._unspaced = lexicon.table.get("unspaced", False)
        self._other_words = frozenset(lexicon.listed("articles") + lexicon.listed("ambiguous"))
        self.units: dict[str, UnitOfMeasure] = {}
        """Each unit, by the symbols and words for it."""
        named = {}
        for name, (dimension, size, symbols) in table("common")["units"].items():
            named[name] = UnitOfMeasure(name, dimension, size)
            self.units |= dict.fromkeys(entries(symbols), named[name])
        for name, words in lexicon.table.get("units", {}).items():
            self.units |= dict.fromkeys(entries(words), named[name])
        self._amounts = {
            phrase: Value("number", (amount,), named[unit], loose=True)
            for phrase, (amount, unit) in lexicon.table.get("amounts", {}).items()
        }

        def listed(name: str) -> str:
            return any_of(lexicon.listed(name))

        # Where endings attach to a unit, as in Korean and Turkish, only a symbol must end there.
        ends = r"(?:(?<=[^\W\d_]{3})|(?<=[^\x00-\xff])|(?![^\W\d_]))"
        ends = ends if lexicon.table.get("suffixing") else WORD_END
        unit, numeral = any_of(self.units), any_of(self._numerals)
        scale = any_of(word for word, amount in self._numerals.items() if amount >= 100)
        self._amount = re.compile(any_of(self._amounts) + WORD_END)
        # The "d'" of "d'une minute"; "un'ora" is an amount as it stands.
        cut = any_of(set(lexicon.listed("elisions")) - self._numerals.keys())
        self._elided = re.compile(cut + "'")
        self._half_of = re.compile(rf"{listed('half_of')} (?={scale})")
        self._leading = re.compile(
            rf"({any_of([*common('leading'), *lexicon.listed('leading')])}) ?"
        )
        self._minus = re.compile(rf"(?:(?<![\da-z°℃℉])[-−–]|{any_of(common('minus'))} ?)$")
        self._below_zero = re.compile(" " + listed("below_zero"))
        self._digits = re.compile(_DIGITS)
        self._scale = re.compile(
            rf"[ -]?({scale}){ends}\.?(?<![a-z]{{4}}\.)|(k|mn?|bn?)(?![23]){WORD_END}"
        )
        self._numeral = re.compile(rf"([ -]?(?:{listed('number_links')}[ -]?)?)({numeral})")
        self._article = re.compile(listed("articles") + WORD_END)
        self._ends = re.compile(ends)
        self._half = re.compile(rf" ?{listed('and_a_half')}{WORD_END}")
        self._ordinal = re.compile(listed("ordinal_endings") + WORD_END)
        self._unit = re.compile(rf"\+?[ -]{{0,3}}(?:{listed('unit_links')} ?)?({unit}){ends}(?!')")
        self._later_unit = re.compile(rf"[ -]{listed('unit_adjectives')}[ -]({unit}){ends}")
        seconds = [phrase.split()[1] for phrase in self._amounts if " " in phrase]
        for name in ("unit_adjectives", "unit_links", "range", "and_a_half", "ordinal_endings"):
            seconds += lexicon.listed(name)
        self.mere_article = re.compile(
            rf"{listed('articles')} (?![\W\d]|{numeral}|(?:{unit}|{any_of(seconds)}){ends})"
        )
        """Matches where `read` would find nothing in an article, which is its commonest task."""
        self._plus = re.compile(rf",? ?(?:{listed('number_links')} )?(?=\w)")
        self._share = re.compile(listed("percent_before") + " ?")
        self._range = re.compile(rf" ?(?:[-–—~〜～]|{listed('range')}) ?(?=\S)")

    def read(self, text: str, start: int, *, ranges: bool = True) -> tuple[Value, int] | None:
        """The quantity at `start` of a text in lower case, and where it ends."""
        if cut := self._elided.match(text, start):
            start = cut.end()
        halved = self._half_of.match(text, start)
        if halved and (whole := self.read(text, halved.end(), ranges=False)):
            amounts, step = (whole[0].amounts[0] / 2,), whole[0].step / 10
            return whole[0]._replace(amounts=amounts, step=step, loose=False), whole[1]
        if known := self._amount.match(text, start):
            return self._amounts[known[0]], known.end()
        if short := _SHORT_SECONDS.match(text, start):
            amounts = (int(short[1]) + int(short[2]) / 60,)
            return Value("number", amounts, self.units["min"], step=1 / 60), short.end()
        unit, first = NO_UNIT, start
        if share := self._share.match(text, start):
            number = self._number(text, share.end(), has_unit=True)
            return number and (number[0]._replace(unit=self.units["%"], loose=False), number[1])
        if leading := self._leading.match(text, start):
            unit, start = self.units[leading[1]], leading.end()
            start += text.startswith("-", start)
        number = self._number(text, start, has_unit=bool(leading))
        if number is None:
            return None
        value, end = number
        if unit.name == "rupee" and (scale := _INDIAN_SCALE.match(text, end)):
            size, end = 1e7 if scale[1] else 1e5, scale.end()
            value = value._replace(amounts=(value.amounts[0] * size,), step=value.step * size)
        elif not leading and (scale := _INDIAN_SCALE.match(text, end)) and scale[1]:
            # Crores, or a credit.
            value = value._replace(amounts=(*value.amounts, value.amounts[0] * 1e7))
        if no_cents := _NO_CENTS.match(text, end):
            end = no_cents.end()
        value, end = self._with_half(value, text, end)
        after = self._unit.match(text, end) or self._later_unit.match(text, end)
        if after and self._leads_next(after, value):
            after = None
        if after and (not leading or self.units[after[1]] == unit):
            unit = self.units[after[1]]
            value, end = self._with_half(value, text, after.end())
            if value.spelled and value.amounts == (1,) and unit.dimension:
                value = value._replace(loose=False)
            if unit.name == "price_in_tenths":
                # "8折" is 80% of the price, and so 20% off.
                paid = value.amounts[0] * (10 if value.amounts[0] < 10 else 1)
                value, unit = value._replace(amounts=(100 - paid, paid)), self.units["%"]
            if ranges and not leading and unit.name in _DIVIDED:
                value, end = self._with_smaller(value, unit, text, end)
        elif value.amounts[0] < 100 and not leading and _PENCE.match(text, end):
            unit, end = self.units["¢"], end + 1
        elif ordinal := self._ordinal.match(text, end):
            return value, ordinal.end()
        elif ranges and (link := self._range.match(text, end)):
            value, unit = self._as_start_of_range(value, unit, text, link.end())
        if not unit.name:
            written = text[start:end]
            if written in self._other_words or (value.spelled and self._unspaced):
                return None
            if len(written) == 4 and written.isdecimal() and int(written) in _YEARS:
                is_decade = text.startswith(("s", "'s", "er"), end)
                return Value("date", dates=((int(written), None, None),), loose=is_decade), end
        elif unit.name == "count":
            return value._replace(loose=value.spelled and value.amounts == (1,)), end
        below = self._below_zero.match(text, end)
        if below or any(self._minus.search(text, max(0, at - 12), at) for at in {first, start}):
            value, end = value._replace(negative=True), below.end() if below else end
        return value._replace(unit=unit), end

    def _leads_next(self, unit: re.Match[str], value: Value) -> bool:
        """Whether a currency belongs to the number after it, as in "a $200 purchase"."""
        text = unit.string
        if unit.start(1) == unit.start() or not (sign := self._leading.match(text, unit.start(1))):
            return False
        is_glued = text[sign.end() - 1] != " "
        return (is_glued or value.loose) and bool(self._digits.match(text, sign.end()))

    def _as_start_of_range(
        self, value: Value, unit: UnitOfMeasure, text: str, at: int
    ) -> tuple[Value, UnitOfMeasure]:
        """In "3 to 5 million euros" the first number shares the scale and unit of the second."""
        second = self.read(text, at, ranges=False)
        if not second or second[0].kind != "number" or second[0].loose:
            return value, unit
        last = second[0]
        if last.step >= 100 > value.step and value.amounts[0] < 1000:
            scale = 1000 ** ((len(f"{last.amounts[0]:.0f}") - 1) // 3)
            value = value._replace(amounts=(value.amounts[0] * scale, *value.amounts))
        is_year = value.amounts[0] in _YEARS and last.amounts[0] < value.amounts[0]
        return value, unit if unit.name or is_year else last.unit

    def _with_smaller(
        self, value: Value, unit: UnitOfMeasure, text: str, end: int
    ) -> tuple[Value, int]:
        """Adds the minutes of "1 hour and 45 minutes"."""
        if unit.name == "hour" and (short := _SHORT_MINUTES.match(text, end)):
            amounts = (value.amounts[0] + int(short[1]) / 60,)
            return value._replace(amounts=amounts, step=1 / 60), short.end()
        link = self._plus.match(text, end)
        second = self.read(text, link.end(), ranges=False) if link else None
        if second and not second[0].loose and (unit.name, second[0].unit.name) in _COMPOUNDS:
            size = second[0].unit.size / unit.size
            # "1 hour, 90 minutes or 2 hours" is a list.
            if text.startswith(",", end) and (
                unit.dimension != "duration" or size * second[0].amounts[0] >= 1
            ):
                return value, end
            amounts = (value.amounts[0] + second[0].amounts[0] * size,)
            return value._replace(amounts=amounts, step=size, loose=False), second[1]
        return value, end

    def _with_half(self, value: Value, text: str, end: int) -> tuple[Value, int]:
        if half := self._half.match(text, end):
            amounts = (value.amounts[0] + 0.5,)
            return value._replace(amounts=amounts, step=0.1, loose=False), half.end()
        return value, end

    def _number(self, text: str, start: int, *, has_unit: bool) -> tuple[Value, int] | None:
        digits = self._digits.match(text, start)
        if not digits:
            return self._spelled(text, start)
        amounts, step = _readings(digits[0], self._decimal)
        end = digits.end()
        if (part := _FRACTION.match(text, end)) and (part[1] or part[2]):
            extra = _FRACTIONS[part[1]] if part[1] else int(part[2]) / int(part[3])
            return Value("number", (amounts[0] + extra,), step=0.01), part.end()
        if part and amounts[0] < int(part[3]):
            return Value("number", (amounts[0] / int(part[3]),), step=0.01), part.end()
        for _ in range(2):
            scale = self._scale.match(text, end)
            if not scale:
                break
            size = self._numerals[scale[1]] if scale[1] else _SUFFIXES[scale[2]]
            scaled = tuple(amount * size for amount in amounts)
            if scale[2] == "m" and not has_unit:
                # Millions, or metres.
                return Value("number", amounts + scaled, step=step), scale.end()
            amounts, step, end = scaled, step * size, scale.end()
            # A number may go on in digits: "1万2000", "12 bin 500".
            goes_on = text[end - 1] > "\u3400" or (scale[1] and _HUNDREDS.match(text, end))
            if goes_on and (rest := self._number_below(size, text, end)):
                more = rest[0].amounts[0]
                sums = (more * size / 10, more) if more < 10 else (more,)
                return rest[0]._replace(amounts=tuple(amounts[0] + n for n in sums)), rest[1]
        return Value("number", amounts, step=step), end

    def _number_below(self, size: float, text: str, at: int) -> tuple[Value, int] | None:
        digits = self._digits.match(text, at + text.startswith(" ", at))
        if not digits:
            return None
        scale = self._scale.match(text, digits.end())
        factor = self._numerals[scale[1]] if scale and scale[1] else 1
        amount = _readings(digits[0], self._decimal)[0][0] * factor
        end = scale.end() if scale and scale[1] else digits.end()
        return (Value("number", (amount,), step=factor), end) if amount < size else None

    def _spelled(self, text: str, start: int) -> tuple[Value, int] | None:
        article = self._article.match(text, start)
        total, group, step = 0.0, 0.0, 1.0
        best = (Value("number", (1,), loose=True), article.end()) if article else None
        end = article.end() if article else start
        amount = 0.0
        for position in range(12):
            match = self._numeral.match(text, end)
            if not match:
                break
            scale, amount, linked = amount, self._numerals[match[2]], len(match[1]) > 1
            if self._unspaced and scale >= 100 and 0 < amount < 10 and self._is_last(match):
                # "一万五" leaves out its last scale, and is 15,000.
                group, step = group + amount * scale / 10, scale / 10
            elif amount > total > 0 and amount >= 1e4 and not linked:
                total, group, step = (total + group) * amount, 0, amount
            elif amount >= 1000 and not linked:
                total, group, step = total + (group or 1) * amount, 0, amount
            elif amount in (10, 12, 100) and 0 < group % 100 < 10 and self._multiplies(match[2]):
                group += group % 100 * (amount - 1)
            elif amount == 100 and not linked:
                group = (group or 1) * amount
            elif (article and not position) or not _continues(group, amount, match[1], position):
                break
            else:
                group, step = group + amount, 1
            end = match.end()
            if self._ends.match(text, end):
                # Alone, "one" is as often a pronoun, and "million" a figure of speech.
                loose = not position and (amount <= 1 or (amount >= 1e6 and not article))
                best = Value("number", (total + group,), step=step, spelled=True, loose=loose), end
        return best

    def _is_last(self, numeral: re.Match[str]) -> bool:
        return not self._numeral.match(numeral.string, numeral.end())

    def _multiplies(self, numeral: str) -> bool:
        return self._unspaced or self._numerals[numeral] != 10


def _continues(group: float, amount: float, link: str, position: int) -> bool:
    """Whether a numeral adds to those before it, unlike the "three" of "two and three"."""
    rest = group % 100
    if not position or rest == 0:
        return not position or amount < 1000
    if rest % 10 == 0:
        return amount < 10
    return rest < 10 and amount % 10 == 0 and bool(link) and " " not in link


def _readings(digits: str, decimal: str | None) -> tuple[tuple[float, ...], float]:
    """What digits may mean, the likeliest first, and the worth of the last digit."""
    if digits.isdecimal():
        return (float(digits),), 1
    digits = "0" * digits.startswith(".") + digits.replace(" ", "").replace("'", "")
    *head, tail = re.split("[.,]", digits)
    whole = float("".join(head) + tail)
    marks = re.findall("[.,]", digits)
    if not marks or (len(marks) > 1 and len(set(marks)) == 1 and len(tail) == 3):
        return (whole,), 1
    step = 10.0 ** -len(tail)
    fraction = float(f"{''.join(head)}.{tail}")
    if len(tail) != 3 or len(marks) > 1 or head[0] == "0" or len(head[0]) > 3:
        return (fraction,), step
    if tail == "000" and marks[0] != decimal:
        return (whole,), step
    # "1.200" follows the language, though writers carry a source's spelling over.
    if marks[0] == decimal:
        return (fraction, whole), step
    return (whole, fraction), step


@cache
def quantity_reader(lexicon: Lexicon) -> QuantityReader:
    """The reader for a language, built once."""
    return QuantityReader(lexicon)
