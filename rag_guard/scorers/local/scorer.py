"""Sends the claims that `quick` leaves in doubt to the model, and decides on them."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from rag_guard.assessment import Assessment, Claim, ClaimStatus
from rag_guard.errors import ConfigError
from rag_guard.exchange import Exchange
from rag_guard.scorers.local import hub, risk
from rag_guard.scorers.local.doubts import Second, in_doubt, readable, second_opinions
from rag_guard.scorers.local.model import Model, import_runtime
from rag_guard.scorers.quick import Analysis, QuickScorer
from rag_guard.threads import ForkSafe

_NOT_ENGLISH = "the model reads only English, so other text was compared by words and values alone"
_MOST_THREADS = 4
_QUOTE = 160
_CLEARED = {"status": ClaimStatus.SUPPORTED, "reason": "", "kind": None, "marks": ()}


class LocalScorer(ForkSafe):
    """`quick`, plus an entailment model that runs in this process.

    `model` is a folder with `model.onnx`, `tokenizer.json` and `config.json`, to use in place of
    the default model. `threads` bounds the cores that the model takes, however many checks run
    at once: by default half of them, and at most four.
    """

    name = "local"

    def __init__(
        self, model: str | os.PathLike[str] | None = None, *, threads: int | None = None
    ) -> None:
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ConfigError(f"threads: give a whole number from 1, not {threads!r}")
        self._folder = None if model is None else Path(model).expanduser().resolve()
        if self._folder and not self._folder.is_dir():
            raise ConfigError(f"model: {self._folder} is not a folder")
        import_runtime()
        self._threads = threads or max(1, min(_cores() // 2, _MOST_THREADS))
        self._fitted = risk.fitted()
        self.thresholds = self._fitted.thresholds
        self._model_name = self._folder.name if self._folder else hub.name()
        self._quick = QuickScorer()
        self._model: Model | None = None
        super().__init__()

    def _reset(self) -> None:
        self._loading = threading.Lock()

    def load(self) -> None:
        """Open the model. The default one is first downloaded and built, unless it is cached."""
        self._loaded().open()

    def score(self, exchange: Exchange) -> Assessment:
        analysis = self._quick.analyse(exchange)
        if not analysis.readings:
            return analysis.assessment
        doubts = in_doubt(analysis, self._fitted.doubt_from)
        seconds = second_opinions(exchange, analysis, doubts, self._loaded().read)
        return self.decide(exchange, analysis, seconds)

    def decide(
        self, exchange: Exchange, analysis: Analysis, seconds: dict[int, Second]
    ) -> Assessment:
        """The assessment, given the model's opinions by the index of their claim."""
        quick, english = analysis.assessment, readable(analysis)
        # Where the model cannot help, what `quick` found stands.
        standing = [r.certain or not ok for r, ok in zip(analysis.readings, english, strict=True)]
        claims = [
            self._kept(claim) if stands else self._weighed(claim, seconds.get(index))
            for index, (claim, stands) in enumerate(zip(quick.claims, standing, strict=True))
        ]
        if all(standing):
            total = None if quick.risk is None else self._rescaled(quick.risk)
        else:
            total = self._fitted.answer_risk([c.risk for c in claims if c.risk is not None])
            least = self._least_faulty_risk(claims, total)
            for index, claim in enumerate(claims):
                if (claim.risk or 0) >= least:
                    claims[index] = _faulty(claim, seconds.get(index), exchange)
                elif not standing[index]:
                    claims[index] = claim.model_copy(update=_CLEARED)
        return Assessment.of(
            claims,
            risk=total,
            findings=quick.findings,
            relevancy=quick.relevancy,
            relevancy_method=quick.relevancy_method,
            cause=quick.cause or (None if all(english) else _NOT_ENGLISH),
            model=self._model_name,
        )

    def _loaded(self) -> Model:
        with self._loading:
            if self._model is None:
                self._model = self._open()
            return self._model

    def _open(self) -> Model:
        if self._folder:
            return Model(self._folder, self._threads)
        folder = hub.pull()
        try:
            return Model(folder, self._threads)
        except hub.ModelError as error:
            raise hub.ModelError(f"{error}. Delete that folder to have it built anew.") from error

    def _rescaled(self, quick_risk: float) -> float:
        return risk.rescaled(quick_risk, self._quick.thresholds, self.thresholds)

    def _kept(self, claim: Claim) -> Claim:
        if claim.risk is None:
            return claim
        least = self.thresholds.flag_at if claim.faulty else 0
        return claim.model_copy(update={"risk": max(self._rescaled(claim.risk), least)})

    def _weighed(self, claim: Claim, second: Second | None) -> Claim:
        features = risk.features(claim.risk or 0, second.opinion if second else None)
        evidence = second.evidence if second and not claim.faulty else claim.evidence
        return claim.model_copy(
            update={"risk": self._fitted.claim_risk(features), "evidence": evidence}
        )

    def _least_faulty_risk(self, claims: Sequence[Claim], total: float) -> float:
        """Where doubts add up to a flag, the riskiest claim is named for it."""
        flag_at = self.thresholds.flag_at
        return min(flag_at, max(c.risk or 0 for c in claims)) if total >= flag_at else flag_at


def _faulty(claim: Claim, second: Second | None, exchange: Exchange) -> Claim:
    """`claim` as a fault. A reason from `quick` is kept, since it names the very words."""
    if claim.faulty:
        return claim
    status, kind, reason = ClaimStatus.UNSUPPORTED, "invented", "no passage says this"
    if second and second.evidence:
        best = second.evidence[0]
        quote = " ".join(exchange.passages[best.passage][best.start : best.end].split())
        quote = quote if len(quote) <= _QUOTE else f"{quote[:_QUOTE]}…"
        kind, reason = "meaning", f'does not follow from passage {best.passage + 1}: "{quote}"'
        if second.opinion.unsupported > 0 and second.opinion.contradicted > 0:
            status = ClaimStatus.CONTRADICTED
            reason = f'conflicts with passage {best.passage + 1}: "{quote}"'
    return claim.model_copy(update={"status": status, "kind": kind, "reason": reason})


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
