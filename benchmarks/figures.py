"""What a detector made of each answer, and the figures that follow from it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks import stats
from benchmarks.cases import Case
from benchmarks.stats import Estimate
from rag_guard.types.assessment import Claim, ClaimStatus, Grounding, Span
from rag_guard.types.exchange import Exchange
from rag_guard.types.verdict import Action, Verdict

_WORD = re.compile(r"\w+")
_LOWEST = -1.0


@dataclass(frozen=True)
class Result:
    """One detector on one case."""

    case: Case
    flagged: bool
    """Flagged or blocked."""
    rank: float | None
    """Higher is more suspect. `None` where the detector gave nothing to rank by."""
    spans: tuple[Span, ...] = ()
    verdict: Verdict | None = None
    """`None` for the baseline."""

    @classmethod
    def of(cls, case: Case, verdict: Verdict) -> Result:
        claimless = verdict.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS)
        faults = [claim for claim in verdict.claims if claim.faulty]
        return cls(
            case,
            flagged=verdict.action != Action.PASS,
            rank=_LOWEST if claimless else verdict.risk,
            spans=tuple(span for c in faults for span in c.marks or [Span(c.start, c.end)]),
            verdict=verdict,
        )

    @property
    def unchecked(self) -> bool:
        return self.verdict is not None and self.verdict.grounding == Grounding.UNCHECKED

    @property
    def blocked(self) -> bool:
        return self.verdict is not None and self.verdict.action == Action.BLOCK

    @property
    def caught(self) -> bool:
        """A fault that was flagged only because it went unchecked earns no credit."""
        return self.case.faulty and self.flagged and not self.unchecked

    @property
    def good(self) -> bool:
        return not (self.case.faulty or self.case.abstains)


Results = Sequence[Result]
Figure = Callable[[Results], Estimate | None]


def unseen_words(exchange: Exchange) -> tuple[int, tuple[Span, ...]]:
    """The baseline: how many distinct words are in neither passages nor question, and where."""
    seen = {w.lower() for w in _WORD.findall(" ".join([exchange.question, *exchange.passages]))}
    unseen = [word for word in _WORD.finditer(exchange.answer) if word[0].lower() not in seen]
    return len({word[0].lower() for word in unseen}), tuple(Span(*word.span()) for word in unseen)


def baseline(cases: Iterable[Case], fit: Iterable[Case]) -> list[Result]:
    """Count unseen words, and flag above the count that spares 95% of `fit`'s good answers."""
    counts = [unseen_words(c.exchange)[0] for c in fit if not (c.faulty or c.abstains)]
    most = stats.ceiling(counts, 0.05)
    results = []
    for case in cases:
        count, spans = unseen_words(case.exchange)
        results.append(Result(case, count > most, count, spans if count > most else ()))
    return results


def recall(results: Results) -> Estimate | None:
    return _share([r for r in results if r.case.faulty], lambda r: r.caught)


def withheld(results: Results) -> Estimate | None:
    return _share([r for r in results if r.case.faulty and r.verdict], lambda r: r.blocked)


def flagged_and_served(results: Results) -> Estimate | None:
    return _share([r for r in results if r.case.faulty], lambda r: r.caught and not r.blocked)


def called_supported(results: Results) -> Estimate | None:
    return _share(
        [r for r in results if r.case.faulty and r.verdict],
        lambda r: r.verdict is not None and r.verdict.grounding == Grounding.SUPPORTED,
    )


def coverage(results: Results) -> Estimate | None:
    return _share_of_claims(results, lambda c: c.faulty or c.status == ClaimStatus.SUPPORTED)


def good_claims_supported(results: Results) -> Estimate | None:
    good = [r for r in results if r.good]
    return _share_of_claims(good, lambda claim: claim.status == ClaimStatus.SUPPORTED)


def precision(results: Results) -> Estimate | None:
    return _share([r for r in results if r.flagged], lambda r: r.caught)


def good_flagged(results: Results) -> Estimate | None:
    return _share([r for r in results if r.good], lambda r: r.flagged)


def good_blocked(results: Results) -> Estimate | None:
    return _share([r for r in results if r.good and r.verdict], lambda r: r.blocked)


def abstentions(results: Results) -> Estimate | None:
    return _share(
        [r for r in results if r.case.abstains and r.verdict],
        lambda r: r.verdict is not None and r.verdict.grounding == Grounding.ABSTAINED,
    )


def auc(results: Results) -> Estimate | None:
    if not (ranked := _ranked(results)):
        return None
    return stats.auc(_weights(ranked), *_labels_and_ranks(ranked))


def calibration_error(results: Results) -> Estimate | None:
    risky = [r for r in results if r.verdict and r.verdict.risk is not None and r.rank != _LOWEST]
    return stats.calibration_error(_weights(risky), *_labels_and_ranks(risky)) if risky else None


def span_f1(results: Results) -> Estimate | None:
    """F1 over characters, pooled over the answers."""
    if not any(r.case.spans for r in results):
        return None
    pairs = [(_characters(r.spans), _characters(r.case.spans)) for r in results]
    counts = np.array([(len(found & true), len(found), len(true)) for found, true in pairs])
    return stats.f1(_weights(results), *counts.T)


def f1_threshold(fit: Results) -> float | None:
    """The rank from which flagging gives the best F1 on `fit`; `None` for a judge."""
    ranked = _ranked(fit)
    return stats.best_f1_threshold(*_labels_and_ranks(ranked)) if ranked else None


def example_f1(results: Results, threshold: float | None) -> Estimate | None:
    """F1 over answers. Without a threshold, the guard's actions stand."""
    if all(r.unchecked for r in results):
        return None
    if threshold is None:
        raised = [r.flagged for r in results]
    else:
        raised = [r.flagged if r.rank is None else r.rank >= threshold for r in results]
    found = [
        alarm and not (r.unchecked and r.case.faulty)
        for r, alarm in zip(results, raised, strict=True)
    ]
    true = [r.case.faulty for r in results]
    return stats.f1(_weights(results), np.logical_and(found, true), found, true)


def _ranked(results: Results) -> Results:
    """The results that have a rank; none if it is only the abstentions of a judge that do."""
    ranked = [r for r in results if r.rank is not None]
    return ranked if any(r.rank != _LOWEST for r in ranked) else []


def _labels_and_ranks(results: Results) -> tuple[list[bool], stats.Floats]:
    return [r.case.faulty for r in results], np.array([r.rank for r in results], float)


def _share(results: Results, holds: Callable[[Result], bool]) -> Estimate | None:
    if not results:
        return None
    return stats.ratio(_weights(results), [holds(r) for r in results], np.ones(len(results)))


def _share_of_claims(results: Results, holds: Callable[[Claim], bool]) -> Estimate | None:
    claims = [r.verdict.claims if r.verdict else () for r in results]
    if not any(claims):
        return None
    counts = [sum(map(holds, each)) for each in claims]
    return stats.ratio(_weights(results), counts, [len(each) for each in claims])


def _weights(results: Results) -> stats.Floats:
    return stats.resample([r.case.source for r in results])


def _characters(spans: Iterable[Span]) -> set[int]:
    return {position for span in spans for position in range(*span)}
