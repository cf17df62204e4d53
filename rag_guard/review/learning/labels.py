"""The labelled answers to learn from: reviewers' labels, the judge's verdicts, or a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from rag_guard.check.request import CheckOptions, Request
from rag_guard.files import Row, RowError, cells
from rag_guard.review.calibration.labels import weight_of
from rag_guard.review.estimates import AuditSample
from rag_guard.store import Store, rollups, traffic
from rag_guard.store.counters import today
from rag_guard.types.assessment import ClaimStatus, Grounding
from rag_guard.types.record import ClaimLabel, Decision, Record, Stage
from rag_guard.types.verdict import Action

MOST_VERDICTS = 5_000
FEWEST = 30
"""Of grounded labels, of ungrounded ones, and of those on answers that passed."""
_CONVERSATION = ("session_id", "metadata.session_id", "conversation_id", "source_id")
_EXPIRED = "their texts have expired or were never stored"
_SURVIVORS = "the texts of passed answers of their age have expired, so the rest is biased"


class Labelled(NamedTuple):
    request: Request
    grounded: bool
    by: str
    """Who gave the label: "reviewers", "judge" or "file"."""
    weight: float | None = 1
    """How many answers it stands for. `None`: that is unknown, so it teaches but cannot measure."""
    conversation: str | None = None
    claims: Sequence[ClaimLabel] = ()
    chosen: bool = False
    """Whether it measures although people or the review queue chose it."""


def from_store(store: Store, days: int, left_out: Counter[str]) -> list[Labelled]:
    """Where the judge read a sample of the traffic, that is the random one. Elsewhere, audits are.

    A reviewer's label outranks the judge's verdict, also on repeats of the same answer.
    """
    rollups.catch_up(store)
    sample = AuditSample.load(store, today() - days)
    audits = dict(zip((a.record for a in sample.audits), sample.weights.tolist(), strict=True))
    records = list(traffic.labelled_or_judged(store, days, MOST_VERDICTS))
    labelled = sorted((r.label.created_at, pk) for pk, r, _ in records if r.label)
    by_key = {pk: record for pk, record, _ in records}
    labels = {by_key[pk].exchange(): by_key[pk].label for _, pk in labelled}
    # Doubted answers keep their texts for good, and passed ones do not.
    gone = (r for _, r, judged in records if judged and r.action == Action.PASS and not r.answer)
    expired = max((record.created_at for record in gone), default=None)
    verdicts = {
        pk: _verdicts(record)
        for pk, record, judged in records
        if judged and not (expired and record.created_at <= expired)
    }
    sampled = (pk for pk, each in verdicts.items() if each[-1].stage == Stage.BACKGROUND)
    since = min((by_key[pk].created_at for pk in sampled), default=None)

    found, actions = [], []
    for pk, record, _ in records:
        exchange, read = record.exchange(), verdicts.get(pk, [])
        verdict = next((each for each in reversed(read) if not each.cause), None)
        label = record.label or labels.get(exchange)
        if exchange is None or not (label or read):
            left_out[_SURVIVORS if exchange else _EXPIRED] += 1
            continue
        weight: float | None
        if read:
            weight = 1 / (record.sample_chance or 1) if read[0].stage == Stage.BACKGROUND else 1
        else:
            covered = since and record.created_at >= since and record.sample_chance
            weight = None if covered else audits.get(pk) or None
        options: CheckOptions = {"history": record.history, "tags": record.tags}
        request = Request.parse(record.question, record.answer, record.contexts, options)
        if label:
            grounded, by, claims = label.grounded, "reviewers", label.claims
        elif verdict and verdict.grounding != Grounding.UNDECIDED:
            grounded, by = verdict.grounding != Grounding.UNSUPPORTED, "judge"
            decided = (c for c in verdict.claims if c.faulty or c.status == ClaimStatus.SUPPORTED)
            claims = tuple(
                ClaimLabel(start=c.start, end=c.end, grounded=not c.faulty) for c in decided
            )
        else:
            left_out["the judge did not decide"] += 1
            continue
        found.append(Labelled(request, grounded, by, weight, record.session_id, claims))
        actions.append(record.action)
    return _measuring(found, actions, sample.traffic)


def _measuring(
    found: list[Labelled], actions: list[Action], answers: Mapping[str, float]
) -> list[Labelled]:
    """Where too few were drawn at random, all labels measure, weighted by their action's traffic.

    Doubted answers alone say nothing of the traffic, so enough must have passed.
    """
    pairs, passes = list(zip(found, actions, strict=True)), min(FEWEST, answers[Action.PASS])
    drawn = [(each.grounded, action) for each, action in pairs if each.weight]
    good, passed = sum(g for g, _ in drawn), sum(action == Action.PASS for _, action in drawn)
    if min(good, len(drawn) - good) >= FEWEST and passed >= passes:
        return found
    counts = Counter(actions)
    if counts[Action.PASS] < passes:
        return [each._replace(weight=None) for each in found]
    return [each._replace(weight=max(answers[a] / counts[a], 1), chosen=True) for each, a in pairs]


def from_rows(rows: Iterable[Row], label: str, left_out: Counter[str]) -> list[Labelled]:
    """They must be a random sample of the traffic, or carry its weights."""
    found = []
    for row in rows:
        if (hallucinated := row.truth(label)) is None:
            left_out[f"they have no label in the column {label}"] += 1
            continue
        named = next((str(v) for name in _CONVERSATION if (v := row.get(name)) is not None), None)
        chosen = row.get("origin") == "reviewed"  # As `rag-guard dataset golden` writes.
        spans = _spans(row) if hallucinated else ()
        found.append(
            Labelled(row.request(), not hallucinated, "file", weight_of(row), named, spans, chosen)
        )
    return found


def conversations(labels: Sequence[Labelled]) -> list[int]:
    """A number for each, shared within a conversation and by the answers to one prompt."""
    parent = list(range(len(labels)))

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = index = parent[parent[index]]
        return index

    first: dict[Hashable, int] = {}
    for index, each in enumerate(labels):
        exchange = each.request.exchange
        prompt = exchange.question, *(passage.text for passage in exchange.contexts)
        asked = (turn.content for turn in exchange.history if turn.role == "user")
        for key in (prompt, each.conversation or next(asked, exchange.question) or prompt):
            parent[root(index)] = root(first.setdefault(key, index))
    return [root(index) for index in range(len(labels))]


def _verdicts(record: Record) -> list[Decision]:
    """The judge's. An answer that it skipped has the model of another tier."""
    own = (d for d in record.assessments if d.stage != Stage.REPAIR and d.risk is None)
    return [each for each in own if each.scorer.endswith(f":{each.model}")]


def _spans(row: Row) -> list[ClaimLabel]:
    """The faulty parts of the answer, and then the rest of it as grounded."""
    given, length = row.get("spans"), len(row.answer or "")
    try:
        items = () if cells.is_nothing(given) else cells.items(given)
        spans = [ClaimLabel(start=each["start"], end=each["end"], grounded=False) for each in items]
    except (ValueError, KeyError, TypeError):
        raise RowError(row.place, "spans", 'must list objects with "start" and "end"') from None
    if any(not span.start < min(span.end, length) for span in spans):
        raise RowError(row.place, "spans", "one is no part of the answer")
    return spans and [*spans, ClaimLabel(start=0, end=length, grounded=True)]
