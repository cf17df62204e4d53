"""Runs scorers one after another. Only this module decides which of their findings stand.

The later tier's decision stands. An earlier tier's faults outlast it only where the later one
could not read them: it failed, it left the claim unchecked, a mask hid the claim's words, or
a text tried to sway it. A fault with proof also outlasts "undecided".
Tiers go by what a scorer declares, which `Scorer` lists, and never by its class.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from rag_guard._util import deadline
from rag_guard._util.logs import Warnings, describe
from rag_guard._util.threads import FairSemaphore, Lock, Pool
from rag_guard.privacy.redaction import hides_fault, redacted, unmasked
from rag_guard.scorers.analysis import repeats_evidence, shared_analysis
from rag_guard.scorers.learned.tier import LearnedTier
from rag_guard.scorers.quick import QuickScorer
from rag_guard.settings import Settings
from rag_guard.types.assessment import UNFITTED, Assessment, Claim, ClaimStatus, Grounding, Scorer
from rag_guard.types.exchange import Exchange

# `quick` needs the interpreter all the time. Dozens of threads that share it gain nothing, but
# all miss the deadline together, and starve the thread that commits their records.
_QUICK_AT_ONCE = 2
# The part of the deadline that it needs to start. Or in a long line, each would only run out.
_WORTH_STARTING = 0.1
_UNCHECKED = {"status": ClaimStatus.UNCHECKED, "risk": None, "reason": ""}


class Scored(NamedTuple):
    """The last tier's assessment, with the faults of earlier tiers that still stand."""

    scorer: Scorer
    own: Assessment
    standing: tuple[Scored, ...] = ()
    """Kept apart, since each scorer's risks have thresholds of their own."""

    @property
    def assessment(self) -> Assessment:
        """All of it as one, for the record. The risk is the last tier's alone."""
        if not self.standing:
            return self.own
        claims = list(self.own.claims)
        for earlier in reversed(self.standing):
            for claim in earlier.own.claims:
                same = [each for each in claims if _overlap(each, claim)]
                if not same or (claim.faulty and not any(each.faulty for each in same)):
                    claims = [*(each for each in claims if each not in same), claim]
        merged = Assessment.of(sorted(claims, key=lambda claim: claim.start))
        change: dict[str, object] = {"claims": merged.claims, "grounding": Grounding.UNSUPPORTED}
        # The shares need all claims, so without the last tier's they are not known.
        for share in ("faithfulness", "coverage"):
            unknown = self.own.grounding == Grounding.UNCHECKED or not self.own.claims
            change[share] = None if unknown else getattr(merged, share)
        return self.own.model_copy(update=change)


class Tiers:
    """Scorers in order. Inline, `quick` runs before them, and `settings` say how to mask."""

    def __init__(
        self,
        scorers: Sequence[Scorer],
        *,
        quick: QuickScorer | None = None,
        settings: Settings | None = None,
        learned: LearnedTier | None = None,
    ) -> None:
        self.scorers, self._quick = scorers, quick
        self.last: Scorer = [*filter(None, [quick]), *scorers][-1]
        self._learned = learned
        self._learned_after = learned and [quick, *scorers][len(learned.fitted.tiers) - 1]
        if learned and self._learned_after is self.last:
            self.last = learned
        self.remote = any(map(_is_remote, scorers))
        self.reads_partial_answers = all(
            getattr(each, "reads_partial_answers", not _is_remote(each)) for each in scorers
        )
        self._redact = settings.redact if settings else None
        self._deadline = settings.deadline if settings else 0
        self.semaphore = FairSemaphore(_QUICK_AT_ONCE, stall_seconds=self._deadline / 2)
        self._threads = Pool("scorer", 256)
        self._loaded_in: dict[int, int] = {}
        self._loading = Lock()
        self._warn = Warnings()
        if quick:
            quick.load()
            self.load()

    def load(self) -> None:
        """Do the scorers' slow set-up. It raises if that fails."""
        for scorer in self.scorers:
            self._load(scorer)

    def score(self, exchange: Exchange) -> Scored:
        """Within the current deadline. A tier that fails gives an unchecked assessment."""
        with ExitStack() as stack:
            scored = self._quick and Scored(self._quick, self.score_quickly(exchange, stack))
            for scorer in self.scorers:
                scored = scored and self._revised(exchange, scored)
                if scored and self._stops_before(scorer, exchange, scored):
                    # The earlier tier's risk is on another scale than this one's thresholds.
                    passed_on = {"risk": None, "model": scored.own.model or scored.scorer.name}
                    scored = Scored(scorer, scored.own.model_copy(update=passed_on))
                    continue
                later = self._attempt(scorer, partial(self._run, scorer, exchange, stack))
                standing = self._standing(exchange, scored, scorer, later) if scored else ()
                scored = Scored(scorer, later, tuple(standing))
            assert scored
            return self._revised(exchange, scored)

    def score_quickly(self, exchange: Exchange, stack: ExitStack | None = None) -> Assessment:
        """By `quick` alone. Until `stack` closes, later tiers can use its analysis."""
        quick = self._quick
        assert quick

        def run() -> Assessment:
            # It watches the deadline itself, which saves a hand-over between threads.
            with self.semaphore.turn(deadline.time_left() - _WORTH_STARTING * self._deadline):
                if not (stack and (self.scorers or self._learned)):
                    return quick.score(exchange)
                analysis = quick.analyse(exchange)
            stack.enter_context(shared_analysis(exchange, analysis))
            return analysis.assessment

        return self._attempt(quick, run)

    def needs_only_quick(self, exchange: Exchange, start: int) -> bool:
        """Whether the answer, from `start` on, repeats its evidence, and no tier reads that."""
        may_skip = all(hasattr(scorer, "skips") for scorer in self.scorers)
        return may_skip and repeats_evidence(exchange, self.score_quickly(exchange), start)

    def close(self) -> None:
        self._threads.close()

    def _load(self, scorer: Scorer) -> None:
        """Once in each process, since a model does not survive a fork."""
        with self._loading:
            if self._loaded_in.get(id(scorer)) != os.getpid():
                getattr(scorer, "load", lambda: None)()
                self._loaded_in[id(scorer)] = os.getpid()

    def _run(self, scorer: Scorer, exchange: Exchange, stack: ExitStack) -> Assessment:
        """On a thread, so that a scorer that hangs cannot hold the caller."""
        left = deadline.time_left()
        self._load(scorer)
        stack.enter_context(deadline.within(left))  # Loading does not count.
        return self._threads.run(left, self._score_masked, scorer, exchange)

    def _score_masked(self, scorer: Scorer, exchange: Exchange) -> Assessment:
        masked = redacted(exchange, self._redact if _is_remote(scorer) else None)
        masked = exchange if masked == exchange else masked
        try:
            assessment = scorer.score(masked)
        except (SystemExit, asyncio.CancelledError) as error:
            # On a thread of ours, these mean only that the scorer failed.
            raise RuntimeError("the scorer ended without a result") from error
        if not isinstance(assessment, Assessment):
            raise TypeError("a scorer must return an Assessment")
        return assessment if masked is exchange else unmasked(assessment, masked, exchange)

    def _attempt(self, scorer: Scorer, run: Callable[[], Assessment]) -> Assessment:
        try:
            return run()
        except TimeoutError:
            self._warn(f"Scorer {scorer.name} missed the deadline, so it checked nothing.")
            return Assessment.unchecked("the check missed its deadline", retryable=True)
        except Exception as error:
            self._warn(f"Scorer {scorer.name} failed ({describe(error)}), so it checked nothing.")
            return Assessment.unchecked(f"the scorer raised {type(error).__name__}", retryable=True)

    def _revised(self, exchange: Exchange, scored: Scored) -> Scored:
        """By the learned tier, if its turn has come. Where it cannot, the earlier result stands."""
        if self._learned and scored.scorer is self._learned_after and not scored.standing:
            with self._warn.of_failure("The learned tier"):
                if revised := self._learned.revise(exchange, scored.own):
                    return Scored(self._learned, revised)
        return scored

    def _stops_before(self, scorer: Scorer, exchange: Exchange, earlier: Scored) -> bool:
        """Only inline, only without a fault so far, and only where the scorer declares it safe."""
        sound = earlier.assessment.grounding != Grounding.UNSUPPORTED and not earlier.own.cause
        own = self._learned.for_routing(earlier.own) if self._learned else earlier.own
        return bool(self._quick and sound and self._declares(scorer, "skips", exchange, own))

    def _declares(self, scorer: Scorer, method: str, *args: object, on_error: bool = False) -> bool:
        with self._warn.of_failure(f"{method} of scorer {scorer.name}"):
            return hasattr(scorer, method) and bool(getattr(scorer, method)(*args))
        return on_error

    def _standing(
        self, exchange: Exchange, before: Scored, scorer: Scorer, later: Assessment
    ) -> Iterator[Scored]:
        """What the earlier tiers found, as far as `scorer` could not read it."""
        failed = later.grounding == Grounding.UNCHECKED and not later.coverage
        unread = [claim for claim in later.claims if claim.status == ClaimStatus.UNCHECKED]
        for earlier, found, _ in (*before.standing, before):
            if found.grounding != Grounding.UNSUPPORTED:
                continue
            if failed:
                claims = (c if c.faulty else c.model_copy(update=_UNCHECKED) for c in found.claims)
                yield Scored(earlier, found.model_copy(update={"claims": tuple(claims)}))
                continue
            faults = [claim for claim in found.claims if claim.faulty]
            swayed = self._declares(scorer, "may_be_swayed", exchange, on_error=True)
            hidden = faults if swayed else self._hidden(faults) if _is_remote(scorer) else []
            kept = [
                claim
                for claim in faults
                if claim in hidden
                or any(_overlap(claim, each) for each in unread)
                or (_is_proof(claim, earlier) and _cannot_tell(later, claim))
            ]
            if kept:
                risks = [claim.risk for claim in kept if claim.risk is not None]
                risk = found.risk if kept == faults else max(risks, default=found.risk)
                yield Scored(earlier, Assessment.of(kept, risk=risk))

    def _hidden(self, claims: list[Claim]) -> list[Claim]:
        """Those whose fault is masked, which can make a wrong address equal the right one."""
        if not (claims and (redact := self._redact)):
            return []

        def changed() -> list[Claim]:
            return [claim for claim in claims if hides_fault(claim, redact)]

        try:
            return self._threads.run(deadline.time_left(), changed)
        except Exception:
            return claims


def _is_remote(scorer: Scorer) -> bool:
    return getattr(scorer, "remote", False)


def _is_proof(claim: Claim, scorer: Scorer) -> bool:
    """A mere doubt may turn out undecided on a closer look, but not what its scorer would block."""
    _, block_at = getattr(scorer, "thresholds", UNFITTED)
    return claim.severity == "major" or (claim.risk or 0) >= block_at


def _cannot_tell(assessment: Assessment, claim: Claim) -> bool:
    if not assessment.claims:
        return assessment.grounding == Grounding.UNDECIDED
    return any(each.undecided and _overlap(each, claim) for each in assessment.claims)


def _overlap(first: Claim, second: Claim) -> bool:
    return first.start < second.end and second.start < first.end
