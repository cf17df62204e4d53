"""Finds the parts of many or long passages that an answer could rest on.

The index holds words as they are written, which costs little and needs no language. Only the few
words of the answer and the question are stemmed, and looked up by their beginnings.
"""

from __future__ import annotations

import heapq
import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from operator import add
from typing import NamedTuple

from rag_guard._util import deadline
from rag_guard.scorers.text import markup
from rag_guard.scorers.text.decoding import Decoded
from rag_guard.scorers.text.language import detect_language, language_of_passage
from rag_guard.scorers.text.lexicon import UNSPACED, Lexicon, any_of, lexicon
from rag_guard.scorers.text.sections import Section, sections
from rag_guard.scorers.text.segmentation import pieces, sentences
from rag_guard.scorers.text.tokens import MINOR, Token, tokenize
from rag_guard.scorers.text.values import IDENTIFIERS, Value
from rag_guard.types.assessment import Span

WHOLE = 16_000
"""How many characters are read without choosing among their sentences."""
FEW = 6
"""How many documents are read without choosing among them."""

_SHORT = 2_000
"""A longer passage that is only on the topic is not read whole."""
_WIDE = re.compile(
    f"([\x80-\xbf،؛؟।\u2000-\u2bff\u3000-\u3040\uff01-\uff0f\uff1a-\uff20{UNSPACED}]+)"
)
"""Punctuation beyond ASCII, and the scripts without spaces."""
_UNSPACED_RUN = re.compile(f"[{UNSPACED}]+")
_GAPS = bytes(code if code > 127 or chr(code).isalnum() else 32 for code in range(256))
_DIGITS = re.compile(r"\d+")
_BEGINNING = 5
_ENDING = 4
_MOST_FORMS = 50
_PHONE_DIGITS = 7
_MOST_PARTS = 8
_LARGEST = 1e18
_LONGEST_QUESTION = 1_000
_COMMON = 100
"""A word in more sections than this points to none of them."""
_RANKED = 24
_BEST = 4
_COVERING = 4
"""How many sections a sentence draws in by their score, and for words that those lack."""
_ALIKE = 8
"""How many sections that fit a sentence alike are all read for its figures."""
_OF_BEST = 0.6
_BACKGROUND = 0.4
"""What the words of the question, and of the sentence before, count."""
_RELATED = 0.45
"""The share of a sentence, or of the question, that draws in a passage."""
_BY_CHANCE = 1.6
"""The weight of words that two unrelated texts may share."""
_OF_TOPIC = 0.25
"""The share of the best score for the whole answer from which a passage is read."""
_CROWD = 8
_STANDS_OUT = 1.4
"""How far a score must lie above that of the first passage after so many better ones."""
_BESIDE_A_VALUE = 0.8
"""The weight of other words that a section must share, for a value to draw it in."""
_PAIR = 0.5
_MOST_PLACES = 2

Forms = frozenset[str]
"""The words of the index that stand for one word or value of the answer, or else its pattern."""
_WordSet = dict[str, None]
"""Unlike a set, the garbage collector does not walk through it."""
_Ranking = list[tuple[float, int]]
"""Sections with their scores, the best first."""


class IndexedPassage:
    """One passage, with the words of each section."""

    def __init__(self, passage: str) -> None:
        self.decoded = Decoded(passage)
        text = self.decoded.text
        self.sections = sections(text)
        above: dict[tuple[int, int], _WordSet] = {}
        self.words = []
        for section in self.sections:
            deadline.stop_if_late()
            words = _words(text[section.start : section.end])
            for lead in section.leads:
                if lead not in above:
                    above[lead] = _words(text[slice(*lead)])
                words |= above[lead]
            self.words.append(words)
        self.lower = text.lower()

    def excerpt(self, sections: Iterable[Section]) -> str:
        """Some of its sections as one text, each after what it stands under."""
        parts: list[str] = []
        position = 0
        for start, end in sorted({span for s in sections for span in (*s.leads, (s.start, s.end))}):
            if end > position:
                parts += "\n" * (start > position), self.decoded.text[max(start, position) : end]
                position = end
        return "".join(parts)


def _words(text: str) -> _WordSet:
    """In a script without spaces, each pair of characters is a word."""
    text = text.lower().replace("\\n", " ")
    runs: list[str] = []
    if not text.isascii():
        parts = _WIDE.split(text)
        runs, text = _UNSPACED_RUN.findall("\n".join(parts[1::2])), " ".join(parts[::2])
    # Translating bytes is several times faster than any pattern.
    words: _WordSet = dict.fromkeys(text.encode(errors="replace").translate(_GAPS).decode().split())
    for run in runs:
        words.update(dict.fromkeys(map(add, run, run[1:])))
    return words


class Selection(NamedTuple):
    """What to read for an answer."""

    sections: dict[int, tuple[Section, ...]]
    """By passage, the most relevant first."""
    vague: list[Span]
    """The sentences that fit more sections alike than are read. Any may have their value."""


class _Query(NamedTuple):
    """A sentence, as it is looked up."""

    weights: dict[Forms, float]
    total: float = 0
    """With the weight of the words that no passage has."""
    figures: tuple[Forms, ...] = ()
    """Its numbers, dates and times. One that no passage has is empty."""
    identifiers: tuple[Value, ...] = ()

    def without_figures(self) -> _Query:
        return _Query({f: weight for f, weight in self.weights.items() if f not in self.figures})


class Index:
    """The passages of an exchange by their numbers. Sections are counted through all of them."""

    def __init__(self, passages: Mapping[int, IndexedPassage]) -> None:
        self.passages = passages
        self._words = [words for passage in passages.values() for words in passage.words]
        self._owners = [number for number, passage in passages.items() for _ in passage.words]
        self._first = {number: at for at, number in reversed(list(enumerate(self._owners)))}
        self._known: set[str] = set().union(*self._words)
        self._vocabulary = sorted(self._known)
        self._holding: dict[Forms, set[int]] = {}
        self._queries: dict[tuple[str, Lexicon], _Query] = {}
        self._forms: dict[tuple[str, Lexicon], Forms] = {}
        self._spelled: dict[str, list[int]] = {}
        self._languages: dict[int, str | None] = {}

    def select(self, question: str, answer: str, wanted: Collection[int] = ()) -> Selection:
        """The passages that are `wanted` are read whatever their words."""
        question = question[-_LONGEST_QUESTION:]
        language = detect_language(answer, detect_language(question, "en"))
        spans = [span for sentence in sentences(answer) for span in pieces(answer, *sentence)]
        asked = self._query(question, lexicon(detect_language(question, language)))
        said = [self._query(answer[start:end], lexicon(language)) for start, end in spans]
        topic = _Query({f: w for query in (asked, *said) for f, w in query.weights.items()})
        self._look_up(topic.weights)
        # With nothing to read, a check would take it that nothing was retrieved.
        overall = self._ranked(topic) or [(0, at) for at in sorted(self._first.values())[:1]]
        if not overall:
            return Selection({}, [])
        languages = {language, self._language(overall[0][1])}
        least = min(overall[0][0], max(_OF_TOPIC * overall[0][0], self._by_chance(overall)))
        topical = (at for score, at in overall[:FEW] if score >= least)
        chosen = Counter({at: 0.0 for at in topical if self._language(at) in languages})
        related = {*wanted, *(self._owners[at] for at in chosen)}

        rankings = [(asked, self._ranked(asked))]
        subjects: dict[Span, _Ranking] = {}
        for span, before, query in zip(spans, [_Query({}), *said], said, strict=False):
            rankings.append((query, self._ranked(query, asked, before)))
            if query.figures:
                subjects[span] = self._ranked(subject := query.without_figures(), asked, before)
                # Where its words lead, the value may stand in another form: "14 days", "two weeks".
                best = (at for _, at in subjects[span][:1] if self._held(subject, at))
                related.update(self._owners[at] for at in best if self._language(at) in languages)
        for query, ranked in rankings:
            leading = self._leading(query, ranked, topic, languages)
            related.update(self._owners[at] for at in leading)
        for query, ranked in rankings:
            chosen.update(self._evidence(query, ranked, related))
        vague = []
        for span, ranked in subjects.items():
            alike = self._alike(ranked, related)
            vague += [span] * (len(alike) > _ALIKE)
            chosen.update(dict.fromkeys(alike[:1] if len(alike) > _ALIKE else alike, 0))
        return Selection(self._to_read(chosen, wanted), vague)

    def _alike(self, ranked: _Ranking, related: set[int]) -> list[int]:
        """The sections of related passages that share the best score. Copies count once."""
        near = [(score, at) for score, at in ranked if self._owners[at] in related]
        best = {frozenset(self._words[at]): at for score, at in near if score == near[0][0]}
        return list(best.values())

    def _ranked(self, query: _Query, *background: _Query) -> _Ranking:
        """The sections that hold most of its words, of which rare ones count more."""
        weights = {f: _BACKGROUND * w for each in background for f, w in each.weights.items()}
        weights |= query.weights
        deadline.stop_if_late()
        scores: dict[int, float] = {}
        for forms in sorted(weights, key=lambda forms: len(self._holding[forms])):
            held: Collection[int] = self._holding[forms]
            weight = weights[forms] * math.log(1 + len(self._words) / len(held))
            if len(held) > _COMMON:
                held = scores.keys() & held or heapq.nsmallest(_RANKED, held)
            for at in held:
                scores[at] = scores.get(at, 0) + weight
        best = heapq.nsmallest(_RANKED, [(-score, at) for at, score in scores.items()])
        return [(-score, at) for score, at in best]

    def _by_chance(self, ranked: _Ranking) -> float:
        """The score that a section needs to stand out. Among many, some share words by chance."""
        best = {self._owners[at]: score for score, at in reversed(ranked)}
        return _STANDS_OUT * sum(sorted(best.values(), reverse=True)[_CROWD : _CROWD + 1])

    def _leading(
        self, query: _Query, ranked: _Ranking, topic: _Query, languages: set[str | None]
    ) -> Iterator[int]:
        """The sections that have much of a sentence, or a value of it and more of its topic."""
        least = max(_RELATED * query.total, min(_BY_CHANCE, query.total - 0.01))
        for score, at in ranked[:_BEST]:
            if score >= _OF_BEST * ranked[0][0] and self._held(query, at) >= least:
                yield at
        chance = min(self._by_chance(ranked), ranked[0][0] / 2) if ranked else 0
        likely = [at for score, at in ranked if score >= chance]
        for forms in filter(None, query.figures):
            for at in islice((at for at in likely if at in self._holding[forms]), 1):
                # Another language shares only values and names with it.
                beside = topic if self._language(at) in languages else query
                if self._held(beside, at) - query.weights[forms] >= _BESIDE_A_VALUE:
                    yield at

    def _held(self, query: _Query, at: int) -> float:
        return sum(weight for forms, weight in query.weights.items() if at in self._holding[forms])

    def _evidence(self, query: _Query, ranked: _Ranking, related: set[int]) -> dict[int, float]:
        """The best sections of related passages, and those with what these lack of `query`."""
        near = [(score, at) for score, at in ranked if self._owners[at] in related]
        found = {at: score for score, at in near[:_BEST] if score >= _OF_BEST * near[0][0]}
        order = [at for _, at in near]
        rest = sorted(
            query.weights.keys() - query.figures, key=lambda f: (len(self._holding[f]), min(f))
        )
        lacking = [forms for forms in rest if self._holding[forms].isdisjoint(found)]
        for forms in (*filter(None, query.figures), *lacking[:_COVERING]):
            held = self._holding[forms]
            if held.isdisjoint(found):
                others = (at for at in sorted(held) if self._owners[at] in related)
                best = next((at for at in order if at in held), next(others, None))
                if best is not None:
                    found[best] = 0
        for value in query.identifiers:
            found |= {at: found.get(at, 0) for at in self._spelling(value)}
        return found

    def _language(self, at: int) -> str | None:
        if (number := self._owners[at]) not in self._languages:
            self._languages[number] = language_of_passage(self.passages[number].decoded.text)
        return self._languages[number]

    def _spelling(self, value: Value) -> Iterator[int]:
        """Where a contact or a piece of code is written. Unlike a number, it is not by chance."""
        patterns = [re.escape(value.key)]
        if value.kind == "phone":
            patterns = [r"\D{0,3}".join(value.key[-_PHONE_DIGITS:])]
        elif value.kind == "code":
            parts = dict.fromkeys(map(re.escape, (value.key, *value.parts[:_MOST_PARTS])))
            patterns = [rf"{part}(?![a-z\d])(?<![a-z\d]{part})" for part in parts]
        elif value.kind == "url":
            patterns.append(re.escape(value.key.partition("/")[0]))
        for pattern in patterns:
            if pattern not in self._spelled:
                self._spelled[pattern] = list(
                    islice(self._search(re.compile(pattern)), _MOST_PLACES)
                )
            yield from self._spelled[pattern]

    def _search(self, pattern: re.Pattern[str]) -> Iterator[int]:
        for number, passage in self.passages.items():
            if found := pattern.search(passage.lower):
                at = bisect_right(passage.sections, found.start(), key=lambda each: each.start)
                yield self._first[number] + max(at - 1, 0)

    def _to_read(
        self, chosen: Counter[int], wanted: Collection[int]
    ) -> dict[int, tuple[Section, ...]]:
        """The best passages whole, as far as there is room, and of others what was chosen."""
        places: dict[int, dict[int, float]] = {}
        for at, score in chosen.most_common():
            places.setdefault(self._owners[at], {})[at - self._first[self._owners[at]]] = score
        selected, room = {}, WHOLE
        for number in dict.fromkeys([*places, *wanted]):
            every, found = self.passages[number].sections, places.get(number, {})
            is_needed = any(found.values()) or number in wanted
            if (size := len(self.passages[number].lower)) <= min(
                room, WHOLE if is_needed else _SHORT
            ):
                selected[number], room = tuple(every), room - size
                continue
            # "It costs $5" has its subject in the sentence before, which may end another section.
            best = [at for at in islice(found, 1) if not every[at].in_record]
            near = {0, *found, *(at + step for at in best for step in (-1, 1))}
            selected[number] = tuple(every[at] for at in sorted(near) if 0 <= at < len(every))
        return selected

    def _look_up(self, wanted: Iterable[Forms]) -> None:
        """Finds the sections that hold each, in one pass."""
        new: dict[Forms, set[int]] = {f: set() for f in wanted if f not in self._holding}
        by_word: dict[str, list[set[int]]] = {}
        for forms, held in new.items():
            for word in forms:
                by_word.setdefault(word, []).append(held)
        sought = set(by_word)
        for at, words in enumerate(self._words if new else ()):
            for word in words.keys() & sought:
                for held in by_word[word]:
                    held.add(at)
        self._holding |= new

    def _query(self, sentence: str, words: Lexicon) -> _Query:
        if (key := (sentence.strip(), words)) in self._queries:
            return self._queries[key]
        deadline.stop_if_late()
        text = markup.blank(key[0])
        found: dict[str, tuple[Forms, float]] = {}
        figures, identifiers = [], []
        for token in tokenize(text, words):
            written, value = text[token.start : token.end].lower(), token.value
            if value and value.kind in (*IDENTIFIERS, "weekday"):
                parts = sorted(_words(written))
                found |= {part: (frozenset(self._known & {part}), 1 / len(parts)) for part in parts}
                identifiers += [value] * (value.kind in IDENTIFIERS)
            elif value and not value.loose:
                figures.append(self._of_figure(value, written, words))
                found[token.term] = figures[-1], 1
            elif token.weight > MINOR and not _UNSPACED_RUN.match(written):
                weight = token.weight * words.rarity(token.term)
                found[token.term] = self._of_word(token, written, words), weight
        for run in _UNSPACED_RUN.findall(text):
            for pair in map(add, run, run[1:]):
                found[pair] = frozenset(self._known & {pair}), _PAIR
        weights = {forms: weight for forms, weight in found.values() if forms}
        weights |= dict.fromkeys(filter(None, figures), 1)
        total = sum(weight for _, weight in found.values())
        self._queries[key] = _Query(weights, total, tuple(figures), tuple(identifiers))
        return self._queries[key]

    def _of_word(self, token: Token, written: str, words: Lexicon) -> Forms:
        if (written, words) not in self._forms:
            word = max(_words(written), key=lambda word: (len(word), word), default=written)
            size = min(len(words.stem(word)), words.table.get("prefix", _BEGINNING), _BEGINNING)
            # In a large vocabulary, a short beginning may not reach as far as the word itself.
            stems = {word, word[:size], word[: max(size, len(word) - 2)]}
            stems.update(words.stems_of(token.term))
            self._forms[written, words] = frozenset(
                form
                for stem in stems
                for form in self._between(stem, f"{stem}\uffff")
                if form == word
                or (len(form) <= len(word) + _ENDING and words.word(form).term == token.term)
                or (len(stem) == _BEGINNING and form.startswith(word[:-2]))
            )
        return self._forms[written, words]

    def _of_figure(self, value: Value, written: str, words: Lexicon) -> Forms:
        """Its leading number in each spelling, or else the whole of it where that can be found."""
        numbers, whole = _spellings(value, written, words)
        names = {word for word, number in words.numerals.items() if number in numbers}
        runs = {run for number in numbers for run in (str(number), f"{number:02}")}
        glued = (form for run in runs for form in self._between(f"{run}a", f"{run}\uffff"))
        forms = frozenset(self._known.intersection([*names, *runs, *glued]))
        if not (whole and forms):
            return forms
        if (exact := frozenset({whole})) not in self._holding:
            self._look_up([forms])
            search = re.compile(whole).search
            self._holding[exact] = {at for at in self._holding[forms] if search(self._text(at))}
        # A date may be in words that the pattern lacks, and a number may have been rounded.
        return exact if self._holding[exact] else forms

    def _text(self, at: int) -> str:
        passage = self.passages[self._owners[at]]
        start, end, *_ = passage.sections[at - self._first[self._owners[at]]]
        return passage.decoded.text[start:end].lower()

    def _between(self, first: str, last: str) -> list[str]:
        start = bisect_left(self._vocabulary, first)
        return self._vocabulary[
            start : min(bisect_left(self._vocabulary, last), start + _MOST_FORMS)
        ]


def _spellings(value: Value, written: str, words: Lexicon) -> tuple[set[int], str]:
    """Numbers of which a passage with `value` has one, and a pattern if it has several parts."""
    if value.kind == "time":
        return {int(time // 60 % turn) or turn for time in value.amounts for turn in (12, 24)}, ""
    if value.kind == "date":
        year, month, day = value.dates[0]
        if not (month and day):
            return {year or month or day or 0}, ""
        names = any_of(name[:3] for name, number in words.months.items() if number == month)
        of_month, of_day = rf"(?:(?<!\d)0?{month}(?!\d)|{names}[^\W\d]*)", rf"(?<!\d)0?{day}(?!\d)"
        return {day}, rf"{of_month}\D{{1,2}}{of_day}|{of_day}\D{{1,6}}{of_month}"
    amount = min(value.amounts[0], _LARGEST)
    whole, _, fraction = f"{amount:f}".rstrip("0").partition(".")
    groups = f"{int(whole):,}".split(",")
    numbers = {int(whole), int(groups[0]), *(int(run[:20]) for run in _DIGITS.findall(written)[:1])}
    spellings = [r"\D?".join(groups) + (rf"[.,]{fraction}0*" if fraction else "")]
    if value.is_money:  # Payment systems keep it in cents.
        numbers.add(round(amount * 100))
        spellings.append(str(round(amount * 100)))
    spellings.append(re.escape(written))
    is_plain = len(groups) == 1 and not fraction
    return numbers, "" if is_plain else rf"(?<!\d)(?:{'|'.join(spellings)})(?!\d)"
