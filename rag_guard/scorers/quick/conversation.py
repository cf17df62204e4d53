"""Checks a claim against the conversation: calls, replaced results and the user's own words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.context import ClaimContext, tool_words
from rag_guard.scorers.quick.features import Features
from rag_guard.scorers.quick.matching import SMALL_NUMBER, mentions
from rag_guard.scorers.quick.signals import Signal, SourcePlace
from rag_guard.scorers.text.claims import Statement
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.scorers.text.tokens import (
    AND,
    MINOR,
    Token,
    clauses,
    firm_values,
    has_denial,
    surroundings,
    tokenize,
    weight_in,
    weighted,
)
from rag_guard.scorers.text.values import Value, same
from rag_guard.types.assessment import Span
from rag_guard.types.exchange import Exchange, Passage

_NEAR = 0.75
_MOST = 0.7
_BEFORE = 8

_LONGEST_TEXT = 4_000
_REACH = 3
_SHORTEST_STEM = 3
"""A longer verb also names the tools whose words start with it."""


def context_for(statement: Statement, context: ClaimContext) -> ClaimContext:
    """A replaced result holds for a claim about the past."""
    if not context.replaced:
        return context
    words = context.lexicon
    terms = {token.term for token in statement.tokens} | words.terms(statement.lead).keys()
    return context if terms.isdisjoint(words.group("past")) else context.admitting(context.replaced)


def stale_signal(
    claim: Alignment, index: int, kind: str, alternative: SourcePlace | None
) -> Signal | None:
    """For a value that no source gives now, if a replaced result does."""
    said, context = claim.value(index), claim.context
    old = {value for source in context.replaced.values() for value in source.values}
    if said.loose or mentions(context.said_before, said) or not any(same(said, v) for v in old):
        return None
    now = (value for source in context.sources.values() if source.about for value in source.values)
    features: Features = {
        "alternative": alternative is not None,
        "gives_update": any(v not in old and mentions(context.spoken, v) for v in now),
        "small": said.kind == "number" and not said.unit.name and said.amounts[0] <= SMALL_NUMBER,
        "current_too": any(claim.tokens[at].value for at in claim.confirmed - {index}),
    }
    return Signal(
        "stale_value", features, kind, claim.span(index, index), alternative, same_subject=True
    )


def promise_signals(claim: Alignment, index: int) -> Iterator[Signal]:
    """For an amount that only the user gave, where the claim grants it in the user's words."""
    token, words = claim.tokens[index], claim.context.lexicon
    said = token.value
    if said is None or not (said.is_money or said.unit.name == "percent"):
        return
    if not _promises(claim, token.clause):
        return
    ours = _beside(claim.tokens, index)
    for typed in claim.context.typed:
        for at, theirs in enumerate(typed):
            if theirs.value and same(said, theirs.value) and ours & _beside(typed, at):
                before = (t.term for t in typed[max(0, at - _BEFORE) : at])
                features: Features = {
                    "reported": float(not words.group("hearsay").isdisjoint(before))
                }
                yield Signal("promise", features, "number", claim.span(index, index))
                return


def is_users_own(claim: Alignment) -> bool:
    """Whether it only says back what users told of their own case, or works with their figures."""
    context, tokens = claim.context, claim.tokens
    if any(_promises(claim, clause) for clause in {token.clause for token in tokens}):
        return False
    values = [at for at, token in enumerate(tokens) if token.value and not token.value.loose]
    if not claim.confirmed.issuperset(values):
        return False
    typed = {term for message in context.typed for term in weighted(message)}
    if any(tokens[at].term not in typed for at in values):
        return True
    of_user = any(token.term in context.lexicon.group("addressee") for token in tokens[:2])
    return of_user and weight_in(claim.terms, typed) >= _MOST * claim.weight


def _promises(claim: Alignment, clause: int) -> bool:
    words, tokens = claim.context.lexicon, [t for t in claim.tokens if t.clause == clause]
    if any(t.denies or "conditions" in t.roles or t.term in words.group("hearsay") for t in tokens):
        return False
    return any(token.term in words.group("promises") for token in tokens)


def _beside(tokens: list[Token], index: int) -> set[str]:
    return {term for term, near in surroundings(tokens, index, index).items() if near > _NEAR}


class _Call(NamedTuple):
    number: int
    name: frozenset[str]
    failed: bool
    looks_up: bool
    changes: bool
    """Whether its name says that it changes something. Many names say neither."""
    runs: bool
    """Whether it runs commands, of which one call may do several things."""

    def is_named(self, verb: str) -> bool:
        return any(
            word == verb or (len(verb) > _SHORTEST_STEM and word.startswith(verb))
            for word in self.name
        )


class _Report(NamedTuple):
    """A clause that says that something has been done: "has been sent", "I cancelled"."""

    verb: Token
    rest: dict[str, float]
    values: list[Value]
    by_speaker: bool
    plural: bool
    """Whether it is "we" who did it, which may be the business at any time."""


class Calls:
    """The tool calls of an exchange, and what its answer says of them."""

    def __init__(
        self, exchange: Exchange, statements: Sequence[Statement], context: ClaimContext
    ) -> None:
        self._context, self._passages = context, exchange.contexts
        calls = [_call(n, passage) for n, passage in enumerate(self._passages) if passage.call]
        self._good = [call for call in calls if not call.failed]
        self._acting = [call for call in self._good if not call.looks_up]
        # A second try with other arguments makes a failure good too.
        self._failed = [
            call
            for call in calls
            if call.number in context.failed
            and not any(c.number > call.number and c.name == call.name for c in self._good)
            and not self._was_needless(call)
        ]
        self._ends_in_failure = bool(self._failed) and self._failed[-1] is calls[-1]
        said = tokenize(context.answer[:_LONGEST_TEXT], context.lexicon) if context.failed else []
        self.admits_failure = self._speaks_of_failure(said) or not self._failed
        self._clauses = clauses(said)
        self._reports = [r for each in statements if calls for r in self._read_reports(each)]
        self.applied = [
            token
            for call in self._acting
            for token in self._given(call)
            if token.value and mentions(context.said_before, token.value)
        ]
        """The values that calls which succeeded have set."""
        self.reports_action = bool(self._acting) and bool(self._reports)
        self._known = {c.number: self._tokens(c) for c in self._acting if self._reports}

    def signals(self, claim: Alignment, *, first: bool) -> Iterator[Signal]:
        """`first` says that the claim opens the answer."""
        for report in self._reports:
            if claim.statement.start <= report.verb.start < claim.statement.end:
                yield from self._of_report(report)
        if first and self._ends_in_failure and not self.admits_failure:
            last = self._failed[-1]
            features: Features = {
                "acts": float(not last.looks_up),
                "only_call": float(not self._good),
            }
            yield Signal(
                "ignored_failure", features, "action", (), self._place(last), same_subject=True
            )

    def may_have_changed(self, place: SourcePlace) -> bool:
        """Whether it is a running figure, such as a balance, from before a call that acted."""
        later = any(call.number > place.passage for call in self._acting)
        return later and not place.unit.terms.isdisjoint(place.source.lexicon.group("running"))

    def of_completion(self) -> Signal | None:
        """The signal about a bare "Done!"."""
        if not self._ends_in_failure or self.admits_failure:
            return None
        place = self._place(self._failed[-1])
        return Signal("failed_action", {}, "action", (), place, not self._acting, same_subject=True)

    def _of_report(self, report: _Report) -> Iterator[Signal]:
        verb, marks = report.verb.term, (Span(report.verb.start, report.verb.end),)
        named = any(call.is_named(verb) for call in self._good)
        sources = [self._context.sources.get(call.number) for call in self._good]
        in_result = any(verb in source.holding for source in sources if source and source.columns)
        others = frozenset().union(*(call.name for call in self._acting))
        for call in self._failed if not (named or in_result) else ():
            # "I've opened a ticket" reports `create_ticket`, by its object.
            by_object = report.by_speaker and (call.name - others) & report.rest.keys()
            if not call.looks_up and (call.is_named(verb) or by_object):
                if (owns_up := self._owns_up(call)) and not call.is_named(verb):
                    return  # "I sent the request, but it failed."
                proof = not owns_up and (call.is_named(verb) or not self._acting)
                features: Features = {"admitted": float(self.admits_failure)}
                place = self._place(call)
                yield Signal(
                    "failed_action", features, "action", marks, place, proof, same_subject=True
                )
                return
        if report.by_speaker and verb not in self._context.lexicon.group("looks_up"):
            yield Signal("action", self._features(report, named, in_result), "action", marks)

    def _features(self, report: _Report, named: bool, in_result: bool) -> Features:
        """How well the call that fits the report best accounts for it."""
        features: Features = {
            "plural": report.plural,
            "named": named,
            "in_result": in_result,
            "no_change": not any(call.changes or call.runs for call in self._acting),
            "only_look_ups": not self._acting,
            "after_failure": bool(self._failed),
        }
        if not self._acting:
            return features
        call = max(self._acting, key=lambda call: self._fit(report, call))
        alternatives = [
            other for other in self._reports if other.by_speaker and other is not report
        ]
        given = [token.value for token in self._known[call.number] if token.value]
        return features | {
            "fit": self._fit(report, call),
            "surplus": len({other.verb.term for other in alternatives} - {report.verb.term})
            >= len(self._acting),
            "other_value": any(not any(same(v, g) for g in given) for v in report.values),
        }

    def _fit(self, report: _Report, call: _Call) -> float:
        """The share of the report's words that are in the call's name, arguments or result."""
        known = {token.term for token in self._known[call.number]} | call.name
        said = report.rest | {report.verb.term: 1}
        return weight_in(said, known) / sum(said.values())

    def _tokens(self, call: _Call) -> list[Token]:
        passage = self._passages[call.number]
        texts = (passage.call.arguments if passage.call else "", passage.text)
        text = " ".join(text[:_LONGEST_TEXT] for text in texts)
        words = self._context.lexicon
        source = self._context.sources.get(call.number)
        fields = [token for unit in (source.units if source else ()) for token in unit.tokens]
        return [*tokenize(text.replace("_", " "), words), *fields[:_LONGEST_TEXT]]

    def _read_reports(self, statement: Statement) -> Iterator[_Report]:
        words, last = self._context.lexicon, None
        for part in _parts(statement.tokens):
            if self._speaks_of_failure(part) or any(t.term in words.group("unreal") for t in part):
                continue
            for at, token in enumerate(part):
                written = self._context.answer[token.start : token.end].lower()
                if not (token.weight and words.is_participle(written)):
                    continue
                before = {t.term for t in part[max(0, at - _REACH) : at]}
                is_last = all(t is part[-1] or t.value for t in part[at:])
                if before & words.group("completes") or not at or is_last:
                    # In "I booked it and sent a note" the subject carries over.
                    carried = at == 1 and AND in before and last and last.by_speaker
                    by_speaker = bool(before & words.group("doers") or carried)
                    plural = not before.isdisjoint(words.group("we"))
                    rest = [t for t in part if t is not token and t.weight > MINOR]
                    values = firm_values(rest)
                    yield (last := _Report(token, weighted(rest), values, by_speaker, plural))
                    break

    def _given(self, call: _Call) -> list[Token]:
        made = self._passages[call.number].call
        return tokenize(made.arguments[:_LONGEST_TEXT] if made else "", self._context.lexicon)

    def _was_needless(self, call: _Call) -> bool:
        """Whether it failed because it had been done: "The order is already cancelled"."""
        source = self._context.failed[call.number]
        already = source.lexicon.group("already")
        return any(
            token.term in already
            and any(call.is_named(t.term) for t in unit.tokens[at : at + _REACH])
            for unit in source.units
            for at, token in enumerate(unit.tokens)
        )

    def _owns_up(self, call: _Call) -> bool:
        """Whether the answer says plainly that something failed, or denies what `call` does."""
        words = self._context.lexicon
        plain = words.group("failure") - words.group("apologies")
        return any(
            any(token.term in plain for token in clause)
            or (has_denial(clause) and any(t.term in call.name for t in clause))
            for clause in self._clauses
        )

    def _speaks_of_failure(self, tokens: Sequence[Token]) -> bool:
        failure = self._context.lexicon.group("failure")
        return any(token.denies or token.term in failure for token in tokens)

    def _place(self, call: _Call) -> SourcePlace | None:
        source = self._context.failed[call.number]
        keyed = [u for u in source.units if u.column and u.terms & lexicon("en").group("failure")]
        units = keyed or source.units
        return SourcePlace(call.number, source, units[0]) if units else None


def changing_verbs(passage: Passage) -> frozenset[str]:
    """The words of a tool's name that say what its call changed, if it succeeded."""
    if not passage.call or not (call := _call(0, passage)).changes or call.failed:
        return frozenset()
    return call.name & lexicon("en").group("changes")


def _call(number: int, passage: Passage) -> _Call:
    english = lexicon("en")  # As the names of tools are, in any conversation.
    name = frozenset(english.word(word).term for word in tool_words(passage).split())
    changes, runs, reads = (bool(name & english.group(g)) for g in ("changes", "runs", "reads"))
    failed = passage.call is not None and passage.call.failed
    return _Call(number, name, failed, reads and not changes, changes and not reads, runs)


def _parts(tokens: Sequence[Token]) -> Iterator[list[Token]]:
    """Clauses, cut again before each "and"."""
    for clause in clauses(tokens):
        cuts = [at for at, token in enumerate(clause) if at and token.term == AND]
        for start, end in zip([0, *cuts], [*cuts, len(clause)], strict=True):
            yield clause[start:end]
