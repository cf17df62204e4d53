"""What the judge needs from a store, which scorers know nothing of."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol


class Usage(NamedTuple):
    """Tokens, by what they are billed as."""

    input: int = 0
    output: int = 0
    embedding: int = 0


Settle = Callable[[Usage], None]
"""Replaces a reservation by what the call really used."""


class Ledger(Protocol):
    """A cache and a budget. No method raises, or uses more than a little of the deadline."""

    def recall(self, key: str) -> str | None: ...

    def remember(self, key: str, value: str) -> None: ...

    def reserve(self, estimate: Usage) -> Settle | None:
        """Set budget aside for one call. `None` if there is not enough left."""


class NoLedger:
    """For a judge outside a guard: it remembers nothing and allows everything."""

    def recall(self, key: str) -> str | None:
        return None

    def remember(self, key: str, value: str) -> None:
        pass

    def reserve(self, estimate: Usage) -> Settle | None:
        return lambda used: None
