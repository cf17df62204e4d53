"""How a guard is doing, and what needs attention."""

from __future__ import annotations

import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from rag_guard.errors import StoreError
from rag_guard.monitoring import alerts
from rag_guard.monitoring.trends import Rates, Spend
from rag_guard.review.estimates import AuditSample, UngroundedRate
from rag_guard.settings import Settings
from rag_guard.store import Store, counters, owners, rollups, traffic
from rag_guard.store.counters import DAY
from rag_guard.store.queue_stats import QueueStatus, WorkStatus, queue_status, work_status
from rag_guard.types.alerts import Alert
from rag_guard.types.assessment import Grounding
from rag_guard.types.exchange import Model
from rag_guard.types.verdict import Action, Served

ESTIMATE_DAYS = 30
NEGLECTED_SECONDS = 300

# Counters of work that was lost or given up, and what to do about each.
_LOSSES = {
    "records_lost": "Records lost because the store failed for too long: {}. See the log.",
    "samples_shed": "Random samples dropped from a backlog: {}. Lower sample_rate or add workers.",
    "judge_skipped": "Judge calls skipped because the budget was spent: {}.",
    "background_unchecked": "Background checks that gave no result: {}.",
    "recheck_unchecked": "Second checks that gave no result: {}.",
    "alert_notices_lost": "Alerts given up after three days of failed delivery: {}.",
}
_ABSENT = (
    "Work is overdue for the application {}. Start it, or its `rag-guard worker --app`. "
    "If it was moved, or its on_flag renamed, run `rag-guard resend --adopt {}`."
)
_UNCOUNTED = (
    "The rates are out of date: many answers are not counted yet. "
    "If this lasts, start `rag-guard worker`."
)


class Budget(Model):
    """The judge's, for today (UTC)."""

    spent: Spend
    tokens: int | None
    usd: float | None


class Problem(Model):
    kind: str
    message: str


class Health(Model):
    """The part of the status that is quick to read, however long the queue."""

    guard: str
    store: str
    settings_file: str | None
    mode: str
    """That of the settings where this is read."""
    last_hour: Rates
    last_day: Rates
    jobs: tuple[WorkStatus, ...]
    deliveries: tuple[WorkStatus, ...]
    notices: tuple[WorkStatus, ...]
    budget: Budget
    totals: dict[str, float]
    """Sums over all answers ever stored."""
    counters: dict[str, float]
    """Over all time."""
    alerts: tuple[Alert, ...]
    problems: tuple[Problem, ...]


class Status(Health):
    ungrounded: UngroundedRate
    """Over the last 30 days."""
    queue: QueueStatus


def status(store: Store, settings: Settings) -> Status:
    found, first = health(store, settings), counters.today() - ESTIMATE_DAYS + 1
    with store.read() as connection:
        month = rollups.total(connection, store.guard, first)
    ungrounded = AuditSample.load(store, first).ungrounded_served(month)
    return Status(**dict(found), ungrounded=ungrounded, queue=queue_status(store))


def health(store: Store, settings: Settings) -> Health:
    guard, today, now, problems = store.guard, counters.today(), time.time(), []
    try:
        if not rollups.catch_up(store, rollups.READ_TIMEOUT):
            problems.append(("uncounted", _UNCOUNTED))
    except StoreError as error:
        problems.append(("store", f"The rates are out of date, because {error}."))
    with store.read() as connection:
        totals = rollups.total(connection, guard, 0)
        hour, day = (rollups.between(connection, guard, now - s, now) for s in (3_600, DAY))
        work = work_status(connection, guard)
        ever, lately, todays = (
            counters.totals(connection, guard, d) for d in (0, today - 1, today)
        )
        firing = alerts.watched(connection, guard)
        absent = owners.waiting(connection, guard, now - NEGLECTED_SECONDS)
    problems += _traffic_problems(store, settings, day, any_answers=bool(totals))
    problems += [("app_neglected", _ABSENT.format(app, shlex.quote(app))) for app in absent]

    # Where nobody is told of alerts, none is stored. They are shown all the same.
    for name, figure in alerts.measure(store, settings.alerts).items():
        if name not in firing and settings.alerts[name].broken_by(figure.value, firing=False):
            firing[name] = alerts.started(guard, name, settings.alerts[name], figure)
    problems += _work_problems(**work)
    for name, message in _LOSSES.items():
        if lately.get(name):
            problems.append((name, message.format(f"{lately[name]:,.0f} since yesterday")))

    limits = {"tokens": settings.judge_budget_tokens, "usd": settings.judge_budget_usd}
    return Health(
        guard=guard,
        store=store.place,
        settings_file=str(settings.settings_file) if settings.settings_file else None,
        mode=settings.mode,
        last_hour=Rates(**Rates.fields_of(hour)),
        last_day=Rates(**Rates.fields_of(day)),
        **work,
        budget=Budget(spent=Spend.of(todays), **limits),
        totals=dict(totals),
        counters=dict.fromkeys(_LOSSES, 0.0) | ever,
        alerts=tuple(firing.values()),
        problems=tuple(Problem(kind=kind, message=message) for kind, message in problems),
    )


def _work_problems(
    jobs: Sequence[WorkStatus], deliveries: Sequence[WorkStatus], notices: Sequence[WorkStatus]
) -> Iterator[tuple[str, str]]:
    kinds = (
        (jobs, "jobs", "{} jobs", "set aside", "that can run them"),
        (deliveries, "scores", "Scores for {}", "refused", "with that sink"),
        (notices, "alerts", "Alerts for {}", "given up", "with that setting"),
    )
    for statuses, kind, title, given_up, able in kinds:
        for work in statuses:
            name = title.format(work.name)
            name = name[0].upper() + name[1:]
            if work.set_aside:
                advice = "Mend the cause, then run `rag-guard resend`."
                yield (
                    f"{kind}_set_aside",
                    f"{name} {given_up}: {work.set_aside:,} ({work.refusal}). {advice}",
                )
            if work.failing:
                yield (
                    f"{kind}_failing",
                    f"{name} to be tried again: {work.failing:,} ({work.error}).",
                )
            elif work.overdue_seconds > NEGLECTED_SECONDS:
                yield (
                    f"{kind}_neglected",
                    f"{name} have waited {work.overdue_seconds / 60:,.0f} minutes, so no process "
                    f"{able} keeps up. Start the application, "
                    "or `rag-guard worker --app module:guard`.",
                )


def _traffic_problems(
    store: Store, settings: Settings, day: rollups.Sums, *, any_answers: bool
) -> Iterator[tuple[str, str]]:
    if not any_answers and (other := traffic.another_guard(store)):
        advice = f"but there are some under {other!r}. Give --name, or set name."
        yield "wrong_name", f"No answer is stored under {settings.name!r}, {advice}"
    if day["unchecked"] > day["answers"] / 100:
        latest = traffic.latest(store)
        unchecked = (row.cause for row in latest if row.grounding == Grounding.UNCHECKED)
        causes = Counter(filter(None, unchecked)).most_common(1)
        why = f", mostly because {causes[0][0]}" if causes else ""
        yield "unchecked", f"Answers not checked in the last day: {day['unchecked']:,.0f}{why}."
    blocks_served = day[f"served_{Served.ORIGINAL}"] > day[Action.PASS] + day[Action.FLAG]
    if blocks_served and settings.mode == "enforce" and (count := _served_lately(store)):
        yield (
            "not_enforced",
            f"Blocked answers served all the same, among the latest: {count:,}. A callback and "
            'stream="after" cannot withhold one, nor can a process that started in observe mode.',
        )


def _served_lately(store: Store) -> int:
    """Under the latest answer's settings only, or leaving observe mode would be a day's problem."""
    rows = [(row.settings_version, row.action, row.served) for row in traffic.latest(store)]
    return sum(row == (rows[0][0], Action.BLOCK, Served.ORIGINAL) for row in rows)
