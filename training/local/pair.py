"""One example for the entailment model."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Label(Enum):
    """Which of the model's outputs (contradiction, entailment, neutral) are right."""

    SUPPORTED = (False, True, False)
    CONTRADICTED = (True, False, False)
    INVENTED = (False, False, True)
    FAULTY = (True, False, True)


@dataclass(frozen=True)
class Pair:
    premise: str
    claim: str
    label: Label
