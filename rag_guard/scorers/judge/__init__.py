"""A language model as the judge of claims, through any OpenAI-compatible endpoint."""

from rag_guard.scorers.judge.client import JudgeClient
from rag_guard.scorers.judge.failure import BUDGET_SPENT, JudgeError
from rag_guard.scorers.judge.scorer import Judge

__all__ = ["BUDGET_SPENT", "Judge", "JudgeClient", "JudgeError"]
