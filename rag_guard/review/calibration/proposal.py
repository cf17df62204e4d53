"""Chooses thresholds, and says what they would do.

`block_at` is the lowest value down to which the bound on false blocks holds. `flag_at` is the
lowest that fits both the reviews and `max_false_flag`. Blocking counts as lost if the proposal
would serve more than half of the ungrounded answers that were blocked for their risk.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
from pydantic import Field

from rag_guard._util.display import counted
from rag_guard.review.calibration.labels import (
    BLOCK,
    PASS,
    CalibrationData,
    Levels,
    Mask,
    Pace,
    WeightedAnswers,
)
from rag_guard.review.estimates import CONFIDENCE, Estimate, Floats, WeightSum, share, upper_bound
from rag_guard.settings import Settings
from rag_guard.store.sampling import PART_OF_CAP
from rag_guard.types.assessment import Thresholds
from rag_guard.types.exchange import Model
from rag_guard.types.verdict import Action

FEWEST_GROUNDED = 30
FEWEST_UNGROUNDED = 30
MOST_TAGS = 50
_LONG_WAIT_DAYS = 7

# Fitted risks crowd towards 1, so the steps are finer there.
_GRID: Floats = np.array([*range(10, 9_900, 10), *range(9_900, 10_001)]) / 10_000
_CURVE = (*(step / 20 for step in range(1, 20)), 0.99)


class Goals(Model):
    max_false_block: float = Field(0.01, gt=0, lt=1)
    """The share of grounded answers that may be blocked, at 95% confidence."""
    max_false_flag: float = Field(0.05, gt=0, le=1)
    """About the share of grounded answers that may be flagged or blocked, reviews permitting."""
    reviews_per_day: int = Field(300, ge=1)
    answers_per_day: float | None = Field(None, gt=0)
    """Default: as in the stored traffic."""


class Figures(Model):
    """What some thresholds do. A figure that no label speaks for is `None`."""

    false_blocks: Estimate | None
    """Grounded answers blocked for their risk. The interval is one-sided: from 0 to the bound."""
    false_flags: Estimate | None
    """Grounded answers flagged or blocked."""
    misses: Estimate | None
    """Ungrounded answers that pass."""
    ungrounded_blocked: Estimate | None
    agreement: Estimate | None
    """Answers that pass and are grounded, or do neither."""
    reviews_per_day: Estimate | None
    """Flagged and blocked answers, repeats folded, and the audits of passed ones."""


class CurvePoint(Model):
    """The shares of grounded answers at or above a risk, and of ungrounded ones below it."""

    risk: float
    grounded_above: Estimate | None
    ungrounded_below: Estimate | None


class Replay(Model):
    answers: int
    days: float
    changes: dict[Action, dict[Action, int]]
    """The number of stored answers, by the action that they got and the one they would get."""


class Proposal(Model):
    scorer: str
    model: str | None
    tag: str | None
    flag_at: float | None
    block_at: float | None
    labels: int
    ungrounded_labels: int
    labels_needed: int | None
    """About how many more, where there are too few."""
    blocking_lost: str | None
    """What is lost, if `block_at` would switch blocking off, or most of it."""
    current: Figures
    proposed: Figures | None
    replay: Replay | None
    curve: tuple[CurvePoint, ...]
    notes: tuple[str, ...]
    tags: tuple[Proposal, ...] = ()


def propose(
    evidence: CalibrationData,
    goals: Goals,
    settings: Settings,
    tag: str | None = None,
    *,
    block_within: tuple[float, float] | None = None,
) -> Proposal:
    """Thresholds for one tag, or else for the answers whose tags have none of their own.

    `block_within` limits `block_at`. Its top is taken where the labels are too few for any.
    """
    if tag is not None:
        return _Search(evidence.where(lambda tags: tag in tags), goals, settings).run(tag)
    rest = _without(evidence, _own(evidence, settings))
    return _Search(rest, goals, settings).run(None, block_within)


def propose_by_tag(evidence: CalibrationData, goals: Goals, settings: Settings) -> Proposal:
    """Thresholds for each tag that has enough labels, and for all other answers."""
    seen = Counter(tag for row in evidence.sample.rows for tag in set(row.tags))
    busiest = sorted(seen, key=lambda tag: (-seen[tag], tag))[:MOST_TAGS]
    tags = tuple(propose(evidence, goals, settings, tag) for tag in busiest)
    own = _own(evidence, settings) | {p.tag for p in tags if p.tag and p.block_at is not None}
    rest = _Search(_without(evidence, own), goals, settings).run(None)
    return rest.model_copy(update={"tags": tags})


def _own(evidence: CalibrationData, settings: Settings) -> set[str]:
    """The tags that already have a `block_at` of their own."""
    chosen = {tag: each.block_at for tag, each in settings.tag_thresholds.items()}
    return {
        tag
        for tag, value in chosen.items()
        if (evidence.scorer in value if isinstance(value, dict) else value is not None)
    }


def _without(evidence: CalibrationData, tags: set[str]) -> CalibrationData:
    return evidence.where(tags.isdisjoint) if tags else evidence


def _outlook(needed: float, pace: Pace, settings: Settings) -> str:
    """When `needed` more audits will have been drawn, and how to get there sooner."""
    if needed <= pace.waiting:
        return "That many audits wait in the queue already."
    sample = "label the rows of `rag-guard dataset sample` and give that file"
    # Most audits are of passed answers, so their cap is the one that binds.
    cap = settings.reviews_per_day * settings.audit_share * PART_OF_CAP[Action.PASS]
    setting = "reviews_per_day" if pace.per_day >= cap else "audit_rate"
    sooner = f"raise {setting} (it acts from the next UTC day), or {sample}"
    if setting == "audit_rate" and settings.audit_rate == 1:
        sooner = sample
    if not pace.per_day:
        return f"No audit has been drawn yet. To get labels sooner, {sooner}."
    days = math.ceil((needed - pace.waiting) / pace.per_day)
    outlook = f"At the pace of the audits so far, that takes about {counted(days, 'day')}."
    return outlook + f" To get there sooner, {sooner}." * (days > _LONG_WAIT_DAYS)


class _Search:
    def __init__(self, evidence: CalibrationData, goals: Goals, settings: Settings) -> None:
        self._evidence, self._goals, self._settings = evidence, goals, settings
        self._sample = sample = evidence.sample
        self._labels = int((~sample.unknown).sum())
        self._notes = list(evidence.notes)
        self._heaviest = float(evidence.heaviest_from(np.array([-math.inf]))[0])
        # Without stored traffic, the labelled answers stand in for it.
        self._load: WeightedAnswers = evidence.traffic or sample
        self._per_day: float | None = None
        if goals.answers_per_day:
            self._per_day = goals.answers_per_day * evidence.part
        elif evidence.traffic:
            self._per_day = len(evidence.traffic) / evidence.days

    def run(self, tag: str | None, block_within: tuple[float, float] | None = None) -> Proposal:
        evidence, sample = self._evidence, self._sample
        if tag is not None and not sample and not evidence.traffic:
            self._notes.append("No answer has this tag. Letter case counts.")
        needed = self._labels_needed()
        if needed and evidence.pace and evidence.part:
            self._notes.append(_outlook(needed / evidence.part, evidence.pace, self._settings))
        block_at = self._block_at() if needed == 0 else None
        if block_within:
            block_at = float(np.clip(block_at or 1, *block_within))
        chosen = None if block_at is None else Thresholds(self._flag_at(block_at), block_at)
        proposed = chosen and self._figures(
            partial(WeightedAnswers.levels, thresholds=chosen), block_at
        )
        return Proposal(
            scorer=evidence.scorer,
            model=evidence.model,
            tag=tag,
            flag_at=chosen and chosen.flag_at,
            block_at=block_at,
            labels=self._labels,
            ungrounded_labels=int(sample.bad.sum()),
            labels_needed=needed or None,
            blocking_lost=None if block_at is None else self._blocking_lost(block_at),
            current=self._figures(lambda answers: answers.decided, None),
            proposed=proposed,
            replay=self._replay(chosen) if chosen and evidence.traffic else None,
            curve=tuple(map(self._point, _CURVE)) if self._labels else (),
            notes=tuple(self._notes),
        )

    def _bound(self, blocked: Mask, heaviest: float, growth: float = 1) -> float:
        """On false blocks, given `growth` times the labels. Unlabelled blocks count as false."""
        sample = self._sample
        sides = (blocked & ~sample.bad, ~blocked & sample.good)
        tallies = (WeightSum.of(sample.weight[side]) for side in sides)
        events, others = (WeightSum(total, variance / growth) for total, variance in tallies)
        return upper_bound(events, others, heaviest / growth, 1 - CONFIDENCE)

    def _labels_needed(self) -> int | None:
        """For the bound to hold at the highest threshold. None if no number would do."""
        sample, most = self._sample, self._goals.max_false_block
        grounded = int(sample.good.sum())
        unheard = sample.unknown & (sample.decided == PASS)
        if not grounded or (unheard.any() and not self._evidence.heaviest[PASS]):
            return max(math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - most)), FEWEST_GROUNDED)
        heaviest = float(self._evidence.heaviest_from(_GRID[-1:])[0])

        def enough(more: int) -> bool:
            growth = 1 + more / self._labels
            bound = self._bound(sample.risk >= _GRID[-1], heaviest, growth)
            return bound <= most and grounded * growth >= FEWEST_GROUNDED

        limit = 10_000_000
        if (needed := bisect_left(range(limit), True, key=enough)) < limit:
            return needed
        self._notes.append(
            "Too many answers at the highest risk are grounded, or unlabelled, for any threshold "
            "to keep the bound. Label them, allow more false blocks, or use another scorer."
        )
        return None

    def _block_at(self) -> float:
        """Walk down from the top and stop at the first threshold that fails.

        Testing in a fixed order keeps the confidence, however many thresholds are tried.
        """
        sample, lowest, last = self._sample, float(_GRID[-1]), None
        for risk, heaviest in zip(
            _GRID[::-1], self._evidence.heaviest_from(_GRID[::-1]), strict=True
        ):
            blocked = sample.risk >= risk
            state = (np.count_nonzero(blocked), heaviest)
            if state != last and self._bound(blocked, heaviest) > self._goals.max_false_block:
                break
            lowest, last = float(risk), state
        return self._without_loss(lowest)

    def _blocking_lost(self, block_at: float) -> str | None:
        """Judged by the first of these kinds of answer of which any was blocked for its risk."""
        sample, traffic = self._sample, self._evidence.traffic
        for kind, answers, among in (
            ("ungrounded answer", sample, sample.bad),
            ("stored answer", traffic, traffic.unknown),
            ("labelled answer", sample, ~sample.unknown),
        ):
            blocked = among & (answers.decided == BLOCK) & (answers.floor != BLOCK)
            if not blocked.any():
                continue
            served = blocked & (answers.risk < block_at)
            if answers.weight[served].sum() <= answers.weight[blocked].sum() / 2:
                return None
            off = "most blocking" if served.sum() < blocked.sum() else "blocking"
            return (
                f"block_at = {block_at} switches {off} off: of {counted(int(blocked.sum()), kind)} "
                f"that the risk blocked so far, {served.sum():,} would be served."
            )
        return "block_at = 1.0 switches blocking off." if block_at == 1 else None

    def _flag_at(self, block_at: float) -> float:
        sample, goals = self._sample, self._goals
        good = sample.weight * sample.good
        budget = goals.reviews_per_day * self._evidence.part

        def affordable(risk: float) -> bool:
            if self._per_day is None:
                return True
            queued = self._load.levels(Thresholds(risk, block_at)) != PASS
            doubtful = np.average(queued & self._load.first, weights=self._load.weight)
            return bool(self._per_day * doubtful + self._audits_per_day(budget) <= budget)

        def acceptable(risk: float) -> bool:
            false_flags = good[sample.risk >= risk].sum() / good.sum()
            return bool(false_flags <= goals.max_false_flag) and affordable(risk)

        if self._per_day is None:
            self._notes.append(
                "No traffic of this scorer and model is stored, so flag_at rests on false flags "
                "alone. Give --answers-per-day to fit it to the reviews."
            )
        elif not affordable(block_at):
            self._notes.append(
                "Blocked answers, rules and audits already exceed the reviews a day, "
                "so nothing is flagged for its risk."
            )
        options = _GRID[block_at >= _GRID]
        first = bisect_left(options, True, key=acceptable)
        lowest = float(options[min(first, len(options) - 1)])
        if sample.bad.sum() >= FEWEST_UNGROUNDED:
            return min(self._without_loss(lowest), block_at)
        # The gaps between a few ungrounded answers are chance, and moving into one adds misses.
        self._notes.append(
            f"Fewer than {FEWEST_UNGROUNDED} labels are ungrounded, so little is known of the "
            "misses, and flag_at is as low as the reviews and the false flags allow."
        )
        return lowest

    def _without_loss(self, lowest: float) -> float:
        """Move up into the gap below the next ungrounded answer, which catches as much."""
        sample = self._sample
        next_bad = sample.risk[sample.bad & (sample.risk >= lowest)].min(initial=1)
        last_good = sample.risk[sample.good & (sample.risk < next_bad)].max(initial=lowest)
        within = _GRID[(lowest <= _GRID) & (next_bad >= _GRID)]
        return float(within[np.abs(within - (last_good + next_bad) / 2).argmin()])

    def _audits_per_day(self, budget: float) -> float:
        """Of passed answers. The other audits are in the queue anyway."""
        drawn = (self._per_day or 0) * self._settings.audit_rate
        return min(drawn, budget * self._settings.audit_share * PART_OF_CAP[Action.PASS])

    def _share(self, among: Mask, events: Mask, doubtful: Mask | None = None) -> Estimate | None:
        weight, unknown = self._sample.weight, self._sample.unknown
        yes, no = weight[among & events], weight[among & ~events]
        if doubtful is not None:
            return share(yes, no, self._heaviest, *[WeightSum.of(weight[doubtful])] * 2)
        return share(
            yes, no, self._heaviest, *(WeightSum.of(weight[unknown & m]) for m in (events, ~events))
        )

    def _figures(
        self, levels_of: Callable[[WeightedAnswers], Levels], block_at: float | None
    ) -> Figures:
        sample = self._sample
        levels = levels_of(sample)
        passed = levels == PASS
        if block_at is None:
            blocked = (levels == BLOCK) & (sample.floor != BLOCK)
            heaviest = self._evidence.heaviest[BLOCK] or self._heaviest
        else:
            blocked = sample.risk >= block_at
            heaviest = float(self._evidence.heaviest_from(np.array([block_at]))[0])
        false_blocks = self._share(sample.good, blocked)
        if false_blocks:
            bound = max(self._bound(blocked, heaviest), false_blocks.value)
            false_blocks = Estimate(value=false_blocks.value, low=0, high=bound)
        return Figures(
            false_blocks=false_blocks,
            false_flags=self._share(sample.good, ~passed),
            misses=self._share(sample.bad, passed),
            ungrounded_blocked=self._share(sample.bad, levels == BLOCK),
            agreement=self._share(~sample.unknown, passed == sample.good, sample.unknown),
            reviews_per_day=self._reviews(levels_of(self._load)),
        )

    def _reviews(self, levels: Levels) -> Estimate | None:
        queued = (levels != PASS) & self._load.first
        weight = self._load.weight
        part = share(weight[queued], weight[~queued], weight.max(initial=0))
        if part is None or self._per_day is None:
            return None
        audits = self._audits_per_day(self._goals.reviews_per_day * self._evidence.part)
        return Estimate(**{name: value * self._per_day + audits for name, value in part})

    def _point(self, risk: float) -> CurvePoint:
        above = self._sample.risk >= risk
        return CurvePoint(
            risk=risk,
            grounded_above=self._share(self._sample.good, above),
            ungrounded_below=self._share(self._sample.bad, ~above),
        )

    def _replay(self, thresholds: Thresholds) -> Replay:
        traffic = self._evidence.traffic
        pairs = Counter(
            zip(traffic.decided.tolist(), traffic.levels(thresholds).tolist(), strict=True)
        )
        changes = {
            before: {after: pairs[was, will] for will, after in enumerate(Action)}
            for was, before in enumerate(Action)
        }
        return Replay(answers=len(traffic), days=self._evidence.days, changes=changes)
