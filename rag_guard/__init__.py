"""Stops a RAG application from serving answers that its sources do not support."""

from typing import TYPE_CHECKING, Any

from rag_guard.check.request import CheckOptions, read_messages
from rag_guard.check.streams import AsyncGuardedStream, GuardedStream
from rag_guard.errors import (
    BatchPending,
    ConfigError,
    GuardError,
    InputError,
    LabelConflict,
    MissingExtraError,
    StoreError,
)
from rag_guard.evaluation.variants import assign_variant
from rag_guard.guard import Guard
from rag_guard.privacy.masking import Masker
from rag_guard.scorers.judge import Judge
from rag_guard.scorers.quick import QuickScorer
from rag_guard.scorers.text import RELEVANT, relevance
from rag_guard.store.reviews import ReviewItem
from rag_guard.types.alerts import Alert
from rag_guard.types.assessment import (
    Assessment,
    Claim,
    ClaimStatus,
    Evidence,
    Finding,
    Grounding,
    Scorer,
    Thresholds,
)
from rag_guard.types.exchange import Exchange, Passage, ToolCall, Turn
from rag_guard.types.reasoning import without_reasoning
from rag_guard.types.record import ClaimLabel, Hop, Label, Pipeline, Record, Retrieved
from rag_guard.types.sinks import Delivery, Mirror, Score, Sink
from rag_guard.types.verdict import Action, AnswerBlocked, Served, Verdict

if TYPE_CHECKING:
    from rag_guard.evaluation import evaluate

__all__ = [
    "RELEVANT",
    "Action",
    "Alert",
    "AnswerBlocked",
    "Assessment",
    "AsyncGuardedStream",
    "BatchPending",
    "CheckOptions",
    "Claim",
    "ClaimLabel",
    "ClaimStatus",
    "ConfigError",
    "Delivery",
    "Evidence",
    "Exchange",
    "Finding",
    "Grounding",
    "Guard",
    "GuardError",
    "GuardedStream",
    "Hop",
    "InputError",
    "Judge",
    "Label",
    "LabelConflict",
    "Masker",
    "Mirror",
    "MissingExtraError",
    "Passage",
    "Pipeline",
    "QuickScorer",
    "Record",
    "Retrieved",
    "ReviewItem",
    "Score",
    "Scorer",
    "Served",
    "Sink",
    "StoreError",
    "Thresholds",
    "ToolCall",
    "Turn",
    "Verdict",
    "assign_variant",
    "evaluate",
    "read_messages",
    "relevance",
    "without_reasoning",
]


def __getattr__(name: str) -> Any:
    # On first use, since an application that only serves never needs it.
    if name == "evaluate":
        from rag_guard.evaluation import evaluate

        return evaluate
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
