"""`rag-guard status`: rates, backlog, budget, deliveries and what needs attention."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated

import typer

from rag_guard._util.display import counted, duration, milliseconds, percent, score
from rag_guard.check.policy import Policy
from rag_guard.check.registry import find_scorers, find_sinks
from rag_guard.cli.common import (
    AsJson,
    GateFailed,
    GuardName,
    existing_store,
    plain_table,
    print_json,
    say,
    shown,
    stdout,
)
from rag_guard.errors import GuardError
from rag_guard.monitoring import status as monitoring
from rag_guard.monitoring.status import ESTIMATE_DAYS, Problem, Status
from rag_guard.monitoring.trends import Rates
from rag_guard.settings import Settings
from rag_guard.store import Store
from rag_guard.store.ledger import StoreLedger


def status(
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 if there is an alert or a problem.")
    ] = False,
    name: GuardName = None,
    as_json: AsJson = False,
) -> None:
    """Show rates, backlog, budget, failed deliveries and misconfiguration."""
    settings, store = existing_store(name)
    found = monitoring.status(store, settings)
    found = found.model_copy(update={"problems": (*_unusable(settings, store), *found.problems)})
    if as_json:
        print_json(found)
    else:
        _show(found)
    if strict and (found.alerts or found.problems):
        raise GateFailed


def _unusable(settings: Settings, store: Store) -> Iterator[Problem]:
    """What would stop a guard from starting here. It loads no model and calls no service."""
    try:
        ledger = StoreLedger(store, settings)
        inline = find_scorers("inline", settings, ledger)
        background = find_scorers("background", settings, ledger)
        Policy(settings, inline, background).refuse_unknown_scorers()
        for sink in find_sinks(settings).values():
            getattr(sink, "close", lambda: None)()
    except GuardError as error:
        yield Problem(kind="settings", message=f"A guard would not start here: {error}")


def _show(status: Status) -> None:
    say(f"Guard {status.guard!r}, in {status.store}", "bold")
    say(f"Settings file: {status.settings_file or 'none was found'}")
    say("It observes: blocked answers are served all the same.\n" * (status.mode == "observe"))
    rates = plain_table("", "last hour", "last day")
    for (title, hour), (_, day) in zip(
        _rates(status.last_hour), _rates(status.last_day), strict=True
    ):
        rates.add_row(title, hour, day)
    stdout.print(rates, "", sep="\n")

    facts = plain_table()
    for title, text in _facts(status):
        facts.add_row(shown(title), shown(text))
    stdout.print(facts, "", sep="\n")

    for alert in status.alerts:
        stdout.print(shown(f"Alert: {alert.text.partition(', ')[2]}", "bold red"))
    for problem in status.problems:
        stdout.print(shown(f"Problem: {problem.message}", "yellow"))
    if not status.alerts and not status.problems:
        stdout.print("No alerts and no problems.", style="green")


def _rates(rates: Rates) -> Iterator[tuple[str, str]]:
    yield "answers", f"{rates.answers:,}"
    shares = {"passed": "pass", "flagged": "flag", "blocked": "block"}
    shares |= {"undecided": "undecided", "unchecked": "unchecked", "withheld or cut": "withheld"}
    for title, name in shares.items():
        yield title, percent(getattr(rates, f"{name}_rate"))
    yield "mean faithfulness", score(rates.faithfulness)
    yield "mean coverage", score(rates.coverage)
    yield "mean check", milliseconds(rates.check_ms)
    yield "mean pipeline", milliseconds(rates.latency_ms)


def _facts(status: Status) -> Iterator[tuple[str, str]]:
    ungrounded, queue, budget = status.ungrounded, status.queue, status.budget
    if rate := ungrounded.rate:
        basis = f"from {counted(ungrounded.audits, 'audit')} in {ESTIMATE_DAYS} days"
        yield "ungrounded served", f"{rate.value:.1%} ({rate.low:.1%} to {rate.high:.1%}), {basis}"
    else:
        yield (
            "ungrounded served",
            f"unknown until audits are reviewed ({ungrounded.waiting:,} wait)",
        )

    reasons = ", ".join(f"{count:,} {reason}" for reason, count in queue.by_reason.items())
    parts = [counted(queue.items, "item") + (f" ({reasons})" if reasons else "")]
    parts += [f"oldest {duration(queue.oldest_seconds)}"] if queue.oldest_seconds else []
    parts += [f"{counted(queue.archived_answers, 'answer')} archived"] * bool(
        queue.archived_answers
    )
    yield "review queue", "; ".join(parts)

    kinds = {"jobs": status.jobs, "scores": status.deliveries, "alerts": status.notices}
    for kind, statuses in kinds.items():
        for work in statuses:
            aside = f"{work.set_aside:,} {'refused' if kind == 'scores' else 'set aside'}"
            counts = f"{work.waiting:,} waiting, {work.failing:,} failing, {aside}"
            yield f"{kind}: {work.name}", counts
    if not status.jobs and not status.deliveries:
        yield "background work", "none waits"

    spent = budget.spent
    if spent.calls or spent.skipped or budget.tokens is not None or budget.usd is not None:
        parts = [
            f"{spent.tokens:,}{'' if budget.tokens is None else f' of {budget.tokens:,}'} tokens"
        ]
        if spent.usd or budget.usd is not None:
            parts.append(
                f"${spent.usd:,.2f}" + ("" if budget.usd is None else f" of ${budget.usd:,.2f}")
            )
        yield (
            "judge today",
            ", ".join([*parts, counted(spent.calls, "call"), f"{spent.skipped:,} skipped"]),
        )
    if totals := [
        f"{name} {value:,.12g}" for name, value in sorted(status.counters.items()) if value
    ]:
        yield "counted so far", ", ".join(totals)
