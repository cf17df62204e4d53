"""What a model makes of one claim."""

from __future__ import annotations

from typing import NamedTuple

from rag_guard.types.assessment import Evidence, Span


class Belief(NamedTuple):
    unsupported: float
    """The log odds against support, in the sources that support it best."""
    contradicted: float | None = None
    """The log odds of a contradiction, if the model has a label for that."""
    evidence: tuple[Evidence, ...] = ()
    marks: tuple[Span, ...] = ()
    complete: bool = True
    """Whether every source was read, or had no need to be."""

    @property
    def conflicts(self) -> bool:
        return self.unsupported > 0 and (self.contradicted or 0) > 0
