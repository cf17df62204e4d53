"""The dashboard, and the same figures for Prometheus."""

from __future__ import annotations

from collections.abc import Sequence

from fastapi import APIRouter, Depends, Request, Response

from rag_guard._util import display
from rag_guard.monitoring.prometheus import exposition
from rag_guard.monitoring.status import health
from rag_guard.monitoring.trends import Day, trends
from rag_guard.types.verdict import Action
from rag_guard.web.access import reviewer, scraper
from rag_guard.web.charts import Chart, Series, chart
from rag_guard.web.site import page, site_of

router = APIRouter()


@router.get("/dashboard", dependencies=[Depends(reviewer)])
def dashboard(request: Request, days: int = 30, tag: str = "") -> Response:
    site = site_of(request)
    found = trends(site.store, days=days, tag=tag or None)
    return page(
        request,
        "dashboard.html",
        trends=found,
        health=health(site.store, site.settings),
        charts=_charts(found.days),
        days=days,
        tag=tag,
    )


@router.get("/metrics", dependencies=[Depends(scraper)])
def metrics(request: Request) -> Response:
    site = site_of(request)
    body, content_type = exposition(site.store, site.settings)
    return Response(body, media_type=content_type)


def _charts(days: Sequence[Day]) -> list[Chart]:
    dates = [day.date for day in days]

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
    return [
        chart("Answers", dates, answers, display.number, bars=True, whole=True),
        chart("Pass rate", dates, passed, display.percent, top=1),
        chart("Flag and block rates", dates, stopped, display.percent),
        chart("Faithfulness and coverage", dates, faithful, display.score, top=1),
        chart("Mean latency", dates, times, display.milliseconds),
        _spend(days),
        chart("Queue size", dates, size, display.number, bars=True, whole=True),
        chart("Queue age", dates, age, display.duration, unit=unit, empty="Nothing has waited."),
    ]


def _spend(days: Sequence[Day]) -> Chart:
    """In dollars only if every day's calls had a price, since an unpriced call is not free."""
    dates = [day.date for day in days]
    spent = [day.judge if day.judge and day.judge.tokens else None for day in days]
    if any(spent) and all(each.usd for each in spent if each):
        usd = [Series("Spend", "accent", [each.usd if each else None for each in spent])]
        return chart("Judge spend", dates, usd, display.dollars, bars=True)
    used = [Series("Tokens", "accent", [each.tokens if each else None for each in spent])]
    empty = "No judge was called in this period." if days[0].judge else "It is not kept by tag."
    title = "Judge spend, in tokens" if any(spent) else "Judge spend"
    return chart(title, dates, used, display.number, bars=True, whole=True, empty=empty)
