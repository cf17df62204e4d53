"""What the audits say about all the traffic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from rag_guard.review import statistics
from rag_guard.review.statistics import Estimate, WeightSum
from rag_guard.store import Store, rollups
from rag_guard.store.audits import Audit, audits_since
from rag_guard.types.exchange import Model
from rag_guard.types.verdict import Action, Served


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
        self.weights = statistics.weights(audits, traffic)
        self.unheard = statistics.unheard(audits, traffic)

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
        rate = statistics.share(
            np.array(kinds[False]), np.array(kinds[True]), heaviest, unknown, unknown
        )
        # Flagged answers alone would give a figure that says nothing of the many that passed.
        if served[Action.PASS] and not passed_heard:
            rate = None
        return UngroundedRate(rate=rate, audits=len(kinds[True] + kinds[False]), waiting=waiting)
