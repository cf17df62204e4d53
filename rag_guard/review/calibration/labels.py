"""What a calibration rests on: weighted labels and the traffic, from the store or a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rag_guard._util.threads import REMOTE_WORKERS, in_order
from rag_guard.check.pipeline import Checker
from rag_guard.errors import InputError
from rag_guard.files import Row, RowError
from rag_guard.review.estimates import AuditSample, Floats
from rag_guard.settings import Settings
from rag_guard.store import Store, rollups, traffic
from rag_guard.store.counters import DAY, today
from rag_guard.types.assessment import Assessment, Grounding, Thresholds
from rag_guard.types.verdict import Action

PASS, FLAG, BLOCK = range(3)
LEVELS = {action.value: level for level, action in enumerate(Action)}
NO_RISK = -1.0
"""Below every threshold: the risk of an answer that thresholds do not decide."""

Mask = NDArray[np.bool_]
Levels = NDArray[np.int64]
LABEL = "hallucinated"
MOST_REPLAYED = 200_000
_NOT_RANDOM = (
    "These rows come from the review queue, which favours doubtful answers, so the figures do not "
    "hold for the traffic. Calibrate without a file, or label rows of `rag-guard dataset sample`."
)
_SEEN = "These figures hold only for rows that `rag-guard learn` was not given."


class WeightedAnswer(NamedTuple):
    risk: float
    floor: int
    """The level of action that the rules call for, whatever the thresholds."""
    decided: int
    """The level of action that it got."""
    tags: Sequence[str] = ()
    grounded: bool | None = None
    weight: float = 1
    """How many answers it stands for."""
    first: bool = True
    """False for a repeat, which costs no second review."""

    @classmethod
    def of(cls, decision: Any, **more: Any) -> WeightedAnswer:
        """From a `Decision`, or its stored row."""
        idle = decision.grounding in (Grounding.ABSTAINED, Grounding.NO_CLAIMS)
        risk = NO_RISK if idle or decision.risk is None else decision.risk
        return cls(risk, LEVELS[decision.min_action], LEVELS[decision.action], **more)


class WeightedAnswers:
    """Many answers, by column."""

    def __init__(self, rows: Iterable[WeightedAnswer]) -> None:
        self.rows = list(rows)
        self.risk: Floats = np.array([row.risk for row in self.rows], dtype=float)
        self.weight: Floats = np.array([row.weight for row in self.rows], dtype=float)
        self.floor: Levels = np.array([row.floor for row in self.rows], dtype=np.int64)
        self.decided: Levels = np.array([row.decided for row in self.rows], dtype=np.int64)
        self.first: Mask = np.array([row.first for row in self.rows], dtype=bool)
        self.good: Mask = np.array([row.grounded is True for row in self.rows], dtype=bool)
        self.bad: Mask = np.array([row.grounded is False for row in self.rows], dtype=bool)
        self.unknown: Mask = ~self.good & ~self.bad

    def __len__(self) -> int:
        return len(self.rows)

    def levels(self, thresholds: Thresholds) -> Levels:
        by_risk = np.searchsorted(thresholds, self.risk, side="right")
        return np.maximum(self.floor, by_risk)


class Pace(NamedTuple):
    """How fast audits come, over all tags."""

    per_day: float
    waiting: int


@dataclass(frozen=True)
class CalibrationData:
    """All of it comes from one scorer and one model, since risks of others are on other scales."""

    scorer: str
    model: str | None
    sample: WeightedAnswers
    """With no label where an audit was skipped, or where no audit speaks for the answer."""
    heaviest: dict[int, float]
    """By level of action, the most that one labelled answer stands for."""
    traffic: WeightedAnswers
    days: float = 1
    """The time over which `traffic` came."""
    part: float = 1
    """Its share of all the traffic, and so of the reviews."""
    audited: bool = False
    """Whether the sample is the traffic's audits. Otherwise it is a file."""
    pace: Pace | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of_audits(
        cls,
        scorer: str,
        model: str | None,
        sample: AuditSample,
        answers: dict[int, WeightedAnswer],
        traffic: Sequence[WeightedAnswer],
        days: float,
    ) -> CalibrationData:
        """`answers` holds the audited answers of this scorer and model, by their record's key."""
        rows = [
            answers[audit.record]._replace(grounded=audit.grounded, weight=weight)
            for audit, weight in zip(sample.audits, sample.weights.tolist(), strict=True)
            if audit.reached and audit.record in answers
        ]
        for action, count in sample.unheard.items():
            alike = [answer for answer in traffic if answer.decided == LEVELS[action]]
            rows += [answer._replace(weight=count / len(alike)) for answer in alike]
        heaviest = {LEVELS[action]: weight for action, weight in sample.heaviest.items()}
        return cls(
            scorer,
            model,
            WeightedAnswers(rows),
            heaviest,
            WeightedAnswers(traffic),
            days,
            audited=True,
        )

    def where(self, wanted: Callable[[Sequence[str]], bool]) -> CalibrationData:
        """The answers whose tags are wanted."""
        sample = WeightedAnswers(row for row in self.sample.rows if wanted(row.tags))
        traffic = WeightedAnswers(row for row in self.traffic.rows if wanted(row.tags))
        some, whole = (traffic, self.traffic) if self.traffic else (sample, self.sample)
        part = self.part * float(some.weight.sum() / (whole.weight.sum() or 1))
        return replace(self, sample=sample, traffic=traffic, part=part)

    def heaviest_from(self, risks: Floats) -> Floats:
        """For each risk, the most that one answer of at least that risk could stand for.

        A passed answer stands for many, but cannot be a false block at a risk that none reaches.
        """
        result, strictest = np.zeros(len(risks)), 0.0
        for level, weight in sorted(self.heaviest.items()):
            seen = np.concatenate([a.risk[a.decided == level] for a in (self.sample, self.traffic)])
            if len(seen) and weight:
                result = np.maximum(result, weight * (risks <= seen.max()))
                strictest = weight
        return np.maximum(result, strictest)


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
        about = {"tags": row.tags, "grounded": not hallucinated, "weight": weight_of(row)}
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
    notes += [_NOT_RANDOM] * bool(reviewed) + [_SEEN] * (checker.inline.last is checker.learned)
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


def weight_of(row: Row) -> float:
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
