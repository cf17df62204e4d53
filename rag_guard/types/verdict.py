"""What the caller gets back from a check."""

from __future__ import annotations

from enum import StrEnum
from typing import Any

from rag_guard.errors import GuardError
from rag_guard.types.assessment import UNDECIDED_RULE, Claim, Finding, Grounding
from rag_guard.types.exchange import Model


class Action(StrEnum):
    """The decision, from mildest to strictest."""

    PASS = "pass"
    """The answer is served."""
    FLAG = "flag"
    """It is served, and queued for review."""
    BLOCK = "block"
    """It is withheld, and queued for review."""


class Served(StrEnum):
    """What the user got."""

    ORIGINAL = "original"
    """The answer as it was generated."""
    PARTIAL = "partial"
    """The start of a stream that was stopped or left, or the report of an action that was kept."""
    REPAIRED = "repaired"
    """The trimmed or regenerated answer."""
    FALLBACK = "fallback"
    """The `fallback_text` setting."""
    NOTHING = "nothing"
    """No text, as when `AnswerBlocked` is raised."""


class Outcome(Model):
    """What a verdict and its stored record share. It describes the answer as generated."""

    id: str
    """The key of the stored record."""
    action: Action
    served: Served
    grounding: Grounding
    cause: str | None = None
    """Why the answer, or part of it, was not checked."""
    risk: float | None = None
    """Estimated chance that the answer holds at least one unsupported claim."""
    faithfulness: float | None = None
    """Supported claims / decided claims."""
    coverage: float | None = None
    """Decided claims / all claims."""
    relevancy: float | None = None
    """How well the answer addresses the question, by the scorer's own method."""
    claims: tuple[Claim, ...] = ()
    findings: tuple[Finding, ...] = ()
    """What the rules found, each with advice."""

    @property
    def reasons(self) -> list[str]:
        """What is wrong, for a person to read. It may quote a blocked answer."""
        reasons = [
            *(claim.reason for claim in self.claims if claim.faulty),
            *(finding.message for finding in self.findings),
            *([f"not checked: {self.cause}"] if self.cause else []),
        ]
        # Undecided claims are no fault, unless `on_undecided` or their risk made them one.
        by_risk = self.action != Action.PASS and not reasons
        if by_risk or any(finding.rule == UNDECIDED_RULE for finding in self.findings):
            undecided = (claim.reason for claim in self.claims if claim.undecided and claim.reason)
            reasons += [f"undecided: {reason}" for reason in dict.fromkeys(undecided)]
        return list(dict.fromkeys(reasons))


class Verdict(Outcome):
    """The result of `Guard.check`. Serve `text`."""

    text: str
    """What to serve: the answer, its repair or the fallback text."""
    stored: bool = False
    """Whether the record was committed before the check returned."""

    def summary(self) -> dict[str, Any]:
        """The decision and scores as JSON data. It quotes nothing, so it can go to a client."""
        return self.model_dump(mode="json", exclude={"text", "claims", "findings"})

    def __str__(self) -> str:
        # Frameworks paste metadata into prompts and logs, where a blocked claim must not go.
        return f"{self.action} ({self.grounding}), id {self.id}"


class AnswerBlocked(GuardError):
    """Raised for a blocked answer under `on_block="raise"`. Its message quotes nothing."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.verdict = verdict

    def __str__(self) -> str:
        return f"answer {self.verdict.id} was blocked"

    def __repr__(self) -> str:
        return f"AnswerBlocked({str(self)!r})"
