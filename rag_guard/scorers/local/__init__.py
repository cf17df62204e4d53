"""`quick`, plus an entailment model on the claims that it leaves in doubt."""

from rag_guard.scorers.local.hub import ModelError
from rag_guard.scorers.local.scorer import LocalScorer

__all__ = ["LocalScorer", "ModelError"]
