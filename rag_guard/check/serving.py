"""From a decision to what is served: repair or fall back, record, and tell the caller."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rag_guard._util import hooks
from rag_guard._util.logs import Warnings, describe
from rag_guard._util.threads import Pool
from rag_guard.check import repair
from rag_guard.check.checker import Checker
from rag_guard.check.request import OnBlock, Request
from rag_guard.settings import Settings
from rag_guard.types.assessment import Grounding
from rag_guard.types.record import Decision, Stage
from rag_guard.types.verdict import Action, AnswerBlocked, Outcome, Served, Verdict

Save = Callable[[Request, Verdict, list[Decision], float], str | None]
"""Stores a check, and returns the record's id if it was committed in time."""

_DECIDED = [name for name in Outcome.model_fields if name in Decision.model_fields]


@dataclass
class Case:
    """One answer on its way to the user."""

    request: Request
    decisions: list[Decision] = field(default_factory=list)
    """On the answer, and then on its repair."""
    sent: str = ""
    """What a stream has released already."""
    seconds: float = 0
    """Spent on checks."""
    verdict: Verdict | None = None

    @property
    def blocked(self) -> bool:
        return self.decisions[0].action == Action.BLOCK

    def timed(self, decide: Callable[..., Decision], *args: Any) -> Decision:
        started = time.perf_counter()
        decision = decide(*args)
        self.seconds += time.perf_counter() - started
        return decision


class Server:
    """The steps of a check. They block, so async callers run them on `threads`."""

    def __init__(self, settings: Settings, checker: Checker, save: Save, threads: Pool) -> None:
        self.settings, self.checker, self.threads = settings, checker, threads
        self._save = save
        self._warn = Warnings()

    def on_block(self, request: Request) -> OnBlock | None:
        """What a block leads to, or `None` where the answer is served regardless."""
        if self.settings.mode == "observe" or request.options.get("enforce") is False:
            return None
        return request.options.get("on_block") or self.settings.on_block

    def serve(self, case: Case) -> Verdict:
        """Decide, repair and record."""
        if verdict := self._first_attempt(case, time.monotonic()):
            return verdict
        try:
            again = hooks.call(self._regenerate, case)
        except Exception as error:
            again = error
        return self._second_attempt(case, again)

    async def aserve(self, case: Case) -> Verdict:
        first = self.threads.submit(self._first_attempt, case, time.monotonic())
        try:
            if verdict := await asyncio.shield(asyncio.wrap_future(first)):
                return verdict
            try:
                again = await hooks.settled(await asyncio.to_thread(self._regenerate, case))
            except Exception as error:
                again = error
        except asyncio.CancelledError:
            first.add_done_callback(lambda _: self._abandon(case))
            raise
        return await self.threads.call(self._second_attempt, case, again)

    def decide(self, case: Case, request: Request, stage: Stage, *, whole: bool = True) -> Decision:
        decide = self.checker.decide if whole else self.checker.decide_part
        return case.timed(decide, request, stage)

    def refreshed(self, request: Request, refresh: Callable[[], Mapping[str, Any]]) -> Request:
        try:
            return request.updated(refresh())
        except Exception as error:
            self._warn(f"refresh failed ({describe(error)}); the earlier arguments stand.")
            return request

    def conclude(self, case: Case, text: str, served: Served) -> Verdict:
        """Record that the user gets `text`."""
        fields = {name: getattr(case.decisions[0], name) for name in _DECIDED}
        verdict = Verdict.model_construct(
            **fields, id=case.request.details["id"], served=served, text=text
        )
        try:
            if id := self._save(case.request, verdict, case.decisions, 1000 * case.seconds):
                verdict = verdict.model_copy(update={"id": id, "stored": True})
        except Exception as error:
            self._warn(f"An answer was checked but could not be recorded ({describe(error)}).")
        case.verdict = verdict
        return verdict

    def tell(self, request: Request, verdict: Verdict) -> None:
        """Call the caller's `on_verdict`."""
        if listener := request.options.get("on_verdict"):
            try:
                hooks.call(listener, verdict)
            except Exception as error:
                self._warn(f"on_verdict failed ({describe(error)}).")

    async def atell(self, request: Request, verdict: Verdict) -> None:
        if listener := request.options.get("on_verdict"):
            try:
                await hooks.settled(listener(verdict))
            except Exception as error:
                self._warn(f"on_verdict failed ({describe(error)}).")

    def raise_if_asked(self, request: Request, verdict: Verdict) -> None:
        withheld = verdict.action == Action.BLOCK and verdict.served != Served.ORIGINAL
        if withheld and self.on_block(request) == "raise":
            raise AnswerBlocked(verdict)

    def _first_attempt(self, case: Case, asked_at: float) -> Verdict | None:
        """The verdict, or `None` if the answer is to be generated again."""
        request = case.request
        if not case.decisions:
            waited = time.monotonic() - asked_at  # For a thread, in a crowd of async checks.
            case.seconds += waited
            case.decisions.append(case.timed(self.checker.decide, request, Stage.INLINE, waited))
        on_block = self.on_block(request)
        if not case.blocked or on_block is None:
            return self.conclude(case, request.answer, Served.ORIGINAL)
        if on_block == "retry" and request.options.get("regenerate") and request.checkable:
            return None
        if on_block == "trim" and (trimmed := self._trimmed(case)):
            return self.conclude(case, trimmed, Served.REPAIRED)
        return self._withhold(case)

    def _abandon(self, case: Case) -> None:
        """The caller left. A block that waited for its retry still needs its record."""
        if case.decisions and case.verdict is None:
            self.threads.submit(self.conclude, case, "", Served.NOTHING)

    def _regenerate(self, case: Case) -> Any:
        regenerate = case.request.options.get("regenerate")
        blocked = case.decisions[0]
        blamed = self.checker.policy.blamed(blocked.claims)
        return regenerate and repair.call_regenerate(regenerate, blamed, blocked.findings)

    def _second_attempt(self, case: Case, again: Any) -> Verdict:
        try:
            if isinstance(again, Exception):
                raise again
            second = case.request.regenerated(again)
        except Exception as error:
            self._warn(f"regenerate failed ({describe(error)}); the fallback text is served.")
            return self._withhold(case)
        decision = self._decide_repair(case, second)
        if decision.action == Action.BLOCK or decision.grounding == Grounding.UNCHECKED:
            return self._withhold(case)
        return self.conclude(case, second.answer, Served.REPAIRED)

    def _trimmed(self, case: Case) -> str | None:
        """The answer without its faults, if something useful remains and checks out."""
        blamed, kept = self.checker.policy.blamed(case.decisions[0].claims), len(case.sent)
        if not blamed:
            return None
        rest = repair.trim(case.request.exchange.answer, blamed, kept)[kept:]
        text = case.sent + (rest if kept else rest.lstrip())
        if not text.strip():
            return None
        decision = self._decide_repair(case, case.request.about(text))
        sound = decision.grounding in (Grounding.SUPPORTED, Grounding.UNDECIDED)
        return text if sound and decision.action != Action.BLOCK else None

    def _decide_repair(self, case: Case, repaired: Request) -> Decision:
        decision = self.decide(case, repaired, Stage.REPAIR)
        about: dict[str, Any] = {"answer": repaired.exchange.answer}
        if repaired.exchange.contexts != case.request.exchange.contexts:
            about["contexts"] = repaired.exchange.contexts
        case.decisions.append(decision.model_copy(update=about))
        return decision

    def _withhold(self, case: Case) -> Verdict:
        raising = self.on_block(case.request) == "raise"
        fallback = "" if raising else self.settings.fallback_text
        if not case.sent:
            return self.conclude(case, fallback, Served.NOTHING if raising else Served.FALLBACK)
        # In a paragraph of its own, and not as part of the list or table before it.
        breaks = case.sent[len(case.sent.rstrip()) :].count("\n")
        gap = "\n" * (2 - breaks) if fallback else ""
        return self.conclude(case, case.sent + gap + fallback, Served.PARTIAL)
