"""What the audits say about all the traffic, with intervals that hold for few or no events."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rag_guard._util.stats import beta_odds
from rag_guard.store import Store, rollups
from rag_guard.store.audits import Audit, audits_since
from rag_guard.types.exchange import Model
from rag_guard.types.verdict import Action, Served

CONFIDENCE = 0.95
TAIL = (1 - CONFIDENCE) / 2

_POOL = 20

Floats = NDArray[np.float64]


class Estimate(Model):
    """A figure and its 95% interval."""

    value: float
    low: float
    high: float


class WeightSum(NamedTuple):
    """The sum of some weights, and the sum of their squares, which estimates its variance."""

    total: float = 0
    variance: float = 0

    @classmethod
    def of(cls, weights: Floats) -> WeightSum:
        return cls(float(weights.sum()), float(weights @ weights))

    def plus(self, weight: float, variance: float) -> WeightSum:
        return WeightSum(self.total + weight, self.variance + variance)


NOTHING = WeightSum()


def weights(audits: Sequence[Audit], traffic: Mapping[str, float]) -> Floats:
    """How many answers each audit stands for. `traffic` counts the answers by action.

    That is 1 / chance, raised so that the audits whose turn has come stand in for the others of
    the same action and days, and scaled to the traffic. Days are pooled until 20 have had their
    turn, since a few heavy weights would make every interval wide.
    """
    days: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, audit in enumerate(audits):
        days[audit.action][audit.day].append(index)
    drawn = np.array([1 / audit.chance for audit in audits])
    reached = np.array([audit.reached for audit in audits], dtype=bool)
    result = np.zeros(len(audits))
    for action, by_day in days.items():
        pools: list[list[int]] = [[]]
        for day in sorted(by_day):
            if reached[pools[-1]].sum() >= _POOL:
                pools.append([])
            pools[-1] += by_day[day]
        if len(pools) > 1 and reached[pools[-1]].sum() < _POOL:
            pools[-2:] = [pools[-2] + pools[-1]]
        scale = traffic.get(action, 0) / sum(drawn[pool].sum() for pool in pools)
        for pool in pools:
            if (seen := drawn[pool] * reached[pool]).any():
                result[pool] = seen * (scale * drawn[pool].sum() / seen.sum())
    return result


def unheard(audits: Sequence[Audit], traffic: Mapping[str, float]) -> dict[str, float]:
    """The traffic of the actions of which no audit has had its turn."""
    heard = Counter(audit.action for audit in audits if audit.reached)
    return {action: count for action, count in traffic.items() if count and not heard[action]}


def upper_bound(events: WeightSum, others: WeightSum, heaviest: float, tail: float = TAIL) -> float:
    """A bound on events / (events + others) that is too low with a chance of at most `tail`.

    Each total is treated as gamma-distributed, after one more event of the `heaviest` weight is
    added for what the sample may have missed. With equal weights this is Clopper-Pearson's bound.
    """
    events = events.plus(heaviest, heaviest**2)
    if not events.total or not others.total:
        return float(not others.total)
    # A total that is known without error is a gamma of very high shape.
    shapes = [t.total**2 / max(t.variance, t.total**2 * 1e-9) for t in (events, others)]
    part = beta_odds(shapes[0], shapes[1], tail) * events.total / shapes[0]
    return part / (part + others.total / shapes[1])


def share(
    events: Floats,
    others: Floats,
    heaviest: float,
    maybe_events: WeightSum = NOTHING,
    maybe_others: WeightSum = NOTHING,
) -> Estimate | None:
    """The share of events, given the weights of both kinds. None for an empty sample.

    WeightedAnswers without a label count only against the end of the interval that they could move.
    """
    yes, no = WeightSum.of(events), WeightSum.of(others)
    if not yes.total + no.total:
        return None
    value = yes.total / (yes.total + no.total)
    low = 1 - upper_bound(no.plus(*maybe_others), yes, heaviest)
    high = upper_bound(yes.plus(*maybe_events), no, heaviest)
    return Estimate(value=value, low=min(low, value), high=max(high, value))


class UngroundedRate(Model):
    """The share of ungrounded answers among those that were served as generated."""

    rate: Estimate | None
    """None until an audit has been reviewed: of a passed answer, if any passed."""
    audits: int
    """The reviewed audits that it rests on."""
    waiting: int
    """Audits that were drawn, but do not count yet."""


class AuditSample:
    """The audits of some days, and the traffic that they were drawn from, by action."""

    def __init__(self, audits: Sequence[Audit], traffic: Mapping[str, float]) -> None:
        self.audits, self.traffic = audits, traffic
        self.weights = weights(audits, traffic)
        self.unheard = unheard(audits, traffic)

    @classmethod
    def load(cls, store: Store, since_day: int) -> AuditSample:
        """The rollups must be up to date."""
        with store.read() as connection:
            drawn = audits_since(connection, store.guard, since_day)
            sums = rollups.total(connection, store.guard, since_day)
        return cls(drawn, {action.value: sums[action] for action in Action})

    @cached_property
    def heaviest(self) -> dict[str, float]:
        """By action, the most answers that one audit stands for."""
        found = dict.fromkeys(self.traffic, 0.0)
        for audit, weight in zip(self.audits, self.weights.tolist(), strict=True):
            found[audit.action] = max(found[audit.action], weight)
        return found

    @cached_property
    def _served(self) -> dict[str | None, list[tuple[Audit, float]]]:
        """The audits of answers served as generated, with their weights: by tag, and all."""
        found = defaultdict(list)
        for pair in zip(self.audits, self.weights.tolist(), strict=True):
            if pair[0].served == Served.ORIGINAL:
                for tag in {None, *pair[0].tags}:
                    found[tag].append(pair)
        return found

    def ungrounded_served(
        self, sums: Mapping[str, float], tag: str | None = None
    ) -> UngroundedRate:
        """`sums` are the rollups of the same days, for `tag` or for all answers."""
        kinds: dict[bool | None, list[float]] = {True: [], False: [], None: []}
        waiting, passed_heard = 0, False
        for audit, weight in self._served[tag]:
            waiting += not audit.reached or audit.grounded is None
            if audit.reached:
                kinds[audit.grounded].append(weight)
                passed_heard = passed_heard or (
                    audit.grounded is not None and audit.action == Action.PASS
                )
        # Blocked answers are served too, in observe mode or under a callback.
        served = {action.value: sums[action] for action in (Action.PASS, Action.FLAG)}
        served[Action.BLOCK] = max(sums["served_original"] - sum(served.values()), 0)
        unknown = WeightSum.of(np.array(kinds[None])).plus(sum(served[a] for a in self.unheard), 0)
        heaviest = max((self.heaviest[a] for a, count in served.items() if count), default=0)
        rate = share(np.array(kinds[False]), np.array(kinds[True]), heaviest, unknown, unknown)
        # Flagged answers alone would give a figure that says nothing of the many that passed.
        if served[Action.PASS] and not passed_heard:
            rate = None
        return UngroundedRate(rate=rate, audits=len(kinds[True] + kinds[False]), waiting=waiting)
