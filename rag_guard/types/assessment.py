"""What a scorer says about an exchange, and the protocol that scorers follow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self, runtime_checkable

from pydantic import Field

from rag_guard.types.exchange import Exchange, Model, Text

Share = Annotated[float, Field(ge=0, le=1)]


class ClaimStatus(StrEnum):
    """What a scorer found for one claim. The first three count as decided."""

    SUPPORTED = "supported"
    """The scorer found evidence that says it."""
    CONTRADICTED = "contradicted"
    """The evidence says something else about the same thing."""
    UNSUPPORTED = "unsupported"
    """It needs evidence, and the scorer is sure that there is none."""
    UNDECIDED = "undecided"
    """The scorer read it and cannot tell: it is calculated, reworded, translated or an example."""
    UNCHECKED = "unchecked"
    """The check failed or was late."""


class Grounding(StrEnum):
    """What a scorer found for the answer as a whole."""

    SUPPORTED = "supported"
    """Every claim is supported."""
    UNSUPPORTED = "unsupported"
    """At least one claim is contradicted or unsupported."""
    UNDECIDED = "undecided"
    """No claim is faulty, and some are undecided."""
    ABSTAINED = "abstained"
    """The answer declines to answer."""
    NO_CLAIMS = "no_claims"
    """The answer states nothing that needs evidence."""
    UNCHECKED = "unchecked"
    """The answer, or part of it, could not be checked; `cause` says why."""


class Span(NamedTuple):
    """Character offsets: `text[start:end]`."""

    start: int
    end: int


class Evidence(Model):
    """The part of a passage that a claim was compared with."""

    passage: int
    """Index into the contexts, from 0. Reasons count from 1, as people do."""
    start: int
    end: int


class Claim(Model):
    """One statement of the answer; `text` is `answer[start:end]`."""

    text: Text
    start: int
    end: int
    status: ClaimStatus
    risk: Share | None = None
    reason: Text = ""
    kind: str | None = None
    """The kind of fault, such as "number", "name", "negation" or "invented"."""
    severity: Literal["minor", "major"] | None = None
    """How much the fault matters, where a judge said so."""
    marks: tuple[Span, ...] = ()
    """The words at fault, as offsets into the answer. Empty when it is the whole claim."""
    evidence: tuple[Evidence, ...] = ()

    @property
    def faulty(self) -> bool:
        """Whether the claim was checked and the passages do not bear it out."""
        return self.status in (ClaimStatus.CONTRADICTED, ClaimStatus.UNSUPPORTED)

    @property
    def undecided(self) -> bool:
        """Whether the scorer read the claim and cannot tell."""
        return self.status == ClaimStatus.UNDECIDED


class Finding(Model):
    """Something wrong with an answer other than a claim, with advice."""

    rule: str
    message: Text
    advice: str


WRONG_REFUSAL_RULE = "wrong_refusal"
UNDECIDED_RULE = "undecided"
"""Names the finding that says when `on_undecided` acted on an answer."""


class Assessment(Model):
    """A scorer's result. A score that was not measured is `None`."""

    grounding: Grounding
    claims: tuple[Claim, ...] = ()
    findings: tuple[Finding, ...] = ()
    risk: Share | None = None
    """Chance of at least one unsupported claim. Without it, the claims drive the action."""
    faithfulness: Share | None = None
    """Supported claims / decided claims."""
    coverage: Share | None = None
    """Decided claims / all claims."""
    relevancy: Share | None = None
    relevancy_method: str | None = None
    """Part of the score's name in the store and in sinks, so that methods are never mixed."""
    cause: Text | None = None
    """Why the answer, or part of it, was not checked. A fixed phrase, free of users' text."""
    retryable: bool = False
    """Whether checking again later could remove `cause`."""
    model: str | None = None
    """The weights or remote model that produced this."""

    @classmethod
    def of(cls, claims: Sequence[Claim], **fields: Any) -> Self:
        """Derive the grounding and the shares from `claims`. A fault outranks a gap."""
        statuses = Counter(claim.status for claim in claims)
        faults, supported = sum(claim.faulty for claim in claims), statuses[ClaimStatus.SUPPORTED]
        decided, complete = faults + supported, not statuses[ClaimStatus.UNCHECKED]
        if faults:
            grounding = Grounding.UNSUPPORTED
        elif not complete:
            grounding = Grounding.UNCHECKED
        elif statuses[ClaimStatus.UNDECIDED]:
            grounding = Grounding.UNDECIDED
        else:
            grounding = Grounding.SUPPORTED if claims else Grounding.NO_CLAIMS
        return cls(
            grounding=grounding,
            claims=tuple(claims),
            faithfulness=supported / decided if decided and complete else None,
            coverage=decided / len(claims) if claims else None,
            **fields,
        )

    @classmethod
    def unchecked(cls, cause: str, *, retryable: bool = False) -> Self:
        """The result of a check that could not be made."""
        return cls(grounding=Grounding.UNCHECKED, cause=cause, retryable=retryable)


class Thresholds(NamedTuple):
    """The risks from which an answer is flagged, and blocked."""

    flag_at: float
    block_at: float


UNFITTED = Thresholds(flag_at=0.5, block_at=0.9)
"""Those of a scorer that declares none."""


@runtime_checkable
class Scorer(Protocol):
    """An exchange in, an assessment out. `score` is called from several threads at once.

    A scorer may also have:

    - `thresholds`: its default `Thresholds` (otherwise 0.5 and 0.9);
    - `gives_risk = False`: its claims drive the action, so thresholds on it are refused;
    - `deadline`: the seconds that it needs inline, if the default of 3 is too short;
    - `load()`: slow set-up, which the guard runs outside the deadline;
    - `remote = True`: it sends texts elsewhere, so it gets them redacted, and whole
      answers only, unless it has `reads_partial_answers = True`;
    - `skips(exchange, earlier)`: whether, inline, an earlier tier's assessment without a fault
      makes this tier needless. Without it, the scorer reads every answer;
    - `may_be_swayed(exchange)`: whether the texts try to persuade it, so that it may not clear
      an earlier tier's faults.
    """

    @property
    def name(self) -> str: ...

    def score(self, exchange: Exchange) -> Assessment: ...
