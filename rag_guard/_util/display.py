"""Figures and texts as people read them. What was not measured is a dash."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jinja2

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


def figure(value: float | None, sign: str = "") -> str:
    """A metric, or with the `sign` "+" a change in one."""
    return DASH if value is None else format(value, f"{sign}.3f")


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
    return excerpt(f"{passage.call.name} {passage.call.arguments}".strip(), length)


def excerpt(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + "…"


def source(passage: Passage) -> str:
    return ": ".join(filter(None, (origin(passage), call(passage))))


def split_at(text: str, spans: Iterable[tuple[int, int]]) -> Iterator[tuple[str, bool]]:
    """`text` in pieces, each with whether it is in a span. The last is the rest, and is in none."""
    at = 0
    for start, end in sorted(spans):
        if end > at:
            yield text[at : max(start, at)], False
            yield text[max(start, at) : end], True
            at = end
    yield text[at:], False


def templates(package: str) -> jinja2.Environment:
    """Those of a package, which escape all that they are given, with our formats as filters."""
    import jinja2

    found = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    numbers = (percent, score, figure, number, dollars, duration, milliseconds, counted)
    found.filters.update({each.__name__: each for each in (*numbers, source, moment, words)})
    return found


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 1 if value >= 1 else 2):g}"
