"""Reads an exchange and runs every check on each of its claims."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

from rag_guard import deadline
from rag_guard.assessment import Span
from rag_guard.exchange import Exchange
from rag_guard.scorers.quick.alignment import Alignment, Setting
from rag_guard.scorers.quick.citations import SourceNames
from rag_guard.scorers.quick.denials import denial_doubts
from rag_guard.scorers.quick.doubts import Doubt, Place
from rag_guard.scorers.quick.figures import value_doubts
from rag_guard.scorers.quick.flags import flag_doubts
from rag_guard.scorers.quick.names import name_doubts
from rag_guard.scorers.quick.opposites import opposite_doubts, prefix_doubts
from rag_guard.scorers.quick.schedules import schedule_doubts
from rag_guard.scorers.quick.verdicts import verdict_doubt
from rag_guard.scorers.quick.wording import Wording
from rag_guard.text.claims import Answer, Statement
from rag_guard.text.decoding import Decoded
from rag_guard.text.language import languages_of
from rag_guard.text.lexicon import lexicon
from rag_guard.text.passages import Source, Sources
from rag_guard.text.tokens import Token, tokenize, weighted
from rag_guard.text.values import Value

_LONGEST_QUESTION = 1_000
_RECENT_TURNS = 6
_LONGEST_TURN = 1_000
_ON_TOPIC = 0.3
_RESTS_ON = 2
_MAY_REFUSE = 0.4
_USUAL_UNITS = 8
"""In a passage of more, some sentence is like any claim by chance."""


class Checked(NamedTuple):
    """A claim and the doubts about it."""

    alignment: Alignment
    doubts: list[Doubt]
    complete: bool
    """False if only its values could be compared, because of the passages' language."""


class Examination:
    """One exchange, read."""

    def __init__(self, exchange: Exchange, passages: Sources) -> None:
        self.answer = Decoded(exchange.answer)
        # Instructions come first, and the question proper last.
        question = Decoded(exchange.question[-_LONGEST_QUESTION:]).text
        self.languages = languages_of(self.answer.text, question, exchange.passages)
        words = lexicon(self.languages.answer)
        asking = tokenize(question, words)
        asked = weighted(asking)
        read = Answer(self.answer.text, asked, words, SourceNames(exchange.contexts))
        polite = None if read.statements or not asked else read.polite_verdict()
        self.statements, self.abstains = [polite] if polite else read.statements, read.abstains

        sources: dict[int, Source] = {}
        foreign: dict[int, Source] = {}
        for number, text in enumerate(exchange.passages if self.statements else ()):
            language = self.languages.passages[number]
            if text.strip():
                group = sources if language == self.languages.answer else foreign
                group[number] = passages.read(text, lexicon(language))
        said_before: list[Token] = [token for token in asking if token.value or token.capital]
        turns = [turn.content for turn in exchange.history[-_RECENT_TURNS:]]
        links = [p.id for p in exchange.contexts if p.id and p.id.startswith("http")]
        mentioned = set(asked)
        for text in (*turns, *links):
            tokens = tokenize(Decoded(text[:_LONGEST_TURN]).text, words)
            said_before += [token for token in tokens if token.value or token.capital]
            mentioned.update(token.term for token in tokens)
        mentioned.update(token.term for token in said_before)
        least = _ON_TOPIC * sum(asked.values())
        on_topic = {
            number
            for number, source in sources.items()
            if sum(weight for term, weight in asked.items() if term in source.holding) > least
        }
        self.unseen = 0.0
        """The novelty of the claims read so far, where it has been found to tell: in English
        answers to questions. A summary is meant to use other words."""
        self._said: set[str] = set()
        self._rested_on: set[str] = set()
        self.setting = Setting(
            sources, foreign, asking, asked, said_before, mentioned, on_topic, words
        )
        # "Of course!" answers a question about the passages, and not "Can you help me?"
        if polite and not (on_topic and any("polar" in token.roles for token in asking[:1])):
            self.statements = []
        if self.statements and not foreign and all(map(self._declines, self.statements)):
            self.statements, self.abstains = [], True

    def _declines(self, statement: Statement) -> bool:
        """Whether it may be a refusal by its words, and is one since no passage is about it."""
        if statement.talk < _MAY_REFUSE or statement.verdict is not None:
            return False
        new = [token for token in statement.tokens if token.term not in self.setting.asked]
        if any(token.value and not token.value.loose for token in new):
            return False
        refuses = self.abstains or any(token.denies for token in statement.tokens)
        # The name of a document is no evidence, so only what was asked about counts.
        topic = [t for t in statement.tokens if t.term in self.setting.asked and t.weight > 0.5]
        sources = self.setting.sources.values()
        lacking = any(all(t.term not in source.holding for source in sources) for t in topic)
        return refuses and (lacking or Alignment(statement, self.setting).coverage < _ON_TOPIC)

    def claims(self) -> Iterator[Checked]:
        earlier: deque[Value] = deque(maxlen=4)
        for statement in self.statements:
            deadline.stop_if_late()
            claim = Alignment(statement, self.setting)
            doubts = [*schedule_doubts(claim), *value_doubts(claim, earlier)]
            complete = _is_readable(claim)
            wording = Wording(claim)
            if not complete:
                doubts = [doubt for doubt in doubts if doubt.check == "missing_value"]
            elif statement.form != "code":
                doubts += [*wording.doubts(), *name_doubts(claim, wording)]
                doubts += [*denial_doubts(claim), *flag_doubts(claim)]
                doubts += [*opposite_doubts(claim), *prefix_doubts(claim)]
                doubts += self._verdict_doubts(claim)
            if self.setting.asked and self.setting.lexicon.ordinary:
                self.unseen += wording.novelty
            shared = _features(claim, wording) if complete else {"talk": statement.talk}
            for doubt in doubts:
                doubt.features.update(shared | doubt.features)
            if claim.coverage * claim.weight > _RESTS_ON and claim.coverage > _ON_TOPIC:
                self.setting.on_topic.add(claim.candidates[0].passage)
            self._said.update(claim.terms, statement.understood)
            for place in _rests_on(claim):
                self._rested_on.update(place.unit.holds(self.setting.asked.keys()))
            yield Checked(claim, doubts, complete)
            values = (statement.tokens[index].value for index in sorted(claim.confirmed))
            earlier.extendleft(value for value in values if value and not value.loose)

    def relevancy(self) -> float | None:
        """How much of the question the answer takes up, or the passages that it rests on."""
        if not self.setting.asked or not self.setting.sources:
            return None
        asked = self.setting.asked
        taken_up = self._said | self._rested_on
        return sum(w for term, w in asked.items() if term in taken_up) / sum(asked.values())

    def _verdict_doubts(self, claim: Alignment) -> Iterator[Doubt]:
        """A "yes" affirms the question, with its values."""
        statement, setting = claim.statement, self.setting
        if statement.verdict is None or not setting.asked:
            return
        marks = (Span(statement.start, statement.verdict_end),)
        as_claim = Statement(0, 0, [copy(token) for token in setting.question], "sentence")
        question = Alignment(as_claim, setting._replace(asked={}, question=[]))
        claim.evidence = claim.evidence or question.evidence
        alone = claim.weight < 1
        # To repeat the question explains nothing.
        added = sum(weight for term, weight in claim.terms.items() if term not in setting.asked)
        denies = any(token.denies for token in claim.tokens)
        repeats = added < 1 and not denies
        doubt = verdict_doubt(question, statement.verdict, marks, alone or repeats)
        doubt.features["continued"] = alone and len(self.statements) > 1
        doubt.features["drops_denial"] = not denies and any(
            place.unit.denies for place in claim.evidence[:1]
        )
        yield doubt
        if not statement.verdict:
            return
        for doubt in value_doubts(question, ()):
            if doubt.rival and alone and doubt.features.get("false_premise"):
                yield doubt._replace(check="premise", marks=marks)
        for doubt in opposite_doubts(question):
            if alone and not any(map(doubt.features.get, ("duty", "period"))):
                yield doubt._replace(marks=marks)


def _features(claim: Alignment, wording: Wording) -> dict[str, float]:
    """What bears on every doubt: a small change means more in a copy than in a paraphrase."""
    units = len(claim.candidates[0].source.units) if claim.candidates else 0
    return {
        "long_passage": min(max(math.log1p(units / _USUAL_UNITS) - 0.7, 0), 1),
        "coverage": claim.coverage,
        "length": claim.length,
        "new_pairs": wording.new_pairs,
        "reworded": wording.reworded,
        "not_english": claim.setting.lexicon.language != "en",
        "talk": claim.statement.talk,
    }


def _is_readable(claim: Alignment) -> bool:
    """Whether the passages in the answer's language are those that the claim should rest on."""
    setting = claim.setting
    if not setting.foreign or claim.coverage >= 0.5:
        return True
    values = [token.value for token in claim.tokens if token.value and not token.value.loose]
    if any(value in source.values for source in setting.foreign.values() for value in values):
        return False
    return bool(setting.on_topic) or len(setting.sources) > len(setting.foreign)


def _rests_on(claim: Alignment) -> list[Place]:
    """The unit that holds the claim, and does not merely fit the question."""
    if not claim.statement.short:
        return claim.evidence[:1] if claim.coverage >= _ON_TOPIC else []
    if claim.weight < 0.5 or claim.confirmed:
        return claim.evidence[:1]
    return [place for place in claim.candidates if claim.share(place) > 0.5][:1]
