"""How a guard is doing, and what needs attention."""

from __future__ import annotations

import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from rag_guard.errors import StoreError
from rag_guard.monitoring import alerts
from rag_guard.monitoring.trends import Rates, Spend
from rag_guard.review.estimates import Sample, UngroundedRate
from rag_guard.settings import Settings
from rag_guard.store import Store, counters, owners, rollups, tables
from rag_guard.store.counters import DAY
from rag_guard.store.queue_stats import Backlog, backlog
from rag_guard.types.alerts import Alert
from rag_guard.types.assessment import Grounding
from rag_guard.types.exchange import Model
from rag_guard.types.record import Stage
from rag_guard.types.verdict import Action, Served

ESTIMATE_DAYS = 30
NEGLECTED_SECONDS = 300
_LATEST = 2_000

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


class Lane(Model):
    """One kind of job, the scores for one sink, or the alerts for one channel."""

    name: str
    waiting: int
    failing: int
    """Of those waiting, how many have failed at least once."""
    set_aside: int
    """Jobs that failed every attempt, or scores that the sink refused."""
    overdue_seconds: float
    """How long ago the most overdue one should have been taken up."""
    error: str | None
    """Of one that is failing."""
    refusal: str | None
    """The error of one that was set aside."""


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
    jobs: tuple[Lane, ...]
    deliveries: tuple[Lane, ...]
    notices: tuple[Lane, ...]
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
    queue: Backlog


def status(store: Store, settings: Settings) -> Status:
    found, first = health(store, settings), counters.today() - ESTIMATE_DAYS + 1
    with store.read() as connection:
        month = sum(rollups.by_day(connection, store.guard, first, rollups.ALL).values(), Counter())
        ungrounded = Sample.load(connection, store.guard, first).ungrounded_served(month)
    return Status(**dict(found), ungrounded=ungrounded, queue=backlog(store))


def health(store: Store, settings: Settings) -> Health:
    guard, today, now, problems = store.guard, counters.today(), time.time(), []
    try:
        if not rollups.catch_up(store, rollups.PATIENCE):
            problems.append(("uncounted", _UNCOUNTED))
    except StoreError as error:
        problems.append(("store", f"The rates are out of date, because {error}."))
    with store.read() as connection:
        days = rollups.by_day(connection, guard, 0, rollups.ALL)
        hour, day = (rollups.between(connection, guard, now - s, now) for s in (3_600, DAY))
        jobs = _lanes(connection, guard, tables.jobs.c.lane)
        deliveries = _lanes(connection, guard, tables.outbox.c.lane)
        notices = _lanes(connection, guard, tables.notices.c.channel)
        ever, lately, todays = (
            counters.totals(connection, guard, d) for d in (0, today - 1, today)
        )
        firing = alerts.watched(connection, guard)
        problems += _traffic_problems(connection, settings, day, any_answers=bool(days))
        for app in owners.waiting(connection, guard, now - NEGLECTED_SECONDS):
            problems.append(("app_neglected", _ABSENT.format(app, shlex.quote(app))))

    # Where nobody is told of alerts, none is stored. They are shown all the same.
    for name, figure in alerts.measure(store, settings.alerts).items():
        if name not in firing and settings.alerts[name].broken_by(figure.value, firing=False):
            firing[name] = alerts.started(guard, name, settings.alerts[name], figure)
    problems += _work_problems(jobs, deliveries, notices)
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
        jobs=jobs,
        deliveries=deliveries,
        notices=notices,
        budget=Budget(spent=Spend.of(todays), **limits),
        totals=dict(sum(days.values(), Counter[str]())),
        counters=dict.fromkeys(_LOSSES, 0.0) | ever,
        alerts=tuple(firing.values()),
        problems=tuple(Problem(kind=kind, message=message) for kind, message in problems),
    )


def _lanes(connection: sa.Connection, guard: str, lane: sa.Column[Any]) -> tuple[Lane, ...]:
    table = lane.table
    failing = sa.case((table.c.due_at.is_not(None), table.c.error))
    counts = (sa.func.count(), sa.func.count(table.c.due_at), sa.func.count(failing))
    errors = (sa.func.max(failing), sa.func.max(sa.case((table.c.due_at.is_(None), table.c.error))))
    query = sa.select(lane, *counts, sa.func.min(table.c.due_at), *errors)
    rows = connection.execute(query.where(table.c.guard == guard).group_by(lane).order_by(lane))
    return tuple(
        Lane(
            name=name,
            waiting=waiting,
            failing=failed,
            set_aside=count - waiting,
            overdue_seconds=0 if due_at is None else max(time.time() - due_at, 0),
            error=error,
            refusal=refusal,
        )
        for name, count, waiting, failed, due_at, error, refusal in rows
    )


def _work_problems(
    jobs: Sequence[Lane], deliveries: Sequence[Lane], notices: Sequence[Lane]
) -> Iterator[tuple[str, str]]:
    kinds = (
        (jobs, "jobs", "{} jobs", "set aside", "that can run them"),
        (deliveries, "scores", "Scores for {}", "refused", "with that sink"),
        (notices, "alerts", "Alerts for {}", "given up", "with that setting"),
    )
    for lanes, kind, title, given_up, able in kinds:
        for lane in lanes:
            name = title.format(lane.name)
            name = name[0].upper() + name[1:]
            if lane.set_aside:
                advice = "Mend the cause, then run `rag-guard resend`."
                yield (
                    f"{kind}_set_aside",
                    f"{name} {given_up}: {lane.set_aside:,} ({lane.refusal}). {advice}",
                )
            if lane.failing:
                yield (
                    f"{kind}_failing",
                    f"{name} to be tried again: {lane.failing:,} ({lane.error}).",
                )
            elif lane.overdue_seconds > NEGLECTED_SECONDS:
                yield (
                    f"{kind}_neglected",
                    f"{name} have waited {lane.overdue_seconds / 60:,.0f} minutes, so no process "
                    f"{able} keeps up. Start the application, "
                    "or `rag-guard worker --app module:guard`.",
                )


def _traffic_problems(
    connection: sa.Connection, settings: Settings, day: rollups.Sums, *, any_answers: bool
) -> Iterator[tuple[str, str]]:
    records = tables.records
    if not any_answers:
        other = connection.scalar(
            sa.select(records.c.guard).where(records.c.guard != settings.name).limit(1)
        )
        if other:
            advice = f"but there are some under {other!r}. Give --name, or set name."
            yield "wrong_name", f"No answer is stored under {settings.name!r}, {advice}"
    if day["unchecked"]:
        latest = sa.select(*records.c["grounding", "cause"]).where(records.c.guard == settings.name)
        recent = connection.execute(latest.order_by(records.c.created_at.desc()).limit(_LATEST))
        unchecked = (row.cause for row in recent if row.grounding == Grounding.UNCHECKED)
        causes = Counter(filter(None, unchecked)).most_common(1)
        why = f", mostly because {causes[0][0]}" if causes else ""
        if day["unchecked"] > day["answers"] / 100:
            yield "unchecked", f"Answers not checked in the last day: {day['unchecked']:,.0f}{why}."
    blocks_served = day[f"served_{Served.ORIGINAL}"] > day[Action.PASS] + day[Action.FLAG]
    enforcing = settings.mode == "enforce"
    if blocks_served and enforcing and (count := _served_lately(connection, settings.name)):
        yield (
            "not_enforced",
            f"Blocked answers served all the same, among the latest: {count:,}. A callback and "
            'stream="after" cannot withhold one, nor can a process that started in observe mode.',
        )


def _served_lately(connection: sa.Connection, guard: str) -> int:
    """Under the latest answer's settings only, or leaving observe mode would be a day's problem."""
    r, inline = tables.records.c, tables.assessments.c
    query = sa.select(inline.settings_version, r.action, r.served).where(r.guard == guard)
    query = query.join_from(tables.records, tables.assessments).where(inline.stage == Stage.INLINE)
    rows = connection.execute(query.order_by(r.created_at.desc()).limit(_LATEST)).all()
    return sum(row == (rows[0].settings_version, Action.BLOCK, Served.ORIGINAL) for row in rows)
