"""The default scorer: it compares words and values, and needs no model."""

from rag_guard.scorers.quick.grading import ClaimRisk, combined, unproven
from rag_guard.scorers.quick.scorer import Analysis, QuickScorer, Reading

__all__ = ["Analysis", "ClaimRisk", "QuickScorer", "Reading", "combined", "unproven"]
