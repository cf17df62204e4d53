"""Which answers are audited, and which are scored in the background.

Each answer has a ticket, a random number fixed by its id. On each day, and for each action, the
audits are the answers whose ticket is below one common chance. When they outnumber the cap, the
chance falls to the highest ticket, and that answer drops out. This is bottom-k sampling: the cap
holds without a forecast of the traffic, and weighting by 1 / chance stays unbiased.
"""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from rag_guard.settings import Settings
from rag_guard.types.verdict import Action

# Doubtful answers are few, and most false blocks are among them, so they are drawn more often.
_BOOST = {Action.PASS: 1, Action.FLAG: 10, Action.BLOCK: 10}
PART_OF_CAP = {Action.PASS: 0.6, Action.FLAG: 0.2, Action.BLOCK: 0.2}
_HEADROOM = 1.25
_UNDECIDED_WEIGHT = 4
_RECENT = 500


class Candidate(NamedTuple):
    """An answer that is audited, unless the day's cap has lowered the chance below its ticket."""

    ticket: float
    rate: float
    """The highest chance for its action."""
    cap: int
    """The most audits a day for its action."""

    @property
    def turn(self) -> float:
        """Its place among the audits, from 0 to 1. Those least likely to drop out come first."""
        return self.ticket / self.rate


def ticket(id: str, purpose: str) -> float:
    """A number in [0, 1): the same for an id in every process, independent between purposes."""
    digest = hashlib.sha256(f"{purpose}/{id}".encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48


class BackgroundSample:
    """Shares a rate out between the passed answers, so that the undecided ones get more of it."""

    def __init__(self) -> None:
        self._recent: deque[bool] = deque(maxlen=_RECENT)

    def chance(self, rate: float, *, undecided: bool) -> float:
        """For the next answer. Over the recent answers, the chances average `rate`."""
        self._recent.append(undecided)
        share = self._recent.count(True) / len(self._recent)
        preferred = min(rate * _UNDECIDED_WEIGHT / (1 + (_UNDECIDED_WEIGHT - 1) * share), 1)
        # Where the undecided ones cannot use up their part, the others get the rest.
        chance = preferred if undecided or share == 1 else (rate - share * preferred) / (1 - share)
        return float(f"{chance:.12g}")


def candidate(id: str, action: Action, settings: Settings) -> Candidate | None:
    rate, number = min(settings.audit_rate * _BOOST[action], 1), ticket(id, "audit")
    if number >= rate:
        return None
    cap = settings.reviews_per_day * settings.audit_share * PART_OF_CAP[action]
    return Candidate(number, rate, max(int(round(cap, 6)), 1))


def opening_chance(candidate: Candidate, chance_before: float | None, drawn_before: int) -> float:
    """A day starts near yesterday's level, so that few reviews go to audits that later drop out."""
    if chance_before is None:
        return candidate.rate
    return min(candidate.rate, chance_before * _HEADROOM * candidate.cap / drawn_before)


def capped_chance(tickets: Sequence[float], chance: float, cap: int) -> float:
    """The chance at which no more than `cap` of `tickets` are drawn."""
    return chance if len(tickets) <= cap else min(chance, sorted(tickets)[cap])
