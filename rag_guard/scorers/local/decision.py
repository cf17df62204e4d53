"""Picks the claims that the model reads, and joins its opinions with what `quick` found."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rag_guard._util import deadline
from rag_guard.scorers.local.model import Opinion
from rag_guard.scorers.local.premise import Passages, windows
from rag_guard.scorers.quick import Analysis, ClaimRisk, Reading, combined, unproven
from rag_guard.scorers.text import detect_language
from rag_guard.types.assessment import Assessment, Claim, ClaimStatus, Evidence, Thresholds
from rag_guard.types.exchange import Exchange, Model

Reader = Callable[[Iterable[tuple[str, str]]], list[Opinion]]

_SHORT = 60
"""Characters. So few words can all be in the passages and yet be said of something else."""

FITTED = Path(__file__).with_name("fitted.json")

_QUOTE = 160
_SURE = 0.1
"""The most risk of a claim that is called supported on the model's word."""
_UNSURE = "the model cannot tell whether the sources say it"


class SecondOpinion(NamedTuple):
    """The model's opinion on a claim, and the evidence that it read."""

    opinion: Opinion
    evidence: tuple[Evidence, ...]


def is_open(analysis: Analysis) -> list[bool]:
    """For each claim, whether it is a matter of meaning, and in English as its evidence is."""

    def can_read(reading: Reading) -> bool:
        if reading.final or detect_language(reading.text, analysis.language) not in ("en", None):
            return False
        used = [evidence.passage for evidence in reading.claim.evidence[:1]]
        return any(_is_english(analysis, n) for n in used or analysis.passages)

    return [can_read(reading) for reading in analysis.readings]


def in_doubt(analysis: Analysis, doubt_from: float) -> list[int]:
    """The open claims that are not plainly supported, by index."""

    def doubted(reading: Reading) -> bool:
        plain = reading.claim.status == ClaimStatus.SUPPORTED and reading.grade.risk < doubt_from
        return len(reading.text) <= _SHORT or not plain

    claims = enumerate(zip(analysis.readings, is_open(analysis), strict=True))
    return [index for index, (reading, opened) in claims if opened and doubted(reading)]


def second_opinions(
    exchange: Exchange, analysis: Analysis, doubts: Sequence[int], read: Reader
) -> dict[int, SecondOpinion]:
    """Have each claim read against its own evidence. A long one is as weak as its weakest part."""
    if not doubts:
        return {}
    # Other passages are emptied, so that all keep their numbers.
    texts = [
        analysis.passages[number].text if _is_english(analysis, number) else ""
        for number in range(len(exchange.contexts))
    ]
    passages = Passages(texts)
    parts = []
    for index in doubts:
        for text in windows(analysis.readings[index].text):
            deadline.stop_if_late()
            parts.append((index, text, passages.premise(text, exchange.question)))
    opinions = read((premise.text, text) for _, text, premise in parts)
    found: dict[int, SecondOpinion] = {}
    for (index, _, premise), opinion in zip(parts, opinions, strict=True):
        if index not in found or opinion > found[index].opinion:
            found[index] = SecondOpinion(opinion, premise.evidence)
    return found


def _is_english(analysis: Analysis, number: int) -> bool:
    passage = analysis.passages.get(number)
    return passage is not None and passage.language in ("en", None)


class Fitted(Model):
    """What `training/local/fit.py` writes."""

    doubt_from: float
    """The model skips a long claim that `quick` calls supported, with less risk than this."""
    weights: dict[str, float]
    thresholds: Thresholds

    def claim_risk(self, features: Mapping[str, float]) -> float:
        odds = sum(self.weights[name] * value for name, value in features.items())
        return 1 / (1 + math.exp(-odds))


@cache
def fitted() -> Fitted:
    return Fitted.model_validate_json(FITTED.read_bytes())


def features(reading: Reading, second: SecondOpinion | None) -> dict[str, float]:
    """The inputs of the weights, for a claim that the model has read, or had no need to."""
    quick = _log_odds(reading.grade.risk)
    if second is None:
        return {"unread": 1, "unread_quick": quick}
    return {"read": 1, "quick": quick, "model": max(-8, min(second.opinion.unsupported, 8))}


def rescaled(risk: float, source: Thresholds, target: Thresholds) -> float:
    """The risk that leads to the same action under `target` as `risk` does under `source`."""
    if risk >= 1:
        return 1.0
    steps, onto = (0, *source, 1), (0, *target, 1)
    index = sum(risk >= threshold for threshold in source)
    share = (risk - steps[index]) / (steps[index + 1] - steps[index])
    return onto[index] + share * (onto[index + 1] - onto[index])


def _log_odds(chance: float) -> float:
    chance = max(0.001, min(chance, 0.999))
    return math.log(chance / (1 - chance))


def decide(
    exchange: Exchange,
    analysis: Analysis,
    seconds: Mapping[int, SecondOpinion],
    fitted: Fitted,
    quick_thresholds: Thresholds,
) -> Assessment:
    """The assessment, given the model's opinions by the index of their claim.

    A claim that is not open to the model stays as `quick` left it. The model's word is no proof,
    so it can flag an answer, but not block one.
    """

    def kept(reading: Reading) -> ClaimRisk:
        risk = rescaled(reading.grade.risk, quick_thresholds, fitted.thresholds)
        least = fitted.thresholds.flag_at if reading.claim.faulty else 0
        return reading.grade._replace(risk=max(risk, least))

    quick, readings, opened = analysis.assessment, analysis.readings, is_open(analysis)
    grades = [
        ClaimRisk(unproven(fitted.claim_risk(features(reading, seconds.get(index)))))
        if opened[index]
        else kept(reading)
        for index, reading in enumerate(readings)
    ]
    total, least = combined(grades, analysis.unseen), fitted.thresholds.flag_at
    if total >= least:  # Where doubts add up to a flag, the riskiest claim is named for it.
        least = min(least, max(grade.risk for grade in grades))
    claims = []
    for index, (reading, grade) in enumerate(zip(readings, grades, strict=True)):
        claim, second = reading.claim.model_copy(update={"risk": grade.risk}), seconds.get(index)
        if second and not claim.faulty:
            claim = claim.model_copy(update={"evidence": second.evidence})
        if grade.risk >= least:
            claim = _faulty(claim, second, exchange)
        elif opened[index]:
            claim = _cleared(claim, second)
        claims.append(claim)
    return Assessment.of(
        claims,
        risk=total,
        findings=quick.findings,
        relevancy=quick.relevancy,
        relevancy_method=quick.relevancy_method,
    )


def _cleared(claim: Claim, second: SecondOpinion | None) -> Claim:
    """`claim` as supported, if one of the two says so and the other does not object."""
    if second is None and not claim.faulty:
        return claim
    entailed = second is not None and second.opinion.unsupported < 0
    sure = entailed and (claim.status == ClaimStatus.SUPPORTED or (claim.risk or 0) <= _SURE)
    status, reason = (ClaimStatus.SUPPORTED, "") if sure else (ClaimStatus.UNDECIDED, _UNSURE)
    return claim.model_copy(update={"status": status, "reason": reason, "kind": None, "marks": ()})


def _faulty(claim: Claim, second: SecondOpinion | None, exchange: Exchange) -> Claim:
    """`claim` as a fault. A reason from `quick` is kept, since it names the very words."""
    if claim.faulty:
        return claim
    status, kind, reason = ClaimStatus.UNSUPPORTED, "invented", "no passage says this"
    if second and second.evidence:
        best = second.evidence[0]
        quote = " ".join(exchange.contexts[best.passage].text[best.start : best.end].split())
        quote = quote if len(quote) <= _QUOTE else f"{quote[:_QUOTE]}…"
        kind, reason = "meaning", f'does not follow from passage {best.passage + 1}: "{quote}"'
        if second.opinion.unsupported > 0 and second.opinion.contradicted > 0:
            status = ClaimStatus.CONTRADICTED
            reason = f'conflicts with passage {best.passage + 1}: "{quote}"'
    return claim.model_copy(update={"status": status, "kind": kind, "reason": reason})
