"""Reading an answer as statements, each with what it leaves to be understood."""

from __future__ import annotations

import re
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from rag_guard._util import deadline
from rag_guard.scorers.text import markup
from rag_guard.scorers.text.dates import ZONE
from rag_guard.scorers.text.lexicon import Lexicon, common, lower
from rag_guard.scorers.text.non_claims import (
    QUESTION,
    SOURCE_LIST,
    Part,
    Said,
    asks,
    asserted,
    completion,
    is_about_answer,
    is_closing,
    is_signature,
    only_names,
    reports_action,
    without_names,
)
from rag_guard.scorers.text.records import Field, is_blank, records, truth
from rag_guard.scorers.text.segmentation import (
    BULLET,
    Block,
    blocks,
    pieces,
    sentences,
    split_block,
)
from rag_guard.scorers.text.tokens import (
    MINOR,
    Token,
    denial,
    has_denial,
    state,
    tokenize,
    weighted,
)
from rag_guard.types.assessment import Span
from rag_guard.types.reasoning import TAG

Form = Literal["sentence", "item", "lead-in", "cell", "field", "code"]

_SHORT = 3.5
"""The weight of words up to which a first statement means little without its question."""
_LEAD_IN = 5
_LABEL = re.compile(r"[^:：.\n]{1,50}[:：]\s")
_WHOLE_RECORD = re.compile(r"\s*(?:```\w*\s*)?[\[{]")
_RULE_BELOW = re.compile(r"\s{1,20}\|?[ :]{0,4}--")
_FENCED = re.compile(r"(?:`{3,}|~{3,}) ?(\w*)[^\n]*\n(.*?)(?:\n[ \t]*(?:`{3,}|~{3,}))?", re.DOTALL)
_SENTENCE_LINE = re.compile(
    r"(?:[-*•] |\d\d?\. )?\**(?![a-z])[^\W\d_](?=.*(?: .* |[^\x00-\u2fff]))[^={}<>\\_]*[.!。！]\**"
)
_STATE_COLUMN = re.compile(r"(?:status|state|value|setting|included|available|enabled|met|you)?\W*")
_BOLD_TITLE = re.compile(r"(?:\*\*)?(?:[^\s:\d]+ ){0,2}[^\s:\d]+\.\*\*")
_LONGEST_TITLE = 60
_DEEPEST_FENCE = 2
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
    non_claim: float = 0.0
    """The chance that it is small talk or a refusal; 0 in a language without fitted weights."""

    @property
    def setting(self) -> Hashable:
        """All that sets it apart from the same words, under the same lead, at another place."""
        read = (self.form, self.short, self.verdict, self.label, self.after_refusal, self.chatty)
        return read, self.non_claim, len(self.tokens), *self.understood.items()


class _Sentence(NamedTuple):
    """A sentence as it was read, at `start`."""

    start: int
    tokens: list[Token]
    said: Said

    def at(self, start: int) -> _Sentence:
        """A copy, since a check changes the tokens of its claim."""
        shift = start - self.start
        moved = {id(t): replace(t, start=t.start + shift, end=t.end + shift) for t in self.tokens}
        parts = [Part([moved[id(t)] for t in part], chance) for part, chance in self.said.parts]
        return _Sentence(start, [*moved.values()], Said(parts, self.said.abstains))


KnownSentences = dict[tuple[str, Form, bool], _Sentence]
"""By their text and form, and whether they follow a refusal."""


class ParsedAnswer:
    """The statements of an answer, and whether it declines to answer anything.

    `sources` holds the ids and titles of its passages in lower case, which it may cite. `known`
    keeps its sentences for other answers to the same question, such as the parts of a stream.
    """

    def __init__(
        self,
        text: str,
        question: dict[str, float],
        lexicon: Lexicon,
        sources: Container[str] = (),
        known: KnownSentences | None = None,
    ) -> None:
        text = without_names(TAG.sub(lambda tag: "\n" * len(tag[0]), text), sources)
        self.done: Span | None = None
        """A bare "Done!" or "All set", which is no statement and yet reports a success."""
        self._asking, self._known = False, {} if known is None else known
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
                value = text[item.start : item.end]
                if len(record.fields) == 1 or not is_about_answer(item, value, question, lexicon):
                    self._read_field(item)
            position = record.end
        self._read_prose(position, len(text))

    def polite_verdict(self) -> Statement | None:
        """The yes or no of an answer that is otherwise small talk, such as "I'm afraid not."."""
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

    def _read_prose(self, offset: int, stop: int, fences: int = 0) -> None:
        text = self._text[offset:stop]
        if not fences and (offset or stop < len(self._text)):
            text = re.sub(r"```\w*", lambda fence: " " * len(fence[0]), text)
        closed = False
        every = blocks(text)
        for found, following in zip(every, [*every[1:], None], strict=False):
            block = found._replace(start=found.start + offset, end=found.end + offset)
            line = self._text[block.start : block.end]
            closed = (closed and is_signature(line)) or is_closing(line, self._lexicon)
            if closed or markup.is_rule(line):
                continue
            if block.kind == "row":
                self._read_row(block, line)
                continue
            self._header = []
            if block.kind != "code":
                has_list = following and following.kind == "item" and block.kind == "prose"
                item = text[following.start : following.end] if following and has_list else ""
                self._read_block(block, line, item)
            elif fences < _DEEPEST_FENCE and (inside := _prose_inside(line, len(every) == 1)):
                self._read_prose(block.start + inside.start, block.start + inside.end, fences + 1)
            else:
                self._read_code(block, line)

    def _read_block(self, block: Block, line: str, first_item: str) -> None:
        """`first_item` is that of the list below it, if it has one."""
        depth = {"heading": -1, "item": block.indent + 1}.get(block.kind, block.indent)
        while self._leads and self._leads[-1][0] >= depth:
            self._leads.pop()
        bullet = BULLET.match(line)
        spans = list(split_block(self._text, block))
        introduces = block.kind == "heading" or line.rstrip("*_ ").endswith((":", "："))
        introduces |= bool(first_item) and len(line) < _LONGEST_TITLE and _is_title(line)
        self._asking &= block.kind == "item"
        # In a list of questions, what stands around each is its label or an example.
        questions = block.kind == "item" and any(
            QUESTION.search(self._text, *span) for span in spans[:2]
        )
        for span in spans:
            start = max(span.start, block.start + (bullet.end() if bullet else 0))
            form: Form = "item" if block.kind == "item" else "sentence"
            if first_item and span is spans[-1]:
                lead = self._text[start : span.end]
                self._asking = bool(QUESTION.search(first_item) and introduces) or (
                    bool(introduces or QUESTION.search(lead)) and asks(lead, self._lexicon)
                )
            # A bold title may open a list item as a sentence of its own.
            is_title = len(spans) > 1 and _BOLD_TITLE.fullmatch(self._text, start, span.end)
            if is_title or (introduces and span is spans[-1]):
                form = "lead-in"
            for piece in pieces(self._text, start, span.end):
                known = len(self.statements)
                self._read_sentence(*piece, form)
                if self._asking or (questions and not self._text.endswith((".", ".**"), *piece)):
                    self.statements[known:] = filter(self._tells, self.statements[known:])
        if introduces or block.kind == "item":
            start = max(spans[-1].start, block.start + (bullet.end() if bullet else 0))
            self._leads.append((depth, self._text[start : block.end], self._previous))

    def _tells(self, statement: Statement) -> bool:
        """Whether it says something, though it stands among questions or choices."""
        text = self._text[statement.start : statement.end]
        if statement.form == "lead-in" and asks(text, self._lexicon):
            text = text[: max(text.find(", "), 0)]
        elif statement.form == "item":
            text = re.sub(r"(?i)\((?:e\.g|for example|such as|like)[^()]*\)|\be\.g\..*", "", text)
            if asks(text, self._lexicon) or re.match(r"(?i)\W*(?:wh|how|if)", text):
                return False
        return any(
            (t.value.unit.dimension or t.value.kind in ("url", "email", "phone"))
            and not (t.value.loose or t.term in self._asked)
            if t.value
            else "finite" in t.roles and (statement.form != "item" or text.endswith("."))
            for t in statement.tokens
            if t.start < statement.start + len(text)
        )

    def _read_sentence(self, start: int, end: int, form: Form, key: str = "") -> None:
        deadline.stop_if_late()
        written = self._text[start:end]
        text = markup.blank(markup.unbroken(written) if form == "field" else written)
        if form != "cell" and (done := completion(text)):
            # After a refusal or a list of steps, it is the user who will be done.
            steps = any(earlier.form == "item" for earlier in self.statements[-1:])
            if form != "item" and not key:
                if not (self.done or self.abstains or steps):
                    self.done = Span(start + done[0], start + done[1])
                start, text = start + done[1], text[done[1] :]
                skipped = len(text) - len(text.lstrip("*_").lstrip(" .!,:;—–-。！，："))
                start, text, written = start + skipped, text[skipped:], written[done[1] + skipped :]
        if (read_as := (text, form, self.abstains)) not in self._known:
            self._known[read_as] = self._sentence(text, start, form)
        _, tokens, said = self._known[read_as].at(start)
        # In a table, "None" and "N/A" are values.
        self.abstains |= said.abstains and not (form == "cell" and len(tokens) <= 2)
        # The titles and file names in a list of sources come from outside the passages' text.
        lists_sources = SOURCE_LIST.match(written) or any(
            SOURCE_LIST.match(lead) for _, lead, _ in self._leads[-1:]
        )
        if lists_sources and only_names(text, tokens, start):
            return
        for part, non_claim in said.parts:
            verdict = None if self.statements else _verdict(part)
            words = text[part[0].start - start : part[-1].end - start]
            if verdict is None and not self._states_something(part, form, words):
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
            statement.verdict_end, statement.non_claim = part[0].end, non_claim
            statement.cited = tuple(markup.cited(written)) if text != written else ()
            if whole and form != "lead-in" and (label := _LABEL.match(text)):
                statement.label = sum(t.end <= start + label.end() for t in statement.tokens)
        self._previous = weighted(tokens)

    def _sentence(self, text: str, start: int, form: Form) -> _Sentence:
        tokens = tokenize(text, self._lexicon, start)
        if form == "lead-in" and _is_title(text):
            for token in tokens:
                token.capital = False
        for zone in ZONE.finditer(text) if any(token.capital for token in tokens) else ():
            for token in tokens:
                token.capital &= not zone.start() <= token.start - start < zone.end()
        said = asserted(
            text,
            tokens,
            start,
            self._lexicon,
            self._asked,
            after_refusal=self.abstains,
            listed=form in ("item", "cell"),
        )
        return _Sentence(start, tokens, said)

    def _states_something(self, tokens: list[Token], form: Form, text: str) -> bool:
        new = [token for token in tokens if token.term not in self._asked]
        values = [token.value for token in new if token.value and not token.value.loose]
        if form == "lead-in":
            # "Follow these 3 steps" counts the answer's own parts.
            states = any(value.kind != "number" or value.unit.dimension for value in values)
            weight = sum(token.weight for token in new if token.weight > MINOR)
            denies = any(t.denies and "finite" in t.roles for t in tokens)
            # "Roaming: not included".
            states |= ":" in text and has_denial(tokens[1:])
            words = lower(text).split()
            # "Refund issued", unlike "What changed".
            acted = len(words) > 1 and words[-1] in common("actions") and bool(tokens[0].weight)
            return states or acted or weight >= (2 if denies else _LEAD_IN)
        if values or any(t.weight >= MINOR and "chat" not in t.roles for t in tokens):
            return True
        if reports_action(text, self._lexicon):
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
            if column and (said := _state_of(texts[column])) is not None:
                subject = (
                    texts[0] if _STATE_COLUMN.fullmatch(name.lower()) else f"{texts[0]} {name}"
                )
                self._add_state(subject[:_LONGEST_LEAD], said, Span(start, end), "cell", key)
                continue
            for piece in pieces(self._text, start, end) if start < end else ():
                self._read_sentence(*piece, "cell", key)
            # The row says more of a cell than the column, which it shares with its rivals.
            for statement in self.statements[known:]:
                statement.understood |= {t: w / 2 for t, w in self._lexicon.terms(name).items()}
            self._previous = {}

    def _read_field(self, item: Field) -> None:
        value = self._text[item.start : item.end]
        key = " ".join(reversed(item.keys[:2]))
        if is_blank(value):
            return
        said, span = _state_of(value), Span(item.key_start, item.end)
        if said is not None and key and self._add_state(item.keys[0], said, span, "field", ""):
            return
        for sentence in sentences(markup.unbroken(value)):
            for start, end in pieces(value, *sentence):
                self._read_sentence(item.start + start, item.start + end, "field", key)

    def _add_state(self, subject: str, holds: bool, span: Span, form: Form, key: str) -> bool:
        """Reads a yes or a no as affirming or denying its key, if that names anything."""
        tokens = tokenize(subject, self._lexicon)
        if not any(token.weight > MINOR for token in tokens):
            return False
        for token in tokens:
            token.start, token.end, token.clause, token.capital = *span, 0, False
        self._add(*span, tokens if holds else [denial(*span), *tokens], form, key)
        return True

    def _read_code(self, block: Block, line: str) -> None:
        for start, end in _code_lines(line):
            deadline.stop_if_late()
            tokens = tokenize(line[start:end], self._lexicon, block.start + start)
            if any(token.value and not token.value.loose for token in tokens):
                self._add(block.start + start, block.start + end, tokens, "code", "")


def _state_of(value: str) -> bool | None:
    return state(value) if (said := truth(value)) is None else said


def _is_title(line: str) -> bool:
    """Whether its capitals are those of a heading, and so mark no names."""
    words = [word for word in re.findall(r"[^\W\d_]+", line) if len(word) > 3]
    return len(words) > 1 and all(word[0].isupper() for word in words) and line[-1] not in ".!?"


def _prose_inside(block: str, alone: bool) -> Span | None:
    """The inside of a code block that holds no code."""
    if not (match := _FENCED.fullmatch(block)):
        return None
    language, lines = (
        match[1].lower(),
        [line.strip() for line in match[2].split("\n") if line.strip()],
    )
    is_text = language in ("text", "txt", "plain", "plaintext")
    written = sum(len(line) < 2_000 and bool(_SENTENCE_LINE.fullmatch(line)) for line in lines)
    enough = 1 if is_text or (alone and not language) else len(lines) // 2 + 1
    is_prose = language in ("markdown", "md") or (is_text and alone) or written >= enough
    return Span(*match.span(2)) if is_prose else None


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
