"""Figures as people read them. What was not measured is a dash."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rag_guard.types.exchange import Passage

DASH = "–"
_ORIGINS = {"system": "system prompt", "user": "typed by the user", "tool": "tool result"}


def percent(share: float | None) -> str:
    """Never 0% or 100% for a share that is not."""
    if share is None:
        return DASH
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share * 100:.1f}".removesuffix(".0") + "%"


def score(value: float | None) -> str:
    return DASH if value is None else f"{value:.2f}"


def number(value: float | None) -> str:
    return DASH if value is None else f"{value:,.0f}"


def dollars(value: float | None) -> str:
    if value is None:
        return DASH
    return f"${value:.4f}" if 0 < value < 0.01 else f"${value:,.2f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return DASH
    for unit, size, least in (("days", 86_400, 2), ("h", 3_600, 1), ("min", 60, 2), ("s", 1, 1)):
        if seconds >= size * least:
            return f"{_short(seconds / size)} {unit}"
    return f"{_short(seconds * 1_000)} ms"


def milliseconds(value: float | None) -> str:
    return duration(None if value is None else value / 1_000)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def moment(time: datetime) -> str:
    return f"{time.day} {time:%b %Y, %H:%M} UTC"


def words(name: str) -> str:
    return name.replace("_", " ").capitalize()


def origin(passage: Passage) -> str:
    """Where a passage came from, in fixed words. Empty for a plain document."""
    parts = [_ORIGINS.get(passage.origin)]
    if passage.call:
        parts += ["failed" * passage.call.failed, "replaced" * passage.call.replaced]
    return ", ".join(filter(None, [*parts, "unreadable" * (not passage.readable)]))


def call(passage: Passage, length: int = 200) -> str:
    """The tool that returned a passage, and the start of its arguments."""
    if not passage.call:
        return ""
    text = f"{passage.call.name} {passage.call.arguments}".strip()
    return text if len(text) <= length else text[:length] + "…"


def source(passage: Passage) -> str:
    return ": ".join(filter(None, (origin(passage), call(passage))))


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 1 if value >= 1 else 2):g}"


_ALL = (source, percent, score, number, dollars, duration, milliseconds, counted, moment, words)
FILTERS: dict[str, Callable[..., Any]] = {each.__name__: each for each in _ALL}
