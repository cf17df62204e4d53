"""The default scorer: it compares words and values, and needs no model."""

from rag_guard.scorers.quick.doubts import combined
from rag_guard.scorers.quick.scorer import Analysis, QuickScorer, Reading

__all__ = ["Analysis", "QuickScorer", "Reading", "combined"]
