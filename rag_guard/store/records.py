"""Writes and reads records, and lets their texts expire."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa

from rag_guard.errors import InputError
from rag_guard.store.database import locked
from rag_guard.store.owners import Owner
from rag_guard.store.prepared import Prepared
from rag_guard.store.tables import (
    COUNTED,
    UNCOUNTED,
    assessments,
    audits,
    feedback,
    jobs,
    labels,
    records,
    texts,
    undos,
)
from rag_guard.types.exchange import clean
from rag_guard.types.record import Decision, Feedback, Label, Record, Stage

_RECORD_COLUMNS = tuple(c.name for c in records.c if c.name in Record.model_fields)
_DECISION_COLUMNS = tuple(c.name for c in assessments.c if c.name in Decision.model_fields)
_DETAIL = ("claims", "findings", "answer", "contexts")
_CHUNK = 500
_GIVEN_ON = records.alias()
ITS_LABELS = (labels.c.guard == records.c.guard) & (labels.c.fingerprint == records.c.fingerprint)
_LABELS = (
    sa.select(
        records.c.pk.label("answer"),
        labels,
        undos.c.created_at.label("undone_at"),
        sa.func.nullif(_GIVEN_ON.c.id, records.c.id).label("given_on"),
    )
    .select_from(records.join(labels, ITS_LABELS).outerjoin(undos))
    .join(_GIVEN_ON, _GIVEN_ON.c.pk == labels.c.record)
    .order_by(labels.c.pk)
)
_INSERTS = {table: Prepared(sa.insert(table)) for table in (records, texts, assessments)}


def add(
    connection: sa.Connection,
    guard: str,
    record: Record,
    fingerprint: str,
    expires_at: float | None,
    owner: Owner,
) -> int:
    """Insert `record` with its assessments, and its texts if it has any. Returns its key."""
    row = {name: getattr(record, name) for name in _RECORD_COLUMNS} | owner._asdict()
    row.update(guard=guard, fingerprint=fingerprint, created_at=record.created_at.timestamp())
    row["pipeline"] = record.pipeline.model_dump(
        exclude={"hops": {"__all__": {"query"}}}, exclude_defaults=True
    )
    with_texts = record.answer is not None
    rows = {records: row, assessments: _decision_row(record.assessments[0], with_texts)}
    if with_texts:
        rows[texts] = {
            "expires_at": expires_at,
            "question": record.question,
            "answer": record.answer,
            "text": None if record.text == record.answer else record.text,
            "history": record.history,
            "queries": [hop.query for hop in record.pipeline.hops],
            "contexts": record.contexts,
        }
    pk = _insert(connection, rows)
    for decision in record.assessments[1:]:
        add_decision(connection, pk, decision, with_texts=with_texts)
    return pk


def add_decision(
    connection: sa.Connection, pk: int, decision: Decision, *, with_texts: bool = True
) -> None:
    _INSERTS[assessments](connection, _decision_row(decision, with_texts) | {"record": pk})


def replace_decision(
    connection: sa.Connection, pk: int, decision: Decision, *, with_texts: bool
) -> None:
    """`add_decision`, for a stored record, which may have one of that stage already."""
    lock(connection, [pk])
    earlier = assessments.c.record == pk, assessments.c.stage == decision.stage
    connection.execute(sa.delete(assessments).where(*earlier))
    add_decision(connection, pk, decision, with_texts=with_texts)


def _decision_row(decision: Decision, with_texts: bool) -> dict[str, Any]:
    row = {name: getattr(decision, name) for name in _DECISION_COLUMNS}
    detail = {name: getattr(decision, name) for name in _DETAIL} if with_texts else None
    return row | {"created_at": time.time(), "detail": detail}


def _insert(connection: sa.Connection, rows: dict[sa.Table, dict[str, Any]]) -> int:
    """Insert the row of `records`, which comes first, and the others under its new key."""
    if connection.dialect.name == "postgresql":
        statement = _one_insert(tuple((table, tuple(row)) for table, row in rows.items()))
        values = {f"{t.name}_{n}": value for t, row in rows.items() for n, value in row.items()}
        return int(statement(connection, values).fetchone()[0])
    pk = _INSERTS[records](connection, rows.pop(records)).lastrowid
    for table, row in rows.items():
        _INSERTS[table](connection, row | {"record": pk})
    return int(pk)


@cache
def _one_insert(shape: tuple[tuple[sa.Table, tuple[str, ...]], ...]) -> Prepared:
    """One round trip to the server instead of three, and a transaction by itself."""
    first, *others = (
        sa.insert(table).values(
            {name: sa.bindparam(f"{table.name}_{name}", type_=table.c[name].type) for name in names}
        )
        for table, names in shape
    )
    key = sa.select(first.returning(records.c.pk).cte())
    under_it = (insert.values(record=key.scalar_subquery()).cte() for insert in others)
    return Prepared(key.add_cte(*under_it))


def find(connection: sa.Connection, guard: str, id: str) -> sa.Row[Any] | None:
    """The row of the record that has this id."""
    query = sa.select(records).where(records.c.guard == guard, records.c.id == clean(id))
    return connection.execute(query).first()


def key_of(connection: sa.Connection, guard: str, id: str) -> int:
    row = find(connection, guard, id)
    if row is None:
        raise InputError(f"guard {guard!r} has no answer with the id {id!r}")
    return int(row.pk)


def repeats(guard: str, fingerprint: str) -> sa.CompoundSelect[Any]:
    """The keys of the records with a fingerprint. Each half has an index of its own."""
    same = sa.select(records.c.pk).where(
        records.c.guard == guard, records.c.fingerprint == fingerprint
    )
    halves = (same.where(sa.text(half)).correlate(None) for half in (COUNTED, UNCOUNTED))
    return sa.union_all(*halves)


def load(connection: sa.Connection, pks: Sequence[int]) -> dict[int, Record]:
    """Whole records by key. One that was purged is left out."""
    found: dict[int, Record] = {}
    for start in range(0, len(pks), _CHUNK):
        chunk = pks[start : start + _CHUNK]
        written = _rows_by_record(connection, texts, chunk)
        decided = _rows_by_record(connection, assessments, chunk)
        labelled = _labels_by_record(connection, chunk)
        audited = _rows_by_record(connection, audits, chunk)
        told = _rows_by_record(connection, feedback, chunk)
        for row in connection.execute(sa.select(records).where(records.c.pk.in_(chunk))).mappings():
            pk = row["pk"]
            fields = _fields(Record, row) | _decided(decided[pk])
            fields |= _written(written[pk][0], row["pipeline"]) if written[pk] else {}
            history = [_fields(Label, each) for each in labelled[pk]]
            fields["labels"] = [each for each in history if each["undone_at"] is None]
            fields["undone_labels"] = [each for each in history if each["undone_at"] is not None]
            fields["audit_chance"] = audited[pk][0]["chance"] if audited[pk] else None
            fields["feedback"] = [_fields(Feedback, each) for each in told[pk]]
            found[pk] = Record.model_validate(fields)
    return found


def lock(connection: sa.Connection, pks: Sequence[int]) -> None:
    """Call before changing stored records, their texts or their assessments."""
    connection.execute(locked(records, records.c.pk.in_(pks)))


def keep_texts(connection: sa.Connection, pk: int) -> None:
    connection.execute(sa.update(texts).where(texts.c.record == pk).values(expires_at=None))


def expire_texts(connection: sa.Connection, only: int | None = None) -> bool:
    """Delete one batch of the texts that are due and that no job needs. True if there is more."""
    needed = sa.exists().where(jobs.c.record == texts.c.record, jobs.c.due_at.is_not(None))
    due = (texts.c.expires_at <= time.time()) & ~needed
    found = sa.select(texts.c.record).where(due)
    if only is not None:
        found = found.where(texts.c.record == only)
    pks = connection.scalars(found.limit(_CHUNK)).all()
    if pks:
        lock(connection, pks)
        # Asked again, since an answer may have been queued in the meantime.
        expired = sa.delete(texts).where(texts.c.record.in_(pks), due)
        gone = connection.scalars(expired.returning(texts.c.record)).all()
        emptied = sa.update(assessments).where(assessments.c.record.in_(gone)).values(detail=None)
        connection.execute(emptied)
    return len(pks) == _CHUNK


def _labels_by_record(
    connection: sa.Connection, pks: Sequence[int]
) -> dict[int, list[sa.RowMapping]]:
    rows = defaultdict(list)
    for row in connection.execute(_LABELS.where(records.c.pk.in_(pks))).mappings():
        rows[row["answer"]].append(row)
    return rows


def _rows_by_record(
    connection: sa.Connection, table: sa.Table, pks: Sequence[int]
) -> dict[int, list[sa.RowMapping]]:
    rows = defaultdict(list)
    query = sa.select(table).where(table.c.record.in_(pks)).order_by(*table.primary_key)
    for row in connection.execute(query).mappings():
        rows[row["record"]].append(row)
    return rows


def _fields(model: Any, row: sa.RowMapping) -> dict[str, Any]:
    return {name: row[name] for name in model.model_fields if name in row}


def _decided(rows: list[sa.RowMapping]) -> dict[str, Any]:
    by_stage = sorted(rows, key=lambda row: list(Stage).index(row["stage"]))
    decisions = [Decision(**_fields(Decision, row), **(row["detail"] or {})) for row in by_stage]
    inline = decisions[0]
    return {"assessments": decisions, "claims": inline.claims, "findings": inline.findings}


def _written(row: sa.RowMapping, pipeline: dict[str, Any]) -> dict[str, Any]:
    fields = _fields(Record, row)
    hops = zip(pipeline.get("hops", ()), row["queries"], strict=True)
    fields["pipeline"] = {**pipeline, "hops": [{**hop, "query": query} for hop, query in hops]}
    fields["text"] = row["answer"] if row["text"] is None else row["text"]
    return fields
