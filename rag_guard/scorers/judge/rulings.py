"""Turns the judge's rulings into claims, as far as the passages bear them out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rag_guard.scorers.judge.prompt import Ruling
from rag_guard.types.assessment import Claim, ClaimStatus, Evidence

UNVERIFIED = "the judge's quote is not in the passages"
DISPUTED = "disputed"
NO_CLAIM = "no_claim"
"""The kind of a line that asserts nothing, which the assessment leaves out."""

_REASON_CHARS = 400
_PLAIN_REASONS = {
    "supported": "",
    "contradicted": "the passages say otherwise",
    "outside_knowledge": "general knowledge that is not in the passages",
    "invented": "not in the passages",
}


def needs_quote(ruling: Ruling) -> bool:
    return ruling.verdict in ("supported", "contradicted")


def ruled(claim: Claim, ruling: Ruling, evidence: tuple[Evidence, ...]) -> Claim:
    """`quick`'s `claim` as the judge sees it. `evidence` is where its quotes were found."""
    if ruling.verdict == NO_CLAIM:
        # No quote backs this verdict, so it cannot clear a conflict, a figure or a contact.
        mere_words = claim.status != ClaimStatus.CONTRADICTED and claim.kind in ("invented", "name")
        if claim.faulty and not mere_words:
            return _disputed(claim, "the judge sees no claim in it", claim.evidence)
        return _as(claim, ClaimStatus.SUPPORTED, "", kind=NO_CLAIM)
    reason = " ".join(ruling.reason.split())[:_REASON_CHARS] or _PLAIN_REASONS[ruling.verdict]
    if ruling.verdict == "supported":
        if not evidence:
            return unchecked(claim, UNVERIFIED)
        if _cites_the_conflict(claim, evidence):
            return _disputed(claim, "the judge accepts it", evidence)
        return _as(claim, ClaimStatus.SUPPORTED, reason, evidence=evidence)
    status, kind = ClaimStatus.UNSUPPORTED, str(ruling.verdict)
    if ruling.verdict == "contradicted" and evidence:
        status, kind = ClaimStatus.CONTRADICTED, "contradiction"
    elif ruling.verdict == "contradicted":
        # Enough to ask a person, but not to withhold an answer.
        kind, reason = "unverified", f"the judge sees a conflict, but {UNVERIFIED}"
    severity = "major" if ruling.severity == "major" else "minor"
    return _as(claim, status, reason, kind=kind, severity=severity, evidence=evidence)


def unchecked(claim: Claim, cause: str) -> Claim:
    return _as(claim, ClaimStatus.UNCHECKED, cause)


def unseen(claim: Claim) -> Claim:
    return _as(claim, ClaimStatus.UNDECIDED, "it may rest on a source that the judge cannot read")


def agreed(opinions: Sequence[Claim]) -> Claim:
    """One claim from the repeats of the judge. Where they differ, it is flagged for a person."""
    faults = [claim for claim in opinions if claim.faulty]
    if not faults:
        return max(opinions, key=lambda c: (c.status == ClaimStatus.UNCHECKED, c.kind != NO_CLAIM))
    if any(claim.status == ClaimStatus.SUPPORTED for claim in opinions):
        reason = f"{len(faults)} of {len(opinions)} judgements found a fault ({faults[0].reason})"
        update = {"status": ClaimStatus.UNSUPPORTED, "kind": DISPUTED, "reason": reason}
        return faults[0].model_copy(update=update)
    return next((c for c in faults if c.status == ClaimStatus.UNSUPPORTED), faults[0])


def _disputed(claim: Claim, objection: str, evidence: tuple[Evidence, ...]) -> Claim:
    """`quick` found a fault and the judge did not, so a person decides."""
    fields = {"kind": DISPUTED, "marks": claim.marks, "evidence": evidence}
    return _as(claim, ClaimStatus.UNSUPPORTED, f"{claim.reason}, though {objection}", **fields)


def _cites_the_conflict(claim: Claim, evidence: Sequence[Evidence]) -> bool:
    """Whether the judge's only support is the sentence in which `quick` found another figure."""
    marked = "".join(claim.text[a - claim.start : b - claim.start] for a, b in claim.marks)
    if claim.status != ClaimStatus.CONTRADICTED or not any(map(str.isdigit, marked)):
        return False
    return any(
        all(
            e.passage == rival.passage and e.start < rival.end and rival.start < e.end
            for e in evidence
        )
        for rival in claim.evidence[:1]
    )


def _as(claim: Claim, status: ClaimStatus, reason: str, **fields: Any) -> Claim:
    return Claim(
        text=claim.text, start=claim.start, end=claim.end, status=status, reason=reason, **fields
    )
