"""Turns an assessment into pass, flag or block."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator

from rag_guard.assessment import Assessment, ClaimStatus, Grounding, Scorer, Thresholds
from rag_guard.errors import ConfigError
from rag_guard.record import Decision, Stage
from rag_guard.settings import Settings, Threshold
from rag_guard.verdict import Action

_UNFITTED = Thresholds(flag_at=0.5, block_at=0.9)
_BY_RULE = {
    "empty": Action.BLOCK,
    "format": Action.BLOCK,
    "length": Action.FLAG,
    "off_topic": Action.FLAG,
}
_BY_STATUS = {ClaimStatus.CONTRADICTED: Action.BLOCK, ClaimStatus.UNSUPPORTED: Action.FLAG}
_DECIDING = (
    *("mode", "min_length", "max_length", "format", "off_topic"),
    *("min_faithfulness", "min_relevancy", "on_unchecked", "on_block"),
)


def strictest(actions: Iterable[Action]) -> Action:
    return max(actions, key=list(Action).index, default=Action.PASS)


class Policy:
    """The settings' thresholds, applied to the assessments of `scorers`; the first is inline."""

    def __init__(self, settings: Settings, scorers: list[Scorer]) -> None:
        self._settings = settings
        self._inline = scorers[0].name
        self.thresholds = {scorer.name: self._thresholds_of(scorer) for scorer in scorers}
        for setting in ("flag_at", "block_at"):
            value = getattr(settings, setting)
            # One settings file may serve guards with either built-in scorer.
            known = {*self.thresholds, "quick", "local"}
            if isinstance(value, dict) and (unknown := value.keys() - known):
                raise ConfigError(f"{setting}: this guard has no scorer {min(unknown)!r}")
        deciding = [sorted(self.thresholds.items()), *(getattr(settings, n) for n in _DECIDING)]
        self.version = hashlib.sha256(repr(deciding).encode()).hexdigest()[:12]

    def decide(self, assessment: Assessment, scorer: str, stage: Stage) -> Decision:
        fields = {name: getattr(assessment, name) for name in Assessment.model_fields}
        action = self.action(assessment, scorer)
        return Decision(
            **fields, stage=stage, scorer=scorer, settings_version=self.version, action=action
        )

    def action(self, assessment: Assessment, scorer: str) -> Action:
        return strictest(self._grounds(assessment, self.thresholds[scorer]))

    def _grounds(self, assessment: Assessment, thresholds: Thresholds) -> Iterator[Action]:
        """Every reason to act, as the action that it calls for."""
        settings = self._settings
        yield from (_BY_RULE.get(finding.rule, Action.PASS) for finding in assessment.findings)
        if assessment.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS):
            return
        statuses = {claim.status for claim in assessment.claims}
        if assessment.grounding == Grounding.UNCHECKED or ClaimStatus.UNCHECKED in statuses:
            yield Action(settings.on_unchecked)

        if assessment.risk is None:
            yield from (_BY_STATUS.get(status, Action.PASS) for status in statuses)
            if assessment.grounding == Grounding.UNSUPPORTED:
                yield Action.FLAG
        elif assessment.risk >= thresholds.block_at:
            yield Action.BLOCK
        elif assessment.risk >= thresholds.flag_at:
            yield Action.FLAG

        for score, least in (
            (assessment.faithfulness, settings.min_faithfulness),
            (assessment.relevancy, settings.min_relevancy),
        ):
            if score is not None and least is not None and score < least:
                yield Action.FLAG

    def _thresholds_of(self, scorer: Scorer) -> Thresholds:
        fitted = Thresholds(*getattr(scorer, "thresholds", _UNFITTED))
        flag_at = self._chosen(self._settings.flag_at, scorer.name)
        block_at = self._chosen(self._settings.block_at, scorer.name)
        # A default gives way to the threshold that the user chose.
        if block_at is None:
            block_at = max(fitted.block_at, flag_at or 0)
        if flag_at is None:
            flag_at = min(fitted.flag_at, block_at)
        if flag_at > block_at:
            raise ConfigError(f"flag_at ({flag_at}) is above block_at ({block_at})")
        return Thresholds(flag_at, block_at)

    def _chosen(self, setting: Threshold, scorer: str) -> float | None:
        if isinstance(setting, dict):
            return setting.get(scorer)
        return setting if scorer == self._inline else None
