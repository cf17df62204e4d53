"""Assigns users to the variants of a live experiment."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from uuid import UUID

from rag_guard.errors import InputError


def assign_variant(
    user_id: str | int | UUID,
    variants: Sequence[str] | Mapping[str, float],
    *,
    experiment: str = "",
) -> str:
    """The same variant for the same user, in every process and release.

    `variants` are names, or names with their weights. Each `experiment` splits users afresh.
    """
    if not isinstance(user_id, str | int | UUID) or user_id == "":
        raise InputError("user_id must be a string, a whole number or a UUID")
    weights = dict(variants) if isinstance(variants, Mapping) else dict.fromkeys(variants, 1.0)
    total = sum(weights.values())
    if isinstance(variants, str) or not 0 < total < math.inf or min(weights.values()) < 0:
        raise InputError("variants must be a list of names, or a mapping of names to weights")
    digest = hashlib.sha256(f"{experiment}/{user_id}".encode(errors="replace")).digest()
    point = int.from_bytes(digest[:6]) / 2**48 * total
    # Sorted, so that the order in which they are written moves nobody.
    *names, last = sorted(name for name in weights if weights[name])
    for name in names:
        if (point := point - weights[name]) < 0:
            return name
    return last
