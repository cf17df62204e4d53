"""Compares two variants of live traffic, from the store.

One user's answers resemble each other, so each user counts once, with the mean of their answers.

Background scores and reviewers' labels are not compared: they cover mostly flagged answers, so
their plain means would mislead.
"""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from rag_guard.errors import InputError
from rag_guard.evaluation import stats
from rag_guard.evaluation.comparison import NOT_MEASURED, Difference
from rag_guard.store import Store
from rag_guard.store.counters import DAY
from rag_guard.store.tables import assessments, feedback, records
from rag_guard.types.assessment import Grounding
from rag_guard.types.record import Stage
from rag_guard.types.verdict import Action


@dataclass
class Experiment:
    a: str
    b: str
    differences: dict[str, Difference]
    users: dict[str, int]
    answers: dict[str, int]
    users_in_both: int
    """Left out, like the answers without a user."""
    answers_without_user: int

    def to_dict(self) -> dict[str, Any]:
        data = dict(vars(self))
        return {
            "metrics": {n: each._asdict() for n, each in data.pop("differences").items()}
        } | data


def compare_variants(store: Store, a: str, b: str, *, days: float | None = None) -> Experiment:
    if a == b:
        raise InputError("give two different variants")
    of_guard = [records.c.guard == store.guard]
    if days is not None:
        of_guard.append(records.c.created_at >= time.time() - days * DAY)
    chosen = [*of_guard, records.c.variant.in_((a, b))]
    who = records.c.variant, records.c.user_id
    with store.read() as connection:
        counts = sa.select(*who, sa.func.count()).where(*chosen).group_by(*who)
        answers = {(variant, user): count for variant, user, count in connection.execute(counts)}
        if missing := {a, b} - {variant for variant, _ in answers}:
            named = sa.select(records.c.variant).where(*of_guard, records.c.variant.is_not(None))
            known = ", ".join(sorted(connection.scalars(named.distinct().limit(20)))) or "none"
            raise InputError(f"no answer has the variant {min(missing)!r}; there are: {known}")
        users = {side: {u for variant, u in answers if variant == side and u} for side in (a, b)}
        both = users[a] & users[b]
        if not all(users[side] - both for side in (a, b)):
            raise InputError("each variant needs users of its own: give check() a user_id")
        means = {
            name: list(connection.execute(query.where(*chosen)))
            for name, query in _measures().items()
        }

    differences = {}
    for name, rows in means.items():
        tallies: dict[str, dict[str, stats.Tally]] = defaultdict(lambda: defaultdict(stats.Tally))
        for variant, user, method, mean in rows:
            if user and user not in both and mean is not None:
                tallies[method][variant].add(float(mean))
        differences[name] = NOT_MEASURED
        # Scores of two methods are never mixed; the one that most users have is compared.
        shared = [sides for sides in tallies.values() if len(sides) == 2]
        if sides := max(shared, key=lambda s: s[a].count + s[b].count, default=None):
            change, units = stats.unpaired(sides[a], sides[b]), sides[a].count + sides[b].count
            differences[name] = Difference.of(name, sides[a].mean, sides[b].mean, change, units)
    return Experiment(
        a,
        b,
        differences,
        users={side: len(users[side] - both) for side in (a, b)},
        answers={side: sum(answers[side, user] for user in users[side] - both) for side in (a, b)},
        users_in_both=len(both),
        answers_without_user=sum(count for (_, user), count in answers.items() if not user),
    )


def _measures() -> dict[str, Any]:
    """For each measure: the variant, the user, the method, and that user's mean."""
    r, inline = records.c, assessments.c
    scored = records.join(assessments, (inline.record == r.pk) & (inline.stage == Stage.INLINE))

    def share(yes: Any, among: Any) -> Any:
        return sa.case((yes, 1.0), (among, 0.0))

    def per_user(value: Any, method: Any = inline.scorer, source: Any = scored) -> Any:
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
