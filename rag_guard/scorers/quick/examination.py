"""Reads an exchange and runs every check on each of its claims."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy

from rag_guard._util import deadline
from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.context import read_background, with_sources
from rag_guard.scorers.quick.conversation import Calls, context_for, is_users_own
from rag_guard.scorers.quick.features import Features, saturated
from rag_guard.scorers.quick.measures import schedule_signals
from rag_guard.scorers.quick.memory import Checked, ClaimStep, work_on
from rag_guard.scorers.quick.names import name_signals
from rag_guard.scorers.quick.polarity import (
    denial_signals,
    flag_signals,
    verdict_signal,
)
from rag_guard.scorers.quick.relevance import may_be_as_asked, without_the_user, without_unrelated
from rag_guard.scorers.quick.signals import (
    CALCULATED,
    COUNTED,
    DERIVED,
    EXAMPLE,
    REWORDED,
    TRANSLATED,
    UNREAD,
    UNREADABLE,
    Signal,
    SourcePlace,
)
from rag_guard.scorers.quick.support import is_borne_out
from rag_guard.scorers.quick.values import value_signals
from rag_guard.scorers.quick.wording import OPENING, Wording, opposite_signals, overreach_signals
from rag_guard.scorers.text.claims import ParsedAnswer, Statement
from rag_guard.scorers.text.decoding import Decoded
from rag_guard.scorers.text.language import detect_language, languages_of
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.scorers.text.segmentation import sentences
from rag_guard.scorers.text.tokens import (
    MINOR,
    firm_values,
    has_denial,
    has_role,
    weight_in,
)
from rag_guard.scorers.text.values import Value
from rag_guard.types.assessment import Span
from rag_guard.types.exchange import Exchange

_IN_ANY_LANGUAGE = ("missing_value", "missing_identifier", "stale_value")
_OF_THE_ANSWER = (*_IN_ANY_LANGUAGE, "misplaced_value", "verdict", "action")
"""The checks that read the rest of the answer too, and so run again when it has grown."""
_SUMS = (CALCULATED, COUNTED, DERIVED)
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
_FEW_WORDS = 3


class Examination:
    """One exchange, read."""

    def __init__(self, exchange: Exchange) -> None:
        work, self._partial = work_on(exchange)
        self._work = work
        self.answer = Decoded(exchange.answer)
        answer = self.answer.text
        # Instructions come first, and the question proper last.
        question = Decoded(exchange.question[-_LONGEST_QUESTION:]).text
        chosen, self._vague = work.sources.select(exchange.contexts, question, answer)
        excerpts = dict(sorted(chosen.items()))
        samples = [work.sources.text(excerpt) for excerpt in excerpts.values()]
        self.language, found = languages_of(answer, question, samples, work.languages)
        self.languages = dict(zip(excerpts, found, strict=True))
        """Those of the passages that are read."""
        words = lexicon(self.language)
        if words not in work.backgrounds:
            work.backgrounds[words] = read_background(exchange, question, words)
        background = work.backgrounds[words]
        asking, asked = background.context.question, background.context.asked
        known = work.sentences.setdefault(words, {})
        read = ParsedAnswer(answer, asked, words, work.names, known)
        polite = None if read.statements or not asked else read.polite_verdict()
        self.statements, self.abstains = [polite] if polite else read.statements, read.abstains
        self._done = read.done

        numbers = excerpts if self.statements or self._done else ()
        needed = {number: (excerpts[number], self.languages[number]) for number in numbers}
        spoken = [token for each in self.statements for token in each.tokens if token.value]
        context = with_sources(background, exchange, needed, work.sources)
        context = context._replace(answer=answer, spoken=spoken, applied=[])
        self._calls = Calls(exchange, self.statements, context)
        context.applied.extend(self._calls.applied)
        if self._calls.reports_action:
            # What the model wrote may be what it did, as in an edit of a file.
            context = context._replace(said_before=context.said_before + context.noted)
        self._setting = (words, self._calls.reports_action, *context.all_sources.items())
        self._called = any(passage.call for passage in exchange.contexts)
        # A failed call shows why it failed, which only an answer that says so can draw on.
        self.context = context.admitting(context.failed) if self._calls.admits_failure else context
        self._typed = {token.term for message in context.typed for token in message}
        self.unseen = 0.0
        """The novelty of the claims read so far, where it has been found to tell: in English
        answers to questions. A summary is meant to use other words."""
        self._said: set[str] = set()
        self._rested_on: set[str] = set()
        # "Of course!" answers a question about the passages, and not "Can you help me?"
        if polite and not (context.on_topic and has_role(asking[:1], "polar")):
            self.statements = []
        if self.statements and not context.foreign and all(map(self._declines, self.statements)):
            self.statements, self.abstains = [], True

    def _declines(self, statement: Statement) -> bool:
        """Whether it may be a refusal by its words, and is one since no passage is about it."""
        if statement.non_claim < _MAY_REFUSE or statement.verdict is not None:
            return False
        new = [token for token in statement.tokens if token.term not in self.context.asked]
        if firm_values(new):
            return False
        refuses = self.abstains or has_denial(statement.tokens)
        # The name of a document is no evidence, so only what was asked about counts.
        topic = [t for t in statement.tokens if t.term in self.context.asked and t.weight > MINOR]
        lacking = not all(self.context.holds(token.term) for token in topic)
        return refuses and (lacking or Alignment(statement, self.context).coverage < _ON_TOPIC)

    def claims(self) -> list[Checked]:
        """Each claim, checked."""
        found = list(self._claims())
        # An answer that is seen to calculate, or to reword, does so where we cannot follow too.
        derived = sum(signal.caveat in _SUMS for each in found for signal in each.signals)
        reworded = sum(1 - each.alignment.coverage for each in found)
        for claim, signals, _ in found:
            others = (reworded - 1 + claim.coverage) / max(len(found) - 1, 1)
            for signal in signals:
                calculations = derived - (signal.caveat in _SUMS)
                signal.features["calculates"] = saturated(calculations, _CALCULATES)
                signal.features["others_reworded"] = others * self.context.instructed
        return found

    def _claims(self) -> Iterator[Checked]:
        if self._done and (signal := self._calls.of_completion()):
            done = Alignment(Statement(*self._done, [], "sentence"), self.context)
            yield Checked(done, [signal._replace(marks=(self._done,))], REWORDED)
        earlier: tuple[Value, ...] = ()
        # What stands before a stream's latest sentence is there only to explain it.
        spans = sentences(self.answer.text) if self._partial else []
        new_from = spans[-1].start if spans else 0
        texts = [self.answer.text[each.start : each.end] for each in self.statements]
        counts = Counter(texts)
        for statement, text in zip(self.statements, texts, strict=True):
            deadline.stop_if_late()
            # The same words may be said again of something else.
            is_new = statement.end > new_from or counts[text] > 1
            step = self._step(statement, text, earlier, is_new=is_new)
            claim, earlier = step.checked.alignment, step.earlier
            self.context.on_topic.update(step.on_topic)
            self.unseen += step.novelty
            self._said.update(claim.terms, statement.understood)
            for place in _rests_on(claim):
                self._rested_on.update(place.unit.holds(self.context.asked.keys()))
            yield step.checked

    def _step(
        self, statement: Statement, text: str, earlier: tuple[Value, ...], *, is_new: bool
    ) -> ClaimStep:
        """Checks a claim, unless an earlier check of the same stream has."""
        work, context = self._work, self.context
        wording = context.lexicon, text, statement.lead
        is_first = statement is self.statements[0], statement.start < OPENING
        key = (
            wording,
            statement.setting,
            is_first,
            self._setting,
            earlier,
            *sorted(context.on_topic),
        )
        if step := (None if is_new else work.latest.get(wording)) or work.steps.get(key):
            work.latest[wording] = step
            return step._replace(checked=step.checked.at(statement))
        related = without_unrelated(statement, context_for(statement, context))
        impersonal = without_the_user(statement, related)
        claim = Alignment(statement, impersonal or related)
        signals, undecided, novelty = self._check(claim, earlier)
        if impersonal and may_be_as_asked(statement, related):
            # A proof then stands only if it holds with the user's figures too.
            usual, *_ = self._check(Alignment(statement, related), earlier)
            if not any(signal.proof for signal in usual):
                signals = [signal._replace(proof=False) for signal in signals]
        on_topic = frozenset(context.on_topic)
        if claim.coverage * claim.weight > _RESTS_ON and claim.coverage > _ON_TOPIC:
            on_topic |= {claim.candidates[0].passage}
        values = firm_values(claim.tokens[at] for at in sorted(claim.confirmed, reverse=True))
        earlier = (*values, *earlier)[:_EARLIER_VALUES]
        step = ClaimStep(Checked(claim, signals, undecided), novelty, on_topic, earlier)
        work.latest[wording] = step
        alone = not any(signal.check in _OF_THE_ANSWER for signal in signals)
        if alone and context.sources and not context.failed:
            work.steps[key] = step
        return step

    def _check(self, claim: Alignment, earlier: Sequence[Value]) -> tuple[list[Signal], str, float]:
        """Its signals, why it is undecided without them, and its novelty."""
        statement, context = claim.statement, claim.context
        signals = [*schedule_signals(claim), *value_signals(claim, earlier)]
        readable, wording = _is_readable(claim), Wording(claim)
        if not readable:
            signals = [signal for signal in signals if signal.check in _IN_ANY_LANGUAGE]
        elif statement.form != "code":
            signals += [*wording.signals(), *name_signals(claim, wording)]
            signals += [*denial_signals(claim), *flag_signals(claim)]
            signals += [*opposite_signals(claim), *overreach_signals(claim)]
            signals += self._verdict_signals(claim)
        signals += self._calls.signals(claim, first=statement is self.statements[0])
        novelty = wording.novelty if context.asked and context.lexicon.ordinary else 0
        shared: Features = {"non_claim": statement.non_claim, "instructed": context.instructed}
        if readable:
            shared = _features(claim, wording) | shared
        for signal in signals:
            signal.features.update(shared | signal.features)

        if any(start < statement.end and statement.start < end for start, end in self._vague):
            signals = [_in_doubt(signal) for signal in signals]
        if self._repeats_the_user(claim):
            signals = [signal for signal in signals if signal.kind != "invented"]
        elif not context.sources and self._finds_none(claim):
            signals = [signal._replace(caveat=REWORDED, proof=False) for signal in signals]
        elif context.unreadable:
            signals = [
                d if d.same_subject else d._replace(caveat=UNREADABLE, proof=False) for d in signals
            ]
        elif not (context.sources or context.foreign or is_users_own(claim)):
            signals = [
                *(d for d in signals if d.proof),
                Signal("no_sources", {}, "invented", proof=True),
            ]
        widens = any(signal.check == "overreach" for signal in signals)
        if readable and not widens and self._is_supported(claim):
            return signals, "", novelty
        reasons = (
            (context.unreadable, UNREADABLE),
            (not readable, TRANSLATED),
            (statement.form == "code", EXAMPLE),
        )
        return signals, next((why for applies, why in reasons if applies), REWORDED), novelty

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
        statement = Statement(0, 0, [copy(token) for token in claim.context.question], "sentence")
        return Alignment(statement, claim.context._replace(asked={}, question=[]))

    def relevancy(self) -> float | None:
        """How much of the question the answer takes up, or the passages that it rests on."""
        if not self.context.asked or not self.context.sources:
            return None
        asked = self.context.asked
        taken_up = self._said | self._rested_on
        return weight_in(asked, taken_up) / sum(asked.values())

    def _verdict_signals(self, claim: Alignment) -> Iterator[Signal]:
        """A "yes" affirms the question, with its values."""
        statement, context = claim.statement, self.context
        if statement.verdict is None or not context.asked:
            return
        marks = (Span(statement.start, statement.verdict_end),)
        question = self._question(claim)
        claim.evidence = claim.evidence or question.evidence
        alone = claim.weight < 1
        # To repeat the question explains nothing.
        added = sum(weight for term, weight in claim.terms.items() if term not in context.asked)
        denies = has_denial(claim.tokens)
        repeats = added < 1 and not denies
        signal = verdict_signal(question, statement.verdict, marks, alone or repeats)
        signal.features["qualified"] = any(
            not token.roles.isdisjoint(("conditions", "contrast")) for token in claim.tokens
        )
        signal.features["continued"] = alone and len(self.statements) > 1
        signal.features["drops_denial"] = not denies and any(
            place.unit.denies for place in claim.evidence[:1]
        )
        if not (statement.verdict and alone):
            yield signal
            return
        premises = (d for d in value_signals(question, ()) if d.features.get("false_premise"))
        if premise := next(premises, None):
            signal = signal._replace(
                alternative=premise.alternative, same_subject=premise.same_subject
            )
        signal.features["false_premise"] = premise is not None
        yield signal
        for signal in opposite_signals(question):
            if not (signal.features.get("duty") or signal.features.get("period")):
                yield signal._replace(marks=marks)


def _in_doubt(signal: Signal) -> Signal:
    """A figure is not wrong for being absent from the few of its places that were read."""
    if signal.check in ("missing_value", "misplaced_value") and signal.kind in ("number", "date"):
        return signal._replace(caveat=UNREAD, proof=False)
    return signal


def _features(claim: Alignment, wording: Wording) -> Features:
    """What bears on every signal: a small change means more in a copy than in a paraphrase."""
    units = len(claim.candidates[0].source.units) if claim.candidates else 0
    return {
        "long_passage": min(max(math.log1p(units / _USUAL_UNITS) - _USUAL_LOG, 0), 1),
        "coverage": claim.coverage,
        "length": claim.length,
        "new_pairs": wording.new_pairs,
        "reworded": wording.reworded,
        "not_english": claim.context.lexicon.language != "en",
    }


def _is_readable(claim: Alignment) -> bool:
    """Whether the passages in the answer's language are those that the claim should rest on."""
    context = claim.context
    if claim.coverage >= _MOSTLY:
        return True
    if (claim.confirmed or context.arguments) and _is_in_another_language(claim):
        return False
    if not context.foreign:
        return True
    values = firm_values(claim.tokens)
    if any(value in source.values for source in context.foreign.values() for value in values):
        return False
    return bool(context.on_topic) or len(context.sources) > len(context.foreign)


def _is_in_another_language(claim: Alignment) -> bool:
    """Than the rest of its answer, as when one sentence is for the user and one is copied."""
    context, words = claim.context, claim.context.lexicon
    text = context.answer[claim.statement.start : claim.statement.end]
    if detect_language(text, words.language) != words.language:
        return True
    # A short sentence has too few function words to tell, but it has no known word either.
    tokens = [token for token in claim.tokens if not token.value]
    if not words.ordinary or len(tokens) < _FEW_WORDS or sum(not t.capital for t in tokens) < 2:
        return False
    return all(t.weight * words.rarity(t.term) == 1 and not context.holds(t.term) for t in tokens)


def _rests_on(claim: Alignment) -> list[SourcePlace]:
    """The unit that holds the claim, and does not merely fit the question."""
    if not claim.statement.short:
        return claim.evidence[:1] if claim.coverage >= _ON_TOPIC else []
    if claim.weight < MINOR or claim.confirmed:
        return claim.evidence[:1]
    return [place for place in claim.candidates if claim.share(place) > _MOSTLY][:1]
