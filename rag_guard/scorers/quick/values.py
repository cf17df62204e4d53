"""Checks the numbers, dates and times of a claim: missing, misplaced or in conflict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

from rag_guard.scorers.quick import matching
from rag_guard.scorers.quick.alignment import NEARBY, Alignment
from rag_guard.scorers.quick.arithmetic import (
    MOST_OPERANDS,
    Route,
    Steps,
    calls_for_sums,
    derivation,
    is_converted_rate,
    is_cued,
    is_like_a_code,
    may_be_calculated,
    operands,
    rates_near,
    speaks_of_total,
)
from rag_guard.scorers.quick.conversation import promise_signals, stale_signal
from rag_guard.scorers.quick.features import Features, saturated
from rag_guard.scorers.quick.matching import SMALL_NUMBER, mentions
from rag_guard.scorers.quick.measures import measure_signals
from rag_guard.scorers.quick.names import follows_example, identifier_signal, is_example, is_masked
from rag_guard.scorers.quick.places import (
    FAIR_FIT,
    MOST_FIT,
    MOST_MARGIN,
    SOME_ANCHORS,
    ClaimPlace,
    Subject,
    named_rows,
    owning_rows,
    stretch,
    subject_of,
    value_at,
)
from rag_guard.scorers.quick.signals import (
    CALCULATED,
    COUNTED,
    DERIVED,
    EXAMPLE,
    Signal,
    SourcePlace,
)
from rag_guard.scorers.text.tokens import (
    firm_values,
    has_role,
    hedge,
    period_of,
    telling,
)
from rag_guard.scorers.text.values import IDENTIFIERS, Value, comparable, same

_LARGEST_COUNT = 9_999
_OWN_WORDS_HELD = 0.75
_ASKED_WORDS_HELD = 0.5
"""The share of the claim's words, or else the question's, that the alternative's unit must hold."""

_KINDS = {"weekday": "date", "time": "date", "code": "identifier"} | dict.fromkeys(
    ("url", "email", "phone"), "contact"
)
_LUCK = 0.1
_ASKED = 0.3
_COPY = 0.6
"""The share of the six tokens around a value that must be the alternative's too."""
_CLOSE_SECOND = 0.7
"""The share of a match's fit from which an unused alternative raises a signal."""
_CORRECTED = 4
"""How many tokens lie between the values of "$25, not $20", at most."""
_FAR_BETTER = 1.5
_LEAST_FIT = 0.15
"""A match that fits less is suspect even without a better alternative."""
_LOOSE_ALTERNATIVE_FIT = 0.25
"""Words such as "a day" count as a value only where an alternative fits this well."""
_FARTHEST_ROW = 3
_ROUND = 100


def conflicts(claim: Alignment, index: int, alternative: SourcePlace, *, is_copy: bool) -> bool:
    """Whether both cannot be true of one subject. `is_copy` says that their neighbours agree."""
    said, leeway = claim.tokens[index].value, hedge(claim.tokens, index)
    if said is None or said.loose or said.kind == "weekday":
        return False
    if _is_for_the_user(claim, index, alternative):
        return False
    if said.kind == "date" and _precision(said) != _precision(value_at(alternative)):
        return False
    if leeway:
        # "Above 20" conflicts with "above 50", but may well be said of 50 itself.
        shared = leeway != "about" and leeway == hedge(alternative.unit.tokens, alternative.first)
        return shared and not speaks_of_total(claim)
    return (
        is_copy or not may_be_calculated(claim, index) or only_replaces(claim, index, alternative)
    )


def only_replaces(claim: Alignment, index: int, alternative: SourcePlace) -> bool:
    """Whether nothing calls for arithmetic: the value just stands where the alternative does."""
    asking = claim.context.question
    # Two things or a comparison in the question call for it; "how old" does not.
    if speaks_of_total(claim) or any(_is_amount(t.value) or t.sides for t in asking[2:]):
        return False
    rest = telling(claim.without(index, index))
    least = _OWN_WORDS_HELD if rest else _ASKED_WORDS_HELD
    rest = rest or telling(asking)
    is_rate = period_of(claim.tokens, index) != period_of(
        alternative.unit.tokens, alternative.first
    )
    return bool(rest) and not is_rate and len(alternative.unit.holds(rest)) >= least * len(rest)


def affirms(claim: Alignment, index: int, alternative: SourcePlace) -> bool:
    """Whether an echoed value is put forward in the alternative's place, not as the user's case."""
    token = claim.tokens[index]
    clause = [other for other in claim.tokens if other.clause == token.clause]
    if any(t.denies or not t.roles.isdisjoint(("conditions", "breaks")) for t in clause):
        return False
    if token.value and (meets := matching.meets_limit(token.value, alternative)) is not None:
        return not meets
    words = telling(t for t in clause if not t.value)
    return 2 * len(alternative.unit.holds(words)) > len(words)


def _is_amount(value: Value | None) -> bool:
    """Whether one could calculate with it, as one cannot with an order's number."""
    if value is None or value.kind in IDENTIFIERS or (value.loose and not value.unit.dimension):
        return False
    return not (
        value.kind == "number" and not value.unit.name and value.amounts[0] > _LARGEST_COUNT
    )


def _is_for_the_user(claim: Alignment, index: int, alternative: SourcePlace) -> bool:
    """Whether it says "for you" or "your time" of a value that the source gives in general."""
    addressee = claim.context.lexicon.group("addressee")
    after = stretch(claim.tokens[index:], 0, 0)
    named = any(
        t.capital for t in alternative.unit.tokens[alternative.last + 1 : alternative.last + 2]
    )
    in_a_zone = named and value_at(alternative).kind == "time"
    ours, theirs = (
        any(t.term in addressee for t in side) for side in (after, alternative.unit.tokens)
    )
    return in_a_zone or (ours and not theirs)


def _precision(value: Value) -> int:
    """1 for a year, 2 for a month and 3 for a day."""
    parts = value.dates[0] if value.dates else ()
    return max((number for number, part in enumerate(parts, 1) if part), default=0)


def value_signals(claim: Alignment, earlier: Sequence[Value]) -> Iterator[Signal]:
    """`earlier` holds the values of the claims just before, which a total may add up."""
    rates, tokens, pasted = None, claim.tokens, claim.context.pasted
    for index, token in enumerate(tokens):
        if (said := token.value) is None or index in claim.confirmed:
            continue
        if said.unit.name == "count" and period_of(tokens, index) is not None:
            said = said._replace(loose=False)  # "Twice a day" is no figure of speech.
        if said.loose and not said.unit.dimension:
            continue
        leeway = hedge(tokens, index)
        rates = rates_near(claim) if rates is None else rates
        if is_converted_rate(claim, index, leeway, rates):
            claim.confirmed.add(index)
            claim.inferred.add(index)
            continue
        if claim.is_copied(index, index) and (best := claim.candidates[0]).passage not in pasted:
            copy = [place for place in matching.values_in([best]) if value_at(place) == said]
            if copy and not best.unit.column:
                claim.confirmed.add(index)
                claim.placed[index] = copy[0]
                continue
        matches = matching.matches_of(claim, said, leeway)
        if all(place.unit.column for place in matches) and matching.counts_rows(claim, index):
            fields = matching.count_fields(claim)
            if not (matches := [place for place in matches if place.unit in fields]):
                claim.confirmed.add(index)
                claim.inferred.add(index)
                marks = claim.span(index, index)
                yield Signal("missing_value", {"plain": 1}, "number", marks, caveat=COUNTED)
                continue
        if all(place.passage in pasted for place in matches):
            yield from promise_signals(claim, index)
        if index and "negation" in tokens[index - 1].roles and _instead_of(claim, index):
            claim.confirmed.add(index)  # In "$25, not $20" the second need be in no passage.
            continue
        if matches or matching.is_spelled_out(claim, token) or is_masked(claim, index):
            claim.confirmed.add(index)
        elif matching.is_spaced_otherwise(claim, index):
            claim.confirmed.update((index,) if said.kind == "code" else (index, index + 1))
        if (index in claim.confirmed and not matches) or matching.counts_parts(tokens, index):
            continue
        if said.loose and (
            matches
            or any(t.value for t in tokens[max(0, index - NEARBY) : index])
            or any(t.value and t.start <= token.end for t in tokens[index + 1 : index + 2])
        ):
            continue
        yield from _Figure(claim, index, said, leeway, matches).signals(earlier)


def _instead_of(claim: Alignment, index: int) -> list[Value]:
    said = claim.value(index)
    before = (token.value for token in claim.tokens[max(0, index - _CORRECTED) : index])
    return [value for value in before if value and value.kind == said.kind]


class _Figure:
    """One value of a claim, between the places that give it and those that give another."""

    def __init__(
        self, claim: Alignment, index: int, said: Value, leeway: str, matches: list[SourcePlace]
    ) -> None:
        self._claim, self._index, self._said = claim, index, said
        self._leeway, self._matches = leeway, matches
        self._here = here = ClaimPlace(claim, index, index)
        self._fit, self._match = here.best(matches)
        self._alternatives = matching.alternatives_of(claim, said, leeway)
        unused = [
            place for place in self._alternatives if not mentions(claim.tokens, value_at(place))
        ]
        alike = [place for place in unused if comparable(said, value_at(place))]
        # A bare number that fits far better may have left its unit to be understood.
        fits_better = here.best(unused)[0] > _FAR_BETTER * here.best(alike)[0]
        self._unused = unused if fits_better or not alike else alike
        self._owners = [place for place in self._unused if matches and here.belongs(place, matches)]
        self._alternative_fit, self._alternative = here.best(
            self._owners or self._unused or self._alternatives
        )
        self._rows = owning_rows(claim, index, index, matches)
        if (
            self._rows is None
            and not matches
            and self._alternative
            and self._alternative.unit.column
        ):
            self._rows = named_rows(claim, index, index, self._alternative)
        if self._rows and len(self._rows.cells) == 1:
            cell = list(matching.values_in(self._rows.cells))
            self._alternatives += cell
            if cell and value_at(cell[0]).kind == said.kind and not cell[0].unit.echo:
                self._unused = [] if mentions(claim.tokens, value_at(cell[0])) else cell
                self._alternative_fit, self._alternative = here.best(cell)
        self._kind = _KINDS.get(said.kind, said.kind)

    def signals(self, earlier: Sequence[Value]) -> Iterator[Signal]:
        claim, index, said, alternative = self._claim, self._index, self._said, self._alternative
        if self._match:
            yield from measure_signals(claim, index, self._matches)
            if self._match.passage in claim.context.replaced:
                return  # The claim is about the past, or that result would not be a source.
            if not self._rows:
                claim.placed[index] = self._match
            least = self._fit * (_CLOSE_SECOND if self._unused else 1)
            if self._fit > _LEAST_FIT and self._alternative_fit <= least and not self._rows:
                return
        if said.loose and not (self._unused and self._alternative_fit > _LOOSE_ALTERNATIVE_FIT):
            return
        worked = Steps()
        if said.kind not in IDENTIFIERS:
            worked = derivation(claim, index, earlier, self._leeway)
        if (
            worked.route
            and alternative
            and self._unused
            and only_replaces(claim, index, alternative)
        ):
            worked = Steps()
        features = self._features(worked, earlier)
        if worked.route or features["echoed"]:
            claim.confirmed.add(index)
        if not self._match:
            claim.inferred.add(index)
        accounted_for = worked.route in (Route.STATED, Route.BOTH) or bool(
            features["derived_total"]
        )
        if self._match:
            yield from self._misplaced(self._match, features, accounted_for)
        elif stale := stale_signal(
            claim, index, self._kind, alternative if self._subject else None
        ):
            yield stale
        elif said.kind in IDENTIFIERS and not features["echoed"]:
            signal = identifier_signal(
                claim, index, self._kind, alternative if self._subject else None
            )
            if signal.caveat and said.kind == "url":
                claim.confirmed.add(index)
            yield signal
        else:
            yield self._missing(features, worked.route, accounted_for)

    @cached_property
    def _subject(self) -> Subject:
        """How sure it is that the alternative is about what the value is."""
        if not (self._alternative and self._unused):
            return Subject.OTHER
        return subject_of(self._claim, self._index, self._index, self._alternative)

    def _features(self, worked: Steps, earlier: Sequence[Value]) -> Features:
        claim, said, alternative, route = self._claim, self._said, self._alternative, worked.route
        is_plain = said.kind == "number" and not said.unit.dimension
        sums, echoed = calls_for_sums(claim), mentions(claim.context.said_before, said)
        if mentions(claim.context.noted, said):
            echoed = echoed or self._subject < Subject.SAME or is_cued(claim)
        if said.kind == "code" and self._subject < Subject.SAME:
            # A file or table that the model passed to a tool is what the result is about.
            echoed = echoed or said.key in claim.context.arguments
        others = [token.value for at, token in enumerate(claim.tokens) if at != self._index]
        features: Features = {
            "anchors": self._here.anchored(alternative) if alternative and self._unused else 0,
            "derived_from_stated": route == Route.STATED,
            "derived_from_both": route == Route.BOTH,
            "derived_from_nearby": route == Route.NEARBY and self._subject < Subject.SAME,
            "derived_total": route in (Route.BOTH, Route.NEARBY) and speaks_of_total(claim),
            "derived_in_two_steps": route == Route.TWO_STEPS,
            "derived_by_luck": worked.luck,
            "derived_unasked": bool(route) and not sums,
            "calls_for_sums": sums,
            "echoed": echoed,
            "echoed_alone": echoed and claim.statement.short,
            "repeated": bool(self._unused) and said in (*others, *earlier),
            "plain": is_plain,
            "small": is_plain and said.amounts[0] <= SMALL_NUMBER,
            "spelled": is_plain and said.spelled,
            "identifier": said.kind in IDENTIFIERS,
            "calendar": self._kind == "date",
            "short": claim.statement.short,
            "loose": said.loose,
            "hedged": bool(self._leeway),
            "likely_subject": self._subject >= Subject.LIKELY,
            "on_records": alternative is not None and alternative.unit.column is not None,
            "alternative_unspoken": self._subject >= Subject.LIKELY and self._is_unspoken(),
            "meets_limit": self._meets_limit(),
            "in_cell": claim.statement.form == "cell",
            "best_alternative_fit": self._alternative_fit * bool(self._unused),
        }
        return (
            features | self._here.contrast(alternative, self._matches) if alternative else features
        )

    def _is_unspoken(self) -> bool:
        """An answer that works from the alternative, or contrasts it, mostly gives it too."""
        alternative = self._alternative
        return alternative is not None and not mentions(
            self._claim.context.spoken, value_at(alternative)
        )

    def _meets_limit(self) -> bool:
        """Whether it may be a case of the alternative's limit, and not a limit itself."""
        before = self._claim.tokens[max(0, self._index - 2) : self._index]
        if not self._alternative or any(t.sides or "within" in t.roles for t in before):
            return False
        return bool(matching.meets_limit(self._said, self._alternative))

    def _misplaced(
        self, match: SourcePlace, features: Features, accounted_for: bool
    ) -> Iterator[Signal]:
        claim, index, here, fit = self._claim, self._index, self._here, self._fit
        is_difference = has_role(claim.tokens[index + 1 : index + 2], "total")
        if accounted_for and (is_difference or not fit):
            return  # It was worked out, and only happens to be in a passage too.
        alternative, lead = self._alternative, self._alternative_fit - fit
        features |= {
            "belongs": bool(self._owners) and not accounted_for,
            "adrift": alternative is not None and here.is_adrift(alternative),
            "margin" if self._unused else "margin_of_used": min(max(lead, 0), MOST_MARGIN),
            "behind": max(-lead, 0),
            "same_unit": alternative is not None and alternative.unit is match.unit,
            "in_best_unit": bool(claim.candidates) and match.unit is claim.candidates[0].unit,
            "other_spelling": all(value_at(m) != self._said for m in self._matches),
            "matches": saturated(len(self._matches), 4),
        }
        if alternative and self._unused:
            features |= {
                "alternative": lead > 0,
                "taken_by_name": here.is_taken(alternative, match)
                and here.names_other(alternative, match),
                "held_margin": here.held(alternative) - here.held(match),
                "superseded": self._is_unspoken() and _supersedes(alternative, match),
                "other_record": lead > 0 and _same_key(alternative, match),
            }
        marks, same_subject = claim.span(index, index), bool(self._subject)
        if self._rows:
            features |= {"other_row": 1, "row_distance": self._rows.distance / _FARTHEST_ROW}
            placed = same_subject and self._rows.distance == 0 and len(self._rows.cells) == 1
            features["own_row"] = placed and self._is_unspoken()
        else:
            placed = bool(features["belongs"]) and self._subject == Subject.SAME
        proof = placed and self._is_as_given(features)
        caveat, kind = CALCULATED if accounted_for else "", self._kind
        if alternative and self._said.kind == "code" and _same_key(alternative, match):
            # An id names its row, so the reason is what that row says instead.
            for at, cell in islice(_differences(claim, match, alternative), 1):
                marks, alternative, kind = claim.span(at, at), cell, "field"
        yield Signal(
            "misplaced_value", features, kind, marks, alternative, proof, caveat, same_subject
        )

    def _named_row(self) -> list[SourcePlace]:
        """The alternative and the other numbers of its row, if the claim names its field and id."""
        alternative = self._alternative
        if not (alternative and alternative.unit.column and self._subject == Subject.SAME):
            return []
        row = list(matching.values_in(alternative.siblings()))
        ids = [value for value in firm_values(self._claim.tokens) if value.kind == "code"]
        if len(ids) != 1 or ids[0] not in map(value_at, row):
            return []
        others = (p for p in row if p.unit is not alternative.unit and value_at(p).kind == "number")
        return [alternative, *others]

    def _is_as_given(self, features: Features) -> bool:
        """Whether the value is put forward as what the source has in the alternative's place."""
        alternative = self._alternative
        if not alternative or features["small"] or features["meets_limit"]:
            return False
        if features["echoed"] and not features.get("false_premise"):
            return False
        is_copy = features["anchors"] > _COPY
        asked_of_match = features["asked_of_match"] > _ASKED
        return not asked_of_match and conflicts(
            self._claim, self._index, alternative, is_copy=is_copy
        )

    def _missing(self, features: Features, route: Route, accounted_for: bool) -> Signal:
        claim, index, said = self._claim, self._index, self._said
        alternative, alternative_fit, echoed = (
            self._alternative,
            self._alternative_fit,
            features["echoed"],
        )
        affirmed = bool(echoed) and alternative is not None and affirms(claim, index, alternative)
        affirmed = affirmed and not mentions(claim.context.applied, said)
        copied = features["anchors"] > _COPY and self._subject == Subject.SAME
        if not self._unused or accounted_for or (echoed and not affirmed):
            # A value that is accounted for may well stand where another one does.
            alternative_fit = features["anchors"] = 0
        scaled = any(matching.is_scaled(said, place) for place in self._alternatives)
        # The hedge may be in words that no table lists.
        rounds = not self._leeway and any(same(said, value_at(p), "about") for p in self._unused)
        rounds = rounds and said.kind == "number" and said.amounts[0] % _ROUND == 0
        features |= {
            "rounds_an_alternative": rounds,
            "alternative_fit": min(alternative_fit, MOST_FIT),
            "false_premise": affirmed and alternative_fit > FAIR_FIT,
            "scaled_field": scaled,
            "like_a_code": is_like_a_code(claim, index),
            "near_miss": not accounted_for and matching.has_near_miss(claim, said),
            "stands_in": self._subject >= Subject.LIKELY
            and features["anchors"] > SOME_ANCHORS
            and self._is_unspoken(),
            "bad_sum": route != Route.STATED and _has_operands(claim, index),
            "weekday": said.kind == "weekday",
            "operands": operands(claim, said) / MOST_OPERANDS,
            "translated": bool(claim.context.foreign),
        }
        if not route and (row := self._named_row()):
            # The other rows make it no likelier to be calculated, or alike by chance.
            features |= {"operands": len(row) / MOST_OPERANDS, "long_passage": 0}
            if has_role(row[0].unit.tokens, "total"):
                features["calls_for_sums"] = len(firm_values(claim.tokens)) > 2
        caveat = ""
        if (is_example(claim, index) and not copied) or follows_example(claim, index):
            caveat = EXAMPLE
        elif (
            route in (Route.STATED, Route.BOTH)
            and features["derived_by_luck"] < _LUCK
            and _gives_a_count(claim)
        ):
            caveat = DERIVED
        elif (
            scaled
            or rounds
            or route
            or (self._subject < Subject.SAME and may_be_calculated(claim, index))
        ):
            caveat = "" if features["false_premise"] else CALCULATED
        if caveat:
            claim.confirmed.add(index)
        proof = not caveat and self._subject == Subject.SAME and self._is_as_given(features)
        marks, same_subject = claim.span(index, index), bool(self._subject)
        return Signal(
            "missing_value", features, self._kind, marks, alternative, proof, caveat, same_subject
        )


def _same_key(a: SourcePlace, b: SourcePlace) -> bool:
    """Whether both are the same column or field, in different rows or records."""
    return bool(a.unit.key) and a.unit.key_terms == b.unit.key_terms and a.unit is not b.unit


def _differences(
    claim: Alignment, named: SourcePlace, other: SourcePlace
) -> Iterator[tuple[int, SourcePlace]]:
    """Each word of the claim that is from the `other` row, with the `named` row's cell for it."""
    own = {cell.unit.column: cell for cell in named.siblings() if cell.unit is not named.unit}
    for theirs in other.unit.siblings:
        if (cell := own.get(theirs.column)) and len(cell.unit.tokens) > cell.unit.key:
            differing = telling(theirs.tokens[theirs.key :]) - cell.unit.terms
            for at, token in enumerate(claim.tokens):
                if token.term in differing:
                    yield at, cell.at(cell.unit.key, len(cell.unit.tokens) - 1)


def _supersedes(alternative: SourcePlace, match: SourcePlace) -> bool:
    """Whether a later call gave the same field anew."""
    ours, theirs = set(alternative.unit.key_terms), set(match.unit.key_terms)
    later = alternative.passage > match.passage and alternative.source.about and match.source.about
    is_single = (
        alternative.unit.column and len(alternative.source.columns[alternative.unit.column]) == 1
    )
    return bool(later and is_single and ours & theirs)


def _gives_a_count(claim: Alignment) -> bool:
    """Whether it has a bare number to multiply by, as in "three tickets"."""
    values = firm_values(claim.tokens)
    return len(values) > 1 and any(v.kind == "number" and not v.unit.name for v in values)


def _has_operands(claim: Alignment, index: int) -> bool:
    """Whether the claim shows its working: a total, with two numbers to make it from."""
    others = firm_values(claim.without(index, index))
    return len(others) > 1 and speaks_of_total(claim)
