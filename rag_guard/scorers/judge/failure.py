"""How a call to the judge fails."""

from __future__ import annotations

from rag_guard.errors import GuardError

LATE = "the judge missed the deadline"
GARBLED = "the judge's reply was not in the form asked for"
FILTERED = "the judge's content filter stopped it"
BUDGET_SPENT = "the judge's daily budget is spent"


class JudgeError(GuardError):
    """The judge gave nothing usable. `cause` is a fixed phrase, free of texts and keys."""

    def __init__(self, cause: str, retryable: bool = False) -> None:
        super().__init__(cause)
        self.cause = cause
        self.retryable = retryable
        """Whether the same call could succeed later."""
