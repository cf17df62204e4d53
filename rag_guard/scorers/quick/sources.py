"""Chooses what to read of an exchange's passages, and reads each part only once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rag_guard.scorers.text import markup
from rag_guard.scorers.text.lexicon import Lexicon
from rag_guard.scorers.text.passages import Caption, ParsedSource, SourceCache, Unit, read_units
from rag_guard.scorers.text.sections import Section
from rag_guard.scorers.text.selection import FEW, WHOLE, Index, IndexedPassage
from rag_guard.types.assessment import Span
from rag_guard.types.exchange import Passage

_PASTED = 500
"""Characters. A longer message of the user holds a document, which the answer may be about."""
_MOST_CITED = 20
_RECENT = 12
"""How many of the latest tools' results and pasted texts are read whatever their words."""

_recurring = SourceCache()


class Excerpt(NamedTuple):
    """What is read of a passage."""

    text: str
    """All of the passage that is a source."""
    sections: tuple[Section, ...] = ()
    """Empty if it is read whole."""


class Chosen(NamedTuple):
    excerpts: dict[int, Excerpt]
    """By the number of the passage, the most relevant first."""
    vague: list[Span]
    """The sentences of the answer whose values may stand in what is not read."""


def text_of(passage: Passage) -> str:
    """What is read of a passage as a source, for any claim or for some."""
    if passage.origin == "user":
        return passage.text if len(passage.text) > _PASTED else ""
    return passage.evidence or passage.text


class SourceReader:
    """The work on the passages of one check, or of all checks of one stream."""

    def __init__(self) -> None:
        self._index: tuple[dict[int, str], Index] | None = None
        self._indexed: dict[str, IndexedPassage] = {}
        self._units: dict[tuple[str, Lexicon, Caption], dict[Section, list[Unit]]] = {}
        self._parsed: dict[tuple[Excerpt, Lexicon, Caption], ParsedSource] = {}

    def select(self, passages: Sequence[Passage], question: str, answer: str) -> Chosen:
        """A few short passages are all read, whatever `answer` says."""
        texts = {
            n: text for n, p in enumerate(passages) if (text := text_of(p)) and not text.isspace()
        }
        documents = [n for n in texts if passages[n].origin == "document"]
        if len(documents) <= FEW and sum(map(len, texts.values())) <= WHOLE:
            return Chosen({number: Excerpt(text) for number, text in texts.items()}, [])
        # These were given for this conversation, whatever words they have.
        wanted = [n for n in reversed(texts) if passages[n].origin in ("tool", "user")][:_RECENT]
        wanted += [n for n in texts if passages[n].origin == "system" or _failed(passages[n])]
        wanted += documents if len(documents) <= FEW else ()
        wanted += [n - 1 for n in markup.cited(answer)[:_MOST_CITED] if n - 1 in texts]
        index = self._index_of(texts)
        sections, vague = index.select(question, answer, wanted)
        excerpts = {
            n: Excerpt(texts[n], () if len(found) == len(index.passages[n].sections) else found)
            for n, found in sections.items()
        }
        return Chosen(excerpts, vague)

    def _index_of(self, texts: dict[int, str]) -> Index:
        known, index = self._index or (None, None)
        if index is None or texts != known:
            for text in texts.values():
                if text not in self._indexed:
                    self._indexed[text] = IndexedPassage(text)
            index = Index({number: self._indexed[text] for number, text in texts.items()})
            self._index = texts, index
        return index

    def text(self, excerpt: Excerpt) -> str:
        """What is read, as one text."""
        if not excerpt.sections:
            return excerpt.text
        return self._indexed[excerpt.text].excerpt(excerpt.sections)

    def read(self, excerpt: Excerpt, lexicon: Lexicon, caption: Caption) -> ParsedSource:
        if (key := (excerpt, lexicon, caption)) not in self._parsed:
            read = self._read_sections if excerpt.sections else self._read_whole
            self._parsed[key] = read(*key)
        return self._parsed[key]

    def _read_whole(self, excerpt: Excerpt, lexicon: Lexicon, caption: Caption) -> ParsedSource:
        return _recurring.read(excerpt.text, lexicon, caption)

    def _read_sections(self, excerpt: Excerpt, lexicon: Lexicon, caption: Caption) -> ParsedSource:
        passage = self._indexed[excerpt.text]
        known = self._units.setdefault((excerpt.text, lexicon, caption), {})
        for section in excerpt.sections:
            if section not in known:
                known[section] = read_units(passage.decoded, lexicon, caption, section)
        units = [unit for section in excerpt.sections for unit in known[section]]
        return ParsedSource(passage.decoded, lexicon, caption, units, passage.lower)


def _failed(passage: Passage) -> bool:
    return passage.call is not None and passage.call.failed and not passage.call.replaced
