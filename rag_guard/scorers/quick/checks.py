"""Reads an exchange and runs every check on each of its claims."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple

from rag_guard._util import deadline
from rag_guard.scorers.quick.actions import Calls
from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.citations import SourceNames
from rag_guard.scorers.quick.conditions import overreach_doubts
from rag_guard.scorers.quick.denials import denial_doubts
from rag_guard.scorers.quick.doubts import (
    CALCULATED,
    DERIVED,
    EXAMPLE,
    REWORDED,
    TRANSLATED,
    UNREADABLE,
    Doubt,
    Place,
)
from rag_guard.scorers.quick.features import Features, saturated
from rag_guard.scorers.quick.figures import value_doubts
from rag_guard.scorers.quick.flags import flag_doubts
from rag_guard.scorers.quick.names import name_doubts
from rag_guard.scorers.quick.opposites import opposite_doubts
from rag_guard.scorers.quick.origins import is_users_own, setting_for
from rag_guard.scorers.quick.schedules import schedule_doubts
from rag_guard.scorers.quick.setting import read_setting, text_of
from rag_guard.scorers.quick.support import is_borne_out
from rag_guard.scorers.quick.verdicts import verdict_doubt
from rag_guard.scorers.quick.wording import Wording
from rag_guard.scorers.text.claims import Answer, Statement
from rag_guard.scorers.text.decoding import Decoded
from rag_guard.scorers.text.language import languages_of
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.scorers.text.passages import Sources
from rag_guard.scorers.text.tokens import (
    MINOR,
    firm_values,
    has_denial,
    has_role,
    tokenize,
    weight_in,
    weighted,
)
from rag_guard.scorers.text.values import Value
from rag_guard.types.assessment import Span
from rag_guard.types.exchange import Exchange

_IN_ANY_LANGUAGE = ("missing_value", "missing_identifier", "stale_value")
_SUMS = (CALCULATED, DERIVED)
_LONGEST_QUESTION = 1_000
_ON_TOPIC = 0.3
_RESTS_ON = 2
_CALCULATES = 3
_MAY_REFUSE = 0.4
_USUAL_UNITS = 8
"""In a passage of more, some sentence is like any claim by chance."""
_EARLIER_VALUES = 4
"""How many values of the claims before a total may add up."""
_USUAL_LOG = 0.7
"""About log 2, so that a passage of the usual length counts 0."""
_MOSTLY = 0.5


class Checked(NamedTuple):
    """A claim and the doubts about it."""

    alignment: Alignment
    doubts: list[Doubt]
    gap: str
    """Why it is undecided even if no doubt holds; empty if its evidence says as much."""


class Examination:
    """One exchange, read."""

    def __init__(self, exchange: Exchange, passages: Sources) -> None:
        self.answer = Decoded(exchange.answer)
        # Instructions come first, and the question proper last.
        question = Decoded(exchange.question[-_LONGEST_QUESTION:]).text
        texts = {n: text for n, p in enumerate(exchange.contexts) if (text := text_of(p)).strip()}
        self.language, found = languages_of(self.answer.text, question, list(texts.values()))
        self.languages = dict(zip(texts, found, strict=True))
        words = lexicon(self.language)
        asking = tokenize(question, words)
        asked = weighted(asking)
        read = Answer(self.answer.text, asked, words, SourceNames(exchange.contexts))
        polite = None if read.statements or not asked else read.polite_verdict()
        self.statements, self.abstains = [polite] if polite else read.statements, read.abstains
        self._done = read.done

        needed = self.languages if self.statements or self._done else {}
        setting = read_setting(exchange, needed, asking, self.answer.text, words, passages)
        setting.spoken.extend(t for each in self.statements for t in each.tokens if t.value)
        self._calls = Calls(exchange, self.statements, setting)
        setting.applied.extend(self._calls.applied)
        if self._calls.reports_action:
            # What the model wrote may be what it did, as in an edit of a file.
            setting.said_before.extend(setting.noted)
        self._called = any(passage.call for passage in exchange.contexts)
        # A failed call shows why it failed, which only an answer that says so can draw on.
        self.setting = setting.admitting(setting.failed) if self._calls.admits_failure else setting
        self._typed = {token.term for message in setting.typed for token in message}
        self.unseen = 0.0
        """The novelty of the claims read so far, where it has been found to tell: in English
        answers to questions. A summary is meant to use other words."""
        self._said: set[str] = set()
        self._rested_on: set[str] = set()
        # "Of course!" answers a question about the passages, and not "Can you help me?"
        if polite and not (setting.on_topic and has_role(asking[:1], "polar")):
            self.statements = []
        if self.statements and not setting.foreign and all(map(self._declines, self.statements)):
            self.statements, self.abstains = [], True

    def _declines(self, statement: Statement) -> bool:
        """Whether it may be a refusal by its words, and is one since no passage is about it."""
        if statement.talk < _MAY_REFUSE or statement.verdict is not None:
            return False
        new = [token for token in statement.tokens if token.term not in self.setting.asked]
        if firm_values(new):
            return False
        refuses = self.abstains or has_denial(statement.tokens)
        # The name of a document is no evidence, so only what was asked about counts.
        topic = [t for t in statement.tokens if t.term in self.setting.asked and t.weight > MINOR]
        lacking = not all(self.setting.holds(token.term) for token in topic)
        return refuses and (lacking or Alignment(statement, self.setting).coverage < _ON_TOPIC)

    def claims(self) -> list[Checked]:
        """Each claim, checked."""
        found = list(self._claims())
        # An answer that is seen to calculate, or to reword, does so where we cannot follow too.
        derived = sum(doubt.excuse in _SUMS for each in found for doubt in each.doubts)
        reworded = sum(1 - each.alignment.coverage for each in found)
        for claim, doubts, _ in found:
            others = (reworded - 1 + claim.coverage) / max(len(found) - 1, 1)
            for doubt in doubts:
                calculations = derived - (doubt.excuse in _SUMS)
                doubt.features["calculates"] = saturated(calculations, _CALCULATES)
                doubt.features["others_reworded"] = others * self.setting.instructed
        return found

    def _claims(self) -> Iterator[Checked]:
        if self._done and (doubt := self._calls.of_completion()):
            done = Alignment(Statement(*self._done, [], "sentence"), self.setting)
            yield Checked(done, [doubt._replace(marks=(self._done,))], REWORDED)
        earlier: deque[Value] = deque(maxlen=_EARLIER_VALUES)
        for statement in self.statements:
            deadline.stop_if_late()
            claim = Alignment(statement, setting_for(statement, self.setting))
            doubts, gap = self._check(claim, earlier)
            if claim.coverage * claim.weight > _RESTS_ON and claim.coverage > _ON_TOPIC:
                self.setting.on_topic.add(claim.candidates[0].passage)
            self._said.update(claim.terms, statement.understood)
            for place in _rests_on(claim):
                self._rested_on.update(place.unit.holds(self.setting.asked.keys()))
            yield Checked(claim, doubts, gap)
            earlier.extendleft(firm_values(claim.tokens[at] for at in sorted(claim.confirmed)))

    def _check(self, claim: Alignment, earlier: Sequence[Value]) -> tuple[list[Doubt], str]:
        statement, setting = claim.statement, claim.setting
        doubts = [*schedule_doubts(claim), *value_doubts(claim, earlier)]
        readable, wording = _is_readable(claim), Wording(claim)
        if not readable:
            doubts = [doubt for doubt in doubts if doubt.check in _IN_ANY_LANGUAGE]
        elif statement.form != "code":
            doubts += [*wording.doubts(), *name_doubts(claim, wording)]
            doubts += [*denial_doubts(claim), *flag_doubts(claim)]
            doubts += [*opposite_doubts(claim), *overreach_doubts(claim)]
            doubts += self._verdict_doubts(claim)
        doubts += self._calls.doubts(claim, first=statement is self.statements[0])
        if setting.asked and setting.lexicon.ordinary:
            self.unseen += wording.novelty
        shared: Features = {"talk": statement.talk, "instructed": setting.instructed}
        if readable:
            shared = _features(claim, wording) | shared
        for doubt in doubts:
            doubt.features.update(shared | doubt.features)

        if self._repeats_the_user(claim):
            doubts = [doubt for doubt in doubts if doubt.kind != "invented"]
        elif not setting.sources and self._finds_none(claim):
            doubts = [doubt._replace(excuse=REWORDED, proof=False) for doubt in doubts]
        elif setting.unreadable:
            doubts = [d if d.owned else d._replace(excuse=UNREADABLE, proof=False) for d in doubts]
        elif not (setting.sources or setting.foreign or is_users_own(claim)):
            doubts = [
                *(d for d in doubts if d.proof),
                Doubt("no_sources", {}, "invented", proof=True),
            ]
        widens = any(doubt.check == "overreach" for doubt in doubts)
        if readable and not widens and self._is_supported(claim):
            return doubts, ""
        gaps = (
            (setting.unreadable, UNREADABLE),
            (not readable, TRANSLATED),
            (statement.form == "code", EXAMPLE),
        )
        return doubts, next((gap for applies, gap in gaps if applies), REWORDED)

    def _finds_none(self, claim: Alignment) -> bool:
        """Whether it may report a call that returned nothing."""
        values = (token.value for token in claim.tokens if token.value)
        nothing = has_denial(claim.tokens) or any(v.amounts == (0,) for v in values)
        return self._called and nothing

    def _is_supported(self, claim: Alignment) -> bool:
        if any(map(self._calls.may_have_changed, claim.placed.values())):
            return False
        verdict = claim.statement.verdict
        if verdict is not None and claim.weight < 1:
            return is_borne_out(self._question(claim), turned=not verdict)
        return is_borne_out(claim) or self._repeats_the_user(claim)

    def _repeats_the_user(self, claim: Alignment) -> bool:
        return claim.terms.keys() <= self._typed and is_users_own(claim)

    def _question(self, claim: Alignment) -> Alignment:
        """The question, read as a claim."""
        statement = Statement(0, 0, [copy(token) for token in claim.setting.question], "sentence")
        return Alignment(statement, claim.setting._replace(asked={}, question=[]))

    def relevancy(self) -> float | None:
        """How much of the question the answer takes up, or the passages that it rests on."""
        if not self.setting.asked or not self.setting.sources:
            return None
        asked = self.setting.asked
        taken_up = self._said | self._rested_on
        return weight_in(asked, taken_up) / sum(asked.values())

    def _verdict_doubts(self, claim: Alignment) -> Iterator[Doubt]:
        """A "yes" affirms the question, with its values."""
        statement, setting = claim.statement, self.setting
        if statement.verdict is None or not setting.asked:
            return
        marks = (Span(statement.start, statement.verdict_end),)
        question = self._question(claim)
        claim.evidence = claim.evidence or question.evidence
        alone = claim.weight < 1
        # To repeat the question explains nothing.
        added = sum(weight for term, weight in claim.terms.items() if term not in setting.asked)
        denies = has_denial(claim.tokens)
        repeats = added < 1 and not denies
        doubt = verdict_doubt(question, statement.verdict, marks, alone or repeats)
        doubt.features["qualified"] = any(
            not token.roles.isdisjoint(("conditions", "contrast")) for token in claim.tokens
        )
        doubt.features["continued"] = alone and len(self.statements) > 1
        doubt.features["drops_denial"] = not denies and any(
            place.unit.denies for place in claim.evidence[:1]
        )
        if not (statement.verdict and alone):
            yield doubt
            return
        premises = (d for d in value_doubts(question, ()) if d.features.get("false_premise"))
        if premise := next(premises, None):
            doubt = doubt._replace(rival=premise.rival, owned=premise.owned)
        doubt.features["false_premise"] = premise is not None
        yield doubt
        for doubt in opposite_doubts(question):
            if not (doubt.features.get("duty") or doubt.features.get("period")):
                yield doubt._replace(marks=marks)


def _features(claim: Alignment, wording: Wording) -> Features:
    """What bears on every doubt: a small change means more in a copy than in a paraphrase."""
    units = len(claim.candidates[0].source.units) if claim.candidates else 0
    return {
        "long_passage": min(max(math.log1p(units / _USUAL_UNITS) - _USUAL_LOG, 0), 1),
        "coverage": claim.coverage,
        "length": claim.length,
        "new_pairs": wording.new_pairs,
        "reworded": wording.reworded,
        "not_english": claim.setting.lexicon.language != "en",
    }


def _is_readable(claim: Alignment) -> bool:
    """Whether the passages in the answer's language are those that the claim should rest on."""
    setting = claim.setting
    if not setting.foreign or claim.coverage >= _MOSTLY:
        return True
    values = firm_values(claim.tokens)
    if any(value in source.values for source in setting.foreign.values() for value in values):
        return False
    return bool(setting.on_topic) or len(setting.sources) > len(setting.foreign)


def _rests_on(claim: Alignment) -> list[Place]:
    """The unit that holds the claim, and does not merely fit the question."""
    if not claim.statement.short:
        return claim.evidence[:1] if claim.coverage >= _ON_TOPIC else []
    if claim.weight < MINOR or claim.confirmed:
        return claim.evidence[:1]
    return [place for place in claim.candidates if claim.share(place) > _MOSTLY][:1]
