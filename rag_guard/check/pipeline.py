"""One answer from request to result: rules, tiers, policy, and repair or fallback.

Live checks, streams, files and `assert_grounded` all run this. It stores nothing, and a failure
of a scorer or a hook never raises.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from rag_guard._util import deadline, hooks
from rag_guard._util.logs import Warnings, describe
from rag_guard.check import repair, rules
from rag_guard.check.limits import MAX_ANSWER, Shortened
from rag_guard.check.policy import Policy
from rag_guard.check.registry import find_learned, find_scorers
from rag_guard.check.request import Request
from rag_guard.check.tiers import Scored, Tiers
from rag_guard.scorers.judge.ledger import Ledger
from rag_guard.scorers.quick import QuickScorer
from rag_guard.scorers.quick.signals import PROVEN
from rag_guard.settings import OnBlock, Settings
from rag_guard.types.assessment import Assessment, Finding, Grounding
from rag_guard.types.record import Decision, Record, Result, Stage
from rag_guard.types.verdict import Action, AnswerBlocked, Outcome, Served, Verdict

_DECIDED = [name for name in Outcome.model_fields if name in Decision.model_fields]


@dataclass
class CheckState:
    """One answer on its way through the pipeline."""

    request: Request
    decisions: list[Decision] = field(default_factory=list)
    """On the answer, and then on its repair."""
    sent: str = ""
    """What a stream has released already."""
    seconds: float = 0
    """Spent on checks."""

    @property
    def blocked(self) -> bool:
        return self.decisions[0].action == Action.BLOCK

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started

    def result(self, text: str, served: Served) -> Result:
        """The verdict and the record, given that the user gets `text`."""
        request, exchange = self.request, self.request.exchange
        outcome: dict[str, Any] = {name: getattr(self.decisions[0], name) for name in _DECIDED}
        outcome["served"] = served
        record = Record(
            **outcome | request.details,
            created_at=datetime.now(UTC),
            question=exchange.question,
            answer=request.shortened.text[:MAX_ANSWER],
            text=Shortened.of(text).text[:MAX_ANSWER],
            contexts=exchange.contexts if request.captured else None,
            history=exchange.history,
            assessments=tuple(self.decisions),
            check_ms=1000 * self.seconds,
        )
        if request.shortened.cuts:
            outcome["claims"] = tuple(map(request.shortened.restored, outcome["claims"]))
        # Not validated, since the text is served byte for byte.
        verdict = Verdict.model_construct(**outcome, id=record.id, text=text)
        return Result(verdict, record, request.checkable and not rules.is_empty(exchange.answer))


class Checker:
    """The pipeline under one guard's settings. Its steps block, so async callers use a thread."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        quick = QuickScorer()
        deeper = [each for each in find_scorers("inline", settings, ledger) if each != quick]
        background = find_scorers("background", settings, ledger)
        if "deadline" not in settings.model_fields_set:
            needed = max([settings.deadline, *(getattr(each, "deadline", 0) for each in deeper)])
            settings = settings.model_copy(update={"deadline": needed})
        self.settings = settings
        self.learned = learned = find_learned(settings, deeper)
        # Listed first, since a plain threshold was chosen for the scale of the last other tier.
        self.policy = Policy(settings, [*filter(None, [learned]), quick, *deeper], background)
        if learned:
            learned.flag_at = self.policy.thresholds(learned).flag_at
        self.inline = Tiers(deeper, quick=quick, settings=settings, learned=learned)
        self.later = {Stage.RECHECK: Tiers(deeper or [quick])}
        """The tiers that the worker runs on stored answers."""
        if background:
            self.later[Stage.BACKGROUND] = Tiers(background)
        self.warn = Warnings()

    def check(self, request: Request, caller: hooks.Caller | None = None) -> Result:
        """Decide on an answer, and on what the user gets."""
        caller = caller or hooks.Caller()
        # In a crowd of async checks, the wait for a thread uses up part of the deadline.
        state = CheckState(request, seconds=time.monotonic() - caller.asked_at)
        with state.timed():
            state.decisions.append(self.decide(request, waited=state.seconds))
        return self.enforce(state, caller)

    def decide(self, request: Request, stage: Stage = Stage.INLINE, waited: float = 0) -> Decision:
        """Pass, flag or block a whole answer."""
        if request.options.get("refused") and stage == Stage.INLINE:
            return self._unscored(Assessment(grounding=Grounding.ABSTAINED), stage)
        # Passages that cannot be read are no reason to serve an empty or malformed answer.
        whole = not request.options.get("unchecked") and not request.too_long
        if whole and rules.is_empty(request.exchange.answer):
            empty = Assessment(grounding=Grounding.NO_CLAIMS, findings=(rules.EMPTY,))
            return self._unscored(empty, stage)
        with deadline.within(self.settings.deadline - waited):
            scored = self._score(request)
            found = self._findings(request, scored.assessment) if whole else ()
        return self.policy.decide(scored, stage, request.details["tags"], found)

    def decide_claims(self, request: Request) -> Decision:
        """Decide on the claims alone, since the rules do not apply to a part of an answer."""
        with deadline.within(self.settings.deadline):
            scored = self._score(request, partial=True)
        decision = self.policy.decide(scored, Stage.INLINE, request.details["tags"])
        # A learned `block_at` was calibrated on whole answers, so a part is only held back.
        unproven = scored.scorer is self.learned and (decision.risk or 0) < PROVEN
        if unproven and decision.action == Action.BLOCK != decision.min_action:
            return decision.model_copy(update={"action": Action.FLAG})
        return decision

    def enforce(self, state: CheckState, caller: hooks.Caller) -> Result:
        """Serve the answer that has been decided on, or repair it, or fall back."""
        request, on_block = state.request, self.on_block(state.request)
        if not state.blocked or on_block is None:
            return state.result(request.answer, Served.ORIGINAL)
        repaired = None
        if on_block == "trim":
            repaired = self._trimmed(state)
        elif on_block == "retry" and request.options.get("regenerate") and request.checkable:
            repaired = self._regenerated(state, caller)
            if caller.left:
                return state.result("", Served.NOTHING)
        if repaired:
            return state.result(repaired, Served.REPAIRED)
        if on_block == "raise":
            return state.result(state.sent, Served.PARTIAL if state.sent else Served.NOTHING)
        kept = repair.paragraphs(state.sent, self._reports_of_actions(state))
        text = repair.paragraphs(kept, self.settings.fallback_text)
        return state.result(text, Served.PARTIAL if kept else Served.FALLBACK)

    def on_block(self, request: Request) -> OnBlock | None:
        """What a block leads to, or `None` where the answer is served regardless."""
        if self.settings.mode == "observe" or request.options.get("enforce") is False:
            return None
        return request.options.get("on_block") or self.settings.on_block

    def notify(self, request: Request, verdict: Verdict) -> None:
        """Call the caller's `on_verdict`, once the record is saved."""
        if listener := request.options.get("on_verdict"):
            with self.warn.of_failure("on_verdict"):
                hooks.call(listener, verdict)

    async def anotify(self, request: Request, verdict: Verdict) -> None:
        if listener := request.options.get("on_verdict"):
            with self.warn.of_failure("on_verdict"):
                await hooks.settled(listener(verdict))

    def raise_if_asked(self, request: Request, verdict: Verdict) -> None:
        withheld = verdict.action == Action.BLOCK and verdict.served != Served.ORIGINAL
        if withheld and self.on_block(request) == "raise":
            raise AnswerBlocked(verdict)

    def close(self) -> None:
        for tiers in (self.inline, *self.later.values()):
            tiers.close()

    def _score(self, request: Request, *, partial: bool = False) -> Scored:
        if request.checkable:
            with request.memory.offered(request.exchange, partial=partial):
                return self.inline.score(request.exchange)
        if request.refusal or request.too_long:
            cause = request.refusal or f"the answer is longer than {MAX_ANSWER:,} characters"
            return Scored(self.inline.last, Assessment.unchecked(cause))
        # A greeting or "I don't know" needs no passages.
        grounding = self.inline.score_quickly(request.exchange).grounding
        if grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS):
            return Scored(self.inline.last, Assessment(grounding=grounding))
        return Scored(self.inline.last, Assessment.unchecked("the context was not captured"))

    def _unscored(self, assessment: Assessment, stage: Stage) -> Decision:
        return self.policy.decide(Scored(self.inline.last, assessment), stage)

    def _findings(self, request: Request, assessment: Assessment) -> tuple[Finding, ...]:
        found: list[Finding] = []
        try:
            for finding in rules.findings(request, assessment, self.settings):
                found.append(finding)
        except Exception as error:
            self.warn(f"A rule failed and was skipped ({describe(error)}).")
        return tuple(found)

    def _reports_of_actions(self, state: CheckState) -> str:
        """A user who is not told that the order was cancelled would act as if it had not been."""
        blocked = state.decisions[0]
        if self.settings.format or blocked.grounding == Grounding.UNCHECKED:
            return ""
        doubted = self.policy.blamed(blocked.claims)
        sent = state.request.shortened.length_of(state.sent)
        return repair.reports(state.request.exchange, blocked.claims, doubted, sent)

    def _trimmed(self, state: CheckState) -> str | None:
        """The answer without its faults, if something useful remains and checks out."""
        blamed = self.policy.blamed(state.decisions[0].claims)
        kept = state.request.shortened.length_of(state.sent)
        if not blamed:
            return None
        rest = repair.trim(state.request.exchange.answer, blamed, kept)[kept:]
        text = state.sent + (rest if kept else rest.lstrip())
        if not text.strip():
            return None
        decision = self._decide_repair(state, state.request.about(text))
        sound = decision.grounding in (Grounding.SUPPORTED, Grounding.UNDECIDED)
        return text if sound and decision.action != Action.BLOCK else None

    def _regenerated(self, state: CheckState, caller: hooks.Caller) -> str | None:
        """A second answer from the caller's `regenerate`, if that one checks out."""
        blocked, regenerate = state.decisions[0], state.request.options["regenerate"]
        faults = self.policy.blamed(blocked.claims), blocked.findings
        try:
            second = state.request.regenerated(
                caller.call(repair.call_regenerate, regenerate, *faults)
            )
        except Exception as error:
            if not caller.left:
                self.warn(f"regenerate failed ({describe(error)}); the fallback text is served.")
            return None
        decision = self._decide_repair(state, second)
        failed = decision.action == Action.BLOCK or decision.grounding == Grounding.UNCHECKED
        return None if failed else second.answer

    def _decide_repair(self, state: CheckState, repaired: Request) -> Decision:
        with state.timed():
            decision = self.decide(repaired, Stage.REPAIR)
        about: dict[str, Any] = {"answer": repaired.exchange.answer}
        if repaired.exchange.contexts != state.request.exchange.contexts:
            about["contexts"] = repaired.exchange.contexts
        state.decisions.append(decision.model_copy(update=about))
        return decision
