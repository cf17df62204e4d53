"""Assertions for an application's own tests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from rag_guard.check.pipeline import Checker
from rag_guard.check.request import Contexts, Messages, Request
from rag_guard.guard import Guard
from rag_guard.settings import Settings
from rag_guard.store.ledger import memory_ledger
from rag_guard.types.assessment import Grounding, Scorer
from rag_guard.types.exchange import Exchange
from rag_guard.types.verdict import Action, Verdict

__all__ = ["assert_grounded"]

_NOT_AN_ANSWER = {Grounding.ABSTAINED: "declines to answer", Grounding.NO_CLAIMS: "claims nothing"}
_EXCERPT = 300


def assert_grounded(
    answer: str | None,
    contexts: Contexts = None,
    *,
    messages: Messages = None,
    question: str | None = None,
    history: Iterable[Any] | None = None,
    scorer: str | Scorer | None = None,
    guard: Guard | None = None,
    allow_abstention: bool = True,
) -> Verdict:
    """Fail, and say why, unless the guard would pass `answer`. An unchecked answer fails.

    It uses the settings of `guard`, or else the application's. It stores nothing.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    request = Request.parse(question, answer, contexts, {"history": history}, messages)
    settings = (guard.settings if guard else Settings.load()).offline(scorer)
    with closing(Checker(settings, memory_ledger(settings))) as checker:
        verdict = checker.check(request).verdict
    if verdict.action != Action.PASS or verdict.grounding == Grounding.UNSUPPORTED:
        raise AssertionError("\n".join(_explained(verdict, request.exchange)))
    if not allow_abstention and verdict.grounding in _NOT_AN_ANSWER:
        raise AssertionError(f"the answer {_NOT_AN_ANSWER[verdict.grounding]}: {answer!r}")
    return verdict


def _explained(verdict: Verdict, exchange: Exchange) -> Iterator[str]:
    faults = [claim for claim in verdict.claims if claim.faulty]
    summary = f"{len(faults)} of {len(verdict.claims)} claims unsupported" if faults else None
    yield f"the answer would not pass ({verdict.action}): {summary or '; '.join(verdict.reasons)}"
    for claim in faults:
        yield f"  claim: {claim.text}"
        yield f"    {claim.status}: {claim.reason}"
        for place in claim.evidence[:1]:
            text = exchange.contexts[place.passage].text[place.start : place.end]
            yield f"    passage {place.passage + 1}: {text[:_EXCERPT]}"
    for finding in verdict.findings:
        yield f"  {finding.message}. {finding.advice}"
    if not faults:
        yield f"  answer: {exchange.answer[:_EXCERPT]!r}"
