"""Has a published classifier read the claims that `quick` leaves open, and decides on them."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from rag_guard._util.threads import Lock
from rag_guard.errors import needs_extra
from rag_guard.scorers import versions
from rag_guard.scorers.analysis import analysis_of
from rag_guard.scorers.hf import decision
from rag_guard.scorers.hf.belief import Belief
from rag_guard.scorers.hf.checkpoint import Checkpoint
from rag_guard.scorers.hf.network import Network
from rag_guard.scorers.hf.pairs import read_pairs
from rag_guard.scorers.hf.spans import read_spans
from rag_guard.scorers.hf.windows import firm_sources, weak_sources
from rag_guard.scorers.quick import Analysis, QuickScorer
from rag_guard.scorers.quick.signals import UNDECIDED
from rag_guard.types.assessment import Assessment
from rag_guard.types.exchange import Exchange


class HfScorer:
    """`quick`, plus the classifier in a folder, or at `owner/name[@revision]` on the hub."""

    deadline = 20.0

    def __init__(self, model: str, settings_file: Path | None = None) -> None:
        self.name = f"hf:{model}"
        self.checkpoint = Checkpoint(model, settings_file)
        # Only looked for: a process that leaves the scoring to a worker never imports them.
        with needs_extra("transformers"):
            for module in ("transformers", "torch"):
                if not find_spec(module):
                    raise ModuleNotFoundError(name=module)
        self.thresholds = QuickScorer().thresholds
        self._loading = Lock()
        self._opened: tuple[Network, str] | None = None

    def load(self) -> None:
        """Open the model, after a download if it is not in the cache."""
        self._open()

    def score(self, exchange: Exchange) -> Assessment:
        analysis = analysis_of(exchange)
        network, model = self._open()
        weights = None if network.convention.detects else decision.fitted()
        beliefs = beliefs_about(exchange, analysis, network, weights)
        assessment = decision.decide(analysis, beliefs, weights, self.thresholds.flag_at)
        return assessment.model_copy(update={"model": model})

    def _open(self) -> tuple[Network, str]:
        with self._loading:
            if self._opened is None:
                network = Network(self.checkpoint)
                fit = versions.digest(decision.FITTED, versions.of_quick())
                self._opened = network, f"{self.checkpoint.version()}+{fit}"
            return self._opened


def beliefs_about(
    exchange: Exchange,
    analysis: Analysis,
    network: Network,
    weights: decision.EntailmentWeights | None,
) -> dict[int, Belief]:
    """By the index of the claim.

    No model can tell the user's own case from a price that the user made up. So weak sources
    never support a claim here, but one that they bear out is left to `quick`, which can tell.
    """
    read = read_spans if network.convention.by_token else read_pairs
    indexes, firm = decision.open_claims(analysis), firm_sources(exchange)
    if not (indexes and firm):
        return {}
    beliefs = read(network, exchange, analysis, indexes, firm)
    beliefs = decision.tempered(beliefs, exchange, detects=weights is None)

    def is_raised(index: int) -> bool:
        reading = analysis.readings[index]
        risk = decision.graded(reading, beliefs[index], weights).risk
        return risk > max(reading.grade.risk, UNDECIDED)

    raised, weak = list(filter(is_raised, beliefs)), weak_sources(exchange)
    if not (raised and weak):
        return beliefs
    again = read(network, exchange, analysis, raised, [*weak, *firm])
    excused = {
        n
        for n, belief in again.items()
        if belief.unsupported < 0 or not (belief.complete or belief.conflicts)
    }
    return {n: belief for n, belief in beliefs.items() if n not in excused}
