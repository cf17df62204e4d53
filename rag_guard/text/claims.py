"""Reading an answer as statements, each with what it leaves to be understood."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from rag_guard import deadline
from rag_guard.text import markup
from rag_guard.text.lexicon import Lexicon, lower
from rag_guard.text.records import Field, is_blank, records, truth
from rag_guard.text.segmentation import BULLET, Block, blocks, pieces, sentences, split_block
from rag_guard.text.talk import asserted, is_closing, is_signature
from rag_guard.text.tokens import Token, denial, tokenize, weighted

Form = Literal["sentence", "item", "lead-in", "cell", "field", "code"]

_SHORT = 3.5
"""The weight of words up to which a first statement means little without its question."""
_LEAD_IN = 5
_LABEL = re.compile(r"[^:：.\n]{1,50}[:：]\s")
_WHOLE_RECORD = re.compile(r"\s*(?:```\w*\s*)?[\[{]")
_ABOUT_THE_ANSWER = re.compile(r"confiden|score|source|citation|reference|passage|^(?:id|type)$")
_RULE_BELOW = re.compile(r"\s{1,20}\|?[ :]{0,4}--")
_SOURCE_LIST = re.compile(
    r"\W*(?:sources?|references?|citations?|quellen?|fuentes?)(?:\W*:| \d\d?\W*$)", re.I
)
_LONGEST_LEAD = 200
_POLITE = 60


@dataclass(slots=True)
class Statement:
    """A stretch of an answer that states something."""

    start: int
    end: int
    tokens: list[Token]
    form: Form
    lead: str = ""
    """The heading, lead-in, column or key that it stands under."""
    understood: dict[str, float] = field(default_factory=dict)
    """Terms from its surroundings in the answer, each weighted by its closeness."""
    short: bool = False
    """Whether it is to be read with the question."""
    verdict: bool | None = None
    """The "yes" or "no" that it opens the answer with."""
    verdict_end: int = 0
    label: int = 0
    """How many of its tokens are a label, as in "Price: $5"."""
    after_refusal: bool = False
    chatty: bool = False
    """Whether it exclaims, or shares its sentence with small talk or a "yes"."""
    cited: tuple[int, ...] = ()
    talk: float = 0.0
    """The chance that it is mere talk or a refusal; 0 in a language without fitted weights."""


class Answer:
    """The statements of an answer, and whether it declines to answer anything."""

    def __init__(self, text: str, question: dict[str, float], lexicon: Lexicon) -> None:
        self.statements: list[Statement] = []
        self.abstains = False
        self._text, self._asked, self._lexicon = text, question, lexicon
        self._leads: list[tuple[int, str, dict[str, float]]] = []
        self._previous: dict[str, float] = {}
        self._header: list[str] = []
        position = 0
        for record in records(text) if _WHOLE_RECORD.match(text) else ():
            self._read_prose(position, record.start)
            for item in record.fields:
                self._read_field(item)
            position = record.end
        self._read_prose(position, len(text))

    def polite_verdict(self) -> Statement | None:
        """The yes or no of an answer that is otherwise all talk, such as "I'm afraid not."."""
        tokens = tokenize(self._text[:_POLITE], self._lexicon)
        if not tokens or len(self._text) > _POLITE or self.abstains:
            return None
        words = " ".join(re.findall(r"[\w']+", lower(self._text)))
        verdict = _verdict(tokens)
        for side, name in ((True, "polite_yes"), (False, "polite_no")):
            verdict = side if words in self._lexicon.listed(name) else verdict
        if verdict is None:
            return None
        start, end = tokens[0].start, tokens[-1].end
        return Statement(start, end, [], "sentence", short=True, verdict=verdict, verdict_end=end)

    def _read_prose(self, offset: int, stop: int) -> None:
        text = self._text[offset:stop]
        if offset or stop < len(self._text):
            text = re.sub(r"```\w*", lambda fence: " " * len(fence[0]), text)
        closed = False
        for found in blocks(text):
            block = found._replace(start=found.start + offset, end=found.end + offset)
            line = self._text[block.start : block.end]
            closed = (closed and is_signature(line)) or is_closing(line, self._lexicon)
            if closed or markup.is_rule(line):
                continue
            if block.kind == "row":
                self._read_row(block, line)
                continue
            self._header = []
            if block.kind == "code":
                self._read_code(block, line)
            else:
                self._read_block(block, line)

    def _read_block(self, block: Block, line: str) -> None:
        depth = {"heading": -1, "item": block.indent + 1}.get(block.kind, block.indent)
        while self._leads and self._leads[-1][0] >= depth:
            self._leads.pop()
        bullet = BULLET.match(line)
        spans = list(split_block(self._text, block))
        introduces = block.kind == "heading" or line.rstrip("*_ ").endswith((":", "："))
        for span in spans:
            start = max(span.start, block.start + (bullet.end() if bullet else 0))
            form: Form = "item" if block.kind == "item" else "sentence"
            # A bold title may open a list item as a sentence of its own.
            is_title = len(spans) > 1 and self._text.endswith(".**", start, span.end)
            if is_title or (introduces and span is spans[-1]):
                form = "lead-in"
            for piece in pieces(self._text, start, span.end):
                self._read_sentence(*piece, form)
        if introduces or block.kind == "item":
            start = max(spans[-1].start, block.start + (bullet.end() if bullet else 0))
            self._leads.append((depth, self._text[start : block.end], self._previous))

    def _read_sentence(self, start: int, end: int, form: Form, key: str = "") -> None:
        deadline.stop_if_late()
        written = self._text[start:end]
        text = markup.blank(markup.unbroken(written) if form == "field" else written)
        tokens = tokenize(text, self._lexicon, start)
        said = asserted(
            text,
            tokens,
            start,
            self._lexicon,
            self._asked,
            after_refusal=self.abstains,
            listed=form in ("item", "cell"),
        )
        self.abstains |= said.abstains
        # The titles and file names in a list of sources come from outside the passages' text.
        lists_sources = _SOURCE_LIST.match(written) or any(
            _SOURCE_LIST.match(lead) for _, lead, _ in self._leads[-1:]
        )
        if lists_sources and not any(t.value and t.value.kind == "url" for t in tokens):
            return
        for part, talk in said.parts:
            verdict = None if self.statements else _verdict(part)
            if verdict is None and not self._states_something(part, form):
                continue
            if said.abstains and text[part[-1].end - start :].lstrip()[:1] in (":", "："):
                continue  # The label of a refusal.
            whole = len(part) == len(tokens)
            first = start if part[0] is tokens[0] else part[0].start
            last = end if part[-1] is tokens[-1] else part[-1].end
            statement = self._add(first, last, part[verdict is not None :], form, key)
            statement.verdict, statement.after_refusal = verdict, self.abstains
            is_rest = not whole and not said.abstains
            statement.chatty = is_rest or verdict is not None or text.rstrip()[-1:] in "!！"
            statement.verdict_end, statement.talk = part[0].end, talk
            statement.cited = tuple(markup.cited(written)) if text != written else ()
            if whole and form != "lead-in" and (label := _LABEL.match(text)):
                statement.label = sum(t.end <= start + label.end() for t in statement.tokens)
        self._previous = weighted(tokens)

    def _states_something(self, tokens: list[Token], form: Form) -> bool:
        new = [token for token in tokens if token.term not in self._asked]
        values = [token.value for token in new if token.value and not token.value.loose]
        if form == "lead-in":
            # "Follow these 3 steps" counts the answer's own parts.
            states = any(value.kind != "number" or value.unit.dimension for value in values)
            return states or sum(token.weight for token in new if token.weight > 0.5) >= _LEAD_IN
        if values or any(t.weight >= 0.5 and "chat" not in t.roles for t in tokens):
            return True
        # A word as plain as "one" or "good" may still be the whole answer.
        return (
            len(tokens) == 1 and not self.statements and bool(tokens[0].weight or tokens[0].value)
        )

    def _add(self, start: int, end: int, tokens: list[Token], form: Form, key: str) -> Statement:
        understood = {term: 0.35 * weight for term, weight in self._previous.items()}
        for rank, (_, _, terms) in enumerate(self._leads[-2:], 1 - len(self._leads[-2:])):
            understood |= {term: (0.8 + 0.25 * rank) * weight for term, weight in terms.items()}
        understood |= self._lexicon.terms(key) if key else {}
        lead = key or (self._leads[-1][1][-_LONGEST_LEAD:] if self._leads else "")
        statement = Statement(start, end, tokens, form, lead, understood)
        slight = sum(token.weight for token in tokens) <= _SHORT
        statement.short = slight and not self.statements and form in ("sentence", "field")
        self.statements.append(statement)
        return statement

    def _read_row(self, block: Block, line: str) -> None:
        cells = [(block.start + a, block.start + b) for a, b in markup.cells(line)]
        texts = [markup.plain(self._text[a:b]) for a, b in cells]
        if not self._header:
            ruled = _RULE_BELOW.match(self._text, block.end)
            is_header = ruled or not any(text[:1].isdigit() or "$" in text for text in texts)
            self._header = texts if is_header else [""] * len(texts)
            if is_header:
                return
        self._previous = {}
        for column, (start, end) in enumerate(cells):
            if column == 0 and len(cells) > 1 and not any(map(str.isdigit, texts[0])):
                continue
            name = self._header[column] if column < len(self._header) else ""
            key = ", ".join(filter(None, (texts[0] if column else "", name)))[:_LONGEST_LEAD]
            known = len(self.statements)
            cell = self._text[start:end]
            start, end = start + len(cell) - len(cell.lstrip()), start + len(cell.rstrip())
            for piece in pieces(self._text, start, end) if start < end else ():
                self._read_sentence(*piece, "cell", key)
            # The row says more of a cell than the column, which it shares with its rivals.
            for statement in self.statements[known:]:
                statement.understood |= {t: w / 2 for t, w in self._lexicon.terms(name).items()}
            self._previous = {}

    def _read_field(self, item: Field) -> None:
        value = self._text[item.start : item.end]
        key = " ".join(reversed(item.keys[:2]))
        if is_blank(value) or any(map(_ABOUT_THE_ANSWER.search, item.keys[:1])):
            return
        if (said := truth(value)) is not None and key:
            tokens = tokenize(item.keys[0], self._lexicon)
            for token in tokens:
                token.start, token.end = item.key_start, item.end
            if any(token.weight > 0.5 for token in tokens):
                tokens = tokens if said else [denial(item.key_start, item.end), *tokens]
                self._add(item.key_start, item.end, tokens, "field", "")
                return
        for sentence in sentences(markup.unbroken(value)):
            for start, end in pieces(value, *sentence):
                self._read_sentence(item.start + start, item.start + end, "field", key)

    def _read_code(self, block: Block, line: str) -> None:
        for start, end in _code_lines(line):
            deadline.stop_if_late()
            tokens = tokenize(line[start:end], self._lexicon, block.start + start)
            if any(token.value and not token.value.loose for token in tokens):
                self._add(block.start + start, block.start + end, tokens, "code", "")


def _code_lines(block: str) -> Iterator[tuple[int, int]]:
    for line in re.finditer(r"\S[^\n]*", block):
        if not line[0].startswith(("```", "~~~")):
            yield from pieces(block, *line.span())


def _verdict(tokens: list[Token]) -> bool | None:
    """The "yes" or "no" that stands alone at the start, unlike that of "No refunds are given"."""
    first = tokens[0]
    if len(tokens) > 1 and tokens[1].clause == first.clause:
        return None
    return True if "yes" in first.roles else False if "no" in first.roles else None
