"""Offline evaluation: metrics, runs, gates, comparisons and data sets."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rag_guard.evaluation.comparison import compare, pairwise
    from rag_guard.evaluation.engine import evaluate
    from rag_guard.evaluation.gates import check_gates
    from rag_guard.evaluation.run import Run

__all__ = ["Run", "check_gates", "compare", "evaluate", "pairwise"]

# On first use, so that `rag-guard check` does not load the metrics.
_MODULES = {
    "Run": "run",
    "check_gates": "gates",
    "compare": "comparison",
    "evaluate": "engine",
    "pairwise": "comparison",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
