"""Compares two versions: their runs row by row, their live traffic, or their answers by a judge."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from rag_guard import files
from rag_guard._util import stats
from rag_guard._util.threads import REMOTE_WORKERS, in_order
from rag_guard.errors import InputError
from rag_guard.evaluation.engine import grading
from rag_guard.evaluation.metrics.measures import QUALITY
from rag_guard.evaluation.results import ANSWERED, DECLINED, RowResult, lower_is_better
from rag_guard.evaluation.run import Run, RunPath
from rag_guard.evaluation.scoring import case_of
from rag_guard.files import Row, Source
from rag_guard.guard import Guard
from rag_guard.scorers.judge import BaseJudge, JudgeError
from rag_guard.store import Store, traffic

T = TypeVar("T")
Direction = Literal["better", "worse", "could be noise", "not measured"]

_SAME = 1e-9
# An answer with one of these scores has claimed something.
_OF_CLAIMS = {"faithfulness", "hallucination_rate", "coverage", "answer_relevancy", "code"}
# Settings that can move a score while its method keeps its name.
_MEASURING = ("rag_guard", "local_model", "judge_repeats", "test_runner", "redacted")
_FOR_B = {"first": -1, "neither": 0, "second": 1}


class Difference(NamedTuple):
    """B less A, with its 95% interval."""

    a: float | None
    b: float | None
    difference: float | None
    low: float | None
    high: float | None
    outcome: Direction
    units: int
    """Pairs of rows, or users."""

    @classmethod
    def of(cls, name: str, a: float, b: float, change: stats.Interval, units: float) -> Difference:
        outcome: Direction = "could be noise"
        if change.low > 0 or change.high < 0:
            outcome = "better" if (change.low > 0) != lower_is_better(name) else "worse"
        return cls(a, b, *change, outcome, int(units))


NOT_MEASURED = Difference(None, None, None, None, None, "not measured", 0)


class Worse(NamedTuple):
    """A row of B that scores below its partner in A."""

    result: RowResult
    changes: dict[str, tuple[float, float | None]]
    """The score in A and in B, which is `None` if B lost it."""

    @property
    def loss(self) -> float:
        return sum(0.5 if b is None else abs(a - b) for a, b in self.changes.values())


@dataclass
class Comparison:
    a: str
    b: str
    differences: dict[str, Difference] = field(default_factory=dict)
    """Over the rows that both runs scored."""
    at_worst: dict[str, Difference] = field(default_factory=dict)
    """If, in each row that changed, every undecided claim of B were a fault, and none of A."""
    pairs: int = 0
    only_in_a: int = 0
    only_in_b: int = 0
    lost: Counter[str] = field(default_factory=Counter)
    """By metric, the rows that A scored and B did not."""
    worse_rows: int = 0
    worse: list[Worse] = field(default_factory=list)
    """The worst of them."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The metrics that cannot be compared, and why."""
    cautions: list[str] = field(default_factory=list)
    """What else, besides the rows, may have moved the scores."""

    def to_dict(self) -> dict[str, Any]:
        worse = [
            {
                **row.result.model_dump(include={"row", "id", "question", "diagnosis"}),
                "changes": {name: {"a": a, "b": b} for name, (a, b) in row.changes.items()},
            }
            for row in self.worse
        ]
        data: dict[str, Any] = vars(self) | {"worse": worse, "at_worst": _as_data(self.at_worst)}
        return {"metrics": _as_data(data.pop("differences")), **data}


def compare(a: Run | RunPath, b: Run | RunPath, *, worst: int = 20) -> Comparison:
    """How run `b` differs from run `a`. Rows pair up by their id, or else by their question.

    It takes six rows that change in one direction to leave the noise. Each metric is tested alone,
    so among many, one may leave it by chance. A metric that another scorer, judge or `k` measured
    is not compared. Where rows abstain, `answered` compares the share that do not.
    """
    a, b = (run if isinstance(run, Run) else Run(run) for run in (a, b))
    comparison = Comparison(a.name, b.name, left_out=_incomparable(a.methods, b.methods))
    metrics = [name for name in b.methods if name not in comparison.left_out]
    if not metrics:
        causes = "; ".join(f"{name} {cause}" for name, cause in comparison.left_out.items())
        raise InputError(f"the runs have no metric in common: {causes}")

    was, now = (run.about["settings"] for run in (a, b))
    comparison.cautions = [
        f"The runs were scored with different {name} ({was.get(name)} / {now.get(name)})."
        for name in _MEASURING
        if was.get(name) != now.get(name)
    ]

    ids = {result.id for result in a} - {None}
    by_id = any(result.id in ids for result in b)
    earlier = {key: (_scores(r), r.digest, r.extremes()) for key, r in _keyed(a, by_id)}
    tallies: dict[str, _PairedScores] = defaultdict(_PairedScores)
    at_worst: dict[str, _PairedScores] = defaultdict(_PairedScores)

    def worse() -> Iterator[Worse]:
        for key, result in _keyed(b, by_id):
            if key not in earlier:
                continue
            old, digest, extremes = earlier.pop(key)
            comparison.pairs += 1
            for name, (worst_now, best_now) in result.extremes().items():
                if name in extremes:
                    same = digest == result.digest  # Then so are its faults, known or not.
                    at_worst[name].add(extremes[name].best, best_now if same else worst_now)
            changes: dict[str, tuple[float, float | None]] = {}
            new = _scores(result)
            for name, before in old.items():
                if (after := new.get(name)) is not None:
                    tallies[name].add(before, after)
                if name in metrics and (after is None or _fell(name, before, after)):
                    changes[name] = before, after
                    if after is None:
                        comparison.lost[name] += 1
            if changes:
                comparison.worse_rows += 1
                yield Worse(result, changes)

    comparison.worse = heapq.nlargest(max(worst, 1), worse(), key=lambda row: row.loss)[:worst]
    if not comparison.pairs:
        raise InputError("the runs have no row in common: rows pair up by id, or else by question")
    comparison.only_in_a, comparison.only_in_b = (len(r) - comparison.pairs for r in (a, b))
    names = [name for name in b.summary.every if name.partition(".")[0] in metrics]
    # A version can look faithful by declining more.
    if 0 in (tallies[ANSWERED].a.least, tallies[ANSWERED].b.least):
        names.append(ANSWERED)
    comparison.differences = {name: tallies[name].difference(name) for name in names}
    comparison.at_worst = {n: at_worst[n].difference(n) for n in names if n in at_worst}
    return comparison


class _PairedScores:
    def __init__(self) -> None:
        self.a, self.b, self._change = stats.Moments(), stats.Moments(), stats.Moments()

    def add(self, a: float, b: float) -> None:
        self.a.add(a)
        self.b.add(b)
        self._change.add(round(b - a, 12))

    def difference(self, name: str) -> Difference:
        if not (pairs := self._change.count):
            return NOT_MEASURED
        return Difference.of(name, self.a.mean, self.b.mean, stats.paired(self._change), pairs)


def _scores(result: RowResult) -> dict[str, float]:
    """A row's scores and, where it is known, whether it answered."""
    if any(cause in DECLINED for cause in result.unscored.values()):
        return result.scores | {ANSWERED: 0}
    return result.scores | {ANSWERED: 1} if _OF_CLAIMS & result.scores.keys() else result.scores


def _incomparable(a: dict[str, str], b: dict[str, str]) -> dict[str, str]:
    """Given two runs' methods, why each metric that cannot be compared cannot."""
    causes = {}
    for name in a | b:
        if name not in a or name not in b:
            causes[name] = f"is only in {'B' if name in b else 'A'}"
        elif a[name] != b[name]:
            causes[name] = f"was measured in two ways ({a[name]} / {b[name]}); score both alike"
    return causes


def _fell(name: str, before: float, after: float) -> bool:
    return (after - before if lower_is_better(name) else before - after) > _SAME


def _keyed(run: Run, by_id: bool) -> Iterator[tuple[tuple[str, int], RowResult]]:
    readable = (result for result in run if not result.error)
    return numbered(readable, lambda result: (by_id and result.id) or result.case)


def numbered(items: Iterable[T], key: Callable[[T], str]) -> Iterator[tuple[tuple[str, int], T]]:
    """Each item under a key of its own: repeats pair up in their order."""
    seen: Counter[str] = Counter()
    for item in items:
        seen[name := key(item)] += 1
        yield (name, seen[name]), item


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
        return {"metrics": _as_data(data.pop("differences")), **data}


def _as_data(differences: Mapping[str, Difference]) -> dict[str, Any]:
    return {name: each._asdict() for name, each in differences.items()}


def compare_variants(store: Store, a: str, b: str, *, days: float | None = None) -> Experiment:
    """Two variants of live traffic, from the store.

    One user's answers resemble each other, so each user counts once, with the mean of their
    answers. Background scores and reviewers' labels are not compared: they cover mostly flagged
    answers, so their plain means would mislead.
    """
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


@dataclass
class Preferences:
    difference: Difference = NOT_MEASURED
    """`a` and `b` are the shares of the pairs that each won."""
    counts: Counter[str] = field(default_factory=Counter)
    """Pairs won by "a" and by "b", each "tie", and those that hung on the "order"."""
    unscored: Counter[str] = field(default_factory=Counter)
    unpaired: int = 0
    worse: list[dict[str, str]] = field(default_factory=list)
    """The first rows that B lost, with the judge's reason."""

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"difference": self.difference._asdict()}


def pairwise(
    a: Source,
    b: Source,
    *,
    judge: str | BaseJudge | None = None,
    rubrics: Mapping[str, str] | None = None,
    guard: Guard | None = None,
    columns: Mapping[str, str] | None = None,
    worst: int = 20,
    progress: Callable[[int], object] | None = None,
) -> Preferences:
    """Have the judge choose between the two answers to each question.

    An answer wins only if it wins in both orders, since judges favour a position.
    """
    read = [
        list(files.read_all(s, require=("question", "answer"), columns=columns)) for s in (a, b)
    ]
    by_id = bool({row.id for row in read[0]} & {row.id for row in read[1]} - {None})
    in_a, in_b = (dict(numbered(rows, lambda r: (by_id and r.id) or case_of(r))) for rows in read)
    pairs = [(in_a[key], row) for key, row in in_b.items() if key in in_a]
    if not pairs:
        raise InputError("the files have no row in common: rows pair up by id, or else by question")
    found, wins = Preferences(unpaired=len(in_a) + len(in_b) - 2 * len(pairs)), stats.Moments()

    with grading("pairwise judging", guard, judge) as grader:

        def judged(pair: tuple[Row, Row]) -> tuple[str, str]:
            old, new = (row.request().exchange for row in pair)
            if old == new:
                return "tie", ""
            about = pair[1].ground_truth or pair[0].ground_truth, rubrics or QUALITY
            try:
                one, other = (
                    grader.preference(old, new, *about),
                    grader.preference(new, old, *about),
                )
            except JudgeError as error:
                return "unscored", error.cause
            if _FOR_B[one.better] != -_FOR_B[other.better]:
                return "order", ""
            return ("tie", "b", "a")[_FOR_B[one.better]], one.reason

        results = zip(pairs, in_order(judged, pairs, REMOTE_WORKERS), strict=True)
        for done, ((_, row), (winner, reason)) in enumerate(results, 1):
            if winner == "unscored":
                found.unscored[reason] += 1
            else:
                found.counts[winner] += 1
                wins.add((winner == "b") - (winner == "a"))
            if winner == "a" and len(found.worse) < worst:
                found.worse.append({"row": row.id or row.place, "reason": reason})
            if progress:
                progress(done)
    if wins.count:
        won_a, won_b = (found.counts[side] / wins.count for side in "ab")
        found.difference = Difference.of("wins", won_a, won_b, stats.paired(wins), wins.count)
    return found
