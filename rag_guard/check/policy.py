"""Turns an assessment into pass, flag or block."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence

from rag_guard.check.tiers import Scored
from rag_guard.errors import ConfigError
from rag_guard.settings import Settings, TagThresholds, Threshold
from rag_guard.types.assessment import (
    UNDECIDED_RULE,
    UNFITTED,
    WRONG_REFUSAL_RULE,
    Assessment,
    Claim,
    ClaimStatus,
    Finding,
    Grounding,
    Scorer,
    Thresholds,
)
from rag_guard.types.record import Decision, Stage
from rag_guard.types.verdict import Action

_MILDEST_FIRST = list(Action)
_ASSESSED = list(Assessment.model_fields)
_BY_RULE = {
    "empty": Action.BLOCK,
    "format": Action.BLOCK,
    "citation": Action.FLAG,
    "length": Action.FLAG,
    "off_topic": Action.FLAG,
    WRONG_REFUSAL_RULE: Action.FLAG,
}
_BY_STATUS = {ClaimStatus.CONTRADICTED: Action.BLOCK, ClaimStatus.UNSUPPORTED: Action.FLAG}
_BY_SEVERITY = {"major": Action.BLOCK, "minor": Action.FLAG}
_DECIDING = (
    *("mode", "min_length", "max_length", "format", "off_topic"),
    *("min_faithfulness", "min_relevancy", "on_undecided", "on_unchecked", "on_block"),
)


def strictest(actions: Iterable[Action]) -> Action:
    return max(actions, key=_MILDEST_FIRST.index, default=Action.PASS)


class Policy:
    """The settings' thresholds, applied to the assessments of a guard's scorers."""

    def __init__(
        self, settings: Settings, inline: Sequence[Scorer], background: Sequence[Scorer] = ()
    ) -> None:
        self._settings, self._last_inline = settings, inline[-1]
        scorers = [*reversed(inline), *background]
        # By identity, since two scorers may share a name and still differ in their scale.
        self._scorers = {id(scorer): scorer for scorer in scorers}
        fitted = {id(s): Thresholds(*getattr(s, "thresholds", UNFITTED)) for s in scorers}
        self._thresholds = fitted | self._overridden(fitted, settings)
        self._by_tag = {
            tag: self._overridden(self._thresholds, chosen, f"tag_thresholds.{tag}.")
            for tag, chosen in sorted(settings.tag_thresholds.items())
        }
        deciding = [getattr(settings, name) for name in _DECIDING]
        for tag, own in [(None, self._thresholds), *self._by_tag.items()]:
            deciding += [(tag, self._scorers[key].name, each) for key, each in own.items()]
        self.version = hashlib.sha256(repr(deciding).encode()).hexdigest()[:12]

    def decide(
        self,
        scored: Scored,
        stage: Stage,
        tags: Sequence[str] = (),
        findings: Sequence[Finding] = (),
    ) -> Decision:
        """`findings` are what the rules found."""
        assessment = scored.assessment
        fields = {name: getattr(assessment, name) for name in _ASSESSED}
        fields["findings"] = (*findings, *assessment.findings)
        if (choice := self._settings.on_undecided) != "pass" and _has_undecided(assessment):
            finding = Finding(
                rule=UNDECIDED_RULE,
                message=f'some claims are undecided, and on_undecided is "{choice}"',
                advice="Ask for answers that keep to the sources' words, or use a deeper scorer.",
            )
            fields["findings"] += (finding,)
        grounds = [*map(_action_of_rule, findings), *_grounds(scored.own, self._settings)]
        for earlier in scored.standing:
            grounds += [self._by_risk(earlier, tags), *_grounds(earlier.own, self._settings)]
        return Decision(
            **fields,
            stage=stage,
            scorer=scored.scorer.name,
            settings_version=self.version,
            min_action=strictest(grounds),
            action=strictest([*grounds, self._by_risk(scored, tags)]),
        )

    def thresholds(self, scorer: Scorer) -> Thresholds:
        """For answers whose tags have none of their own."""
        return self._thresholds[id(scorer)]

    def refuse_unknown_scorers(self) -> None:
        """For a live guard, where a threshold under a misspelt name would never act."""
        # One settings file may serve guards with any built-in scorer.
        known = {*(scorer.name for scorer in self._scorers.values()), "quick", "local", "learned"}
        has_hf = any(name.startswith("hf:") for name in known)
        by_tag = {f"tag_thresholds.{tag}.": t for tag, t in self._settings.tag_thresholds.items()}
        for place, chosen in {"": self._settings, **by_tag}.items():
            for setting in ("flag_at", "block_at"):
                value = getattr(chosen, setting)
                others = value.keys() - known if isinstance(value, dict) else ()
                if unknown := [name for name in others if has_hf or not name.startswith("hf:")]:
                    lacking = f"this guard has no scorer {min(unknown)!r}"
                    raise ConfigError(f"{place}{setting}: {lacking}")

    def blamed(self, claims: Iterable[Claim]) -> list[Claim]:
        """Those that a repair must get rid of."""
        strict = self._settings.on_undecided == "block"
        return [claim for claim in claims if claim.faulty or (strict and claim.undecided)]

    def _by_risk(self, scored: Scored, tags: Sequence[str]) -> Action:
        """Where several of the tags have thresholds of their own, the strictest hold."""
        key, risk = id(scored.scorer), scored.own.risk
        if risk is None or scored.own.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS):
            return Action.PASS
        own = [self._by_tag[tag][key] for tag in tags if key in self._by_tag.get(tag, ())]
        reached = (
            2 if risk >= block_at else int(risk >= flag_at)
            for flag_at, block_at in own or [self._thresholds[key]]
        )
        return _MILDEST_FIRST[max(reached)]

    def _overridden(
        self, defaults: dict[int, Thresholds], chosen: Settings | TagThresholds, place: str = ""
    ) -> dict[int, Thresholds]:
        """The thresholds of the scorers for which `chosen` has any."""
        for setting in ("flag_at", "block_at"):
            plain = isinstance(getattr(chosen, setting), float)
            if plain and not getattr(self._last_inline, "gives_risk", True):
                raise ConfigError(
                    f"{place}{setting} is a threshold on risk, and a judge gives none"
                )
        result = {}
        for key, default in defaults.items():
            flag_at = self._chosen(chosen.flag_at, self._scorers[key])
            block_at = self._chosen(chosen.block_at, self._scorers[key])
            if flag_at is None and block_at is None:
                continue
            # A default gives way to the threshold that the user chose.
            if block_at is None:
                block_at = max(default.block_at, flag_at or 0)
            if flag_at is None:
                flag_at = min(default.flag_at, block_at)
            if flag_at > block_at:
                raise ConfigError(f"{place}flag_at ({flag_at}) is above block_at ({block_at})")
            result[key] = Thresholds(flag_at, block_at)
        return result

    def _chosen(self, setting: Threshold, scorer: Scorer) -> float | None:
        if isinstance(setting, dict):
            return setting.get(scorer.name)
        return setting if scorer is self._last_inline else None


def _action_of_rule(finding: Finding) -> Action:
    return _BY_RULE.get(finding.rule, Action.PASS)


def _has_undecided(assessment: Assessment) -> bool:
    if assessment.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS):
        return False
    claims = assessment.claims
    return assessment.grounding == Grounding.UNDECIDED or any(c.undecided for c in claims)


def _grounds(assessment: Assessment, settings: Settings) -> Iterator[Action]:
    """Every reason to act besides the risk, as the action that it calls for."""
    yield from map(_action_of_rule, assessment.findings)
    if assessment.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS):
        return
    statuses = {claim.status for claim in assessment.claims}
    if assessment.grounding == Grounding.UNCHECKED or ClaimStatus.UNCHECKED in statuses:
        yield Action(settings.on_unchecked)
    if _has_undecided(assessment):
        yield Action(settings.on_undecided)

    if assessment.risk is None:
        for claim in (claim for claim in assessment.claims if claim.faulty):
            yield _BY_SEVERITY[claim.severity] if claim.severity else _BY_STATUS[claim.status]
        if assessment.grounding == Grounding.UNSUPPORTED:
            yield Action.FLAG

    for score, least in (
        (assessment.faithfulness, settings.min_faithfulness),
        (assessment.relevancy, settings.min_relevancy),
    ):
        if score is not None and least is not None and score < least:
            yield Action.FLAG
