"""Sorts the sources of an exchange by what each can support."""

from __future__ import annotations

import re
from collections.abc import Set
from typing import NamedTuple

from rag_guard.scorers.quick.sources import Excerpt, SourceReader
from rag_guard.scorers.text.decoding import Decoded
from rag_guard.scorers.text.lexicon import Lexicon, lexicon
from rag_guard.scorers.text.passages import Caption, ParsedSource
from rag_guard.scorers.text.records import records, selected
from rag_guard.scorers.text.tokens import (
    Token,
    telling,
    tokenize,
    weight_in,
    weighted,
)
from rag_guard.types.exchange import Exchange, Passage, ToolCall

_RECENT_TURNS = 8
_LONGEST_TURN = 4_000
_LONGEST_ARGUMENTS = 2_000
_NAMING_WORDS = 3
"""An argument of more words is the model's own text, and not the name of what it looks up."""
_ON_TOPIC = 0.3
_MOST_UNITS = 60
_WORD_BREAK = re.compile(r"[_.-]|(?<=[a-z])(?=[A-Z])")


class ClaimContext(NamedTuple):
    """What a claim is read against. Sources go by their index in the exchange."""

    sources: dict[int, ParsedSource]
    """Those in the answer's language."""
    foreign: dict[int, ParsedSource]
    failed: dict[int, ParsedSource]
    replaced: dict[int, ParsedSource]
    pasted: set[int]
    """Those of `sources` that the user typed."""
    unreadable: bool
    instructed: bool
    """Whether the model had a system prompt or tools."""
    question: list[Token]
    asked: dict[str, float]
    typed: list[list[Token]]
    """The user's messages."""
    said_before: list[Token]
    """The values and names that the user gave, or the model passed to a tool."""
    applied: list[Token]
    """Those of them that a call has set, which may differ from what was looked up before."""
    noted: list[Token]
    """The values in the model's own prose, such as a note or a query, which it passed to a tool."""
    mentioned: Set[str]
    """The terms that are not the answer's own, though they support nothing."""
    on_topic: set[int]
    """The sources that bear on the question, or that earlier claims rest on."""
    aside: set[int]
    """The documents and pasted texts without a sentence on the question, if another has one."""
    lexicon: Lexicon
    answer: str
    answered: str
    """The assistant's earlier turns, in lower case."""
    arguments: str
    """Those of all calls, in lower case."""
    spoken: list[Token]
    """The values of the whole answer."""

    @property
    def all_sources(self) -> dict[int, ParsedSource]:
        """In whatever language."""
        return self.sources | self.foreign

    def holds(self, term: str) -> bool:
        """Whether any source in the answer's language has `term`."""
        return any(term in source.holding for source in self.sources.values())

    def admitting(self, more: dict[int, ParsedSource]) -> ClaimContext:
        """With sources that hold for some claims only."""
        own = {n: s for n, s in more.items() if s.lexicon is self.lexicon}
        others = {n: s for n, s in more.items() if n not in own}
        return self._replace(sources=self.sources | own, foreign=self.foreign | others)


def tool_words(passage: Passage) -> str:
    """The name of the tool that returned `passage`, in plain words."""
    return _WORD_BREAK.sub(" ", passage.call.name).lower() if passage.call else ""


class Background(NamedTuple):
    """What a claim is read against before any source is, and the caption of each."""

    context: ClaimContext
    captions: dict[int, Caption]


def read_background(exchange: Exchange, question: str, words: Lexicon) -> Background:
    """`question` is the part of the exchange's that counts."""
    asking = tokenize(question, words)
    turns = [turn.content for turn in exchange.history if turn.role == "user"]
    turns += [passage.text for passage in exchange.contexts if passage.origin == "user"]
    recent = [*dict.fromkeys([*turns, exchange.question])][-_RECENT_TURNS:]
    typed = [
        asking if turn == question else tokenize(Decoded(turn[:_LONGEST_TURN]).text, words)
        for turn in recent
    ]
    known = [token for tokens in (asking, *typed) for token in tokens]
    mentioned = {token.term for token in known}
    noted: list[Token] = []
    captions: dict[int, Caption] = {}
    for number, passage in enumerate(exchange.contexts):
        if passage.id and passage.id.startswith("http"):
            known += tokenize(passage.id[:_LONGEST_TURN], words)
        if passage.call:
            arguments = _arguments(passage.call)
            names = [each for each in arguments if len(each.split()) <= _NAMING_WORDS]
            for argument in arguments:
                given = [token for token in tokenize(argument, words) if token.value]
                (known if argument in names else noted).extend(given)
            columns = max(map(selected, arguments), key=len, default=())
            subject = " ".join([tool_words(passage), *names])
            captions[number] = Caption(subject, columns, passage.echoes)
            mentioned.update(words.terms(" ".join((subject, *columns))))
    said_before = [token for token in known if token.value or token.capital]
    mentioned.update(token.term for token in (*said_before, *noted))
    context = ClaimContext(
        sources={},
        foreign={},
        failed={},
        replaced={},
        pasted=set(),
        unreadable=not all(passage.readable for passage in exchange.contexts),
        instructed=any(passage.origin in ("system", "tool") for passage in exchange.contexts),
        question=asking,
        asked=weighted(asking),
        typed=typed,
        said_before=said_before,
        applied=[],
        noted=noted,
        mentioned=mentioned,
        on_topic=set(),
        aside=set(),
        lexicon=words,
        answer="",
        answered=" ".join(t.content for t in exchange.history if t.role != "user").lower(),
        arguments=" ".join(
            p.call.arguments[:_LONGEST_ARGUMENTS] for p in exchange.contexts if p.call
        ).lower(),
        spoken=[],
    )
    return Background(context, captions)


def with_sources(
    background: Background,
    exchange: Exchange,
    excerpts: dict[int, tuple[Excerpt, str | None]],
    reader: SourceReader,
) -> ClaimContext:
    """`excerpts` has what to read of each passage and in which language, by its index."""
    context = background.context._replace(
        sources={}, foreign={}, failed={}, replaced={}, pasted=set(), on_topic=set()
    )
    for number, (excerpt, language) in excerpts.items():
        passage = exchange.contexts[number]
        if (call := passage.call) and (call.failed or call.replaced):
            group = context.replaced if call.replaced else context.failed
        else:
            group = context.sources if language == context.lexicon.language else context.foreign
        caption = background.captions.get(number, Caption())
        group[number] = reader.read(excerpt, lexicon(language), caption)
        if passage.origin == "user":
            context.pasted.add(number)
    least = _ON_TOPIC * sum(context.asked.values())
    context.on_topic.update(
        number
        for number, source in context.sources.items()
        # A tool was called for this conversation, whatever words its result has.
        if exchange.contexts[number].call or weight_in(context.asked, source.holding) > least
    )
    words = telling(token for token in context.question if not token.value)
    answering = {n for n, source in context.sources.items() if _answers(source, words)}
    others = context.sources.keys() - answering if answering - context.pasted else ()
    return context._replace(
        aside={n for n in others if exchange.contexts[n].origin in ("document", "user")}
    )


def _answers(source: ParsedSource, asked: set[str]) -> bool:
    """Whether one of its units has most of the question's words, and more than one."""
    units = (source.units[at] for t in asked for at in source.holding.get(t, ())[:_MOST_UNITS])
    return any(len(unit.holds(asked)) > max(1, len(asked) / 2) for unit in units)


def _arguments(call: ToolCall) -> list[str]:
    written = call.arguments[:_LONGEST_ARGUMENTS]
    return [written[f.start : f.end] for record in records(written) for f in record.fields]
