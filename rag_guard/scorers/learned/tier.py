"""The fitted file, and the tier that applies it."""

from __future__ import annotations

import json
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from pathlib import Path

from rag_guard._util.logs import Warnings
from rag_guard.errors import ConfigError
from rag_guard.scorers import versions
from rag_guard.scorers.analysis import analysis_of
from rag_guard.scorers.learned import features
from rag_guard.scorers.learned.features import Observed
from rag_guard.scorers.quick import unproven
from rag_guard.scorers.quick.signals import PROVEN
from rag_guard.types.assessment import Assessment, ClaimStatus, Grounding, Share, Thresholds
from rag_guard.types.exchange import Exchange, Model

NAME = "learned"
STEPS = 100
_NAMED = {
    "status": ClaimStatus.UNSUPPORTED,
    "kind": "learned",
    "reason": "strays from the passages as claims do that were labelled ungrounded",
}
_CLEARED = {
    "status": ClaimStatus.UNDECIDED,
    "kind": None,
    "marks": (),
    "reason": "it was doubted, but answers like this one were labelled grounded",
}


class Combiner(Model):
    """Two logistic models: one for each claim, and one for the answer, which also reads those."""

    claim: dict[str, float]
    answer: dict[str, float]
    blocked_from: float
    """The earlier tier's `block_at`. What it blocks keeps a risk above any that is learned."""

    def claim_risks(self, observed: Observed) -> list[float]:
        return [_chance(_score(self.claim, row)) for row in observed.claims]

    def inputs(self, observed: Observed) -> dict[str, float]:
        odds = sum(math.exp(_score(self.claim, row)) for row in observed.claims)
        return observed.answer | {"claims": math.log(odds)}

    def risk(self, observed: Observed) -> float:
        if observed.risk >= self.blocked_from:
            return PROVEN + observed.risk * (1 - PROVEN)
        return unproven(_chance(_score(self.answer, self.inputs(observed))))


class LearnedFile(Model):
    """Numbers, and the names of scorers and features. It holds no text of any answer."""

    version: str
    """Of the features, and of `quick`."""
    tiers: tuple[str, ...]
    model: str | None
    """That of the last of `tiers`."""
    labels: int
    combiner: Combiner
    thresholds: tuple[Share, Share]
    equal_recall: tuple[Share, ...]
    """For each hundredth of the earlier tier's risk, the learned one that catches as much."""

    @property
    def id(self) -> str:
        return f"{NAME}-{versions.digest(self.model_dump_json())}"


class LearnedTier:
    """Follows the inline tiers that come before any judge. Its risk has a scale of its own."""

    name = NAME

    def __init__(self, path: Path, fitted: LearnedFile) -> None:
        self.path, self.fitted, self.model = path, fitted, fitted.id
        self.thresholds = Thresholds(*fitted.thresholds)
        self.flag_at = self.thresholds.flag_at
        """The one in force, from which a claim is named."""
        self._warn = Warnings()

    @classmethod
    def open(cls, path: Path, tiers: Sequence[str]) -> LearnedTier | None:
        """`None`, with a warning, if it is outdated: an upgrade must not stop the application."""
        try:
            data = json.loads(path.read_bytes())
            current = data["version"] == features.version()
            fitted = LearnedFile.model_validate(data) if current else None
        except OSError as error:
            raise ConfigError(f"learned: cannot read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"learned: {path} is not a file of `rag-guard learn`") from None
        if fitted and fitted.tiers == tuple(tiers):
            return cls(path, fitted)
        other = f"the tiers {', '.join(fitted.tiers)}" if fitted else "another version of rag-guard"
        Warnings()(_refusal(path, other))
        return None

    def score(self, exchange: Exchange) -> Assessment:
        raise TypeError("the learned tier only revises what another has found")

    def revise(self, exchange: Exchange, earlier: Assessment) -> Assessment | None:
        """`None` where the earlier tier's assessment has to stand, under its own thresholds."""
        if earlier.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS):
            return earlier.model_copy(update={"model": self.model, "risk": None})
        if not is_complete(earlier):
            return None
        if earlier.model != self.fitted.model:
            self._warn(_refusal(self.path, f"another version of {self.fitted.tiers[-1]}"))
            return None
        analysis, combiner = analysis_of(exchange), self.fitted.combiner
        observed = features.observe(exchange, analysis, earlier)
        risk, risks = combiner.risk(observed), combiner.claim_risks(observed)
        claims = list(features.claims_of(exchange, analysis, earlier))
        if risk < PROVEN:
            pairs = zip(claims, risks, strict=True)
            claims = [claim.model_copy(update={"risk": min(own, risk)}) for claim, own in pairs]
        if risk < self.flag_at:
            claims = [c.model_copy(update=_CLEARED) if c.faulty else c for c in claims]
        elif not any(claim.faulty for claim in claims):
            worst = claims[index := risks.index(max(risks))]
            marks = features.unseen_words(worst, exchange, analysis)
            claims[index] = worst.model_copy(update={**_NAMED, "marks": marks})
        kept = {n: getattr(earlier, n) for n in ("findings", "relevancy", "relevancy_method")}
        return Assessment.of(claims, risk=risk, model=self.model, **kept)

    def for_routing(self, assessment: Assessment) -> Assessment:
        """With a risk on the earlier tier's scale, so that `judge_min_risk` catches as much."""
        if assessment.model != self.model or assessment.risk is None:
            return assessment
        steps = bisect_right(self.fitted.equal_recall, assessment.risk)
        # Just under the next step, so that a setting between two steps loses nothing.
        return assessment.model_copy(update={"risk": min(max(steps / STEPS - 1e-9, 0), 1)})


def is_complete(assessment: Assessment) -> bool:
    """Whether it gives a risk for the whole answer."""
    gaps = assessment.cause or any(c.status == ClaimStatus.UNCHECKED for c in assessment.claims)
    return assessment.risk is not None and not gaps


def _refusal(path: Path, other: str) -> str:
    return (
        f"{path} is not used, because it was fitted for {other}. Answers are checked without it. "
        "Run `rag-guard learn --apply` again, or remove the setting `learned`."
    )


def _score(weights: Mapping[str, float], row: Mapping[str, float]) -> float:
    total = weights.get("bias", 0) + sum(weights.get(name, 0) * row[name] for name in row)
    return max(-30, min(total, 30))


def _chance(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))
