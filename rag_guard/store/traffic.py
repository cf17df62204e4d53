"""Reads many of a guard's answers at once: for data sets, experiments, calibration and status."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from rag_guard.store.counters import DAY
from rag_guard.store.database import Store
from rag_guard.store.records import load
from rag_guard.store.tables import STANDS, assessments, audits, feedback, labels, records, texts
from rag_guard.types.assessment import Grounding
from rag_guard.types.record import Record, Stage
from rag_guard.types.verdict import Action, Served

_AT_ONCE = 200
_LATEST = 2_000
_INLINE = records.join(
    assessments, sa.and_(assessments.c.record == records.c.pk, assessments.c.stage == Stage.INLINE)
)


def stored(store: Store, *, days: float | None = None, labelled: bool = False) -> Iterator[Record]:
    """The records that still have their texts, newest first."""
    query = sa.select(records.c.pk).join_from(records, texts).where(_within(store, days))
    if labelled:
        query = query.where(records.c.pk.in_(sa.select(labels.c.record).where(STANDS)))
    page = query = query.order_by(records.c.pk.desc()).limit(_AT_ONCE)
    while True:
        with store.read() as connection:
            pks = connection.scalars(page).all()
            loaded = load(connection, pks)
        if not pks:
            return
        yield from (loaded[pk] for pk in pks if pk in loaded and loaded[pk].answer is not None)
        page = query.where(records.c.pk < pks[-1])


def labelled_or_judged(
    store: Store, days: float, most_judged: int
) -> Iterator[tuple[int, Record, bool]]:
    """The labelled records and the latest that a judge has read, each with its key and whether so.

    A judge gives no risk, and its name ends in its model.
    """
    by = assessments.c
    read = by.stage != Stage.REPAIR, by.risk.is_(None), by.scorer.endswith(":" + by.model)
    query = sa.select(records.c.pk).where(_within(store, days)).order_by(records.c.pk.desc())
    latest = query.where(sa.exists().where(by.record == records.c.pk, *read)).limit(most_judged)
    labelled = query.where(records.c.pk.in_(sa.select(labels.c.record).where(STANDS)))
    judged = {pk for (pk,) in _rows(store, latest)}
    pks = sorted(judged.union(pk for (pk,) in _rows(store, labelled)))
    for start in range(0, len(pks), _AT_ONCE):
        with store.read() as connection:
            loaded = load(connection, pks[start : start + _AT_ONCE])
        yield from ((pk, loaded[pk], pk in judged) for pk in sorted(loaded))


def questions(store: Store, *, days: float | None = None) -> Iterator[str]:
    """The questions whose texts are still stored."""
    query = sa.select(texts.c.question).join_from(texts, records).where(_within(store, days))
    with store.read() as connection:
        yield from connection.scalars(query)


def another_guard(store: Store) -> str | None:
    """The name of one that has answers in the same database."""
    others = sa.select(records.c.guard).where(records.c.guard != store.guard)
    return next((name for (name,) in _rows(store, others.limit(1))), None)


def latest(store: Store) -> Sequence[Any]:
    """What became of the latest answers, newest first."""
    # An answer from a file is kept as it was generated, but no guard failed to withhold it.
    from_file = records.c.pipeline["from_file"].as_boolean()
    served = sa.case((from_file, Served.NOTHING.value), else_=records.c.served).label("served")
    columns = (*records.c["grounding", "cause", "action"], served, assessments.c.settings_version)
    return _rows(store, _inline(store, 0, *columns).limit(_LATEST))


def latest_scorer(store: Store, first_day: int, named: str | None) -> tuple[str, str | None] | None:
    """The scorer, or the `named` one, and the model that last gave an inline risk."""
    query = _inline(store, first_day, *assessments.c["scorer", "model"])
    query = query.where(assessments.c.risk.is_not(None))
    if named:
        query = query.where(assessments.c.scorer == named)
    return next(((scorer, model) for scorer, model in _rows(store, query.limit(1))), None)


def decisions(
    store: Store,
    first_day: int,
    scorer: str,
    model: str | None,
    *,
    audited: bool = False,
    limit: int | None = None,
) -> Sequence[Any]:
    """The inline decisions of one scorer and model: the `audited` ones, or all, newest first."""
    columns = (
        *records.c["pk", "created_at", "fingerprint", "tags"],
        *assessments.c["action", "min_action", "grounding", "risk"],
    )
    # An abstention has no risk, and so perhaps no model, but is one of the good answers.
    idle = sa.and_(
        assessments.c.grounding.in_((Grounding.ABSTAINED, Grounding.NO_CLAIMS)),
        sa.func.coalesce(assessments.c.model, model or "") == (model or ""),
    )
    same = sa.and_(assessments.c.risk.is_not(None), assessments.c.model.is_not_distinct_from(model))
    query = _inline(store, first_day, *columns).where(assessments.c.scorer == scorer, same | idle)
    if audited:
        drawn = sa.select(audits.c.record).where(audits.c.guard == store.guard)
        query = query.order_by(None).where(records.c.pk.in_(drawn))
    return _rows(store, query.limit(limit))


def variants(store: Store, days: float | None) -> list[str]:
    """Some of those that answers have, to name in a message."""
    named = sa.select(records.c.variant).where(_within(store, days), records.c.variant.is_not(None))
    return sorted(name for (name,) in _rows(store, named.distinct().limit(20)))


def by_user(
    store: Store, variants: Sequence[str], days: float | None
) -> tuple[dict[tuple[str, str | None], int], dict[str, Sequence[Any]]]:
    """The number of answers by variant and user, and the rows of each of `_measures`."""
    chosen = _within(store, days), records.c.variant.in_(variants)
    who = records.c.variant, records.c.user_id
    with store.read() as connection:
        counts = connection.execute(sa.select(*who, sa.func.count()).where(*chosen).group_by(*who))
        answers = {(variant, user): count for variant, user, count in counts}
        return answers, {
            name: connection.execute(query.where(*chosen)).all()
            for name, query in _measures().items()
        }


def _measures() -> dict[str, Any]:
    """For each measure: the variant, the user, the method, and that user's mean."""
    r, inline = records.c, assessments.c

    def share(yes: Any, among: Any) -> Any:
        return sa.case((yes, 1.0), (among, 0.0))

    def per_user(value: Any, method: Any = inline.scorer, source: Any = _INLINE) -> Any:
        by = r.variant, r.user_id, method
        return sa.select(*by, sa.func.avg(value)).select_from(source).group_by(*by)

    checked = r.grounding != Grounding.UNCHECKED
    unsupported = r.grounding == Grounding.UNSUPPORTED
    claiming = r.grounding.in_((Grounding.SUPPORTED, Grounding.UNSUPPORTED, Grounding.UNDECIDED))
    decided = (r.grounding == Grounding.SUPPORTED) | (claiming & (r.coverage > 0))
    helpful = share(feedback.c.helpful.is_(True), feedback.c.helpful.is_(False))
    return {
        "faithfulness": per_user(r.faithfulness),
        "hallucination_rate": per_user(share(unsupported, decided)),
        "coverage": per_user(r.coverage),
        "relevancy": per_user(r.relevancy, inline.relevancy_method),
        "answered": per_user(share(claiming, r.grounding == Grounding.ABSTAINED)),
        "blocked": per_user(share(r.action == Action.BLOCK, sa.true())),
        "checked": per_user(share(checked, sa.true())),
        "helpful": per_user(helpful, r.guard, records.join(feedback, feedback.c.record == r.pk)),
    }


def _within(store: Store, days: float | None) -> sa.ColumnElement[bool]:
    ours = records.c.guard == store.guard
    return ours if days is None else ours & (records.c.created_at >= time.time() - days * DAY)


def _inline(store: Store, first_day: int, *columns: Any) -> sa.Select[Any]:
    query = sa.select(*columns).select_from(_INLINE).order_by(records.c.created_at.desc())
    return query.where(records.c.guard == store.guard, records.c.created_at >= first_day * DAY)


def _rows(store: Store, query: sa.Select[Any]) -> Sequence[Any]:
    with store.read() as connection:
        return connection.execute(query).all()
