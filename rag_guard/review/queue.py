"""The answers that wait for a person, and what people say about answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from pydantic import ValidationError

from rag_guard.errors import InputError, LabelConflict
from rag_guard.privacy.redaction import redacted
from rag_guard.settings import Settings
from rag_guard.store import (
    Connection,
    Store,
    archive,
    audits,
    holds,
    owners,
    queue,
    reviews,
    work,
)
from rag_guard.store.archive import Archived
from rag_guard.store.queue import Reason
from rag_guard.store.reviews import ReviewItem
from rag_guard.store.work import Job
from rag_guard.types.exchange import Model, clean
from rag_guard.types.record import ClaimLabel, Feedback, Label, Record
from rag_guard.types.sinks import Score, score_of

Remark = TypeVar("Remark", bound=Model)

WITHDRAWN = "withdrawn"
"""The value that overwrites a reviewer's score after an undo, since sinks cannot delete."""

_LONGEST_NAME = 200


class ReviewQueue:
    """`guard.queue`. Its methods raise `StoreError` rather than lose a label quietly."""

    def __init__(
        self, store: Store, settings: Settings, settle: Callable[[], object] = lambda: None
    ) -> None:
        """`settle` waits for this process's records that are not committed yet."""
        self._store, self._settings, self._settle = store, settings, settle

    def pending(self, limit: int | None = None) -> list[ReviewItem]:
        """Blocked answers and complaints first, then by risk, then the audits of passed answers."""
        self._settle()
        with self._store.read() as connection:
            return reviews.pending(connection, self._store.guard, limit)

    def get(self, id: str) -> Record:
        """Any stored answer. It is a `ReviewItem` if it waits for review."""
        self._settle()
        with self._store.read() as connection:
            return reviews.get(connection, self._store.guard, id)

    def take(self, reviewer: str) -> ReviewItem | None:
        """The next item, which no other reviewer gets for 15 minutes. Audits get their share.

        Until it is labelled or skipped, another call returns the same item and renews the hold.
        """
        self._settle()
        reviewer, guard, share = _name(reviewer), self._store.guard, self._settings.audit_share
        with self._store.write() as connection:
            take = partial(holds.take, connection, guard, reviewer, share)
            while (key := take()) and reviews.close_if_judged(connection, guard, key):
                audits.advance(connection, guard)
            return reviews.item(connection, key)

    def resume(self, id: str, reviewer: str) -> Record:
        """Go back to an answer, and hold its item again if nobody else does."""
        reviewer, guard = _name(reviewer), self._store.guard
        with self._store.write() as connection:
            if (item := reviews.item_key(connection, guard, id)) is not None:
                holds.resume(connection, guard, reviewer, item)
        return self.get(id)

    def skip(self, id: str, *, reviewer: str) -> None:
        """Leave an item to the others. This reviewer is not offered it for 12 hours."""
        reviewer, guard = _name(reviewer), self._store.guard
        with self._store.write() as connection:
            if (item := reviews.item_key(connection, guard, id)) is not None:
                holds.skip(connection, guard, reviewer, item)

    def release(self, reviewer: str) -> None:
        """Give back what a reviewer holds, without waiting for the hold to run out."""
        with self._store.write() as connection:
            holds.release(connection, self._store.guard, _name(reviewer))

    def resolve(
        self,
        id: str,
        *,
        grounded: bool,
        reviewer: str,
        correction: str | None = None,
        note: str | None = None,
        issues: Iterable[str] = (),
        rating: int | None = None,
        claims: Iterable[ClaimLabel] = (),
        revision: int | None = None,
    ) -> Label:
        """Label an answer and its repeats, queued or not. An earlier label stays in its history.

        `claims` judge parts of the stored answer. They may not overlap, and a grounded answer has
        no ungrounded part. With the `revision` of the record that the reviewer saw, it raises
        `LabelConflict` rather than overrule a label that was given since.
        """
        label = self._remark(
            Label,
            grounded=grounded,
            reviewer=_name(reviewer),
            correction=correction or None,
            note=note or None,
            issues=(issues,) if isinstance(issues, str) else issues,
            rating=rating,
            claims=claims,
        )
        in_order = tuple(sorted(label.claims, key=lambda claim: claim.start))
        label = label.model_copy(update={"claims": in_order})
        self._settle()
        with self._store.write() as connection:
            pk, record = reviews.answer(connection, self._store.guard, id)
            _check_claims(label, record)
            if record.label and revision not in (None, record.revision):
                # The same label again is a retry of a request whose reply was lost.
                if _said(record.label) == _said(label):
                    return record.label
                raise _conflict(record, label.reviewer)
            reviews.add_remark(connection, pk, label)
            queue.after_label(connection, pk)
            audits.advance(connection, self._store.guard)
            self._pass_on(connection, pk)
        return label

    def undo(
        self, reviewer: str, id: str | None = None, *, revision: int | None = None
    ) -> Record | None:
        """Withdraw the reviewer's latest label, or their latest on `id`. None if there is none.

        The label stays in `undone_labels`. If no other stands, the item is theirs again.
        `revision` guards an undo on `id`, as it does a label.
        """
        reviewer, guard = _name(reviewer), self._store.guard
        with self._store.write() as connection:
            asked, record = (None, None) if id is None else reviews.answer(connection, guard, id)
            if record and record.label and revision not in (None, record.revision):
                raise _conflict(record, reviewer)
            if (pk := reviews.undo_label(connection, guard, reviewer, asked)) is None:
                return None
            if reopened := queue.after_undo(connection, pk):
                holds.hold(connection, guard, reviewer, reopened)
            given_on = self._pass_on(connection, pk)
        return self.get(given_on.id if id is None else id)

    def archive(
        self,
        *,
        older_than_days: float,
        below_risk: float | None = None,
        reason: str | None = None,
        dry_run: bool = False,
    ) -> Archived:
        """Close items unreviewed, and count them. Their records stay, and can still be labelled.

        An item's age counts from its last repeat, complaint or doubt. Items that a reviewer holds
        stay. So do audits, unless `reason` is "audit": archiving some of them by risk would bias
        the estimates. `dry_run` only counts.
        """
        if not older_than_days >= 0:
            raise InputError("older_than_days: must be 0 or more")
        if below_risk is not None and not 0 <= below_risk <= 1:
            raise InputError("below_risk: must be from 0 to 1")
        if reason is not None and reason not in list(Reason):
            raise InputError(f"reason: must be one of {', '.join(Reason)}")
        if reason == Reason.AUDIT and below_risk is not None:
            raise InputError("audits are archived by age alone, or estimates would be biased")

        return archive.close(self._store, older_than_days, below_risk, reason, dry_run=dry_run)

    def unarchive(self, at: float | None = None) -> Archived:
        """Undo the last archiving, or that of an `Archived.at`. Labelled items stay closed."""
        return archive.reopen(self._store, at)

    def add_feedback(self, id: str, **fields: Any) -> Feedback:
        feedback = self._remark(Feedback, **fields)
        if all(value is None for value in fields.values()):
            raise InputError("feedback needs helpful, rating or comment")
        with self._store.write(shared=True) as connection:
            pk, record = reviews.answer(connection, self._store.guard, id)
            reviews.add_remark(connection, pk, feedback)
            queued = feedback.helpful is False and queue.add_complaint(connection, pk)
            own_hook = self._settings.on_flag is not None
            if queued and owners.wants_notice(connection, pk, own_hook=own_hook):
                work.add_job(connection, self._store.guard, pk, Job.NOTIFY)
            values = {"user_helpful": feedback.helpful, "user_rating": feedback.rating}
            scores = [
                score_of(record, name, value, None, feedback.comment, len(record.feedback) + 1)
                for name, value in values.items()
                if value is not None
            ]
            work.replace_scores(connection, self._store.guard, pk, _by_sink(record, scores))
        return feedback

    def _pass_on(self, connection: Connection, pk: int) -> Record:
        """Correct the scores of every repeat that a label was given on. Returns the answer."""
        labelled = reviews.relabelled(connection, pk)
        for key, record in labelled.items():
            work.replace_scores(connection, self._store.guard, key, _review_scores(record))
        return labelled[pk]

    def _remark(self, kind: type[Remark], **fields: Any) -> Remark:
        try:
            remark = kind.model_validate({**fields, "created_at": datetime.now(UTC)})
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"{fault['loc'][0]}: {fault['msg']}") from None
        return redacted(remark, self._settings.redact)


def _name(reviewer: str) -> str:
    name = clean(reviewer).strip() if isinstance(reviewer, str) else ""
    if not 0 < len(name) <= _LONGEST_NAME:
        raise InputError(f"reviewer: give a name of 1 to {_LONGEST_NAME} characters")
    return name


def _said(label: Label) -> dict[str, Any]:
    return label.model_dump(exclude={"created_at", "given_on"})


def _conflict(record: Record, reviewer: str) -> LabelConflict:
    label = record.labels[-1]
    who = "You" if label.reviewer == reviewer else label.reviewer
    said = "grounded" if label.grounded else "ungrounded"
    error = LabelConflict(f"{who} labelled this {said} in the meantime.")
    error.revision = record.revision
    return error


def _check_claims(label: Label, record: Record) -> None:
    if label.claims and record.answer is None:
        raise InputError("claims: the text of this answer is not stored")
    reached = 0
    for claim in label.claims:
        if not claim.start < claim.end <= len(record.answer or ""):
            raise InputError(f"claims: {claim.start} to {claim.end} is no part of the answer")
        if claim.start < reached:
            raise InputError(f"claims: {claim.start} to {claim.end} overlaps another")
        if label.grounded and not claim.grounded:
            raise InputError("claims: an answer with an ungrounded claim is not grounded")
        reached = claim.end


def _by_sink(record: Record, scores: list[Score]) -> dict[str, list[Score]]:
    # This process may have no sinks. Whichever sends the scores drops unwanted comments.
    return dict.fromkeys(record.sinks, scores)


def _review_scores(record: Record) -> dict[str, list[Score]]:
    """The scores of the label that stands. They also overwrite all that earlier labels sent."""

    def values(label: Label) -> dict[str, bool | float | str]:
        issues = ", ".join(label.issues) or None
        named = {"grounded": label.grounded, "rating": label.rating, "issues": issues}
        return {f"review_{name}": value for name, value in named.items() if value is not None}

    ever = (*record.labels, *record.undone_labels)
    current: dict[str, bool | float | str] = {n: WITHDRAWN for each in ever for n in values(each)}
    comments = {}
    if label := record.label:
        current |= values(label)
        comments["review_grounded"] = label.note or label.correction
    version = len(ever) + len(record.undone_labels)
    scores = [score_of(record, n, v, None, comments.get(n), version) for n, v in current.items()]
    return _by_sink(record, scores)
