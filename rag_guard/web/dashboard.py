"""The dashboard with its charts by day or hour, and the same figures for Prometheus.

A day or an hour is one unit wide and a plot is 100 high. The page stretches that to fit, and sets
the labels as text beside it, so that they keep their size on a phone. A day without a measurement
leaves a gap.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from fastapi import APIRouter, Depends, Request, Response

from rag_guard._util import display
from rag_guard.monitoring.prometheus import exposition
from rag_guard.monitoring.status import health
from rag_guard.monitoring.trends import TimeSlot, Trends, periods, trends
from rag_guard.types.verdict import Action
from rag_guard.web.access import reviewer, scraper
from rag_guard.web.site import address, in_address, page, site_of

_Format = Callable[[float | None], str]
_Values = Sequence[float | None]

_STEPS = 4
_DOUBTED = "&action=flag_or_block"
# With more days than this, their figures would make the page slow.
_MOST_HINTS = 120
router = APIRouter()


class Series(NamedTuple):
    name: str
    colour: str
    values: _Values


class Shape(NamedTuple):
    series: Series
    path: str
    dots: str = ""


class Chart(NamedTuple):
    title: str
    bars: bool
    shapes: list[Shape]
    """Empty if nothing was measured."""
    ticks: list[str]
    """From the top down."""
    dates: list[str]
    hints: dict[int, str]
    """For each day that has a measurement, and so a link."""
    empty: str
    narrow: str | None = ""
    """What its links add to the list of a day's answers. None: they list those that wait."""


def chart(
    title: str,
    days: Sequence[str],
    series: Sequence[Series],
    show: _Format,
    *,
    bars: bool = False,
    top: float | None = None,
    unit: float = 1,
    whole: bool = False,
    empty: str = "Nothing was measured in this period.",
) -> Chart:
    """Lines, or stacked bars. Ticks are round in `unit`s, and `whole` keeps them whole numbers."""
    columns = list(zip(*(each.values for each in series), strict=True))
    measured = [[value for value in column if value is not None] for column in columns]
    highest = max((sum(day) if bars else max(day) for day in measured if day), default=None)
    if highest is None:
        return Chart(title, bars, [], [], [], {}, empty)
    top = top or _STEPS * unit * _round_up(max(highest / unit / _STEPS, whole) or 0.25, whole)
    hints = {n: "" for n, values in enumerate(measured) if values and (any(values) or not bars)}
    for n in hints if len(days) <= _MOST_HINTS else ():
        hints[n] = "\n".join([days[n], *(f"{e.name}: {show(e.values[n])}" for e in series)])
    return Chart(
        title,
        bars,
        _bars(series, top) if bars else [_line(each, top) for each in series],
        [show(top * step / _STEPS) if step else "0" for step in range(_STEPS, -1, -1)],
        [days[n] for n in sorted({0, len(days) // 2, len(days) - 1})],
        hints,
        empty,
    )


def _round_up(step: float, whole: bool) -> float:
    power = 10.0 ** math.floor(math.log10(step))
    factors = (1, 2, 3, 5, 10) if whole and power < 10 else (1, 1.5, 2, 2.5, 3, 4, 5, 7.5, 10)
    return next(factor * power for factor in factors if factor * power >= step * (1 - 1e-9))


def _line(series: Series, top: float) -> Shape:
    padded = [None, *series.values, None]
    path, dots = [], []
    for day, value in enumerate(series.values):
        if value is not None:
            point = f"{day + 0.5} {100 - 100 * value / top:.2f}"
            before, after = padded[day], padded[day + 2]
            path.append(f"{'M' if before is None else 'L'}{point}")
            if before is None or after is None:
                dots.append(f"M{point}h0")
    return Shape(series, "".join(path), "".join(dots))


def _bars(series: Sequence[Series], top: float) -> list[Shape]:
    floors, shapes = [100.0] * len(series[0].values), []
    for each in series:
        path = []
        for day, value in enumerate(each.values):
            if value:
                height = 100 * value / top
                path.append(f"M{day + 0.12:.2f} {floors[day]:.2f}v-{height:.2f}h.76v{height:.2f}z")
                floors[day] -= height
        shapes.append(Shape(each, "".join(path)))
    return shapes


@router.get("/dashboard", dependencies=[Depends(reviewer)])
def dashboard(request: Request, days: int = 30, tag: str = "") -> Response:
    site = site_of(request)
    found = trends(site.store, days=days, tag=tag or None)
    listed = partial(address, request, "/answers", tag=tag)
    # A day is named by its date, which `until` takes in whole.
    ends = [f"{s.end:%Y-%m-%dT%H:%M}" if found.hourly else in_address(s.start) for s in found.slots]
    starts = [in_address(slot.start) for slot in found.slots]
    return page(
        request,
        "dashboard.html",
        trends=found,
        health=health(site.store, site.settings),
        charts=_charts(found),
        answers=partial(listed, since=starts[0]),
        links=[listed(since=start, until=end) for start, end in zip(starts, ends, strict=True)],
        queues=[listed(review="pending", until=end) for end in ends],
        last_24_hours=in_address(datetime.fromtimestamp(periods(1).start, UTC)),
        days=days,
        tag=tag,
    )


@router.get("/metrics", dependencies=[Depends(scraper)])
def metrics(request: Request) -> Response:
    site = site_of(request)
    body, content_type = exposition(site.store, site.settings)
    return Response(body, media_type=content_type)


def _charts(found: Trends) -> list[Chart]:
    days = found.slots
    dates = [f"{d.start:%H:%M}" if found.hourly else f"{d.start.day} {d.start:%b}" for d in days]

    def series(name: str, colour: str, field: str) -> Series:
        return Series(name, colour, [getattr(day, field) for day in days])

    answers = [Series(display.words(a), a, [day.actions[a] for day in days]) for a in Action]
    passed = [series("Pass", "pass", "pass_rate")]
    stopped = [series(display.words(n), n, f"{n}_rate") for n in ("flag", "block", "unchecked")]
    faithful = [
        series("Faithfulness", "accent", "faithfulness"),
        series("Coverage", "flag", "coverage"),
    ]
    times = [series("Pipeline", "accent", "latency_ms"), series("Check", "pass", "check_ms")]
    size = [series("Items", "accent", "queue_size")]
    age = [series("Oldest item", "accent", "queue_age_seconds")]
    oldest = max(day.queue_age_seconds or 0 for day in days)
    unit = next((size for size in (86_400, 3_600, 60) if oldest > 4 * size), 1)
    charts = [
        chart("Answers", dates, answers, display.number, bars=True, whole=True),
        chart("Pass rate", dates, passed, display.percent, top=1),
        chart("Flag and block rates", dates, stopped, display.percent)._replace(narrow=_DOUBTED),
        chart("Faithfulness and coverage", dates, faithful, display.score, top=1),
        chart("Mean latency", dates, times, display.milliseconds),
    ]
    if found.hourly:  # The rest is kept by day.
        return charts
    queue = (
        chart("Queue size", dates, size, display.number, bars=True, whole=True),
        chart("Queue age", dates, age, display.duration, unit=unit, empty="Nothing has waited."),
    )
    return [*charts, _spend(days, dates), *(each._replace(narrow=None) for each in queue)]


def _spend(days: Sequence[TimeSlot], dates: Sequence[str]) -> Chart:
    """In dollars only if every day's calls had a price, since an unpriced call is not free."""
    spent = [day.judge if day.judge and day.judge.tokens else None for day in days]
    if any(spent) and all(each.usd for each in spent if each):
        usd = [Series("Spend", "accent", [each.usd if each else None for each in spent])]
        return chart("Judge spend", dates, usd, display.dollars, bars=True)
    used = [Series("Tokens", "accent", [each.tokens if each else None for each in spent])]
    empty = "No judge was called in this period." if days[0].judge else "It is not kept by tag."
    title = "Judge spend, in tokens" if any(spent) else "Judge spend"
    return chart(title, dates, used, display.number, bars=True, whole=True, empty=empty)
