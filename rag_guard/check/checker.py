"""The inline check: rules, then the scorer under its deadline, then the policy."""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import Callable, Sequence
from functools import lru_cache

from rag_guard._util import deadline
from rag_guard._util.logs import Warnings, describe
from rag_guard._util.threads import Pool, Turnstile
from rag_guard.check import rules
from rag_guard.check.policy import Policy, action_of_rule, strictest
from rag_guard.check.request import MAX_ANSWER, Request
from rag_guard.privacy.redaction import realigned, redacted
from rag_guard.scorers.quick import QuickScorer
from rag_guard.settings import Settings
from rag_guard.types.assessment import Assessment, Claim, ClaimStatus, Finding, Grounding, Scorer
from rag_guard.types.exchange import Exchange
from rag_guard.types.record import Decision, Stage
from rag_guard.types.verdict import Action

# The part of the deadline kept for `quick`, should a slower scorer use up the rest.
_RESERVE = 0.05
# The part that a check needs to start with. Or in a long line, each would begin only to run out.
_WORTH_STARTING = 0.1

_Merged = tuple[Assessment, Action | None]
"""With the action, where `quick` had a part in it: its risks are on another scale."""


class Checker:
    """Decides on one answer. It raises nothing, stores nothing and serves nothing."""

    def __init__(self, settings: Settings, inline: Scorer, background: Scorer | None) -> None:
        self.scorer = inline
        self.remote: bool = getattr(inline, "remote", False)
        self._settings = settings
        # Not a subclass, which may neither watch the deadline nor keep the texts here.
        self._quick = inline if type(inline) is QuickScorer else QuickScorer()
        self.waits = inline is not self._quick
        """Whether the scorer runs on a thread of its own, while the check only waits."""
        self.policy = Policy(settings, [s for s in (inline, self._quick, background) if s])
        self._threads = Pool("scorer", 256)
        # `quick` needs the interpreter all the time. Dozens of threads that share it gain nothing,
        # but all miss the deadline together, and starve the thread that commits their records.
        self.turnstile = Turnstile(math.inf if self.waits else 4, settings.deadline / 2)
        self._warn = Warnings()
        self._load = loader(inline)
        self._load()
        if self.waits:
            self._quick.load()  # Cold, it would miss its part of the deadline.

    def close(self) -> None:
        self._threads.close()

    def decide(self, request: Request, stage: Stage = Stage.INLINE, waited: float = 0) -> Decision:
        """Decide on a whole answer. `waited` is the part of the deadline that is used up."""
        if request.options.get("refused") and stage == Stage.INLINE:
            return self.policy.decide(Assessment(grounding=Grounding.ABSTAINED), self.scorer, stage)
        # Passages past the limits are no reason to serve an empty or malformed answer.
        whole = not request.options.get("unchecked") and len(request.answer) <= MAX_ANSWER
        if whole and rules.is_empty(request.exchange.answer):
            empty = Assessment(grounding=Grounding.NO_CLAIMS, findings=(rules.EMPTY,))
            return self.policy.decide(empty, self.scorer, stage)
        assessment, ends_at = self._assess(request, self._settings.deadline - waited)
        decision = self._decision(request, stage, assessment, ends_at)
        with deadline.until(ends_at or math.inf):
            found = self._findings(request, decision.grounding) if whole else ()
        if not found:
            return decision
        action = strictest([decision.action, *map(action_of_rule, found)])
        findings = (*found, *decision.findings)
        return decision.model_copy(update={"findings": findings, "action": action})

    def decide_part(self, request: Request, stage: Stage = Stage.INLINE) -> Decision:
        """Decide on the claims alone: the rules do not apply to a part of an answer."""
        return self._decision(request, stage, *self._assess(request, self._settings.deadline))

    def _decision(
        self, request: Request, stage: Stage, assessment: Assessment, ends_at: float | None
    ) -> Decision:
        failed = assessment.grounding == Grounding.UNCHECKED and assessment.risk is None
        action = None
        if failed and ends_at and self.waits:
            assessment, action = self._with_quick_faults(assessment, request, ends_at)
        elif ends_at and self.remote and self._settings.redact:
            assessment, action = self._with_hidden_faults(assessment, request, ends_at)
        decision = self.policy.decide(assessment, self.scorer, stage, request.details["tags"])
        return decision if action is None else decision.model_copy(update={"action": action})

    def _assess(self, request: Request, seconds: float) -> tuple[Assessment, float | None]:
        """The assessment and, if the inline scorer was tried, when its deadline falls."""
        if request.refusal:
            return Assessment.unchecked(request.refusal), None
        if len(request.answer) > MAX_ANSWER:
            cause = f"the answer is longer than {MAX_ANSWER:,} characters"
            return Assessment.unchecked(cause), None
        if not request.captured:
            read = self._run(self._quick, request.exchange, time.monotonic() + seconds)
            if read.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS):
                return Assessment(grounding=read.grounding), None
            return Assessment.unchecked("the context was not captured"), None
        try:
            self._load()
        except Exception as error:
            return self._failure(self.scorer, error), time.monotonic() + seconds
        ends_at = time.monotonic() + seconds
        reserve = self._settings.deadline * _RESERVE if self.waits else 0
        return self._run(self.scorer, request.exchange, ends_at - reserve), ends_at

    def _run(self, scorer: Scorer, exchange: Exchange, ends_at: float) -> Assessment:
        try:
            with deadline.until(ends_at):
                left = deadline.time_left()
                if scorer is not self._quick:
                    return self._threads.run(left, self._assess_masked, scorer, exchange)
                # `quick` watches the deadline itself, which saves a hand-over between threads.
                with self.turnstile.turn(left - _WORTH_STARTING * self._settings.deadline):
                    return scorer.score(exchange)
        except Exception as error:
            return self._failure(scorer, error)

    def _assess_masked(self, scorer: Scorer, exchange: Exchange) -> Assessment:
        masked = redacted(exchange, self._settings.redact if self.remote else None)
        assessment = assess(scorer, masked)
        return assessment if masked == exchange else realigned(assessment, masked, exchange)

    def _failure(self, scorer: Scorer, error: Exception) -> Assessment:
        if isinstance(error, TimeoutError):
            self._warn(f"Scorer {scorer.name} missed the deadline; answers are unchecked.")
            return Assessment.unchecked("the check missed its deadline", retryable=True)
        self._warn(f"Scorer {scorer.name} failed ({describe(error)}); answers are unchecked.")
        return Assessment.unchecked(f"the scorer raised {type(error).__name__}", retryable=True)

    def _with_quick_faults(self, failed: Assessment, request: Request, ends_at: float) -> _Merged:
        """A deeper scorer that fails must not let through what `quick` would have stopped."""
        quick = self._run(self._quick, request.exchange, ends_at)
        if quick.grounding != Grounding.UNSUPPORTED:
            return failed, None
        unchecked = {"status": ClaimStatus.UNCHECKED, "risk": None, "reason": ""}
        claims = tuple(c if c.faulty else c.model_copy(update=unchecked) for c in quick.claims)
        faults, tags = quick.model_copy(update={"claims": claims}), request.details["tags"]
        actions = (
            self.policy.action(failed, self.scorer, tags),
            self.policy.action(faults, self._quick, tags),
        )
        return _with_claims(failed, claims), strictest(actions)

    def _with_hidden_faults(self, judged: Assessment, request: Request, ends_at: float) -> _Merged:
        """A mask can make a wrong address equal the right one, so `quick` reads the original."""
        quick = self._run(self._quick, request.exchange, ends_at)
        # Of the other claims, the remote scorer saw all that `quick` sees.
        hidden = {c.start: c for c in self._masked([c for c in quick.claims if c.faulty], ends_at)}
        if not hidden:
            return judged, None
        risk, tags = max(claim.risk or 0 for claim in hidden.values()), request.details["tags"]
        doubt = Assessment(grounding=Grounding.UNSUPPORTED, risk=risk)
        own = self.policy.action(judged, self.scorer, tags)
        action = strictest([own, self.policy.action(doubt, self._quick, tags)])
        if action == own and not any(c.undecided and c.start in hidden for c in judged.claims):
            return judged, None
        claims = sorted(({c.start: c for c in judged.claims} | hidden).items())
        return _with_claims(judged, [claim for _, claim in claims]), action

    def _masked(self, claims: list[Claim], ends_at: float) -> list[Claim]:
        """Those that the mask changes; all of them if it fails or is late."""

        def changed() -> list[Claim]:
            return [c for c in claims if redacted(c, self._settings.redact).text != c.text]

        try:
            return self._threads.run(ends_at - time.monotonic(), changed) if claims else []
        except Exception:
            return claims

    def _findings(self, request: Request, grounding: Grounding) -> tuple[Finding, ...]:
        found: list[Finding] = []
        try:
            for finding in rules.findings(request, grounding, self._settings):
                found.append(finding)
        except Exception as error:
            self._warn(f"A rule failed and was skipped ({describe(error)}).")
        return tuple(found)


def _with_claims(assessment: Assessment, claims: Sequence[Claim]) -> Assessment:
    """With the faults that `quick` added. Shares need all claims, and so the scorer's own."""
    merged = Assessment.of(claims)
    shares = ("faithfulness", "coverage") if assessment.claims else ()
    change = dict.fromkeys(("faithfulness", "coverage"))
    change |= {name: getattr(merged, name) for name in ("claims", "grounding", *shares)}
    return assessment.model_copy(update=change)


def loader(scorer: Scorer) -> Callable[[], object]:
    """Does the scorer's slow set-up once in each process, since a model does not survive a fork."""
    load_in = lru_cache(1)(lambda _: getattr(scorer, "load", lambda: None)())
    return lambda: load_in(os.getpid())


def assess(scorer: Scorer, exchange: Exchange) -> Assessment:
    """Call a scorer that may be the user's own."""
    try:
        assessment = scorer.score(exchange)
    except (SystemExit, asyncio.CancelledError) as error:
        # On a thread of ours, these mean only that the scorer failed.
        raise RuntimeError("the scorer ended without a result") from error
    if not isinstance(assessment, Assessment):
        raise TypeError("a scorer must return an Assessment")
    return assessment
