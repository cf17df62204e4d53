"""Checks a claim against the fields of records that are true, false or null."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.features import Features
from rag_guard.scorers.quick.polarity import is_denied_at
from rag_guard.scorers.quick.signals import Signal, SourcePlace
from rag_guard.scorers.text.tokens import (
    has_denial,
    has_role,
    surroundings,
)

_MOST_FIELDS = 200
_STEEPNESS = 4
_NEAREST_BONUS = 3
"""In choosing a record, the very next words count several times as much as others."""
_NEAR_DENIAL = 4


def flag_signals(claim: Alignment) -> Iterator[Signal]:
    positions = {token.term: index for index, token in enumerate(claim.tokens)}
    found: dict[str, Signal | None] = {}
    for number, source in claim.context.sources.items():
        for term in positions.keys() & source.flags.keys():
            index = positions[term]
            label = claim.statement.label
            denied = is_denied_at(claim.tokens, min(max(index, label), len(claim.tokens) - 1))
            denied = denied or has_denial(claim.lead_in)
            units = [source.units[n] for n in source.flags[term]]
            # Among several records, the one that the nearest words speak of.
            near = surroundings(claim.tokens, index, index)
            near = {
                other: 1 + near.get(other, 0) ** _STEEPNESS * _NEAREST_BONUS
                for other in claim.terms
            }
            unit = max(
                units[:_MOST_FIELDS],
                key=lambda u: (
                    math.fsum(map(near.__getitem__, u.holds(near.keys()))),
                    u.truth != denied,
                ),
            )
            left_open = has_role(claim.lead_in + claim.tokens, "recorded")
            if unit.truth == (not denied) or (unit.blank and denied and left_open):
                found[term] = None
            elif term not in found:
                others = len(source.holding[term]) - len(units)
                features: Features = {
                    "denied": denied,
                    # In a tool's result, null mostly means that there is none.
                    "null_of_a_tool": unit.blank and bool(source.about),
                    "said_elsewhere": bool(others) and not denied,
                    "other_key": any(
                        t.weight == 1 and t.term not in claim.terms for t in unit.tokens
                    ),
                    "says_true": unit.truth is True,
                    "denied_from_afar": denied
                    and not has_denial(
                        claim.tokens[max(0, index - _NEAR_DENIAL) : index + _NEAR_DENIAL]
                    ),
                    "in_evidence": any(place.unit is unit for place in claim.evidence),
                    "rests_on_prose": bool(claim.candidates)
                    and not claim.candidates[0].unit.siblings,
                    "one_of_many": len({u.truth for u in units}) > 1,
                }
                place = SourcePlace(number, source, unit)
                marks, same_subject = claim.span(index, index), not features["other_key"]
                found[term] = Signal(
                    "field", features, "field", marks, place, same_subject=same_subject
                )
    yield from (signal for _, signal in sorted(found.items(), key=lambda item: item[0]) if signal)
