"""Reads the evidence for a calibration from the store, or from a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from rag_guard._util.threads import REMOTE_WORKERS, in_order
from rag_guard.check.pipeline import Checker
from rag_guard.errors import InputError
from rag_guard.files import Row, RowError
from rag_guard.review.calibration.labels import (
    LEVELS,
    NO_RISK,
    CalibrationData,
    Pace,
    WeightedAnswer,
    WeightedAnswers,
)
from rag_guard.review.estimates import AuditSample
from rag_guard.settings import Settings
from rag_guard.store import Store, rollups, traffic
from rag_guard.store.counters import DAY, today
from rag_guard.types.assessment import Assessment, Grounding

LABEL = "hallucinated"
MOST_REPLAYED = 200_000

_NOT_RANDOM = (
    "These rows come from the review queue, which favours doubtful answers, so the figures do not "
    "hold for the traffic. Calibrate without a file, or label rows of `rag-guard dataset sample`."
)


def from_store(
    store: Store, settings: Settings, days: int, scorer: str | None = None
) -> CalibrationData:
    """The audits and traffic of the latest inline scorer and model, or of `scorer`'s latest."""
    rollups.catch_up(store)
    first = today() - days + 1
    if (found := traffic.latest_scorer(store, first, scorer)) is None:
        by = f" by {scorer}" if scorer else ""
        raise InputError(
            f"guard {store.guard!r} has stored no risk from an inline check{by} in the last "
            f"{days} days. Let it see traffic, or give a file with a {LABEL} column."
        )
    sample = AuditSample.load(store, first)
    rows = traffic.decisions(store, first, *found, audited=True)
    answers = dict(zip((row.pk for row in rows), _read(rows), strict=True))
    evidence = CalibrationData.of_audits(*found, sample, answers, *_traffic(store, first, *found))
    with store.read() as connection:
        busy = rollups.by_day(connection, store.guard, first, rollups.ALL) or [today()]
    counts = Counter(
        "other" if audit.record not in answers else "counts" if audit.reached else "waits"
        for audit in sample.audits
    )
    notes = []
    if counts["other"]:
        notes.append(f"Audits left out, having no risk on this model's scale: {counts['other']}.")
    if counts["waits"]:
        notes.append(f"Audits that were drawn but have not had their turn: {counts['waits']}.")
    if not settings.audit_rate:
        notes.append("audit_rate is 0, and only audits count: other labels are a biased sample.")
    pace = Pace(len(sample.audits) / (today() - min(busy) + 1), counts["waits"])
    return replace(evidence, notes=tuple(notes), pace=pace)


def from_rows(
    rows: Iterable[Row], checker: Checker, label: str, progress: Callable[[int], None]
) -> CalibrationData:
    """Score labelled rows. They must be a random sample of the traffic, or carry its weights."""
    skipped = reviewed = 0

    def labelled() -> Iterator[tuple[Row, bool]]:
        nonlocal skipped, reviewed
        for row in rows:
            reviewed += row.get("origin") == "reviewed"
            if (hallucinated := row.truth(label)) is None:
                skipped += 1
            else:
                yield row, hallucinated

    def score(pair: tuple[Row, bool]) -> tuple[WeightedAnswer, Assessment]:
        row, hallucinated = pair
        decision = checker.decide(row.request())
        about = {"tags": row.tags, "grounded": not hallucinated, "weight": _weight(row)}
        return WeightedAnswer.of(decision, **about), decision

    answers, models, causes = list[WeightedAnswer](), Counter[str | None](), Counter[str | None]()
    workers = REMOTE_WORKERS if checker.inline.remote else 1
    for done, (answer, assessment) in enumerate(in_order(score, labelled(), workers), 1):
        if assessment.grounding == Grounding.UNCHECKED and assessment.risk is None:
            causes[assessment.cause] += 1
        else:
            answers.append(answer)
        models.update([assessment.model] if answer.risk != NO_RISK else [])
        progress(done)

    name = checker.inline.last.name
    notes = [f"Rows left out, having no label: {skipped}."] if skipped else []
    notes += [f"Rows left out, not checked because {cause}: {n}." for cause, n in causes.items()]
    notes += [_NOT_RANDOM] * bool(reviewed)
    if not answers:
        advice = f"If the labels are in another column, give --column {LABEL}=NAME."
        lack = f"no row has a label in the column {label}. {advice}"
        raise InputError(" ".join(["no row can be used.", *notes]) if causes else lack)
    if len(models) != 1:
        given = "gave no risk" if not models else "gave risks of several models"
        raise InputError(f"{name} {given} on these rows, so no threshold can be fitted")
    heaviest = dict.fromkeys(LEVELS.values(), max(answer.weight for answer in answers))
    (model,) = models
    return CalibrationData(
        name, model, WeightedAnswers(answers), heaviest, WeightedAnswers(()), notes=tuple(notes)
    )


def with_traffic(evidence: CalibrationData, store: Store, days: int) -> CalibrationData:
    """Add the stored traffic of the same scorer and model, to replay and to count reviews."""
    answers, span = _traffic(store, today() - days + 1, evidence.scorer, evidence.model)
    return replace(evidence, traffic=WeightedAnswers(answers), days=span)


def _weight(row: Row) -> float:
    """`rag-guard dataset sample` says how many answers each row of a stratum stands for."""
    weight = row.number("sample_weight")
    if weight is not None and weight <= 0:
        raise RowError(row.place, "sample_weight", "must be above 0")
    return weight or 1


def _traffic(
    store: Store, first_day: int, scorer: str, model: str | None
) -> tuple[list[WeightedAnswer], float]:
    """The latest answers, and the days that they span."""
    rows = traffic.decisions(store, first_day, scorer, model, limit=MOST_REPLAYED)
    span = (rows[0].created_at - rows[-1].created_at) / DAY if rows else 1
    # A burst says little of a whole day. Only a cut list shows that a day holds more.
    return list(_read(rows)), max(span, 1 if len(rows) < MOST_REPLAYED else 1 / 24)


def _read(rows: Iterable[Any]) -> Iterator[WeightedAnswer]:
    seen = set()
    for row in rows:
        repeat = (row.fingerprint, row.created_at // DAY)
        yield WeightedAnswer.of(row, tags=row.tags, first=repeat not in seen)
        seen.add(repeat)
