"""Compares two variants of live traffic, from the store.

One user's answers resemble each other, so each user counts once, with the mean of their answers.

Background scores and reviewers' labels are not compared: they cover mostly flagged answers, so
their plain means would mislead.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from rag_guard.errors import InputError
from rag_guard.evaluation import stats
from rag_guard.evaluation.comparison import NOT_MEASURED, Difference
from rag_guard.store import Store, traffic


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
    answers, means = traffic.by_user(store, (a, b), days)
    if missing := {a, b} - {variant for variant, _ in answers}:
        known = ", ".join(traffic.variants(store, days)) or "none"
        raise InputError(f"no answer has the variant {min(missing)!r}; there are: {known}")
    users = {side: {u for variant, u in answers if variant == side and u} for side in (a, b)}
    both = users[a] & users[b]
    if not all(users[side] - both for side in (a, b)):
        raise InputError("each variant needs users of its own: give check() a user_id")
    differences = {}
    for name, rows in means.items():
        tallies: dict[str, dict[str, stats.Moments]] = defaultdict(
            lambda: defaultdict(stats.Moments)
        )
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
