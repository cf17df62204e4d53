"""Checks the values of a claim: numbers, dates, times, contacts and identifiers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from rag_guard.scorers.quick.alignment import Alignment, Slot, value_at
from rag_guard.scorers.quick.arithmetic import is_rate_times, is_same_rate, period_of, steps
from rag_guard.scorers.quick.doubts import Doubt, Place
from rag_guard.text.lexicon import PERIODS
from rag_guard.text.tokens import Token, hedge
from rag_guard.text.values import IDENTIFIERS, Unit, Value, comparable, same

_MOST_MATCHES = 12
_OPERANDS = 6
_MOST_PARTS = 15
_MONTHS_IN_A_YEAR = Value("number", (12,), Unit("month", "duration", 2_629_800))
_MONTH, _YEAR = PERIODS.index("month"), PERIODS.index("year")
_SIBLINGS = 12
_GLUED = re.compile(r"([\d.]+)([a-z]{1,4})")
_KINDS = {"weekday": "date", "time": "date", "code": "identifier"} | dict.fromkeys(
    ("url", "email", "phone"), "contact"
)


def value_doubts(claim: Alignment, earlier: Sequence[Value]) -> Iterator[Doubt]:
    """`earlier` holds the values of the claims just before, which a total may add up."""
    rates = None
    for index, token in enumerate(claim.tokens):
        said = token.value
        if said is None:
            continue
        is_rate = period_of(claim.tokens, index) is not None
        if said.unit.name == "count" and is_rate:
            said = said._replace(loose=False)  # "Twice a day" is no figure of speech.
        if said.loose and not said.unit.dimension:
            continue
        leeway = hedge(claim.tokens, index)
        rates = _rates_near(claim) if rates is None else rates
        if _is_converted_rate(claim, index, leeway, rates):
            claim.confirmed.add(index)
            continue
        if claim.is_copied(index, index) and any(
            t.value == said for t in claim.candidates[0].unit.tokens
        ):
            claim.confirmed.add(index)
            continue
        matches = _matches(claim, said, leeway)
        if matches or _is_spelled_out(claim, token):
            claim.confirmed.add(index)
        elif _is_spaced_otherwise(claim, index):
            claim.confirmed.update((index,) if said.kind == "code" else (index, index + 1))
        if (index in claim.confirmed and not matches) or _counts_parts(claim.tokens, index):
            continue
        if said.loose and (
            matches
            or any(t.value for t in claim.tokens[max(0, index - 3) : index])
            or any(t.value and t.start <= token.end for t in claim.tokens[index + 1 : index + 2])
        ):
            continue
        slot = Slot(claim, index, index)
        fit, match = slot.best(matches)
        around = _values_in(_with_rows(claim.candidates))
        rivals = [place for place in around if _is_rival(said, place, leeway)]
        unused = [place for place in rivals if not _mentions(claim.tokens, value_at(place))]
        unused = [place for place in unused if comparable(said, value_at(place))] or unused
        rival_fit, rival = slot.best(unused or rivals)
        owners = [place for place in unused if matches and slot.belongs(place, matches)]
        if owners:
            rival_fit, rival = slot.best(owners)
        if match and (not rival or rival_fit <= fit) and fit > 0.15:
            continue
        if said.loose and not (unused and rival_fit > 0.25):
            continue
        echoed = _mentions(claim.setting.said_before, said)
        derived = 0 if said.kind in IDENTIFIERS else _derivation(claim, index, earlier, leeway)
        if derived and rival and unused and _only_replaces(claim, index, rival):
            derived = 0
        if derived or echoed:
            claim.confirmed.add(index)
        anchors = sum(slot.anchors(rival)) if rival and unused else 0
        is_plain = said.kind == "number" and not said.unit.dimension
        features: dict[str, float] = {
            "anchors": anchors / 6,
            "coverage": claim.coverage,
            "derived_from_stated": derived == 1,
            "derived_from_both": derived == 2,
            "derived_from_nearby": derived == 3,
            "derived_total": derived in (2, 3) and _speaks_of_total(claim),
            "derived_in_two_steps": derived == 4,
            "echoed": echoed,
            "plain": is_plain,
            "small": is_plain and said.amounts[0] <= 10,
            "spelled": is_plain and said.spelled,
            "identifier": said.kind in IDENTIFIERS,
            "short": claim.statement.short,
            "length": claim.length,
            "loose": said.loose,
        }
        kind, marks = _KINDS.get(said.kind, said.kind), claim.span(index, index)
        accounted_for = derived in (1, 2) or features["derived_total"]
        if match:
            features |= {
                "belongs": bool(owners) and not accounted_for,
                "adrift": rival is not None and slot.is_adrift(rival),
                "margin": min(max(rival_fit - fit, 0), 0.5) * bool(unused),
                "margin_of_used": min(max(rival_fit - fit, 0), 0.5) * (not unused),
                "rival": bool(unused) and rival_fit > fit,
                "fit": fit,
                "taken_by_name": bool(
                    rival
                    and unused
                    and slot.is_taken(rival, match)
                    and slot.names_other(rival, match)
                ),
                "taken": bool(rival and unused and slot.is_taken(rival, match)),
                "preferred": slot.preference(rival, match) if rival and unused else 0,
                "held_margin": slot.held(rival) - slot.held(match) if rival and unused else 0,
                "other_record": bool(
                    unused and rival and rival_fit > fit and _same_key(rival, match)
                ),
                "same_unit": rival is not None and rival.unit is match.unit,
                "in_best_unit": bool(claim.candidates) and match.unit is claim.candidates[0].unit,
            }
            is_difference = any("total" in t.roles for t in claim.tokens[index + 1 : index + 2])
            if accounted_for and (is_difference or not fit):
                continue  # It was worked out, and only happens to be in a passage too.
            rival = rival if rival_fit > fit else None
            yield Doubt("misplaced_value", features, kind, marks, rival)
            continue
        affirmed = echoed and rival is not None and _affirms(claim, index, rival)
        if not unused or accounted_for or (echoed and not affirmed):
            # A value that is accounted for may well stand where another one does.
            rival_fit = features["anchors"] = 0
        features |= {
            "rival_fit": min(rival_fit, 0.7),
            "false_premise": affirmed and rival_fit > 0.3,
            "other_unit": any(_differs_in_unit(said, value_at(place)) for place in rivals),
            "bad_sum": derived != 1 and _has_operands(claim, index),
            "hedged": bool(leeway),
            "weekday": said.kind == "weekday",
            "contact": kind == "contact",
            "code_block": claim.statement.form == "code",
            "translated": bool(claim.setting.foreign),
        }
        tight = rival_fit >= 0.35 and (anchors >= 2 or claim.statement.short)
        plainly = not (
            derived or echoed or leeway or is_plain or said.loose or said.kind == "weekday"
        )
        certain = tight and plainly and sum(claim.uncovered.values()) <= 2
        rival = rival if rival_fit > 0.15 else None
        yield Doubt("missing_value", features, kind, marks, rival, certain)


def _rates_near(claim: Alignment) -> list[tuple[Value, int]]:
    """The rates of the likeliest units, with their periods."""
    return [
        (value_at(place), period)
        for place in _values_in(claim.candidates[:3])
        if (period := period_of(place.unit.tokens, place.first)) is not None
    ]


def _is_converted_rate(
    claim: Alignment, index: int, leeway: str, rates: Sequence[tuple[Value, int]]
) -> bool:
    """Whether the value is one of `rates`, for another period or length of time."""
    said, ours = claim.tokens[index].value, period_of(claim.tokens, index)
    assert said is not None
    if ours is None:
        if not rates:
            return False
        times = [t.value for t in (*claim.tokens, *claim.setting.question) if t.value]
        return any(is_rate_times(said, time, *rate, leeway) for rate in rates for time in times)
    # Where the passage has its own price for a year, twelve months are not that.
    if any(period == ours and given.unit == said.unit for given, period in rates):
        return False
    own = [
        (token.value, period)
        for at, token in enumerate(claim.tokens)
        if token.value and (period := period_of(claim.tokens, at)) is not None
    ]
    return any(is_same_rate(said, ours, given, period, leeway) for given, period in (*rates, *own))


def _only_replaces(claim: Alignment, index: int, rival: Place) -> bool:
    """Whether nothing calls for arithmetic: the value just stands where the rival does."""
    asking = claim.setting.question
    # Two things or a comparison in the question call for it; "how old" does not.
    if _speaks_of_total(claim) or any(token.value or token.sides for token in asking[2:]):
        return False
    rest = {token.term for i, token in enumerate(claim.tokens) if token.weight > 0.5 and i != index}
    least = 0.75 if rest else 0.5
    rest = rest or {token.term for token in asking if token.weight > 0.5}
    is_rate = period_of(claim.tokens, index) != period_of(rival.unit.tokens, rival.first)
    return bool(rest) and not is_rate and len(rival.unit.holds(rest)) >= least * len(rest)


def _affirms(claim: Alignment, index: int, rival: Place) -> bool:
    """Whether an echoed value is put forward in the rival's place, and not as the user's case."""
    token, given = claim.tokens[index], value_at(rival)
    clause = [other for other in claim.tokens if other.clause == token.clause]
    if any(t.denies or not t.roles.isdisjoint(("conditions", "breaks")) for t in clause):
        return False
    said, tokens = token.value, rival.unit.tokens
    if said and said.kind == given.kind == "number":
        excess = said.amounts[0] * said.unit.size - given.amounts[0] * given.unit.size
        for limit in tokens[max(0, rival.first - 2) : rival.first + 2]:
            if limit.term == "bound0/0":
                return excess < 0
            if limit.term == "bound0/1" or "within" in limit.roles:
                return excess > 0
    words = {t.term for t in clause if t.weight > 0.5 and not t.value}
    return 2 * len(rival.unit.holds(words)) > len(words)


def _same_key(a: Place, b: Place) -> bool:
    """Whether both are the same column or field, in different rows or records."""
    keys = [[token.term for token in unit.tokens[: unit.key]] for unit in (a.unit, b.unit)]
    return bool(keys[0]) and keys[0] == keys[1] and a.unit is not b.unit


def _counts_parts(tokens: Sequence[Token], index: int) -> bool:
    """Whether a number is about the answer itself, as in "repeat steps 2 and 3"."""
    value = tokens[index].value
    if value is None or value.kind != "number" or value.unit.name:
        return False
    before = tokens[max(0, index - 3) : index]
    while before and (before[-1].value or not before[-1].weight):
        before = before[:-1]
    beside = [*before[-1:], *(token for token in tokens[index + 1 : index + 3] if token.weight < 1)]
    return value.amounts[0] <= _MOST_PARTS and any("parts" in token.roles for token in beside)


def _has_operands(claim: Alignment, index: int) -> bool:
    """Whether the claim shows its working: a total, with two numbers to make it from."""
    others = [t for i, t in enumerate(claim.tokens) if i != index and t.value and not t.value.loose]
    return len(others) > 1 and _speaks_of_total(claim)


def _speaks_of_total(claim: Alignment) -> bool:
    return any("total" in token.roles for token in (*claim.tokens, *claim.setting.question))


def _matches(claim: Alignment, said: Value, leeway: str) -> list[Place]:
    """Where the passages give `said`: among the likeliest units, and elsewhere."""
    found = [place for place in _values_in(claim.candidates) if _bears_out(said, place, leeway)]
    if said.loose:
        return found
    units = {place.unit for place in claim.candidates}
    for number, source in (claim.setting.sources | claim.setting.foreign).items():
        limit = len(found) + _MOST_MATCHES
        for value, occurrences in source.values.items():
            if len(found) < limit and _may_match(said, value) and same(said, value, leeway):
                found += [
                    Place(number, source, source.units[unit], index, index)
                    for unit, index in occurrences[:_MOST_MATCHES]
                    if source.units[unit] not in units
                ]
    return found


def _may_match(said: Value, given: Value) -> bool:
    return said.kind == given.kind or "number" in (said.kind, given.kind)


def _bears_out(said: Value, place: Place, leeway: str) -> bool:
    given = value_at(place)
    if given.kind == "time" and len(given.amounts) > 1:
        # In "9:00 to 17:00" the first time is not nine in the evening.
        early, late = min(given.amounts), max(given.amounts)
        after = (token.value for token in place.unit.tokens[place.first + 1 : place.first + 3])
        ends = (v.amounts for v in after if v and v.kind == "time" and len(v.amounts) == 1)
        if any(early < end < late for (end,) in ends):
            given = given._replace(amounts=(early,))
    return same(said, given, leeway)


def _values_in(places: Sequence[Place]) -> Iterator[Place]:
    for passage, source, unit, _, _ in places:
        for index in unit.values:
            yield Place(passage, source, unit, index, index)


def _with_rows(places: Sequence[Place]) -> list[Place]:
    """With the rest of the first ones' rows: a claim may call a column by another name."""
    row = [p._replace(unit=unit) for p in places[:3] for unit in p.unit.siblings[:_SIBLINGS]]
    return list(dict.fromkeys([*places, *row]))


def _is_rival(said: Value, place: Place, leeway: str) -> bool:
    given = value_at(place)
    is_slight = given.loose and not given.unit.dimension and max(given.amounts, default=0) <= 2
    if is_slight and period_of(place.unit.tokens, place.first) is None:
        return False
    alike = comparable(said, given) or _differs_in_unit(said, given)
    is_bare_field = place.unit.key and given.kind == said.kind and not given.unit.name
    return bool(alike or is_bare_field) and not same(said, given, leeway)


def _differs_in_unit(said: Value, given: Value) -> bool:
    both = said.unit.name and given.unit.name
    return bool(both) and said.amounts[0] == given.amounts[0] and said.unit != given.unit


def _mentions(tokens: Sequence[Token], value: Value) -> bool:
    return any(token.value and same(token.value, value) for token in tokens)


def _is_spelled_out(claim: Alignment, token: Token) -> bool:
    """Whether the passages give a piece of code, or a run of days, part by part."""
    if token.value is None or token.value.kind not in ("code", "weekday"):
        return False
    sources = (claim.setting.sources | claim.setting.foreign).values()
    if token.value.kind == "weekday":
        days = (v.amounts for source in sources for v in source.values if v.kind == "weekday")
        return set(token.value.amounts) <= {day for run in days if len(run) < 3 for day in run}
    parts = token.value.parts
    return any(source.spells(token.value.key) for source in sources) or (
        len(parts) > 1 and all(any(s.spells(part) for s in sources) for part in parts)
    )


def _is_spaced_otherwise(claim: Alignment, index: int) -> bool:
    """Whether the passages have "5 MP" for "5MP", or the reverse: a unit that no table lists."""
    said, sources = claim.tokens[index].value, claim.setting.sources.values()
    assert said is not None
    if said.kind == "code" and (glued := _GLUED.fullmatch(said.key)):
        return any(source.spells(" ".join(glued.groups())) for source in sources)
    if said.kind != "number" or said.unit.name or index + 1 == len(claim.tokens):
        return False
    term = claim.tokens[index].term + claim.tokens[index + 1].term
    return any(term in source.holding for source in sources)


def _is_yearly(token: Token) -> bool:
    unit = token.value.unit.name if token.value else ""
    return unit == "year" or ("period", _YEAR) in token.sides


def _derivation(claim: Alignment, index: int, earlier: Sequence[Value], leeway: str) -> int:
    said = claim.tokens[index].value
    assert said is not None
    related = claim.setting.on_topic or claim.coverage >= 0.25
    tokens = [*claim.tokens[:index], *claim.tokens[index + 1 :], *claim.setting.question]
    stated = [token.value for token in tokens if token.value and token.value.amounts != (1,)]
    is_monthly = period_of(claim.tokens, index) == _MONTH
    if said.unit.dimension != "duration" and (is_monthly or any(map(_is_yearly, tokens))):
        stated.append(_MONTHS_IN_A_YEAR)
    places = _with_rows(claim.candidates[:4]) if is_monthly else claim.candidates[:4]
    nearby = [value_at(place) for place in _values_in(places) if related]
    if nearby and _speaks_of_total(claim):
        # A total may draw on a sentence that shares no word with it.
        nearby += islice(claim.candidates[0].source.values, 2 * _OPERANDS)
    nearby = [value for value in dict.fromkeys(nearby) if value.amounts != (1,)][:_OPERANDS]
    stated = [value for value in dict.fromkeys([*stated, *earlier]) if value != said]
    return steps(said, stated[:_OPERANDS], nearby, leeway)
