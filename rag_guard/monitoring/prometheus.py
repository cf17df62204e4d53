"""Prometheus metrics. They are read from the store, so one process reports for all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from rag_guard._util.logs import Warnings
from rag_guard.errors import StoreError, needs_extra
from rag_guard.monitoring.status import Status, status
from rag_guard.settings import Settings
from rag_guard.store import Store
from rag_guard.store.queue import Reason
from rag_guard.types.verdict import Action, Served

with needs_extra("prometheus"):
    from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
    from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from rag_guard.guard import Guard

_HELP = {
    "up": "Whether the store could be read.",
    "answers_total": "Answers checked, by action.",
    "served_total": "Answers checked, by what the user got.",
    "undecided_total": "Answers with no faulty claim, and some that the scorer could not decide.",
    "unchecked_total": "Answers that could not be checked.",
    "faithfulness": "Supported claims / decided claims, of the answers that have any.",
    "coverage": "Decided claims / all claims, of the answers that have any.",
    "check_seconds": "Time spent on inline checks.",
    "latency_seconds": "The pipeline's time where it is known, otherwise the check's.",
    "ungrounded_served_ratio": "Estimate from 30 days of audits, and its 95% interval.",
    "queue_items": "Items that wait for review.",
    "queue_age_seconds": "The wait of the oldest item in doubt.",
    "work_waiting": "Jobs, scores and alerts that wait.",
    "work_failing": "Those that wait after a failure.",
    "work_set_aside": "Jobs that failed every attempt, and scores that a sink refused.",
    "work_overdue_seconds": "How long ago the most overdue should have been taken up.",
    "judge_spent_today": "The judge's spend today (UTC).",
    "judge_budget": "The judge's daily budget.",
    "events_total": "Counted events, such as lost records, shed samples and delivered scores.",
    "alert_firing": "1 for each alert that has started and not ended.",
    "problems": "Problems that `rag-guard status` reports, by kind.",
}
_SUMMARIES = {"faithfulness": 1, "coverage": 1, "check_ms": 1_000, "latency_ms": 1_000}

_Sample = tuple[str, dict[str, str], float]


class GuardCollector(Collector):
    """`REGISTRY.register(GuardCollector(guard))`. Give several guards to one collector."""

    def __init__(self, *guards: Guard) -> None:
        self._sources: dict[str, Callable[[], Status]] = {g.settings.name: g.status for g in guards}
        self._warn = Warnings()

    def describe(self) -> list[Metric]:
        """Spares the registry a read of the store when it registers us."""
        return []

    def collect(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        for guard, read in self._sources.items():
            try:
                samples = [("up", {}, 1.0), *_samples(read())]
            except StoreError as error:
                self._warn(f"Metrics are missing, because {error}.")
                samples = [("up", {}, 0.0)]
            for name, labels, value in samples:
                key = name.removesuffix("_sum").removesuffix("_count")
                kind = "summary" if key != name else "counter" if "_total" in name else "gauge"
                if key not in families:
                    family = f"rag_guard_{key.removesuffix('_total')}"
                    families[key] = Metric(family, _HELP[key], kind)
                families[key].add_sample(f"rag_guard_{name}", {"guard": guard, **labels}, value)
        return list(families.values())


def exposition(store: Store, settings: Settings) -> tuple[bytes, str]:
    """The body of a /metrics response, and its content type."""
    collector = GuardCollector()
    collector._sources[store.guard] = partial(status, store, settings)
    return generate_latest(collector), CONTENT_TYPE_LATEST


def _samples(status: Status) -> Iterator[_Sample]:
    totals = Counter(status.totals)
    yield from _by("answers_total", "action", {a: totals[a] for a in Action})
    yield from _by("served_total", "served", {s: totals[f"served_{s}"] for s in Served})
    yield "undecided_total", {}, totals["undecided"]
    yield "unchecked_total", {}, totals["unchecked"]
    for column, divisor in _SUMMARIES.items():
        name = column.replace("_ms", "_seconds")
        yield f"{name}_sum", {}, totals[column] / divisor
        yield f"{name}_count", {}, totals[f"{column}_n"]
    yield from _by("ungrounded_served_ratio", "bound", dict(status.ungrounded.rate or ()))

    yield from _by("queue_items", "reason", dict.fromkeys(Reason, 0) | status.queue.by_reason)
    yield "queue_age_seconds", {}, status.queue.oldest_seconds or 0
    for kind in ("jobs", "deliveries", "notices"):
        for work in getattr(status, kind):
            for figure in ("waiting", "failing", "set_aside", "overdue_seconds"):
                yield f"work_{figure}", {"kind": kind, "lane": work.name}, getattr(work, figure)

    budget = status.budget
    spent = {"tokens": budget.spent.tokens, "usd": budget.spent.usd}
    yield from _by("judge_spent_today", "unit", spent)
    yield from _by("judge_budget", "unit", {"tokens": budget.tokens, "usd": budget.usd})
    yield from _by("events_total", "event", status.counters)
    for alert in status.alerts:
        yield "alert_firing", {"rule": alert.rule, "severity": alert.severity}, 1
    yield from _by("problems", "kind", Counter(problem.kind for problem in status.problems))


def _by(name: str, label: str, values: Mapping[Any, float | None]) -> Iterator[_Sample]:
    return ((name, {label: str(key)}, value) for key, value in values.items() if value is not None)
